"""The operator overloads and methods that arrays and symbols share."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from rowsparse.mxnet.operators import OPERATORS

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
        prefix = self._binary_prefix(other)
        if prefix == "elemwise" and binary not in ("add", "sub", "mul", "div"):
            prefix = ""
        return self._call(f"{prefix}_{binary}", self, other, **out)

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
    __pow__, __rpow__ = _overload("power", "power"), _overload(None, "rpower")
    __mod__, __rmod__ = _overload("mod", "mod"), _overload(None, "rmod")
    __eq__, __ne__ = _overload("equal", "equal"), _overload("not_equal", "not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _overload("lesser", "lesser"), _overload("lesser_equal", "lesser_equal")
    __gt__, __ge__ = _overload("greater", "greater"), _overload("greater_equal", "greater_equal")
    __neg__, __abs__, __hash__ = _method("negative"), _method("abs"), object.__hash__
    retain = _method("_sparse_retain")

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Return a view in another shape, which is a sequence or several integers."""
        given = [shape[0] if len(shape) == 1 else shape] if shape else []
        return self._call("_reshaped_view", self, *given, **options)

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


# Every public operator of one array is also a method.
for _name, _op in OPERATORS.items():
    if _op.inputs in (("data",), ("a", "indices")) and _name[0].islower() and _name != "reshape":
        setattr(OperatorOverloads, _name, _method(_name))


def function_of_two(name: str, reflected: str) -> Callable[[Any, Any], Any]:
    """Return a function such as `mx.nd.maximum`, either of whose arguments may be a number.

    `reflected` is the stem of the operator that takes the number first.
    """
    forward, backward = _overload(name, name), _overload(None, reflected)

    def function(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, OperatorOverloads):
            result = forward(lhs, rhs)
        elif isinstance(rhs, OperatorOverloads):
            result = backward(rhs, lhs)
        else:
            return getattr(np, name.replace("lesser", "less"))(lhs, rhs).item()
        if result is NotImplemented:
            raise TypeError(f"{name} cannot take a {type(lhs).__name__} and a {type(rhs).__name__}")
        return result

    return function
