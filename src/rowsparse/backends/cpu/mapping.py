"""Memory maps, with which a table can be larger than memory."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rowsparse.dtypes import DType

_MAP_FIXED = 0x10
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


def own_zeros(count: int) -> np.ndarray:
    """Return int64 zeros. A large array bypasses `malloc`, so freeing it shrinks the process."""
    if count < 1 << 15:
        return np.zeros(count, np.int64)
    memory = _private(-1, 8 * count)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # Linux may be built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.int64)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes, libc.mmap.restype = (
        [*span, *[ctypes.c_int] * 3, ctypes.c_int64],
        ctypes.c_ssize_t,
    )
    libc.munmap.argtypes, libc.madvise.argtypes = span, [*span, ctypes.c_int]
    return libc


class _SharedMap:
    """A read-only memory map that, unlike Python's `mmap`, keeps no file descriptor open.

    A process can therefore map thousands of files without reaching its limit of descriptors.
    """

    def __init__(self, descriptor: int, size: int):
        start = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if start == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        weakref.finalize(self, _libc().munmap, start, size).atexit = False
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (start, True)}


def map_read_only(file: BinaryIO, size: int) -> np.ndarray:
    """Return the `size` bytes of a file, in pages that all processes share."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_SharedMap(file.fileno(), size))


def release_pages(mapped: np.ndarray) -> None:
    """Take a result of `map_read_only` out of this process's resident memory until it is read."""
    if sys.platform != "win32":
        _libc().madvise(mapped.ctypes.data, mapped.nbytes, mmap.MADV_DONTNEED)


class _ScratchMap(mmap.mmap):
    folder: str
    path: str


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
    memory.path, memory.folder, _scratch_maps[array.ctypes.data] = path, folder, memory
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


def _keep_writes_private() -> None:
    """Keep a forked child from changing its parent's rows, as it could not if they were in RAM."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE * (sys.platform == "linux")
    for start, memory in list(_scratch_maps.items()):
        with suppress(FileNotFoundError), open(memory.path, "rb") as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            if _libc().mmap(start, len(memory), access, flags, file.fileno(), 0) != start:
                raise OSError(ctypes.get_errno(), "cannot map a table's file in a forked process")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_keep_writes_private)


def folder_at(address: int) -> str | None:
    """Return the folder of the result of `zeros_in_folder` that starts at `address`, if any."""
    return getattr(_scratch_maps.get(address), "folder", None)


def is_in_a_file(address: int, size: int) -> bool:
    """Return whether the array at `address` is a memory map of a file.

    The answer is always False for arrays below 4 MiB, and on systems other than Linux.
    """
    if sys.platform != "linux" or size < 1 << 22:
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode, *_ = line.split()
        first, stop = (int(x, 16) for x in span.split(b"-"))
        if first <= address < stop:
            return inode != b"0"
    return False
