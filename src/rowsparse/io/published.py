"""Reads the newest version of a published folder, with no PyTorch."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from rowsparse.arrays.keys import as_key_array
from rowsparse.backends.cpu.mapping import map_read_only, release_pages
from rowsparse.io.manifest import DamageError, File, Manifest, read_manifest
from rowsparse.io.tensors import TensorFile
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.stored_rows import Segment, StoredRows

_CHECKED_AT_ONCE = 1 << 23  # bytes


class _Opened(NamedTuple):
    mapped: np.ndarray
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

    Attributes:
        tables: Each table, by all its names.
        tensors: The model's tensors that are not tables, by name.
        objects: The entries of the model's `state_dict` that are not tensors.

    Raises:
        DamageError: If a file is missing or damaged.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, earlier: "Version | None", share: tuple[int, int]
    ):
        self.manifest = manifest
        known = earlier.manifest.files if earlier else ()
        if known != manifest.files[: len(known)]:
            known, earlier = (), None
        # All are opened first, so that a publisher has little time to remove one.
        files = {x: _open(folder / x.name, x.size) for x in manifest.files[len(known) :]}
        for file in list(files)[share[0] :: share[1]]:
            _verify(folder, file, files[file].mapped)
        self._maps: list[np.ndarray] = [*(earlier._maps if earlier else ())]
        self._maps += [x.mapped for x in files.values()]
        self.tables: dict[str, StoredRows] = {}
        for names, width, height in manifest.tables:
            blank = StoredRows(RowFormat(manifest.dtype, width), height)
            segments = [y for x in files.values() for y in _segments(x.tensors, names[0])]
            try:
                table = (earlier.tables[names[0]] if earlier else blank).extended(segments)
            except ValueError as error:
                raise DamageError(f"table {names[0]!r} in {folder} is damaged: {error}") from None
            self.tables |= dict.fromkeys(names, table)
        (newest,) = [x for file, x in files.items() if file.name == manifest.other_tensors]
        self.tensors = {
            k.removeprefix("tensors/"): x
            for k, x in newest.tensors.items()
            if k.startswith("tensors/")
        }
        self.objects: dict[str, Any] = json.loads(newest.metadata["objects"])

    def release_pages(self) -> None:
        """Take what has been read of the files out of this process's resident memory."""
        for mapped in self._maps:
            release_pages(mapped)


def _open(path: Path, size: int) -> _Opened:
    try:
        with path.open("rb") as file:
            if (found := os.fstat(file.fileno()).st_size) != size:
                raise ValueError(f"it has {found:,} bytes, not {size:,}")
            reader = TensorFile(file, path, mapped := map_read_only(file, size))
            return _Opened(mapped, {x: reader.read(x) for x in reader.entries}, reader.metadata)
    except (FileNotFoundError, ValueError, safetensors.SafetensorError) as error:
        raise DamageError(f"{path} is missing or damaged: {error}") from None


def _verify(folder: Path, file: File, mapped: np.ndarray) -> None:
    checksum = 0
    for first in range(0, file.size, _CHECKED_AT_ONCE):
        checksum = zlib.crc32(piece := mapped[first : first + _CHECKED_AT_ONCE], checksum)  # type: ignore[arg-type]
        release_pages(piece)
    if f"{checksum:08x}" != file.crc32:
        raise DamageError(f"{folder / file.name} is damaged: its checksum is wrong")


def _segments(tensors: dict[str, np.ndarray], name: str) -> list[Segment]:
    found = [Segment(tensors.get(f"keys/{name}"), tensors.get(f"rows/{name}"))]
    found.append(Segment(tensors.get(f"removed/{name}"), None))
    return [x for x in found if x.ids is not None or x.rows is not None]


def newest_version(folder: Path, earlier: Version | None = None) -> Version:
    """Return a folder's newest version, which may be `earlier`, or raise `ValueError`."""
    manifest = read_manifest(folder)
    while not (earlier and earlier.manifest == manifest):
        try:
            return Version(folder, manifest, earlier, (0, 1))
        except DamageError:
            # If the manifest has changed, a publisher removed the old files, so try the new ones.
            if manifest == (manifest := read_manifest(folder)):
                raise
    return earlier


class PublishedTable:
    """One table of one version. `table[ids]` gives float32 rows, in any thread."""

    __iter__ = None  # Python would otherwise iterate, and test `in`, by `__getitem__`.

    def __init__(self, rows: StoredRows):
        self._rows = rows

    def __getitem__(self, ids: Any) -> np.ndarray:
        """Return a row for each integer, which is zeros for a key that a dynamic table lacks."""
        keys, height = as_key_array(ids), self._rows.height
        if height is not None and (wrong := keys[keys.view(np.uint64) >= height]).size:
            raise IndexError(f"the id {wrong[0]} is out of range for a table of {height} rows")
        return self._rows.read(keys.ravel())[0].reshape(*keys.shape, self._rows.form.width)

    def keys(self) -> np.ndarray:
        """Return the keys that have rows, or the ids of a fixed table, in rising order."""
        return self._rows.keys()

    def __repr__(self) -> str:
        form, height = self._rows.form, self._rows.height
        return f"PublishedTable(height={height}, width={form.width}, dtype={form.name!r})"


def load_tables(folder: str | os.PathLike[str]) -> dict[str, PublishedTable]:
    """Map the newest tables that `rowsparse.torch.publish` has written. This needs no PyTorch.

    Args:
        folder: The folder that was published to.

    Returns:
        The tables by the names of their modules, such as "features.user". `table[ids]` gives a
        float32 row for each integer, in the shape `(*ids.shape, width)`. A key that a dynamic table
        lacks gives zeros, and an id outside a fixed table raises `IndexError`. `table.keys()` lists
        the keys. Later versions do not change the tables.

    Raises:
        ValueError: If the folder has no version, or if its newest one is damaged.

    Example:
        >>> import rowsparse as rs
        >>> rs.load_tables("published")["features.user"][[-7, 2**62]].shape  # doctest: +SKIP
        (2, 16)
    """
    return {name: PublishedTable(x) for name, x in newest_version(Path(folder)).tables.items()}
