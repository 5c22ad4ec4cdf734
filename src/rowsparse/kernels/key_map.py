"""A hash map from any int64 to the rows of a table, which knows the order of their last uses."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from rowsparse.backends.cpu import index
from rowsparse.backends.cpu.batch import single_task, together
from rowsparse.backends.cpu.memory import address
from rowsparse.backends.interrupts import Launch

MOST_ROWS = 1 << 30
UNUSED = -1  # the time of last use of a row that has no key

_KEYS_PER_TASK = 1 << 12  # whose slots and entries stay in the L2 cache between the passes
_FIND_COST = 32  # of one key, in elements that a row program goes through in the same time
_NONE, _FIRST_MAP = np.zeros(0, np.int64), np.zeros(1, np.int64)
_kernels = index.Kernels("map_kernels")


def larger_height(height: int, needed: int) -> int:
    """Return the height that an array grows to, so that growth takes amortized constant time."""
    return height if needed <= height else max(needed, height + height // 2, 16)


class KeyMap:
    """Gives each key a row of its own, from row 1 on. Row 0 stands for the keys that have none.

    New keys get the lowest free rows, so the rows depend only on the keys and times that
    `from_rows` takes. All arrays are contiguous int64 vectors on the host.

    Attributes:
        count: The number of keys.
        header: The address by which `find_rows` and `record_uses` know the map.
    """

    def __init__(self) -> None:
        self.count, self._header = 0, np.zeros(4, np.int64)  # as map_kernels.py describes it
        self.header = address(self._header)
        self._adopt(np.array([[0, UNUSED]], np.int64), np.zeros(16, np.int64))
        self._holes = _NONE  # the free rows that lie below a row in use, or once did; in order
        # Some of the least recently used rows, oldest first, and the times that they had then.
        self._queue, self._queue_times = _NONE, _NONE

    def _adopt(self, entries: np.ndarray, slots: np.ndarray) -> None:
        self._entries = entries  # each row's key and time of last use
        self._slots = slots  # at most three quarters of which are in use
        self._header[:3] = address(slots), len(slots), address(entries)

    @classmethod
    def from_rows(cls, keys: np.ndarray, times: np.ndarray) -> Self:
        """Rebuild a map from its `keys` and `times`, or raise `ValueError` if they are not such."""
        if keys.shape != times.shape or not 0 < len(keys) <= MOST_ROWS or times[0] != UNUSED:
            raise ValueError("there must be a key and a time for each row, and row 0 is unused")
        if times.min() < UNUSED or times.max() >= 2**62:
            raise ValueError("a time of last use is out of range")
        self, rows = cls(), np.flatnonzero(times != UNUSED)
        self._adopt(np.stack([keys, times], 1), np.zeros(2 * len(rows) + 16, np.int64))
        self.count, self.time, used = len(rows), int(times.max()) + 1, keys[rows]
        self._holes = np.flatnonzero(times[: rows.max(initial=0)] == UNUSED)[1:]
        for name, values in (("key", np.sort(used)), ("time of last use", np.sort(times[rows]))):
            if (values[1:] == values[:-1]).any():
                raise ValueError(f"two rows have one {name}")
        _kernels.insert_keys(self._slots, len(self._slots), used, rows, len(rows))
        return self

    @property
    def keys(self) -> np.ndarray:
        """A view of each row's key, which means nothing if the row is unused."""
        return self._entries[:, 0]

    @property
    def times(self) -> np.ndarray:
        """A view of each row's time of last use, or `UNUSED`."""
        return self._entries[:, 1]

    @property
    def time(self) -> int:
        """The time that the next use gets."""
        return self._header.item(3)

    @time.setter
    def time(self, time: int) -> None:
        self._header[3] = time

    @property
    def height(self) -> int:
        """The number of rows, used or not."""
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        """The memory that the map takes."""
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, np.ndarray))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row, or 0."""
        return find_rows([self.header], None, keys)

    def prepare_change(
        self, erased: np.ndarray, keys: np.ndarray, times: np.ndarray, most_rows: int = MOST_ROWS
    ) -> tuple[np.ndarray, int, list[Launch]]:
        """Allocate all that it takes to drop the keys of some rows, and then to add new keys.

        Args:
            erased: Distinct rows that have keys.
            keys: Distinct keys that have no rows.
            times: The time of last use of each of `keys`.
            most_rows: The height at which growth stops, if the keys fit.

        Returns:
            The rows for `keys`, the new height, and the steps for `complete_in_turn`. Nothing has
            changed before those are taken.
        """
        count, entries, slots = self.count - len(erased) + len(keys), self._entries, self._slots
        if count >= MOST_ROWS:
            raise OverflowError(f"a table cannot have more than {MOST_ROWS:,} rows")
        if count >= self.height:
            height = max(min(larger_height(self.height, count + 1), most_rows), count + 1)
            entries = np.empty((height, 2), np.int64)
            entries[: self.height], entries[self.height :] = self._entries, (0, UNUSED)
        if 4 * count > 3 * len(slots):
            slots = np.zeros(2 * count, np.int64)
            _kernels.move_slots(self._slots, len(self._slots), slots, len(slots))
        holes, end = self._holes, self.count + len(self._holes) + 1
        if len(erased):
            holes = np.sort(np.concatenate([holes, erased]), kind="stable")
        rows = np.concatenate([holes[: len(keys)], np.arange(end, end + len(keys) - len(holes))])

        def erase() -> None:
            self._adopt(entries, slots)
            _kernels.erase_rows(slots, len(slots), entries, erased, len(erased))
            entries[erased] = 0, UNUSED

        def insert() -> None:
            self.keys[rows], self.times[rows] = keys, times
            _kernels.insert_keys(slots, len(slots), keys, rows, len(rows))
            self.count, self._holes = count, holes[len(keys) :]

        return rows, len(entries), [erase, insert]

    def least_recent(self, wanted: int, kept: np.ndarray = _NONE) -> np.ndarray:
        """Return the `wanted` least recently used rows that are not `kept`, or all there are."""
        rows = self._from_queue(wanted, kept)
        if len(rows) < wanted:
            # Sorting a share of all rows at a time keeps the cost for each eviction constant.
            rows = np.flatnonzero(self.times != UNUSED)
            if (size := max(wanted + len(kept), self.count // 8)) < len(rows):
                rows = rows[np.argpartition(self.times[rows], size)[:size]]
            self._queue = rows[np.argsort(self.times[rows])]
            self._queue_times = self.times[self._queue]
            rows = self._from_queue(wanted, kept)
        return rows

    def _from_queue(self, wanted: int, kept: np.ndarray) -> np.ndarray:
        """Return what `least_recent` does, from the rows in the queue that were not used since."""
        size = 4 * wanted + 16
        while True:
            rows = self._queue[:size]
            unchanged = self.times[rows] == self._queue_times[:size]
            rows = rows[unchanged]
            rows = rows[~np.isin(rows, kept)]
            if len(rows) >= wanted or size >= len(self._queue):
                first = unchanged.argmax() if unchanged.any() else size
                self._queue, self._queue_times = self._queue[first:], self._queue_times[first:]
                return rows[:wanted]
            size *= 4


def find_rows(headers: Sequence[int], owners: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
    """Return each key's row, or 0, in one launch for several maps.

    `headers` has the `header` of each map. `owners` has the number of each key's map among those,
    and may be None if there is only one.
    """
    rows, maps, step = np.empty(len(keys), np.int64), np.array(headers), int(owners is not None)
    if len(keys) <= _KEYS_PER_TASK:
        _kernels.find_keys(
            maps, _FIRST_MAP if owners is None else owners, step, keys, len(keys), rows
        )
        return rows
    kernel, tasks = index.kernel_address("find_keys", "map_kernels"), []
    for first in range(0, len(keys), _KEYS_PER_TASK):
        count = min(len(keys) - first, _KEYS_PER_TASK)
        whose = _FIRST_MAP if owners is None else owners[first:]
        words = address(maps), address(whose), step, address(keys[first:]), count
        tasks.append(single_task(kernel, (*words, address(rows[first:])), _FIND_COST * count))
    together(tasks)()
    return rows


def record_uses(headers: Sequence[int], owners: np.ndarray | None, rows: np.ndarray) -> None:
    """Record that the result of `find_rows` was used, row after row. A header of 0 is skipped."""
    whose = _FIRST_MAP if owners is None else owners
    _kernels.stamp_rows(np.array(headers), whose, int(owners is not None), rows, len(rows))
