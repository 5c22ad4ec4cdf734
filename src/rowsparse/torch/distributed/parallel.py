"""Data-parallel training, in which every rank has the whole model."""

import dataclasses
import inspect
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import RemovableHandle

from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE, ArrayType
from rowsparse.backends import running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import as_gradient
from rowsparse.torch.autograd.gradient_views import gradient_view
from rowsparse.torch.dense_compat.gradient import as_table_gradient
from rowsparse.torch.distributed.reduction import reduce_rows
from rowsparse.torch.modules.table_module import TableModule
from rowsparse.torch.ranks.collectives import collective, from_every_rank
from rowsparse.torch.ranks.exchange import all_gather_counts, announce
from rowsparse.torch.table import share
from rowsparse.torch.table.pieces import pieces_of
from rowsparse.torch.table.store import store_of, stores_of
from rowsparse.torch.views import backend_for, tensor_of

_NONE, _DENSE = -1, -2  # sent in place of a number of rows, for no gradient or a dense one


def _is_table(module: nn.Module) -> bool:
    """Return whether `module` is one of our tables, or one of PyTorch's with `sparse=True`."""
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    return is_sparse or isinstance(module, TableModule)


def _on_gradient(wrapper: "weakref.ref[DistributedDataParallel]", _: torch.Tensor) -> None:
    """Queue the averaging of the tables, if it is due, when any parameter gets its gradient."""
    if (model := wrapper()) is not None and (
        model._reduction_due or (model._in_forward and model.require_backward_grad_sync)
    ):
        model._queue_averaging()


def _tensors_in(result: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's result, which may be nested in containers and dataclasses."""
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, list | tuple | dict):
        for part in result.values() if isinstance(result, dict) else result:
            yield from _tensors_in(part)


def _input_device(module: nn.Module, device_ids: Sequence[Any] | None) -> torch.device | None:
    """Return the device that `device_ids` asks the inputs to be moved to, by PyTorch's rules."""
    if not device_ids:
        return None
    devices = {p.device for p in module.parameters()}
    if len(device_ids) > 1 or len(devices) != 1 or (kind := next(iter(devices)).type) == "cpu":
        raise ValueError(
            "device_ids must be None, or name one device for a model that is on one GPU, but it is "
            f"{device_ids} for a model on {sorted(map(str, devices))}"
        )
    (given,) = device_ids
    index = given if isinstance(given, int) else torch.device(given).index
    return torch.device(kind, torch.accelerator.current_device_index() if index is None else index)


