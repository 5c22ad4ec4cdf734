"""The arrays of a `Recorder`, which have a shape and a place in memory but no values yet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.memory import device
from rowsparse.backends.dense import DeviceArray, Flags
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.program.expr import Expr, load, where
from rowsparse.program.program import EACH, INDEXED, SCALAR, Buffer, Program, build
from rowsparse.sizes import Size, Variable


class NotRecordableError(Exception):
    """Some work needs the values of arrays, or something else that only Python can give it."""


class RecordedFloat(NamedTuple):
    """A Python float that each replay is given. `word` holds its bits."""

    word: Size


def _same(x: Expr) -> Expr:
    return x


def _at_least(x: Expr, low: Expr) -> Expr:
    return where(x < low, low, x)


def _divides(x: Expr, numerator: Expr) -> Expr:
    return numerator / x


@cache
def _program(formula: Callable[..., Expr], dtype: DType, *inputs: Buffer) -> Program:
    value = formula(*(load(k, x.dtype) for k, x in enumerate(inputs)))
    return build([*inputs, Buffer(dtype)], {len(inputs): value})


class RecordedArray(DeviceArray):
    """A contiguous array, at `offset` elements after the address `memory`, on `recorder`.

    It has the little of NumPy's interface that the launches of a training step use. Anything else
    raises, so that the launch is left to Python.
    """

    __slots__ = ("_recorder", "dtype", "memory", "offset", "shape")

    device, flags = device, Flags(c_contiguous=True, carray=True)
    __array_ufunc__ = None
    __hash__ = DeviceArray.__hash__

    def __init__(self, recorder: Any, memory: Variable, shape: Any, dtype: DType, offset: Any = 0):
        self._recorder, self.memory, self.offset = recorder, memory, offset
        self.shape: tuple[Any, ...] = tuple(shape)
        self.dtype = dtype

    @property
    def address(self) -> Size:
        """Where the first element is."""
        return Size.of(self.memory) + self.offset * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise NotRecordableError

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = _refuse

    def __len__(self) -> int:
        return self._refuse() if isinstance(self.shape[0], Size) else self.shape[0]

    def setflags(self, write: bool) -> None:
        pass

    def reshape(self, shape: tuple[int, ...]) -> RecordedArray:
        known = math.prod(n for n in shape if isinstance(n, Size) or n >= 0)
        full = [n if isinstance(n, Size) or n >= 0 else self.size // known for n in shape]
        if math.prod(full) != self.size:
            self._refuse()
        return RecordedArray(self._recorder, self.memory, full, self.dtype, self.offset)

    def ravel(self) -> RecordedArray:
        return self.reshape((self.size,))

    def _map(self, formula: Callable[..., Expr], dtype: DType, *others: Any) -> RecordedArray:
        """Apply a formula to this array, and to numbers or arrays of its shape and type."""
        buffers = [Buffer(self.dtype)]
        for x in others:
            is_number = type(x) is int and self.dtype in (INT64, FLOAT64)
            if not (is_number or (x.shape, x.dtype) == (self.shape, self.dtype)):
                self._refuse()
            buffers.append(Buffer(self.dtype, SCALAR if is_number else EACH, not is_number))
        out = self._recorder.empty(self.shape, dtype)
        self._recorder.run(_program(formula, dtype, *buffers), [self, *others, out], self.size, 1)
        return out

    def copy(self) -> RecordedArray:
        out = self._recorder.empty(self.shape, self.dtype)
        self._recorder.emit(records.COPY, self.address, self.nbytes, out.address)
        return out

    def astype(self, dtype: DType, order: str = "C") -> RecordedArray:
        if dtype == self.dtype:
            return self.copy()
        is_widened = self.dtype.kind in "iu" and dtype in (INT64, FLOAT64)
        return self._map(_same, dtype) if is_widened else self._refuse()

    def clip(self, low: int) -> RecordedArray:  # type: ignore[override]
        return self._map(_at_least, self.dtype, low)

    def __sub__(self, other: Any) -> RecordedArray:
        return self._map(operator.sub, INT64, other) if self.dtype == INT64 else self._refuse()

    def __rtruediv__(self, other: Any) -> RecordedArray:
        return self._map(_divides, FLOAT64, other) if self.dtype == FLOAT64 else self._refuse()

    def at(self, places: RecordedArray) -> RecordedArray:
        """Return the rows at `places`, which are trusted to be in range."""
        out = self._recorder.empty((*places.shape, *self.shape[1:]), self.dtype)
        program = _program(_same, self.dtype, Buffer(self.dtype, INDEXED))
        self._recorder.run(program, [(self, places), out], places.size, math.prod(self.shape[1:]))
        return out

    def __getitem__(self, key: Any) -> Any:
        recorder, (length, *row) = self._recorder, self.shape
        if isinstance(key, RecordedArray) and key.dtype == INT64:
            recorder.refuse_if(recorder.outside(key, length))
            return self.at(key)
        if type(key) is int and self.dtype == INT64 and not row and 0 <= key < length:
            return recorder.emit(records.LOAD, self[key:].address)
        if not isinstance(key, slice) or key.step is not None:
            self._refuse()
        first, stop = (
            default if n is None else n + length if n < 0 else n
            for n, default in ((key.start, 0), (key.stop, length))
        )
        if not 0 <= first <= stop <= length:
            self._refuse()
        offset = self.offset + first * math.prod(row)
        return RecordedArray(recorder, self.memory, (stop - first, *row), self.dtype, offset)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.append or options or self.dtype != INT64 or args[0] is not self:
            self._refuse()
        if not isinstance(args[1], Size | int):
            self._refuse()
        out = self._recorder.empty((self.size + 1,), INT64)
        self._recorder.emit(records.COPY, self.address, self.nbytes, out.address)
        self._recorder.emit(records.STORE, out.address + self.nbytes, args[1])
        return out
