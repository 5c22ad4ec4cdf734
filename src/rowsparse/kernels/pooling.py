"""Kernels that pool a table's rows over bags of ids, and that compute the gradients of pooling."""

from functools import cache, cached_property
from typing import SupportsIndex

import numpy as np

from rowsparse.arrays.base import ArrayLike
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.validation import as_id_vector, as_starts
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.rows import dot_rows, rows_at
from rowsparse.kernels.segments import Segments, segment_sum
from rowsparse.program.expr import const, load, reduce, where
from rowsparse.program.program import EACH, Buffer, Program, build


class Bags:
    """The ids of a pooled lookup, divided into consecutive bags.

    The constructor trusts its arguments. `Bags.checked` validates those of a user.

    Args:
        ids: The ids of all bags, each of which is in range.
        starts: The position of each bag's first id, followed by the number of ids in bags.
        height: The number of rows in the table.
        end: If unused ids follow the last bag, the position where they begin. It is a promise from
            the backend, because reading it may wait for the device.
    """

    def __init__(
        self, ids: DenseArray, starts: DenseArray, height: int, end: SupportsIndex | None = None
    ):
        self._ids, self.starts, self.height, self._end = ids, starts, height, end

    @cached_property
    def ids(self) -> DenseArray:
        """The ids that lie in a bag."""
        return self._ids[: self._end]

    def without(self, padding: int | DenseArray) -> tuple["Bags", DenseArray]:
        """Return the bags without the id `padding`, and the former positions of the other ids."""
        mask, count = self._ids != padding, len(self._ids)
        if self._end is not None:
            mask = mask & (backend().arange(count) < self.starts[-1])
        places, end = backend().compact(mask)
        ids = self._ids[places.clip(0, count - 1)]
        return Bags(ids, places.searchsorted(self.starts), self.height, end), places

    def without_last(self) -> "Bags":
        """Return all bags but the last, whose ids are then unused."""
        return Bags(self._ids, self.starts[:-1], self.height, backend().promise(self.starts[-2]))

    @classmethod
    def checked(cls, ids: ArrayLike, offsets: ArrayLike, height: int) -> "Bags":
        """Build bags from a user's ids and the offset of each bag, after validating both."""
        ids = as_id_vector(ids, height, "ids")
        starts = as_starts(offsets, len(ids), "offsets")
        if len(ids) and not len(starts):
            raise ValueError(f"offsets is empty, so the {len(ids)} ids are in no bag")
        return cls(ids, np.append(starts, len(ids)), height)

    @cached_property
    def segment_ids(self) -> DenseArray:
        """The number of the bag that each id lies in."""
        return backend().segment_ids(self.starts, len(self._ids))

    def segments(self, with_order: bool) -> Segments:
        """Sort the entries by id. With `with_order`, also record each one's former position."""
        if not with_order:
            return Segments(
                self.height,
                *backend().sort_into_segments(self._ids, self.height, self.segment_ids, self._end),
            )
        rows, starts, order = backend().sort_into_segments(self._ids, self.height, None, self._end)
        return Segments(self.height, rows, starts, self.segment_ids[order], order)

    def pool(
        self,
        table: DenseArray | RowSparseArray,
        mode: str,
        dtype: DType,
        weights: DenseArray | None = None,
    ) -> DenseArray:
        """Reduce each bag's rows of `table` to one row, by `mode` "sum", "mean" or "max".

        An empty bag gives zeros. `weights` holds a factor for each id, and applies only to "sum".
        """
        rows = rows_at(table, self.ids)
        if mode == "sum":
            return segment_sum(rows, self.starts, dtype, weights)
        out = backend().empty((len(self.starts) - 1, *rows.shape), dtype)
        program = pool_program(rows.buffer, dtype, mode)
        backend().run(program, [rows.operand, out], len(self.ids), rows.width, self.starts)
        return out

    def argmax(self, table: DenseArray | RowSparseArray, largest: DenseArray) -> DenseArray:
        """Return the position of the first id that attains the maximum, for each bag and column.

        `largest` is the result of pooling `table` by "max".
        """
        count = len(self.ids)
        rows, pooled = rows_at(table, self.ids), rows_at(largest, self.segment_ids)
        argmax = backend().empty(largest.shape, INT64)
        positions = backend().arange(count)
        operands: list[KernelOperand] = [rows.operand, pooled.operand, positions, argmax]
        program = _argmax_program(rows.buffer, pooled.buffer)
        backend().run(program, operands, count, rows.width, self.starts)
        return argmax

    def weights_gradient(
        self, head: DenseArray | RowSparseArray, table: DenseArray | RowSparseArray, dtype: DType
    ) -> DenseArray:
        """Return the gradient of each id's weight, given the head gradient of a weighted sum."""
        return dot_rows(
            rows_at(head, self.segment_ids[: self._end]), rows_at(table, self.ids), dtype
        )


@cache
def pool_program(rows: Buffer, dtype: DType, mode: str) -> Program:
    """Build the program that takes the mean or maximum of each bag, or zero for an empty one."""
    x = load(0, rows.dtype)
    count = reduce("down", const(1, FLOAT64))
    pooled = (
        reduce("column", x.cast(FLOAT64)) / count if mode == "mean" else reduce("column", x, "max")
    )
    return build([rows, Buffer(dtype)], {1: where(count > 0, pooled, 0)})


@cache
def _argmax_program(rows: Buffer, pooled: Buffer) -> Program:
    """Build the program for `Bags.argmax`. It finds the least position as a negated maximum."""
    x, largest = load(0, rows.dtype), load(1, pooled.dtype)
    wins = where(x.equals(x), x.equals(largest), const(1, x.equals(x).dtype))  # NaN is the largest
    first = -reduce("column", where(wins, -load(2, INT64), -(2**62)), "max")
    return build([rows, pooled, Buffer(INT64, EACH, wide=False), Buffer(INT64)], {3: first})
