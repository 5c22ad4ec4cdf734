"""Replaces a file atomically, so that a failed write leaves the earlier one whole."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".rowsparse.lock"  # the file that savers and publishers of a folder take turns to lock

# With these a file system says that it has no such call, and not that data was lost.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF}


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a draft, which replaces `path` only if the `with` block does not raise.

    The block must create the draft, a hidden file in the same folder, and close it. Nothing else
    opens it for writing, which a mounted bucket would refuse. It is synced to disk before it is
    renamed, and gets the permissions of the file that it replaces. A symbolic link is followed.

    Raises:
        FileNotFoundError: If the folder of `path` does not exist.
        PermissionError: On Windows, if the file at `path` is open or mapped.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    draft = target.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        yield draft
        _sync(draft)
        with suppress(FileNotFoundError):
            if (mode := target.stat().st_mode) != draft.stat().st_mode:
                draft.chmod(stat.S_IMODE(mode))
        try:
            draft.replace(target)
        except PermissionError as error:
            if sys.platform == "win32":
                error.add_note(
                    "Windows cannot replace a file that is open or mapped. If it was loaded with "
                    "mmap=True, save to another path, or drop all of its arrays first."
                )
            raise
    finally:
        draft.unlink(missing_ok=True)


def commit_file(path: Path, draft: Path, data: bytes) -> None:
    """Replace the file that names a folder's other files, once their names are on disk.

    `data` is written to `draft`, a new file in that folder, which is then renamed to `path`.
    """
    with draft.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    with suppress(OSError):  # There may be no file yet, and a mounted bucket has no modes.
        shutil.copymode(path, draft)
    sync_folder(path.parent)
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Have the names in a folder written to disk, if its file system can. Windows needs no call."""
    if sys.platform != "win32":
        with suppress(PermissionError):  # A folder can be writable and not readable.
            _sync(folder)


def _sync(path: Path) -> None:
    """Wait until a file or folder is on disk. Only Windows needs the right to write for that."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)
