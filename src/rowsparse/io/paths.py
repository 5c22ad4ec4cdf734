"""Reads the paths that users give, and names files so that they cannot be taken for a user's."""

import os
import re
import zlib
from pathlib import Path


def local_path(path: object, name: str = "folder") -> Path:
    """Return the argument `name` as a path, in which a leading `~` is the home folder.

    Raises:
        TypeError: If it is no path.
        ValueError: If it is a URL. `Path` would take `s3://bucket` for a local folder `s3:`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(path).__name__}")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fsdecode(path)):
        raise ValueError(f"{name} must be a local path or a mounted one, and not the URL {text}")
    return Path(os.path.expanduser(text))


def not_shared(folder: Path) -> ValueError:
    """Return the error for ranks that do not see each other's files."""
    return ValueError(f"all ranks must name one folder that they share, and {folder} is not")


def new_token() -> str:
    """Return 20 hexadecimal digits for a file's name: 12 at random, and their checksum."""
    return _with_checksum(os.urandom(6).hex())


def is_token(text: str) -> bool:
    """Return whether `text` is from `new_token`, which a name that a user chose will not be."""
    return text == _with_checksum(text[:12])


def _with_checksum(digits: str) -> str:
    return f"{digits}{zlib.crc32(b'rowsparse' + os.fsencode(digits)):08x}"
