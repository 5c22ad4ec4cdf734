"""Gives the keys of a dynamic table their rows, by admission, growth and eviction."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.kernels.admission import Candidates
from rowsparse.kernels.key_map import UNUSED, KeyMap, larger_height
from rowsparse.torch import internals
from rowsparse.torch.table import resizing
from rowsparse.torch.table.state import own_state
from rowsparse.torch.views import view_of

_CANDIDATES_PER_ROW, _FEWEST_CANDIDATES = 4, 1024  # whose counts a table with a capacity keeps


class PendingLookup:
    """A lookup whose backward pass may still come. Only its node of autograd keeps it alive.

    Attributes:
        rows: The rows that it has read.
        missing: The keys that it has read as zeros.
        removed: The rows whose keys have been removed since.
        height: The height that the table had.
    """

    def __init__(
        self, owner: "DynamicRows", weight: torch.Tensor, rows: np.ndarray, missing: np.ndarray
    ):
        self._owner, self._weight, self.height = owner, weight, owner.map.height
        self.rows, self.missing, self.removed = rows, missing, rows[:0]
        self.reads_rows_again = False  # as the gradient of per-sample weights does

    @internals.without_subclass_hooks
    def __call__(self, g: RowSparseArray) -> RowSparseArray:
        """Return the lookup's gradient for the rows that the table has now."""
        owner, height = self._owner, len(self._weight)
        if self.reads_rows_again and np.isin(self.removed, self.rows).any():
            raise RuntimeError("the gradient of per_sample_weights needs a row that was removed")
        if not internals.accumulates_gradients():
            if any(other.height != height for other in owner.pending):
                raise RuntimeError(
                    "the table has grown between two lookups, and only a whole backward() can "
                    "follow that; call it without inputs, and read weight.grad"
                )
        else:
            owner.version_of_gradient = internals.version(self._weight)
            own_state(self._weight).make_dynamic().is_applied = False
        if not internals.keeps_graph():
            owner.pending.discard(self)
        ids, values = g._pattern.indices, g._data
        if len(self.missing):  # Row 0 comes first.
            ids, values = ids[1:], values[1:]
        if len(self.removed):
            kept = np.flatnonzero(~np.isin(np.unique(self.rows[self.rows > 0]), self.removed))
            places = view_of(torch.from_numpy(kept).to(self._weight.device))
            ids, values = ids[places], values[places]
        return row_sparse(values, Pattern(ids), height)


