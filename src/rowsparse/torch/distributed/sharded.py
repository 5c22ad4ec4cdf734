"""Embedding modules whose rows are split over the ranks."""

import inspect
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from rowsparse.torch import internals, shards
from rowsparse.torch.distributed.exchange import all_to_all_rows
from rowsparse.torch.distributed.identity import TableIdentity
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.distributed.routing import Route, announce, send_rows
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, FixedTable
from rowsparse.torch.nn.lookup import Lookup, LookupState
from rowsparse.torch.views import tensor_of, view_of

_RANDOM_BLOCK = 1 << 18  # the initial values are drawn in blocks of this many, each with a seed


class _Sharded(internals.ModuleWithWeightHooks, FixedTable):
    """The part of both sharded modules that holds one rank's rows and fetches the others'."""

    _torch_class: ClassVar[type[nn.Module]]  # PyTorch's class with the same arguments
    _lookup_group: shards.Group = None  # a group of the same ranks that is used only for lookups
    weight: torch.Tensor
    num_embeddings: int
    embedding_dim: int

    def __init__(self, *args: Any, group: shards.Group = None, **options: Any):
        given = inspect.signature(self._torch_class).bind(*args, **options).arguments
        whole, device = given.pop("_weight", None), given.pop("device", None)
        super().__init__(**given, device="meta")
        if self.scale_grad_by_freq:
            raise ValueError("a sharded table does not take scale_grad_by_freq")
        if whole is not None and whole.shape != self._table().shape:
            raise ValueError(f"the weight must have shape {self._table().shape}, not {whole.shape}")
        self._shard = shards.Shard(self.num_embeddings, group)
        self._identity = TableIdentity((self.num_embeddings, self.embedding_dim))
        shape, template = (len(self.local_rows), self.embedding_dim), self._table()
        if whole is None:
            values = torch.empty(shape, dtype=template.dtype, device=device)
        else:
            values = self._shard.part(whole).detach().clone()
        self.weight = nn.Parameter(values, template.requires_grad)
        self._register()
        if whole is None:
            self.reset_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter as PyTorch does. A new weight takes over the old one's shard."""
        super().register_parameter(name, param)
        self._weight_was_converted()

    def _register(self) -> None:
        super()._register()
        self._weight_was_converted()

    def _weight_was_converted(self) -> None:
        weight = internals.own_weight(self)
        if "_shard" in vars(self) and weight is not None and not weight.is_meta:
            shards.mark(weight, self._shard)

    @property
    def local_rows(self) -> range:
        """The rows of the table that `weight` holds on this rank."""
        return self._shard.rows

    def _is_usual(self) -> bool:
        return False

    def _height(self, table: torch.Tensor) -> int:
        return self.num_embeddings

    def _local_padding(self) -> int | None:
        """Return the padding row's position in `weight`, or None if this rank does not hold one."""
        padding, rows = self.padding_idx, self.local_rows
        return padding - rows.start if padding is not None and padding in rows else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Fill this rank's rows with standard normal values, and the padding row with zeros.

        For one seed, the table is the same under any number of ranks.
        """
        if (weight := self.weight).is_meta:
            return
        rows, step = self.local_rows, max(_RANDOM_BLOCK // max(self.embedding_dim, 1), 1)
        seed = int(torch.randint(2**31, (), device="cpu"))
        generator = torch.Generator(weight.device)
        for first in range(rows.start - rows.start % step, rows.stop, step):
            generator.manual_seed(seed + first // step * 0x9E3779B1)
            block = weight.new_empty((step, self.embedding_dim)).normal_(generator=generator)
            start, stop = max(first, rows.start), min(first + step, rows.stop)
            weight[start - rows.start : stop - rows.start] = block[start - first : stop - first]
        if (padding := self._local_padding()) is not None:
            weight[padding] = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **options: Any) -> torch.Tensor:
        """Look up this rank's ids in the whole table. All ranks must call this together.

        The arguments and the result are those of the module that is not sharded.

        Raises:
            IndexError: If one of this rank's ids is out of range.
            RuntimeError: If another rank was given bad input.
            ValueError: If the ranks are calling different tables, or differ in the table's shape,
                type or need for a gradient.
            TypeError: If the module is inside PyTorch's own `DistributedDataParallel`.
        """
        wrapper = internals.running_ddp()
        if wrapper is not None and not isinstance(wrapper, DistributedDataParallel):
            raise TypeError(
                "PyTorch's DistributedDataParallel overwrites every shard with rank 0's; "
                "use the one in rowsparse.torch.distributed"
            )
        self._counts_were_sent = False
        try:
            return super().forward(*args, **options)
        except Exception:
            if not self._counts_were_sent:  # the others are waiting to hear what this rank needs
                group = self._lookup_group or self._shard.group
                announce(None, group, self._table().device)
            raise

    def _look_up(
        self, table: torch.Tensor, lookup: Lookup, weights: torch.Tensor | None, by_frequency: bool
    ) -> torch.Tensor:
        """Fetch each distinct row from the rank that holds it, and run `lookup` on those rows."""
        shard, group = self._shard, self._lookup_group or self._shard.group
        ids, lookup = lookup.compacted()
        size, me = dist.get_world_size(group), dist.get_rank(group)
        starts = torch.tensor([shard.start(k) for k in range(size + 1)], device=table.device)
        wanted = [b - a for a, b in pairwise(torch.searchsorted(tensor_of(ids), starts).tolist())]
        trains = table.requires_grad and torch.is_grad_enabled()
        subject = f"a {table.dtype} table of {shard.height} x {table.shape[1]}, gradient {trains}"
        self._counts_were_sent = True
        everyone = announce(subject, group, table.device, [*wanted, *self._identity.fingerprint()])
        number = self._identity.agree([row[size:] for row in everyone], shard.group)
        asked = [row[me] for row in everyone]
        own = Lookup(
            all_to_all_rows(ids, wanted, asked, group) - shard.start(me),
            len(table),
            self._local_padding(),
        )
        rows = send_rows(
            super()._look_up(table, own, None, by_frequency), Route(asked, wanted, group, number)
        )
        state = LookupState(lookup, rows, weights, by_frequency=False)
        state.prepare()
        return state.attach(lookup.forward(view_of(rows)))

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_lookup_group": None, "_identity": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._identity = TableIdentity((self.num_embeddings, self.embedding_dim))

    def _saved_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return self._shard.whole(weight)

    def _loaded_weight(self, saved: torch.Tensor) -> torch.Tensor:
        return self._shard.part(saved)


class ShardedEmbedding(_Sharded, Embedding):
    """An `Embedding` whose rows are split over the ranks of a process group.

    `weight` holds only this rank's rows, `local_rows`. A lookup is a collective: all ranks must
    build and call the tables in the same order and use each result in their loss, if need be with
    no ids. Gradients are averaged over the ranks. In a `state_dict`, the weight is a `DTensor`.

    Args:
        *args: The arguments of `torch.nn.Embedding`, which describe the whole table.
        group: The process group, or None for the default one.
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

    _torch_class = nn.Embedding


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    """An `EmbeddingBag` whose rows are split over the ranks of a process group.

    `weight` holds only this rank's rows, `local_rows`. A lookup is a collective: all ranks must
    build and call the tables in the same order and use each result in their loss, if need be with
    no ids. Gradients are averaged over the ranks. In a `state_dict`, the weight is a `DTensor`.

    Args:
        *args: The arguments of `torch.nn.EmbeddingBag`, which describe the whole table.
        group: The process group, or None for the default one.
        **options: The keyword arguments of `torch.nn.EmbeddingBag`.

    Raises:
        ValueError: If `scale_grad_by_freq` is set, or a given weight is not of the table's shape.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> table = rst.distributed.ShardedEmbeddingBag(1000, 4)  # doctest: +SKIP
        >>> table.weight.shape, table(torch.tensor([[3, 700]])).shape  # doctest: +SKIP
        (torch.Size([500, 4]), torch.Size([1, 4]))
    """

    _torch_class = nn.EmbeddingBag
