"""Arithmetic signs and NumPy's protocols, for sparse arrays and traced values alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.types import ArrayType, Shape
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType

_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max"}


def _overload(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: OVERLOADS[name](other, self)
    return lambda self, *other: OVERLOADS[name](self, *other)


class BaseArray:
    """What every array of ours can do, given its `_type`."""

    __slots__ = ()
    __array_priority__ = 100.0  # SciPy's matrices then leave `matrix + ours` to us
    _type: ArrayType

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self._type.shape)

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def stype(self) -> str:
        return self._type.stype.removesuffix(".T")

    def todense(self) -> Array:
        """A dense array with the same values."""
        return OVERLOADS["asarray"](self, "dense")

    def astype(self, dtype: Any) -> Array:
        """A copy with another element type."""
        return OVERLOADS["astype"](self, dtype)

    def copy(self) -> Array:
        return OVERLOADS["positive"](self)

    def sum(self, axis: Any = None, keepdims: bool = False) -> Array:
        return OVERLOADS["sum"](self, axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Array:
        return OVERLOADS["mean"](self, axis, keepdims)

    def reshape(self, *shape: Any) -> Array:
        return OVERLOADS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    __add__, __radd__ = _overload("add"), _overload("add", True)
    __sub__, __rsub__ = _overload("subtract"), _overload("subtract", True)
    __mul__, __rmul__ = _overload("multiply"), _overload("multiply", True)
    __truediv__, __rtruediv__ = _overload("divide"), _overload("divide", True)
    __pow__, __rpow__ = _overload("power"), _overload("power", True)
    __matmul__, __rmatmul__ = _overload("matmul"), _overload("matmul", True)
    __neg__, __pos__, __abs__ = _overload("negative"), _overload("positive"), _overload("absolute")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            raise self._unsupported(f"{ufunc.__name__}.{method}")
        if "out" in options:
            (options["out"],) = options["out"]
        return self.__array_function__(ufunc, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size") and len(args) == 1 and not options:
            return getattr(self, name)
        if name not in OVERLOADS:
            raise self._unsupported(name)
        options = {_NUMPY_KEYWORDS.get(k, k): v for k, v in options.items() if v is not None}
        if name in ("sum", "mean") and len(args) > 2:  # NumPy's third argument is a dtype
            raise TypeError(f"np.{name} of a rowsparse array takes only axis and keepdims")
        return OVERLOADS[name](*args, **options)

    def _unsupported(self, name: str) -> TypeError:
        raise NotImplementedError


Array: TypeAlias = DenseArray | BaseArray  # dense, sparse or traced
Operand: TypeAlias = Array | float  # what an operator takes: an array or a Python number


class ForeignArray(Protocol):
    """Another library's array, such as a tensor, a SciPy matrix or a NumPy scalar."""

    @property
    def shape(self) -> tuple[int, ...]: ...


# What a user may pass for an array.
ArrayLike: TypeAlias = "Operand | ForeignArray | Sequence[ArrayLike]"

# What a public function returns. It is a NumPy array, a tensor or a sparse array of either library,
# as the arguments' kinds and storage decide, and a union would make every caller narrow it.
Result: TypeAlias = Any
