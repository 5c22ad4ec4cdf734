"""The functions of `Backend` on the CPU that pick, join and sort the entries of CSR matrices.

Each counts the entries of its result's rows, allocates exactly those, and then copies them, with
the loops in `entry_kernels.py`.
"""

import math
from collections.abc import Sequence

import numpy as np

from rowsparse.backends.cpu.index import Kernels, find, fits_bitmap, marks_of
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.protocol import Compressed
from rowsparse.dtypes import INT64

_kernels = Kernels("entry_kernels")
_SHARED_JOIN = 1 << 21  # bytes from which all threads join arrays faster than NumPy does
_ROW_WORK = 16  # Reaching or searching a row takes about as long as streaming this many elements.


def _entries_for(starts: np.ndarray, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn the lengths of rows into their `starts`, and allocate their ids and values."""
    shape = (_kernels.running_total(starts, len(starts) - 1),)
    return empty(shape, INT64), empty(shape, like.dtype)


def concatenate(
    parts: Sequence[np.ndarray], axis: int = 0, shifts: Sequence[int] | None = None
) -> np.ndarray:
    """Copy large contiguous arrays in one launch on all threads, and leave the rest to NumPy."""
    first = parts[0]
    is_large = len(parts) * max(first.nbytes, parts[-1].nbytes) >= _SHARED_JOIN
    if not (is_large and all(x.flags.c_contiguous for x in parts)):
        if shifts:
            parts = [x + n if n else x for x, n in zip(parts, shifts, strict=True)]
        return np.concatenate(parts, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    out = empty((*before, sum(x.shape[axis] for x in parts), *after), first.dtype)
    widths = [math.prod(x.shape[axis:]) for x in parts]
    table = np.array([[*map(address, parts)], widths, shifts or [0] * len(parts)]).T.copy()
    _kernels.in_parts(
        "join_blocks", out.size, out.nbytes // 4, table, len(parts), out.itemsize, out
    )
    return out


def slice_segments(
    matrix: Compressed[np.ndarray], rows: np.ndarray | None, low: int, high: int | None
) -> Compressed[np.ndarray]:
    """Find the range of ids in each row by binary searches, so that no other entry is read."""
    starts, ids, values = matrix
    count = len(starts) - 1 if rows is None else len(rows)
    sources, out_starts = empty((count,), INT64), empty((count + 1,), INT64)
    picked = 0 if rows is None else rows, low, -1 if high is None else high
    work = _ROW_WORK * count
    _kernels.in_parts("locate_rows", count, work, starts, ids, *picked, sources, out_starts)
    out = _entries_for(out_starts, values)
    if len(out[0]):
        given = ids, -low, np.ascontiguousarray(values), values.itemsize
        work += 3 * len(out[0])
        _kernels.in_parts("copy_rows", count, work, sources, out_starts, out_starts, *given, *out)
    return out_starts, *out


def filter_segments(
    matrix: Compressed[np.ndarray], wanted: np.ndarray, limit: int
) -> Compressed[np.ndarray]:
    """Look each id up in a bitmap of those that are wanted."""
    starts, ids, values = matrix
    if not fits_bitmap(limit, len(ids) + len(wanted)):  # All unwanted ids become the id 0.
        ids, limit = find(ids, None, wanted, None) + 1, len(wanted) + 1
        wanted = np.arange(1, limit)
    count, out_starts = len(starts) - 1, empty(starts.shape, INT64)
    given, work = (starts, ids, marks_of(wanted, limit)), 3 * (len(ids) + count)
    _kernels.in_parts("count_marked", count, work, *given, out_starts)
    out, values = _entries_for(out_starts, values), np.ascontiguousarray(values)
    _kernels.in_parts("copy_marked", count, work, *given, values, values.itemsize, out_starts, *out)
    return out_starts, *out


def join_segments(
    matrices: Sequence[Compressed[np.ndarray]], shifts: Sequence[int]
) -> Compressed[np.ndarray]:
    """Copy one matrix after the other, each to the ends of the rows so far."""
    out_starts = matrices[0][0].copy()
    for starts, _, _ in matrices[1:]:
        out_starts += starts
    count, ends, shape = len(out_starts) - 1, out_starts.copy(), (out_starts.item(-1),)
    out = empty(shape, INT64), empty(shape, matrices[0][2].dtype)
    for (starts, ids, values), shift in zip(matrices, shifts, strict=True):
        given = ids, shift, np.ascontiguousarray(values), values.itemsize
        work = 3 * (len(ids) + count)
        _kernels.in_parts("copy_rows", count, work, starts, ends, starts, *given, *out)
        ends[:-1] += starts[1:]
        ends -= starts
    return out_starts, *out


def find_entries(
    starts: np.ndarray, ids: np.ndarray, rows: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Search each row by halving, while later ones are prefetched."""
    count = len(rows)
    out = empty((count,), INT64)
    _kernels.in_parts("find_entries", count, _ROW_WORK * count, starts, ids, rows, wanted, out)
    return out


def sort_within_segments(
    matrix: Compressed[np.ndarray], limit: int
) -> tuple[Compressed[np.ndarray], np.ndarray | None]:
    """Sort short rows by comparing all pairs in vectors, and long ones by radix."""
    starts, ids, values = matrix
    count, n, out_starts = len(starts) - 1, len(ids), empty(starts.shape, INT64)
    given = ids, (limit - 1).bit_length() or 1, np.ascontiguousarray(values), values.itemsize
    spare, ids, values = empty((n,), INT64), empty((n,), INT64), empty((n,), values.dtype)
    _kernels.in_parts("sort_rows", count, 8 * n, starts, *given, spare, out_starts, ids, values)
    total = _kernels.running_total(out_starts, count)
    if total == n:
        return (out_starts, ids, values), None
    distinct, runs = empty((total,), INT64), empty((total + 1,), INT64)
    _kernels.in_parts("list_runs", count, 3 * n, starts, ids, out_starts, distinct, runs)
    runs[total] = n
    return (out_starts, distinct, values), runs
