"""Decides when a key of a dynamic table gets a row, and which values that row starts with."""

import numpy as np

from rowsparse.kernels.key_map import KeyMap, larger_height

_VALUES_AT_ONCE = 1 << 14  # in `first_rows`, whose temporaries then stay in cache


class Candidates:
    """The keys that have been seen too seldom to get a row, with the count of each."""

    def __init__(self, keys: KeyMap | None = None, counts: np.ndarray | None = None):
        self.map = keys or KeyMap()
        self.counts = np.zeros(1, np.int64) if counts is None else counts  # by the map's rows

    def counts_of(self, keys: np.ndarray) -> np.ndarray:
        """Return how often each key has been seen."""
        return self.counts[self.map.find(keys)[0]]

    def forget(self, keys: np.ndarray) -> None:
        """Drop the counts of the distinct `keys`."""
        rows = self.map.find(keys)[0]
        self.map.erase(rows[rows > 0])

    def record(
        self, keys: np.ndarray, counts: np.ndarray, times: np.ndarray, limit: int | None
    ) -> None:
        """Set the counts of distinct keys. Beyond `limit`, forget the least recently seen keys."""
        rows, missing = self.map.find(keys)
        total, is_new = self.map.count + missing, rows == 0
        self.map.reserve(total, larger_height(self.map.height, total + 1))
        if len(self.counts) < self.map.height:
            self.counts = np.pad(self.counts, (0, self.map.height - len(self.counts)))
        rows[is_new] = self.map.insert(keys[is_new], times[is_new])
        self.counts[rows], self.map.times[rows] = counts, times
        if limit is not None and total > limit:
            self.map.erase(self.map.least_recent(total - limit))


def _mix(x: np.ndarray) -> np.ndarray:
    """Scramble an array of uint64 in place, by SplitMix64's finalizer, and return it."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x


def first_rows(keys: np.ndarray, seed: int, width: int) -> np.ndarray:
    """Return a float32 row of standard normal values for each key, from it and `seed` alone."""
    pairs = (width + 1) // 2
    starts = _mix(keys.view(np.uint64) ^ _mix(np.array([seed + 1], np.uint64)))
    steps = np.arange(1, pairs + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    out, size = np.empty((len(keys), pairs, 2), np.float32), _VALUES_AT_ONCE // (pairs + 1) + 1
    for first in range(0, len(keys), size):  # Box and Muller's method makes two from each hash.
        bits = _mix(starts[first : first + size, None] + steps)
        uniform = ((bits >> np.uint64(32)).astype(np.uint32).astype(np.float32) + 0.5) / 2**32
        radius = np.sqrt(-2 * np.log(uniform))
        angle = bits.astype(np.uint32).astype(np.float32) * (2 * np.pi / 2**32)
        out[first : first + size, :, 0] = radius * np.cos(angle)
        out[first : first + size, :, 1] = radius * np.sin(angle)
    return out.reshape(len(keys), 2 * pairs)[:, :width]
