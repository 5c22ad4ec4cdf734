"""Memory maps, with which a table can be larger than memory."""

import math
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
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


class _ScratchMap(mmap.mmap):
    folder: str


_scratch_maps: weakref.WeakValueDictionary[int, _ScratchMap] = weakref.WeakValueDictionary()


def zeros_in_folder(shape: tuple[int, ...], dtype: DType, folder: str) -> np.ndarray:
    """Return zeros that live in a new file, which is removed when they are freed.

    Raises:
        OSError: If the disk lacks the room. All of it is reserved now, since a write to a map
            that finds the disk full ends the process.
    """
    count = math.prod(shape)
    size = max(count * dtype.itemsize, 1)
    os.makedirs(folder, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".rows", dir=folder)
    try:
        with open(descriptor, "r+b") as file:
            _reserve(file, size)
            memory = _ScratchMap(descriptor, size)
    except BaseException as error:
        os.unlink(path)
        error.add_note(f"A table needs a file of {size:,} bytes in {folder}.")
        raise
    weakref.finalize(memory, _remove, path, os.getpid())
    if hasattr(mmap, "MADV_RANDOM"):  # Rows are read one by one, and their neighbours seldom.
        memory.madvise(mmap.MADV_RANDOM)
    array = np.frombuffer(memory, dtype, count)
    memory.folder, _scratch_maps[array.ctypes.data] = folder, memory
    return array.reshape(shape)


def _reserve(file: BinaryIO, size: int) -> None:
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.writelines(bytes(min(1 << 20, size - k)) for k in range(0, size, 1 << 20))
        file.flush()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, such as the worker of a data loader
        with suppress(OSError):
            os.unlink(path)


def folder_at(address: int) -> str | None:
    """Return the folder of the result of `zeros_in_folder` that starts at `address`, if any."""
    return getattr(_scratch_maps.get(address), "folder", None)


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
