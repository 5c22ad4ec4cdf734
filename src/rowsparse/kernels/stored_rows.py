"""Finds a published table's rows, each of which lies in the newest file that has it."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.cpu import index
from rowsparse.backends.cpu.mapping import own_zeros
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import INT64
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.top_k import Candidates, Span

_PAGE = 256  # records, as in stored_kernels.py
_UPLOADED_AT_ONCE = 1 << 24  # bytes
_FIRST_TABLE = np.zeros(1, INT64)
_kernels, _map_kernels = index.Kernels("stored_kernels"), index.Kernels("map_kernels")


class Segment(NamedTuple):
    """The rows, or the removed keys, that one file holds for a table. The arrays are contiguous."""

    ids: np.ndarray | None  # the ids or keys, or None for the next rows of a fixed table in order
    rows: np.ndarray | None  # None if the keys are removed

    @property
    def size(self) -> int:
        """The number of rows or keys."""
        return len(self.rows if self.ids is None else self.ids)  # type: ignore[arg-type]


class Placed(NamedTuple):
    """The addresses by which one backend's kernels read a table, and the arrays behind them."""

    header: tuple[int, int, int]
    pages: np.ndarray
    memory: list[DenseArray]  # each segment's rows, on the device

    @property
    def origin(self) -> int | None:
        """The address of the first row, if all lie there in the order of their ids."""
        return None if self.header[2] or len(self.pages) < 2 else self.pages.item(1, 1)


