"""The CPU backend's allocation of arrays, and the addresses that kernels are given."""

import math
from collections.abc import Sequence
from ctypes import c_ssize_t
from typing import NamedTuple

import numpy as np

from rowsparse.backends.cpu import recycling
from rowsparse.backends.dense import DenseArray, cut_into_pieces
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import DType

CACHE_LINE = 64
BLOCK = 1 << 15  # elements in a piece, or in a group whose size the caller does not choose
ALIGNED_FROM = 1 << 17  # bytes; below this, aligning costs more than split cache lines do
DATA_FIELD = object.__basicsize__  # where NumPy's C ABI keeps an array's data pointer
_word_at = c_ssize_t.from_address


class _CpuDevice(NamedTuple):
    """The CPU, described as a `torch.device` would describe it."""

    type: str = "cpu"


device = _CpuDevice()


def address(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, ten times faster than NumPy does."""
    if type(array) is not np.ndarray:
        raise TypeError(f"a CPU kernel cannot read {type(array).__name__}")
    return _word_at(id(array) + DATA_FIELD).value


def _aligned(block: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Return an array that starts at the first cache line boundary in the bytes of `block`."""
    return np.ndarray(shape, dtype, block, -address(block) % CACHE_LINE)


def empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Allocate an array. A large one starts on a cache line, and may reuse a freed one's memory.

    NumPy asks the system for huge pages, so that is not done here.
    """
    if (size := math.prod(shape) * dtype.itemsize) < ALIGNED_FROM:
        return np.empty(shape, dtype)
    return _aligned(recycling.allocate(size + CACHE_LINE), shape, dtype)


def zeros(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Allocate an array of zeros. A large one starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < ALIGNED_FROM:
        return np.zeros(shape, dtype)
    return _aligned(np.zeros(size + CACHE_LINE, np.uint8), shape, dtype)


def as_native(x: DenseArray, name: str) -> np.ndarray:
    """View `x` as a NumPy array. NumPy's own arrays have the string "cpu" for their device."""
    if not isinstance(x.device, str) and x.device.type != "cpu":
        raise ValueError(f"{name} is on {x.device}, but another operand is on the CPU")
    return np.asarray(x)


def from_host(x: np.ndarray) -> np.ndarray:
    """Return `x` itself, since the host is this backend's device."""
    return x


def pieces(arrays: Sequence[np.ndarray]) -> tuple[KernelOperand, np.ndarray, np.ndarray, int]:
    """Cut arrays into pieces of at most `BLOCK` elements, in the order that they have in memory."""
    arrays = [a if a.flags.forc else a.copy() for a in arrays]
    addresses = [_word_at(id(a) + DATA_FIELD).value for a in arrays]
    places, starts, firsts = cut_into_pieces(
        addresses, [a.size for a in arrays], arrays[0].itemsize, BLOCK
    )
    return (arrays, places), starts, firsts, int(starts[-1])
