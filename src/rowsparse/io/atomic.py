"""Replaces a file atomically, so that a failed write leaves the earlier one whole."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a draft, which replaces `path` only if the `with` block does not raise.

    The draft is a hidden file in the same folder. It is synced to disk before it is renamed, and
    gets the permissions of the file that it replaces. A symbolic link is followed.

    Raises:
        FileNotFoundError: If the folder of `path` does not exist.
        PermissionError: On Windows, if the file at `path` is open or mapped.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    draft = target.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        draft.touch()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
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


def sync_folder(folder: Path) -> None:
    """Have the names in a folder written to disk. Windows needs no such call, and has none."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
