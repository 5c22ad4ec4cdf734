"""Conversions between dense, row-sparse and CSR storage."""

from collections.abc import Callable

import numpy as np

from rowsparse.arrays import hooks
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import INT64
from rowsparse.kernels.entries import summed_entries
from rowsparse.kernels.rows import gather, rows_at, scatter

hooks.summed_entries = summed_entries


def flat_positions(pattern: Pattern, width: int) -> DenseArray:
    """Return the position of each entry of a CSR pattern in the flattened dense matrix."""
    return pattern.entry_rows * width + pattern.indices


def write_stored(x: SparseArray, target: DenseArray, add: bool = False) -> None:
    """Write or add what `x` stores to the dense `target`, leaving the rest of it alone."""
    index = x._pattern.indices if x.stype == ROW_SPARSE else flat_positions(x._pattern, x.shape[1])
    scatter(x._data, target, index, add)


def to_dense(x: ConcreteArray) -> DenseArray:
    """Return `x` as a dense array, which is `x` itself if it is dense already."""
    if isinstance(x, TransposedCSR):
        return to_dense(x.source).T
    if not isinstance(x, SparseArray):
        return x
    if (indptr := x._pattern.indptr) is not None:
        return backend().expand_segments((indptr, x._pattern.indices, x._data), x.shape[1])
    dense = backend().zeros(x.shape, x.dtype)
    write_stored(x, dense)
    return dense


def to_row_sparse(x: ConcreteArray) -> RowSparseArray:
    """Return `x` as a row-sparse array.

    A dense array keeps the rows that are not all zero, and a CSR matrix keeps those with an entry.
    """
    if isinstance(x, TransposedCSR) and isinstance(x.source, CSRArray):
        columns, starts, order, rows = x.source._pattern.by_column(x.shape[0])
        used = x._type._replace(shape=(columns.count, x.shape[1]), stype=CSR)
        data = to_dense(
            CSRArray._of(backend().take(x.source._data, order), Pattern(rows, starts), used)
        )
        return row_sparse(data, columns, x.shape[0])
    x = x.written_out() if isinstance(x, TransposedCSR) else x
    if isinstance(x, RowSparseArray):
        return x
    if isinstance(x, CSRArray):
        indptr = x._pattern.indptr
        assert indptr is not None
        ids = np.flatnonzero(indptr[1:] > indptr[:-1])
        packed = Pattern(x._pattern.indices, np.append(indptr[ids], indptr[-1]))
        data = to_dense(
            CSRArray._of(x._data, packed, x._type._replace(shape=(len(ids), x.shape[1])))
        )
    else:
        assert not isinstance(x, SparseArray)
        ids = np.flatnonzero((x != 0).any(axis=tuple(range(1, x.ndim))))
        data = gather(rows_at(x, ids))
    return row_sparse(data, Pattern(ids.copy()), x.shape[0])


def to_csr(x: ConcreteArray, keeps_zeros: bool = False) -> CSRArray:
    """Return the matrix `x` as CSR. A dense or row-sparse one may keep or drop its zeros."""
    if isinstance(x, CSRArray):
        return x.written_out() if isinstance(x, TransposedCSR) else x
    values = x._data if isinstance(x, SparseArray) else x
    if keeps_zeros:
        (height, width), data = values.shape, values.copy().ravel()
        starts, columns = backend().arange(height + 1) * width, backend().empty(values.shape, INT64)
        columns[...] = backend().arange(width) if height else 0
    else:
        starts, columns, data = backend().compress_segments(values)
    if isinstance(x, SparseArray):
        starts = starts[backend().segment_starts(x._pattern.indices, x.shape[0])]
    pattern = Pattern(columns.ravel(), starts)
    return CSRArray._of(data, pattern, array_type(x.shape, x.dtype, CSR))


CONVERTERS: dict[str, Callable[[ConcreteArray], ConcreteArray]] = {
    DENSE: to_dense,
    ROW_SPARSE: to_row_sparse,
    CSR: to_csr,
}
