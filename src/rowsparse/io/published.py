"""Reads the versions of a published folder, with no PyTorch."""

import errno
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import safetensors

from rowsparse.arrays.keys import as_key, as_key_array, checked_integer
from rowsparse.backends.cpu.mapping import map_read_only, release_pages
from rowsparse.io.holds import hold, is_on_network
from rowsparse.io.manifest import DamageError, File, Manifest, read_listing
from rowsparse.io.paths import local_path
from rowsparse.io.tensors import TensorFile
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.stored_rows import Segment, StoredRows
from rowsparse.kernels.top_k import Candidates

_CHECKED_AT_ONCE, _RELEASED_AT_ONCE = 1 << 23, 1 << 21  # bytes
_FEWEST_RELEASED = 1 << 13  # bytes of a file; a smaller one is not worth a system call


class _Opened(NamedTuple):
    mapped: np.ndarray
    inode: int
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]


class Version:
    """One published version, whose files are memory-mapped and have passed their checksums.

    It stays readable if a publisher removes the files later.

    Args:
        folder: The folder that was published to.
        manifest: The manifest that lists the version's files.
        earlier: A version whose files need not be read again, if this one has them too.
        share: This rank and the number of ranks that divide the checksums among themselves.
            With `(0, 1)`, this process verifies every file.
        holds: Whether to ask publishers to leave the files, as a reader on a network mount must.
        progress: A function that is called with the size of each piece that has been verified.

    Attributes:
        tables: Each table, by all its names.
        tensors: The model's tensors that are not tables, by name.
        padding: The `padding_idx` of each table that has one, by all its names.
        objects: The entries of the model's `state_dict` that are not tensors.

    Raises:
        DamageError: If a file is missing or damaged.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        earlier: "Version | None" = None,
        share: tuple[int, int] = (0, 1),
        holds: bool = False,
        progress: Callable[[int], object] | None = None,
    ):
        self.manifest, self._unreleased = manifest, 0
        if earlier and not manifest.continues(earlier.manifest):
            earlier = None
        known = earlier._maps if earlier else []
        # All are opened first, so that a publisher has little time to remove one.
        files = {x: _open(folder / x.name, x.size, holds) for x in manifest.files[len(known) :]}
        if holds and not read_listing(folder).files_in_use() >= {x.name for x in files}:
            raise DamageError(f"version {manifest.number} is being removed from {folder}")
        for file in list(files)[share[0] :: share[1]]:
            _verify(folder, file, files[file].mapped, progress)
        self._maps: list[tuple[np.ndarray, int]] = [*known, *(x[:2] for x in files.values())]
        self.tables: dict[str, StoredRows] = {}
        segments = _segments(x.tensors for x in files.values())
        for (names, width, height), dtype in zip(manifest.tables, manifest.dtypes, strict=True):
            name = names[0]
            old = earlier.tables[name] if earlier else StoredRows(RowFormat(dtype, width), height)
            try:
                self.tables |= dict.fromkeys(names, old.extended(segments[name]))
            except ValueError as error:
                raise DamageError(f"table {name!r} in {folder} is damaged: {error}") from None
        try:
            (newest,) = [x for file, x in files.items() if file.name == manifest.other_tensors]
            self.objects: dict[str, Any] = json.loads(newest.metadata["objects"])
            listed = json.loads(newest.metadata.get("padding", "{}"))
            self.padding = {name: as_key(x, "padding") for name, x in listed.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            path = folder / manifest.other_tensors
            raise DamageError(f"{path} is damaged: it lacks the model's other state") from None
        self.tensors = {
            k.removeprefix("tensors/"): x
            for k, x in newest.tensors.items()
            if k.startswith("tensors/")
        }

    def is_intact(self, folder: Path, share: tuple[int, int]) -> bool:
        """Return whether `folder` has the very files that are mapped, with the right checksums."""
        try:
            for k, (mapped, inode) in enumerate(self._maps):
                found = os.stat(f"{folder}/{(file := self.manifest.files[k]).name}")
                if (found.st_ino, found.st_size) != (inode, file.size):
                    return False
                if k % share[1] == share[0]:
                    _verify(folder, file, mapped)
        except (OSError, DamageError):
            return False
        return True

    def note_read(self, size: int) -> None:
        """Count the bytes of rows that have been read, and release the pages after every few."""
        self._unreleased += size
        if self._unreleased >= _RELEASED_AT_ONCE:
            self.release_pages()

    def release_pages(self) -> None:
        """Take what has been read of the files out of this process's resident memory."""
        self._unreleased = 0
        for mapped, _ in self._maps:
            if len(mapped) >= _FEWEST_RELEASED:
                release_pages(mapped)


