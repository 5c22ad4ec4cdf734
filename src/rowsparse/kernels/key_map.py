"""A hash map from any int64 to the rows of a table, which knows the order of their last uses."""

from typing import Self

import numpy as np

from rowsparse.backends.cpu.batch import single_task, together
from rowsparse.backends.cpu.index import index_kernel, kernel_address
from rowsparse.backends.cpu.memory import address

MOST_ROWS = 1 << 30
UNUSED = -1  # the time of last use of a row that has no key

_KEYS_PER_TASK = 1 << 12  # whose slots and entries stay in the L2 cache between the passes
_FIND_COST = 32  # of one key, in elements that a row program goes through in the same time
_NONE = np.zeros(0, np.int64)


def _call(name: str, *args: np.ndarray | int) -> int:
    words = [address(x) if isinstance(x, np.ndarray) else x for x in args]
    return index_kernel(name, len(args), "map_kernels")(*words)


def larger_height(height: int, needed: int) -> int:
    """Return the height that an array grows to, so that growth takes amortized constant time."""
    return height if needed <= height else max(needed, height + height // 2, 16)


class KeyMap:
    """Gives each key a row of its own, from row 1 on. Row 0 stands for the keys that have none.

    New keys get the lowest free rows, so the rows depend only on the keys and times that
    `from_rows` takes. All arrays are contiguous int64 vectors on the host.

    Attributes:
        count: The number of keys.
    """

    def __init__(self) -> None:
        self.count = 0
        self._entries = np.array([[0, UNUSED]], np.int64)  # each row's key and time of last use
        self._slots = np.zeros(16, np.int64)  # at most three quarters of which are in use
        self._holes = _NONE  # the free rows that lie below a row in use, or once did; in order
        # Some of the least recently used rows, oldest first, and the times that they had then.
        self._queue, self._queue_times = _NONE, _NONE

    @classmethod
    def from_rows(cls, keys: np.ndarray, times: np.ndarray) -> Self:
        """Rebuild a map from its `keys` and `times`, or raise `ValueError` if they are not such."""
        if keys.shape != times.shape or not 0 < len(keys) <= MOST_ROWS or times[0] != UNUSED:
            raise ValueError("there must be a key and a time for each row, and row 0 is unused")
        if times.min() < UNUSED or times.max() >= 2**62:
            raise ValueError("a time of last use is out of range")
        self, rows = cls(), np.flatnonzero(times != UNUSED)
        self._entries, self.count, used = np.stack([keys, times], 1), len(rows), keys[rows]
        self._slots = np.zeros(2 * len(rows) + 16, np.int64)
        self._holes = np.flatnonzero(times[: rows.max(initial=0)] == UNUSED)[1:]
        for name, values in (("key", np.sort(used)), ("time of last use", np.sort(times[rows]))):
            if (values[1:] == values[:-1]).any():
                raise ValueError(f"two rows have one {name}")
        _call("insert_keys", self._slots, len(self._slots), used, rows, len(rows))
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
    def height(self) -> int:
        """The number of rows, used or not."""
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        """The memory that the map takes."""
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, np.ndarray))

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each key's row, or 0, and the number of zeros."""
        rows = np.empty(len(keys), np.int64)
        kernel = kernel_address("find_keys", "map_kernels")
        words, tasks = (address(self._slots), len(self._slots), address(self._entries)), []
        for first in range(0, len(keys), _KEYS_PER_TASK):
            count = min(len(keys) - first, _KEYS_PER_TASK)
            part = address(keys) + 8 * first, count, address(rows) + 8 * first
            tasks.append(single_task(kernel, (*words, *part), _FIND_COST * count))
        together(tasks)()
        return rows, len(rows) - int(np.count_nonzero(rows))

    def touch(self, rows: np.ndarray, time: int) -> None:
        """Record that `rows` were used one after another, from `time` on."""
        _call("stamp_rows", self._entries, rows, len(rows), time)

    def reserve(self, count: int, height: int) -> None:
        """Make room for `count` keys in `height` rows, which must be more than that."""
        if height > MOST_ROWS:
            raise OverflowError(f"a table cannot have more than {MOST_ROWS:,} rows")
        if height > self.height:
            entries = np.empty((height, 2), np.int64)
            entries[: self.height], entries[self.height :] = self._entries, (0, UNUSED)
            self._entries = entries
        if 4 * count > 3 * len(self._slots):
            slots = np.zeros(2 * count, np.int64)
            _call("move_slots", self._slots, len(self._slots), slots, len(slots))
            self._slots = slots

    def insert(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Add distinct new keys for which room has been reserved, and return their rows."""
        reused, end = self._holes[: len(keys)], self.count + len(self._holes) + 1
        rows = np.concatenate([reused, np.arange(end, end + len(keys) - len(reused))])
        self.keys[rows], self.times[rows] = keys, times
        _call("insert_keys", self._slots, len(self._slots), keys, rows, len(rows))
        self.count, self._holes = self.count + len(rows), self._holes[len(rows) :]
        return rows

    def erase(self, rows: np.ndarray) -> None:
        """Drop the keys of the distinct `rows`, which must all have one."""
        _call("erase_rows", self._slots, len(self._slots), self._entries, rows, len(rows))
        self._entries[rows] = 0, UNUSED
        self._holes = np.sort(np.concatenate([self._holes, rows]), kind="stable")
        self.count -= len(rows)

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
