"""Gives `weight[ids]`, `F.embedding` and their like a sparse gradient, under our optimizers.

The forward pass is PyTorch's own. Whether the gradient may be sparse is known only in the backward
pass, so the node can give either. It is dense wherever other code would see it before it is stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from rowsparse.backends import running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import add_use
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.table.coo import sum_of
from rowsparse.torch.table.store import store_of
from rowsparse.torch.views import FLOAT_TYPES, backend_for

_NEED_PYTORCH = ("max_norm", "scale_grad_by_freq", "sparse", "out")  # options that we leave to it


def read_sparsely(access: hook.RowAccess) -> torch.Tensor | None:
    """Return the result of a read, or None if that has to keep its dense gradient."""
    function, given, table, ids = access
    needs_pytorch = any(given.get(x) is not None and given[x] is not False for x in _NEED_PYTORCH)
    if needs_pytorch or not _may_be_sparse(table):
        return None
    options = {name: x for name, x in given.items() if name not in ("table", "index", "input")}
    if function is F.embedding_bag:
        weights, offsets = options.pop("per_sample_weights", None), options.pop("offsets", None)
        if options.get("mode") == "max" or (weights is not None and weights.requires_grad):
            return None
        return _RowRead.apply(partial(_pool, options), None, table, ids, offsets, weights)  # type: ignore[no-untyped-call]
    if function in (F.embedding, torch.embedding):
        read, padding = partial(function, **options), options.get("padding_idx")
        if function is torch.embedding and padding is not None and padding < 0:
            padding = None  # Only `F.embedding` counts it from the end.
        read_rows = (lambda w, ids: read(ids, w)) if function is F.embedding else read
        return _RowRead.apply(read_rows, (padding,), table, ids)  # type: ignore[no-untyped-call]
    if function is torch.Tensor.__getitem__:
        return _index(table, ids, given["index"])
    if function is not torch.Tensor.__setitem__ and ids.ndim == 1:
        return _RowRead.apply(lambda w, ids: w.index_select(0, ids), (None,), table, ids)  # type: ignore[no-untyped-call]
    return None


def _may_be_sparse(table: torch.Tensor) -> bool:
    """Return whether our optimizer takes the gradient, and no DDP of PyTorch's needs it dense."""
    store = store_of(table)
    if not (store and store.followers and store.stays_watched and table.dtype in FLOAT_TYPES):
        return False
    if not store.ids_are_rows:
        return False
    has_ranks = dist.is_available() and dist.is_initialized()
    return (table.is_cpu or table.is_cuda) and (store.is_replicated or not has_ranks)


def _pool(
    options: dict[str, Any], w: Any, ids: Any, offsets: Any, weights: Any, sparse: bool = False
) -> Any:
    return F.embedding_bag(
        ids, w, offsets, per_sample_weights=weights, **{**options, "sparse": sparse}
    )


def _index(table: torch.Tensor, ids: torch.Tensor, index: Any) -> torch.Tensor | None:
    """Return `table[index]`, if that picks rows by `ids` and then slices them."""
    first, *rest = index if isinstance(index, tuple) else (index,)
    is_basic = all(x is None or x is ... or type(x) in (int, slice) for x in rest)
    if isinstance(first, slice) or not ids.ndim or not is_basic:  # The first two give views.
        return None
    if not ids.is_cpu and ids.device != table.device:
        return None
    rows = _RowRead.apply(torch.Tensor.__getitem__, (None,), table, ids.to(table.device))  # type: ignore[no-untyped-call]
    return rows[(*[slice(None)] * ids.ndim, *rest)].contiguous() if rest else rows


class _RowRead(torch.autograd.Function):
    """The autograd node of `read(table, ids, *others)`, which must be linear in the table.

    `single` is None if the rows are pooled. Otherwise it is a 1-tuple of the padding id or None.
    """

    @staticmethod
    def forward(ctx: Any, read: Callable[..., Any], single: Any, table: Any, *inputs: Any) -> Any:
        ctx.read, ctx.single, ctx.table, ctx.shape = read, single, table, table.shape
        ctx.accumulator = add_use(ctx, table)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        out = read(table, *inputs)
        return out.detach() if internals.is_view(out) else out  # so that it can be changed in place

    @staticmethod
    @uncompiled
    @internals.without_subclass_hooks
    def backward(ctx: Any, head: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        table, inputs = ctx.table, ctx.saved_tensors
        is_seen = not internals.accumulates_gradients() or internals.gradient_hooks(table)
        ctx.is_sparse = not (is_seen or torch.is_grad_enabled()) and _may_be_sparse(table)
        parts = []
        if ctx.is_sparse and head is not None:
            parts.append(sum_of(_sparse_gradient(ctx, head, inputs)))
            ctx.accumulator.was_indexed = True
        with running_on(backend_for(table, "a table")):
            total = ctx.accumulator.gradient(ctx, parts)
        if not ctx.is_sparse and head is not None:
            dense = _by_pytorch(ctx.read, table, head, inputs)
            total = dense if total is None else dense + total
        return None, None, total, *[None] * len(inputs)


def _sparse_gradient(ctx: Any, head: torch.Tensor, inputs: Any) -> torch.Tensor:
    """Return the table's gradient as a COO tensor in which rows may repeat."""
    if ctx.single is None:
        return _by_pytorch(partial(ctx.read, sparse=True), ctx.table, head, inputs)
    (padding,), height = ctx.single, max(ctx.shape[0], 1)
    ids = inputs[0].reshape(-1).long() % height  # They may count from the end.
    values = head.to_dense().reshape(len(ids), *ctx.shape[1:])
    if padding is not None:
        kept = ids != padding % height
        ids, values = ids[kept], values[kept]
    return internals.coo_tensor(ids[None], values, ctx.shape, is_coalesced=False)


def _by_pytorch(
    read: Callable[..., Any], table: torch.Tensor, head: torch.Tensor, inputs: Any
) -> torch.Tensor:
    """Return the gradient that PyTorch gives, by doing the read again."""
    has_graph, alias = torch.is_grad_enabled(), torch.Tensor.detach(table).requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(read(alias, *inputs), alias, head, create_graph=has_graph)[0]
