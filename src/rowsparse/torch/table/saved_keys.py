"""The two forms in which the keys of a dynamic table are saved.

*Arrays* restore an index exactly, with each key in the row that it had. *Records* say nothing of
rows or ranks, so that those of several ranks can be joined, and divided in another way.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rowsparse.kernels.admission import Candidates, ranks_of
from rowsparse.kernels.key_map import UNUSED, KeyMap
from rowsparse.kernels.lookup_times import LookupTimes
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.pieces import Pieces, span_within

_FIRST_ARRAYS = ("keys", "last_used", "candidate_keys", "candidate_last_seen", "candidate_counts")
ARRAYS = {  # the names of the saved arrays, for each version of the format
    1: _FIRST_ARRAYS,
    2: (*_FIRST_ARRAYS, "counts", "lookup_numbers", "lookup_starts", "share"),
}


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
    return dict(zip(ARRAYS[2], found, strict=True))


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


def _in_one_sequence(records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put the records of several ranks, each of which has its own clock, on one clock.

    The results are the new times of row 0, the keys and the candidates, as one array; the numbers
    of the lookups; and the time at which each of those lookups starts.
    """
    lookups, times = (
        np.concatenate([[UNUSED], records.keys[:, k], records.candidates[:, k]]) for k in (1, 2)
    )
    order = np.lexsort((times, lookups))
    times[order], lookups = np.arange(UNUSED, len(order) + UNUSED), lookups[order[1:]]
    numbers = np.union1d(lookups[np.diff(lookups, prepend=-1) > 0], [records.lookups])
    return times, numbers, lookups.searchsorted(numbers)


def from_records(records: Records, share: tuple[int, int], has_counts: bool) -> KeyIndex:
    """Return an index that gives the keys the rows from 1 on, or raise `ValueError`."""
    keys, candidates, _ = records
    times, numbers, starts = _in_one_sequence(records)
    arrays = (
        *(np.append(0, keys[:, 0]), times[: len(keys) + 1]),
        *(candidates[:, 0], times[len(keys) + 1 :], candidates[:, 3]),
        np.append(0, keys[:, 3]) if has_counts else np.zeros(0, np.int64),
        *(numbers, starts, np.array(share)),
    )
    return from_arrays(dict(zip(ARRAYS[2], arrays, strict=True)))


def share_of(
    keys: Pieces, candidates: Pieces, lookups: int, share: tuple[int, int], has_counts: bool
) -> tuple[np.ndarray, KeyIndex]:
    """Return the positions of one rank's keys among a table's records, and an index of them.

    `share` is that rank and the number of ranks. The records come in pieces, so that a rank never
    holds all those of the others.
    """
    (places, own), (_, waiting) = _own_lines(keys, share), _own_lines(candidates, share)
    return places, from_records(Records(own, waiting, lookups), share, has_counts)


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
