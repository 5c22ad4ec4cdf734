"""The stage of a lookup that asks other ranks for rows, and answers what they ask of this one.

However many tables there are, the ranks announce their counts in one collective, send the ids in a
second, and the rows in a third. The ids are handled on the host.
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
from rowsparse.torch.lookup.keys import counts_keys
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.ranks import identity
from rowsparse.torch.ranks.exchange import all_to_all_rows, announce
from rowsparse.torch.ranks.placement import ShardedPlacement
from rowsparse.torch.ranks.row_transfer import Route, send_rows
from rowsparse.torch.views import tensor_of

T = TypeVar("T")


class Asked(NamedTuple):
    """The ids that all ranks request from this rank for one part, each in a bag of its own."""

    entries: Entries
    uses: np.ndarray | None  # for keys, how often each occurs in its rank's batch


class _Request:
    """The distinct ids of one part, in the order of their ranks and then of their tables.

    Attributes:
        counts: The number of ids for each rank and table.
        columns: For each rank, its ids, and for keys also how often each occurs.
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
        columns = [wanted[order], *([np.bincount(self.places)] if has_keys else [])]
        bounds = [0, *self.counts.sum(1).cumsum().tolist()]
        self.columns = [[x[bounds[k] : bounds[k + 1]] for x in columns] for k in range(size)]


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
        self._group = self._placements[0][0].lookup_group or self._placements[0][0].group
        self._training = [
            [*map(counts_keys, some)]
            for part, some in zip(self._parts, self._tables, strict=True)
            if part.has_keys
        ]
        self.admits = any(map(any, self._training))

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
        messages = [
            [y for x in requests for y in (x.counts[k], *x.columns[k])] for k in range(size)
        ]
        sent = [sum(map(len, message)) for message in messages]
        identities = [x.identity for placements in self._placements for x in placements]
        subject = "; ".join(part.subject for part in self._parts)
        subject += (
            f"; gradients {torch.is_grad_enabled()}, dynamic tables training {self._training}"
        )
        everyone = announce(
            subject, self._group, self._device, [*sent, *identity.fingerprint(identities)]
        )
        self._number = identity.agree(
            identities, [row[size:] for row in everyone], self._placements[0][0].group
        )
        words = backend().from_host(np.concatenate([x for message in messages for x in message]))
        arrived = all_to_all_rows(words, sent, [row[me] for row in everyone], self._group)
        return self._read_messages(host.download(tensor_of(arrived)), size)

    def _read_messages(self, words: np.ndarray, size: int) -> list[Asked]:
        """Take the ranks' messages apart. Each has counts, ids and perhaps uses for every part."""
        fields: list[list[list[np.ndarray]]] = [[[], [], []] for _ in self._parts]
        for _ in range(size):
            for part, (counts, *columns) in zip(self._parts, fields, strict=True):
                counts.append(words[: len(part.sources)])
                words, count = words[len(part.sources) :], counts[-1].sum()
                for column in columns[: 1 + part.has_keys]:
                    column.append(words[:count])
                    words = words[count:]
        self._asked = [np.sum(counts, 1).tolist() for counts, *_ in fields]
        asked = []
        for counts, ids, uses in fields:
            tables = np.tile(np.arange(len(counts[0])), size).repeat(np.concatenate(counts))
            entries = Entries(
                np.concatenate(ids), np.arange(len(tables) + 1), 1, None, tables, None
            )
            asked.append(Asked(entries, np.concatenate(uses) if uses else None))
        return asked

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
