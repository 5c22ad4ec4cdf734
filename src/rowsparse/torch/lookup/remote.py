"""The stage of a lookup that asks other ranks for rows, and answers what they ask of this one.

However many tables there are, the ranks announce their counts in one collective, send the ids in a
second, and the rows in a third. The ids are handled on the host. Before dynamic tables admit keys,
the ranks confirm in one more that all can do so, and if any may be full, choose in another which
keys to evict.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rowsparse.backends import backend
from rowsparse.backends.bags import Entries
from rowsparse.backends.gpu import host
from rowsparse.kernels.key_map import number_distinct
from rowsparse.torch.lookup.keys import KeyLookup, Uses, counts_keys
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.ranks import identity
from rowsparse.torch.ranks.exchange import all_to_all_rows, announce
from rowsparse.torch.ranks.placement import ShardedPlacement
from rowsparse.torch.ranks.row_transfer import Route, send_rows
from rowsparse.torch.table.shared_capacity import Need, Outlook, choose_evictions, status_of
from rowsparse.torch.views import tensor_of

T = TypeVar("T")
FindKeys = Callable[[], list[KeyLookup]]

_COUNT_BITS = 32  # One word has a key's place in the order of use, above its number of occurrences.


class Asked(NamedTuple):
    """The ids that all ranks request from this rank for one part, each in a bag of its own."""

    entries: Entries
    uses: Uses | None  # None unless the ids are keys


class _Request:
    """The distinct ids of one part, in the order of their ranks and then of their tables.

    Attributes:
        counts: The number of ids for each rank and table.
        columns: For each rank, its ids, and for keys also when and how often each occurs.
        places: The position of each of the batch's ids among the distinct ones.
    """

    def __init__(self, entries: Entries, placements: Sequence[ShardedPlacement], has_keys: bool):
        ids, size, count = np.asarray(entries.ids), placements[0].share[1], len(placements)
        origins = np.asarray(entries.tables) if count > 1 else None
        lasts, numbers = number_distinct(ids, origins)
        tables = np.zeros_like(lasts) if origins is None else origins[lasts]
        ranks, wanted = placements[0].locate(placements, ids[lasts], tables)
        buckets = ranks * count + tables
        order = buckets.astype(np.min_scalar_type(size * count)).argsort(kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        self.places = places[numbers]
        self.counts = np.bincount(buckets, minlength=size * count).reshape(size, count)
        columns = [
            wanted[order],
            *([order << _COUNT_BITS | np.bincount(self.places)] if has_keys else []),
        ]
        bounds = [0, *self.counts.sum(1).cumsum().tolist()]
        self.columns = [[x[bounds[k] : bounds[k + 1]] for x in columns] for k in range(size)]


def _notes(request: _Request, part: Part, modules: Sequence[Any]) -> np.ndarray:
    """Return, for each of a part's dynamic tables, its number of distinct keys and its status."""
    pairs = zip(request.counts.sum(0).tolist(), modules, strict=True) if part.has_keys else ()
    return np.array([(count, *status_of(x._key_index)) for count, x in pairs], np.int64).ravel()


