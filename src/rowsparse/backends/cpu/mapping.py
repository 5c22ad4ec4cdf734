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

if sys.platform == "linux":
    import fcntl

_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3  # Linux's MREMAP_MAYMOVE | MREMAP_FIXED
_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602  # Linux's requests for the attributes of a file
_COMPRESSED, _NO_COPY_ON_WRITE = 0x4, 0x800000  # two such attributes, which exclude each other
_MAP_NORESERVE = 0x4000  # Linux's flag for a mapping that may be larger than memory


def _private(descriptor: int, size: int) -> mmap.mmap:
    """Map a file, or zeros if `descriptor` is -1, so that writes reach only this process."""
    if sys.platform == "linux":
        return mmap.mmap(descriptor, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)


def _advise(memory: mmap.mmap, advice: str) -> None:
    """Give advice that the system may lack or refuse, as Linux does if it has no huge pages."""
    if hasattr(mmap, advice):
        with suppress(OSError):
            memory.madvise(getattr(mmap, advice))


def map_file(file: BinaryIO) -> np.ndarray:
    """Return the bytes of a file, which are read on first use. Writing leaves the file alone."""
    return np.frombuffer(_private(file.fileno(), 0), np.uint8)


def zeros_on_demand(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Return zeros that take memory only for the small pages that are written to."""
    count = math.prod(shape)
    memory = _private(-1, max(count * dtype.itemsize, 1))
    _advise(memory, "MADV_NOHUGEPAGE")
    return np.frombuffer(memory, dtype, count).reshape(shape)


def own_zeros(count: int) -> np.ndarray:
    """Return int64 zeros. A large array bypasses `malloc`, so freeing it shrinks the process."""
    if count < 1 << 15:
        return np.zeros(count, np.int64)
    memory = _private(-1, 8 * count)
    _advise(memory, "MADV_HUGEPAGE")
    return np.frombuffer(memory, np.int64)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes, libc.mmap.restype = (
        [*span, *[ctypes.c_int] * 3, ctypes.c_int64],
        ctypes.c_ssize_t,
    )
    libc.munmap.argtypes = span
    libc.madvise.argtypes = libc.mprotect.argtypes = [*span, ctypes.c_int]
    if sys.platform == "linux":
        libc.mremap.argtypes = [*span, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
        libc.mremap.restype = ctypes.c_ssize_t
    return libc


def _checked(result: int) -> int:
    """Return the result of a call into the C library, unless it stands for an error."""
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


class _Map:
    """A memory map that, unlike Python's `mmap`, keeps no file descriptor open.

    A process can therefore map thousands of files without reaching its limit of descriptors.
    """

    def __init__(self, descriptor: int, size: int, flags: int, writable: bool = False):
        access = mmap.PROT_READ | mmap.PROT_WRITE * writable
        self.start = _checked(_libc().mmap(None, size, access, flags, descriptor, 0))
        self.size = size
        self.unmap = weakref.finalize(self, _libc().munmap, self.start, size)
        self.unmap.atexit = False
        data = self.start, not writable
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data}


def map_read_only(file: BinaryIO, size: int) -> np.ndarray:
    """Return the `size` bytes of a file, in pages that all processes share."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Map(file.fileno(), size, mmap.MAP_SHARED))


def release_pages(mapped: np.ndarray) -> None:
    """Take a result of `map_read_only` out of this process's resident memory until it is read."""
    if sys.platform != "win32":
        _libc().madvise(mapped.ctypes.data, mapped.nbytes, mmap.MADV_DONTNEED)


class _ScratchMap(_Map):
    """A writable map of a file that has no name, and so ends with the last process that maps it.

    A forked child needs a private map of the same file, and cannot open it. On Linux that map is
    made in advance, which costs only addresses. Other systems cannot move a map, so there a
    descriptor stays open.
    """

    folder: str

    def __init__(self, descriptor: int, size: int):
        super().__init__(descriptor, size, mmap.MAP_SHARED, writable=True)
        self._is_private = False
        if sys.platform == "linux":
            self._spare = _Map(descriptor, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        if hasattr(mmap, "MADV_RANDOM"):  # Rows are read one by one, and their neighbours seldom.
            _libc().madvise(self.start, size, mmap.MADV_RANDOM)

    def make_private(self) -> None:
        """Keep later writes from the file. Doing that twice would drop the writes in between."""
        if self._is_private:
            return
        start, size, access = self.start, self.size, mmap.PROT_READ | mmap.PROT_WRITE
        if sys.platform == "linux":
            _checked(_libc().mremap(self._spare.start, size, size, _MREMAP_TO_ADDRESS, start))
            self._spare.unmap.detach()
        else:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _checked(_libc().mmap(start, size, mmap.PROT_READ, flags, self._descriptor, 0))
        self._is_private = True
        # A limit on memory can refuse this. The child can then only read, which most children do.
        _libc().mprotect(start, size, access)


class _WindowsScratchMap(mmap.mmap):
    """A map whose own handle keeps a temporary file until the map is freed or the process ends."""

    folder: str


_scratch_maps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def zeros_in_folder(shape: tuple[int, ...], dtype: DType, folder: str) -> np.ndarray:
    """Return zeros in a new file, which goes when they are freed or the process ends in any way.

    Raises:
        OSError: If the disk lacks the room. All of it is reserved now, since a write to a map
            that finds the disk full ends the process.
    """
    size = math.prod(shape) * dtype.itemsize
    kind = _WindowsScratchMap if sys.platform == "win32" else _ScratchMap
    os.makedirs(folder, exist_ok=True)
    try:
        with tempfile.TemporaryFile(suffix=".rows", dir=folder) as file:
            _reserve(file, max(size, 1))
            memory = kind(file.fileno(), max(size, 1))
    except OSError as error:
        error.add_note(f"A table needs a file of {size:,} bytes in {folder}.")
        raise
    array = np.asarray(memory)
    memory.folder, _scratch_maps[array.ctypes.data] = folder, memory
    return array[:size].view(dtype).reshape(shape)


def _reserve(file: BinaryIO, size: int) -> None:
    """Give an empty file `size` zeros that can be overwritten even when the disk is full."""
    if sys.platform == "linux":
        # Otherwise btrfs uses the reserved blocks for the first write only, and new ones later.
        # File systems that overwrite in place refuse the attribute.
        flags = ctypes.c_int()
        with suppress(OSError):
            fcntl.ioctl(file, _GET_FLAGS, flags)
            flags.value = flags.value & ~_COMPRESSED | _NO_COPY_ON_WRITE
            fcntl.ioctl(file, _SET_FLAGS, flags)
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.writelines(bytes(min(1 << 20, size - k)) for k in range(0, size, 1 << 20))
        file.flush()


def _keep_writes_private() -> None:
    """Keep a forked child from changing its parent's rows, as it could not if they were in RAM."""
    for memory in list(_scratch_maps.values()):
        memory.make_private()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_keep_writes_private)


def folder_at(address: int) -> str | None:
    """Return the folder of the result of `zeros_in_folder` that starts at `address`, if any."""
    return getattr(_scratch_maps.get(address), "folder", None)


def is_in_a_file(address: int, size: int) -> bool:
    """Return whether the array at `address` is a memory map of a file.

    The answer is always False for arrays below 4 MiB, and on systems other than Linux.
    """
    return size >= 1 << 22 and _access_to_file(address) is not None


def is_in_a_shared_file(address: int) -> bool:
    """Return whether a write at `address` reaches a file. Only Linux can tell."""
    return (_access_to_file(address) or b"").endswith(b"s")


def _access_to_file(address: int) -> bytes | None:
    """Return the permissions of the map of a file at `address`, such as `rw-s`, if there is one."""
    if sys.platform != "linux":
        return None
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode, *_ = line.split()
        first, stop = (int(x, 16) for x in span.split(b"-"))
        if first <= address < stop:
            return None if inode == b"0" else access
    return None
