"""Reads many rows of a table, whether that is contiguous, strided or row-sparse."""

import numpy as np

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.memory import ALIGNED_FROM
from rowsparse.backends.cpu.strided import strided_rows
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.rows import IndexedRows, gather, rows_at
from rowsparse.program.program import OPTIONAL

_SLOTS_PER_ID = 8  # up to which a slot for every row of a table is quicker than searching
_SMALL = 1 << 13  # elements, up to which NumPy's own copy ends sooner
_FEW_ROWS = 1 << 11  # up to which NumPy's `take` does too, if they are short


def places_among(ids: DenseArray, stored: Pattern, height: int) -> DenseArray:
    """Return the position of each id among the `stored` rows of a table of that height, or -1."""
    device = backend()
    if device is CPU and stored.count == height:
        return ids
    if device is CPU and height + len(ids) > _SMALL and height <= _SLOTS_PER_ID * len(ids):
        return device.take(device.places_of_rows(stored.indices, stored.count, height), ids)
    return device.find(ids, None, stored.indices, None)


def contiguous(x: DenseArray) -> DenseArray:
    """Return `x` if it is in C order, and otherwise a copy that is."""
    if x.flags.c_contiguous:
        return x
    is_large = type(x) is np.ndarray and x.ndim == 2 and x.size > _SMALL
    return strided_rows(x, None) if is_large else x.copy()  # type: ignore[arg-type]


def table_rows(x: DenseArray | RowSparseArray, ids: DenseArray) -> IndexedRows:
    """Select the rows `ids` lazily, as `rows_at` does, for ids that are many and in no order.

    Of a strided table, either the whole or the selected rows are copied, whichever is less.
    """
    if isinstance(x, SparseArray):
        places = places_among(ids, x._pattern, x.shape[0])
        return IndexedRows(x._data, places, OPTIONAL, x.shape[1:], x.dtype)
    if type(x) is not np.ndarray or x.flags.c_contiguous:
        return rows_at(x, ids)
    if len(ids) >= len(x):
        return rows_at(contiguous(x), ids)
    return rows_at(copied_rows(x, ids), backend().arange(len(ids)))


def copied_rows(x: DenseArray | RowSparseArray, ids: DenseArray) -> DenseArray:
    """Return the rows `ids` as a new contiguous array. The ids are a vector, and are in range."""
    if type(x) is np.ndarray:
        if x.flags.c_contiguous:
            is_small = len(ids) * x.nbytes <= ALIGNED_FROM * len(x)
            if is_small and (x.ndim == 1 or len(ids) <= _FEW_ROWS):
                return x.take(ids, 0)
        elif x.ndim == 2 and len(ids) < 2 * len(x):
            return strided_rows(x, ids)  # type: ignore[arg-type]
        elif len(ids) < len(x):
            return np.ascontiguousarray(x[ids])
    return gather(table_rows(x, ids))
