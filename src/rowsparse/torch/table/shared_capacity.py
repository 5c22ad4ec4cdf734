"""Lets the ranks of a sharded dynamic table evict the keys that one process would evict.

The ranks stamp their keys by one clock, so their times can be compared. When a table may be full,
each rank offers the rows that it needs least, and all choose the same ones among all offers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from rowsparse.torch.ranks.collectives import Group
from rowsparse.torch.ranks.exchange import all_gather_counts, all_gather_words
from rowsparse.torch.table.index import SMALLEST_OFFER, Admission, KeyIndex, no_room

_HEAD = 3  # An offer starts with the numbers of keys that the rank has, adds, and offers.


class Need(NamedTuple):
    """The room that this rank needs in one table."""

    keys: KeyIndex
    weight: torch.Tensor
    options: Admission
    new: int  # the number of keys that are to get rows
    batch: np.ndarray  # the rows that the call reads or writes


def status_of(index: KeyIndex) -> tuple[int, int, int]:
    """Return what the ranks tell each other of a table before they admit keys, for `Outlook`."""
    return index.map.time, index.map.count, index.next_offer


class Outlook:
    """What all ranks know alike about a table during one call, given each one's `status_of`.

    Attributes:
        time: A time that is later than any use of a key on any rank.
    """

    def __init__(self, statuses: Sequence[Sequence[int]]):
        times, counts, offers = zip(*statuses, strict=True)
        self.time, self._most_keys, self._offer = max(times), sum(counts), max(offers)

    def expect(self, count: int, capacity: int | None) -> int:
        """Allow for up to `count` new keys, and return how many rows each rank is to offer.

        That is 0 if the keys are sure to fit.
        """
        self._most_keys += count
        return max(min(self._most_keys - capacity, self._offer), 0) if capacity and count else 0


def choose_evictions(
    find_needs: Callable[[], Sequence[Need]],
    sizes: Sequence[int],
    group: Group,
    device: torch.device,
) -> list[np.ndarray]:
    """Return the rows that this rank is to evict from each of several tables.

    This is one collective, which is repeated with larger offers if they prove too small.

    Args:
        find_needs: A function that returns this rank's need in each table. It is called once.
        sizes: The number of rows that every rank offers at first, for each table.
        group: The ranks.
        device: Where the group can communicate.

    Raises:
        RuntimeError: If a capacity leaves no room, or `find_needs` has raised on another rank.
    """
    needs: Sequence[Need] = ()
    while True:
        bounds = np.cumsum([_HEAD + 2 * size for size in sizes])
        words = np.zeros(bounds[-1], np.int64)
        try:
            needs = needs or find_needs()
            offers = [*map(_offer, needs, np.split(words, bounds[:-1]))]
        except Exception:
            all_gather_words(words, None, group, device)
            raise
        everyone = all_gather_words(words, "an offer of rows to evict", group, device)
        shares, wanted = zip(*map(_choose, needs, np.split(everyone, bounds[:-1], 1)), strict=True)
        if list(wanted) == list(sizes):
            break
        sizes = wanted
    for need, counts in zip(needs, shares, strict=True):
        need.keys.next_offer = max(
            2 * int(counts.max()) + SMALLEST_OFFER, need.keys.next_offer // 2
        )
    rank = dist.get_rank(group)
    return [rows[: counts[rank]] for rows, counts in zip(offers, shares, strict=True)]


def _offer(need: Need, out: np.ndarray) -> np.ndarray:
    """Write an offer to `out`, and return its rows in the order in which they would be evicted."""
    known, columns = need.keys.map, out[_HEAD:].reshape(2, -1)
    rows = need.keys.least_needed(need.weight, columns.shape[1], need.batch, need.options)
    counts = known.uses if need.options.eviction == "lfu" else None
    uses, times = np.zeros_like(rows) if counts is None else counts[rows], known.times[rows]
    order = np.lexsort((times, uses))
    out[:_HEAD] = known.count, need.new, len(rows)
    columns[:, : len(rows)] = uses[order], times[order]
    return rows[order]


def _choose(need: Need, offers: np.ndarray) -> tuple[np.ndarray, int]:
    """Return how many rows each rank evicts, and a larger size of offer if that is not yet sure."""
    (held, new, offered), size = offers[:, :_HEAD].T, (offers.shape[1] - _HEAD) // 2
    surplus = int(held.sum() + new.sum()) - (need.options.capacity or 0)
    if surplus <= 0 or not new.any():
        return np.zeros_like(held), size
    ranks, places = np.nonzero(np.arange(size) < offered[:, None])
    order = np.lexsort((offers[ranks, _HEAD + size + places], offers[ranks, _HEAD + places]))
    counts = np.bincount(ranks[order[:surplus]], minlength=len(offers))
    if counts.max() == size < surplus:  # That rank may have more rows that should go first.
        return counts, min(max(4 * size, 2 * surplus // len(offers) + SMALLEST_OFFER), surplus)
    if len(order) < surplus:
        raise no_room(need.options, surplus - len(order))
    return counts, size


def room_for_insertion(
    index: KeyIndex, weight: torch.Tensor, keys: np.ndarray, options: Admission, group: Group
) -> tuple[int, np.ndarray]:
    """Return the ranks' common time, and the rows to evict here before all insert their `keys`.

    This is a collective.
    """

    def needs() -> list[Need]:
        rows = index.map.find(keys)
        return [Need(index, weight, options, len(rows) - int(np.count_nonzero(rows)), rows)]

    subject = f"an insertion with capacity={options.capacity} and eviction={options.eviction!r}"
    everyone = all_gather_counts([len(keys), *status_of(index)], subject, group, weight.device)
    outlook = Outlook([status for _, *status in everyone])
    if size := outlook.expect(sum(count for count, *_ in everyone), options.capacity):
        return outlook.time, choose_evictions(needs, [size], group, weight.device)[0]
    return outlook.time, np.zeros(0, np.int64)
