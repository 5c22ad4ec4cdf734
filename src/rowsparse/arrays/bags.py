"""Bags of ids: pooling a table's rows, and the way back."""

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from rowsparse.arrays.inputs import as_id_vector, as_starts
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.rows import dot_rows, rows_at, sum_runs
from rowsparse.arrays.types import Array
from rowsparse.backends import backend
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.program.expr import const, load, reduce, where
from rowsparse.program.program import EACH, INDEXED, Buffer, Program, build


def mean_shares(starts: Array) -> Array:
    """What each entry of a group counts for in its mean."""
    return 1 / (starts[1:] - starts[:-1]).clip(1).astype(FLOAT64)


class Runs(NamedTuple):
    """The entries of a lookup, sorted into a run for each distinct id. It owns its arrays."""

    height: int
    rows: Array  # the distinct ids
    starts: Array
    bags: Array  # each entry's row of the result
    order: Array = None  # and its place among the ids, if that was asked for

    def sum(self, head: Array, dtype: DType, *weights: Array) -> RowSparseArray:
        """The table's gradient. `weights` are as `sum_runs` takes them."""
        data = sum_runs(rows_at(head, self.bags), self.starts, dtype, *weights)
        return row_sparse(data, Pattern(self.rows), self.height)

    def to_winners(self, head: Array, dtype: DType, winners: Array) -> RowSparseArray:
        """The table's gradient when each bag gave its largest values."""
        heads = rows_at(head, self.bags)
        data = backend().empty((len(self.rows), *heads.shape), dtype)
        operands = [heads.operand, (winners, self.bags), self.order, data]
        program = _to_winners(head.dtype, dtype)
        backend().run(program, operands, len(self.bags), heads.width, self.starts)
        return row_sparse(data, Pattern(self.rows), self.height)


class Bags:
    """Ids that are in range, and where each bag starts, followed by the number of ids."""

    def __init__(self, ids: Array, starts: Array, height: int, end: Any = None):
        """If ids follow the last bag, `end` is the backend's promise of where they begin."""
        self._ids, self.starts, self.height, self._end = ids, starts, height, end

    @cached_property
    def ids(self) -> Array:
        return self._ids[: self._end]

    def without(self, padding: int) -> tuple["Bags", Array]:
        """The bags without that id, and the former places of the rest."""
        mask, count = self._ids != padding, len(self._ids)
        if self._end is not None:
            mask = mask & (backend().arange(count) < self.starts[-1])
        places, end = backend().keep(mask)
        ids = self._ids[places.clip(0, count - 1)]
        return Bags(ids, places.searchsorted(self.starts), self.height, end), places

    def without_last(self) -> "Bags":
        return Bags(self._ids, self.starts[:-1], self.height, backend().promise(self.starts[-2]))

    @classmethod
    def checked(cls, ids: Array, offsets: Array, height: int) -> "Bags":
        ids = as_id_vector(ids, height, "ids")
        starts = as_starts(offsets, len(ids), "offsets")
        if len(ids) and not len(starts):
            raise ValueError(f"offsets is empty, so the {len(ids)} ids are in no bag")
        return cls(ids, np.append(starts, len(ids)), height)

    @cached_property
    def owners(self) -> Array:
        """Each id's bag."""
        return backend().owners(self.starts, len(self._ids))

    def runs(self, with_order: bool) -> Runs:
        if not with_order:
            return Runs(
                self.height, *backend().group(self._ids, self.height, self.owners, self._end)
            )
        rows, starts, order = backend().group(self._ids, self.height, None, self._end)
        return Runs(self.height, rows, starts, self.owners[order], order)

    def pool(self, table: Array, mode: str, dtype: DType, weights: Array = None) -> Array:
        rows = rows_at(table, self.ids)
        if mode == "sum":
            return sum_runs(rows, self.starts, dtype, weights)
        out = backend().empty((len(self.starts) - 1, *rows.shape), dtype)
        program = _pool(rows.buffer, dtype, mode)
        backend().run(program, [rows.operand, out], len(self.ids), rows.width, self.starts)
        return out

    def winners(self, table: Array, largest: Array) -> Array:
        """For each bag and column, the first entry that holds the largest value."""
        count, rows, pooled = len(self.ids), rows_at(table, self.ids), rows_at(largest, self.owners)
        winners = backend().empty(largest.shape, INT64)
        operands = [rows.operand, pooled.operand, backend().arange(count), winners]
        program = _find_winners(rows.buffer, pooled.buffer)
        backend().run(program, operands, count, rows.width, self.starts)
        return winners

    def weights_gradient(self, head: Array, table: Array, dtype: DType) -> Array:
        return dot_rows(rows_at(head, self.owners[: self._end]), rows_at(table, self.ids), dtype)


@cache
def _pool(rows: Buffer, dtype: DType, mode: str) -> Program:
    x = load(0, rows.dtype)
    count = reduce("down", const(1, FLOAT64))
    pooled = (
        reduce("column", x.cast(FLOAT64)) / count if mode == "mean" else reduce("column", x, "max")
    )
    return build([rows, Buffer(dtype)], {1: where(count > 0, pooled, 0)})


@cache
def _find_winners(rows: Buffer, pooled: Buffer) -> Program:
    x, largest = load(0, rows.dtype), load(1, pooled.dtype)
    wins = where(x.equals(x), x.equals(largest), const(1, x.equals(x).dtype))  # NaN is the largest
    first = -reduce("column", where(wins, -load(2, INT64), -(2**62)), "max")
    return build([rows, pooled, Buffer(INT64, EACH, wide=False), Buffer(INT64)], {3: first})


@cache
def _to_winners(head: DType, dtype: DType) -> Program:
    share = where(load(1, INT64).equals(load(2, INT64)), load(0, head), 0)
    inputs = [Buffer(head, INDEXED), Buffer(INT64, INDEXED), Buffer(INT64, EACH, wide=False)]
    return build([*inputs, Buffer(dtype)], {3: reduce("column", share)})
