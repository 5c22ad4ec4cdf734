"""Describes whatever rowsparse has stored at a path, with no PyTorch and in little memory."""

from pathlib import Path
from typing import Any, Protocol

from rowsparse.io import inspection, manifest
from rowsparse.io.checkpoint_folder import StoredCheckpoint, holds_checkpoint
from rowsparse.io.paths import local_path
from rowsparse.io.published import Version, list_versions, open_version

Summary = dict[str, Any]  # docs/checkpoints.md lists its fields.

_CHECKED_AT_ONCE = 1 << 26  # bytes


class Progress(Protocol):
    """A bar that counts bytes, as those of tqdm do."""

    def reset(self, total: int) -> None:
        """Start again at zero."""

    def update(self, count: int, /) -> object:
        """Count so many more."""


def summarize(path: object, verifying: Progress | None = None) -> list[Summary]:
    """Describe a file of arrays, or a folder's checkpoint and each of its published versions.

    Args:
        path: The file or folder.
        verifying: If this is given, everything is read and compared with its checksums.

    Raises:
        ValueError: If nothing of ours is there, or if it is damaged. The message names the file.
        OSError: If something cannot be read.
    """
    if not (place := local_path(path, "path")).is_dir():
        found = [_file(place, verifying)]
    else:
        found = [_checkpoint(place, verifying)] if holds_checkpoint(place) else []
        found += _versions(place, verifying) if (place / manifest.NAME).exists() else []
    if not found:
        raise ValueError(f"{place} holds neither a checkpoint nor published versions")
    return [{"checksums": True, **x, "verified": verifying is not None} for x in found]


def _array(name: str, shape: tuple[int, ...], dtype: str, size: int, **more: object) -> Summary:
    return {"name": name, "shape": shape, "dtype": dtype, "bytes": size, **more}


def _file(path: Path, verifying: Progress | None) -> Summary:
    listing, size = inspection.list_arrays(path), path.stat().st_size
    if verifying is not None:
        verifying.reset(size)
        inspection.verify_arrays(path, verifying.update)
    return {
        "kind": "file",
        "format": listing.format,
        "bytes": size,
        "checksums": listing.has_checksums,
        "arrays": [
            _array(x.name, x.shape, x.dtype, x.nbytes, stype=x.stype) for x in listing.arrays
        ],
    }


def _checkpoint(folder: Path, verifying: Progress | None) -> Summary:
    with StoredCheckpoint(folder) as stored:
        tensors, arrays = stored.tensors, []
        size = sum(x.rows * x.row_bytes for x in tensors.values())
        if verifying is not None:
            verifying.reset(size)
            for x in tensors.values():
                for chunk in x.chunks:
                    for start in range(0, end := chunk.rows * x.row_bytes, _CHECKED_AT_ONCE):
                        chunk.check(start, stop := min(start + _CHECKED_AT_ONCE, end))
                        verifying.update(stop - start)
        for name, x in sorted(tensors.items()):
            is_keyed = name.startswith("model.") and f"keys.{name.partition('.')[2]}" in tensors
            if not name.startswith("value:"):  # Those are parts of the header, such as step counts.
                keys = {"keys": x.rows} if is_keyed else {}
                arrays.append(_array(name, x.shape, x.dtype, x.rows * x.row_bytes, **keys))
        return {"kind": "checkpoint", "format": stored.format, "bytes": size, "arrays": arrays}


def _versions(folder: Path, verifying: Progress | None) -> list[Summary]:
    manifests, found, version = list_versions(folder), [], None
    if verifying is not None:
        verifying.reset(sum(x.size for x in {y for m in manifests for y in m.files}))
    for listed in manifests:
        try:
            if verifying is None:
                no_checksums = len(listed.files), 1
                version = Version(folder, listed, version, no_checksums)
            else:
                version = open_version(folder, listed.number, version, verifying.update)
        except ValueError:
            if listed in list_versions(folder):
                raise
            continue  # A publisher has removed this version meanwhile.
        arrays = []
        for (name, *_), width, height in listed.tables:
            table = version.tables[name]
            rows = len(table.keys()) if height is None else height
            size, keys = rows * table.form.row_bytes, {"keys": rows} if height is None else {}
            arrays.append(_array(name, (rows, width), table.form.name, size, **keys))
        arrays += [_array(k, x.shape, x.dtype.name, x.nbytes) for k, x in version.tensors.items()]
        size = sum(x.size for x in listed.files)
        found.append(
            {"kind": "published", "version": listed.number, "bytes": size, "arrays": arrays}
        )
    return found or _versions(folder, verifying)
