"""Reads and writes MXNet's `.params` files. docs/mxnet.md gives the format."""

import math
import os
import struct
from collections.abc import Callable, Sequence
from io import BufferedReader
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, STORAGE_TYPES, Shape
from rowsparse.backends import cpu
from rowsparse.backends.cpu.mapping import map_file
from rowsparse.dtypes import BOOL, INT64, DType, as_dtype
from rowsparse.io.atomic import replacing
from rowsparse.io.formats import refuse_other_formats
from rowsparse.io.paths import local_path

MAGIC = struct.pack("<QQ", 0x112, 0)
# The numbers that start an array in each version. Before version 1, its rank came first.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = (  # in the order of their codes
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64"),
    *("bool", "int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_INDEX_ARRAYS = {DENSE: (), ROW_SPARSE: ("indices",), CSR: ("indptr", "indices")}
_MAX_DIMENSIONS = 32

_T = TypeVar("_T")


class Header(NamedTuple):
    """What a file says of an array before its values.

    Attributes:
        parts: The type and shape of the values, and then of each array of indices.
    """

    stype: str
    shape: Shape
    parts: list[tuple[DType, Shape]]

    @property
    def nbytes(self) -> int:
        """The size of the values and indices in the file."""
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in self.parts)


class _Reader:
    """Reads the little-endian fields of a file in order.

    Every size is checked against the bytes that are `left` before anything is allocated. The
    argument `what` names a field in error messages.
    """

    def __init__(self, file: BufferedReader, mmap: bool):
        self._map = map_file(file) if mmap else None
        self._file, self.left = file, os.fstat(file.fileno()).st_size

    def _claim(self, size: int, what: str) -> None:
        """Count `size` bytes as read, or raise `ValueError` if the file does not have them."""
        if size > self.left:
            raise ValueError(
                f"it is truncated: {what} needs {size} bytes, and {self.left} are left"
            )
        self.left -= size

    def raw(self, size: int, what: str) -> bytes:
        self._claim(size, what)
        return self._file.read(size)

    def number(self, code: str, what: str) -> int:
        """Read one integer with the `struct` format `code`."""
        return struct.unpack(f"<{code}", self.raw(struct.calcsize(f"<{code}"), what))[0]

    def count(self, what: str) -> int:
        """Read the length of a list, each of whose items takes at least four bytes."""
        count = self.number("Q", f"the number of {what}")
        if 4 * count > self.left:
            raise ValueError(f"it is truncated: {count} {what} cannot fit in {self.left} bytes")
        return count

    def choice(self, among: Sequence[str], what: str) -> str:
        """Read an index into `among`, and return the name at that index."""
        code = self.number("i", f"a {what}")
        if not 0 <= code < len(among):
            raise ValueError(f"{code} is not the code of a {what}")
        return among[code]

    def shape(self, ndim: int | None = None, code: str = "q") -> Shape:
        """Read a shape's rank, unless `ndim` gives it, and then its sizes in the format `code`."""
        ndim = self.number("i", "a shape") if ndim is None else ndim
        if not 0 <= ndim <= _MAX_DIMENSIONS:
            raise ValueError(f"a shape has {ndim} dimensions")
        shape = tuple(self.number(code, "a shape") for _ in range(ndim))
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative size")
        return shape

    def dtype(self) -> DType:
        return as_dtype(self.choice(_DTYPES, "dtype"))

    def values(self, dtype: DType, shape: Shape) -> np.ndarray:
        """Read the elements of a dense array. Any byte but zero is a true bool."""
        self._claim(math.prod(shape) * dtype.itemsize, f"{dtype} of shape {shape}")
        if (
            self._map is not None
            and dtype != BOOL
            and not (first := self._file.tell()) % dtype.itemsize
        ):
            stop = self._file.seek(first + math.prod(shape) * dtype.itemsize)
            return self._map[first:stop].view(dtype).reshape(shape)
        out = cpu.empty(shape, dtype)
        if self._file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
            raise ValueError("it was truncated while it was read")
        return np.asarray(out.view(np.uint8) != 0) if dtype == BOOL else out

    def header(self) -> Header | None:
        """Read the start of an array of any version, or return None for a placeholder."""
        version = self.number("I", "an array")
        stype = self.choice(STORAGE_TYPES, "storage type") if version in (_V2, _V3) else DENSE
        stored = None if stype == DENSE else self.shape()
        shape = self.shape() if version in (_V1, _V2, _V3) else self.shape(version, "I")
        if not shape and version != _V3:
            return None
        self.raw(8, "a device")
        dtype = self.dtype()
        layouts = [(self.dtype(), self.shape()) for _ in _INDEX_ARRAYS[stype]]
        return Header(stype, shape, [(dtype, shape if stored is None else stored), *layouts])

    def skip(self, header: Header) -> Header:
        """Pass over the values and indices that follow a header, and return the header."""
        self._claim(header.nbytes, f"an array of shape {header.shape}")
        self._file.seek(header.nbytes, os.SEEK_CUR)
        return header

    def array(self, header: Header) -> ConcreteArray:
        """Read the values and indices that follow a header."""
        stype, shape, parts = header
        data, *indices = (self.values(*part) for part in parts)
        if stype != CSR:
            return RowSparseArray(data, indices[0], shape) if indices else data
        indptr, columns = indices
        if not data.ndim == indptr.ndim == columns.ndim == 1:
            raise ValueError("the parts of a csr array must have one dimension")
        used = slice(int(indptr[-1]) if indptr.size else 0)  # MXNet can leave room to spare
        indptr = indptr if indptr.size else np.zeros(shape[0] + 1, INT64)  # as for some zeros
        return CSRArray(data[used], columns[used], indptr, shape)


