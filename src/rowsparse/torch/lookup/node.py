"""The backward pass of every lookup, as a node of autograd that is made after the forward pass.

The node keeps its true edges to the tables. While nothing observes their gradients, it sends
nothing along those, and adds a part to each table's pending gradient. Otherwise it returns COO
tensors, through `autograd/accumulation.py`. A lookup that stands for indexing returns a dense
gradient wherever other code would see that before it is stored.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_
from typing import Any, Protocol

import numpy as np
import torch

from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.cpu.callable import step_kernels
from rowsparse.backends.cpu.memory import ALIGNED_FROM, address, empty
from rowsparse.backends.cpu.records import ID_ARRAYS, WORD
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Source
from rowsparse.dtypes import as_dtype
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.lookup import Lookup, TableMemory
from rowsparse.kernels.native_lookup import NativeRead
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.dense_compat.hook import Watched
from rowsparse.torch.diagnosis.causes import LINE
from rowsparse.torch.diagnosis.warning import Line
from rowsparse.torch.lookup import by_pytorch, keys
from rowsparse.torch.lookup.description import parsed
from rowsparse.torch.lookup.targets import Targets, takes_sparse_indexing
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.pending_gradient import GradientPart, Summed, as_coo, summed
from rowsparse.torch.table.store import store_of, with_locks
from rowsparse.torch.views import source_of, tensor_of

NO_SECOND_DERIVATIVE = (
    "rowsparse.torch's modules have no second derivative (create_graph=True); "
    "call rs.embedding or rs.embedding_bag on the weight instead"
)
_BYTE = np.dtype(np.uint8)
_LARGE_PART = 1 << 20  # bytes from which a part is summed at once, if that makes it much smaller


def storage_of(tables: Sequence[torch.Tensor]) -> TableMemory:
    """Return the rows of tables for a `Lookup`. Several must be contiguous."""
    return source_of(tables[0]) if len(tables) == 1 else [x.data_ptr() for x in tables]


class _Context(FunctionContext, Protocol):
    """What `_LookupNode` keeps for its backward pass."""

    lookup: Lookup | NativeRead
    tables: Sequence[torch.Tensor]
    targets: Targets
    pins: Sequence[Pin]  # for dynamic tables
    is_sparse: bool  # tells the search for the cause of a dense gradient to skip this node
    weights_shape: torch.Size  # if the per-sample weights need a gradient
    indexing: tuple[str, Sequence[Any], list[int], Line | None] | None  # see `stand_for_indexing`
    metadata: dict[object, object]
    owns_gradient: bool  # set if the result is divided, so that its gradient is a new tensor
    unused: set[int]  # the `id` of each table that has no share in the gradient; see `note_unused`


class _LookupNode(torch.autograd.Function):
    """Takes the finished lookup, the per-sample weights or None, and then the tables."""

    @staticmethod
    def forward(
        ctx: _Context, finished: tuple[Any, ...], weights: torch.Tensor | None, *_: torch.Tensor
    ) -> torch.Tensor:
        ctx.lookup, ctx.tables, targets, ctx.pins, out = finished
        ctx.targets, ctx.is_sparse, ctx.indexing = targets, True, None
        ctx.set_materialize_grads(False)
        targets.add(ctx)
        for pin in ctx.pins:
            pin.node = weakref.ref(ctx)
        if not (targets.are_watched and _SEES_WALKS):  # Others could hook the tables' nodes unseen.
            _hook_into_tables(ctx)
        if internals.running_ddp() is not None:
            for accumulator, table in zip(targets.accumulators, ctx.tables, strict=False):
                if accumulator:
                    accumulator.note_wrapper(table)
        if weights is not None and weights.requires_grad:
            assert isinstance(ctx.lookup, Lookup)
            ctx.weights_shape = weights.shape
            ctx.save_for_backward(*() if ctx.lookup.kept_rows else ctx.tables)
        return out

    @staticmethod
    def backward(ctx: _Context, given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if internals.compiler_is_on():  # Compiled autograd has its own way of storing gradients.
            return _outside_the_compiler(ctx, given, False)
        return _backward(ctx, given, True)


def stand_for_indexing(
    ctx: _Context, description: str, arguments: Sequence[Any], line: Line | None
) -> None:
    """Let the node of a lookup in one table give the gradient that PyTorch's own function would.

    The arguments are the ids, offsets and weights. The user's line is for a warning.
    """
    ctx.indexing = description, arguments, _versions(arguments), line


def _versions(arguments: Sequence[torch.Tensor | None]) -> list[int]:
    return [internals.version(x) for x in arguments if x is not None]


def _hook_into_tables(ctx: _Context, is_in_pass: bool = False) -> None:
    """Let each table's accumulator see what arrives at the table's own node, and who else does."""
    edges = internals.edges_of(ctx)[-len(ctx.tables) :]
    for accumulator, table, (target, _) in zip(ctx.targets.accumulators, ctx.tables, edges):  # noqa: B905
        if accumulator and target is not None:
            is_hidden = is_in_pass and _SEES_WALKS and isinstance(table, Watched)
            accumulator.hook_into(target, table, is_hidden)


_SEES_WALKS = internals.before_following_edges(_LookupNode, _hook_into_tables)


def _backward(
    ctx: _Context, given: torch.Tensor | None, may_leave: bool
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradient of each input. That of a table is sparse only if the table is a leaf."""
    targets, tables = ctx.targets, ctx.tables
    if backend() is not targets.backend:
        with running_on(targets.backend):
            return _backward(ctx, given, may_leave)
    if given is None:
        return _without_gradient(ctx)
    is_recorded, of_weights = torch.is_grad_enabled(), None
    has_own_hooks = "is_hooked" in ctx.__dict__
    if ctx.indexing:
        with internals.subclass_hooks_off():
            accumulator: Any = targets.accumulators[0]
            is_hooked = internals.gradient_hooks(tables[0]) or accumulator.has_hooks_on_node()
            is_seen = is_hooked or has_own_hooks or not internals.accumulates_gradients()
            if is_seen or is_recorded or not takes_sparse_indexing(store_of(tables[0])):
                return None, None, _as_by_pytorch(ctx, given)
        ctx.is_sparse = accumulator.was_indexed = True
    if is_recorded and (given.requires_grad or ctx.needs_input_grad[1]):
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    if given.layout is not torch.strided or not given.data_ptr():  # as for autograd's zeros
        given = given.to_dense().clone()
        if given.numel() and not given.data_ptr():
            raise TypeError(
                f"the gradient of a lookup's result is a {type(given).__name__}, which has no "
                "memory of its own; it must be a plain tensor"
            )
    if type(ctx.lookup) is Lookup and ctx.needs_input_grad[1]:
        of_weights = _weights_gradient(ctx, source_of(given := given.contiguous()))
    if targets.accumulators:
        # With `pools`, another use is waiting for this one's contribution.
        is_checked = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        if is_recorded or has_own_hooks or is_checked or ctx.__dict__.get("pools"):
            may_leave = False
        with internals.subclass_hooks_off():
            may_leave = (
                may_leave and internals.accumulates_gradients() and targets.can_leave(tables)
            )
        if not may_leave or (ctx.pins and any(len(pin.removed) for pin in ctx.pins)):
            return None, of_weights, *_through_autograd(ctx, given)
        if ctx.pins:
            keys.release_after_pass(ctx.pins, tables)
        targets.leave(_only_used(ctx, _gradients(ctx, given, True)), ctx)
    return (None, of_weights) + (None,) * len(tables)


