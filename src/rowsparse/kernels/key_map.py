"""A hash map from int64 keys to the rows of a table, which tracks their use for eviction."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from rowsparse.backends.cpu import index
from rowsparse.backends.cpu.batch import single_task, tasks_for, together
from rowsparse.backends.cpu.memory import address
from rowsparse.backends.interrupts import Launch

MOST_ROWS = 1 << 30
UNUSED = -1  # the time of last use of a row that has no key

_KEYS_AT_ONCE = 512  # What `find_keys` prefetches for so few keys stays in the cache.
_FIND_COST = 32  # finding one key takes about as long as a row program takes for 32 elements
_NONE, _FIRST_MAP, _ONCE = np.zeros(0, np.int64), np.zeros(1, np.int64), np.ones(1, np.int64)
kernels = index.Kernels("map_kernels")


def larger_height(height: int, needed: int) -> int:
    """Return the height that an array grows to, so that growth takes amortized constant time."""
    return height if needed <= height else max(needed, height + height // 2, 16)


class KeyMap:
    """Gives each key a row of its own, from row 1 on. Row 0 stands for the keys that have none.

    New keys get the lowest free rows, so the rows depend only on the keys and times that
    `from_rows` takes. All arrays are contiguous int64 vectors on the host.

    Attributes:
        count: The number of keys.
        height: The number of rows, used or not.
        header: The address by which `find_rows` and `record_uses` know the map.
        uses: How often each row's key has been used, or None unless `count_uses` was called.
    """

    def __init__(self) -> None:
        self.count, self._header = 0, np.zeros(5, np.int64)  # as map_kernels.py describes it
        self.header = address(self._header)
        self._adopt(np.array([[0, UNUSED]], np.int64), np.zeros(16, np.int64))
        self._holes = _NONE  # the free rows that lie below a row in use, or once did; in order
        # Some of the least recently used rows, oldest first, and the times that they had then.
        self._queue, self._queue_times = _NONE, _NONE
        self.uses: np.ndarray | None = None
        # The candidates for `least_frequent`, sorted. They include every row whose count of uses
        # and time of last use, compared as a pair, are at most `_threshold`.
        self._rare, self._threshold = _NONE, (-1, 0)

    def _adopt(self, entries: np.ndarray, slots: np.ndarray) -> None:
        self._entries, self.height = entries, len(entries)  # each row's key and time of last use
        self._slots = slots  # at most three quarters of which are in use
        self._header[:3] = address(slots), len(slots), address(entries)

    @classmethod
    def from_rows(cls, keys: np.ndarray, times: np.ndarray) -> Self:
        """Rebuild a map from saved `keys` and `times`. Raise `ValueError` if they are invalid."""
        if keys.shape != times.shape or not 0 < len(keys) <= MOST_ROWS or times[0] != UNUSED:
            raise ValueError("there must be a key and a time for each row, and row 0 is unused")
        if times.min() < UNUSED or times.max() >= 2**62:
            raise ValueError("a time of last use is out of range")
        self, rows = cls(), np.flatnonzero(times != UNUSED)
        for name, column in (("key", keys), ("time of last use", times)):
            (values := column[rows]).sort()
            if (values[1:] == values[:-1]).any():
                raise ValueError(f"two rows have one {name}")
        del values
        self._adopt(np.stack([keys, times], 1), np.zeros(2 * len(rows) + 16, np.int64))
        self.count, self.time = len(rows), int(times.max()) + 1
        self._holes = np.flatnonzero(times[: rows.max(initial=0)] == UNUSED)[1:]
        for some in np.split(rows, range(1 << 16, len(rows), 1 << 16)):
            kernels.insert_keys(self._slots, len(self._slots), keys[some], some, len(some))
        return self

    def count_uses(self, uses: np.ndarray | None = None) -> None:
        """Count each row's uses from now on. They start at `uses`, or else at one."""
        uses = (self.times != UNUSED).astype(np.int64) if uses is None else uses
        self.uses, self._header[4] = uses, address(uses)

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
    def nbytes(self) -> int:
        """The memory that the map takes."""
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, np.ndarray))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row, or 0."""
        return find_rows([self.header], None, keys)

    def keys_at(self, places: np.ndarray) -> np.ndarray:
        """Return the keys at these places below `count`, in the list of all in order of their rows.

        That list is never built. A binary search counts the free rows below each of the keys.
        """
        holes, below = self._holes, np.zeros_like(places)
        for bit in reversed(range(len(holes).bit_length())):
            more = np.minimum(below + (1 << bit), len(holes))
            below = np.where(holes[more - 1] - more <= places, more, below)
        return self.keys[places + below + 1]

    def prepare_change(
        self,
        erased: np.ndarray,
        keys: np.ndarray,
        times: np.ndarray,
        most_rows: int = MOST_ROWS,
        uses: np.ndarray | int = 0,
    ) -> tuple[np.ndarray, int, list[Launch]]:
        """Prepare to remove the keys of some rows and add new keys, without changing the map yet.

        All memory is allocated here, so that the change cannot run out of it halfway.

        Args:
            erased: Distinct rows that have keys.
            keys: Distinct keys that have no rows.
            times: The time of last use of each of `keys`.
            most_rows: The height at which growth stops, if the keys fit.
            uses: How often each of `keys` has been used so far.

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
            kernels.move_slots(self._slots, len(self._slots), slots, len(slots))
        holes, end = self._holes, self.count + len(self._holes) + 1
        if len(erased):
            holes = np.concatenate([holes, erased])
            holes.sort(kind="stable" if len(self._holes) else None)  # which merges sorted runs
        rows = np.concatenate([holes[: len(keys)], np.arange(end, end + len(keys) - len(holes))])
        all_uses, rare = self.uses, self._rare
        if all_uses is not None and len(all_uses) < len(entries):
            all_uses = np.pad(all_uses, (0, len(entries) - len(all_uses)))
        if self._threshold[0] >= 0:
            rare = np.sort(np.concatenate([rare, rows]), kind="stable")
            rare = rare[np.diff(rare, prepend=0) > 0]

        def erase() -> None:
            if all_uses is not None:
                self.count_uses(all_uses)
                all_uses[erased] = 0
            self._adopt(entries, slots)
            kernels.erase_rows(slots, len(slots), entries, erased, len(erased))
            self.keys[erased], self.times[erased] = 0, UNUSED

        def insert() -> None:
            self.keys[rows], self.times[rows] = keys, times
            kernels.insert_keys(slots, len(slots), keys, rows, len(rows))
            if all_uses is not None:
                all_uses[rows] = uses
            self.count, self._holes, self._rare = count, holes[len(keys) :], rare

        return rows, len(entries), [erase, insert]

    def least_recent(self, wanted: int, kept: np.ndarray = _NONE) -> np.ndarray:
        """Return the `wanted` least recently used rows that are not in `kept`, to be evicted.

        If there are fewer such rows, all of them are returned.
        """
        rows = self._from_queue(wanted, kept)
        if len(rows) < wanted:
            # Sorting a share of all rows at a time keeps the cost for each eviction constant.
            times, latest = self.times.astype(np.uint64), 2**63  # `UNUSED` becomes the largest.
            if (size := max(wanted + len(kept), self.count // 8)) < self.count:
                latest = np.partition(times, size - 1)[size - 1]
            rows = np.flatnonzero(times <= latest)
            self._queue = rows[times[rows].argsort()]
            self._queue_times = self.times[self._queue]
            rows = self._from_queue(wanted, kept)
        return rows

    def _from_queue(self, wanted: int, kept: np.ndarray) -> np.ndarray:
        """Return up to `wanted` of the oldest rows in the queue that are not in `kept`.

        Rows that were used after the queue was built are skipped, and dropped from its front.
        """
        size = 4 * wanted + 16
        while True:
            rows = self._queue[:size]
            unchanged = self.times[rows] == self._queue_times[:size]
            rows = _without(rows[unchanged], kept)
            if len(rows) >= wanted or size >= len(self._queue):
                first = unchanged.argmax() if np.count_nonzero(unchanged) else size
                self._queue, self._queue_times = self._queue[first:], self._queue_times[first:]
                return rows[:wanted]
            size *= 4

    def least_frequent(self, wanted: int, kept: np.ndarray = _NONE) -> np.ndarray:
        """Return the `wanted` least frequently used rows that are not in `kept`, to be evicted.

        Among rows with equal counts, the least recently used are chosen. `count_uses` must have
        been called.
        """
        assert self.uses is not None
        # `size` candidates are cached. That number balances the cost of searching them at every
        # call against that of scanning the whole map when they run out.
        size, rows = wanted + math.isqrt(self.count * wanted), self._rare
        uses, times, (most_uses, latest) = self.uses[rows], self.times[rows], self._threshold
        is_rare = (uses < most_uses) | ((uses == most_uses) & (times <= latest))
        self._rare = rows[is_rare & (times != UNUSED)]
        rows = _without(self._rare.copy(), kept)
        if not wanted <= len(rows) <= 4 * (size + len(kept)):
            rows = self._rarest(np.flatnonzero(self.times != UNUSED), size + len(kept))
            most_uses = int(self.uses[rows].max(initial=-1))
            latest = int(self.times[rows[self.uses[rows] == most_uses]].max(initial=0))
            self._rare, self._threshold = np.sort(rows), (most_uses, latest)
            rows = _without(rows, kept)
        return self._rarest(rows, wanted)

    def _rarest(self, rows: np.ndarray, wanted: int) -> np.ndarray:
        """Return the `wanted` of `rows` that have the fewest uses, and among equals the oldest."""
        assert self.uses is not None
        if len(rows) <= wanted:
            return rows
        uses = self.uses[rows]
        most = np.partition(uses, wanted - 1)[wanted - 1]
        fewer, equal = rows[uses < most], rows[uses == most]
        rest = wanted - len(fewer)
        return np.concatenate([fewer, equal[np.argpartition(self.times[equal], rest - 1)[:rest]]])


def _without(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return those of the distinct `rows` that are not among `others`. This overwrites `rows`."""
    slots = np.zeros(16 * len(rows) + 1, np.int64)  # mostly empty, so that probes end at once
    others = np.ascontiguousarray(others)
    kernels.drop_members(rows, len(rows), others, len(others), slots, len(slots))
    return rows[rows >= 0]


def find_rows(headers: Sequence[int], owners: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
    """Return each key's row, or 0, in one launch for several maps.

    `headers` has the `header` of each map. `owners` has the number of each key's map among those,
    and may be None if there is only one.
    """
    n, maps, step = len(keys), np.array(headers), int(owners is not None)
    rows, whose = np.empty(n, np.int64), _FIRST_MAP if owners is None else owners
    count = tasks_for(_FIND_COST * n)
    waiting = np.empty((count, _KEYS_AT_ONCE), np.int64)
    if count == 1:
        kernels.find_keys(maps, whose, step, keys, n, rows, waiting, _KEYS_AT_ONCE)
        return rows
    kernel, tasks = index.kernel_address("find_keys", "map_kernels"), []
    for k, scratch in enumerate(waiting):
        first, size = n * k // count, n * (k + 1) // count - n * k // count
        words = address(maps), address(whose[first * step :]), step, address(keys[first:]), size
        rest = address(rows[first:]), address(scratch), _KEYS_AT_ONCE
        tasks.append(single_task(kernel, (*words, *rest), _FIND_COST * size))
    together(tasks)()
    return rows


def record_uses(
    headers: Sequence[int],
    owners: np.ndarray | None,
    rows: np.ndarray,
    uses: np.ndarray | None = None,
    times: np.ndarray | None = None,
) -> None:
    """Record that the result of `find_rows` was used, row after row. A header of 0 is skipped.

    Each row stands for one use, or for as many as `uses` says. It gets its map's next time, or its
    entry in `times`. Those must rise for each map, from the map's `time` or later.
    """
    whose = (_FIRST_MAP, 0) if owners is None else (owners, 1)
    counts = (_ONCE, 0) if uses is None else (uses, 1)
    clock = (_ONCE, 0) if times is None else (times, 1)
    kernels.stamp_rows(np.array(headers), *whose, rows, len(rows), *counts, *clock)


def number_distinct(keys: np.ndarray, owners: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct keys of each owner, and number them in the order of their last positions.

    Returns those positions, and the number of each of `keys`.
    """
    n, whose = len(keys), (_FIRST_MAP, 0) if owners is None else (owners, 1)
    slots, numbers, lasts = np.zeros(2 * n + 1, np.int64), np.empty_like(keys), np.empty_like(keys)
    count = kernels.number_keys(keys, *whose, n, slots, len(slots), numbers, lasts)
    return lasts[:count][::-1], np.subtract(count - 1, numbers, out=numbers)
