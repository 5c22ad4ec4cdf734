"""The two forms in which the keys of a dynamic table are saved.

*Arrays* restore an index exactly, with each key in the row that it had. *Records* say nothing of
rows or ranks, so that those of several ranks can be joined, and divided in another way.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from rowsparse.kernels.admission import Candidates, ranks_of
from rowsparse.kernels.key_map import UNUSED, KeyMap
from rowsparse.kernels.lookup_times import LookupTimes
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.pieces import Pieces, in_one_piece, span_within

_FIRST_ARRAYS = ("keys", "last_used", "candidate_keys", "candidate_last_seen", "candidate_counts")
_LATER_ARRAYS = (*_FIRST_ARRAYS, "counts", "lookup_numbers", "lookup_starts", "share")
ARRAYS = {1: _FIRST_ARRAYS, 2: _LATER_ARRAYS, 3: _LATER_ARRAYS}  # by the version of the format


def arrays_of(index: KeyIndex) -> dict[str, np.ndarray]:
    """Return copies of an index's contents, named as in the latest version of the format."""
    known, waiting = index.map, index.candidates.map
    seen = np.flatnonzero(waiting.times != UNUSED)
    seen = seen[np.argsort(waiting.times[seen])]
    found = (
        *(known.keys.copy(), known.times.copy()),
        *(waiting.keys[seen], waiting.times[seen], index.candidates.counts[seen]),
        np.zeros(0, np.int64) if known.uses is None else known.uses.copy(),
        *index.lookups.in_use(known.times, waiting.times),
        np.array(index.share, np.int64),
    )
    return dict(zip(_LATER_ARRAYS, found, strict=True))


def from_arrays(arrays: Mapping[str, np.ndarray]) -> KeyIndex:
    """Rebuild an index from the arrays of any version, or raise `ValueError` if they are bad."""
    keys, last_used, seen, times, counts = (arrays[name] for name in _FIRST_ARRAYS)
    index = KeyIndex()
    index.map = known = KeyMap.from_rows(keys, last_used)
    if not len(seen) == len(times) == len(counts) or (counts < 1).any() or (times < 0).any():
        raise ValueError("each candidate must have a time and a positive count")
    if counts.max(initial=0) >= 2**62 or known.find(np.ascontiguousarray(seen)).any():
        raise ValueError("a candidate has a row already, or a count that is out of range")
    others = KeyMap.from_rows(np.append(0, seen), np.append(UNUSED, times))
    index.candidates = Candidates(others, np.append(0, counts))
    known.time = max(known.time, others.time)
    if "share" not in arrays:
        return index
    index.lookups = LookupTimes(arrays["lookup_numbers"], arrays["lookup_starts"])
    known.time = max(known.time, int(arrays["lookup_starts"][-1]))
    if len(uses := arrays["counts"]):
        if len(uses) != known.height or uses.min() < 0 or uses.max() >= 2**62:
            raise ValueError("counts must be empty, or have a count for each row")
        known.count_uses(uses.copy())
    if len(share := arrays["share"].tolist()) != 2 or not 0 <= share[0] < share[1]:
        raise ValueError("share must be a rank and the number of ranks")
    index.share = share[0], share[1]
    return index


class Records(NamedTuple):
    """A line of four int64 for each key: the key, its last lookup, its time and its count.

    Times order the keys of one lookup. The count of a key that has a row is 1 unless the table
    evicts by counts.
    """

    keys: np.ndarray
    candidates: np.ndarray
    lookups: int  # the number of training lookups so far


