"""Reads and writes safetensors files without a second copy of any tensor."""

import importlib
import json
import math
import os
import threading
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
from rowsparse.dtypes import DType, as_dtype

MOST_HEADER_BYTES = 100_000_000  # The safetensors library refuses a longer header.
BLOCK = 1 << 21  # bytes. Linux can cache, and later map, a huge page only if one write fills it.

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
TYPE_CODES = {name: code for code, name in _DTYPES.items()}  # the types that we also write
TYPE_NAMES = {
    **_DTYPES,
    **{"C64": "complex64", "F4": "float4_e2m1fn"},
    **{"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2"},
    **{"F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu"},
}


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
            size = int.from_bytes(file.read(8), "little")
        self.entries = json.loads(file.read(size))
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}
        self._file, self._start, self._map = file, 8 + size, mapped
        self._position_lock = threading.Lock()

    def read(self, name: str) -> np.ndarray:
        """Return the named tensor. One that is not aligned in the file cannot be mapped."""
        if (out := self.mapped(name)) is not None:
            return out
        out = self.empty(name)
        data = bytes_of(out)
        if self.entries[name]["dtype"] != "F4":
            self.read_into(data, name, 0)
            return out
        # A byte of the file has two values, the first in its low bits.
        for first in range(0, len(data), BLOCK):
            piece = data[first : first + BLOCK]
            self.read_into(pairs := np.empty(len(piece) // 2, np.uint8), name, first // 2)
            piece[::2], piece[1::2] = pairs & 15, pairs >> 4
        return out

    def nbytes(self, name: str) -> int:
        """Return the size of a tensor in the file."""
        first, stop = self.entries[name]["data_offsets"]
        return stop - first

    def mapped(self, name: str) -> np.ndarray | None:
        """Return a tensor as a view of the mapped file, or None if it cannot be one."""
        entry, dtype = self.entries[name], self._dtype(name)
        first, stop = (self._start + offset for offset in entry["data_offsets"])
        if self._map is None or first % dtype.itemsize or entry["dtype"] == "F4":
            return None
        return self._map[first:stop].view(dtype).reshape(entry["shape"])

    def empty(self, name: str) -> np.ndarray:
        """Allocate an array with the shape and type of a tensor."""
        return cpu.empty(tuple(self.entries[name]["shape"]), self._dtype(name))

    def read_into(self, out: np.ndarray, name: str, first: int) -> None:
        """Fill `out` with a tensor's bytes from `first` on. Threads may call this at once."""
        place, left = self._start + self.entries[name]["data_offsets"][0] + first, out.data
        while left:
            if hasattr(os, "preadv"):  # macOS refuses to read 2 GiB at once.
                count = os.preadv(self._file.fileno(), [left[: 1 << 30]], place)
            else:
                with self._position_lock:
                    self._file.seek(place)
                    count = self._file.readinto(left)
            if not count:
                raise ValueError(f"the tensor {name!r} is truncated")
            place, left = place + count, left[count:]

    def _dtype(self, name: str) -> DType:
        code = self.entries[name]["dtype"]
        # The format does not say in which order values of six bits are packed.
        if code not in TYPE_NAMES or code.startswith("F6_"):
            raise ValueError(f"the tensor {name!r} has the unsupported type {code}")
        if code.startswith(("F4", "F8")):
            return np.dtype(getattr(importlib.import_module("ml_dtypes"), TYPE_NAMES[code]))
        return as_dtype(TYPE_NAMES[code])


def bytes_of(x: np.ndarray) -> np.ndarray:
    """View the bytes of a contiguous array."""
    return x.reshape(-1).view(np.uint8)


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
        header: The bytes with which it starts.
        names: The names of the tensors, in the order in which they follow.

    Raises:
        ValueError: If the safetensors library would not read the header.
    """

    def __init__(self, tensors: Mapping[str, Streamed], metadata: Mapping[str, str]):
        if "__metadata__" in tensors:
            raise ValueError("a tensor cannot have the name '__metadata__'")
        if not all(isinstance(x, str) for x in (*tensors, *metadata, *metadata.values())):
            raise ValueError("the names of tensors, and the metadata, must be strings")
        # In this order each tensor starts at a multiple of its element size, with no gaps.
        self._tensors = sorted(tensors.items(), key=lambda x: -math.gcd(x[1].nbytes, CACHE_LINE))
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        end = 0
        for name, x in self._tensors:
            span = end, (end := end + x.nbytes)
            header[name] = {
                "dtype": TYPE_CODES[x.dtype.name],
                "shape": x.shape,
                "data_offsets": span,
            }
        try:
            text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise ValueError(f"a name or the metadata is not valid Unicode: {near!r}") from None
        text += b" " * (-(8 + len(text)) % CACHE_LINE)
        if len(text) > MOST_HEADER_BYTES:
            raise ValueError(
                f"the names and metadata need a header of {len(text):,} bytes, and a safetensors "
                f"file allows {MOST_HEADER_BYTES:,}"
            )
        self.header = len(text).to_bytes(8, "little") + text
        self.names = [name for name, _ in self._tensors]
        self.size = len(self.header) + end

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
        header = [np.frombuffer(self.header, np.uint8)]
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
