"""Memory maps, with which a table can be larger than memory."""

import math
import mmap
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rowsparse.dtypes import DType

_MAP_NORESERVE = 0x4000  # Linux's flag for a mapping that may be larger than memory


def _private(descriptor: int, size: int) -> mmap.mmap:
    """Map a file, or zeros if `descriptor` is -1, so that writes reach only this process."""
    if sys.platform == "linux":
        return mmap.mmap(descriptor, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)


def map_file(file: BinaryIO) -> np.ndarray:
    """Return the bytes of a file, which are read on first use. Writing leaves the file alone."""
    return np.frombuffer(_private(file.fileno(), 0), np.uint8)


def zeros_on_demand(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Return zeros that take memory only for the small pages that are written to."""
    count = math.prod(shape)
    memory = _private(-1, max(count * dtype.itemsize, 1))
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def is_in_a_file(address: int, size: int) -> bool:
    """Return whether a large array at `address` is a memory map of a file. Only Linux tells."""
    if sys.platform != "linux" or size < 1 << 22:
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode, *_ = line.split()
        first, stop = (int(x, 16) for x in span.split(b"-"))
        if first <= address < stop:
            return inode != b"0"
    return False
