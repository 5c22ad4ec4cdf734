"""Maps the time at which a dynamic table's key was last used to the lookup that used it."""

from array import array

import numpy as np


class LookupTimes:
    """Records the time at which each training lookup began. Lookups are numbered from 1.

    Time is the clock of a `KeyMap`, which advances with each use of a key. Lookups in which no key
    was last used can be dropped, so that memory does not grow with the number of steps. The first
    record starts at time 0, and the latest is always kept.
    """

    def __init__(self, numbers: np.ndarray | None = None, starts: np.ndarray | None = None):
        """Start before the first lookup, or with a result of `in_use`.

        Raises:
            ValueError: If `numbers` and `starts` differ in length, or are out of order or range.
        """
        self._pairs = array("q", [0, 0])
        if numbers is None or starts is None:
            return
        if not len(numbers) == len(starts) > 0 or starts[0] or numbers[0] < 0:
            raise ValueError(
                "each lookup must have a number and a start, and the first starts at 0"
            )
        if (numbers[1:] <= numbers[:-1]).any() or (starts[1:] < starts[:-1]).any():
            raise ValueError("the lookups must be in order")
        if max(numbers[-1], starts[-1]) >= 2**62:
            raise ValueError("the number or the start of a lookup is out of range")
        self._pairs = array("q", np.stack([numbers, starts], 1).tobytes())

    def __len__(self) -> int:
        return len(self._pairs) // 2

    @property
    def latest(self) -> int:
        """The number of lookups so far."""
        return self._pairs[-2]

    def begin(self, number: int, time: int) -> int:
        """Record that lookup `number` starts at `time`, unless that is known. Return the length."""
        if number > (pairs := self._pairs)[-2]:
            pairs.extend((number, time))
        return len(pairs) // 2

    def _columns(self) -> np.ndarray:
        return np.array(self._pairs, np.int64).reshape(-1, 2).T.copy()

    def numbers_at(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the lookup that each time belongs to."""
        numbers, starts = self._columns()
        return numbers[starts.searchsorted(times, "right") - 1]

    def start_after(self, number: int) -> int | None:
        """Return the first time that belongs to a lookup after `number`, if there is one."""
        numbers, starts = self._columns()
        return int(starts[numbers.searchsorted(number, "right")]) if number < self.latest else None

    def in_use(self, *times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers and starts of the lookups that any of these times belongs to."""
        numbers, starts = self._columns()
        kept = np.zeros(len(numbers), bool)
        kept[[0, -1]] = True
        for some in times:
            kept[starts.searchsorted(some, "right") - 1] = True
        return numbers[kept], starts[kept]
