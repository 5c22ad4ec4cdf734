"""The files of a PyTorch job's checkpoint, read with no PyTorch. See docs/checkpoints.md.

Each rank writes one safetensors file, and then an index that names them is renamed into place.
Savers take turns under a lock. A reader takes none: it opens all files before it uses any, and
starts again if a saver has replaced them meanwhile.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors

from rowsparse.io import first_checkpoints
from rowsparse.io.atomic import commit_file
from rowsparse.io.paths import is_token, not_shared
from rowsparse.io.stored_tensors import Chunk, StoredTensor
from rowsparse.io.tensors import BLOCK, TYPE_NAMES, TensorFile

FORMAT, INDEX = 2, "rowsparse-checkpoint.json"

_OUR_FILES = re.compile(r"checkpoint-(\w+)(-\d+\.safetensors|\.json)")
_START = '{{"crc32": "{:08x}", '  # of the index. That checksum covers all that follows.


class DataFile(NamedTuple):
    """One rank's file, as the index records it."""

    name: str
    size: int
    checksums: Sequence[int]  # the CRC-32 up to the end of each block


def file_name(token: str, rank: int) -> str:
    """Return the name of a rank's file in the save that has this token."""
    return f"checkpoint-{token}-{rank}.safetensors"


class _Heads(NamedTuple):
    """The contents of a folder's index and of format 1's `.metadata`, where those exist."""

    index_file: bytes | None
    metadata: bytes | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        found: dict[str, bytes] = {}
        for name in (names := (INDEX, first_checkpoints.METADATA)):
            with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                found[name] = (folder / name).read_bytes()
        return cls(*map(found.get, names))

    def is_damaged(self) -> bool:
        """Return whether there is an index that fails its checksum."""
        if (data := self.index_file) is None:
            return False
        return not data.startswith(
            _START.format(zlib.crc32(data[len(_START.format(0)) :])).encode()
        )

    def current_index(self, folder: Path) -> dict[str, Any] | None:
        """Return the parsed index, or None if there is none or format 1 has been saved over it."""
        if self.is_damaged():
            raise ValueError(f"{folder / INDEX} is damaged: its checksum is wrong")
        if self.index_file is None:
            return None
        if (index := json.loads(self.index_file)).get("format") != FORMAT:
            raise ValueError(f"the checkpoint in {folder} is from a later release of rowsparse")
        is_newest = first_checkpoints.identity_of(self.metadata) in (None, index["replaces"])
        return index if is_newest else None


def holds_checkpoint(folder: Path) -> bool:
    """Return whether a folder has a checkpoint of either format, even a damaged one."""
    is_first = (folder / first_checkpoints.METADATA).is_file() and any(folder.glob("parts-*"))
    return is_first or (folder / INDEX).exists()


# Writing. The caller of these holds the folder's lock.


def _our_files(folder: Path) -> list[Path]:
    return [x for x in folder.iterdir() if (m := _OUR_FILES.fullmatch(x.name)) and is_token(m[1])]


def remove_unused(folder: Path) -> None:
    """Remove replaced checkpoints, and what killed saves have left.

    Raises:
        ValueError: If the folder has an index that this release must not replace.
    """
    if (heads := _Heads.of(folder)).is_damaged():
        if not _our_files(folder):
            raise ValueError(f"{folder / INDEX} is not from save_checkpoint; choose another folder")
        return  # Someone may still want to rescue its files, so they stay until it is replaced.
    index, metadata = heads.current_index(folder), heads.metadata
    if index and first_checkpoints.identity_of(metadata):
        (folder / first_checkpoints.METADATA).unlink()
        metadata = None
    first_checkpoints.remove_unused(folder, metadata)
    used = {x["name"] for x in index["files"]} if index else set()
    for path in _our_files(folder):
        if path.name not in used:
            with suppress(OSError):  # Windows keeps a file while a reader has it open.
                path.unlink()


def commit(
    folder: Path, token: str, files: Sequence[DataFile], types: Mapping[str, str], header: Any
) -> None:
    """Make files that have been written the folder's checkpoint, in one step.

    `types` has the true type of each tensor that is stored as bytes, since safetensors lacks it.
    """
    if not all((folder / x.name).exists() for x in files):
        raise not_shared(folder)
    fields = {
        "format": FORMAT,
        "replaces": first_checkpoints.identity_of(_Heads.of(folder).metadata),
        "files": [x._asdict() for x in files],
        "types": types,
        "header": header,
    }
    rest = json.dumps(fields, allow_nan=False).encode().removeprefix(b"{")
    data = _START.format(zlib.crc32(rest)).encode() + rest
    commit_file(folder / INDEX, folder / f"checkpoint-{token}.json", data)


# Reading


