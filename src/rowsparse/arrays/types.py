"""Shapes, storage types and `ArrayType`, which describe an array without its data."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np

from rowsparse.dtypes import DType, DTypeLike, as_dtype
from rowsparse.sizes import Size

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]  # one size or axis, or several

DENSE, ROW_SPARSE, CSR = STORAGE_TYPES = ("dense", "row_sparse", "csr")
SPARSE = (ROW_SPARSE, CSR)
NUMBER = "scalar"  # a Python number, which adopts the type of the arrays that it meets
TRANSPOSED = "csr.T"  # a CSR matrix's transpose that has not been written out
TRANSPOSED_ROWS = "row_sparse.T"  # the same of a row-sparse matrix; to users, both are CSR
# A result such as `a.T * 2`. It is held as `TRANSPOSED` is, but to users it is no transpose: its
# product with a dense array is dense, like that of any other CSR matrix.
TRANSPOSED_RESULT = "result.T"
TRANSPOSES = (TRANSPOSED, TRANSPOSED_ROWS, TRANSPOSED_RESULT)
# The storage of a sparse matrix's transpose.
TRANSPOSE_OF = {
    CSR: TRANSPOSED,
    TRANSPOSED: CSR,
    TRANSPOSED_RESULT: CSR,
    ROW_SPARSE: TRANSPOSED_ROWS,
    TRANSPOSED_ROWS: ROW_SPARSE,
}

MAX_SIZE = 2**63 - 1


def as_integers(values: Any, name: str) -> tuple[int, ...]:
    """Return one integer or several as a tuple. Anything else raises a `TypeError` about `name`."""
    if type(values) is int:
        return (values,)
    items = values if isinstance(values, tuple | list) or np.ndim(values) else (values,)
    if any(isinstance(n, bool) or not hasattr(n, "__index__") for n in items):
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {values!r}")
    return tuple(n if type(n) is Size else operator.index(n) for n in items)  # type: ignore[misc]


def as_shape(shape: ShapeLike) -> Shape:
    """Return one size or several as a shape, after checking that each is from 0 to `MAX_SIZE`."""
    if (
        type(shape) is tuple
        and {*map(type, shape)} == {int}
        and 0 <= min(shape) <= max(shape) <= MAX_SIZE
    ):
        return shape
    sizes = as_integers(shape, "shape")
    if not all(0 <= n <= MAX_SIZE for n in sizes):
        raise ValueError(f"shape must have sizes from 0 to 2**63 - 1, not {sizes}")
    return sizes


def check_storage(stype: str, shape: Shape) -> None:
    """Raise `ValueError` unless `stype` is a storage type that can hold an array of `shape`."""
    if stype not in STORAGE_TYPES:
        raise ValueError(f"stype must be one of {STORAGE_TYPES}, not {stype!r}")
    if stype == CSR and len(shape) != 2:
        raise ValueError(f"a csr array has two dimensions, but the shape is {shape}")
    if stype == ROW_SPARSE and not shape:
        raise ValueError("a row_sparse array has one or more dimensions, but the shape is ()")


def transposed_storage(stype: str, is_result: bool = False) -> str:
    """Return the storage of a matrix's transpose. With `is_result`, no user holds the matrix."""
    return TRANSPOSED_RESULT if is_result and stype == CSR else TRANSPOSE_OF.get(stype, DENSE)


class _Fields(NamedTuple):
    """The fields of `ArrayType`, kept apart because a `NamedTuple` cannot define `__new__`."""

    shape: Shape
    dtype: DType
    stype: str


class ArrayType(_Fields):
    """An array's shape, element type and storage type, as a named tuple.

    Args:
        shape: The size of each axis, or one integer for a vector.
        dtype: The element type.
        stype: The storage type, which is "dense", "row_sparse" or "csr".

    Raises:
        TypeError: If `shape` does not hold integers, or `dtype` does not name a type.
        ValueError: If a size is out of range, or `stype` is unknown or does not suit the shape.

    Example:
        >>> import rowsparse as rs
        >>> rs.ArrayType((1000, 8), stype="row_sparse")
        ArrayType(shape=(1000, 8), dtype=dtype('float32'), stype='row_sparse')
    """

    __slots__ = ()

    def __new__(cls, shape: ShapeLike, dtype: DTypeLike = "float32", stype: str = DENSE) -> Self:
        shape = as_shape(shape)
        if stype not in (NUMBER, *TRANSPOSES):
            check_storage(stype, shape)
        return cls._make((shape, as_dtype(dtype), stype))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self.shape)


def array_type(shape: Shape, dtype: DType, stype: str = DENSE) -> ArrayType:
    """Build an `ArrayType` from valid parts, skipping the constructor's checks."""
    return tuple.__new__(ArrayType, (shape, dtype, stype))