def records_of(index: KeyIndex) -> tuple[np.ndarray, Records]:
    """Return the rows that are in use, and an index's records with the keys in that order."""

    def lines(known: KeyMap, counts: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(known.times != UNUSED)
        out = np.empty((len(rows), 4), np.int64)
        out[:, 0], out[:, 2] = known.keys[rows], known.times[rows]
        out[:, 1] = index.lookups.numbers_at(out[:, 2])
        out[:, 3] = 1 if counts is None else counts[rows]
        return rows, out

    rows, keys = lines(index.map, index.map.uses)
    candidates = lines(index.candidates.map, index.candidates.counts)[1]
    return rows, Records(keys, candidates, index.lookups.latest)


def _spans(*columns: np.ndarray) -> list[np.ndarray]:
    """Merge the lookups' numbers, first times, last times and counts of records, by number."""
    order = columns[0].argsort()
    numbers, *others = (x.take(order) for x in columns)
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1))
    merges = zip((np.minimum, np.maximum, np.add), others, strict=True)
    return [numbers[starts], *(merge.reduceat(x, starts) for merge, x in merges)]


def _on_one_clock(
    own: np.ndarray, everyone: Sequence[Pieces], latest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give some records times that every rank works out alike, and that keep the saved order.

    Each lookup gets a stretch of time that is long enough for the records of all ranks. So even
    records from ranks that each had their own clock are in the order of their lookups.

    Args:
        own: The lookups and times of this rank's records, as two columns.
        everyone: The records of all ranks.
        latest: The number of the latest lookup.

    Returns:
        The new times, the numbers of the lookups, and the time at which each of those starts.
    """
    spans = [np.zeros(0, np.int64)] * 4
    for _, x in chain.from_iterable(pieces() for pieces in everyone):
        times = x[:, 2].copy()
        found = _spans(x[:, 1].copy(), times, times, np.ones_like(times))
        spans = _spans(*map(np.append, spans, found))
    if latest not in spans[0]:
        spans = _spans(*map(np.append, spans, (latest, 0, 0, 0)))
    numbers, firsts, lasts, counts = spans
    lengths = lasts - firsts + counts
    starts = lengths.cumsum() - lengths
    times = own[:, 1] + (starts - firsts)[numbers.searchsorted(own[:, 0])]
    if not np.diff(np.sort(times)).all():  # Equal times move apart.
        order, steps = times.argsort(), np.arange(len(times))
        times[order] = np.maximum.accumulate(times[order] - steps) + steps
    return times, numbers, starts


def share_of(
    keys: Pieces, candidates: Pieces, lookups: int, share: tuple[int, int], has_counts: bool
) -> tuple[np.ndarray, KeyIndex]:
    """Return the positions of one rank's keys among a table's records, and an index of them.

    The index gives those keys the rows from 1 on. `share` is that rank and the number of ranks. The
    records come in pieces, so that a rank never holds all those of the others.

    Raises:
        ValueError: If the records are damaged.
    """
    (places, own), (_, waiting) = _own_lines(keys, share), _own_lines(candidates, share)
    times, numbers, starts = _on_one_clock(
        np.concatenate([own[:, 1:3], waiting[:, 1:3]]), (keys, candidates), lookups
    )
    arrays = (
        *(np.append(0, own[:, 0]), np.append(UNUSED, times[: len(own)])),
        *(waiting[:, 0], times[len(own) :], waiting[:, 3]),
        np.append(0, own[:, 3]) if has_counts else np.zeros(0, np.int64),
        *(numbers, starts, np.array(share)),
    )
    return places, from_arrays(dict(zip(_LATER_ARRAYS, arrays, strict=True)))


def from_records(records: Records, share: tuple[int, int], has_counts: bool) -> KeyIndex:
    """Return the index that `share_of` does, for records that are in memory."""
    keys, candidates, lookups = records
    return share_of(in_one_piece(keys), in_one_piece(candidates), lookups, share, has_counts)[1]


def _own_lines(pieces: Pieces, share: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the records whose keys belong to a share, and those records."""
    rank, size = share
    places = np.concatenate(
        [first + np.flatnonzero(ranks_of(x[:, 0], size) == rank) for first, x in pieces()]
    )
    lines = np.empty((len(places), 4), np.int64)
    for first, x in pieces():
        span = span_within(places, first, first + len(x))
        lines[span] = x[places[span] - first]
    return places, lines
