"""The interface that the backends' dense arrays share, and the functions that use only that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from rowsparse.dtypes import DType
from rowsparse.program.program import ADDRESS, PIECE, SCALAR, WITH_INDEX, Program


class Device(Protocol):
    """A device as PyTorch describes one, of which only the kind is used here."""

    @property
    def type(self) -> str:
        """The kind of device, such as "cpu" or "cuda"."""


class Flags(NamedTuple):
    """The part of `ndarray.flags` that a device's array has."""

    c_contiguous: bool
    carray: bool
    writeable: bool = True


class DeviceArray:
    """A backend's dense array that is not NumPy's.

    The layers above the backends use only the part of NumPy's interface that is declared here, with
    NumPy's meaning, and the NumPy functions that a subclass takes in `__array_function__`.
    """

    __slots__ = ()

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        dtype: DType

        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def nbytes(self) -> int: ...
        @property
        def device(self) -> Device: ...
        @property
        def flags(self) -> Flags: ...
        @property
        def T(self) -> Self: ...
        def setflags(self, write: bool) -> None: ...
        def tolist(self) -> Any: ...
        def item(self) -> float: ...
        def reshape(self, shape: tuple[int, ...]) -> Self: ...
        def ravel(self) -> Self: ...
        def transpose(self, axes: list[int]) -> Self: ...
        def astype(self, dtype: DType, order: str = "C") -> Self: ...
        def copy(self) -> Self: ...
        def any(self, axis: tuple[int, ...] | None = None) -> Self: ...
        def all(self) -> Self: ...
        def argmax(self) -> Self: ...
        def clip(self, low: int, high: int = ..., /) -> Self: ...
        def searchsorted(self, values: DenseArray, /) -> Self: ...
        def __len__(self) -> int: ...
        def __int__(self) -> int: ...
        def __float__(self) -> float: ...
        def __array__(self) -> np.ndarray: ...
        def __getitem__(self, key: Index) -> Self: ...
        def __setitem__(self, key: Index, value: DenseArray | float) -> None: ...
        def __abs__(self) -> Self: ...
        def __matmul__(self, other: DenseArray, /) -> Self: ...
        def __rtruediv__(self, other: float, /) -> Self: ...
        def _binary(self, other: DenseArray | float, /) -> Self: ...

        __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = __and__ = __or__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _binary  # type: ignore[assignment]


DenseArray: TypeAlias = np.ndarray | DeviceArray
_IndexPart: TypeAlias = int | slice | EllipsisType | list[int] | DenseArray | None
Index: TypeAlias = _IndexPart | tuple[_IndexPart, ...]
DENSE_ARRAYS = (np.ndarray, DeviceArray)  # for `isinstance`, which is slower with a union

_A = TypeVar("_A", bound=DenseArray)


def cut_into_pieces(
    addresses: Sequence[int], counts: Sequence[int], itemsize: int, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the arrays at `addresses`, of `counts` elements, into pieces of at most `most` elements.

    Returns each piece's address, the elements before each piece, and the pieces before each array.
    """
    places, sizes = np.array(addresses), np.array([0, *counts])
    starts = sizes.cumsum()
    if sizes.max() <= most:
        return places, starts, np.arange(len(sizes))
    pieces = -(-sizes // most)
    firsts = pieces.cumsum()
    array_of = np.repeat(np.arange(len(places)), pieces[1:])
    within = (np.arange(len(array_of)) - firsts[array_of]) * most
    return (
        places[array_of] + within * itemsize,
        np.append(starts[array_of] + within, starts[-1]),
        firsts,
    )


def run_on_copies(
    run: Callable[[list[Any]], None],
    arange: Callable[[int], _A],
    program: Program,
    operands: Sequence[Any],
    width: int,
) -> None:
    """Call `run` with contiguous copies of a program's strided operands, and copy the results back.

    Of an operand with an index array, only the rows that the index names are copied, unless they
    repeat so often that the whole array is smaller. `arange` is the backend's.
    """
    copies, results = list(operands), []
    for slot, (buffer, operand) in enumerate(zip(program.buffers, operands, strict=False)):
        if buffer.rows in (SCALAR, ADDRESS, PIECE):
            continue
        array, index = operand if buffer.rows in WITH_INDEX else (operand, None)
        if isinstance(array, int) or array.flags.c_contiguous:
            continue
        where: Index = ...
        if index is None:
            copy = copies[slot] = array.copy()
        elif array.size <= len(index) * (width if buffer.wide else 1):
            copy = array.copy()
            copies[slot] = copy, index
        else:
            met = index.clip(0)
            where = met if buffer.wide and width > 1 else np.unravel_index(met, array.shape)
            copy = array[where]
            copy = copy if copy.flags.c_contiguous else copy.copy()
            copies[slot] = copy, np.where(index < 0, -1, arange(len(index)))
        if slot in dict(program.stores):
            results.append((array, where, copy))
    run(copies)
    for array, where, copy in results:
        array[where] = copy


def patched_copies(block: bytes, first: int, places: list[int], changes: np.ndarray) -> bytes:
    """Return a copy of a block of int64 words for each row of `changes`, joined end to end.

    In each copy, the values of that row replace the words at `places`, which count from word
    `first`.
    """
    copies = np.empty((len(changes), len(block) // 8), np.int64)
    copies[:] = np.frombuffer(block, np.int64)
    copies[:, first:][:, places] = changes
    return copies.tobytes()
