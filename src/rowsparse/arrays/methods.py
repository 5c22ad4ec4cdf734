"""Arithmetic signs and NumPy's protocols, for sparse arrays and traced values alike."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from rowsparse.arrays.boundary import public
from rowsparse.arrays.types import Array, ArrayType, Shape
from rowsparse.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])

# The operators are built on the arrays, so they enter themselves here, under NumPy's names.
OPERATORS: dict[str, Callable[..., Any]] = {}
_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max"}


def spelled(*names: str) -> Callable[[F], F]:
    """Make a function the one that methods, signs and NumPy's functions of these names call.

    That makes it `public` too.
    """

    def register(function: F) -> F:
        function = public(function)
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _sign(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: OPERATORS[name](other, self)
    return lambda self, *other: OPERATORS[name](self, *other)


class ArrayMethods:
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
        return OPERATORS["asarray"](self, "dense")

    def astype(self, dtype: Any) -> Array:
        """A copy with another element type."""
        return OPERATORS["astype"](self, dtype)

    def copy(self) -> Array:
        return OPERATORS["positive"](self)

    def sum(self, axis: Any = None, keepdims: bool = False) -> Array:
        return OPERATORS["sum"](self, axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Array:
        return OPERATORS["mean"](self, axis, keepdims)

    def reshape(self, *shape: Any) -> Array:
        return OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    __add__, __radd__ = _sign("add"), _sign("add", True)
    __sub__, __rsub__ = _sign("subtract"), _sign("subtract", True)
    __mul__, __rmul__ = _sign("multiply"), _sign("multiply", True)
    __truediv__, __rtruediv__ = _sign("divide"), _sign("divide", True)
    __pow__, __rpow__ = _sign("power"), _sign("power", True)
    __matmul__, __rmatmul__ = _sign("matmul"), _sign("matmul", True)
    __neg__, __pos__, __abs__ = _sign("negative"), _sign("positive"), _sign("absolute")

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
        if name not in OPERATORS:
            raise self._unsupported(name)
        options = {_NUMPY_KEYWORDS.get(k, k): v for k, v in options.items() if v is not None}
        if name in ("sum", "mean") and len(args) > 2:  # NumPy's third argument is a dtype
            raise TypeError(f"np.{name} of a rowsparse array takes only axis and keepdims")
        return OPERATORS[name](*args, **options)

    def _unsupported(self, name: str) -> TypeError:
        raise NotImplementedError
