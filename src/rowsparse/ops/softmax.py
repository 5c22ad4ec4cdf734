"""The softmax functions, which subtract the largest element so that nothing overflows."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import DENSE, ArrayType, ShapeLike
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType, compute_type
from rowsparse.engine.composite import Call, Composite, compose
from rowsparse.engine.dispatch import apply, array_operand, type_of, written_out
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, first_type, quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.ops.arithmetic import MULTIPLY, SUBTRACT
from rowsparse.ops.constants import as_axes
from rowsparse.ops.extremes import Extreme, stored_counts
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.shape import StopGradient, dense_head, reshape
from rowsparse.ops.storage import asarray, dense_fallback, with_type
from rowsparse.ops.sums import Sum
from rowsparse.program.expr import Expr, call, where


def _finite_or(x: Expr, other: float) -> Expr:
    return where(abs(x) < math.inf, x, other)


def _shifted(x: Expr, largest: Expr) -> Expr:
    return x - _finite_or(largest, 0)


def _log_of_total(total: Expr, largest: Expr) -> Expr:
    return call("log", total) + _finite_or(largest, 0)


def _with_absent(total: Expr, largest: Expr, absent: Expr) -> Expr:
    rest = where(absent > 0, absent * call("exp", -_finite_or(largest, 0)), 0)
    return _log_of_total(total + rest, largest)


_TERM = Elementwise("exp", lambda x, largest: call("exp", _shifted(x, largest)), pattern_of=0)
_SHARE = Elementwise("softmax", lambda term, total: term / _finite_or(total, math.nan))
_LOG = Elementwise("log", lambda total: call("log", total))
_LOG_SHARE = Elementwise("log_softmax", lambda x, largest, log: _shifted(x, largest) - log)
_LOG_OF_TOTAL = Elementwise("logsumexp", _log_of_total)
_WITH_ABSENT = Elementwise("logsumexp", _with_absent, first_type)
_SOFTMAX_GRADIENT = Elementwise("softmax_gradient", lambda out, g, mean: out * (g - mean))
_LOG_SOFTMAX_GRADIENT = Elementwise(
    "log_softmax_gradient", lambda out, g, total: g - call("exp", out) * total
)
_LOGSUMEXP_GRADIENT = Elementwise("logsumexp_gradient", lambda term, g, total: term * (g / total))


@dataclass(frozen=True)
class _OverAxes(Composite):
    """A composite whose reductions run over `axes`, and keep them."""

    axes: tuple[int, ...]

    def on_sources(self) -> Operator:
        return replace(self, axes=tuple(1 - a for a in reversed(self.axes)))

    def total(self, call: Call, x: Any) -> Any:
        """Return the sums of `x` over the axes."""
        return call(Sum(self.axes, True), x)

    def exponentials(self, call: Call, x: Any) -> tuple[Any, Any, Any]:
        """Return the largest elements, the exponentials of `x` less those, and their sums."""
        largest = call(Extreme(self.axes, True, False), call(StopGradient(), x))
        terms = call(_TERM, x, largest)
        return largest, terms, self.total(call, terms)


class _Softmax(_OverAxes):
    """Each exponential as a share of their sum."""

    name = "softmax"

    def steps(self, call: Call, *args: Any) -> Any:
        return call(_SHARE, *self.exponentials(call, *args)[1:])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return compose(_SoftmaxGradient(self.axes), call.out, dense_head(g, call))


class _SoftmaxGradient(_OverAxes):
    """The gradient of a softmax, given its result and the head gradient."""

    name = "softmax_gradient"

    def steps(self, call: Call, *args: Any) -> Any:
        return call(_SOFTMAX_GRADIENT, *args, self.total(call, call(MULTIPLY, *args)))


class _LogSoftmax(_OverAxes):
    """The logarithm of the softmax, which is finite even where that underflows."""

    name = "log_softmax"

    def steps(self, call: Call, *args: Any) -> Any:
        largest, _, total = self.exponentials(call, *args)
        return call(_LOG_SHARE, *args, largest, call(_LOG, total))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return compose(_LogSoftmaxGradient(self.axes), call.out, dense_head(g, call))


class _LogSoftmaxGradient(_OverAxes):
    """The gradient of a softmax's logarithm, given that logarithm and the head gradient."""

    name = "log_softmax_gradient"

    def steps(self, call: Call, *args: Any) -> Any:
        out, g = args
        return call(_LOG_SOFTMAX_GRADIENT, out, g, self.total(call, g))