class _CheckedFile:
    """An open file of which no byte is read before its block has passed its checksum."""

    def __init__(self, file: BufferedReader, path: Path, described: DataFile):
        self._file, self._path, self._size = file, path, described.size
        self._checksums, self._passed = [0, *described.checksums], set[int]()
        if (size := os.fstat(file.fileno()).st_size) != self._size:
            raise ValueError(f"{path} is damaged: it has {size:,} bytes, not {self._size:,}")

    def check(self, start: int, stop: int) -> None:
        blocks = [k for k in range(start // BLOCK, -(-stop // BLOCK)) if k not in self._passed]
        scratch = memoryview(bytearray(min(BLOCK, self._size) if blocks else 0))
        for k in blocks:
            self._fill(k * BLOCK, block := scratch[: self._size - k * BLOCK])
            if zlib.crc32(block, self._checksums[k]) != self._checksums[k + 1]:
                raise ValueError(f"{self._path} is damaged: its checksum is wrong")
            self._passed.add(k)

    def _fill(self, start: int, out: memoryview) -> None:
        self._file.seek(start)
        if self._file.readinto(out) != len(out):
            raise ValueError(f"{self._path} is damaged: it has been cut short")

    def tensors(self) -> dict[str, tuple[Any, int, int]]:
        """Return the header's entry for each tensor, with the offset and number of its bytes."""
        self.check(0, 8)
        self._fill(0, length := memoryview(bytearray(8)))
        self.check(0, start := min(8 + int.from_bytes(length, "little"), self._size))
        self._file.seek(0)
        found = {}
        for name, x in TensorFile(self._file, self._path, None).entries.items():
            first, stop = x["data_offsets"]
            found[name] = x, start + first, stop - first
        return found

    def chunk(self, first: int, rows: int, offset: int) -> Chunk:
        def read(start: int, out: memoryview) -> None:
            self.check(offset + start, offset + start + len(out))
            self._fill(offset + start, out)

        return Chunk(first, rows, lambda a, b: self.check(offset + a, offset + b), read)


class StoredCheckpoint(ExitStack):
    """An open checkpoint, which stays readable until it is closed, even if it is saved over.

    Attributes:
        format: The number of its format.
        identity: What tells it from other checkpoints.
        header: What was saved beside the tensors: parsed JSON, or in format 1 a `torch.save` file.
        tensors: Its tensors by name.

    Raises:
        ValueError: If the folder holds no checkpoint that this release can read.
    """

    def __init__(self, folder: Path):
        super().__init__()
        heads = _Heads.of(folder)
        while True:
            try:
                self._open(folder, heads)
                return
            except BaseException as error:
                self.close()
                if not isinstance(error, ValueError) or heads == (heads := _Heads.of(folder)):
                    raise

    def _open(self, folder: Path, heads: _Heads) -> None:
        self.header: Any
        if index := heads.current_index(folder):
            self.format, self.identity, self.header = FORMAT, index["crc32"], index["header"]
            self.tensors: dict[str, StoredTensor] = {}
            for x in index["files"]:
                self._add(folder, DataFile(**x), index["types"])
        elif heads.metadata is None:
            raise ValueError(f"there is no checkpoint in {folder}")
        elif identity := first_checkpoints.identity_of(heads.metadata):
            self.format, self.identity = 1, identity
            self.header, self.tensors = first_checkpoints.open_checkpoint(folder, heads.metadata)
        else:
            raise ValueError(
                f"{folder / first_checkpoints.METADATA} is damaged, or is not from "
                "save_checkpoint; load a folder of torch.distributed.checkpoint with that"
            )

    def _add(self, folder: Path, described: DataFile, types: Mapping[str, str]) -> None:
        """Open one rank's file, and put its rows of each tensor after those of the lower ranks."""
        path = folder / described.name
        if not _OUR_FILES.fullmatch(described.name):
            raise ValueError(f"{folder / INDEX} is damaged: it names {described.name!r}")
        try:
            file = _CheckedFile(self.enter_context(path.open("rb")), path, described)
            entries = file.tensors()
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is missing or damaged: {error}") from None
        for name, (entry, offset, size) in entries.items():
            shape = tuple(entry["shape"][: -1 if name in types else None])
            dtype, rows = types.get(name) or TYPE_NAMES[entry["dtype"]], math.prod(shape[:1])
            old = self.tensors.get(name, StoredTensor(dtype, (0, *shape[1:]), 0, []))
            if (old.dtype, old.shape[1:]) != (dtype, shape[1:]):
                raise ValueError(f"{path} is damaged: its {name!r} does not fit the other ranks'")
            chunks = [*old.chunks, file.chunk(old.rows, rows, offset)]
            whole = (old.rows + rows, *shape[1:])[: len(shape)]
            row_bytes = size // rows if rows else old.row_bytes
            self.tensors[name] = StoredTensor(dtype, whole, row_bytes, chunks)
