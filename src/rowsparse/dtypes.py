"""The element types that rowsparse supports, and how they mix."""

import importlib
from functools import cache, reduce
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt


class TorchDType(Protocol):
    """One of PyTorch's dtypes, described without importing PyTorch."""

    @property
    def is_floating_point(self) -> bool: ...


DType: TypeAlias = np.dtype
DTypeLike: TypeAlias = npt.DTypeLike | TorchDType  # what a user may pass for an element type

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


def bfloat16() -> DType:
    """Return the bfloat16 dtype, after importing it and adding it to the sets of types if need be.

    Loading a pickle from another release of ml_dtypes changes its hash, and it is then added again.
    """
    if (dtype := _import_bfloat16()) not in HALVES:
        for family in (NUMBERS, FLOATS, HALVES):
            family.add(dtype)
    return dtype


@cache
def _import_bfloat16() -> DType:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16)


def is_bfloat16(dtype: DType) -> bool:
    """Return whether `dtype` is bfloat16, without importing `ml_dtypes` for any other type."""
    return dtype.type.__name__ == "bfloat16" and dtype == bfloat16()


def is_number(dtype: DType) -> bool:
    """Return whether `dtype` is an integer or floating-point type that the kernels handle."""
    return dtype in NUMBERS or is_bfloat16(dtype)


@cache
def from_torch(dtype: TorchDType) -> DType:
    """Return NumPy's form of one of PyTorch's dtypes."""
    return as_dtype(str(dtype).removeprefix("torch."))


def as_dtype(dtype: Any) -> DType:
    """Return the NumPy dtype for any `DTypeLike`, including PyTorch's dtypes and "bfloat16"."""
    if type(dtype).__module__ == "torch":
        return from_torch(dtype)
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    result: DType = np.dtype(dtype)
    return bfloat16() if is_bfloat16(result) else result


def number_type(dtype: DTypeLike, name: str = "dtype") -> DType:
    """Return `dtype` as a NumPy dtype, refusing those that no kernel handles."""
    result = as_dtype(dtype)
    if result not in NUMBERS:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64 or an integer type, not {result}"
        )
    return result


@cache
def promote(*dtypes: DType) -> DType:
    """Return the type that NumPy's arithmetic gives for operands of these types.

    `np.result_type` is not used, because it refuses most pairs with bfloat16.
    """
    return reduce(lambda a, b: np.add.resolve_dtypes((a, b, None))[2], dtypes)


def as_float(dtype: DType) -> DType:
    """Return the floating-point type that NumPy's `sqrt` gives for `dtype`."""
    return promote(dtype, FLOAT16) if dtype not in FLOATS else dtype


def compute_type(dtype: DType) -> DType:
    """Return the type that arithmetic on `dtype` is done in, which is float32 for half types."""
    return FLOAT32 if dtype in HALVES else dtype


def sum_type(dtype: DType) -> DType:
    """Return the 64-bit type that sums of `dtype` are accumulated in."""
    if dtype in FLOATS:
        return FLOAT64
    return UINT64 if dtype.kind == "u" else INT64
