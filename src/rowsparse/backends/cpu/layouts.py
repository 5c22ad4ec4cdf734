"""The functions of `Backend` on the CPU that transpose and expand CSR matrices.

The others here move index arrays between int64 and the narrower ones of other libraries. All of
them allocate the outputs of the loops in `layout_kernels.py`.
"""

import numpy as np

from rowsparse.backends.cpu.index import Kernels, segment_ids
from rowsparse.backends.cpu.memory import empty, zeros
from rowsparse.backends.cpu.threads import get_num_threads
from rowsparse.backends.protocol import Compressed
from rowsparse.dtypes import BOOL, INT32, INT64

_kernels = Kernels("layout_kernels")
_SCATTER_WORK = 8  # Reaching a scattered place takes about as long as streaming this many elements.
_LEAST_PART = 1 << 15  # entries that are worth a thread, and its own count of each id


def segment_starts(segments: np.ndarray, count: int) -> np.ndarray:
    """Note where each segment ends in one pass, and fill in the empty ones in another."""
    out = np.zeros(count + 1, INT64)
    _kernels.segment_starts(np.ascontiguousarray(segments), len(segments), count, out)
    return out


def transpose_segments(starts: np.ndarray, ids: np.ndarray, limit: int) -> Compressed[np.ndarray]:
    """Sort by counting. Each thread counts and places the entries of its own part of the rows."""
    n, height = len(ids), len(starts) - 1
    parts = max(1, min(n // max(limit, _LEAST_PART), get_num_threads()))
    bounds = np.array([0, *(starts.searchsorted(n * k // parts) for k in range(1, parts)), height])
    places, out_starts = empty((parts * limit,), INT64), empty((limit + 1,), INT64)
    given, work = (bounds, starts, ids, limit, places), _SCATTER_WORK * n
    rows, order, shift = empty((n,), INT64), empty((n,), INT64), n.bit_length()
    _kernels.in_parts("count_ids", parts, work, *given)
    _kernels.first_places(places, parts, limit, out_starts)
    if shift + height.bit_length() > 63:  # A row and a position do not fit one word.
        _kernels.in_parts("place_entries", parts, work, *given, 63, order)
        order &= (1 << 63) - 1
        return out_starts, take(segment_ids(starts, n), order), order
    _kernels.in_parts("place_entries", parts, work, *given, shift, order)
    _kernels.in_parts("split_keys", n, 3 * n, order, shift, rows)
    return out_starts, rows, order


def take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Gather single values on several threads."""
    n = len(places)
    out, given = empty((n,), values.dtype), (np.ascontiguousarray(values), values.itemsize)
    _kernels.in_parts("take", n, _SCATTER_WORK * n, *given, places, out)
    return out


def expand_segments(matrix: Compressed[np.ndarray], limit: int) -> np.ndarray:
    """Write the values into new zeros, whose pages the threads then fault in side by side."""
    starts, ids, values = matrix
    height, given = len(starts) - 1, (np.ascontiguousarray(values), values.itemsize)
    out, work = zeros((height, limit), values.dtype), _SCATTER_WORK * len(ids)
    _kernels.in_parts("expand_rows", height, work, starts, ids, *given, limit, out)
    return out


def compress_segments(matrix: np.ndarray) -> Compressed[np.ndarray]:
    """Count each row's nonzero values in NumPy's mask of them, and then copy exactly those."""
    matrix, (height, width) = np.ascontiguousarray(matrix), matrix.shape
    mask, starts = (
        np.not_equal(matrix, 0, out=empty(matrix.shape, BOOL)),
        empty((height + 1,), INT64),
    )
    _kernels.in_parts("count_set", height, mask.size // 4 + height, mask, width, starts)
    starts[0] = 0
    n = starts.cumsum(out=starts).item(-1)
    ids, values = empty((n,), INT64), empty((n,), matrix.dtype)
    given, work = (mask, width, matrix, matrix.itemsize), mask.size // 4 + 4 * n
    _kernels.in_parts("copy_set", height, work, *given, starts, ids, values)
    return starts, ids, values


def is_index_vector(x: object) -> bool:
    """Return whether the functions below can read `x`, as a plain vector of int32 or int64."""
    return type(x) is np.ndarray and x.dtype in (INT32, INT64) and x.ndim == 1 and x.flags.aligned


def checked_copies(
    indices: np.ndarray, indptr: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Return int64 copies of a CSR matrix's index vectors, and whether each row's columns rise.

    It is None if a column is out of range, or `indptr` does not rise from 0 to their count.
    """
    n, height = len(indices), len(indptr) - 1
    columns, starts, faults = empty((n,), INT64), empty((height + 1,), INT64), np.zeros(2, INT64)
    if not _kernels.copy_starts(np.ascontiguousarray(indptr), indptr.itemsize, height, n, starts):
        return None
    given = np.ascontiguousarray(indices), indices.itemsize
    _kernels.in_parts("copy_columns", height, 3 * n, starts, *given, width, columns, faults)
    outside, unsorted = faults.tolist()
    return None if outside else (columns, starts, not unsorted)


def are_equal(given: np.ndarray, known: np.ndarray) -> bool:
    """Return whether an index vector holds the same numbers as the contiguous int64 `known`."""
    if (n := len(given)) != len(known):
        return False
    differs = np.zeros(1, INT64)
    _kernels.in_parts(
        "compare", n, 2 * n, np.ascontiguousarray(given), given.itemsize, known, differs
    )
    return not differs.item()


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Return an int32 copy of a contiguous int64 vector, whose numbers must fit."""
    n = len(ids)
    _kernels.in_parts("narrow", n, 2 * n, ids, out := np.empty(n, INT32))
    return out
