"""Conversion between storage types, and from SciPy."""

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray, TransposedCSR, starts_of
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, array_type
from rowsparse.backends import backend
from rowsparse.kernels.rows import gather, rows_at, scatter


def flat_positions(pattern: Pattern, width: int) -> Array:
    """Where the entries of a CSR pattern lie in the flattened dense matrix."""
    return pattern.entry_rows * width + pattern.indices


def write_stored(x: SparseArray, target: Array, add: bool = False) -> None:
    """Write or add what `x` stores to the dense `target`, leaving the rest of it alone."""
    index = x._pattern.indices if x.stype == ROW_SPARSE else flat_positions(x._pattern, x.shape[1])
    scatter(x._data, target, index, add)


def to_dense(x: Array) -> Array:
    if isinstance(x, TransposedCSR):
        return to_dense(x.source).T
    if not isinstance(x, SparseArray):
        return x
    dense = backend().zeros(x.shape, x.dtype)
    write_stored(x, dense)
    return dense


def to_row_sparse(x: Array) -> RowSparseArray:
    """Of a dense array, keep the rows that are not all zero; of CSR, those with an entry."""
    x = x.written_out() if isinstance(x, TransposedCSR) else x
    if isinstance(x, RowSparseArray):
        return x
    if isinstance(x, CSRArray):
        indptr = x._pattern.indptr
        ids = np.flatnonzero(indptr[1:] > indptr[:-1])
        packed = Pattern(x._pattern.indices, np.append(indptr[ids], indptr[-1]))
        data = to_dense(
            CSRArray._of(x._data, packed, x._type._replace(shape=(len(ids), x.shape[1])))
        )
    else:
        ids = np.flatnonzero((x != 0).any(axis=tuple(range(1, x.ndim))))
        data = gather(rows_at(x, ids))
    return row_sparse(data, Pattern(ids.copy()), x.shape[0])


def to_csr(x: Array) -> CSRArray:
    """Of a dense or row-sparse matrix, keep the values that are not zero."""
    if isinstance(x, CSRArray):
        return x.written_out() if isinstance(x, TransposedCSR) else x
    values = x._data if isinstance(x, RowSparseArray) else x
    rows, columns = np.nonzero(values != 0)
    data = values[rows, columns]
    if isinstance(x, RowSparseArray):
        rows = x._pattern.indices[rows]
    pattern = Pattern(columns.copy(), starts_of(rows, x.shape[0]))
    return CSRArray._of(data, pattern, array_type(x.shape, x.dtype, CSR))


CONVERTERS = {DENSE: to_dense, ROW_SPARSE: to_row_sparse, CSR: to_csr}
