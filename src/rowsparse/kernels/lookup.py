"""The arithmetic of a lookup in one or several arrays of rows, forward and backward."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from rowsparse.backends import backend
from rowsparse.backends.bags import Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType
from rowsparse.kernels.pooling import Bags
from rowsparse.kernels.rows import IndexedRows, gather, rows_at
from rowsparse.kernels.segments import Segments, mean_weights, segment_sum
from rowsparse.program.program import ADDRESS


class Lookup:
    """Pools the bags of one batch, and sums their gradients for each row.

    The rows of several arrays are numbered as if those lay one below the other. So one launch
    serves them all, although none is copied. The backward pass reads neither the arrays nor the
    caller's ids and weights, so those may change before it.

    Args:
        entries: The ids, which are rows. With several arrays, `entries.tables` says of which.
        heights: The height of each array.
        mode: How a bag is pooled: "sum", "mean" or "max".
        weights: A factor for each id of the whole batch, if the mode is "sum".
        learns: Whether each id gets a gradient, or None if all do.
        is_padding: Whether the ids without a gradient are also left out of their bags.

    Attributes:
        bags: The bags, whose ids are numbered through all the arrays.
    """

    def __init__(
        self,
        entries: Entries,
        heights: Sequence[int],
        mode: str,
        weights: DenseArray | None = None,
        learns: DenseArray | None = None,
        is_padding: bool = False,
    ):
        ids, starts, length, end, tables, positions = entries
        self._mode, self._firsts = mode, [0, *accumulate(heights)]
        self._arrays = None  # the number of each id's array, if there are several
        if len(heights) > 1:
            self._arrays, ids = tables, ids + _upload(self._firsts)[tables]
        self._with_padding = self.bags = Bags(ids, starts, self._firsts[-1], end, length)
        if is_padding and learns is not None:
            (self.bags, places), learns = self.bags.only(learns), None
            self._arrays = None if self._arrays is None else self._arrays[places]
            positions = places if positions is None else positions[places]
        if weights is not None:
            weights = weights[: len(ids)].copy() if positions is None else weights[positions]
        self._learns, self._positions, self._weights = learns, positions, weights
        self._segments: Segments | None = None

    def rows_at(self, addresses: Sequence[int], width: int, dtype: DType) -> IndexedRows:
        """Select each id's row lazily, from several contiguous arrays that start at `addresses`."""
        assert self._arrays is not None
        size = width * dtype.itemsize
        shifts = _upload([a - size * first for a, first in zip(addresses, self._firsts)])  # noqa: B905
        places = self.bags.ids * size + shifts[self._arrays[: self.bags.end]]
        return IndexedRows((), places, ADDRESS, (width,), dtype)

    def pool(self, rows: IndexedRows) -> DenseArray:
        """Return a row for each bag, given the row of each id."""
        if self.bags.length == 1 and self._weights is None:
            return gather(rows)
        return self.bags.pool(rows, self._mode, rows.dtype, self._weights)

    def sort(self) -> Segments:
        """Return the entries that get a gradient, sorted by their rows. That is done only once."""
        if self._segments is None:
            with_order = self._mode == "max" or self._weights is not None
            self._segments = self.bags.segments(with_order, self._learns)
        return self._segments

    def note_maxima(self, rows: IndexedRows, pooled: DenseArray) -> None:
        """Record where `pool` found its maxima, which `gradient` needs for the mode "max"."""
        self._argmax = self.bags.argmax(rows, pooled)

    def learning_rows(self) -> list[DenseArray]:
        """Return, for each array, the distinct rows that get a gradient."""
        return self._divide(self.sort().rows)[0]

    def named_rows(self) -> list[DenseArray]:
        """Return, for each array, the distinct rows that the ids name, padding included."""
        if self._learns is None and self.bags is self._with_padding:
            return self.learning_rows()
        return self._divide(self._with_padding.segments(False).rows)[0]

    def _divide(self, ids: DenseArray) -> tuple[list[DenseArray], list[slice]]:
        """Return the rows that sorted `ids` name in each array, and the span of `ids` for each."""
        if self._arrays is None:
            return [ids], [slice(None)]
        firsts = _upload(self._firsts)
        bounds = ids.searchsorted(firsts)
        rows = ids - firsts[backend().segment_ids(bounds, len(ids))]
        spans = [slice(a, b) for a, b in pairwise(bounds.tolist())]
        return [rows[span] for span in spans], spans

    def gradient(self, head: DenseArray, by_frequency: bool) -> list[tuple[DenseArray, DenseArray]]:
        """Return new rows and values for each array's gradient, given a head row for each bag.

        With `by_frequency`, a row's gradient is divided by the number of times that its id came.
        """
        segments, weights = self.sort(), self._weights
        if self._mode == "max":
            values = segments.sum_at_argmax(head, head.dtype, self._argmax)._data
        else:
            index = segments.order
            if self._mode == "mean" and self.bags.length != 1:
                weights, index = mean_weights(self.bags.starts), segments.bags
            heads = rows_at(head, segments.bags)
            values = segment_sum(heads, segments.starts, head.dtype, weights, index)
        if by_frequency:
            each = backend().arange(len(values) + 1)
            sums, scales = rows_at(values, each[:-1]), mean_weights(segments.starts)
            values = segment_sum(sums, each, head.dtype, scales)
        if self._arrays is None:
            return [(segments.rows.copy(), values)]
        return [(rows, values[span]) for rows, span in zip(*self._divide(segments.rows))]  # noqa: B905

    def weights_gradient(self, head: DenseArray, rows: IndexedRows, count: int) -> DenseArray:
        """Return the gradient of the batch's `count` weights, which is zero for unused ones."""
        assert self._weights is not None
        full, used = backend().zeros((count,), self._weights.dtype), len(rows.index)
        where = slice(used) if self._positions is None else self._positions[:used]
        full[where] = self.bags.weights_gradient(head, rows, full.dtype)
        return full


def _upload(numbers: Sequence[int]) -> DenseArray:
    return backend().from_host(np.array(numbers, np.int64))
