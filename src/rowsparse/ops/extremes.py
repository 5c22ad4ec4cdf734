"""The largest and smallest elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rowsparse import old_pickles
from rowsparse.arrays.base import Array, ArrayLike, Operand, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ArrayType, ShapeLike
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, FLOAT64, FLOATS, HALVES, DType, compute_type, number_type
from rowsparse.engine.composite import Call, Composite, compose
from rowsparse.engine.dispatch import apply, array_operand, plan_for, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, Unconverted, first_type, quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Tracer
from rowsparse.ops import sums
from rowsparse.ops.arithmetic import subtract
from rowsparse.ops.constants import as_axes, as_keepdims
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.selection import where
from rowsparse.ops.shape import Stored, stop_gradient
from rowsparse.ops.storage import with_type
from rowsparse.program import expr
from rowsparse.program.expr import Expr
from rowsparse.sizes import as_number

# Release 0.3.0 defined the softmax functions here, so its pickles look for them here.
__getattr__ = partial(old_pickles.look_up, __name__)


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

    def bound(self, *types: ArrayType) -> Callable[..., Operand]:
        (x,) = types
        if self.direction(x) in (None, "row"):
            return self.run
        op = _StoredExtreme(self.axes, self.keepdims, self.is_min, x.stype != DENSE)
        kernel, most = plan_for(op, x).run, x.size if x.stype == CSR else math.prod(x.shape[:1])
        if x.stype == DENSE:
            return kernel
        return lambda x: kernel(x) if 0 < x._pattern.count < most else self.run(x)

    def run(self, x: ConcreteArray) -> DenseArray:
        is_csr = isinstance(x, CSRArray)
        if not isinstance(x, SparseArray) or not (self.axes if is_csr else 0 in self.axes):
            return super().run(x)  # type: ignore[return-value]
        result = self.infer(x._type)
        if not x._pattern.count:
            return backend().zeros(result.shape, result.dtype)
        if not is_csr:
            stored = apply(self, x._data)
        elif len(self.axes) == 2:
            stored = apply(Extreme((0,), False, self.is_min), x._data).reshape(result.shape)
        elif self.axes == (0,) and isinstance(x._data, np.ndarray):
            stored = self._of_columns(x._data, x._pattern.indices, x.shape[1]).reshape(result.shape)
        else:
            stored = super().run(x)
        counts = stored_counts(x, self.axes)
        counts = counts.reshape(result.shape) if counts.shape else counts
        return apply(_with_zeros(self.is_min), stored, counts, np.array(float(self.count(x._type))))

    def _of_columns(self, values: np.ndarray, columns: DenseArray, width: int) -> np.ndarray:
        """Return the extreme of the values in each column, or anything if it has none."""
        dtype = values.dtype
        values = with_type(values, compute_type(dtype))
        if dtype in FLOATS:
            limits = -math.inf, math.inf
        else:
            limits = np.iinfo(dtype).min, np.iinfo(dtype).max
        out = np.full(width, limits[self.is_min], values.dtype)
        with np.errstate(invalid="ignore"):
            (np.minimum if self.is_min else np.maximum).at(out, columns, values)
        return with_type(out, dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        x, out, g = call.args[0], self.with_axes(call.out), self.with_axes(g)
        # A fused `out` may come from values that were never rounded to the half type, and would
        # then equal no element of `x`. So it is computed again from the stored `x`.
        if x.dtype in HALVES and isinstance(x, Tracer):
            out = self.with_axes(apply(self, x := apply(Stored(), x)))
        if type_of(x).stype == type_of(g).stype == DENSE:
            return compose(_DenseGradient(self.axes), x, out, g)
        hits, misses = (
            apply(sums.SumGradient(self.axes, True), apply(_stored_hits(hit), x, out))
            for hit in (True, False)
        )
        count = as_number(self.count(type_of(x)))
        ties = where(out == 0, subtract(count, misses), hits)  # Absent entries tie with a zero.
        return apply(_share_among_ties(call.local[0]), g, x, out, stop_gradient(ties))


@dataclass(frozen=True)
class _StoredExtreme(Extreme):
    """The extreme of the values that an array stores, and of a zero if `with_zero` is set."""

    with_zero: bool

    def finish(self, total: Expr, count: int) -> Expr:
        if self.with_zero:
            return (expr.minimum if self.is_min else expr.maximum)(self.term(total), 0)
        return self.term(total)

    def fuses(self, *types: ArrayType) -> bool:
        return Reduction.fuses(self, *types)

    def bound(self, *types: ArrayType) -> Callable[..., Operand]:
        return Reduction.bound(self, *types)


@dataclass(frozen=True)
class _DenseGradient(Composite):
    """The gradient of a dense array's extreme, given the array, its extreme and the head."""

    axes: tuple[int, ...]
    name = "extreme_gradient"

    def on_sources(self) -> Operator:
        return _DenseGradient(tuple(1 - a for a in reversed(self.axes)))

    def steps(self, call: Call, *args: Any) -> Any:
        x, out, g = args
        ties = call(sums.Sum(self.axes, True), call(_ATTAINS, x, out))
        return call(_share_among_ties(False), g, x, out, ties)


_ATTAINS = Unconverted("extreme_gradient", expr.attains, lambda *_: BOOL)


@lru_cache
def _with_zeros(is_min: bool) -> Elementwise:
    """Return the operator that lets absent entries take part in an extreme.

    It takes the extreme of the stored values, their number, and the number of all elements.
    """

    def formula(extreme: Expr, stored: Expr, count: Expr) -> Expr:
        with_zero = (expr.minimum if is_min else expr.maximum)(extreme, 0)
        is_full = stored.cast(FLOAT64).equals(count.cast(FLOAT64))
        return expr.where(is_full, extreme, expr.where(stored > 0, with_zero, 0))

    return Unconverted("min" if is_min else "max", formula, first_type)


def stored_counts(x: ConcreteArray, axes: tuple[int, ...]) -> DenseArray:
    """Return how many elements a sparse array stores along `axes`, which are kept at size 1."""
    assert isinstance(x, SparseArray)
    pattern = x._pattern
    if pattern.indptr is None and 0 in axes:
        return np.array(pattern.count * math.prod(x.shape[a] for a in axes[1:]))
    if pattern.indptr is not None and len(axes) == 2:
        return np.array(pattern.count)
    if pattern.indptr is not None and axes == (1,):
        return (pattern.indptr[1:] - pattern.indptr[:-1]).reshape((-1, 1))
    return apply(sums.Sum(axes, True), apply(_ONES, x))


_ONES = Unconverted("count", lambda x: expr.const(1, BOOL), lambda x: BOOL, pattern_of=0)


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
    op = Extreme(as_axes(axis, array.ndim), as_keepdims(keepdims), is_min)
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
