"""Makes arrays of zeros, and converts arrays between storage types and element types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import (
    ROW_SPARSE,
    SPARSE,
    ArrayType,
    ShapeLike,
    array_type,
    as_shape,
    check_storage,
)
from rowsparse.dtypes import DType, DTypeLike, number_type
from rowsparse.engine.calls import tensor_arguments
from rowsparse.engine.dispatch import (
    apply,
    array_operand,
    converted_from_scipy,
    is_scipy,
    operand,
    type_of,
)
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, first_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.kernels.storage import CONVERTERS, to_csr

A = TypeVar("A", bound=Array)


@dataclass(frozen=True)
class Convert(Operator):
    """The operator that converts an array to the storage type `stype`."""

    stype: str
    keeps_zeros: bool = False  # whether a CSR result has an entry for each zero that was stored
    name = "asarray"
    takes_transposes = True

    def infer(self, *types: ArrayType) -> ArrayType:
        check_storage(self.stype, types[0].shape)
        return types[0]._replace(stype=self.stype)

    def run(self, x: ConcreteArray) -> ConcreteArray:
        return to_csr(x, True) if self.keeps_zeros else CONVERTERS[self.stype](x)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0] and (self.keeps_zeros or types[0].stype != ROW_SPARSE)


@implements("asarray")
def asarray(x: ArrayLike, stype: str | None = None) -> Result:
    """Return `x` in the storage type `stype`, copying it only if necessary.

    Converting a dense array to row-sparse drops the rows that are all zero. Converting to CSR drops
    every zero. The result shares no memory with a SciPy array.

    Args:
        x: A rowsparse, NumPy, SciPy or PyTorch array, a nested list or a number.
        stype: "dense", "row_sparse" or "csr", or None to keep the storage that `x` has.

    Returns:
        An array with the values of `x`. A sparse result is a `RowSparseArray` or a `CSRArray`, even
        if `x` is one of PyTorch's sparse tensors.

    Raises:
        ValueError: If `stype` is unknown, or does not allow the number of dimensions that `x` has.
        TypeError: If the element type of `x` is neither bool nor a supported kind of number.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.asarray([[0.0, 0.0], [3.0, 0.0]], "row_sparse")
        >>> x.indices, x.data
        (array([1]), array([[3., 0.]]))
        >>> rs.asarray(x, "csr").data
        array([3.])
    """
    has_tensors = holds_tensors(x)
    if is_scipy(x):
        given, x = x, converted_from_scipy(x, stype)
        stype = stype or x.stype  # which writes out the lazy transpose that CSC becomes
        # SciPy moves values in place, as in `eliminate_zeros`, and our pattern would not follow.
        if x._type.stype == stype and x._data is getattr(given, "data", None):
            x = x.copy()
    array: Array = array_operand(x, "x", transposed=True)
    if has_tensors:
        tensor_arguments().return_rowsparse_arrays()
    if stype is None:
        return array
    check_storage(stype, array.shape)
    return array if type_of(array).stype == stype else apply(Convert(stype), array)


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32", stype: str = ROW_SPARSE) -> Result:
    """Return an array of zeros. A sparse one stores no values.

    Args:
        shape: The size of each axis.
        dtype: The element type, which is a floating-point or an integer type.
        stype: "row_sparse", "csr" or "dense". A dense array is aligned to cache lines, which makes
            it the fastest kind of table.

    Returns:
        A new array of that shape, element type and storage.

    Raises:
        ValueError: If a size is negative or above `2**63 - 1`, or if `stype` is unknown or does not
            allow that number of dimensions.
        TypeError: If a size is not an integer, or `dtype` is not supported.

    Example:
        >>> import rowsparse as rs
        >>> rs.zeros((10**12, 8))
        RowSparseArray(shape=(1000000000000, 8), dtype=float32, stored=0)
        >>> rs.zeros(3, "int32", "dense")
        array([0, 0, 0], dtype=int32)
    """
    shape = as_shape(shape)
    check_storage(stype, shape)
    return zeros_of(array_type(shape, number_type(dtype), stype))


@cache
def cast_to(dtype: DType) -> Elementwise:
    """Return the operator that converts elements to `dtype`."""
    return Elementwise("astype", lambda x: x.rounded(dtype), lambda x: dtype, keeps_zeros=True)


@implements("astype")
def astype(x: ArrayLike, dtype: DTypeLike) -> Result:
    """Return a copy of `x` with the element type `dtype`, in the same storage."""
    return apply(cast_to(number_type(dtype)), operand(x, "x"))


class _Copy(Elementwise):
    """The identity, which computes nothing and so works on bools too."""

    allows_bool = True


_COPY = _Copy("identity", lambda x: x, first_type, keeps_zeros=True)


@implements("copy_values")
def copy_values(x: ArrayLike) -> Result:
    """Return an array with the storage of `x` and its own copy of the values."""
    return apply(_COPY, operand(x, "x"))


def with_type(x: A, dtype: DType) -> A:
    """Return `x` itself if its element type is `dtype`, and a converted copy otherwise."""
    return x if x.dtype == dtype else astype(x, dtype)


@cache
def _dense_identity(name: str) -> Elementwise:
    return Elementwise(name, lambda x: x, first_type, sparse=())


def dense_fallback(x: Array, name: str) -> Array:
    """Return `x` as a dense array. If it is sparse, warn that the operator `name` made it dense."""
    return apply(_dense_identity(name), x) if type_of(x).stype in SPARSE else x
