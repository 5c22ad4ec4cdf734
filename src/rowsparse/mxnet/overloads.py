"""The signs and methods that arrays and symbols share."""

from collections.abc import Callable
from numbers import Real
from typing import Any


def not_covered(owner: str, name: str) -> AttributeError:
    return AttributeError(
        f"{owner}.{name} is not in rowsparse.mxnet, which covers only MXNet's sparse operators"
    )


def _overload(both: str | None, scalar: str) -> Callable[..., Any]:
    def method(self: Any, other: Any, **out: Any) -> Any:
        if isinstance(other, Real):
            return self._call(f"_{scalar}_scalar", self, other, **out)
        if (
            both is None
            or not isinstance(other, OperatorOverloads)
            or other._call is not self._call
        ):
            return NotImplemented
        return self._call(f"{self._family(other)}_{both}", self, other, **out)

    return method


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: self._call(name, self, *args, **options)


class OperatorOverloads:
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

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "indices", "indptr"):
            raise AttributeError(f"a {type(self).__name__} has no {name}; see its storage type")
        raise not_covered(type(self).__name__, name)
