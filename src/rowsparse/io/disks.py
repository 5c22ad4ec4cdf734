"""Two calls of Linux that make writing a large file faster. Other systems do without them."""

import ctypes
import sys
from functools import cache
from typing import BinaryIO

_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
# The numbers by which `statfs` knows ext4, XFS, btrfs, ZFS, tmpfs, overlayfs and NFS.
_REWRITABLE = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630, 0x6969}


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def can_rewrite(file: BinaryIO) -> bool:
    """Return whether a file is known to take writes in any order, as a mounted bucket may not."""
    if sys.platform != "linux":
        return False
    fields = (ctypes.c_ulong * 64)()  # more than a `struct statfs`, which starts with the number
    return _libc().fstatfs(file.fileno(), fields) == 0 and fields[0] in _REWRITABLE


def start_syncing(file: BinaryIO) -> None:
    """Start to put a file on disk, so that less is left to wait for at its end."""
    if sys.platform == "linux" and hasattr(_libc(), "sync_file_range"):
        whole = ctypes.c_int64(0)
        _libc().sync_file_range(file.fileno(), whole, whole, _START_WRITING)