_outside_the_compiler = uncompiled(_backward)


def note_unused(
    ctx: _Context, tables: Sequence[Any], gradients: Sequence[torch.Tensor | None]
) -> None:
    """Tell a node which tables have a gradient, as a pre-hook of the node that divides its result.

    `tables` has the table of each piece, followed by the other tables of the call.
    """
    ctx.unused = set()
    if len(tables) == len(gradients) and not any(map(is_, gradients, repeat(None))):
        return
    used = {id(x) for x, g in zip(tables, gradients) if g is not None}  # noqa: B905
    ctx.unused = set(map(id, tables)) - used


def _only_used(ctx: _Context, gradients: Sequence[Any]) -> Sequence[Any]:
    """Replace the zero gradient of each unused table by None, unless a hook is waiting for it."""
    if not (unused := ctx.__dict__.get("unused")):
        return gradients
    with internals.subclass_hooks_off():
        return [
            None if id(table) in unused and not _is_awaited(table, accumulator) else g
            for g, table, accumulator in zip(
                gradients, ctx.tables, ctx.targets.accumulators, strict=True
            )
        ]


def _is_awaited(table: torch.Tensor, accumulator: Any) -> bool:
    if accumulator is None or accumulator.is_observed() or internals.gradient_hooks(table):
        return True
    return not all(map(keys.is_ours, internals.hooks_after_accumulation(table)))


def _without_gradient(ctx: _Context) -> tuple[torch.Tensor | None, ...]:
    """Handle a result that got no gradient. As the last use, it still returns the pooled sum."""
    if ctx.pins and not internals.keeps_graph():
        for pin in ctx.pins:
            pin.release()
    _hook_into_tables(ctx)
    pooled = [x.gradient(ctx, []) if x else None for x in ctx.targets.accumulators]
    return None, None, *(pooled or [None] * len(ctx.tables))


