"""Kernels that pool a table's rows over bags of ids, and that compute the gradients of pooling."""

from collections.abc import Callable
from functools import cache
from typing import SupportsIndex

import numpy as np

from rowsparse.arrays.base import ArrayLike
from rowsparse.arrays.validation import as_id_vector, as_starts
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.rows import IndexedRows, rows_at
from rowsparse.kernels.segments import Segments, segment_sum
from rowsparse.program.expr import Expr, attains, const, load, reduce, where
from rowsparse.program.program import EACH, Buffer, Program, build


class Bags:
    """The ids of a pooled lookup, divided into consecutive bags.

    The constructor trusts its arguments. `Bags.checked` validates those of a user. Methods take the
    table as `rows`, which has the row of each id, as `rows_at(table, bags.ids)` does.

    Args:
        ids: The ids of all bags, each of which is in range.
        starts: The position of each bag's first id, followed by the number of ids in bags.
        height: The number of rows in the table.
        end: If unused ids follow the last bag, the position where they begin. It is a promise from
            the backend, because reading it may wait for the device.
        length: The length of every bag, or 0 if that is not known.
    """

    def __init__(
        self,
        ids: DenseArray,
        starts: DenseArray,
        height: int,
        end: SupportsIndex | None = None,
        length: int = 0,
    ):
        self.padded_ids, self.starts, self.height = ids, starts, height
        self.end, self.length = end, length

    @classmethod
    def checked(cls, ids: ArrayLike, offsets: ArrayLike, height: int) -> "Bags":
        """Build bags from a user's ids and the offset of each bag, after validating both."""
        if (valid := _usual_starts(ids, offsets, height)) is not None:
            return cls(ids, valid, height)  # type: ignore[arg-type]
        ids = as_id_vector(ids, height, "ids")
        starts = as_starts(offsets, ids.shape[0], "offsets")
        if not starts.shape[0] and len(ids):
            raise ValueError(f"offsets is empty, so the {len(ids)} ids are in no bag")
        return cls(ids, np.append(starts, ids.shape[0]), height)

    @property
    def ids(self) -> DenseArray:
        """The ids that lie in a bag."""
        return self.padded_ids if self.end is None else self.padded_ids[: self.end]

    def _places_of(self, kept: DenseArray) -> tuple[DenseArray, SupportsIndex]:
        """Return the positions of the ids that are `kept` and lie in a bag, and their number.

        The positions may be followed by padding, as for `Backend.compact`.
        """
        if self.end is not None:
            kept = kept & (backend().arange(len(kept)) < self.starts[-1])
        return backend().compact(kept)

    def keep_only(self, kept: DenseArray) -> DenseArray:
        """Drop the ids where `kept` is not set, and return the former positions of the others."""
        places, self.end = self._places_of(kept)
        self.starts, self.length = places.searchsorted(self.starts), 0
        places = places.clip(0, len(kept) - 1)
        self.padded_ids = self.padded_ids[places]
        return places

    def bag_numbers(self) -> DenseArray:
        """Return the number of the bag that each of `padded_ids` lies in."""
        return backend().segment_ids(self.starts, self.padded_ids.shape[0])

    def segments(self, with_order: bool, kept: DenseArray | None = None) -> Segments:
        """Sort the entries by id, or only those where `kept` is set.

        With `with_order`, the result also has each entry's former position.
        """
        return self.queue_segments(with_order, kept)()

    def queue_segments(self, with_order: bool, kept: DenseArray | None) -> Callable[[], Segments]:
        """Start the sort of `segments` without waiting, and return a function for its result."""
        queue, ids, height = backend().queue_sort, self.padded_ids, self.height
        if kept is not None:
            places, end = self._places_of(kept)
            result = queue(ids[places.clip(0, ids.shape[0] - 1)], height, places, end)
        elif with_order:
            result = queue(ids, height, 1, self.end)
        else:
            result = queue(ids, height, self.length or self.bag_numbers(), self.end)
            return lambda: Segments(height, *result())

        def finish() -> Segments:
            rows, starts, order = result()
            bags = order // self.length if self.length else self.bag_numbers()[order]
            return Segments(height, rows, starts, bags, order)

        return finish

    def pool(
        self, rows: IndexedRows, mode: str, dtype: DType, weights: DenseArray | None = None
    ) -> DenseArray:
        """Reduce each bag's rows to one row, by `mode` "sum", "mean" or "max".

        An empty bag gives zeros. `weights` holds a factor for each id, and applies only to "sum".
        """
        if mode == "sum":
            return segment_sum(rows, self.starts, dtype, weights)
        out = backend().empty((self.starts.shape[0] - 1, *rows.shape), dtype)
        program = pool_program(rows.buffer, dtype, mode)
        backend().run(program, [rows.operand, out], rows.index.shape[0], rows.width, self.starts)
        return out

    def argmax(self, rows: IndexedRows, largest: DenseArray) -> DenseArray:
        """Return the position of the first id that attains the maximum, for each bag and column.

        `largest` is the result of pooling `rows` by "max".
        """
        count, pooled = rows.index.shape[0], rows_at(largest, self.bag_numbers())
        argmax = backend().empty(largest.shape, INT64)
        positions = backend().arange(count)
        operands: list[KernelOperand] = [rows.operand, pooled.operand, positions, argmax]
        program = _argmax_program(rows.buffer, pooled.buffer)
        backend().run(program, operands, count, rows.width, self.starts)
        return argmax


def _usual_starts(ids: ArrayLike, offsets: ArrayLike, height: int) -> np.ndarray | None:
    """Return the starts of valid bags of NumPy's int64, after two native checks, or else None."""
    if type(ids) is not np.ndarray or type(offsets) is not np.ndarray or backend() is not CPU:
        return None
    if not (ids.dtype == offsets.dtype == INT64 and ids.ndim == offsets.ndim == 1):
        return None
    count, bags = len(ids), len(offsets)
    starts = np.empty(bags + 1, INT64)
    starts[:bags], starts[bags] = offsets, count
    if not ids.flags.carray or kernels.any_outside(ids, count, height):
        return None
    return starts if kernels.bag_length(starts, bags + 1, bags, count, False) >= 0 else None


def pooled(x: Expr, mode: str, total: Expr | None = None) -> Expr:
    """Return the sum, mean or maximum of each bag's rows `x`, or zero for an empty bag.

    A caller that has a cheaper expression for the sum of a bag passes it as `total`.
    """
    count, total = reduce("down", const(1, FLOAT64)), total or reduce("column", x.cast(FLOAT64))
    if mode == "sum":
        return total
    return where(count > 0, total / count if mode == "mean" else reduce("column", x, "max"), 0)


@cache
def pool_program(rows: Buffer, dtype: DType, mode: str) -> Program:
    """Build the program that pools each bag's rows."""
    return build([rows, Buffer(dtype)], {1: pooled(load(0, rows.dtype), mode)})


@cache
def _argmax_program(rows: Buffer, pooled: Buffer) -> Program:
    """Build the program for `Bags.argmax`. It finds the least position as a negated maximum."""
    wins = attains(load(0, rows.dtype), load(1, pooled.dtype))
    first = -reduce("column", where(wins, -load(2, INT64), -(2**62)), "max")
    return build([rows, pooled, Buffer(INT64, EACH, wide=False), Buffer(INT64)], {3: first})
