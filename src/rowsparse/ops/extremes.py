"""The largest and smallest elements, and the softmax functions, which subtract the largest."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import ArrayType, ShapeLike
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, HALVES, INT64, DType, compute_type, number_type
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, quotient_type
from rowsparse.engine.operator import ForwardCall
from rowsparse.engine.tracing import Tracer
from rowsparse.ops import sums
from rowsparse.ops.arithmetic import divide, subtract
from rowsparse.ops.constants import as_axes
from rowsparse.ops.out import ADD
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.selection import isfinite, maximum, minimum, where
from rowsparse.ops.shape import Stored, reshape, stop_gradient
from rowsparse.ops.storage import dense_fallback, with_type
from rowsparse.ops.unary import exp, log
from rowsparse.program import expr
from rowsparse.program.expr import Expr


@dataclass(frozen=True)
class Extreme(Reduction):
    """The reduction that takes the largest element, or the smallest if `is_min`."""

    is_min: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return "min" if self.is_min else "max"

    @property
    def combine(self) -> str:
        return "max"

    def result_type(self, dtype: DType) -> DType:
        return number_type(dtype, "the type of x")

    def term(self, x: Expr) -> Expr:
        """Return `x`, or for a minimum a value in reversed order, so that "max" finds both.

        Integers are complemented and not negated, since negation can overflow.
        """
        if not self.is_min:
            return x
        return -x if x.dtype in FLOATS else x ^ (-1 if x.dtype.kind == "i" else 2**64 - 1)

    def finish(self, total: Expr, count: int) -> Expr:
        return self.term(total)

    def fuses(self, *types: ArrayType) -> bool:
        """Fuse only along rows. Any other loop may skip absent rows, whose zeros count here."""
        return self.direction(*types) == "row"

    def run(self, x: ConcreteArray) -> DenseArray:
        if not isinstance(x, SparseArray) or (0 not in self.axes and not isinstance(x, CSRArray)):
            return super().run(x)  # type: ignore[return-value]
        result, pattern = self.infer(x._type), x._pattern
        if not pattern.count:
            return backend().zeros(result.shape, result.dtype)
        if not isinstance(x, CSRArray):
            stored, counts = super().run(x), pattern.count * self.count(x._type) // x.shape[0]
        elif len(self.axes) == 2:
            stored, counts = Extreme((0,), False, self.is_min).run(x._data), pattern.count
        elif not self.axes:
            return super().run(x)  # type: ignore[return-value]
        else:
            stored, counts = super().run(x), _counts_along(x, self.axes[0]).reshape(result.shape)  # type: ignore[assignment]
        with_zero = where(counts > 0, (minimum if self.is_min else maximum)(stored, 0), 0)
        return reshape(where(counts == self.count(x._type), stored, with_zero), result.shape)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        x, out, count = call.args[0], self.with_axes(call.out), self.count(type_of(call.args[0]))
        # A fused `out` may come from values that were never rounded to the half type, and would
        # then equal no element of `x`. So it is computed again from the stored `x`.
        if x.dtype in HALVES and isinstance(x, Tracer):
            out = self.with_axes(apply(self, x := apply(Stored(), x)))
        hits, misses = (
            apply(sums.SumGradient(self.axes, True), apply(_stored_hits(hit), x, out))
            for hit in (True, False)
        )
        ties = where(out == 0, subtract(count, misses), hits)  # Absent entries tie with a zero.
        return apply(
            _share_among_ties(call.local[0]), self.with_axes(g), x, out, stop_gradient(ties)
        )


def _counts_along(x: CSRArray, axis: int) -> DenseArray:
    """Return how many entries each row stores, for axis 1, or each column, for axis 0."""
    if axis:
        assert x._pattern.indptr is not None
        return x._pattern.indptr[1:] - x._pattern.indptr[:-1]
    columns, starts, *_ = x._pattern.by_column(x.shape[1])
    counts = backend().zeros(x.shape[1:], INT64)
    counts[columns.indices] = starts[1:] - starts[:-1]
    return counts


@lru_cache
def _stored_hits(hit: bool) -> Elementwise:
    """Return the operator that marks the stored elements that attain the extreme, or the others."""

    def formula(x: Expr, out: Expr) -> Expr:
        return expr.where(expr.attains(x, out), expr.const(hit, x.dtype), int(not hit))

    return Elementwise("extreme_gradient", formula, lambda *_: np.dtype(np.float64), pattern_of=0)


@lru_cache
def _share_among_ties(local: bool) -> Elementwise:
    """Return the operator of `(g, x, out, ties)` that gives the gradient of an extreme."""
    return Elementwise(
        "extreme_gradient",
        lambda g, x, out, ties: expr.where(expr.attains(x, out), g / ties, 0),
        lambda g, x, *_: compute_type(quotient_type(x)),
        within=(1, 0) if local else (0,),
    )


def _extreme(x: ArrayLike, axis: ShapeLike | None, keepdims: bool, is_min: bool) -> Result:
    array: Array = array_operand(x, "x", transposed=True)
    op = Extreme(as_axes(axis, array.ndim), bool(keepdims), is_min)
    if empty := [a for a in op.axes if not array.shape[a]]:
        raise ValueError(f"{op.name} needs elements, but axis {empty[0]} of {array.shape} has none")
    return apply(op, array)


@implements("max", "amax")
def max(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return the largest element of `x` over `axis`. Absent entries count as zeros.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A dense array in the element type of `x`. A NaN wins, and ties share the gradient equally.

    Raises:
        ValueError: If an axis is empty, out of range or repeated.
        TypeError: If `x` is bool, or `axis` holds anything but integers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.max(rs.RowSparseArray([[-3.0, 4.0]], [1], (3, 2)), axis=0)
        array([0., 4.])
    """
    return _extreme(x, axis, keepdims, False)


