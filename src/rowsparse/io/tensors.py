"""Reads the tensors of a safetensors file straight into their arrays, or maps them."""

import json
import os
from io import BufferedReader

import numpy as np
import safetensors

from rowsparse.backends import cpu
from rowsparse.backends.cpu.mapping import map_file
from rowsparse.dtypes import as_dtype

MOST_HEADER_BYTES = 100_000_000  # that safetensors reads

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def header_size(file: BufferedReader) -> int:
    """Read the length of the header, with which a file starts."""
    return int.from_bytes(file.read(8), "little")


class TensorFile:
    """An open safetensors file. The library's own reader would make two more copies of a tensor.

    Attributes:
        metadata: The strings that the file's writer has added.
        entries: The header's entry for each tensor.
    """

    def __init__(self, file: BufferedReader, path: str | os.PathLike[str], mmap: bool):
        with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
            size = header_size(file)
        self.entries = json.loads(file.read(size))
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}
        self._file, self._start, self._map = file, 8 + size, map_file(file) if mmap else None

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
