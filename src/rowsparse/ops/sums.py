"""Sums, means and sums of squares. All accumulate in 64 bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.types import DENSE, ArrayType, Shape, ShapeLike
from rowsparse.dtypes import FLOAT64, FLOATS, DType, compute_type, number_type, sum_type
from rowsparse.engine.dispatch import apply, array_operand
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, derivative
from rowsparse.engine.operator import ForwardCall
from rowsparse.ops.arithmetic import divide, multiply
from rowsparse.ops.constants import as_axes, as_keepdims
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.shape import reshape
from rowsparse.ops.storage import asarray, with_type
from rowsparse.program.expr import Expr, runtime_constant
from rowsparse.sizes import as_number

_SQUARE = Elementwise("square_sum", lambda x: x * x)


@dataclass(frozen=True)
class SquareSum(Reduction):
    """The reduction that sums squares and keeps the element type."""

    name = "square_sum"
    keeps_rows = True

    def result_type(self, dtype: DType) -> DType:
        return number_type(dtype, "the type of x")

    def term(self, x: Expr) -> Expr:
        return _SQUARE.formula(x)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        backward = derivative(_SQUARE, 1, 0)
        assert backward
        return apply(backward, self.with_axes(g), call.args[0])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return True


@implements()
def square_sum(
    x: ArrayLike,
    axis: ShapeLike | None = None,
    keepdims: bool = False,
    *,
    out: Output | None = None,
    accumulate: bool = False,
) -> Result:
    """Return the sum of the squares of `x` over `axis`, without a squared temporary.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        The sums, in the element type of `x`. They are row-sparse if `x` is, `keepdims` is set and
        axis 0 is not reduced, and dense otherwise. If `out` is given, it is returned.

    Raises:
        ValueError: If an axis is out of range or repeated.
        TypeError: If `x` is bool, or if `axis` holds anything but integers.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.square_sum(x, axis=1)
        array([ 0., 25.,  0.])
        >>> rs.square_sum(x, axis=1, keepdims=True)
        RowSparseArray(shape=(3, 1), dtype=float64, stored=1)
    """
    array: Array = array_operand(x, "x", transposed=True)
    op = SquareSum(as_axes(axis, array.ndim), as_keepdims(keepdims))
    return apply_with_out(op, array, out=out, accumulate=accumulate)


@dataclass(frozen=True)
class Sum(Reduction):
    """The reduction that sums, and widens integers to 64 bits."""

    name = "sum"

    def result_type(self, dtype: DType) -> DType:
        return dtype if dtype in FLOATS else sum_type(dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return self.with_axes(g)


@implements("sum")
def sum(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return the sum of `x` over `axis`.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A dense array. Floating-point types are kept, and integers give 64-bit integers, as in
        NumPy.

    Raises:
        ValueError: If an axis is out of range or repeated.
        TypeError: If `axis` holds anything but integers.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.sum(x, axis=1)
        array([0., 7., 0.])
        >>> rs.sum(x)
        array(7.)
    """
    array: Array = array_operand(x, "x", transposed=True)
    return apply(Sum(as_axes(axis, array.ndim), as_keepdims(keepdims)), array)


@dataclass(frozen=True)
class Mean(Reduction):
    """The reduction that averages over all entries, whether they are stored or not."""

    name = "mean"
    uses_count = True

    def result_type(self, dtype: DType) -> DType:
        return dtype if dtype in FLOATS else FLOAT64

    def finish(self, total: Expr, count: int) -> Expr:
        return total / runtime_constant(count, total.dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        count = math.prod(call.args[0].shape[a] for a in self.axes)
        return self.with_axes(divide(with_type(g, compute_type(g.dtype)), as_number(count)))


@implements("mean")
def mean(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return the mean of `x` over `axis`. Absent entries count as zeros.

    `x` is an array of any storage type. `axis`, `keepdims` and the errors are those of `sum`. The
    result is dense. Floating-point types are kept, and integers give float64. The mean over an
    empty axis is NaN.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.mean(x, axis=1)
        array([0. , 3.5, 0. ])
    """
    array: Array = array_operand(x, "x", transposed=True)
    axes = as_axes(axis, array.ndim)
    if any(not array.shape[a] for a in axes):  # the mean of nothing is NaN in absent rows too
        array = asarray(array, DENSE)
    return apply(Mean(axes, as_keepdims(keepdims)), array)


@dataclass(frozen=True)
class SumGradient(Sum):
    """A sum for gradients, which keeps row-sparse storage and gives float32 for half types."""

    keeps_rows = True

    def result_type(self, dtype: DType) -> DType:
        return compute_type(super().result_type(dtype))


def unbroadcast(g: Array, broadcast: Shape, shape: Shape) -> Array:
    """Return the gradient of an array of `shape`, given the gradient `g` of its broadcast.

    `broadcast` is the shape that the array was broadcast to. Where `g` has size 1 on a broadcast
    axis it is constant along that axis, so it is multiplied instead of summed.
    """
    if broadcast == shape:
        return g
    added = len(broadcast) - len(shape)
    repeated = [a for a, n in enumerate((1,) * added + shape) if n != broadcast[a]]
    if axes := tuple(a for a in repeated if g.shape[a] != 1):
        g = apply(SumGradient(axes, keepdims=True), g)
    copies = math.prod(broadcast[a] for a in repeated if a not in axes)
    if copies != 1:
        g = multiply(with_type(g, compute_type(g.dtype)), as_number(copies))
    return reshape(g, g.shape[added:])