@implements("min", "amin")
def min(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return the smallest element of `x` over `axis`. Absent entries count as zeros.

    `x` is an array of any storage type, and the result is dense. `axis`, `keepdims`, the treatment
    of NaN and of ties, and the errors are those of `max`.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.min(rs.RowSparseArray([[-3.0, 4.0]], [1], (3, 2)), axis=0)
        array([-3.,  0.])
    """
    return _extreme(x, axis, keepdims, True)


def _shifted(x: ArrayLike, axis: ShapeLike | None) -> tuple[Array, Array, tuple[int, ...], DType]:
    """Return `x` less its largest elements, those elements, the axes and the result's type."""
    array: Array = array_operand(x, "x")
    axes, dtype = as_axes(axis, array.ndim), quotient_type(type_of(array))
    array = dense_fallback(with_type(array, compute_type(dtype)), "softmax")
    constant = stop_gradient(array)
    if not math.prod(array.shape[a] for a in axes):
        return array, sums.sum(constant, axes, True), axes, dtype
    largest = max(constant, axes, True)
    shift = where(isfinite(largest), largest, 0)
    return subtract(array, shift), shift, axes, dtype


@implements()
def logsumexp(x: ArrayLike, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
    """Return `log(sum(exp(x)))` over `axis`, without overflow.

    Args:
        x: An array of any storage type.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A dense floating-point array. A sparse `x` gives a `StorageFallbackWarning`.

    Raises:
        ValueError: If an axis is out of range or repeated.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.logsumexp(np.array([1000.0, 1000.0]))
        array(1000.69314718)
    """
    shifted, shift, axes, dtype = _shifted(x, axis)
    total = apply(ADD, log(sums.sum(exp(shifted), axes, True)), shift)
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
    shifted, _, axes, dtype = _shifted(x, axis)
    terms = exp(shifted)
    total = sums.sum(terms, axes, True)
    return with_type(divide(terms, where(isfinite(total), total, math.nan)), dtype)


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
    shifted, _, axes, dtype = _shifted(x, axis)
    return with_type(subtract(shifted, log(sums.sum(exp(shifted), axes, True))), dtype)