class _LogSumExp(_OverAxes):
    """The logarithm of the sum of a dense array's exponentials."""

    name = "logsumexp"

    def steps(self, call: Call, *args: Any) -> Any:
        largest, _, total = self.exponentials(call, *args)
        return call(_LOG_OF_TOTAL, total, largest)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return compose(_LogSumExpGradient(self.axes), call.args[0], asarray(g, DENSE))


class _LogSumExpGradient(_OverAxes):
    """The head gradient times the softmax. `exp(x - logsumexp(x))` would be wrong for large `x`."""

    name = "logsumexp_gradient"

    def steps(self, call: Call, *args: Any) -> Any:
        x, g = args
        _, terms, total = self.exponentials(call, x)
        return call(_LOGSUMEXP_GRADIENT, terms, g, total)


class _SparseLogSumExp(Reduction):
    """`logsumexp` of a sparse array, whose absent entries are counted and not visited."""

    name = "logsumexp"

    def result_type(self, dtype: DType) -> DType:
        return dtype

    def fuses(self, *types: ArrayType) -> bool:
        return False

    def run(self, x: ConcreteArray) -> DenseArray:
        largest, _, total = _OverAxes(self.axes).exponentials(apply, x)
        absent = apply(SUBTRACT, float(self.count(type_of(x))), stored_counts(x, self.axes))
        return apply(_WITH_ABSENT, total, largest, absent)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        dense = asarray(call.args[0], DENSE), asarray(g, DENSE)
        return compose(_LogSumExpGradient(self.axes), *dense)


def _prepared(x: ArrayLike, axis: ShapeLike | None) -> tuple[Array, tuple[int, ...], DType]:
    """Return `x` in the type to compute in, the axes, and the result's type."""
    array: Array = array_operand(x, "x", transposed=True)
    dtype = quotient_type(type_of(array))
    return with_type(array, compute_type(dtype)), as_axes(axis, array.ndim), dtype


def _normalize(kind: type[_OverAxes], x: ArrayLike, axis: ShapeLike | None) -> Result:
    array, axes, dtype = _prepared(x, axis)
    array = dense_fallback(written_out(array), "softmax")
    has_elements = all(array.shape[a] for a in axes)
    return with_type(apply(kind(axes), array) if has_elements else array, dtype)


@implements()
def logsumexp(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return `log(sum(exp(x)))` over `axis`, without overflow.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A dense floating-point array. For a sparse `x`, it costs what is stored plus the result.

    Raises:
        ValueError: If an axis is out of range or repeated.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.logsumexp(np.array([1000.0, 1000.0]))
        array(1000.69314718)
    """
    array, axes, dtype = _prepared(x, axis)
    if not all(array.shape[a] for a in axes):
        total = apply(_LOG, apply(Sum(axes, True), array))
    elif type_of(array).stype == DENSE:
        total = apply(_LogSumExp(axes), array)
    else:
        total = apply(_SparseLogSumExp(axes, True), array)
    shape = [n for a, n in enumerate(total.shape) if keepdims or a not in axes]
    return with_type(reshape(total, shape), dtype)


@implements()
def softmax(x: ArrayLike, axis: ShapeLike | None = None) -> Result:
    """Return `exp(x) / sum(exp(x))` over `axis`, without overflow.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to normalize over. As in SciPy, None means all of them.

    Returns:
        A dense floating-point array of the shape of `x`. A sparse `x` gives a
        `StorageFallbackWarning`.

    Raises:
        ValueError: If an axis is out of range or repeated.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.softmax(np.array([[1000.0, 0.0]]), axis=1)
        array([[1., 0.]])
    """
    return _normalize(_Softmax, x, axis)


@implements()
def log_softmax(x: ArrayLike, axis: ShapeLike | None = None) -> Result:
    """Return `x - logsumexp(x)` over `axis`, without overflow.

    `x` is an array of any storage type, and the result is a dense floating-point array of its
    shape. `axis`, the warning for a sparse `x` and the errors are those of `softmax`.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.log_softmax(np.array([[1000.0, 0.0]]), axis=1)
        array([[    0., -1000.]])
    """
    return _normalize(_LogSoftmax, x, axis)
