"""Loops that check, transpose, expand and compress CSR matrices, as in `entry_kernels.py`."""

import numba

from rowsparse.backends.cpu.entry_kernels import _move
from rowsparse.backends.cpu.index_kernels import (
    Int32Pointer,
    Int64Pointer,
    advanced,
    inlined,
    prefetch,
)
from rowsparse.backends.cpu.kernel_parts import _pointer_to, copy_bytes, int32_at
from rowsparse.backends.cpu.map_kernels import words_at

_AHEAD = 32  # how many entries ahead scattered places are prefetched
_BLOCK = 2048  # entries that are copied before they are checked, so that they are still in cache

_bytes_at = _pointer_to(numba.types.uint8)


@inlined
def _widen(given: int, size: int, first: int, count: int, out: Int64Pointer) -> None:
    """Copy `count` integers of `size` bytes, from the position `first` on, to `out`."""
    if size == 4:
        narrow = advanced(int32_at(given), first)
        for k in range(count):
            out[k] = narrow[k]
    else:
        wide = advanced(words_at(given), first)
        for k in range(count):
            out[k] = wide[k]


def copy_starts(given: int, size: int, rows: int, n: int, out: Int64Pointer) -> int:
    """Copy the starts of `rows` rows, and return whether they rise from 0 to `n`."""
    _widen(given, size, 0, rows + 1, out)
    falls = 0
    for row in range(rows):
        falls += out[row + 1] < out[row]
    return not falls and out[0] == 0 and out[rows] == n


def copy_columns(
    first: int,
    stop: int,
    starts: Int64Pointer,
    given: int,
    size: int,
    width: int,
    out: Int64Pointer,
    faults: Int64Pointer,
) -> int:
    """Copy the rows' columns. Set `faults[0]` if one is out of range, and `faults[1]` if unsorted.

    The places where columns fail to rise are counted without regard to rows, so that vectors can do
    it. The rows are sorted if all those places are the starts of rows.
    """
    begin, end, row = starts[first], starts[stop], first
    outside = falls = 0
    at = begin
    while at < end:
        count, block = min(_BLOCK, end - at), advanced(out, at)
        _widen(given, size, at, count, block)
        for k in range(count):
            outside |= block[k] | (width - 1 - block[k])
        later = advanced(block, 1 if at == begin else 0)
        earlier = advanced(later, -1)
        for k in range(count - (at == begin)):
            falls += later[k] <= earlier[k]
        at += count
        while row < stop and starts[row] < at:
            start = starts[row]
            if begin < start < starts[row + 1]:
                falls -= out[start] <= out[start - 1]
            row += 1
    if outside < 0:
        faults[0] = 1
    if falls:
        faults[1] = 1
    return 0


def compare(
    first: int, stop: int, given: int, size: int, known: Int64Pointer, differs: Int64Pointer
) -> int:
    """Set `differs[0]` if an integer of `size` bytes in `given` is not the one in `known`."""
    bits, known = 0, advanced(known, first)
    if size == 4:
        narrow = advanced(int32_at(given), first)
        for k in range(stop - first):
            bits |= narrow[k] ^ known[k]
    else:
        wide = advanced(words_at(given), first)
        for k in range(stop - first):
            bits |= wide[k] ^ known[k]
    if bits:
        differs[0] = 1
    return 0


def narrow(first: int, stop: int, ids: Int64Pointer, out: Int32Pointer) -> int:
    """Copy ids that fit 32 bits."""
    ids, out = advanced(ids, first), advanced(out, first)
    for k in range(stop - first):
        out[k] = ids[k]
    return 0


def segment_starts(segments: Int64Pointer, n: int, count: int, out: Int64Pointer) -> int:
    """Write the starts of `count` segments to the zeros in `out`, from each entry's segment."""
    for k in range(n):
        out[segments[k] + 1] = k + 1
    start = 0
    for segment in range(count + 1):
        out[segment] = start = max(start, out[segment])
    return 0


