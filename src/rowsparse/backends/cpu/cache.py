"""The disk cache of machine code: a file per kernel, named by a hash of all that it depends on."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def _with_checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the stored code called `name`, or else `make()`, which is then stored if possible.

    A file carries a checksum, because damaged machine code would crash the process.
    """
    folder = Path(os.environ.get("ROWSPARSE_CACHE_DIR") or platformdirs.user_cache_dir("rowsparse"))
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes()
        if stored == _with_checksum(name, stored[_CHECKSUM_SIZE:]):
            return stored[_CHECKSUM_SIZE:]
    code = make()
    draft = folder / f"{name}.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_with_checksum(name, code))
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
    return code
