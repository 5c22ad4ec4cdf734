"""The backward pass of every lookup, as a node of autograd that is made after the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.backends import CurrentBackend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import as_dtype
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.lookup import Lookup
from rowsparse.kernels.rows import IndexedRows, rows_at
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import (
    GradientAccumulator,
    accumulator_of,
    rows_as_gradient,
)
from rowsparse.torch.interop.function_context import FunctionContext
from rowsparse.torch.lookup.keys import for_present_keys
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.store import store_of, with_locks
from rowsparse.torch.views import tensor_of, view_of

NO_SECOND_DERIVATIVE = (
    "rowsparse.torch's modules have no second derivative (create_graph=True); "
    "call rs.embedding or rs.embedding_bag on the weight instead"
)


class Record(NamedTuple):
    """What the backward pass needs to know of the forward pass of one part of a lookup."""

    lookup: Lookup
    backend: CurrentBackend
    heights: Sequence[int]  # of the tables
    width: int
    by_frequency: bool
    pins: Sequence[Pin]  # for dynamic tables


def rows_in(lookup: Lookup, tables: Sequence[torch.Tensor]) -> IndexedRows:
    """Select each id's row lazily. Several tables must be contiguous, and of one width and type."""
    if len(tables) == 1:
        return rows_at(view_of(tables[0]), lookup.bags.ids)
    addresses = [x.data_ptr() for x in tables]
    return lookup.rows_at(addresses, tables[0].shape[1], as_dtype(tables[0].dtype))


class _Context(FunctionContext, Protocol):
    """What `_LookupNode` keeps for its backward pass."""

    next_functions: Sequence[tuple[Any, int]]  # the node of each input that is a tensor
    record: Record
    accumulators: list[GradientAccumulator | None]  # for the tables that are leaves
    leaves: Sequence[torch.Tensor]  # the tables, if they are dynamic
    weights_shape: torch.Size


class _LookupNode(torch.autograd.Function):
    """Takes the record with the result, the per-sample weights or None, and then the tables."""

    @staticmethod
    def forward(
        ctx: _Context,
        done: tuple[Record, torch.Tensor],
        weights: torch.Tensor | None,
        *tables: torch.Tensor,
    ) -> torch.Tensor:
        ctx.record, out = done
        ctx.accumulators, ctx.leaves = [], tables if ctx.record.pins else ()
        if ctx.needs_input_grad[2]:
            for table, (target, _) in zip(tables, ctx.next_functions[-len(tables) :], strict=True):
                ctx.accumulators.append(
                    accumulator := accumulator_of(table) if table.is_leaf else None
                )
                if accumulator:
                    accumulator.add_use(ctx, target)
        if weights is not None and ctx.needs_input_grad[1]:
            ctx.weights_shape = weights.shape
            ctx.save_for_backward(*tables)
        return out

    @staticmethod
    @uncompiled
    def backward(ctx: _Context, given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        record, (_, of_weights, of_tables, *_) = ctx.record, ctx.needs_input_grad
        if torch.is_grad_enabled() and (given.requires_grad or of_weights):
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        if given.layout is not torch.strided or not given.data_ptr():  # as for autograd's zeros
            given = given.to_dense().clone()
        with running_on(record.backend):
            head = view_of(given.contiguous()).reshape(
                (len(record.lookup.bags.starts) - 1, record.width)
            )
            weights_gradient = _weights_gradient(ctx, head) if of_weights else None
            gradients = _table_gradients(ctx, head) if of_tables else [None] * len(record.heights)
        return None, weights_gradient, *gradients


def _table_gradients(ctx: _Context, head: DenseArray) -> list[torch.Tensor | None]:
    """Return what goes to each table. Only a leaf gets a sparse gradient."""
    lookup, _, heights, _, by_frequency, pins = ctx.record
    gradients = [
        rows_as_gradient(rows, values, height) if accumulator else _dense(rows, values, height)
        for (rows, values), height, accumulator in zip(
            lookup.gradient(head, by_frequency), heights, ctx.accumulators, strict=True
        )
    ]
    if pins:
        gradients = for_present_keys(gradients, pins, ctx.leaves)
    return [
        accumulator.gradient(ctx, [g]) if accumulator else g
        for g, accumulator in zip(gradients, ctx.accumulators, strict=True)
    ]


def _dense(rows: DenseArray, values: DenseArray, height: int) -> torch.Tensor:
    return tensor_of(asarray(row_sparse(values, Pattern(rows), height), "dense"))


@internals.without_subclass_hooks
def _weights_gradient(ctx: _Context, head: DenseArray) -> torch.Tensor:
    """Return the gradient of the per-sample weights, for which the rows are read again."""
    lookup, _, heights, width, _, pins = ctx.record
    saved = ctx.saved_tensors

    def compute() -> DenseArray:
        if any(np.isin(pin.removed, pin.rows).any() for pin in pins if len(pin.removed)):
            raise RuntimeError("the gradient of per_sample_weights needs a row that was removed")
        for x, height in zip(saved, heights, strict=True):
            if len(x) < height or x.shape[1:] != (width,) or as_dtype(x.dtype) != head.dtype:
                raise RuntimeError(
                    "the gradient of per_sample_weights needs a table that has changed"
                )
        tables = saved if len(saved) == 1 else [x.contiguous() for x in saved]
        return lookup.weights_gradient(head, rows_in(lookup, tables), ctx.weights_shape.numel())

    return tensor_of(with_locks(map(store_of, saved), compute)).view(ctx.weights_shape)


# `Function.apply` spends microseconds on `torch.func`, which the router has ruled out.
attach: Callable[..., torch.Tensor] = super(torch.autograd.Function, _LookupNode).apply
