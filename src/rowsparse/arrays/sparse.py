"""What row-sparse and CSR arrays share."""

from typing import Any, NoReturn, Self

from rowsparse.arrays import hooks
from rowsparse.arrays.base import Array, BaseArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.types import ArrayType
from rowsparse.dtypes import FLOAT32, HALVES


class SparseArray(BaseArray):
    """Stored values with the pattern that places them."""

    __slots__ = ("__weakref__", "_data", "_pattern", "_type")
    _data: Array
    _pattern: Pattern

    def __new__(cls, *parts: Any, **named: Any) -> Self:
        return object.__new__(hooks.class_for(cls, (*parts, *named.values())))

    @classmethod
    def _of(cls, data: Array, pattern: Pattern, type: ArrayType) -> Self:
        """An array from parts that are known to be sound."""
        self = object.__new__(cls)
        self._data, self._pattern, self._type = data, pattern, type
        return self

    @property
    def data(self) -> Array:
        """The stored values. They may be changed in place."""
        return self._data

    @data.setter
    def data(self, data: Array) -> None:
        if data is not self._data:  # `x.data *= 2` assigns the same array
            raise AttributeError("data cannot be replaced; write into it with x.data[...] = values")

    @property
    def indices(self) -> Array:
        """The stored rows' ids, or for CSR each stored value's column: int64 and read-only."""
        return self._pattern.indices.view()

    @property
    def device(self) -> Any:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """The bytes of the stored values and their indices."""
        parts = self._data, self._pattern.indices, self._pattern.indptr
        return sum(part.nbytes for part in parts if part is not None)

    def _scipy_data(self) -> Array:
        """A copy of the values in a type that SciPy has."""
        return self._data.astype(FLOAT32 if self.dtype in HALVES else self.dtype)

    def __repr__(self) -> str:
        name = "RowSparseArray" if self.stype == "row_sparse" else "CSRArray"
        return f"{name}(shape={self.shape}, dtype={self.dtype}, stored={len(self._data)})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(f"{self!r} does not become dense implicitly; call .todense()")

    def __bool__(self) -> NoReturn:
        raise ValueError(f"the truth value of {self!r} is ambiguous")

    def _unsupported(self, name: str) -> TypeError:
        return TypeError(f"np.{name} has no version for {self.stype} arrays; call .todense() first")
