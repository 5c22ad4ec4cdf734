"""The backward pass of every lookup, as a node of autograd that is made after the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import as_dtype
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.lookup import Head, Lookup, TableMemory
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import (
    GradientAccumulator,
    accumulator_of,
    rows_as_gradient,
)
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.lookup.keys import for_present_keys
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.store import store_of, with_locks
from rowsparse.torch.views import source_of, tensor_of

NO_SECOND_DERIVATIVE = (
    "rowsparse.torch's modules have no second derivative (create_graph=True); "
    "call rs.embedding or rs.embedding_bag on the weight instead"
)


def storage_of(tables: Sequence[torch.Tensor]) -> TableMemory:
    """Return the rows of tables for a `Lookup`. Several must be contiguous."""
    return source_of(tables[0]) if len(tables) == 1 else [x.data_ptr() for x in tables]


class _Context(FunctionContext, Protocol):
    """What `_LookupNode` keeps for its backward pass."""

    next_functions: Sequence[tuple[Any, int]]  # the node of each input that is a tensor
    lookup: Lookup  # or, from `bound.py`, a `SortedBatch`, which can stand in for a plain sum
    backend: CurrentBackend
    is_sparse: bool  # tells the search for the cause of a dense gradient to skip this node
    accumulators: list[GradientAccumulator | None]  # for the tables that are leaves
    pins: Sequence[Pin]  # for dynamic tables
    leaves: Sequence[torch.Tensor]  # the dynamic tables
    weights_shape: torch.Size


class _LookupNode(torch.autograd.Function):
    """Takes the finished lookup, the per-sample weights or None, and then the tables."""

    @staticmethod
    def forward(
        ctx: _Context,
        finished: tuple[Lookup, Sequence[Pin], torch.Tensor],
        weights: torch.Tensor | None,
        *tables: torch.Tensor,
    ) -> torch.Tensor:
        ctx.lookup, ctx.pins, out = finished
        ctx.backend, ctx.accumulators, ctx.is_sparse = backend(), [], True
        ctx.set_materialize_grads(False)
        if ctx.pins:
            ctx.leaves = tables
        if tables[0].requires_grad:
            for table, (target, _) in zip(tables, ctx.next_functions[weights is not None :]):  # noqa: B905
                accumulator = accumulator_of(table) if table.is_leaf else None
                ctx.accumulators.append(accumulator)
                if accumulator:
                    accumulator.add_use(ctx, table, target)
        if weights is not None and weights.requires_grad:
            ctx.weights_shape = weights.shape
            ctx.save_for_backward(*() if ctx.lookup.kept_rows else tables)
        return out

    @staticmethod
    @uncompiled
    def backward(ctx: _Context, given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if backend() is ctx.backend and given is not None:
            return _backward(ctx, given)
        with running_on(ctx.backend):
            return _without_gradient(ctx) if given is None else _backward(ctx, given)


def _without_gradient(ctx: _Context) -> tuple[torch.Tensor | None, ...]:
    """Handle a result that got no gradient. As the last use, it still returns the pooled sum."""
    if ctx.pins and not internals.keeps_graph():
        for pin in ctx.pins:
            pin.release()
    pooled = [x.gradient(ctx, []) if x else None for x in ctx.accumulators]
    return None, None, *(pooled or [None] * len(ctx.lookup.heights))


def _backward(ctx: _Context, given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Return the gradient of each input. That of a table is sparse only if the table is a leaf."""
    lookup, of_weights = ctx.lookup, ctx.needs_input_grad[1]
    if torch.is_grad_enabled() and (given.requires_grad or of_weights):
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    if given.layout is not torch.strided or not given.data_ptr():  # as for autograd's zeros
        given = given.to_dense().clone()
    if step := _row_step(given, lookup.pooling.width):
        head: Head = given.data_ptr(), step
    else:
        head = source_of(given := given.contiguous()), 1
    results: list[Any] = [None, _weights_gradient(ctx, head) if of_weights else None]
    if not ctx.accumulators:
        return *results, *[None] * len(lookup.heights)
    for k, (rows, values) in enumerate(lookup.gradient(head)):
        if ctx.accumulators[k] is None and len(rows) == lookup.heights[k]:
            results.append(tensor_of(values))
        elif ctx.accumulators[k] is None:
            g = row_sparse(values, Pattern(rows), lookup.heights[k])
            results.append(tensor_of(asarray(g, "dense")))
        else:
            results.append(rows_as_gradient(rows, values, lookup.heights[k]))
    if ctx.pins:
        results[2:] = for_present_keys(results[2:], ctx.pins, ctx.leaves)
    for k, accumulator in enumerate(ctx.accumulators, 2):
        if accumulator:
            results[k] = accumulator.gradient(ctx, [results[k]])
    return tuple(results)


def _row_step(head: torch.Tensor, width: int) -> int:
    """Return the distance between the rows of a matrix, in rows, or 0 if it has to be copied.

    The gradient of `torch.cat` gives each table some columns of a wider matrix.
    """
    strides = head.stride()
    if len(strides) != 2 or strides[1] != 1 or head.shape[1] != width or strides[0] % (width or 1):
        return 0
    return strides[0] // (width or 1) if backend() is CPU and not head.is_neg() else 0


@internals.without_subclass_hooks
def _weights_gradient(ctx: _Context, head: Head) -> torch.Tensor:
    """Return the gradient of the per-sample weights, for which the rows are read again."""
    lookup, saved = ctx.lookup, ctx.saved_tensors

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
