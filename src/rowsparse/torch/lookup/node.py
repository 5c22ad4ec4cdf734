"""The backward pass of every lookup, as a node of autograd that is made after the forward pass.

The node keeps its true edges to the tables. While nothing observes their gradients, it sends
nothing along those, and adds a part to each table's pending gradient. Otherwise it returns COO
tensors, through `autograd/accumulation.py`.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch

from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.cpu.memory import ALIGNED_FROM, empty
from rowsparse.backends.cpu.records import ID_ARRAYS, WORD
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Source
from rowsparse.dtypes import as_dtype
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.lookup import Lookup, TableMemory
from rowsparse.kernels.native_lookup import NativeRead
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import GradientAccumulator, accumulator_of
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.lookup import keys
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.pending_gradient import GradientPart, Summed, summed
from rowsparse.torch.table.store import Store, store_of, with_locks
from rowsparse.torch.views import source_of, tensor_of

NO_SECOND_DERIVATIVE = (
    "rowsparse.torch's modules have no second derivative (create_graph=True); "
    "call rs.embedding or rs.embedding_bag on the weight instead"
)


_LARGE_PART = 1 << 20  # bytes from which a part is summed at once, if that makes it much smaller

# The properties of a table that must stay as they are for its gradient to be left pending.
signature_of = attrgetter("shape", "dtype", "device", "requires_grad")


def storage_of(tables: Sequence[torch.Tensor]) -> TableMemory:
    """Return the rows of tables for a `Lookup`. Several must be contiguous."""
    return source_of(tables[0]) if len(tables) == 1 else [x.data_ptr() for x in tables]


class _Context(FunctionContext, Protocol):
    """What `_LookupNode` keeps for its backward pass."""

    metadata: dict[object, object]
    lookup: Lookup | NativeRead
    tables: Sequence[torch.Tensor]  # all or none of which need a gradient
    stores: Sequence[Store | None]
    signatures: list[tuple[Any, ...]]  # of the tables at the lookup
    pins: Sequence[Pin]  # for dynamic tables
    backend: CurrentBackend
    is_sparse: bool  # tells the search for the cause of a dense gradient to skip this node
    accumulators: list[GradientAccumulator | None]  # for the tables that are leaves
    left_in: int  # the last pass in which the gradients were left pending; see `Uses`
    weights_shape: torch.Size


class _LookupNode(torch.autograd.Function):
    """Takes the finished lookup, the per-sample weights or None, and then the tables."""

    @staticmethod
    def forward(
        ctx: _Context, finished: tuple[Any, ...], weights: torch.Tensor | None, *_: torch.Tensor
    ) -> torch.Tensor:
        ctx.lookup, ctx.tables, ctx.stores, ctx.signatures, ctx.pins, out = finished
        ctx.backend, ctx.accumulators, ctx.is_sparse = backend(), [], True
        ctx.set_materialize_grads(False)
        if ctx.tables[0].requires_grad:
            _add_uses(ctx)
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


def _add_uses(ctx: _Context) -> None:
    """Tell the tables' accumulators of the node."""
    reference, is_wrapped, are_watched = weakref.ref(ctx), internals.running_ddp(), _SEES_WALKS
    for table, store, signature in zip(ctx.tables, ctx.stores, ctx.signatures):  # noqa: B905
        accumulator = store.accumulator if store else None
        if not accumulator and table.is_leaf:
            accumulator = accumulator_of(table)
        ctx.accumulators.append(accumulator)
        if accumulator:
            accumulator.uses.add(reference, signature[0])
            if is_wrapped is not None:
                accumulator.wrapper.note(table)
        if store and not store.stays_watched:
            are_watched = False
    if not are_watched:  # Anyone could get at the tables' own nodes, and give them hooks, unseen.
        _hook_into_tables(ctx)


def _hook_into_tables(ctx: _Context) -> None:
    """Let each table's accumulator see what arrives at the table's own node, and who else does."""
    edges = internals.edges_of(ctx)[-len(ctx.tables) :]
    for accumulator, table, (target, _) in zip(ctx.accumulators, ctx.tables, edges):  # noqa: B905
        if accumulator and target is not None:
            accumulator.hook_into(target, table)


_SEES_WALKS = internals.before_following_edges(_LookupNode, _hook_into_tables)


