"""Loops that merge ids on several threads, under the rules of `index_kernels.py`."""

from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    advanced,
    inlined,
    lower_bound,
    merge,
    rank_of,
)
from rowsparse.backends.cpu.map_kernels import words_at


@inlined
def _ids_of(arrays: Int64Pointer, k: int, first: int, stop: int) -> tuple[Int64Pointer, int, int]:
    """Return the ids of array `k`, and the range of those that belong to some words of a bitmap."""
    ids, n = words_at(arrays[3 * k]), arrays[3 * k + 1]
    return ids, lower_bound(ids, 0, n, first << 6), lower_bound(ids, 0, n, stop << 6)


def mark_arrays(
    first: int, stop: int, arrays: Int64Pointer, count: int, marks: Int64Pointer
) -> int:
    """Set the bits of the words from `first` up to `stop` of a bitmap, for `count` sorted arrays.

    `arrays` has three words for each: the address of its ids, their number, and that of its rows.
    """
    for k in range(count):
        ids, begin, end = _ids_of(arrays, k, first, stop)
        for i in range(begin, end):
            marks[ids[i] >> 6 << 1] |= 1 << (ids[i] & 63)
    return 0


def merge_marked(
    first: int,
    stop: int,
    arrays: Int64Pointer,
    count: int,
    marks: Int64Pointer,
    row_bytes: int,
    distinct: Int64Pointer,
    starts: Int64Pointer,
    out: Int64Pointer,
) -> int:
    """Sort the addresses of rows stably into a segment for each id, by its rank in a bitmap.

    This takes the arguments of `mark_arrays`, once the bitmap has its counts and one more word.
    """
    low, high, total = marks[2 * first + 1], marks[2 * stop + 1], 0
    for rank in range(low, high):
        starts[rank] = 0
    for k in range(count):
        ids, begin, end = _ids_of(arrays, k, first, stop)
        total += begin
        for i in range(begin, end):
            rank = rank_of(marks, ids[i])
            distinct[rank] = ids[i]
            starts[rank] += 1
    for rank in range(low, high):
        total += starts[rank]
        starts[rank] = total
    for later in range(count):  # Each segment is filled from its end.
        k = count - 1 - later
        (ids, begin, end), rows = _ids_of(arrays, k, first, stop), arrays[3 * k + 2]
        for i in range(begin, end):
            rank = rank_of(marks, ids[i])
            starts[rank] = place = starts[rank] - 1
            out[place] = rows + i * row_bytes
    return 0


def merge_part(
    first: int,
    stop: int,
    a: Int64Pointer,
    a_starts: Int64Pointer,
    b: Int64Pointer,
    b_starts: Int64Pointer,
    union: int,
    out: Int64Pointer,
    in_a: Int64Pointer,
    in_b: Int64Pointer,
    spare: Int64Pointer,
    lengths: Int64Pointer,
) -> int:
    """Do `merge` for a range of segments, beyond all room that the earlier ones could need.

    The length of segment `k` goes to `lengths[k + 1]`. `spare` has two words for each segment.
    """
    place, starts = a_starts[first] + union * b_starts[first], advanced(spare, 2 * first)
    out, in_a, in_b = advanced(out, place), advanced(in_a, place), advanced(in_b, place)
    a_starts, b_starts = advanced(a_starts, first), advanced(b_starts, first)
    merge(a, a_starts, b, b_starts, stop - first, union, out, starts, in_a, in_b)
    for k in range(stop - first):
        lengths[first + k + 1] = starts[k + 1] - starts[k]
    return 0
