"""The index of a dynamic table, which gives keys their rows by admission, growth and eviction."""

import weakref
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from rowsparse.backends.interrupts import Launch, complete_in_turn
from rowsparse.kernels.admission import Candidates, first_rows
from rowsparse.kernels.key_map import MOST_ROWS, UNUSED, KeyMap
from rowsparse.torch.table.store import own_store

ARRAYS = ("keys", "last_used", "candidate_keys", "candidate_last_seen", "candidate_counts")

_CANDIDATES_PER_ROW, _FEWEST_CANDIDATES = 4, 1024  # whose counts a table with a capacity keeps
_NONE = np.zeros(0, np.int64)


class Admission(NamedTuple):
    """The options that decide when a key gets a row, and with which values."""

    capacity: int | None
    min_count: int
    std: float
    seed: int


class Pin:
    """Keeps the rows that one lookup has read from being evicted, until its backward pass is over.

    Only the lookup's node of autograd keeps a pin alive. It is made from the rows of a lookup in
    several tables, the number of each row's table, and the number of this one.

    Attributes:
        height: The height that the table had when it was read.
        missing: The keys that the lookup has read as zeros.
        removed: The rows that have lost their keys since, all the same.
    """

    __slots__ = ("__weakref__", "_found", "_reference", "height", "index", "missing", "removed")

    def __init__(self, index: "KeyIndex", rows: np.ndarray, tables: np.ndarray | None, number: int):
        self.index, self._found, self.height = index, (rows, tables, number), 0
        self.missing = self.removed = _NONE
        self._reference = weakref.ref(self, index._pins.discard)
        index._pins.add(self._reference)

    @property
    def rows(self) -> np.ndarray:
        """The rows that the lookup has read in this table."""
        rows, tables, number = self._found
        return rows if tables is None else rows[tables == number]

    def note_height(self) -> int:
        """Record that the table is read at its present height, and return that."""
        self.height = self.index.map.height
        return self.height

    def release(self) -> None:
        """Let the rows be evicted."""
        self.index._pins.discard(self._reference)


