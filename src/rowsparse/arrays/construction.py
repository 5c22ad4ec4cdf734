"""Builds arrays without running a kernel: zeros, and views on another backend."""

from collections.abc import Callable
from typing import TypeVar, overload

from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import INT64

CLASSES: dict[str, type[SparseArray]] = {ROW_SPARSE: RowSparseArray, CSR: CSRArray}

S = TypeVar("S", bound=SparseArray)


def zeros_of(type: ArrayType) -> ConcreteArray:
    """Return an array of zeros on the current backend. A sparse one stores no values."""
    if type.stype == DENSE:
        return backend().zeros(type.shape, type.dtype)
    no_ids = backend().zeros((0,), INT64)
    if type.stype == CSR:
        pattern = Pattern(no_ids, backend().zeros((type.shape[0] + 1,), INT64))
        return CSRArray._of(backend().zeros((0,), type.dtype), pattern, type)
    return RowSparseArray._of(
        backend().zeros((0, *type.shape[1:]), type.dtype), Pattern(no_ids), type
    )


@overload
def map_parts(x: S, convert: Callable[[DenseArray], DenseArray]) -> S: ...
@overload
def map_parts(x: DenseArray, convert: Callable[[DenseArray], DenseArray]) -> DenseArray: ...
def map_parts(x: ConcreteArray, convert: Callable[[DenseArray], DenseArray]) -> ConcreteArray:
    """Apply `convert` to a dense array, or to the values and index arrays of a sparse one.

    The result is `x` itself if `convert` returns every part unchanged.
    """
    if isinstance(x, TransposedCSR):
        source = map_parts(x.source, convert)
        return x if source is x.source else TransposedCSR(source, x._owns_source)
    if not isinstance(x, SparseArray):
        return convert(x)
    data, pattern = convert(x._data), x._pattern.map_parts(convert)
    return x if data is x._data and pattern is x._pattern else x._of(data, pattern, x._type)


def on_current_backend(x: ConcreteArray, name: str) -> ConcreteArray:
    """Return a view of `x` whose parts are the current backend's arrays.

    An array on another device raises a `ValueError`, whose message calls it `name`.
    """
    return map_parts(x, lambda part: backend().as_native(part, name))