def _backward(
    ctx: _Context, given: torch.Tensor | None, may_leave: bool
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradient of each input. That of a table is sparse only if the table is a leaf."""
    if backend() is not ctx.backend:
        with running_on(ctx.backend):
            return _backward(ctx, given, may_leave)
    if given is None:
        return _without_gradient(ctx)
    is_recorded, of_weights = torch.is_grad_enabled(), ctx.needs_input_grad[1]
    if is_recorded and (given.requires_grad or of_weights):
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    if given.layout is not torch.strided or not given.data_ptr():  # as for autograd's zeros
        given = given.to_dense().clone()
    first = (
        None,
        _weights_gradient(ctx, source_of(given := given.contiguous())) if of_weights else None,
    )
    if not ctx.accumulators:
        return *first, *[None] * len(ctx.tables)
    if may_leave and not is_recorded and internals.accumulates_gradients():
        with internals.subclass_hooks_off():
            if _leave_pending(ctx, given):
                return first + (None,) * len(ctx.tables)
    return *first, *_through_autograd(ctx, given)


_outside_the_compiler = uncompiled(_backward)


def _without_gradient(ctx: _Context) -> tuple[torch.Tensor | None, ...]:
    """Handle a result that got no gradient. As the last use, it still returns the pooled sum."""
    if ctx.pins and not internals.keeps_graph():
        for pin in ctx.pins:
            pin.release()
    _hook_into_tables(ctx)
    pooled = [x.gradient(ctx, []) if x else None for x in ctx.accumulators]
    return None, None, *(pooled or [None] * len(ctx.tables))


def _leave_pending(ctx: _Context, given: torch.Tensor) -> bool:
    """Add to the tables' pending gradients and return True, unless any has to be seen at once."""
    if ctx.metadata or [*map(signature_of, ctx.tables)] != ctx.signatures:
        return False  # Another use may be waiting for this one's contribution.
    for table, store, accumulator in zip(ctx.tables, ctx.stores, ctx.accumulators):  # noqa: B905
        if not (store and store.followers and accumulator and accumulator.can_leave(table)):
            return False
    if not internals.calls_hooks_without_gradient():
        return False
    if ctx.pins:
        if any(len(pin.removed) for pin in ctx.pins):
            return False
        keys.release_after_pass(ctx.pins, ctx.tables)
    parts = _gradients(ctx, given, is_kept=True)
    reference = weakref.ref(ctx)
    ctx.left_in = number = internals.current_backward_pass()
    for accumulator, part in zip(ctx.accumulators, parts):  # noqa: B905
        accumulator.leave(part, reference, number)  # type: ignore[union-attr]
    return True


def _gradients(ctx: _Context, given: torch.Tensor, is_kept: bool) -> Sequence[GradientPart]:
    """Return the tables' gradients. If they are to be kept, they do not depend on `given`."""
    lookup = ctx.lookup
    if type(lookup) is Lookup and not (ctx.backend is CPU and lookup.pooling.is_linear):
        return [*map(Summed.of, lookup.gradient(source_of(given := given.contiguous())))]
    head, size = given.contiguous().resolve_neg(), given.nbytes
    parts = lookup.unsummed(head.data_ptr(), head)
    if not is_kept:
        return summed(parts)
    if (held := size + ID_ARRAYS * WORD * parts[0].size * len(parts)) > _LARGE_PART * len(parts):
        elements = sum(x.row_count() * x.type.shape[1] for x in parts)
        if held > 2 * elements * given.itemsize:
            return summed(parts)
    if head is not given:
        return parts
    if size < ALIGNED_FROM:
        head = given.clone(memory_format=torch.contiguous_format)
    else:
        head = tensor_of(empty(given.shape, parts[0].type.dtype)).copy_(given)
    return lookup.unsummed(head.data_ptr(), head)


def _through_autograd(ctx: _Context, given: torch.Tensor) -> list[torch.Tensor | None]:
    """Return what the node sends to each table."""
    results: list[Any] = []
    parts: Any = _gradients(ctx, given, is_kept=False)
    for part, accumulator in zip(parts, ctx.accumulators, strict=True):
        if accumulator:
            results.append(part.coo())
        elif part.size == part.type.shape[0]:
            results.append(part.values)
        else:
            results.append(tensor_of(asarray(part.array(), "dense")))
    if ctx.pins:
        results = keys.for_present_keys(results, ctx.pins, ctx.tables)
    _hook_into_tables(ctx)
    pairs = zip(results, ctx.accumulators, strict=True)
    return [accumulator.gradient(ctx, [g]) if accumulator else g for g, accumulator in pairs]


@internals.without_subclass_hooks
def _weights_gradient(ctx: _Context, head: Source) -> torch.Tensor:
    """Return the gradient of the per-sample weights, for which the rows are read again."""
    lookup, saved = ctx.lookup, ctx.saved_tensors
    assert isinstance(lookup, Lookup)

    def compute() -> DenseArray:
        if lookup.kept_rows:
            return lookup.weights_gradient(head, [], ctx.weights_shape.numel())
        if any(np.isin(pin.removed, pin.rows).any() for pin in ctx.pins if len(pin.removed)):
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
