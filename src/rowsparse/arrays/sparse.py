"""The base class of row-sparse and CSR arrays."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from rowsparse.arrays import hooks
from rowsparse.arrays.base import ArrayLike, BaseArray, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.types import ArrayType, ShapeLike
from rowsparse.backends.cpu.layouts import narrowed
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT32, HALVES

_PLAIN = {np.ndarray, tuple, list, int}  # a constructor's arguments that are no tensor or tracer
_KIND = attrgetter("stype", "shape", "_type.dtype")
_HOME = attrgetter("dtype.__class__", "device")  # PyTorch's element types have their own class.


class SparseArray(BaseArray):
    """An array that is made of stored values and a pattern, which says where they lie."""

    __slots__ = ("__weakref__", "_data", "_is_exposed", "_pattern", "_pending", "_type")
    _data: DenseArray
    _pattern: Pattern
    _is_exposed: bool  # set once a user has asked for `data`, and unset before
    _why_no_numpy_array = "does not become dense implicitly; call .todense()"
    # While `accumulate=True` has put off a sum, `_data` and `_pattern` are unset. This sets them.
    _pending: Callable[["SparseArray"], None] | None

    if not TYPE_CHECKING:  # A type checker would take every misspelt attribute for valid.

        def __getattr__(self, name: str) -> Any:
            """Finish a sum that was put off, when the values or the pattern are first read."""
            if name in ("_data", "_pattern") and (finish := self._pending):
                finish(self)
            return object.__getattribute__(self, name)

    def __new__(cls, *parts: ArrayLike | ShapeLike, **named: ArrayLike | ShapeLike) -> Self:
        given = (*parts, *named.values()) if named else parts
        kinds = set(map(type, given))
        if kinds <= _PLAIN:
            return object.__new__(cls)
        if any(issubclass(k, BaseArray) and not issubclass(k, SparseArray) for k in kinds):
            # The result is a tracer, so Python does not call `__init__` on it.
            return cls._traced(*parts, **named)  # type: ignore[attr-defined]
        return object.__new__(hooks.class_for(cls, given))

    @classmethod
    def _of(cls, data: DenseArray, pattern: Pattern, type: ArrayType) -> Self:
        """Build an array from valid parts, without checks or copies."""
        self = object.__new__(cls)
        self._data, self._pattern, self._type = data, pattern, type
        return self

    @property
    def data(self) -> Result:
        """The stored values. They may be changed in place."""
        self._is_exposed = True
        return self._data

    @data.setter
    def data(self, data: Result) -> None:
        if data is not self._data:  # `x.data *= 2` assigns the same array
            raise AttributeError("data cannot be replaced; write into it with x.data[...] = values")

    @property
    def indices(self) -> Result:
        """The read-only int64 id of each stored row, or for CSR the column of each value."""
        # This is a NumPy array: the subclass that holds tensors overrides the property.
        return self._pattern.indices.view()  # type: ignore[union-attr]

    @property
    def device(self) -> Any:
        """The device that holds the stored values."""
        return self._data.device

    @property
    def nnz(self) -> int:
        """The number of stored values, stored zeros included."""
        return math.prod(self._data.shape)

    def __getitem__(self, key: Any) -> Result:
        """Index as NumPy does. Rows that a slice or a vector of ids picks keep the storage."""
        return hooks.OVERLOADS["getitem"](self, key)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the stored values and their indices take."""
        parts = self._data, self._pattern.indices, self._pattern.indptr
        return sum(part.nbytes for part in parts if part is not None)

    def _scipy_data(self) -> DenseArray:
        """Return a copy of the values in an element type that SciPy supports."""
        return self._data.astype(FLOAT32 if self.dtype in HALVES else self.dtype, "C")

    def _scipy_indices(self, *parts: Any) -> list[Any]:
        """Return copies of index arrays, in int32 if that holds every size of this array."""
        fits = max(self._data.size, *self.shape) < 2**31
        return [narrowed(part) if fits else part.copy() for part in parts]

    def __repr__(self) -> str:
        name = "RowSparseArray" if self.stype == "row_sparse" else "CSRArray"
        return f"{name}(shape={self.shape}, dtype={self.dtype}, stored={len(self._data)})"

    def __bool__(self) -> NoReturn:
        raise ValueError(f"the truth value of {self!r} is ambiguous")

    def _stored_values(self) -> DenseArray:
        """Return the values as they lie in memory, which for a transpose are its source's."""
        return self._data

    def _assigned(self, result: Result) -> Result:
        """Take the parts of a result of the same kind. The old values may belong to others too."""
        if not self._can_take(result):
            return result
        result = hooks.OVERLOADS["asarray"](result, self.stype)  # which writes out a transpose
        self._data, self._pattern = result._data, result._pattern
        return self

    def _can_take(self, result: Result) -> bool:
        """Return whether `result` has this array's storage, shape and element type.

        Raises:
            TypeError: If it has, but is traced, or belongs to another library or device.
        """
        if not isinstance(result, BaseArray) or _KIND(result) != _KIND(self):
            return False
        if not isinstance(result, SparseArray) or _HOME(result) != _HOME(self):
            raise TypeError(
                f"{self!r} cannot be changed in place by a traced value, nor by an array of "
                "another library or device; write `x = x + y` for `x += y`"
            )
        return True

    def _unsupported(self, name: str) -> TypeError:
        return TypeError(f"np.{name} has no version for {self.stype} arrays; call .todense() first")


ConcreteArray: TypeAlias = DenseArray | SparseArray  # any array but a tracer
