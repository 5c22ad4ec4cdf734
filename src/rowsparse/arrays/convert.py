"""Conversion between storage types, and from SciPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowsparse.arrays.csr import CSRArray, TransposedCSR, starts_of
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.rows import gather, rows_at, scatter
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, Array, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.dtypes import INT64

CLASSES: dict[str, type[SparseArray]] = {ROW_SPARSE: RowSparseArray, CSR: CSRArray}


def zeros_of(type: ArrayType) -> Array:
    if type.stype == DENSE:
        return backend().zeros(type.shape, type.dtype)
    none = backend().zeros((0,), INT64)
    if type.stype == CSR:
        pattern = Pattern(none, backend().zeros((type.shape[0] + 1,), INT64))
        return CSRArray._of(backend().zeros((0,), type.dtype), pattern, type)
    return RowSparseArray._of(
        backend().zeros((0, *type.shape[1:]), type.dtype), Pattern(none), type
    )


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


def converted(x: Array, convert: Callable[[Array], Array]) -> Array:
    """`x` with each of its parts converted. It is `x` itself if they stay as they are."""
    if isinstance(x, TransposedCSR):
        source = converted(x.source, convert)
        return x if source is x.source else TransposedCSR(source)
    if not isinstance(x, SparseArray):
        return convert(x)
    data, pattern = convert(x._data), x._pattern.converted(convert)
    return x if data is x._data and pattern is x._pattern else x._of(data, pattern, x._type)


def adopted(x: Array, name: str) -> Array:
    """`x` on the current backend."""
    return converted(x, lambda part: backend().adopt(part, name))


def from_scipy(x: Any, stype: str | None = None) -> Array:
    """A SciPy matrix as CSR. Other ranks, and a request for it, give a row-sparse array."""
    if x.ndim == 2 and stype != ROW_SPARSE:
        x = x.tocsr()
        return CSRArray(x.data, x.indices, x.indptr, x.shape)
    x = x.tocoo()
    ids, rows = np.unique(x.coords[0], return_inverse=True)
    data = np.zeros((len(ids), *x.shape[1:]), x.dtype)
    np.add.at(data, (rows, *x.coords[1:]), x.data)
    return RowSparseArray(data, ids, x.shape)