def count_ids(
    first: int,
    stop: int,
    bounds: Int64Pointer,
    starts: Int64Pointer,
    ids: Int64Pointer,
    limit: int,
    counts: Int64Pointer,
) -> int:
    """Count how often each id occurs in each part of the rows, which begin at `bounds`."""
    for part in range(first, stop):
        own = advanced(counts, part * limit)
        for k in range(limit):
            own[k] = 0
        for k in range(starts[bounds[part]], starts[bounds[part + 1]]):
            own[ids[k]] += 1
    return 0


def first_places(counts: Int64Pointer, parts: int, limit: int, out_starts: Int64Pointer) -> int:
    """Replace each count by the place of the first such entry, and write where each id starts."""
    total = 0
    for k in range(limit):
        out_starts[k] = total
        for part in range(parts):
            count = counts[part * limit + k]
            counts[part * limit + k] = total
            total += count
    out_starts[limit] = total
    return 0


def place_entries(
    first: int,
    stop: int,
    bounds: Int64Pointer,
    starts: Int64Pointer,
    ids: Int64Pointer,
    limit: int,
    places: Int64Pointer,
    shift: int,
    keys: Int64Pointer,
) -> int:
    """Write each entry to its id's next place, as the one word `row << shift | position`."""
    for part in range(first, stop):
        own, last = advanced(places, part * limit), starts[bounds[part + 1]] - 1
        for row in range(bounds[part], bounds[part + 1]):
            key = row << shift
            for k in range(starts[row], starts[row + 1]):
                prefetch(own, ids[min(k + 2 * _AHEAD, last)])
                prefetch(keys, own[ids[min(k + _AHEAD, last)]])
                place = own[ids[k]]
                own[ids[k]] = place + 1
                keys[place] = key | k
    return 0


def split_keys(first: int, stop: int, keys: Int64Pointer, shift: int, rows: Int64Pointer) -> int:
    """Move the rows out of the keys of `place_entries`, which leaves the entries' positions."""
    keys, rows, mask = advanced(keys, first), advanced(rows, first), (1 << shift) - 1
    for k in range(stop - first):
        rows[k] = keys[k] >> shift
        keys[k] &= mask
    return 0


def expand_rows(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    values: int,
    size: int,
    width: int,
    out: int,
) -> int:
    """Write each row's values to their places in a dense matrix of `width` columns."""
    for row in range(first, stop):
        for k in range(starts[row], starts[row + 1]):
            _move(values, k, size, out, row * width + ids[k])
    return 0


def take(first: int, stop: int, values: int, size: int, places: Int64Pointer, out: int) -> int:
    """Do `out[k] = values[places[k]]`."""
    for k in range(first, stop):
        _move(values, places[k], size, out, k)
    return 0


def count_set(first: int, stop: int, mask: int, width: int, starts: Int64Pointer) -> int:
    """Count the set bytes in each row of a mask, and write the counts from `starts[1]` on."""
    for row in range(first, stop):
        flags, count = _bytes_at(mask + row * width), 0
        for k in range(width):
            count += flags[k]
        starts[row + 1] = count
    return 0


def copy_set(
    first: int,
    stop: int,
    mask: int,
    width: int,
    values: int,
    size: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    out: int,
) -> int:
    """Copy the columns and the values of a dense matrix at which a mask is set.

    Each column is written to the row's next place, which moves on only if the column is wanted.
    Eight columns that are all unwanted are passed over at once.
    """
    for row in range(first, stop):
        flags, place, end, k = _bytes_at(mask + row * width), starts[row], starts[row + 1], 0
        if end - place == width:  # as is usual in the rows that a row-sparse matrix stores
            columns = advanced(ids, place)
            for k in range(width):
                columns[k] = k
            copy_bytes(values + row * width * size, width * size, out + place * size)
            continue
        while place < end:
            if k + 8 <= width and not words_at(mask + row * width + k)[0]:
                k += 8
                continue
            last = k + 8
            while k < last and place < end:
                ids[place] = k
                place += flags[k]
                k += 1
        for place in range(starts[row], end):
            _move(values, row * width + ids[place], size, out, place)
    return 0
