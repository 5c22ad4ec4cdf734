"""The index of a dynamic table, which gives keys their rows by admission, growth and eviction."""

import math
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, not_, setitem
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from rowsparse.backends.interrupts import Launch, complete_in_turn
from rowsparse.kernels.admission import Candidates, first_rows
from rowsparse.kernels.key_map import MOST_ROWS, UNUSED, KeyMap, number_distinct, record_uses
from rowsparse.kernels.lookup_times import LookupTimes
from rowsparse.torch import internals
from rowsparse.torch.table.store import own_store

# These limit how many keys without a row are counted, in a table that has a capacity.
_CANDIDATES_PER_ROW, _FEWEST_CANDIDATES = 4, 1024
_FEWEST_LOOKUPS = 1024  # The record of lookups is pruned only once it is longer than this.
_MOST_NOTED_READS = 1024  # the number of lookups that `note_read` remembers
_NONE = np.zeros(0, np.int64)
_pins_of, _height_of = attrgetter("_pins"), attrgetter("map.height")

SMALLEST_OFFER = 16  # the value of `KeyIndex.next_offer` while nothing is evicted


class Admission(NamedTuple):
    """The options that decide when a key gets a row, and with which values."""

    capacity: int | None
    min_count: int
    std: float
    seed: int
    eviction: str
    ranks: int  # the number of ranks that share the capacity


class Arrivals(NamedTuple):
    """The distinct keys of a batch that have no rows, in rising order."""

    keys: np.ndarray
    times: np.ndarray  # of each key's last occurrence
    earlier: np.ndarray  # how often each had occurred before this batch
    counts: np.ndarray  # how often each has occurred now
    due: np.ndarray  # whether each is to get a row
    places: np.ndarray  # the positions in the batch that have these keys
    which: np.ndarray  # the number of the key at each of those positions


def no_room(options: Admission, count: int) -> RuntimeError:
    """Return the error for a full table that can evict nothing for `count` new keys."""
    return RuntimeError(
        f"capacity={options.capacity} leaves no room for {count} of the new keys: the other rows "
        "are needed by this batch, by a backward pass that is still to come, or by a gradient "
        "that has not been applied. Raise capacity, or step more often"
    )


class Pin:
    """Keeps the rows that one lookup has read from being evicted, until its backward pass is over.

    Only the lookup's autograd node keeps a pin alive. A lookup may cover several distinct tables,
    so `tables` has the position in `indexes` of the table of each of `rows`.

    Attributes:
        indexes: Those of the tables.
        heights: The heights that the tables had when they were read.
        missing: By table, the keys that the lookup has read as zeros.
        removed: By table, the rows that were removed or overwritten since, which a pin does not
            prevent. Each change makes a new dictionary.
        is_in_graph: Whether the latest partial backward pass may have had it in its graph.
        node: A weak reference to the lookup's node.
    """

    is_in_graph = True
    node: Callable[[], object] | None = None

    def __init__(self, indexes: Sequence["KeyIndex"], rows: np.ndarray, tables: np.ndarray | None):
        self.indexes, self._found = indexes, (rows, tables)
        self.note_heights()
        self.missing: dict[KeyIndex, np.ndarray] = {}
        self.removed: dict[KeyIndex, np.ndarray] = {}
        # Entering and leaving the tables are single calls into C, which no Ctrl-C can divide.
        held, key = [*map(_pins_of, indexes)], repeat(id(self))
        self._releasing = filter(not_, map(dict.pop, held, key, repeat(True)))
        # The reference must outlive its callback, which takes it out of the tables.
        self._reference = weakref.ref(self, partial(next, self._releasing))
        any(map(setitem, held, key, repeat(self._reference)))

    def rows_in(self, index: "KeyIndex") -> np.ndarray:
        """Return the rows that the lookup has read in one of its tables."""
        rows, tables = self._found
        return rows if tables is None else rows[tables == self.indexes.index(index)]

    def has_lost_rows(self) -> bool:
        """Return whether any row that the lookup has read has been removed since."""
        return any(np.isin(x, self.rows_in(index)).any() for index, x in self.removed.items())

    def note_heights(self) -> None:
        """Record that the tables are read at their present heights."""
        self.heights = [*map(_height_of, self.indexes)]

    def release(self) -> None:
        """Let the rows be evicted."""
        next(self._releasing, None)


