"""Reads and removes checkpoints of format 1, which were folders of `torch.distributed.checkpoint`.

Their `.metadata` is a pickle, followed by its CRC-32. It says where in the files of a subfolder
`parts-*` each piece of a tensor lies, as a zip archive from `torch.save`. Nothing that the pickle
names is imported or called, and a tensor's bytes are taken straight from its archive.
"""

import io
import math
import pickle
import re
import struct
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rowsparse.backends.cpu.mapping import map_read_only, release_pages
from rowsparse.io.stored_tensors import Chunk, StoredTensor

METADATA, _HEADER = ".metadata", "rowsparse"
_PARTS = re.compile(r"parts-[0-9a-f]{16}")
_IN_PARTS = re.compile(r"__\d+_\d+_\d+\.distcp|\.metadata(\.tmp)?")
# Any other entry could make `torch.load` take an archive for TorchScript, and run that.
_IN_ARCHIVE = re.compile(r"archive/(data\.pkl|data/\d+|byteorder|version)")
_DTYPE = re.compile(r"bool|(?:b?float|u?int|complex)(\d+)(_e\dm\d\w*)?")
_RECORDS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem) \w+|torch\.serialization _get_layout"
    r"|pathlib(\._local)? \w*Path"
)


def identity_of(metadata: bytes | None) -> str | None:
    """Return the checksum of a `.metadata` file, or None unless it is whole and is one of ours."""
    if metadata and zlib.crc32(metadata[:-4]).to_bytes(4, "little") == metadata[-4:]:
        return metadata[-4:].hex()
    return None


class _Unpickler(pickle.Unpickler):
    """Gives inert records in place of PyTorch's objects, and refuses all other names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or _DTYPE.fullmatch(name)):
            return tuple if name == "Size" else name
        if not _RECORDS.fullmatch(f"{module} {name}"):
            raise ValueError(f"it names {module}.{name}, which no checkpoint of ours does")

        class Record:
            def __init__(self, *args: object):
                pass

            def __setstate__(self, state: object) -> None:
                self.state = state

        return Record


class _Archive(io.RawIOBase):
    """One result of `torch.save` within a mapped file."""

    def __init__(self, data: np.ndarray, path: Path):
        self._data, self._path, self._position = data, path, 0
        self._storage: np.ndarray | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, len(self._data))[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        found = self._data[self._position :][: None if size < 0 else size].tobytes()
        self._position += len(found)
        return found

    def repacked(self) -> bytes:
        """Return an archive of the checked entries, without the attributes that no sum covers."""
        with zipfile.ZipFile(self) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
            if min(len(old.infolist()), 0xFFFF) != struct.unpack("<H", self._data[-12:-10].data)[0]:
                raise ValueError("an archive lacks entries")
            for entry in old.infolist():
                data = old.read(entry)
                if _IN_ARCHIVE.fullmatch(entry.filename):
                    new.writestr(entry.filename, data)
        return out.getvalue()

    def storage(self, size: int) -> np.ndarray:
        """Return the `size` bytes of the archive's one tensor, after checking them."""
        if self._storage is None:
            try:
                entry = zipfile.ZipFile(self).getinfo("archive/data/0")
                lengths = struct.unpack_from("<HH", self._data.data, entry.header_offset + 26)
                data = self._data[entry.header_offset + 30 + sum(lengths) :][:size]
                if len(data) != size or zlib.crc32(data.data) != entry.CRC:
                    raise ValueError("its checksum is wrong")
            except Exception as error:  # of which `zipfile` has many kinds
                raise ValueError(f"{self._path} is damaged: {error}") from None
            self._storage = data
        return self._storage

    def chunk(self, first: int, rows: int, size: int) -> Chunk:
        """Return the archive's tensor as some rows of a larger one."""

        def check(start: int, stop: int) -> None:
            self.storage(size)
            self._release()

        def read(start: int, out: memoryview) -> None:
            out[:] = self.storage(size)[start : start + len(out)].data
            self._release()

        return Chunk(first, rows, check, read)

    def _release(self) -> None:
        assert isinstance(self._data.base, np.ndarray)
        release_pages(self._data.base)


def open_checkpoint(folder: Path, metadata: bytes) -> tuple[bytes, dict[str, StoredTensor]]:
    """Return a checkpoint's header as an archive for `torch.load`, and its tensors by name.

    The files are mapped, and so stay readable if a later save removes them.

    Raises:
        ValueError: If a file is missing or damaged.
    """
    path, maps, archives, tensors = folder / METADATA, {}, {}, {}
    try:
        described = _Unpickler(io.BytesIO(metadata)).load().state
        for index, place in described["storage_data"].items():
            parts, name = place.state["relative_path"].split("/")
            if not (_PARTS.fullmatch(parts) and _IN_PARTS.fullmatch(name)):
                raise ValueError(f"it names the file {parts}/{name}")
            if (path := folder / parts / name) not in maps:
                with path.open("rb") as file:
                    maps[path] = map_read_only(file, path.stat().st_size)
            data = maps[path][place.state["offset"] :][: place.state["length"]]
            archives[index.state["fqn"], index.state.get("offset")] = _Archive(data, path)
        path = archives[_HEADER, None]._path
        header, path = archives[_HEADER, None].repacked(), folder / METADATA
        for name, x in described["state_dict_metadata"].items():
            if name != _HEADER:
                tensors[name] = _tensor(name, x.state, archives)
    except PermissionError:
        raise
    except Exception as error:  # A pickle and a zip archive can fail in many ways.
        raise ValueError(f"{path} is missing or damaged: {error}") from None
    return header, tensors


def _tensor(name: str, described: Any, archives: dict[Any, _Archive]) -> StoredTensor:
    dtype, shape = described["properties"].state[0], described["size"]
    bits: Any = _DTYPE.fullmatch(dtype)
    row_bytes, chunks, first = math.prod(shape[1:]) * -(-int(bits[1] or 8) // 8), [], 0
    for offsets, sizes in sorted(
        (x.state["offsets"], x.state["sizes"]) for x in described["chunks"]
    ):
        if offsets[:1] != (first,)[: len(shape)]:
            raise ValueError(f"{name!r} has a gap")
        rows = math.prod(sizes[:1])
        chunks.append(archives[name, offsets].chunk(first, rows, rows * row_bytes))
        first += rows
    if first != math.prod(shape[:1]):
        raise ValueError(f"{name!r} lacks rows")
    return StoredTensor(dtype, shape, row_bytes, chunks)


def remove_unused(folder: Path, metadata: bytes | None) -> None:
    """Remove our files from the subfolders that `metadata` does not name, and then those."""
    for parts in folder.glob("parts-*"):
        if _PARTS.fullmatch(parts.name) and parts.name.encode() not in (metadata or b""):
            with suppress(OSError):  # as when a user has put other files there
                for path in parts.iterdir():
                    if _IN_PARTS.fullmatch(path.name):
                        path.unlink()
                parts.rmdir()
