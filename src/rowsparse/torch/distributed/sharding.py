"""Spreads tables over the ranks, as they are built or in an existing model."""

import copy
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import GradientAccumulator
from rowsparse.torch.modules.conversion import as_table_module
from rowsparse.torch.modules.directory import SavedTable
from rowsparse.torch.modules.dynamic_weight import DynamicWeight
from rowsparse.torch.modules.embedding import Embedding, EmbeddingBag, FixedTable
from rowsparse.torch.modules.inventory import NamedTable, check_unstacking, tables_of, unstack_all
from rowsparse.torch.modules.table_module import Folder
from rowsparse.torch.ranks.collectives import Group, collective, from_every_rank, on_every_rank
from rowsparse.torch.ranks.fsdp import TWO_STEPS, has_taken, is_calling
from rowsparse.torch.table.memory import new_rows
from rowsparse.torch.table.pieces import RowNumbers, in_one_piece, pieces_of, rows_at, take_share
from rowsparse.torch.table.store import own_store, store_of

M = TypeVar("M", bound=nn.Module)

_OPTIONS = "padding_idx", "max_norm", "capacity", "min_count", "std", "eviction"


class _Sharded(FixedTable):
    """A table that has its placement from the start, and so never holds other ranks' rows."""

    def __init__(self, *args: Any, group: Group = None, folder: Folder = None, **options: Any):
        self._build_in_place(args, options, folder, group)

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        saved = state["_placement"]  # which a subclass's own `__getstate__` may have left as it was
        return {**state, "_placement": saved if isinstance(saved, dict) else {"group": saved.group}}

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in ("_lookup_group", "_identity", "_counts_were_sent"):
            state.pop(name, None)
        if "_shard" in state:
            state["_placement"] = {"group": state.pop("_shard")[1]}
        return state


class ShardedEmbedding(_Sharded, Embedding):
    """An `Embedding` whose rows are split over the ranks of a process group.

    This rank holds the rows `local_rows`, and `local_weight` is a plain tensor of them. `weight`
    and its gradient take elementwise functions and random initializers, and raise
    `NotImplementedError` for what needs other ranks' rows. In a `state_dict`, it is a `DTensor`.

    A lookup is a collective: all ranks must build and call the tables in the same order and use
    each result in their loss, if need be with no ids. Gradients are averaged over the ranks.

    Args:
        *args: The arguments of `torch.nn.Embedding`, which describe the whole table.
        group: The process group, or None for the default one.
        folder: A folder in whose files this rank's rows and their optimizer state live.
        **options: The keyword arguments of `torch.nn.Embedding`.

    Raises:
        ValueError: If `scale_grad_by_freq` is set, or a given weight is not of the table's shape.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> table = rst.distributed.ShardedEmbedding(1000, 4)  # doctest: +SKIP
        >>> table.weight.shape, table(torch.tensor([3, 700])).shape  # doctest: +SKIP
        (torch.Size([500, 4]), torch.Size([2, 4]))
    """


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    """An `EmbeddingBag` whose rows are split over the ranks of a process group.

    It takes the arguments of `torch.nn.EmbeddingBag`, which describe the whole table. See
    `ShardedEmbedding` for `group` and `folder`, the errors, and the rules that all ranks must keep.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> table = rst.distributed.ShardedEmbeddingBag(1000, 4)  # doctest: +SKIP
        >>> table.weight.shape, table(torch.tensor([[3, 700]])).shape  # doctest: +SKIP
        (torch.Size([500, 4]), torch.Size([1, 4]))
    """


