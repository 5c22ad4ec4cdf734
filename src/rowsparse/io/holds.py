"""Keeps a publisher from removing files that a reader on a network mount has mapped.

A local file outlives its name for as long as it is mapped. On a network mount it does not, and the
next read of the map ends the process with SIGBUS. A reader there takes a shared lock of the kind
that belongs to the open file, which Linux releases only when the map is gone too.
"""

import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "linux":
    import fcntl

_NETWORK_TYPES = b"nfs", b"cifs", b"smb", b"lustre", b"ceph", b"gpfs", b"beegfs", b"wekafs", b"fuse"
_FLOCK = struct.Struct("hhqqi4x")  # the lock's type, whence, start, length and process


def is_on_network(folder: Path) -> bool:
    """Return whether a folder is on a network mount. The answer is False except on Linux."""
    if sys.platform == "linux":
        with suppress(OSError):
            device = folder.stat().st_dev
            number = f"{os.major(device)}:{os.minor(device)}".encode()
            for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
                if line.split()[2] == number:
                    return line.partition(b" - ")[2].startswith(_NETWORK_TYPES)
    return False


def hold(file: BinaryIO) -> None:
    """Hold a file for as long as it is open or mapped, if its file system has locks."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))


def is_held(path: Path) -> bool:
    """Return whether any process, on any host, holds a file."""
    if sys.platform == "linux":
        with suppress(OSError), path.open("rb") as file:
            found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return False
