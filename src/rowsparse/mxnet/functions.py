"""MXNet's elementwise functions that rowsparse lacks, and those whose gradient differs at ties."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import DENSE, SPARSE, ArrayType
from rowsparse.dtypes import FLOAT64, FLOATS
from rowsparse.engine.dispatch import apply
from rowsparse.engine.elementwise import Elementwise, float_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import as_axes
from rowsparse.ops.extremes import Extreme
from rowsparse.program.expr import Expr, call, sqrt, where


@dataclass(frozen=True)
class Ufunc(Operator):
    """An elementwise function that NumPy or SciPy computes. `slope` gives its derivative."""

    name: str
    slope: Callable[[Array], Array] | None = None
    keeps_storage: bool = True  # must be False unless the function takes 0 to 0

    def infer(self, *types: ArrayType) -> ArrayType:
        (x,) = types
        return ArrayType(x.shape, float_type(x), x.stype if self.keeps_storage else DENSE)

    def why_dense(self, *types: ArrayType) -> str | None:
        falls_back = types[0].stype in SPARSE and not self.keeps_storage
        return "absent entries would not stay zero" if falls_back else None

    def run(self, x: ConcreteArray) -> ConcreteArray:
        if isinstance(x, SparseArray) and self.keeps_storage:
            return x._of(self.run(x._data), x._pattern, self.infer(x._type))  # type: ignore[arg-type]
        import scipy.special  # imported late, since that takes a while

        function = getattr(np, self.name, None) or getattr(scipy.special, self.name)
        with np.errstate(all="ignore"):
            values = function(to_dense(x).astype(FLOAT64))
            return np.asarray(values).astype(float_type(ArrayType((), x.dtype)))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        if self.slope is None:
            raise TypeError(f"{self.name} has no gradient")
        with np.errstate(all="ignore"):
            return rs.multiply(g, self.slope(call.args[0]))


def _ufunc(
    name: str, slope: Callable[[Any], Array] | None, keeps_storage: bool = True
) -> Callable[[Array], Any]:
    return partial(apply, Ufunc(name, slope, keeps_storage))


def _formula(name: str, formula: Callable[..., Expr], **options: Any) -> Callable[..., Any]:
    return partial(apply, Elementwise(name, formula, **options))


def _rounding(name: str, formula: Callable[[Expr], Expr]) -> Callable[..., Any]:
    return _formula(name, lambda x: formula(x) if x.dtype in FLOATS else x)


def _half_down(x: Expr) -> Expr:
    low, high = call("floor", x), call("ceil", x)
    return where(x - low <= high - x, low, high)


def _half_away_from_zero(x: Expr) -> Expr:
    return where(x > 0, -_half_down(-x), _half_down(x))


_digamma = _ufunc("digamma", None, False)

UNARY: dict[str, Callable[[Array], Any]] = {
    "cos": rs.cos,
    "tan": _ufunc("tan", lambda x: 1 + UNARY["tan"](x) ** 2),
    "arcsin": _ufunc("arcsin", lambda x: 1 / rs.sqrt(1 - x * x)),
    "arccos": _ufunc("arccos", lambda x: -1 / rs.sqrt(1 - x * x), False),
    "arctan": _ufunc("arctan", lambda x: 1 / (1 + x * x)),
    "sinh": _ufunc("sinh", lambda x: UNARY["cosh"](x)),
    "cosh": _ufunc("cosh", lambda x: UNARY["sinh"](x), False),
    "arcsinh": _ufunc("arcsinh", lambda x: 1 / rs.sqrt(x * x + 1)),
    "arccosh": _ufunc("arccosh", lambda x: 1 / rs.sqrt(x * x - 1), False),
    "arctanh": _ufunc("arctanh", lambda x: 1 / (1 - x * x)),
    "cbrt": _ufunc("cbrt", lambda x: 1 / (3 * UNARY["cbrt"](x) ** 2)),
    "rsqrt": _formula("rsqrt", lambda x: 1 / sqrt(x), dtype=float_type),
    "log2": _ufunc("log2", lambda x: 1 / (math.log(2) * x), False),
    "log10": _ufunc("log10", lambda x: 1 / (math.log(10) * x), False),
    "degrees": lambda x: rs.multiply(x, 180 / math.pi),
    "radians": lambda x: rs.multiply(x, math.pi / 180),
    "rint": _rounding("rint", _half_down),
    "round": _rounding("round", _half_away_from_zero),
    "fix": rs.trunc,
    "gamma": _ufunc("gamma", lambda x: UNARY["gamma"](x) * _digamma(x), False),
    "gammaln": _ufunc("gammaln", _digamma, False),
}


def _softrelu(x: Expr) -> Expr:
    """Return `log(1 + exp(x))`, such that neither it nor its derivative overflows."""
    return where(x > 0, x, 0) + call("log1p", call("exp", where(x > 0, -x, x)))


ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": rs.relu,
    "sigmoid": rs.sigmoid,
    "softrelu": _formula("softrelu", _softrelu),
    "softsign": _formula("softsign", lambda x: x / (1 + where(x > 0, x, -x))),
    "tanh": rs.tanh,
}


def _hypot(x: Expr, y: Expr) -> Expr:
    return sqrt(x.cast(FLOAT64) * x.cast(FLOAT64) + y.cast(FLOAT64) * y.cast(FLOAT64)).cast(x.dtype)


@dataclass(frozen=True)
class Remainder(Operator):
    """The remainder with the sign of the divisor, which in MXNet is 0 for a divisor of 0."""

    name = "mod"
    broadcasts = True

    def infer(self, *types: ArrayType) -> ArrayType:
        return _SUM.infer(*types)._replace(stype=DENSE)

    def why_dense(self, *types: ArrayType) -> str | None:
        return "it has no sparse kernel" if any(t.stype in SPARSE for t in types) else None

    def run(self, *args: Any) -> np.ndarray:
        x, y = map(to_dense, args)
        with np.errstate(all="ignore"):
            return np.where(y == 0, 0, np.mod(x, y)).astype(np.result_type(x, y))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return rs.multiply(g, -rs.floor(rs.divide(*call.args))) if i else g


_SUM = Elementwise("mod", lambda x, y: x + y)

# These have dense results in MXNet. At a tie, the left operand gets the whole gradient.
BINARY: dict[str, Callable[..., Any]] = {
    "maximum": _formula(
        "maximum", lambda x, y: where(x >= y, x, where(x.equals(x), y, x)), sparse=()
    ),
    "minimum": _formula(
        "minimum", lambda x, y: where(x <= y, x, where(x.equals(x), y, x)), sparse=()
    ),
    "hypot": _formula("hypot", _hypot, sparse=()),
    "mod": partial(apply, Remainder()),
    "power": lambda x, y: rs.power(x, y).astype(x.dtype),
}


class _EachTie(Extreme):
    """An extreme whose gradient goes whole to every element that attains it, as in MXNet."""

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return rs.where(rs.equal(call.args[0], self.with_axes(call.out)), self.with_axes(g), 0)


def extreme(is_min: bool, x: Array, axis: Any, keepdims: bool) -> Array:
    """Return the smallest or the largest element of `x` over `axis`."""
    axes = as_axes(axis, x.ndim)
    if not math.prod(x.shape[a] for a in axes):
        raise ValueError(f"an array of shape {x.shape} has no elements along the axes {axes}")
    return apply(_EachTie(axes, bool(keepdims), is_min), x)