class DynamicRows:
    """The keys of one dynamic table. Methods that take its weight need subclass hooks to be off.

    Attributes:
        map: The keys that have rows. It has as many rows as the weight.
        candidates: The keys that have none yet.
        pending: The lookups whose rows must keep their keys.
        version_of_gradient: The weight's version at the last backward pass. Under an optimizer that
            is not ours, the gradient counts as applied once that has changed.
    """

    def __init__(self, keys: KeyMap | None = None, candidates: Candidates | None = None):
        self.map, self.candidates = keys or KeyMap(), candidates or Candidates()
        self.pending: weakref.WeakSet[PendingLookup] = weakref.WeakSet()
        self.version_of_gradient: int | None = None
        self._time = int(max(self.map.times.max(), self.candidates.map.times.max())) + 1

    def arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the arrays from which `from_arrays` rebuilds this."""
        seen = np.flatnonzero(self.candidates.map.times != UNUSED)
        seen = seen[np.argsort(self.candidates.map.times[seen])]
        return {
            "keys": self.map.keys.copy(),
            "last_used": self.map.times.copy(),
            "candidate_keys": self.candidates.map.keys[seen],
            "candidate_last_seen": self.candidates.map.times[seen],
            "candidate_counts": self.candidates.counts[seen],
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "DynamicRows":
        """Rebuild the keys from the result of `arrays`, or raise `ValueError` if it is damaged."""
        keys = KeyMap.from_rows(arrays["keys"], arrays["last_used"])
        seen, times, counts = (arrays[f"candidate_{x}"] for x in ("keys", "last_seen", "counts"))
        if not len(seen) == len(times) == len(counts) or (counts < 1).any() or (times < 0).any():
            raise ValueError("each candidate must have a time and a positive count")
        if counts.max(initial=0) >= 2**62 or keys.find(np.ascontiguousarray(seen))[0].any():
            raise ValueError("a candidate has a row already, or a count that is out of range")
        others = KeyMap.from_rows(np.append(0, seen), np.append(UNUSED, times))
        return cls(keys, Candidates(others, np.append(0, counts)))

    def __reduce__(self) -> tuple[Any, ...]:
        return DynamicRows.from_arrays, (self.arrays(),)

    def use(
        self,
        weight: torch.Tensor,
        keys: np.ndarray,
        capacity: int | None,
        min_count: int,
        first_rows: Callable[[np.ndarray], torch.Tensor],
    ) -> np.ndarray:
        """Count and admit the keys of a training batch, and return the row of each, or 0."""
        (rows, missing), time = self.map.find(keys), self._time
        self._time += len(keys)
        if not missing:
            self.map.touch(rows, time)
            return rows
        places = np.flatnonzero(rows == 0)[::-1]  # backwards, to find each key's last occurrence
        new, last, which, counts = np.unique(keys[places], True, True, True)
        times, counts = time + places[last], counts + self.candidates.counts_of(new)
        due = counts >= min_count
        total = self.map.count + int(due.sum())
        evicted = rows[:0]
        if capacity is not None and total > capacity and due.any():
            evicted = self._choose_evicted(weight, total - capacity, rows, capacity)
            total = capacity
        values = first_rows(new[due])

        def change() -> None:
            self._reserve(weight, total, capacity)
            self._erase(weight, evicted)
            given = np.zeros(len(new), np.int64)
            given[due] = self.map.insert(new[due], times[due])
            resizing.reset_rows(weight, _on_device(given[due], weight), values)
            rows[places] = given[which]
            self.map.touch(rows, time)
            if self.candidates.map.count:
                self.candidates.forget(new[due])
            if not due.all():
                limit = capacity and max(_CANDIDATES_PER_ROW * capacity, _FEWEST_CANDIDATES)
                self.candidates.record(new[~due], counts[~due], times[~due], limit)

        without_ctrl_c(change)
        return rows

    def _choose_evicted(
        self, weight: torch.Tensor, count: int, batch: np.ndarray, capacity: int
    ) -> np.ndarray:
        """Return the `count` least recently used rows that nothing needs, or raise if too few."""
        kept = [batch, *(lookup.rows for lookup in self.pending)]
        link = own_state(weight).make_dynamic()
        was_written = self.version_of_gradient not in (None, internals.version(weight))
        if weight.grad is not None and not (link.is_applied if link.optimizers else was_written):
            kept.append(resizing.rows_with_gradient(weight.grad).cpu().numpy())
        rows = self.map.least_recent(count, np.concatenate(kept))
        if len(rows) < count:
            raise RuntimeError(
                f"capacity={capacity} leaves no room for {count - len(rows)} of the new keys: the "
                "other rows are needed by this batch, by a backward pass that is still to come, or "
                "by a gradient that has not been applied. Raise capacity, or step more often"
            )
        return rows

    def _reserve(self, weight: torch.Tensor, count: int, capacity: int | None) -> None:
        """Make room for `count` keys, in the map and in the weight."""
        height = larger_height(self.map.height, count + 1)
        height = height if capacity is None else max(min(height, capacity + 1), self.map.height)
        if height != len(weight):
            resizing.resize(weight, height)
        self.map.reserve(count, height)

    def _erase(self, weight: torch.Tensor, rows: np.ndarray) -> None:
        """Take their keys and their gradient from `rows`."""
        if len(rows):
            self.map.erase(rows)
            if weight.grad is not None:
                weight.grad = resizing.without_rows(weight.grad, _on_device(rows, weight))

    def remove(self, weight: torch.Tensor, keys: np.ndarray) -> None:
        """Drop all that is known of `keys`."""
        keys = np.unique(keys)
        rows = self.map.find(keys)[0]
        rows = rows[rows > 0]

        def change() -> None:
            self._erase(weight, rows)
            resizing.reset_rows(weight, _on_device(rows, weight), 0)
            self.candidates.forget(keys)
            for lookup in self.pending:
                lookup.removed = np.union1d(lookup.removed, rows)

        without_ctrl_c(change)


def _on_device(rows: np.ndarray, weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(rows).to(weight.device)