def is_params(path: os.PathLike[str]) -> bool:
    """Return whether a file starts as MXNet's do."""
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def by_name(arrays: list[_T] | dict[str, _T]) -> dict[str, _T]:
    """Return the arrays of a file as a dict, with the keys "0", "1" and so on if they have none."""
    return arrays if isinstance(arrays, dict) else {str(k): x for k, x in enumerate(arrays)}


def read(
    path: str | os.PathLike[str], mmap: bool = False
) -> list[ConcreteArray | None] | dict[str, ConcreteArray | None]:
    """Return the arrays of a file, as a dict if they have names and as a list otherwise.

    A placeholder for no array is None. A damaged file raises `ValueError`.
    """
    return _read(path, mmap, _Reader.array)


def read_headers(path: str | os.PathLike[str]) -> list[Header | None] | dict[str, Header | None]:
    """Return what `read` does with each array's header in its place, and read no values."""
    return _read(path, False, _Reader.skip)


def _read(
    path: str | os.PathLike[str], mmap: bool, take: Callable[[_Reader, Header], _T]
) -> list[_T | None] | dict[str, _T | None]:
    with open(local_path(path, "fname"), "rb") as file:
        reader, place = _Reader(file, mmap), ""
        try:
            refuse_other_formats(file)
            if reader.raw(len(MAGIC), "the header") != MAGIC:
                raise ValueError("it does not start as MXNet's files do")
            arrays = []
            for k in range(reader.count("arrays")):
                place = f" (in array {k})"
                arrays.append(take(reader, header) if (header := reader.header()) else None)
            place = " (among the names)"
            names = [
                reader.raw(reader.number("Q", "a name"), "a name").decode()
                for _ in range(reader.count("names"))
            ]
            if names and not len(names) == len(set(names)) == len(arrays):
                raise ValueError(
                    f"it has {len(arrays)} arrays, but {len(set(names))} distinct names"
                )
            if reader.left:
                raise ValueError(f"{reader.left} bytes follow its end")
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise ValueError(f"{path} cannot be loaded: {error}{place}") from None
    return dict(zip(names, arrays, strict=True)) if names else arrays


def _write_array(file: BinaryIO, x: ConcreteArray) -> None:
    """Write one array that is in host memory. Only version 3 can hold one of no dimensions."""

    def shape(sizes: Shape) -> None:
        file.write(struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes))

    stype = getattr(x, "stype", DENSE)
    data = np.asarray(x._data if isinstance(x, SparseArray) else x)
    indices = [getattr(x, name) for name in _INDEX_ARRAYS[stype]]
    file.write(struct.pack("<Ii", _V2 if x.shape else _V3, STORAGE_TYPES.index(stype)))
    if indices:
        shape(data.shape)
    shape(x.shape)
    file.write(struct.pack("<iii", 1, 0, _DTYPES.index(x.dtype.name)))
    for part in indices:
        file.write(struct.pack("<i", _DTYPES.index(INT64.name)))
        shape(part.shape)
    for part in (data, *indices):
        file.write(part.ravel().view(np.uint8).data)


def write(
    path: str | os.PathLike[str], arrays: Sequence[ConcreteArray], names: Sequence[str]
) -> None:
    """Write `arrays` to a file, replacing it atomically. `names` is empty or has one for each."""
    with replacing(local_path(path, "fname")) as draft, draft.open("xb") as file:
        file.write(MAGIC + struct.pack("<Q", len(arrays)))
        for x in arrays:
            _write_array(file, x)
        file.write(struct.pack("<Q", len(names)))
        for name in map(str.encode, names):
            file.write(struct.pack("<Q", len(name)) + name)
