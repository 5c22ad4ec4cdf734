"""Tables whose rows are spread over the ranks."""

import inspect
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rowsparse.backends import backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.ops.arithmetic import divide
from rowsparse.torch import shards
from rowsparse.torch.distributed.exchange import all_gather_counts, all_to_all_rows
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.interop.views import tensor_of, view_of
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, TableModule
from rowsparse.torch.nn.lookup import Lookup, LookupState

_DRAWN_AT_ONCE = 1 << 18  # values


class _Sharded(TableModule):
    _plain: Any  # PyTorch's class with the same arguments
    _lookup_group: Any = None  # a group of the same ranks that is used for nothing but lookups
    weight: torch.Tensor
    num_embeddings: int
    embedding_dim: int

    def __init__(self, *args: Any, group: Any = None, **options: Any):
        given = inspect.signature(self._plain).bind(*args, **options).arguments
        whole, device = given.pop("_weight", None), given.pop("device", None)
        super().__init__(**given, device="meta")
        if self.scale_grad_by_freq:
            raise ValueError("a sharded table does not take scale_grad_by_freq")
        if whole is not None and whole.shape != self._table().shape:
            raise ValueError(f"the weight must have shape {self._table().shape}, not {whole.shape}")
        self._shard = shards.Shard(self.num_embeddings, group)
        shape, template = (len(self.local_rows), self.embedding_dim), self._table()
        if whole is None:
            values = torch.empty(shape, dtype=template.dtype, device=device)
        else:
            values = self._shard.part(whole).detach().clone()
        self.weight = nn.Parameter(values, template.requires_grad)
        self._register()
        if whole is None:
            self.reset_parameters()

    def _register(self) -> None:
        super()._register()
        if "_shard" in vars(self):
            shards.modules.add(self)

    @property
    def local_rows(self) -> range:
        """The rows of the table that `weight` holds on this rank."""
        return self._shard.rows

    def _height(self) -> int:
        return self.num_embeddings

    def _local_padding(self) -> int | None:
        padding, rows = self.padding_idx, self.local_rows
        return padding - rows.start if padding is not None and padding in rows else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Standard normal values. For one seed, the table is the same under any number of ranks."""
        if (weight := self.weight).is_meta:
            return
        rows, step = self.local_rows, max(_DRAWN_AT_ONCE // max(self.embedding_dim, 1), 1)
        seed, generator = (
            int(torch.randint(2**31, (), device="cpu")),
            torch.Generator(weight.device),
        )
        for first in range(rows.start - rows.start % step, rows.stop, step):
            generator.manual_seed(seed + first // step * 0x9E3779B1)
            block = weight.new_empty((step, self.embedding_dim)).normal_(generator=generator)
            start, stop = max(first, rows.start), min(first + step, rows.stop)
            weight[start - rows.start : stop - rows.start] = block[start - first : stop - first]
        if (padding := self._local_padding()) is not None:
            weight[padding] = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **options: Any) -> torch.Tensor:
        wrapper = nn.parallel.DistributedDataParallel._active_ddp_module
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
                all_gather_counts([0] * dist.get_world_size(group), None, group, failed=True)
            raise

    def _look_up(self, table: torch.Tensor, lookup: Lookup, weights: Any = None) -> torch.Tensor:
        shard, group = self._shard, self._lookup_group or self._shard.group
        (ids, lookup), size, me = (
            lookup.compacted(),
            dist.get_world_size(group),
            dist.get_rank(group),
        )
        starts = torch.tensor([shard.start(k) for k in range(size + 1)], device=table.device)
        wanted = [b - a for a, b in pairwise(torch.searchsorted(tensor_of(ids), starts).tolist())]
        trains = table.requires_grad and torch.is_grad_enabled()
        subject = f"a {table.dtype} table of {shard.height} x {table.shape[1]}, gradient {trains}"
        self._counts_were_sent = True
        asked = [row[me] for row in all_gather_counts(wanted, subject, group)]
        own = Lookup(
            all_to_all_rows(ids, wanted, asked, group) - shard.start(me),
            len(table),
            self._local_padding(),
        )
        rows = _AllToAllRows.apply(super()._look_up(table, own), asked, wanted, group)  # type: ignore[no-untyped-call]
        state = LookupState(lookup, rows, weights, by_frequency=False)
        state.prepare()
        return state.attach(lookup.forward(view_of(rows)))

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_lookup_group": None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._shard.whole(destination[f"{prefix}weight"])

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        state, prefix, *rest = args
        if (key := f"{prefix}weight") in state:
            state = {**state, key: self._shard.part(state[key])}
        super()._load_from_state_dict(state, prefix, *rest, **options)


class _AllToAllRows(torch.autograd.Function):
    """Rows go to the ranks that asked for them. Their gradients come back, to be averaged."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: Any, received: Any, group: Any) -> torch.Tensor:
        ctx.back, ctx.backend = (received, sent, group), backend()
        return tensor_of(all_to_all_rows(view_of(rows), sent, received, group))

    @staticmethod
    @uncompiled
    def backward(ctx: Any, head: torch.Tensor) -> tuple[Any, ...]:
        with running_on(ctx.backend):
            g = all_to_all_rows(view_of(head), *ctx.back)
            return tensor_of(divide(g, len(ctx.back[0]), out=g)), None, None, None


class ShardedEmbedding(_Sharded, Embedding):
    """An `Embedding` of which each rank in `group` holds a share. All call it together."""

    _plain = nn.Embedding


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    """An `EmbeddingBag` of which each rank in `group` holds a share. All call it together."""

    _plain = nn.EmbeddingBag
