"""Converts SciPy's sparse arrays, and remembers their patterns for as long as they live."""

import weakref
from typing import Any

import numpy as np

from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import CSR, ROW_SPARSE, Shape, array_type
from rowsparse.arrays.validation import as_id_vector
from rowsparse.backends import cpu
from rowsparse.backends.cpu.layouts import is_index_vector
from rowsparse.dtypes import NUMBERS

# The last shape and pattern that were made from each array of columns, by its `id`. A pattern keeps
# what has been sorted for it. SciPy changes its arrays in place, so it is compared before each use.
_known: dict[int, tuple[Shape, Pattern]] = {}


def from_scipy(x: Any, stype: str | None = None) -> CSRArray | RowSparseArray:
    """Convert a SciPy sparse array or matrix, on the CPU backend.

    A matrix becomes CSR, which shares the values if it can, and which is a lazy transpose if `x`
    is CSC. Other shapes become row-sparse, as does a matrix of coordinates if `stype` asks for it.
    """
    if x.ndim == 2 and x.format == "csc":
        return TransposedCSR(_from_compressed(x, x.shape[::-1]))
    if x.ndim == 2 and x.format == "csr":
        return _from_compressed(x, x.shape)
    if x.ndim == 2 and x.format != "coo" and stype != ROW_SPARSE:
        return _from_compressed(x.tocsr(), x.shape)
    x = x.tocoo()
    if x.ndim == 2 and stype != ROW_SPARSE:
        return _from_coordinates(x)
    ids, rows = np.unique(x.coords[0], return_inverse=True)
    data = np.zeros((len(ids), *x.shape[1:]), x.dtype)
    np.add.at(data, (rows, *x.coords[1:]), x.data)
    return RowSparseArray(data, ids, x.shape)


def _from_coordinates(x: Any) -> CSRArray:
    """Return a matrix of coordinates as CSR, after grouping its entries by row if they are not."""
    rows: Any = as_id_vector(x.coords[0], x.shape[0], "the rows")
    data, columns = x.data, x.coords[1]
    if not data.shape == columns.shape == rows.shape:
        raise ValueError("a COO matrix must have a row and a column for each value")
    if not cpu.descents(rows, False):
        return CSRArray(data.copy(), columns, cpu.segment_starts(rows, x.shape[0]), x.shape)
    starts, _, order = cpu.transpose_segments(np.array([0, len(rows)]), rows, x.shape[0])
    return CSRArray(data[order], columns[order], starts, x.shape)


def _from_compressed(x: Any, shape: Shape) -> CSRArray:
    """Return the CSR matrix of `shape` that has the three arrays of `x`."""
    data, indices, indptr = x.data, x.indices, x.indptr
    is_plain = type(data) is np.ndarray and data.dtype in NUMBERS and data.shape == indices.shape
    if not (is_plain and is_index_vector(indices) and is_index_vector(indptr)):
        return CSRArray(data, indices, indptr, shape)
    owner = indices.base if type(indices.base) is np.ndarray else indices  # which `x.T` has too
    if known := _known.get(id(owner)):
        known_shape, pattern = known
        if (
            known_shape == shape
            and len(indptr) == shape[0] + 1
            and pattern.has_parts(indices, indptr)
        ):
            return CSRArray._of(data, pattern, array_type(known_shape, data.dtype, CSR))
    matrix = CSRArray(data, indices, indptr, shape)
    if matrix._data is data:  # so the entries are in the pattern's order
        if not known:
            weakref.finalize(owner, _known.pop, id(owner), None).atexit = False
        _known[id(owner)] = matrix.shape, matrix._pattern
    return matrix
