"""The element types that rowsparse supports, and how they mix."""

import importlib
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[np.generic]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# bfloat16 joins these sets when it first enters, through `as_dtype` or `is_number`: importing
# ml_dtypes 0.7 takes over a second, which only its users should pay.
HALVES = {FLOAT16}
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS | INTEGERS


@cache
def bfloat16() -> DType:
    dtype: DType = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    for family in (HALVES, FLOATS, NUMBERS):
        family.add(dtype)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16" and dtype == bfloat16()


def is_number(dtype: DType) -> bool:
    return dtype in NUMBERS or is_bfloat16(dtype)


@cache
def from_torch(dtype: Any) -> DType:
    """Return NumPy's form of one of PyTorch's dtypes."""
    return as_dtype(str(dtype).removeprefix("torch."))


def as_dtype(dtype: Any) -> DType:
    """A NumPy dtype from anything that names one, PyTorch's dtypes included."""
    if type(dtype).__module__ == "torch":
        return from_torch(dtype)
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    result: DType = np.dtype(dtype)
    return bfloat16() if is_bfloat16(result) else result


def number_type(dtype: Any, name: str = "dtype") -> DType:
    """Return `dtype` as a NumPy dtype, refusing those that no kernel handles."""
    result = as_dtype(dtype)
    if result not in NUMBERS:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64 or an integer type, not {result}"
        )
    return result


@cache
def promote(*dtypes: DType) -> DType:
    """The type that NumPy's arithmetic gives. `np.result_type` refuses most pairs with bfloat16."""
    return reduce(lambda a, b: np.add.resolve_dtypes((a, b, None))[2], dtypes)


def as_float(dtype: DType) -> DType:
    """The type of NumPy's `sqrt` on `dtype`."""
    return promote(dtype, FLOAT16) if dtype not in FLOATS else dtype


def compute_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def sum_type(dtype: DType) -> DType:
    """The type that sums of `dtype` are accumulated in."""
    if dtype in FLOATS:
        return FLOAT64
    return UINT64 if dtype.kind == "u" else INT64
