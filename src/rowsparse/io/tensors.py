"""Reads and writes safetensors files without a second copy of any tensor."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from rowsparse.backends import cpu
from rowsparse.backends.cpu.memory import CACHE_LINE
from rowsparse.dtypes import as_dtype

MOST_HEADER_BYTES = 100_000_000  # The safetensors library refuses a longer header.
BLOCK = 1 << 21  # bytes. Linux can cache, and later map, a huge page only if one write fills it.

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
TYPE_CODES = {name: code for code, name in _DTYPES.items()}


def header_size(file: BufferedReader) -> int:
    """Read the length of the header, with which a file starts."""
    return int.from_bytes(file.read(8), "little")


class TensorFile:
    """An open safetensors file. The library's own reader would make two more copies of a tensor.

    Tensors are views of `mapped`, the file's bytes, if those are given.

    Attributes:
        metadata: The strings that the file's writer has added.
        entries: The header's entry for each tensor.
    """

    def __init__(
        self, file: BufferedReader, path: str | os.PathLike[str], mapped: np.ndarray | None
    ):
        with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
            size = header_size(file)
        self.entries = json.loads(file.read(size))
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}
        self._file, self._start, self._map = file, 8 + size, mapped

    def read(self, name: str) -> np.ndarray:
        """Return the named tensor. One that is not aligned in the file cannot be mapped."""
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"the tensor {name!r} has the unsupported type {entry['dtype']}")
        dtype, shape = as_dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
        first, stop = (self._start + offset for offset in entry["data_offsets"])
        if self._map is not None and not first % dtype.itemsize:
            return self._map[first:stop].view(dtype).reshape(shape)
        out = cpu.empty(shape, dtype)
        self._file.seek(first)
        if self._file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
            raise ValueError(f"the tensor {name!r} is truncated")
        return out


class Streamed(NamedTuple):
    """A tensor that is written piece by piece. The library's own writer needs all of it at once."""

    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Iterable[np.ndarray]

    @property
    def nbytes(self) -> int:
        """The size of the tensor."""
        return math.prod(self.shape) * self.dtype.itemsize


class Draft:
    """A safetensors file that is yet to be written.

    Attributes:
        size: The number of bytes that it will have.
    """

    def __init__(self, tensors: Mapping[str, Streamed], metadata: Mapping[str, str]):
        # In this order each tensor starts at a multiple of its element size, with no gaps.
        self._tensors = sorted(tensors.items(), key=lambda x: -math.gcd(x[1].nbytes, CACHE_LINE))
        header: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for name, x in self._tensors:
            span = end, (end := end + x.nbytes)
            header[name] = {
                "dtype": TYPE_CODES[x.dtype.name],
                "shape": x.shape,
                "data_offsets": span,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % CACHE_LINE)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + end

    def write(self, path: Path) -> list[int]:
        """Write the file through to the disk, and return its CRC-32 up to the end of each block.

        The last of those is the whole file's, and two neighbours check the block between them.
        """
        checksums = [0]
        with path.open("xb") as file:
            for block in self._blocks():
                checksums.append(zlib.crc32(block, checksums[-1]))
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
        return checksums[1:]

    def _blocks(self) -> Iterator[memoryview | bytearray]:
        """Yield the file's bytes in blocks of `BLOCK`, of which only the last may be shorter."""
        pending = bytearray()
        header = [np.frombuffer(self._header, np.uint8)]
        for piece in chain(header, *(x.pieces for _, x in self._tensors)):
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            while len(pending) + len(data) >= BLOCK:
                block, data = data[: BLOCK - len(pending)], data[BLOCK - len(pending) :]
                pending += block if pending else b""
                yield pending or block
                pending = bytearray()
            pending += data
        if pending:
            yield pending