class KeyIndex:
    """The keys of one dynamic table. Row 0 is zero, and stands for the keys that have no row.

    Methods that take the table's weight need subclass hooks to be off, and its lock to be held.

    Attributes:
        map: The keys that have rows. It has as many rows as the weight.
        candidates: The keys that have none yet.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None):
        """Start with no keys, or with those in the result of `arrays`.

        Raises:
            ValueError: If `arrays` is damaged.
        """
        self.map, self.candidates = KeyMap(), Candidates()
        self._pins: set[weakref.ref[Pin]] = set()
        if arrays is None:
            return
        keys, last_used, seen, times, counts = (arrays[name] for name in ARRAYS)
        self.map = KeyMap.from_rows(keys, last_used)
        if not len(seen) == len(times) == len(counts) or (counts < 1).any() or (times < 0).any():
            raise ValueError("each candidate must have a time and a positive count")
        if counts.max(initial=0) >= 2**62 or self.map.find(np.ascontiguousarray(seen)).any():
            raise ValueError("a candidate has a row already, or a count that is out of range")
        others = KeyMap.from_rows(np.append(0, seen), np.append(UNUSED, times))
        self.candidates = Candidates(others, np.append(0, counts))
        self.map.time = max(self.map.time, others.time)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the arrays that a checkpoint holds, by their names in `ARRAYS`."""
        waiting, counts = self.candidates.map, self.candidates.counts
        seen = np.flatnonzero(waiting.times != UNUSED)
        seen = seen[np.argsort(waiting.times[seen])]
        found = self.map.keys.copy(), self.map.times.copy(), waiting.keys[seen], waiting.times[seen]
        return dict(zip(ARRAYS, (*found, counts[seen]), strict=True))

    def __reduce__(self) -> tuple[type, tuple[dict[str, np.ndarray]]]:
        return KeyIndex, (self.arrays(),)  # since the maps hold addresses

    def digest(self) -> list[int]:
        """Return the height and a checksum of the keys, which a saved optimizer state carries."""
        return [self.map.height, zlib.crc32(np.ascontiguousarray(self.map.keys).data)]

    def pins(self) -> list[Pin]:
        """Return the pins of the lookups whose backward pass may still come."""
        return [pin for reference in self._pins.copy() if (pin := reference())]

    def prepare_admission(
        self, weight: torch.Tensor, keys: np.ndarray, rows: np.ndarray, options: Admission
    ) -> tuple[np.ndarray, list[Launch]]:
        """Plan the counting and admission of those `keys` of a training batch whose `rows` are 0.

        Returns:
            The row that each key will have, and the steps for `complete_in_turn`.

        Raises:
            RuntimeError: If the capacity leaves no room.
        """
        capacity, store = options.capacity, own_store(weight)
        places = np.flatnonzero(rows == 0)[::-1]  # backwards, to find each key's last occurrence
        new, last, which, counts = np.unique(keys[places], True, True, True)
        times, counts = self.map.time + places[last], counts + self.candidates.counts_of(new)
        due = counts >= options.min_count
        limit = capacity and max(_CANDIDATES_PER_ROW * capacity, _FEWEST_CANDIDATES)
        counting = self.candidates.prepare_change(new, counts * ~due, times, limit)
        if not due.any():
            return rows, counting
        surplus = 0 if capacity is None else self.map.count + int(due.sum()) - capacity
        evicted = self._least_needed(weight, surplus, rows, capacity) if surplus > 0 else _NONE
        given, most_rows = np.zeros(len(new), np.int64), capacity + 1 if capacity else MOST_ROWS
        given[due], height, steps = self.map.prepare_change(
            evicted, new[due], times[due], most_rows
        )
        values = torch.from_numpy(first_rows(new[due], options.seed, weight.shape[1]))
        values = (values if options.std == 1 else values * options.std).to(weight)
        steps += store.prepare_forgetting(weight, evicted)
        steps += store.prepare_reset(weight, height, given[due], values)
        rows = rows.copy()
        rows[places] = given[which]
        return rows, steps + counting

    def _least_needed(
        self, weight: torch.Tensor, count: int, batch: np.ndarray, capacity: int | None
    ) -> np.ndarray:
        """Return the `count` least recently used rows that nothing needs, or raise if too few."""
        kept = [batch, *(pin.rows for pin in self.pins())]
        if (unapplied := own_store(weight).unapplied_rows(weight)) is not None:
            kept.append(unapplied.cpu().numpy())
        rows = self.map.least_recent(count, np.concatenate(kept))
        if len(rows) < count:
            raise RuntimeError(
                f"capacity={capacity} leaves no room for {count - len(rows)} of the new keys: the "
                "other rows are needed by this batch, by a backward pass that is still to come, or "
                "by a gradient that has not been applied. Raise capacity, or step more often"
            )
        return rows

    def remove(self, weight: torch.Tensor, keys: np.ndarray) -> None:
        """Drop all that is known of `keys`."""
        keys, store = np.unique(keys), own_store(weight)
        rows = self.map.find(keys)
        rows = rows[rows > 0]
        steps = self.map.prepare_change(rows, _NONE, _NONE)[2]
        steps += self.candidates.prepare_change(keys, np.zeros_like(keys), keys, None)
        steps += store.prepare_forgetting(weight, rows)
        steps += store.prepare_reset(weight, len(weight), rows, 0)
        complete_in_turn([*steps, lambda: self._tell_pins(rows)])

    def _tell_pins(self, removed: np.ndarray | None) -> None:
        """Tell the pins that some rows have lost their keys, or with None that all have."""
        for pin in self.pins():
            pin.removed = np.union1d(pin.removed, pin.rows if removed is None else removed)

    def prepare_loading(self, weight: torch.Tensor, other: "KeyIndex") -> list[Launch]:
        """Return the steps that take over the keys of `other`, and give the weight their height.

        A row that had another key loses its optimizer state, unless that was loaded for `other`.
        """
        old, new, store = self.map, other.map, own_store(weight)
        changed, awaited = _NONE, store.loaded_digest
        if awaited is None or awaited == self.digest():
            both, awaited = min(old.height, new.height), None
            was_used, is_used = (keys.times[:both] != UNUSED for keys in (old, new))
            changed = np.flatnonzero((old.keys[:both] != new.keys[:both]) | (was_used != is_used))

        def take_over() -> None:
            self._tell_pins(None)
            self.map, self.candidates = new, other.candidates
            weight.grad, store.loaded_digest = None, awaited

        store.flush()
        return [take_over, *store.prepare_reset(weight, new.height, changed, 0)]
