"""Allocation, and the addresses that kernels are given."""

import math
from collections.abc import Sequence
from ctypes import c_ssize_t
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.backends.cpu import recycling
from rowsparse.backends.dense import cut
from rowsparse.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]

CACHE_LINE = 64
BLOCK = 1 << 15  # elements in a group that the caller leaves to us
_ALIGN_FROM = 1 << 17  # bytes; below this, aligning costs more than split cache lines do
_DATA_FIELD = object.__basicsize__  # where NumPy's C ABI keeps an array's data pointer
_word_at = c_ssize_t.from_address


class _Host(NamedTuple):
    type: str = "cpu"


device = _Host()


def address(array: Array) -> int:
    """`array.ctypes.data`, ten times faster."""
    if type(array) is not np.ndarray:
        raise TypeError(f"a CPU kernel cannot read {type(array).__name__}")
    return _word_at(id(array) + _DATA_FIELD).value


def _aligned(block: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ndarray(shape, dtype, block, -address(block) % CACHE_LINE)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array that starts on a cache line. NumPy asks the system for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM:
        return np.empty(shape, dtype)
    return _aligned(recycling.block(size + CACHE_LINE), shape, dtype)


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM:
        return np.zeros(shape, dtype)
    return _aligned(np.zeros(size + CACHE_LINE, np.uint8), shape, dtype)


def as_native(x: Any, name: str) -> Array:
    """Another backend's array as one of NumPy's."""
    if x.device != "cpu" and x.device.type != "cpu":
        raise ValueError(f"{name} is on {x.device}, but another operand is on the CPU")
    return np.asarray(x)


def from_host(x: Array) -> Array:
    return x


def pieces(arrays: Sequence[Array]) -> tuple[Any, Array, Array, int]:
    """Cut arrays of one type into pieces of at most `BLOCK` elements, in any order within each.

    Returns the operand of a `PIECE` buffer, the elements before each piece, the pieces before each
    array, and the number of elements.
    """
    arrays = [a if a.flags.forc else a.copy() for a in arrays]
    addresses = [_word_at(id(a) + _DATA_FIELD).value for a in arrays]
    places, starts, firsts = cut(addresses, [a.size for a in arrays], arrays[0].itemsize, BLOCK)
    return (arrays, places), starts, firsts, int(starts[-1])
