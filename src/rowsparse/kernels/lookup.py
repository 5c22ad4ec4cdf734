"""The arithmetic of a lookup in one or several arrays of rows, forward and backward."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import ROW_SPARSE, ArrayType, array_type
from rowsparse.backends import CPU, CurrentBackend, backend
from rowsparse.backends.bags import Entries
from rowsparse.backends.cpu.callable import WIDEST
from rowsparse.backends.cpu.records import WORD
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Source
from rowsparse.dtypes import FLOAT64, DType
from rowsparse.kernels.pooling import Bags, pool_program
from rowsparse.kernels.rows import IndexedRows, dot_rows, gather, move_program, rows_at
from rowsparse.kernels.segments import Segments, mean_weights, segment_sum, segment_sum_program
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.program.program import ADDRESS, INDEXED, Buffer

TableMemory: TypeAlias = Source | list[int]  # one array, or the addresses of contiguous ones

_WORTH_OVERLAPPING = 1 << 16  # elements read; below this, the kernel has no other thread to use


@lru_cache(maxsize=1024)
def constant(values: tuple[int, ...], device: CurrentBackend) -> DenseArray:
    """Return integers as an array that stays on the device, and must not be changed."""
    return device.from_host(np.array(values, np.int64))


@lru_cache(maxsize=1024)
def _shifts(
    addresses: tuple[int, ...], firsts: tuple[int, ...], size: int, device: CurrentBackend
) -> DenseArray:
    """Return, for each array, the offset that turns a combined row number into a byte address.

    The arrays' rows are numbered consecutively: array `k` starts at `addresses[k]` and holds the
    rows from `firsts[k]` on. With rows of `size` bytes, row `i` of that numbering then lies at `i *
    size + shifts[k]`.
    """
    return device.from_host(np.array(addresses) - size * np.array(firsts[:-1]))


class Pooling:
    """The options that many lookups have in common, with the row programs that follow from them.

    Args:
        dtype: The element type of the rows.
        width: The number of elements in a row.
        by_address: Whether the rows lie in several arrays, and so are read by their addresses.
        mode: How a bag is pooled: "sum", "mean" or "max".
        by_frequency: Whether a row's gradient is divided by the number of times that its id came.
        is_padded: Whether the ids that get no gradient are also left out of their bags.

    Attributes:
        is_linear: Whether a gradient is a weighted sum of whole rows, which `Unsummed` can hold.
    """

    def __init__(
        self,
        dtype: DType,
        width: int,
        by_address: bool,
        mode: str,
        by_frequency: bool,
        is_padded: bool,
    ):
        self.dtype, self.width, self.mode = dtype, width, mode
        self.by_address, self.by_frequency, self.is_padded = by_address, by_frequency, is_padded
        self.access = ADDRESS if by_address else INDEXED
        rows = Buffer(dtype, self.access)
        self.gather = move_program(rows, Buffer(dtype), False)
        self.pool = (
            segment_sum_program(rows, dtype, None)
            if mode == "sum"
            else pool_program(rows, dtype, mode)
        )
        self.row_bytes = width * dtype.itemsize
        self.is_linear = mode != "max" and not by_frequency and 0 < width <= WIDEST

    def gradient_type(self, height: int) -> ArrayType:
        """Return the type of the gradient of an array of that height."""
        return array_type((height, self.width), self.dtype, ROW_SPARSE)


class Lookup(Bags):
    """Pools the bags of one batch, and sums their gradients for each row.

    The rows of several arrays are numbered as if those lay one below the other. So one launch
    serves them all, although none is copied. The backward pass reads neither the arrays nor the
    caller's ids and weights, so those may change before it.

    Args:
        pooling: The lookup's options and row programs.
        entries: The bags of row numbers. With several arrays, `entries.tables` has each id's array.
        heights: The height of each array.
        weights: A factor for each id of the whole batch, if the mode is "sum".
        learns: Whether each id gets a gradient, or None if all do.
    """

    kept_rows: IndexedRows | None = None  # if `keep_rows` has been called
    _arrays: DenseArray | None = None  # the number of each id's array, if there are several
    _weights: DenseArray | None = None
    _learns: DenseArray | None = None
    _with_padding: Bags | None = None  # the bags as they were given, if ids get no gradient
    _segments: Segments | None = None
    _divided: list[DenseArray] | None = None
    _bounds: list[int] | None = None  # where each array's rows start among the sorted rows

    def __init__(
        self,
        pooling: Pooling,
        entries: Entries,
        heights: Sequence[int],
        weights: DenseArray | None,
        learns: DenseArray | None,
    ):
        self.padded_ids, self.starts, self.length, self.end, tables, self._positions = entries
        self.pooling, self.heights, self.height = pooling, heights, heights[0]
        if len(heights) > 1:
            self._host_firsts = (0, *accumulate(heights))
            self._firsts, self._arrays = constant(self._host_firsts, backend()), tables
            self.padded_ids = self.padded_ids + self._firsts[tables]
            self.height = self._host_firsts[-1]
        if learns is not None:
            self._set_apart(learns)
        if weights is not None:
            places = self._positions
            self._weights = (
                weights[: len(self.padded_ids)].copy() if places is None else weights[places]
            )

    @property
    def size(self) -> int:
        """The number of ids."""
        return len(self.padded_ids)

    def _set_apart(self, learns: DenseArray) -> None:
        """Exclude the ids where `learns` is false from the gradient.

        If they are padding, they are also removed from their bags, so that they are not pooled.
        """
        self._with_padding = Bags(self.padded_ids, self.starts, self.height, self.end)
        if not self.pooling.is_padded:
            self._learns = learns
            return
        places = self.keep_only(learns)
        self._arrays = None if self._arrays is None else self._arrays[places]
        self._positions = places if self._positions is None else self._positions[places]

    def _operand(self, storage: TableMemory) -> tuple[TableMemory, DenseArray]:
        """Return the operand through which a program reads each id's row."""
        if not isinstance(storage, list):
            return storage, self.ids
        assert self._arrays is not None
        size = self.pooling.row_bytes
        shifts = _shifts(tuple(storage), self._host_firsts, size, backend())
        return storage, self.ids * size + shifts[self._arrays[: self.end]]

    def _rows(self, storage: TableMemory) -> IndexedRows:
        source, index = self._operand(storage)
        return IndexedRows(
            source, index, self.pooling.access, (self.pooling.width,), self.pooling.dtype
        )

    def forward(self, storage: TableMemory, trains: bool, shape: tuple[int, ...]) -> DenseArray:
        """Return a row for each bag, in an array of `shape`. If `trains`, prepare `gradient`."""
        if not trains:
            return self._pool(storage, shape)
        if len(self.padded_ids) * self.pooling.width < _WORTH_OVERLAPPING:
            self.sort()
            out = self._pool(storage, shape)
        else:
            out = backend().overlap(lambda: self._pool(storage, shape), self.sort)
        if self.pooling.mode == "max":
            largest = out.reshape((len(self.starts) - 1, self.pooling.width))
            self._argmax = self.argmax(self._rows(storage), largest)
        return out

    def _pool(self, storage: TableMemory, shape: tuple[int, ...]) -> DenseArray:
        pooling, device = self.pooling, backend()
        if self._weights is not None:
            rows = self._rows(storage)
            return segment_sum(rows, self.starts, pooling.dtype, self._weights).reshape(shape)
        operand, out = self._operand(storage), device.empty(shape, pooling.dtype)
        program, starts = (
            (pooling.gather, None) if self.length == 1 else (pooling.pool, self.starts)
        )
        device.run(program, [operand, out], len(operand[1]), pooling.width, starts)
        return out

    def queue_sort(self, with_order: bool = False) -> Callable[[], Segments]:
        """Begin `sort`, so that the sorts of several lookups share one wait for the device."""
        with_order |= self.pooling.mode == "max" or self._weights is not None
        return self.queue_segments(with_order, self._learns)

    def sort(self, queued: Callable[[], Segments] | None = None) -> Segments:
        """Return the entries that get a gradient, sorted by their rows. That is done only once."""
        if self._segments is None:
            self._segments = (queued or self.queue_sort())()
        return self._segments

    def take_sort(self, twin: "Lookup") -> None:
        """Copy the sorted entries from `twin`, which is the same lookup on the CPU.

        Sorting on a GPU would make the host wait for the number of distinct ids.
        """
        height, *arrays = twin.sort()
        upload: Any = backend().from_host
        self._segments = Segments._make([height, *(x if x is None else upload(x) for x in arrays)])
        if self._arrays is not None:
            self._bounds = twin.sort().rows.searchsorted(twin._firsts).tolist()

    def learning_rows(self) -> list[DenseArray]:
        """Return, for each array, the distinct rows that get a gradient."""
        if self._divided is None:
            self._divided, self._bounds = self._divide(self.sort().rows, self._bounds)
        return self._divided

    def named_rows(self) -> list[DenseArray]:
        """Return, for each array, the distinct rows that the ids name, padding included."""
        if self._with_padding is None:
            return self.learning_rows()
        return self._divide(self._with_padding.segments(False).rows, None)[0]

    def _divide(
        self, ids: DenseArray, known: list[int] | None
    ) -> tuple[list[DenseArray], list[int]]:
        """Return the rows that sorted `ids` name in each array, and their bounds in `ids`."""
        if self._arrays is None:
            return [ids], [0, len(ids)]
        bounds = ids.searchsorted(self._firsts)
        rows = ids - self._firsts[backend().segment_ids(bounds, len(ids))]
        known = known or bounds.tolist()
        return [rows[a:b] for a, b in pairwise(known)], known

    def _scales(self, segments: Segments) -> tuple[DenseArray | None, DenseArray | None]:
        """Return the factors of the gradient's terms, if any, and the sorted entries' index."""
        if self.pooling.mode == "mean" and self.length != 1:
            return mean_weights(self.starts), segments.bags
        return self._weights, segments.order

    def unsummed(self, head: int, owner: object) -> list[Unsummed]:
        """Return each array's gradient as `NativeRead.unsummed` does, if `Pooling.is_linear`."""
        segments, rows, pooling = self.sort(), self.learning_rows(), self.pooling
        weights, index = self._scales(segments)
        scales: Any = None if weights is None else weights[index].astype(FLOAT64)
        starts, labels = CPU.address(segments.starts), CPU.address(segments.bags)
        rest = labels, 0 if scales is None else CPU.address(scales), pooling.row_bytes
        firsts = self._bounds or ()
        words = [(len(x), CPU.address(x), starts + WORD * k, *rest) for x, k in zip(rows, firsts)]  # noqa: B905
        records = np.array(words)
        start, size = CPU.address(records), len(segments.bags) // len(rows) + 1
        memory = records, rows, segments, scales, owner
        return [
            Unsummed(
                pooling.gradient_type(n), start + k * records.strides[0], head, 1.0, size, memory
            )
            for k, n in enumerate(self.heights)
        ]

    def gradient(self, head: Source) -> list[RowSparseArray]:
        """Return each array's gradient, given the contiguous one of the result."""
        segments, pooling = self.sort(), self.pooling
        heads = self._heads(head, segments.bags)
        if pooling.mode == "max":
            values = segments.sum_at_argmax(heads, pooling.dtype, self._argmax)._data
        else:
            values = segment_sum(heads, segments.starts, pooling.dtype, *self._scales(segments))
        if pooling.by_frequency:
            each = backend().arange(len(values) + 1)
            sums, scales = rows_at(values, each[:-1]), mean_weights(segments.starts)
            values = segment_sum(sums, each, values.dtype, scales)
        # The rows are not copied, since catch-up recognizes them by the identity of their array.
        rows, bounds = self.learning_rows(), pairwise(self._bounds or ())
        return [
            row_sparse(values if len(rows) == 1 else values[a:b], Pattern(x), n)
            for x, (a, b), n in zip(rows, bounds, self.heights, strict=True)
        ]

    def _heads(self, head: Source, bags: DenseArray) -> IndexedRows:
        """Select the head gradient's rows for these bags."""
        return IndexedRows(head, bags, INDEXED, (self.pooling.width,), self.pooling.dtype)

    def keep_rows(self, storage: TableMemory) -> None:
        """Copy each id's row, so that `weights_gradient` does not read the arrays."""
        rows = gather(self._rows(storage))
        self.kept_rows = rows_at(rows, backend().arange(len(rows)))

    def weights_gradient(self, head: Source, storage: TableMemory, count: int) -> DenseArray:
        """Return the gradient of the batch's `count` weights, which is zero for unused ones."""
        assert self._weights is not None
        full, used = backend().zeros((count,), self._weights.dtype), len(self.ids)
        where = slice(used) if self._positions is None else self._positions[:used]
        heads = self._heads(head, self.bag_numbers()[:used])
        full[where] = dot_rows(heads, self.kept_rows or self._rows(storage), full.dtype)
        return full
