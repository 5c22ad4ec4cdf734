"""Segment sums, which add up the rows that belong to one id or to one bag."""

from functools import cache
from typing import NamedTuple

from rowsparse.arrays import hooks
from rowsparse.arrays.base import Array
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.backends import backend
from rowsparse.dtypes import FLOAT64, INT64, DType, sum_type
from rowsparse.kernels.rows import IndexedRows, rows_at
from rowsparse.program.expr import load, present, reduce, where
from rowsparse.program.program import EACH, INDEXED, OPTIONAL, Buffer, Program, build


@cache
def _segment_sum_program(source: Buffer, dtype: DType, weights: Buffer | None) -> Program:
    x = load(0, source.dtype).cast(sum_type(dtype))
    buffers = [source, Buffer(dtype)]
    if weights:
        weight = load(2, weights.dtype).cast(x.dtype)
        x = x * (where(present(0), weight, 0) if source.rows == OPTIONAL else weight)
        buffers.append(weights)
    return build(buffers, {1: reduce("column", x)})


def segment_sum(
    rows: IndexedRows,
    starts: Array,
    dtype: DType,
    weights: Array = None,
    weight_index: Array = None,
) -> Array:
    """Sum `rows`, times their weights, over each run in `starts`."""
    out = backend().empty((len(starts) - 1, *rows.shape), dtype)
    operands, weighting = [rows.operand, out], None
    if weights is not None:
        weighting = Buffer(weights.dtype, EACH if weight_index is None else INDEXED, wide=False)
        operands.append(weights if weight_index is None else (weights, weight_index))
    program = _segment_sum_program(rows.buffer, dtype, weighting)
    backend().run(program, operands, len(rows.index), rows.width, starts)
    return out


def sum_duplicates(data: Array, ids: Array, limit: int) -> tuple[Array, Array]:
    """The sum of the rows of `data` for each distinct id, and those ids in order."""
    distinct, starts, order = backend().sort_into_segments(ids, limit)
    return segment_sum(rows_at(data, order), starts, data.dtype), distinct


hooks.sum_duplicates = sum_duplicates


def mean_weights(starts: Array) -> Array:
    """What each entry of a group counts for in its mean."""
    return 1 / (starts[1:] - starts[:-1]).clip(1).astype(FLOAT64)


class Segments(NamedTuple):
    """The entries of a lookup, sorted into a run for each distinct id. It owns its arrays."""

    height: int
    rows: Array  # the distinct ids
    starts: Array
    bags: Array  # each entry's row of the result
    order: Array = None  # and its place among the ids, if that was asked for

    def sum(self, head: Array, dtype: DType, *weights: Array) -> RowSparseArray:
        """The table's gradient. `weights` are as `segment_sum` takes them."""
        data = segment_sum(rows_at(head, self.bags), self.starts, dtype, *weights)
        return row_sparse(data, Pattern(self.rows), self.height)

    def to_winners(self, head: Array, dtype: DType, winners: Array) -> RowSparseArray:
        """The table's gradient when each bag gave its largest values."""
        heads = rows_at(head, self.bags)
        data = backend().empty((len(self.rows), *heads.shape), dtype)
        operands = [heads.operand, (winners, self.bags), self.order, data]
        program = _to_winners(head.dtype, dtype)
        backend().run(program, operands, len(self.bags), heads.width, self.starts)
        return row_sparse(data, Pattern(self.rows), self.height)


@cache
def _to_winners(head: DType, dtype: DType) -> Program:
    share = where(load(1, INT64).equals(load(2, INT64)), load(0, head), 0)
    inputs = [Buffer(head, INDEXED), Buffer(INT64, INDEXED), Buffer(INT64, EACH, wide=False)]
    return build([*inputs, Buffer(dtype)], {3: reduce("column", share)})