class Exchange:
    """The communication of one lookup, for the parts that are sharded over one process group.

    Each method but `check` is a collective.

    Attributes:
        numbers: The positions of these parts in the lookup's plan.
        admits: Whether any of the tables may admit keys.
    """

    def __init__(
        self, numbers: Sequence[int], parts: Sequence[Part], modules: Any, device: torch.device
    ):
        self.numbers, self._parts, self._device = numbers, [parts[k] for k in numbers], device
        self._tables = [[modules[k] for k in part.sources] for part in self._parts]
        self._placements = [[x._placement for x in some] for some in self._tables]
        self._group = self._placements[0][0].group_for_lookup()
        self._limits = [  # for each dynamic table, None unless it counts keys
            [(x.capacity, x.eviction) if counts_keys(x) else None for x in some]
            for part, some in zip(self._parts, self._tables, strict=True)
            if part.has_keys
        ]
        self.admits = any(map(any, self._limits))
        # For each table that may be full: its part, its place in that, and the size of its offers.
        self._crowded: list[tuple[int, int, int]] = []

    def check(self, tables: Sequence[torch.Tensor]) -> None:
        """Raise if this rank cannot answer. Its caller must then `announce_failure`."""
        for part, modules in zip(self._parts, self._tables, strict=True):
            for module, source in zip(modules, part.sources, strict=True):
                module._placement.check_wrapper()
                module._check_share(tables[source])

    def announce_failure(self) -> None:
        """Take the place of `ask` on a rank that cannot go on, so that all raise."""
        announce(None, self._group, self._device)

    def ask(self, entries: Sequence[Entries]) -> list[Asked]:
        """Send each part's distinct ids to the ranks that hold them, and return those that come."""
        self._requests = requests = [
            _Request(x, placements, part.has_keys)
            for x, placements, part in zip(entries, self._placements, self._parts, strict=True)
        ]
        size, me = dist.get_world_size(self._group), dist.get_rank(self._group)
        notes = [*map(_notes, requests, self._parts, self._tables)]
        messages = [
            [
                y
                for x, note in zip(requests, notes, strict=True)
                for y in (x.counts[k], note, *x.columns[k])
            ]
            for k in range(size)
        ]
        sent = [sum(map(len, message)) for message in messages]
        identities = [x.identity for placements in self._placements for x in placements]
        subject = "; ".join(part.subject for part in self._parts)
        subject += (
            f"; gradients {torch.is_grad_enabled()}, dynamic tables training with {self._limits}"
        )
        everyone = announce(
            subject, self._group, self._device, [*sent, *identity.fingerprint(identities)]
        )
        self._number = identity.agree(
            identities, [row[size:] for row in everyone], self._placements[0][0].group
        )
        words = backend().from_host(np.concatenate([x for message in messages for x in message]))
        arrived = all_to_all_rows(words, sent, [row[me] for row in everyone], self._group)
        return self._read_messages(host.download(tensor_of(arrived)), size, [*map(len, notes)])

    def _read_messages(self, words: np.ndarray, size: int, lengths: Sequence[int]) -> list[Asked]:
        """Take the ranks' messages apart.

        For every part, each has counts, notes of the given length, ids, and for keys their uses.
        """
        fields: list[list[list[np.ndarray]]] = [[[], [], [], []] for _ in self._parts]
        for _ in range(size):
            for part, length, (counts, *columns) in zip(self._parts, lengths, fields, strict=True):
                counts.append(words[: len(part.sources)])
                words, count = words[len(part.sources) :], counts[-1].sum()
                for column, n in zip(
                    columns[: 2 + part.has_keys], (length, count, count), strict=False
                ):
                    column.append(words[:n])
                    words = words[n:]
        self._asked = [np.sum(counts, 1).tolist() for counts, *_ in fields]
        outlooks: dict[object, Outlook] = {}
        asked = []
        for k, (counts, notes, ids, uses) in enumerate(fields):
            sizes = np.concatenate(counts)
            tables = np.tile(np.arange(len(counts[0])), size).repeat(sizes)
            entries = Entries(
                np.concatenate(ids), np.arange(len(tables) + 1), 1, None, tables, None
            )
            if not uses:
                asked.append(Asked(entries, None))
                continue
            starts = self._read_notes(k, np.reshape(notes, (size, len(counts[0]), -1)), outlooks)
            both = np.concatenate(uses)
            times = starts.ravel().repeat(sizes) + (both >> _COUNT_BITS)
            asked.append(Asked(entries, Uses(both & ((1 << _COUNT_BITS) - 1), times)))
        return asked

    def _read_notes(self, k: int, notes: np.ndarray, outlooks: dict[object, Outlook]) -> np.ndarray:
        """Find the tables of part `k` that may be full, given the notes of each rank and table.

        Returns:
            For each rank and table, the time at which that rank's batch starts. The batches follow
            each other in the order of the ranks.
        """
        lengths, totals = notes[:, :, 0].sum(1), notes[:, :, 0].sum(0).tolist()
        statuses, times, length = notes[:, :, 1:].swapaxes(0, 1).tolist(), [], sum(totals)
        for place, module in enumerate(self._tables[k]):
            # A table that is tied to one in an earlier part goes on from there.
            outlook = outlooks.setdefault(module._key_index, Outlook(statuses[place]))
            times.append(outlook.time)
            outlook.time += length
            if counts_keys(module) and (offer := outlook.expect(totals[place], module.capacity)):
                self._crowded.append((self.numbers[k], place, offer))
        return np.add.outer(lengths.cumsum() - lengths, times)

    def make_room(self, turn: Sequence[int], find: FindKeys) -> list[KeyLookup]:
        """Return `find()`, the lookups of the parts `turn`, with their `evictions` chosen.

        The ranks communicate only if one of those tables may be full.
        """
        crowded = [(turn.index(k), place, size) for k, place, size in self._crowded if k in turn]
        if not crowded:
            return find()
        lookups: list[KeyLookup] = []

        def needs() -> list[Need]:
            lookups.extend(find())
            return [lookups[k].need(place) for k, place, _ in crowded]

        chosen = choose_evictions(needs, [size for *_, size in crowded], self._group, self._device)
        for (k, place, _), rows in zip(crowded, chosen, strict=True):
            lookups[k].evictions[place] = rows
        return lookups

    def agreed(self, plan: Callable[[], T]) -> T:
        """Return `plan()`, unless that raises on any rank. Then all raise."""
        try:
            result = plan()
        except Exception:
            self.announce_failure()
            raise
        announce(f"the admission of lookup {self._number}", self._group, self._device)
        return result

    def answer(self, rows: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, np.ndarray]]:
        """Send the rows that were asked for.

        Returns:
            For each part, the rows that this rank has asked for, through which gradients flow
            back, and the position of each of its ids among them.
        """
        wanted = [request.counts.sum(1).tolist() for request in self._requests]
        arrived = send_rows(rows, Route(self._asked, wanted, self._group, self._number))
        return [(x, request.places) for x, request in zip(arrived, self._requests, strict=True)]