def _as_by_pytorch(ctx: _Context, given: torch.Tensor) -> torch.Tensor:
    """Return the dense gradient of indexing, for which PyTorch does the read again."""
    assert ctx.indexing
    description, arguments, versions, ctx.metadata[LINE] = ctx.indexing
    if _versions(arguments) != versions:
        raise RuntimeError(
            "the ids, offsets or weights with which a table was read have been modified by an "
            "inplace operation, and are needed for its gradient"
        )
    form, tables, *_ = parsed(description)
    has_graph, alias = torch.is_grad_enabled(), torch.Tensor.detach(ctx.tables[0]).requires_grad_()
    with torch.enable_grad():
        matrix = alias.reshape(len(alias), alias.shape[1:].numel())
        out = by_pytorch.look_up(form, tables, [matrix], *arguments).view(given.shape)
    (dense,) = torch.autograd.grad(out, alias, given.to_dense(), create_graph=has_graph)
    ctx.is_sparse, pooled = False, _without_gradient(ctx)[-1]
    return dense if pooled is None else dense + pooled


def _gradients(ctx: _Context, given: torch.Tensor, is_kept: bool) -> Sequence[GradientPart]:
    """Return the tables' gradients. If they are to be kept, they do not depend on `given`."""
    lookup = ctx.lookup
    if type(lookup) is Lookup and not (backend() is CPU and lookup.pooling.is_linear):
        return [*map(Summed.of, lookup.gradient(source_of(given := given.contiguous())))]
    size = given.nbytes
    held = size + ID_ARRAYS * WORD * lookup.size
    is_ours = "owns_gradient" in ctx.__dict__
    is_large = held > _LARGE_PART * len(ctx.tables)
    if not is_kept or is_ours or is_large:
        head = given.contiguous().resolve_neg()
        parts = lookup.unsummed(head.data_ptr(), head)
        if (
            is_kept
            and is_large
            and held > 2 * given.itemsize * sum(map(Unsummed.stored_size, parts))
        ):
            return summed(parts)
        if not is_kept or head is not given or is_ours:
            return parts
    return lookup.unsummed(*_copy_of(given, size))


def _copy_of(x: torch.Tensor, size: int) -> tuple[int, object]:
    """Return the address and the owner of a contiguous copy of a tensor of that many bytes."""
    strides, out = (
        x.stride(),
        np.empty(size, _BYTE) if size < ALIGNED_FROM else empty((size,), _BYTE),
    )
    is_matrix = len(strides) == 2 and strides[1] == 1  # as for some columns of a wider one
    if size >= _LARGE_PART or x.is_neg() or not (is_matrix or x.is_contiguous()):
        torch.from_numpy(out).view(x.dtype).view(x.shape).copy_(x)
        return address(out), out
    rows, step = (x.shape[0], strides[0] * x.itemsize) if is_matrix else (1, 0)
    return step_kernels.copy_rows(x.data_ptr(), rows, step, size, out), out


def _through_autograd(ctx: _Context, given: torch.Tensor) -> list[torch.Tensor | None]:
    """Return what the node sends to each table."""
    results: list[Any] = []
    parts = _gradients(ctx, given, is_kept=False)
    for part, table, accumulator in zip(parts, ctx.tables, ctx.targets.accumulators, strict=True):
        if accumulator and not (ctx.indexing and table.ndim != 2):
            results.append(as_coo(part))
            continue
        (total,) = summed([part])
        if accumulator:
            values = total.values.view(total.size, *table.shape[1:])
            results.append(as_coo(total._replace(values=values)))
        elif total.size == total.type.shape[0]:
            results.append(total.values)
        else:
            results.append(tensor_of(asarray(total.array(), "dense")))
    if ctx.pins:
        results = keys.for_present_keys(results, ctx.pins, ctx.tables)
    _hook_into_tables(ctx, is_in_pass=True)
    pairs = zip(_only_used(ctx, results), ctx.targets.accumulators, strict=True)
    return [x.gradient(ctx, [] if g is None else [g]) if x else g for g, x in pairs]


@internals.without_subclass_hooks
def _weights_gradient(ctx: _Context, head: Source) -> torch.Tensor:
    """Return the gradient of the per-sample weights, for which the rows are read again."""
    lookup, saved = ctx.lookup, ctx.saved_tensors
    assert isinstance(lookup, Lookup)

    def compute() -> DenseArray:
        if lookup.kept_rows:
            return lookup.weights_gradient(head, [], ctx.weights_shape.numel())
        if any(map(Pin.has_lost_rows, ctx.pins)):
            raise RuntimeError("the gradient of per_sample_weights needs a row that was removed")
        for x, height in zip(saved, lookup.heights, strict=True):
            row = x.shape[1:], as_dtype(x.dtype)
            if len(x) < height or row != ((lookup.pooling.width,), lookup.pooling.dtype):
                raise RuntimeError(
                    "the gradient of per_sample_weights needs a table that has changed"
                )
        tables = saved if len(saved) == 1 else [x.contiguous() for x in saved]
        return lookup.weights_gradient(head, storage_of(tables), ctx.weights_shape.numel())

    return tensor_of(with_locks(map(store_of, saved), compute)).view(ctx.weights_shape)


# `Function.apply` spends microseconds on `torch.func`, which the router has ruled out.
attach: Callable[..., torch.Tensor] = super(torch.autograd.Function, _LookupNode).apply
