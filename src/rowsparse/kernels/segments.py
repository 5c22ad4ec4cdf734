"""Segment sums, which add up the rows that belong to one id or to one bag."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rowsparse.arrays import hooks
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64, INT64, DType, sum_type
from rowsparse.kernels.rows import IndexedRows, rows_at
from rowsparse.program.expr import load, present, reduce, where
from rowsparse.program.program import EACH, INDEXED, OPTIONAL, Buffer, Program, build

_buffer = cache(Buffer)  # which is quicker than making one


@cache
def segment_sum_program(source: Buffer, dtype: DType, weights: Buffer | None) -> Program:
    """Build the program for `segment_sum`. An absent row adds zero, whatever its weight is."""
    x = load(0, source.dtype).cast(sum_type(dtype))
    buffers = [source, Buffer(dtype)]
    if weights:
        weight = load(2, weights.dtype).cast(x.dtype)
        x = x * (where(present(0), weight, 0) if source.rows == OPTIONAL else weight)
        buffers.append(weights)
    return build(buffers, {1: reduce("column", x)})


def segment_sum(
    rows: IndexedRows,
    starts: DenseArray,
    dtype: DType,
    weights: DenseArray | None = None,
    weight_index: DenseArray | None = None,
) -> DenseArray:
    """Return the sum of `rows` over each segment in `starts`.

    Given `weights`, row `i` is first multiplied by `weights[i]`, or by `weights[weight_index[i]]`
    if there is such an index.
    """
    out = backend().empty((starts.shape[0] - 1, *rows.shape), dtype)
    operands: list[KernelOperand] = [rows.operand, out]
    weighting = None
    if weights is not None:
        weighting = _buffer(weights.dtype, EACH if weight_index is None else INDEXED, False)
        operands.append(weights if weight_index is None else (weights, weight_index))
    program = segment_sum_program(_buffer(rows.dtype, rows.kind), dtype, weighting)
    backend().run(program, operands, rows.index.shape[0], rows.width, starts)
    return out


def bound_weighted_sum(
    row: Shape, source: DType, weights: DType, dtype: DType
) -> Callable[[KernelOperand, KernelOperand, int, DenseArray], DenseArray]:
    """Return a weighted `segment_sum` of a dense array's rows, with its program built in advance.

    The function takes the kernel operand for the rows, the one for the weights, the number of rows
    to sum, and the segments' starts.
    """
    weighting = Buffer(weights, EACH, False)
    program, width = segment_sum_program(Buffer(source, INDEXED), dtype, weighting), math.prod(row)

    def run(
        rows: KernelOperand, factors: KernelOperand, count: int, starts: DenseArray
    ) -> DenseArray:
        out = (device := backend()).empty((starts.shape[0] - 1, *row), dtype)
        device.run(program, [rows, out, factors], count, width, starts)
        return out

    return run


def sum_duplicates(data: DenseArray, ids: DenseArray, limit: int) -> tuple[DenseArray, DenseArray]:
    """Sum the rows of `data` that share an id, and return the sums with the sorted distinct ids.

    Every id must be below `limit`.
    """
    distinct, starts, order = backend().sort_into_segments(ids, limit)
    return segment_sum(rows_at(data, order), starts, data.dtype), distinct


hooks.sum_duplicates = sum_duplicates


def mean_weights(starts: DenseArray) -> DenseArray:
    """Return one over the length of each segment, as float64. An empty segment gives 1."""
    return 1 / (starts[1:] - starts[:-1]).clip(1).astype(FLOAT64)


class Segments(NamedTuple):
    """The entries of a lookup, sorted into a segment for each distinct id. It owns its arrays."""

    height: int  # the number of rows in the table
    rows: DenseArray  # the distinct ids
    starts: DenseArray
    bags: DenseArray  # each entry's row of the lookup's result
    order: DenseArray | None = None  # each entry's position before sorting, if it was asked for

    def sum(
        self, head: DenseArray | RowSparseArray, dtype: DType, *weights: DenseArray | None
    ) -> RowSparseArray:
        """Return the table's gradient, by summing the head gradient's rows for each id.

        `weights` are the optional `weights` and `weight_index` of `segment_sum`.
        """
        data = segment_sum(rows_at(head, self.bags), self.starts, dtype, *weights)
        return row_sparse(data, Pattern(self.rows), self.height)

    def sum_at_argmax(self, heads: IndexedRows, dtype: DType, argmax: DenseArray) -> RowSparseArray:
        """Return the table's gradient for max pooling, which needs `order`.

        `heads` has the head gradient's row for each of `bags`. Each element goes to the entry that
        `argmax`, the result of `Bags.argmax`, names for its bag and column.
        """
        data = backend().empty((self.rows.shape[0], *heads.shape), dtype)
        assert self.order is not None
        operands: list[KernelOperand] = [heads.operand, (argmax, self.bags), self.order, data]
        program = _max_gradient_program(heads.dtype, dtype)
        backend().run(program, operands, self.bags.shape[0], heads.width, self.starts)
        return row_sparse(data, Pattern(self.rows), self.height)


@cache
def _max_gradient_program(head: DType, dtype: DType) -> Program:
    """Build the program that sums the head gradient over the entries that attained a maximum."""
    contribution = where(load(1, INT64).equals(load(2, INT64)), load(0, head), 0)
    inputs = [Buffer(head, INDEXED), Buffer(INT64, INDEXED), Buffer(INT64, EACH, wide=False)]
    return build([*inputs, Buffer(dtype)], {3: reduce("column", contribution)})