class KeyIndex:
    """The keys of one dynamic table. Row 0 is zero, and stands for the keys that have no row.

    Methods that take the table's weight need subclass hooks to be off, and its lock to be held.

    Attributes:
        map: The keys that have rows. It has as many rows as the weight.
        candidates: The keys that have been seen too rarely to get a row, with their counts.
        lookups: When each training lookup began.
        share: The rank whose keys these are, and the number of ranks that share the table.
        next_offer: How many rows a share first offers for eviction; see `shared_capacity.py`.
    """

    def __init__(self) -> None:
        self.map, self.candidates, self.lookups = KeyMap(), Candidates(), LookupTimes()
        self.share, self.next_offer = (0, 1), SMALLEST_OFFER
        self._pins: dict[int, weakref.ref[Pin]] = {}  # by their `id`
        self._reached = -1, 0  # the number of the last backward pass, and the height that it met
        self._most_lookups = _FEWEST_LOOKUPS
        self._noted_reads: deque[tuple[int, int, int]] = deque(maxlen=_MOST_NOTED_READS)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an index holds addresses; copy or pickle its table")

    def begin_lookup(self, number: int) -> None:
        """Record that the next uses of keys belong to training lookup `number`."""
        if self.lookups.begin(number, self.map.time) > self._most_lookups:
            self.lookups = LookupTimes(
                *self.lookups.in_use(self.map.times, self.candidates.map.times)
            )
            self._most_lookups = max(2 * len(self.lookups), self.map.height // 8, _FEWEST_LOOKUPS)

    def note_read(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Remember which rows a lookup found, in case a reentrant checkpoint recomputes it."""
        note = internals.next_node_number(), hash(keys.tobytes()), hash(rows.tobytes())
        self._noted_reads.append(note)

    def differs_from_noted_read(self, keys: np.ndarray, rows: np.ndarray) -> bool:
        """Return whether these keys had other rows in the forward pass of the running node.

        That is their first lookup since the node was made, as earlier batches may have them too.
        """
        if not self._noted_reads:
            return False
        node, wanted = internals.running_node_number(), hash(keys.tobytes())
        found = (
            x for number, its, x in self._noted_reads.copy() if number > node and its == wanted
        )
        return next(found, None) not in (None, hash(rows.tobytes()))

    def is_unused(self) -> bool:
        """Return whether the table has neither a key nor a training lookup behind it."""
        return not (self.map.count or self.lookups.latest)

    def layout(self) -> tuple[int, ...]:
        """Return a value that is equal for two indexes if they give the same keys the same rows."""
        used = self.map.times != UNUSED
        return self.map.height, zlib.crc32(used.data), zlib.crc32(self.map.keys[used].data)

    def is_second_height(self, pin: Pin) -> bool:
        """Note that a backward pass has reached a use, and return whether it has another height.

        A lookup's height is known before the pass reaches it, and a dense use's only afterwards.
        """
        number, height = now = internals.current_backward_pass(), self._height_in(pin)
        before, self._reached = self._reached, now
        nodes = [x.node() for x in self.pins() if x.node and self._height_in(x) != height]
        is_ahead = any(node is not None and internals.will_run(node) for node in nodes)
        return is_ahead or (before[0] == number and before[1] != height)

    def _height_in(self, pin: Pin) -> int:
        return pin.heights[pin.indexes.index(self)]

    def check_heights(self, find_pins: Callable[[], Container[Pin]] | None = None) -> None:
        """Raise if the table has grown since a use that a partial backward pass is to go through.

        To autograd that use belongs to another weight, which only a whole pass reaches. Before the
        pass, `find_pins` gives the pins in its graph. During it, the last such answer holds.
        """
        old = [x for x in self.pins() if self._height_in(x) != self.map.height]
        if old and find_pins:
            found = find_pins()
            for pin in old:
                pin.is_in_graph = pin in found
        if any(pin.is_in_graph for pin in old):
            raise RuntimeError(
                "the table has grown since it was read, and only a whole backward() can follow "
                "that; call it without inputs, and read weight.grad"
            )

    def digest(self) -> list[int]:
        """Return the height and a checksum of the keys, which a saved optimizer state carries."""
        return [self.map.height, zlib.crc32(np.ascontiguousarray(self.map.keys).data)]

    def pins(self) -> list[Pin]:
        """Return the pins of the lookups whose backward pass may still come."""
        return [pin for reference in self._pins.copy().values() if (pin := reference())]

    def arrivals(
        self,
        keys: np.ndarray,
        rows: np.ndarray,
        options: Admission,
        uses: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> Arrivals:
        """Count a batch's new keys, which are those whose `rows` are 0. Nothing changes yet.

        `uses` and `times` are as for `record_uses`.
        """
        places = (rows == 0).nonzero()[0]
        last, numbers = number_distinct(keys[places], None)
        last = last[order := keys[places[last]].argsort()]
        new, which = keys[places[last]], np.empty_like(order)
        which[order] = np.arange(len(order))
        which = which[numbers]
        counts = np.bincount(which, None if uses is None else uses[places]).astype(np.int64)
        times = self.map.time + places[last] if times is None else times[places[last]]
        earlier = self.candidates.counts_of(new)
        counts = counts + earlier
        return Arrivals(new, times, earlier, counts, counts >= options.min_count, places, which)

    def prepare_admission(
        self,
        weight: torch.Tensor,
        arrivals: Arrivals,
        rows: np.ndarray,
        options: Admission,
        evicted: np.ndarray | None,
    ) -> tuple[np.ndarray, list[Launch]]:
        """Plan how to count and admit the new keys of a batch that has found `rows`.

        A share of a table is told which rows are `evicted`. With None, they are chosen here.

        Returns:
            The row that each key will have, and the steps for `complete_in_turn`.

        Raises:
            RuntimeError: If the capacity leaves no room.
        """
        new, times, earlier, counts, due, places, which = arrivals
        limit = options.capacity and max(
            -(-_CANDIDATES_PER_ROW * options.capacity // options.ranks), _FEWEST_CANDIDATES
        )
        counting = self.candidates.prepare_change(new, counts * ~due, times, limit)
        if not np.count_nonzero(due) and (evicted is None or not len(evicted)):
            return rows, counting
        given, new = np.zeros(len(new), np.int64), new[due]
        added, height, steps = self._prepare_adding(
            weight, new, times[due], earlier[due], rows, options, evicted
        )
        values = torch.from_numpy(first_rows(new, options.seed, weight.shape[1]))
        values = (values if options.std == 1 else values * options.std).to(weight)
        steps += own_store(weight).prepare_reset(weight, height, added, values)
        given[due], rows = added, rows.copy()
        rows[places] = given[which]
        return rows, steps + counting

    def prepare_insertion(
        self,
        weight: torch.Tensor,
        keys: np.ndarray,
        values: torch.Tensor,
        times: np.ndarray,
        options: Admission,
        evicted: np.ndarray | None,
    ) -> list[Launch]:
        """Return the steps that set the rows of distinct `keys` and mark them as used at `times`.

        This evicts and raises as `prepare_admission` does.
        """
        store, rows = own_store(weight), self.map.find(keys)
        places, known = np.flatnonzero(rows == 0), rows[rows > 0]
        new = keys[places]
        earlier = self.candidates.counts_of(new)
        rows[places], height, steps = self._prepare_adding(
            weight, new, times[places], earlier, known, options, evicted, forgotten=known
        )
        steps += self.candidates.prepare_change(new, np.zeros_like(new), times[places], None)
        steps += store.prepare_reset(weight, height, rows, values)
        stamp = partial(record_uses, [self.map.header], None, rows, np.zeros_like(rows), times)
        return [*steps, stamp, partial(self._tell_pins, known)]

    def _prepare_adding(
        self,
        weight: torch.Tensor,
        keys: np.ndarray,
        times: np.ndarray,
        uses: np.ndarray,
        batch: np.ndarray,
        options: Admission,
        evicted: np.ndarray | None,
        forgotten: np.ndarray = _NONE,
    ) -> tuple[np.ndarray, int, list[Launch]]:
        """Return the rows for new keys, the table's new height, and the steps that add the keys.

        If the table is full, rows that are not in `batch` are evicted. They lose their gradients,
        and so do the rows `forgotten`.
        """
        capacity, store, count = options.capacity, own_store(weight), self.map.count + len(keys)
        if evicted is None:
            surplus = count - capacity if capacity and len(keys) else 0
            evicted = self.least_needed(weight, surplus, batch, options) if surplus > 0 else _NONE
            if len(evicted) < surplus:
                raise no_room(options, surplus - len(evicted))
        most_rows = _most_keys(options, count - len(evicted)) + 1
        rows, height, steps = self.map.prepare_change(evicted, keys, times, most_rows, uses)
        steps += store.prepare_forgetting(weight, np.concatenate([evicted, forgotten]))
        # New keys take the lowest free rows, so those above the last of them stay empty.
        if len(evicted) and len(empty := evicted[evicted > rows[-1]] if len(rows) else evicted):
            steps += store.prepare_reset(weight, height, empty, 0)
        return rows, height, steps

    def least_needed(
        self, weight: torch.Tensor, count: int, batch: np.ndarray, options: Admission
    ) -> np.ndarray:
        """Choose up to `count` rows to evict, sparing any that a batch or a gradient needs."""
        kept = [batch, *(pin.rows_in(self) for pin in self.pins())]
        kept += own_store(weight).unapplied_rows(weight)
        choose = self.map.least_frequent if options.eviction == "lfu" else self.map.least_recent
        return choose(count, np.concatenate(kept))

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

    def expire(self, weight: torch.Tensor, unused_for: int) -> np.ndarray:
        """Forget all keys unseen for `unused_for` lookups, and return those that had rows."""
        start = self.lookups.start_after(self.lookups.latest - unused_for)
        keys, candidates = (
            x.keys[(x.times != UNUSED) & (x.times < (self.map.time if start is None else start))]
            for x in (self.map, self.candidates.map)
        )
        self.remove(weight, np.concatenate([keys, candidates]))
        return keys

    def _tell_pins(self, removed: np.ndarray | None) -> None:
        """Tell the pins that some rows have lost their keys, or with None that all have."""
        for pin in self.pins():
            if len(rows := pin.rows_in(self) if removed is None else removed):
                pin.removed = {**pin.removed, self: np.union1d(pin.removed.get(self, _NONE), rows)}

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
            self.map, self.candidates, self.lookups = new, other.candidates, other.lookups
            weight.grad, store.loaded_digest = None, awaited

        store.flush()
        return [take_over, *store.prepare_reset(weight, new.height, changed, 0)]


def _most_keys(options: Admission, count: int) -> int:
    """Return for how many keys a table or share of `count` keys may allocate rows as it grows."""
    if not options.capacity:
        return MOST_ROWS - 1
    even = -(-options.capacity // options.ranks)
    likely = even + 6 * math.isqrt(even)  # six standard deviations above an even share
    return likely if count <= likely < options.capacity else options.capacity
