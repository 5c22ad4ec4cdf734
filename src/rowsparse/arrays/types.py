"""What is known of an array without its data."""

import math
import operator
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from rowsparse.dtypes import DType, as_dtype

Shape: TypeAlias = tuple[int, ...]

DENSE, ROW_SPARSE, CSR = STORAGE_TYPES = ("dense", "row_sparse", "csr")
SPARSE = (ROW_SPARSE, CSR)
NUMBER = "scalar"  # a Python number, which adopts the type of the arrays that it meets
TRANSPOSED = "csr.T"  # a CSR matrix's transpose that has not been written out

MAX_SIZE = 2**63 - 1


def as_integers(values: Any, name: str) -> tuple[int, ...]:
    """One integer, or several, as a tuple."""
    items = values if isinstance(values, tuple | list) or np.ndim(values) else (values,)
    if any(isinstance(n, bool) or not hasattr(n, "__index__") for n in items):
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {values!r}")
    return tuple(map(operator.index, items))


def as_shape(shape: Any) -> Shape:
    sizes = as_integers(shape, "shape")
    if not all(0 <= n <= MAX_SIZE for n in sizes):
        raise ValueError(f"shape must have sizes from 0 to 2**63 - 1, not {sizes}")
    return sizes


def check_storage(stype: Any, shape: Shape) -> None:
    if stype not in STORAGE_TYPES:
        raise ValueError(f"stype must be one of {STORAGE_TYPES}, not {stype!r}")
    if stype == CSR and len(shape) != 2:
        raise ValueError(f"a csr array has two dimensions, but the shape is {shape}")
    if stype == ROW_SPARSE and not shape:
        raise ValueError("a row_sparse array has one or more dimensions, but the shape is ()")


class _Fields(NamedTuple):
    shape: Shape
    dtype: DType
    stype: str


class ArrayType(_Fields):
    """An array's shape, element type and storage type ("dense", "row_sparse" or "csr")."""

    __slots__ = ()

    def __new__(cls, shape: Any, dtype: Any = "float32", stype: str = DENSE) -> Self:
        shape = as_shape(shape)
        if stype not in (NUMBER, TRANSPOSED):
            check_storage(stype, shape)
        return cls._make((shape, as_dtype(dtype), stype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def array_type(shape: Shape, dtype: DType, stype: str = DENSE) -> ArrayType:
    """An `ArrayType` from parts that are known to be sound."""
    return tuple.__new__(ArrayType, (shape, dtype, stype))