def shard(model: M, group: Group = None) -> M:
    """Spread every table of a model over the ranks, in place. This is a collective.

    A fixed table is cut into equal runs of rows, and a dynamic table's keys go to ranks by a hash.
    The values are rank 0's. A fixed table that rank 0 has on the meta device is initialized share
    by share, by its `reset_parameters`. Each table, even a stacked one, gets a new parameter. A
    weight that is tied to another kind of layer in `model` stays whole on every rank, as does a
    bare parameter. A subclass with its own `forward` is sharded only if it is `model` itself, and
    must look its rows up by `super().forward`.

    Call this after `convert`, and before building the optimizer and `DistributedDataParallel`.
    For FSDP, call it before `fully_shard`, and give that the new weights as `ignored_params`.

    Args:
        model: A table, a collection, or any module that has some.
        group: The process group, or None for the default one.

    Returns:
        The same `model`.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If there is no process group or no table, if the ranks' tables differ, if one
            has `scale_grad_by_freq` or a hook on its weight, if a meta table's `reset_parameters`
            cannot run on a share, or if the call comes too late. Nothing has changed then.
        OSError: If a table's folder lacks the room for its share.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> tables = {"user": rst.DynamicEmbedding(8), "item": rst.Embedding(1000, 8)}
        >>> features = rst.distributed.shard(rst.EmbeddingCollection(tables))  # doctest: +SKIP
        >>> features["item"].weight.shape  # doctest: +SKIP
        torch.Size([500, 8])
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        raise ValueError("shard needs a process group that has this rank; call init_process_group")
    with as_table_module(model):
        tables = on_every_rank(partial(_tables_to_shard, model), group)
        described = [*map(_described, tables)]
        for rank, theirs in enumerate(from_every_rank(described, group)):
            if theirs != described:
                difference = sorted(set(theirs) ^ set(described), key=str) or "their order"
                raise ValueError(f"this rank and rank {rank} differ in their tables: {difference}")
        shares = [_Share(table, group) for table in tables]
        without_ctrl_c(partial(_install, model, shares))
    return model


def _described(table: NamedTable) -> tuple[object, ...]:
    """Return the name, class, shape, type and options of a table, on which ranks must agree."""
    options = (f"{x}={getattr(table.module, x)}" for x in _OPTIONS if hasattr(table.module, x))
    shape = table.directory().height, table.shape[1]
    return table.name, type(table.module).__name__, shape, table.weight.dtype, *options


def _tables_to_shard(model: nn.Module) -> list[NamedTable]:
    """Return the tables that are not sharded yet, or raise if any of them cannot be."""
    tables = tables_of(model)
    if not tables:
        raise ValueError(
            f"this {type(model).__name__} has no table of ours, or only ones that are tied to "
            "other layers; call convert first, and pass a subclass with its own forward by itself"
        )
    tables = [x for x in tables if not x.directory().placement.groups]
    check_unstacking(model, tables)
    for table in tables:
        if has_taken(table.weight):
            raise ValueError(f"{table.title} is a DTensor already; first {TWO_STEPS}")
        if any(getattr(x, "scale_grad_by_freq", False) for x in table.modules):
            raise ValueError(f"{table.title} has scale_grad_by_freq, which shards do not take")
        if (store := store_of(table.weight)) and (store.is_replicated or store.followers):
            raise ValueError(
                f"{table.title} has an optimizer or a DistributedDataParallel; call shard before "
                "you build those"
            )
        if _is_hooked(table.weight):
            raise ValueError(
                f"{table.title} has a hook on its weight, which shard replaces; register the hook "
                "after shard"
            )
    return tables


@internals.without_subclass_hooks
def _is_hooked(weight: torch.Tensor) -> bool:
    """Return whether a weight has a hook for its gradient that is not ours."""
    later = internals.hooks_after_accumulation(weight)
    has_others = any(not isinstance(x, GradientAccumulator) for x in later)
    return has_others or bool(internals.gradient_hooks(weight))


def _has_own_initializer(module: nn.Module) -> bool:
    """Return whether a fixed table has another `reset_parameters` than ours or PyTorch's."""
    if not isinstance(module, FixedTable):
        return False
    usual = FixedTable, nn.Embedding, nn.EmbeddingBag
    owners = [module, *(x for x in type(module).__mro__ if x not in usual)]
    return any("reset_parameters" in vars(x) for x in owners)