def _twin_of(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """Return a new group of the same ranks in the same order. Only those ranks call this."""
    ranks = dist.get_process_group_ranks(group)
    if is_local := len(ranks) < dist.get_world_size():
        # The ranks meet under a name that depends on how many groups each is in.
        with torch.cuda.device_of(torch.empty(0, device=device)):  # type: ignore[no-untyped-call]
            counts = from_every_rank(internals.count_of_groups(), group)
        for _ in range(max(counts) - counts[dist.get_rank(group)]):
            internals.new_local_group([dist.get_rank()], backend="gloo")
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    timeout, backends = internals.timeout_of(group, device), dist.get_backend_config(group)
    new_group: Any = internals.new_local_group if is_local else dist.new_group
    return new_group(ranks, timeout=timeout, backend=backends, **order)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """PyTorch's `DistributedDataParallel`, extended to average tables by their stored rows.

    PyTorch's own code handles the dense parameters. Tables, which are the weights of rowsparse's
    embedding modules and of PyTorch's with `sparse=True`, start from rank 0's values and are
    averaged at the end of the backward pass. A table may be unused on some or all ranks. Sharded
    tables average their own gradients. Communication hooks see only the dense parameters, and
    `join` is not supported.

    Args:
        module: The model, which may consist of tables alone.
        *args: The further arguments of `torch.nn.parallel.DistributedDataParallel`.
        **options: Its keyword arguments.

    Raises:
        ValueError: If the ranks' tables differ in shape or type, a sharded table is spread over
            other ranks than those of `process_group`, or `device_ids` does not fit the model.
        RuntimeError: If this release of PyTorch has changed a behaviour that the tables rely on.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> model = torch.nn.Sequential(rst.Embedding(1000, 4), torch.nn.Linear(4, 1))
        >>> model = rst.distributed.DistributedDataParallel(model)  # doctest: +SKIP
        >>> model(torch.tensor([3, 7])).sum().backward()  # doctest: +SKIP
    """

    _knows_shards = True  # which tells sharded tables that this is not PyTorch's own class
    use_side_stream_for_tensor_copies = False  # which `to_kwargs` reads
    _in_forward = False  # Lightning's manual optimization runs its backward passes meanwhile.
    _syncs_buffers = False  # whether we copy the buffers, since PyTorch's code has nothing to do

    def __init__(self, module: nn.Module, *args: Any, **options: Any):
        given = inspect.signature(super().__init__).bind(module, *args, **options).arguments
        ignored = internals.ignored_by_ddp(module)
        sparse = {internals.own_weight(m) for m in module.modules() if _is_table(m)}
        sparse |= {p for p in module.parameters() if store_of(p)}  # such as bare ones
        named = [
            (n, p) for n, p in module.named_parameters(remove_duplicate=False) if n not in ignored
        ]
        if any(p.requires_grad and p not in sparse for _, p in named):
            tables = {name: p for name, p in named if p in sparse}
            with internals.ddp_ignores(module, [*tables, *(f".{name}" for name in tables)]):
                super().__init__(module, *args, **options)
            internals.check_ignored(self, tables)
            others: list[torch.Tensor] = []
        else:  # PyTorch refuses a model that leaves it nothing to do
            nn.Module.__init__(self)
            mesh: DeviceMesh | None = given.get("device_mesh")
            world: Any = dist.group.WORLD
            self.process_group = mesh.get_group() if mesh else given.get("process_group") or world
            self.module, self.require_backward_grad_sync = module, True
            self.device_ids = self.output_device = None
            if device := _input_device(module, given.get("device_ids")):
                self.device_type, self.device_ids = device.type, [device.index]
                self.output_device = device.index
            self.static_graph = False
            internals.report_no_statistics(self)
            choices = map(given.get, ("forward_sync_buffers", "broadcast_buffers"))
            self._syncs_buffers = next((x for x in choices if x is not None), True)
            self.require_forward_param_sync = True
            others = [p for _, p in named if p not in sparse]
            if self._syncs_buffers or given.get("forward_sync_buffers") is not None:
                others += self._buffers_to_copy()
        self._tables = list(dict.fromkeys(p for _, p in named if p in sparse and not share.of(p)))
        for store in stores_of(self._tables):
            store.is_replicated = True
        self._limited = [  # the table modules that have a `max_norm`
            m for m in module.modules() if _is_table(m) and m.max_norm is not None
        ]
        self._watched: dict[torch.Tensor, RemovableHandle] = {}
        # Whether the next backward pass must average the tables, and has queued that already.
        self._reduction_due = self._queued = False
        self._give_shards_their_own_group()
        copied = [*self._tables, *others]
        if first := [*copied, *module.parameters()][:1]:
            subject = f"the tables {[(tuple(x.shape), x.dtype) for x in copied]}"
            all_gather_counts([], subject, self.process_group, first[0].device)
        if given.get("init_sync", True):
            self._copy_from_rank_0(copied)

    def _buffers_to_copy(self) -> list[torch.Tensor]:
        ignored = internals.ignored_by_ddp(self.module)
        return [x for name, x in self.module.named_buffers() if name not in ignored]

    def _copy_from_rank_0(self, tensors: Sequence[torch.Tensor]) -> None:
        broadcast = partial(dist.broadcast, group=self.process_group, group_src=0)
        for x in tensors:
            values = x.detach().contiguous()
            # `collective` keeps its tensors for a while, and a kept view of a table would make the
            # table's steps dense. So copies are sent, a piece at a time.
            flat = values.data.as_subclass(torch.Tensor).view(-1).view(torch.uint8)
            for span in pieces_of(flat.shape, 1):
                collective(broadcast, piece := flat[span].clone())
                flat[span] = piece
            x.data.copy_(values)  # An earlier forward pass may have saved it for its backward pass.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _sync_our_buffers(self) -> None:
        """Copy rank 0's buffers before those forward passes at which PyTorch would."""
        if self.require_forward_param_sync and (buffers := self._buffers_to_copy()):
            subject = f"the buffers {[(tuple(x.shape), x.dtype) for x in buffers]}"
            announce(subject, self.process_group, buffers[0].device)
            self._copy_from_rank_0(buffers)
        is_due = torch.is_grad_enabled() and self.require_backward_grad_sync
        vars(self)["require_forward_param_sync"] = is_due

    def _give_shards_their_own_group(self) -> None:
        """Give sharded tables a new group of the same ranks, for lookups in backward passes.

        Activation checkpointing repeats lookups in the backward pass. Ranks that use different
        parameters then start those and PyTorch's reductions in different orders, which gloo allows
        only in different groups.
        """
        tables = (m for m in self.module.modules() if isinstance(m, TableModule))
        sharded: list[Any] = [m for m in tables if m._placement.groups]
        ranks = dist.get_process_group_ranks(self.process_group)
        for module in sharded:
            if dist.get_process_group_ranks(module._placement.group or dist.group.WORLD) != ranks:
                raise ValueError("a sharded table must be spread over the ranks of process_group")
        if sharded and "reducer" in vars(self):
            internals.reserve_last_place()
            lookup_group = _twin_of(self.process_group, sharded[0].weight.device)
            for module in sharded:
                module._placement.lookup_group = lookup_group

    def __getstate__(self) -> Any:
        if "reducer" in vars(self):
            return {**super().__getstate__(), "_watched": {}}  # type: ignore[no-untyped-call]
        return {**vars(self), "_watched": {}, "process_group": None}

    def __setstate__(self, state: Any) -> None:
        if "process_group" in state:
            nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        else:
            super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Return the module's result, and arrange for the backward pass to average the tables."""
        run: Any = super().forward if "reducer" in vars(self) else self.module
        if self.device_ids and "reducer" not in vars(self):
            moved = self.to_kwargs(inputs, options, self.device_ids[0])  # type: ignore[no-untyped-call]
            inputs, options = (x[0] for x in moved) if inputs or options else ((), {})
        if self._syncs_buffers and next(self.module.buffers(), None) is not None:
            self._sync_our_buffers()
        if not (self._tables and torch.is_grad_enabled()):
            return run(*inputs, **options)
        try:
            self._enter_forward()
            result = run(*inputs, **options)
        finally:
            vars(self)["_in_forward"] = False
        self._register_backward_hooks(result)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_forward(self) -> None:
        """Hook the parameters, so that a backward pass is noticed even inside the forward pass."""
        vars(self).update(_in_forward=True, _queued=False)
        for p in self.module.parameters():
            if p.requires_grad and p not in self._watched:
                hook = partial(_on_gradient, weakref.ref(self))
                self._watched[p] = p.register_post_accumulate_grad_hook(hook)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _register_backward_hooks(self, result: Any) -> None:
        """Hook the tensors in `result`, since a rank may reach none of the parameters.

        The parameters' hooks are needed too, since a loss may bypass the results.
        """
        self._reduction_due, self._queued = self.require_backward_grad_sync, False
        if not self._reduction_due:
            return
        for y in _tensors_in(result):
            for node in (y.grad_fn, getattr(internals.base_of(y), "grad_fn", None)):
                if node:
                    node.register_prehook(self._on_result)

    def _on_result(self, _: tuple[torch.Tensor | None, ...]) -> None:
        """Queue the averaging of the tables when a backward pass reaches a forward result."""
        if internals.accumulates_gradients():
            self._queue_averaging()  # this is `backward`, and not `autograd.grad`

    def _queue_averaging(self) -> None:
        """Have autograd call `_average_tables` once, at the end of the current backward pass."""
        if not self._queued:
            self._queued = True
            internals.after_backward_pass(self._average_tables)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _average_tables(self) -> None:
        """Replace each table's gradient by its mean over the ranks, dense if any rank's is dense.

        This runs at the end of a backward pass, when PyTorch has started all its own reductions.
        """
        self._reduction_due = self._queued = False
        group, sparse = self.process_group, {}
        for p in self._tables:
            if p.grad is not None and p.grad.layout != torch.strided:
                with running_on(backend_for(p, "a table")):
                    view = gradient_view(p.grad)
                    assert isinstance(view, RowSparseArray)
                    sparse[p] = view
        mine = [
            len(sparse[p]._data) if p in sparse else _NONE if p.grad is None else _DENSE
            for p in self._tables
        ]
        everyone = all_gather_counts(mine, "gradients", group, self._tables[0].device)
        for p, *counts in zip(self._tables, *everyone, strict=True):
            if _DENSE in counts:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                dist.all_reduce(p.grad.div_(len(counts)), group=group)
            elif max(counts) != _NONE:
                with running_on(backend_for(p, "a table")):
                    g = (
                        sparse[p]
                        if p in sparse
                        else zeros_of(ArrayType(p.shape, p.dtype, ROW_SPARSE))
                    )
                    assert isinstance(g, RowSparseArray)
                    g = reduce_rows(g, [max(n, 0) for n in counts], group, True)
                    total, store = as_gradient(g), store_of(p)
                    p.grad = as_table_gradient(total, store) if store else total
                    self._renorm(p, g._pattern.indices)

    def _renorm(self, table: torch.Tensor, rows: DenseArray) -> None:
        """Apply `max_norm` to the `rows` that any rank has read, by looking them up here too.

        Such a lookup changes the rows that it reads, so the replicas would otherwise drift apart.
        """
        for module in self._limited:
            if internals.own_weight(module) is table:
                ids = tensor_of(rows)
                module(ids if isinstance(module, nn.Embedding) else ids[:, None])

    def join_hook(self, **options: Any) -> NoReturn:
        """Raise `NotImplementedError`, since `join` would not cover the tables' collectives."""
        raise NotImplementedError("join does not cover the tables; give every rank as many steps")