class StoredRows:
    """One version of a published table. It never changes, so any thread can read it.

    `extended` returns the next version. Only the index is private memory: 10 to 12 bytes for each
    key, or 8 for each row of a fixed table whose rows lie in several files.

    Args:
        form: How the rows are stored.
        height: The number of rows of a fixed table, or None for a dynamic one.
    """

    def __init__(self, form: RowFormat, height: int | None):
        self.form, self.height = form, height
        zeros = Segment(_FIRST_TABLE, np.zeros((1, form.columns or 1), form.dtype))
        self._segments: list[Segment] = [zeros]  # Record 0 stands for the keys without a row.
        self._index = np.zeros(1 if height is None else 0, INT64)
        self._slots_in_use = 0
        self._placed: dict[CurrentBackend, Placed] = {}
        self._candidates: Candidates | None = None
        # The pages and rows of the first segments, which need not be placed again.
        self._laid_out: dict[CurrentBackend, tuple[np.ndarray, list[DenseArray]]] = {}

    def extended(self, segments: Sequence[Segment]) -> Self:
        """Return the table with later segments, or raise `ValueError` if they do not fit it."""
        is_first = len(self._segments) == 1
        if not (segments or is_first):
            return self
        for ids, rows in segments:
            self._check(ids, rows)
        new = copy.copy(self)
        new._segments, new._placed, new._candidates = [*self._segments, *segments], {}, None
        new._laid_out = {device: x[1:] for device, x in self._placed.copy().items()}
        if CPU in self._laid_out:
            new._laid_out[CPU] = self._laid_out[CPU]
        pages, _ = new._laid_out[CPU] = new._layout_on(CPU)
        counts = [-(-x.size // _PAGE) for x in segments]
        firsts = [_PAGE * x for x in accumulate(counts, initial=len(pages) - sum(counts))]
        numbered = list(zip(segments, firsts, strict=False))
        if self.height is not None:
            new._number_rows(numbered, self.height * is_first)
        elif firsts[-1] >= 1 << 32:
            raise ValueError("it has too many rows")
        else:
            new._index = _copy_of(self._index)
            for segment, first in numbered:
                new._add_keys(pages, segment.ids, first)
        return new

    def _check(self, ids: np.ndarray | None, rows: np.ndarray | None) -> None:
        if (ids if self.height is None else rows) is None:
            raise ValueError("its keys or its rows are missing")
        if ids is not None and (ids.dtype != INT64 or ids.ndim != 1):
            raise ValueError("its keys are not a vector of int64")
        if rows is not None:
            shape = rows.shape[:1] if ids is None else ids.shape
            if (rows.dtype, rows.shape) != (self.form.dtype, (*shape, self.form.columns)):
                raise ValueError(f"its rows are {rows.dtype} of shape {rows.shape}")
        if self.height is not None and ids is not None and (ids.view("u8") >= self.height).any():
            raise ValueError("an id is out of range")

    def _number_rows(self, numbered: Sequence[tuple[Segment, int]], lacking: int) -> None:
        """Build the index from a fixed table's ids to the records that hold their newest rows.

        `numbered` has each new segment with its first record. Those without ids must together hold
        `lacking` rows, which is the table's height for its first version and 0 afterwards.
        """
        if sum(x.size for x, _ in numbered if x.ids is None) != lacking:
            raise ValueError(f"its first version does not have {self.height} rows")
        if len(self._segments) <= 2 or not self.height:
            return
        old, start = self._index, 0
        self._index = _copy_of(old if len(old) else np.arange(_PAGE, _PAGE + self.height))
        for segment, first in numbered:
            ids = (
                slice(start, start := start + segment.size) if segment.ids is None else segment.ids
            )
            self._index[ids] = np.arange(first, first + segment.size)

    def _add_keys(self, pages: np.ndarray, keys: np.ndarray | None, first: int) -> None:
        assert keys is not None
        slots, added = self._index, len(keys)
        if self._slots_in_use and 5 * (self._slots_in_use + added) >= 4 * len(slots):
            header = np.array([pages.ctypes.data, slots.ctypes.data, len(slots)])
            added = _kernels.locate_keys(header, _FIRST_TABLE, 0, keys, added, own_zeros(added))
        if 5 * (self._slots_in_use + added) >= 4 * len(slots):
            self._slots_in_use = _kernels.drop_removed(pages, slots, len(slots))
            # Keys that were removed may have lost their slots just now.
            added = min(len(keys), added + int(np.count_nonzero(pages[:, 2] == 0)) * _PAGE)
            self._index = own_zeros(3 * (self._slots_in_use + added) // 2 + 16)
            _map_kernels.move_slots(slots, len(slots), self._index, len(self._index))
        size = len(self._index)
        self._slots_in_use += _kernels.set_records(pages, self._index, size, keys, len(keys), first)

    def _layout_on(self, device: CurrentBackend) -> tuple[np.ndarray, list[DenseArray]]:
        """Return the pages, and each segment's rows on `device`. Removed keys get the zero row."""
        pages, memory = self._laid_out.get(device) or (np.empty((0, 3), INT64), [])
        if (start := len(memory)) == len(self._segments):
            return pages, memory
        memory = memory.copy()
        for _, rows in self._segments[start:]:
            memory.append(memory[0] if rows is None else _rows_on(device, rows))
        return np.concatenate([pages, self._pages(memory, device, start)]), memory

    def _pages(
        self, memory: Sequence[DenseArray], device: CurrentBackend, start: int
    ) -> np.ndarray:
        """Return the pages of the segments from number `start` on."""
        step = self.form.row_bytes or self.form.dtype.itemsize  # Zero marks removed keys.
        segments = self._segments[start:]
        firsts = [
            (0 if ids is None else ids.ctypes.data, device.address(x), step * (x is not memory[0]))
            for (ids, _), x in zip(segments, memory[start:], strict=True)
        ]
        counts = np.array([-(-x.size // _PAGE) for x in segments])
        pages = np.repeat(np.array(firsts), counts, 0)
        before = _PAGE * (np.arange(len(pages)) - np.repeat(counts.cumsum() - counts, counts))
        pages[:, 0] += before * INT64.itemsize
        pages[:, 1] += before * pages[:, 2]
        return pages

    def placed(self) -> Placed:
        """Return the table for the current backend. A GPU gets a copy of the rows that it lacks."""
        if (device := backend()) not in self._placed:
            pages, memory = self._layout_on(device)
            header = pages.ctypes.data, self._index.ctypes.data, len(self._index)
            self._placed.setdefault(device, Placed(header, pages, memory))
        return self._placed[device]

    def keys(self) -> np.ndarray:
        """Return the keys that have rows, or the ids of a fixed table, in rising order."""
        if self.height is not None:
            return np.arange(self.height)
        with running_on(CPU):
            pages, keys = self.placed().pages, np.empty(self._slots_in_use, INT64)
        keys = keys[: _kernels.list_keys(pages, self._index, len(self._index), keys)]
        keys.sort()
        return keys

    def candidates(self) -> Candidates:
        """Return the rows of all files for a search, with marks on those that are out of date."""
        if self._candidates is None:
            pages = [*accumulate((-(-x.size // _PAGE) for x in self._segments), initial=0)]
            unused = np.full(pages[-1] * _PAGE // 64, -1 if len(self._index) else 0, INT64)
            _kernels.clear_marks(self._index, len(self._index), unused)
            spans, first_id = [Span(self._segments[0].rows[:0])], 0  # type: ignore[index]
            for (ids, rows), page in zip(self._segments[1:], pages[1:], strict=False):
                if rows is not None:
                    keys = first_id if ids is None else ids
                    spans.append(Span(rows, keys, unused=unused[page * _PAGE // 64 :]))
                    first_id += len(rows) * (ids is None)
            self._candidates = Candidates(spans, self.form)
        return self._candidates

    def read(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 rows of contiguous ids that are in range, and whether each has one."""
        with running_on(CPU):
            header, pages, memory = self.placed()
            addresses = locate(np.array(header), None, ids, self.height is None)
            return np.asarray(self.form.read(addresses, memory)), addresses != pages[0, 1]


def _rows_on(device: CurrentBackend, rows: np.ndarray) -> DenseArray:
    """Return the rows on `device`. Once this returns, any stream of a GPU may read its copy."""
    if device is CPU or not rows.size:
        return device.from_host(rows)
    out, step = device.empty(rows.shape, rows.dtype), max(_UPLOADED_AT_ONCE // rows[0].nbytes, 1)
    for first in range(0, len(rows), step):
        out[first : first + step] = device.from_host(rows[first : first + step])
        out[first, :1].tolist()  # This waits for the piece, so that the host holds only one.
    return out


def _copy_of(x: np.ndarray) -> np.ndarray:
    (new := own_zeros(len(x)))[:] = x
    return new


def locate(
    headers: np.ndarray, owners: np.ndarray | None, ids: np.ndarray, are_keys: bool
) -> np.ndarray:
    """Return the address of each id's row. `owners` numbers their tables, if there are several."""
    addresses, whose = np.empty_like(ids), (_FIRST_TABLE, 0) if owners is None else (owners, 1)
    kernel = _kernels.locate_keys if are_keys else _kernels.locate_ids
    kernel(headers, *whose, ids, len(ids), addresses)
    return addresses