class _Share:
    """This rank's share of a table, which is filled from rank 0 but not yet in place."""

    def __init__(self, table: NamedTable, group: Group):
        self.table, self._group, self._is_first = table, group, dist.get_rank(group) == 0
        self._device = _device_of(group) if table.weight.is_meta else table.weight.device
        old, is_meta = table.directory(), table.weight.is_meta
        used, (arrays, notes) = old.rows(), old.listing()
        mine = is_meta, old.seed(is_meta), len(used), notes, [x.shape for x in arrays.values()]
        is_meta, self.seed, count, notes, shapes = from_every_rank(mine, group)[0]
        pieces = {
            name: in_one_piece(self._array_of_rank_0(x, shape))
            for (name, x), shape in zip(arrays.items(), shapes, strict=True)
        }
        placement = table.module._new_placement(group)
        own, self.directory = old.restored(SavedTable(count, pieces, notes), placement)
        shape = old.reserved + len(own), table.shape[1]
        allocate = partial(new_rows, shape, table.weight.dtype, self._device, table.module._folder)
        self.values = on_every_rank(allocate, group)
        if is_meta:
            self.directory.fill_blank(self.values, self.seed)
            on_every_rank(self._run_own_initializer, group)
        else:
            self._take_from_rank_0(used, count, own)

    def _run_own_initializer(self) -> None:
        """Run a table's own `reset_parameters` on a stand-in that has the share as its weight."""
        if not _has_own_initializer(module := self.table.module):
            return
        remedy = "build it on a real device, or derive it from ShardedEmbedding"
        problem = f"{self.table.title} is on the meta device, and its own reset_parameters"
        tensors = [*module.parameters(), *module.buffers()]
        if self.table.rows or len(tensors) > 1 or "reset_parameters" in vars(module):
            raise ValueError(f"{problem} may reach more than its rows; {remedy}")
        trial = object.__new__(type(module))
        vars(trial).update(
            {k: copy.copy(x) if isinstance(x, dict | set) else x for k, x in vars(module).items()}
        )
        self.directory.install(trial, self.seed)
        weight = trial.weight = nn.Parameter(self.values, self.table.weight.requires_grad)
        trial._register()
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(self.seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(self.seed)
            try:
                trial.reset_parameters()
            except NotImplementedError as error:
                raise ValueError(f"{problem} cannot run on a share; {remedy}. {error}") from error
        if trial.weight is not weight:
            raise ValueError(f"{problem} replaces the weight; {remedy}")
        self.values.copy_(trial.local_weight)  # in case it has assigned to `.data`

    def _from_rank_0(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            broadcast = partial(dist.broadcast, group=self._group, group_src=0)
            collective(broadcast, x.view(-1).view(torch.uint8))
        return x

    def _array_of_rank_0(self, own: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        lines = own if self._is_first else np.empty(shape, own.dtype)
        return self._from_rank_0(torch.from_numpy(lines).to(self._device)).numpy(force=True)

    def _take_from_rank_0(self, used: RowNumbers, count: int, own: RowNumbers) -> None:
        """Have rank 0 send the `count` rows that it uses, and keep those at the positions `own`."""
        out, whole = self.values[self.directory.reserved :], self.table.values()
        for span in pieces_of((count, out.shape[1]), out.itemsize):
            piece = out.new_empty((span.stop - span.start, out.shape[1]))
            if self._is_first:
                piece.copy_(rows_at(whole, used[span]))
            take_share(out, own, self._from_rank_0(piece), span.start)


def _device_of(group: Group) -> torch.device:
    """Return the device for a share that had none: the CPU, unless the group cannot use that."""
    if "cpu" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


class _Replaced(nn.Parameter):
    """A parameter that `shard` has replaced. It raises, so that nothing goes on training it."""

    @property
    def grad(self) -> NoReturn:
        raise RuntimeError(
            "shard has replaced this parameter; build the optimizer afterwards, and pass shard a "
            "model that has all the layers that are tied to its tables"
        )

    @grad.setter
    def grad(self, g: torch.Tensor | None) -> None:
        pass

    def is_contiguous(self, *args: Any, **options: Any) -> bool:
        """Raise if FSDP asks, as it does before it makes a copy that would train on its own."""
        if is_calling():
            raise ValueError(
                "a layer is still tied to a table that shard has replaced; leave a tied table to "
                f"fully_shard, or untie it, {TWO_STEPS}"
            )
        return super().is_contiguous(*args, **options)


@internals.without_subclass_hooks
def _install(model: nn.Module, shares: list[_Share]) -> None:
    """Give the tables their shares as new parameters."""
    unstack_all(model)
    for share in shares:
        old = share.table.weight
        weight = nn.Parameter(share.values, old.requires_grad)
        vars(weight).update({k: x for k, x in vars(old).items() if not k.startswith("_rowsparse")})
        for module in share.table.modules:
            share.directory.install(module, share.seed)
            module.weight = weight
            module._register()
        own_store(weight).reporter.name = share.table.name
        if store := store_of(old):
            store.flush()
            store.keep_watching(old, False)
        if type(old) in (nn.Parameter, DynamicWeight) and old.requires_grad:
            old.__class__ = _Replaced
