"""Decides when a key of a dynamic table gets a row, and which values that row starts with."""

import numpy as np

from rowsparse.backends.interrupts import Launch
from rowsparse.kernels.key_map import KeyMap, kernels

_VALUES_AT_ONCE = 1 << 14  # `first_rows` works in chunks of this size, to stay in cache


class Candidates:
    """The keys that have been seen too seldom to get a row, with the count of each."""

    def __init__(self, keys: KeyMap | None = None, counts: np.ndarray | None = None):
        self.map = keys or KeyMap()
        self.counts = np.zeros(1, np.int64) if counts is None else counts  # by the map's rows

    def counts_of(self, keys: np.ndarray) -> np.ndarray:
        """Return how often each key has been seen."""
        return self.counts[self.map.find(keys)] if self.map.count else np.zeros(len(keys), np.int64)

    def prepare_change(
        self, keys: np.ndarray, counts: np.ndarray, times: np.ndarray, limit: int | None
    ) -> list[Launch]:
        """Return the steps that set the counts of distinct keys, and forget those whose count is 0.

        If more than `limit` keys would remain, the least recently seen ones are forgotten too.
        """
        kept = counts > 0
        if not ((count := np.count_nonzero(kept)) or self.map.count):
            return []
        if limit is not None and count > limit:
            kept &= times >= np.sort(times[kept])[-limit]
        rows = self.map.find(keys)
        is_new, erased = kept & (rows == 0), rows[~kept & (rows > 0)]
        total = self.map.count - len(erased) + int(is_new.sum())
        if limit is not None and total > limit:
            erased = np.concatenate([erased, self.map.least_recent(total - limit, rows)])
        rows[is_new], height, steps = self.map.prepare_change(erased, keys[is_new], times[is_new])
        missing = height - len(self.counts)
        all_counts = np.pad(self.counts, (0, missing)) if missing else self.counts
        rows, counts, times = rows[kept], counts[kept], times[kept]

        def record() -> None:
            self.counts = all_counts
            self.counts[rows], self.map.times[rows] = counts, times

        return [*steps, record]


def ranks_of(keys: np.ndarray, ranks: int) -> np.ndarray:
    """Return the rank that holds each key of a sharded table, by a hash independent of `KeyMap`'s.

    Saved shards depend on this assignment, so it must never change.
    """
    bits = np.empty(len(keys), np.uint64)
    kernels.hash_keys(np.ascontiguousarray(keys), len(keys), bits)
    return ((bits >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)).view(np.int64)


def first_rows(keys: np.ndarray, seed: int, width: int) -> np.ndarray:
    """Return each key's initial row: standard normal float32 that depend only on it and `seed`."""
    pairs, salt = (width + 1) // 2, (seed + 1 + 2**63) % 2**64 - 2**63  # as an int64
    out, size = np.empty((len(keys), pairs, 2), np.float32), _VALUES_AT_ONCE // (pairs + 1) + 1
    for first in range(0, len(keys), size):  # Box-Muller gives two values from each hash.
        some = np.ascontiguousarray(keys[first : first + size])
        radius, angle = np.empty((2, len(some), pairs), np.float32)
        kernels.draw_pairs(some, len(some), salt, pairs, radius, angle)
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        np.multiply(radius, np.cos(angle), out=out[first : first + size, :, 0])
        np.multiply(radius, np.sin(angle), out=out[first : first + size, :, 1])
    return out.reshape(len(keys), 2 * pairs)[:, :width]