def _open(path: Path, size: int, holds: bool) -> _Opened:
    try:
        with path.open("rb") as file:
            if holds:
                hold(file)
            if (found := os.fstat(file.fileno())).st_size != size:
                raise ValueError(f"it has {found.st_size:,} bytes, not {size:,}")
            reader = TensorFile(file, path, mapped := map_read_only(file, size))
            tensors = {x: reader.read(x) for x in reader.entries}
            return _Opened(mapped, found.st_ino, tensors, reader.metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        is_gone = isinstance(error, FileNotFoundError) or error.args[:1] == (errno.ESTALE,)
        if isinstance(error, OSError) and not is_gone:
            raise
        raise DamageError(f"{path} is missing or damaged: {error}") from None


def _verify(
    folder: Path, file: File, mapped: np.ndarray, progress: Callable[[int], object] | None = None
) -> None:
    checksum = 0
    for first in range(0, file.size, _CHECKED_AT_ONCE):
        checksum = zlib.crc32(piece := mapped[first : first + _CHECKED_AT_ONCE], checksum)  # type: ignore[arg-type]
        if file.size >= _FEWEST_RELEASED:
            release_pages(piece)
        if progress:
            progress(len(piece))
    if f"{checksum:08x}" != file.crc32:
        raise DamageError(f"{folder / file.name} is damaged: its checksum is wrong")


def _segments(files: Iterable[Mapping[str, np.ndarray]]) -> dict[str, list[Segment]]:
    """Return each table's segments by its first name, given each file's tensors."""
    found = defaultdict(list)
    for tensors in files:
        for name in {k.partition("/")[2] for k in tensors if not k.startswith("tensors/")}:
            ids, rows = tensors.get(f"keys/{name}"), tensors.get(f"rows/{name}")
            if ids is not None or rows is not None:
                found[name].append(Segment(ids, rows))
            if (removed := tensors.get(f"removed/{name}")) is not None:
                found[name].append(Segment(removed, None))
    return found


def list_versions(folder: str | os.PathLike[str]) -> tuple[Manifest, ...]:
    """Return the versions that a folder offers, the oldest first. This reads only the manifest.

    Raises:
        ValueError: If the folder has no manifest, a damaged one, or one of a later format.
    """
    return read_listing(local_path(folder)).versions


def open_version(
    folder: str | os.PathLike[str],
    number: int | None = None,
    earlier: Version | None = None,
    progress: Callable[[int], object] | None = None,
) -> Version:
    """Verify every byte of a folder's version, by default the newest, and return it.

    `earlier` and `progress` are as for `Version`. The result is `earlier` if that is the version.

    Raises:
        TypeError: If `folder` is no path, or `number` no integer.
        ValueError: If the folder lacks that version. If it is damaged, this names the file.
    """
    if number is not None:
        number = checked_integer(number, "version", -(2**63), 2**63)
    versions = list_versions(path := local_path(folder))
    while True:
        if not (found := [x for x in versions if number in (None, x.number)]):
            numbers = [x.number for x in versions]
            raise ValueError(f"{path} has no version {number}; it has the versions {numbers}")
        if earlier and earlier.manifest == found[-1]:
            return earlier
        try:
            return Version(path, found[-1], earlier, holds=is_on_network(path), progress=progress)
        except DamageError:
            # If the manifest has changed, a publisher removed the old files, so try the new ones.
            if versions == (versions := list_versions(path)):
                raise


class PublishedTable:
    """One table of one version. `table[ids]` gives float32 rows, in any thread."""

    __iter__ = None  # Python would otherwise iterate by `__getitem__`.

    def __init__(self, rows: StoredRows, padding: int | None = None):
        self._rows, self._padding = rows, padding

    def _candidates(self) -> tuple[Candidates, int | None]:
        """Return the rows that `top_k` goes through, and the key that it leaves out."""
        return self._rows.candidates(), self._padding

    def __reduce__(self) -> NoReturn:
        raise TypeError("a published table maps its files; call load_tables in each process")

    def __getitem__(self, ids: Any) -> np.ndarray:
        """Return a row for each integer, which is zeros for a key that a dynamic table lacks."""
        keys, height = as_key_array(ids), self._rows.height
        if height is not None and (wrong := keys[keys.view(np.uint64) >= height]).size:
            raise IndexError(f"the id {wrong[0]} is out of range for a table of {height} rows")
        return self._rows.read(keys.ravel())[0].reshape(*keys.shape, self._rows.form.width)

    def keys(self) -> np.ndarray:
        """Return the keys that have rows, or the ids of a fixed table, in rising order."""
        return self._rows.keys()

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows, which for a dynamic table is that of its keys, and their width."""
        height = self._rows.height
        return len(self.keys()) if height is None else height, self._rows.form.width

    @property
    def dtype(self) -> np.dtype:
        """The type in which the rows were published. Lookups give float32 in any case."""
        return np.dtype(self._rows.form.name)

    def __len__(self) -> int:
        return self.shape[0]

    def __contains__(self, key: Any) -> bool:
        """Return whether an integer is one of `keys()`."""
        try:
            key = as_key(key.item() if hasattr(key, "item") else key, "a key")
        except ValueError:
            return False
        if self._rows.height is not None:
            return bool(0 <= key < self._rows.height)
        return bool(self._rows.read(np.array([key], np.int64))[1][0])

    def __repr__(self) -> str:
        form, height = self._rows.form, self._rows.height
        return f"PublishedTable(height={height}, width={form.width}, dtype={form.name!r})"


class PublishedTables(dict[str, PublishedTable]):
    """The tables of one version by name.

    Attributes:
        version: The version's number.
    """

    version: int


def load_tables(folder: str | os.PathLike[str], *, version: int | None = None) -> PublishedTables:
    """Map the tables that `rowsparse.torch.publish` has written. This needs no PyTorch.

    Args:
        folder: The folder that was published to.
        version: The number that `publish` returned, or None for the newest version.

    Returns:
        A dict of the tables by the names of their modules, such as "features.user". Its attribute
        `version` is the version's number. `table[ids]` gives a float32 row for each integer, in the
        shape `(*ids.shape, width)`. A key that a dynamic table lacks gives zeros, and an id outside
        a fixed table raises `IndexError`. A table also has `keys()`, `len`, `in`, `shape`, and the
        `dtype` in which it was published. Later versions do not change the tables.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the folder lacks the version, or if that is damaged.

    Example:
        >>> import rowsparse as rs
        >>> rs.load_tables("published")["features.user"][[-7, 2**62]].shape  # doctest: +SKIP
        (2, 16)
    """
    opened = open_version(folder, version)
    tables = PublishedTables(
        {name: PublishedTable(x, opened.padding.get(name)) for name, x in opened.tables.items()}
    )
    tables.version = opened.manifest.number
    return tables
