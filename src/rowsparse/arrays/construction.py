"""Builds arrays without running a kernel: zeros, views on another backend, and SciPy's matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType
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


def map_parts(x: Array, convert: Callable[[Array], Array]) -> Array:
    """`x` with each of its parts converted. It is `x` itself if they stay as they are."""
    if isinstance(x, TransposedCSR):
        source = map_parts(x.source, convert)
        return x if source is x.source else TransposedCSR(source)
    if not isinstance(x, SparseArray):
        return convert(x)
    data, pattern = convert(x._data), x._pattern.map_parts(convert)
    return x if data is x._data and pattern is x._pattern else x._of(data, pattern, x._type)


def on_current_backend(x: Array, name: str) -> Array:
    """`x` on the current backend."""
    return map_parts(x, lambda part: backend().as_native(part, name))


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
