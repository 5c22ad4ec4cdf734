"""Bags of ids: pooling a table's rows, and the way back."""

from functools import cache, cached_property
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.validation import as_id_vector, as_starts
from rowsparse.backends import backend
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.rows import dot_rows, rows_at
from rowsparse.kernels.segments import Segments, segment_sum
from rowsparse.program.expr import const, load, reduce, where
from rowsparse.program.program import EACH, Buffer, Program, build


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
        places, end = backend().compact(mask)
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
    def segment_ids(self) -> Array:
        """Each id's bag."""
        return backend().segment_ids(self.starts, len(self._ids))

    def segments(self, with_order: bool) -> Segments:
        if not with_order:
            return Segments(
                self.height,
                *backend().sort_into_segments(self._ids, self.height, self.segment_ids, self._end),
            )
        rows, starts, order = backend().sort_into_segments(self._ids, self.height, None, self._end)
        return Segments(self.height, rows, starts, self.segment_ids[order], order)

    def pool(self, table: Array, mode: str, dtype: DType, weights: Array = None) -> Array:
        rows = rows_at(table, self.ids)
        if mode == "sum":
            return segment_sum(rows, self.starts, dtype, weights)
        out = backend().empty((len(self.starts) - 1, *rows.shape), dtype)
        program = _pool(rows.buffer, dtype, mode)
        backend().run(program, [rows.operand, out], len(self.ids), rows.width, self.starts)
        return out

    def winners(self, table: Array, largest: Array) -> Array:
        """For each bag and column, the first entry that holds the largest value."""
        count, rows, pooled = (
            len(self.ids),
            rows_at(table, self.ids),
            rows_at(largest, self.segment_ids),
        )
        winners = backend().empty(largest.shape, INT64)
        operands = [rows.operand, pooled.operand, backend().arange(count), winners]
        program = _find_winners(rows.buffer, pooled.buffer)
        backend().run(program, operands, count, rows.width, self.starts)
        return winners

    def weights_gradient(self, head: Array, table: Array, dtype: DType) -> Array:
        return dot_rows(
            rows_at(head, self.segment_ids[: self._end]), rows_at(table, self.ids), dtype
        )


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
