"""Changes a published folder, and touches only the files that a publisher wrote.

Those are the files that a valid manifest names, and those whose names have one of our tokens. The
caller of a function that changes the folder must hold the lock at `atomic.LOCK`.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rowsparse.io.atomic import commit_file
from rowsparse.io.holds import is_held
from rowsparse.io.manifest import FILE_NAME, NAME, DamageError, Listing, Manifest, read_listing
from rowsparse.io.paths import is_token, new_token

_DRAFT_NAME = re.compile(r"\.(manifest)-([0-9a-f]+)\.draft")
# Every manifest of ours has all of these, and damage in one place spoils at most one.
_MARKS = b'{"format": ', b'"tables": [', b'.safetensors", "size": ', b'"other_tensors"', b'"crc32"'


def new_file_name(number: int, rank: int) -> str:
    """Return a name for the file that a rank writes for a version."""
    return f"{number:08}-{rank}-{new_token()}.safetensors"


def _has_token(name: str) -> bool:
    match = FILE_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name)
    return match is not None and is_token(match[2])


def listing_to_continue(folder: Path) -> tuple[Listing, int]:
    """Return a folder's listing, which is empty if it is missing or damaged, and the next number.

    Raises:
        ValueError: If the folder's manifest is another program's, or a later release's.
    """
    with suppress(DamageError):
        return (listing := read_listing(folder)), listing.versions[-1].number + 1
    if not os.path.lexists(path := folder / NAME):
        return Listing(), 1
    found = [x for x in map(FILE_NAME.fullmatch, os.listdir(folder)) if x]
    text = path.read_bytes()
    if sum(x in text for x in _MARKS) < len(_MARKS) - 1:
        found = [x for x in found if is_token(x[2])]
        if not found or _is_json(text):
            raise ValueError(f"{path} is not from publish; choose another folder")
    return Listing(), max((int(x[1]) for x in found), default=0) + 1


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def commit(folder: Path, old: Listing, versions: Sequence[Manifest]) -> Listing:
    """Make these the folder's versions in one step, and return the listing that replaces `old`."""
    new = Listing(tuple(versions))
    unused = (old.files_in_use() | set(old.retired)) - new.files_in_use()
    # Files of format 1 have no token, and so stay in the manifest until they are gone.
    retired = [x for x in sorted(unused) if not _has_token(x) and (folder / x).exists()]
    new = new._replace(retired=tuple(retired))
    commit_file(folder / NAME, folder / f".manifest-{new_token()}.draft", new.text().encode())
    return new


def remove_unused_files(folder: Path, listing: Listing) -> None:
    """Remove the versions that the folder's listing lacks, and what failed or killed calls left.

    Beside a damaged manifest, all files stay until it is replaced, since someone may rescue them.
    """
    if not listing.versions and os.path.lexists(folder / NAME):
        return
    for name in sorted(set(os.listdir(folder)) - listing.files_in_use()):
        if (_has_token(name) or name in listing.retired) and not is_held(folder / name):
            with suppress(OSError):  # Windows keeps a file while a server maps it.
                (folder / name).unlink()
