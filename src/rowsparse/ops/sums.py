"""Sums, means and sums of squares. All accumulate in 64 bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.types import DENSE, ArrayType, Shape
from rowsparse.dtypes import FLOAT64, FLOATS, DType, compute_type, number_type, sum_type
from rowsparse.engine.calls import implements, public
from rowsparse.engine.dispatch import apply, array_operand
from rowsparse.engine.elementwise import Elementwise, derivative
from rowsparse.engine.operator import ForwardCall
from rowsparse.ops.arithmetic import divide, multiply
from rowsparse.ops.constants import as_axes
from rowsparse.ops.out import call
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.shape import reshape
from rowsparse.ops.storage import asarray, with_type
from rowsparse.program.expr import Expr, runtime_constant

_SQUARE = Elementwise("square_sum", lambda x: x * x)


@dataclass(frozen=True)
class SquareSum(Reduction):
    name = "square_sum"
    keeps_rows = True

    def result_type(self, dtype: DType) -> DType:
        return number_type(dtype, "the type of x")

    def term(self, x: Expr) -> Expr:
        return _SQUARE.formula(x)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        slope = derivative(_SQUARE, 1, 0)
        assert slope
        return apply(slope, self.with_axes(g), call.args[0])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return True


@public
def square_sum(
    x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None, accumulate: bool = False
) -> Result:
    """The sum of squares over `axis`, with no squared temporary. The element type is kept.

    A row-sparse array stays so if `keepdims` is set and axis 0 is not reduced.
    """
    x = array_operand(x, "x")
    return call(SquareSum(as_axes(axis, x.ndim), bool(keepdims)), x, out=out, accumulate=accumulate)


@dataclass(frozen=True)
class Sum(Reduction):
    name = "sum"

    def result_type(self, dtype: DType) -> DType:
        return dtype if dtype in FLOATS else sum_type(dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return self.with_axes(g)


@implements("sum")
def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Result:
    """The dense sum over `axis`. Integers give 64-bit integers, as in NumPy."""
    x = array_operand(x, "x")
    return apply(Sum(as_axes(axis, x.ndim), bool(keepdims)), x)


@dataclass(frozen=True)
class Mean(Reduction):
    name = "mean"

    def result_type(self, dtype: DType) -> DType:
        return dtype if dtype in FLOATS else FLOAT64

    def finish(self, total: Expr, count: int) -> Expr:
        return total / runtime_constant(count, total.dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        count = math.prod(call.args[0].shape[a] for a in self.axes)
        return self.with_axes(divide(with_type(g, compute_type(g.dtype)), float(count)))


@implements("mean")
def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Result:
    """The dense mean over `axis`. Absent entries count, as zeros."""
    x = array_operand(x, "x")
    axes = as_axes(axis, x.ndim)
    if any(not x.shape[a] for a in axes):  # the mean of nothing is NaN in absent rows too
        x = asarray(x, DENSE)
    return apply(Mean(axes, bool(keepdims)), x)


@dataclass(frozen=True)
class SumGradient(Sum):
    """Keeps the rows of a row-sparse gradient, and the precision of a half one."""

    keeps_rows = True

    def result_type(self, dtype: DType) -> DType:
        return compute_type(super().result_type(dtype))


def unbroadcast(g: Array, broadcast: Shape, shape: Shape) -> Array:
    """The gradient of an array of `shape`, from that of its broadcast to `broadcast`."""
    if broadcast == shape:
        return g
    added = len(broadcast) - len(shape)
    repeated = [a for a, n in enumerate((1,) * added + shape) if n != broadcast[a]]
    if axes := tuple(a for a in repeated if g.shape[a] != 1):
        g = apply(SumGradient(axes, keepdims=True), g)
    copies = math.prod(broadcast[a] for a in repeated if a not in axes)
    if copies != 1:
        g = multiply(with_type(g, compute_type(g.dtype)), float(copies))
    return reshape(g, g.shape[added:])
