"""The operator overloads and methods that arrays and symbols share."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn, Self, TypeVar

T = TypeVar("T", bound="OperatorOverloads")


def not_covered(owner: str, name: str) -> AttributeError:
    """Return the error for an attribute `name` of `owner` that this package does not provide."""
    return AttributeError(
        f"{owner}.{name} is not in rowsparse.mxnet, which covers only MXNet's sparse operators"
    )


def _overload(binary: str | None, scalar: str) -> Callable[[T, T | float], T]:
    """Return a special method such as `__add__`, given the stems of its operators' names.

    A number is handled by `_{scalar}_scalar`. Two arrays, or two symbols, are handled by
    `elemwise_{binary}` or `broadcast_{binary}`, unless `binary` is None.
    """

    def method(self: T, other: T | float, **out: T) -> T:
        if isinstance(other, Real):
            return self._call(f"_{scalar}_scalar", self, other, **out)
        if (
            binary is None
            or not isinstance(other, OperatorOverloads)
            or other._call is not self._call
        ):
            return NotImplemented
        return self._call(f"{self._binary_prefix(other)}_{binary}", self, other, **out)

    return method


def _method(name: str) -> Callable[..., Any]:
    """Return a method that applies the operator called `name`, with `self` as its first input."""
    return lambda self, *args, **options: self._call(name, self, *args, **options)


class OperatorOverloads:
    """The base of `NDArray` and `Symbol`, whose arithmetic and methods call operators."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy's scalars then leave `2 * x` to us

    __add__ = __radd__ = _overload("add", "plus")
    __mul__ = __rmul__ = _overload("mul", "mul")
    __sub__, __rsub__ = _overload("sub", "minus"), _overload(None, "rminus")
    __truediv__, __rtruediv__ = _overload("div", "div"), _overload(None, "rdiv")
    __pow__, __neg__, __abs__ = _overload(None, "power"), _method("negative"), _method("abs")
    sum, mean, norm, clip = map(_method, ("sum", "mean", "norm", "clip"))
    square, sqrt, abs, sign = map(_method, ("square", "sqrt", "abs", "sign"))
    relu, tanh, exp, log, sigmoid = map(_method, ("relu", "tanh", "exp", "log", "sigmoid"))
    retain = _method("_sparse_retain")

    @staticmethod
    def _call(name: str, /, *args: Any, **options: Any) -> Any:
        """Apply the operator called `name`, and return an instance of the subclass."""
        raise NotImplementedError

    def _binary_prefix(self, other: Self) -> str:
        """Return "elemwise" or "broadcast", the kind of operator that combines with `other`."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("data", "indices", "indptr"):
            raise AttributeError(f"a {type(self).__name__} has no {name}; see its storage type")
        raise not_covered(type(self).__name__, name)
