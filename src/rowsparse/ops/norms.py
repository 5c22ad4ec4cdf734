"""Norms of one array and of many, and clipping by them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import ArrayType, ShapeLike, array_type
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, DType
from rowsparse.engine import tree
from rowsparse.engine.calls import public, tensor_arguments
from rowsparse.engine.dispatch import apply, array_operand, is_transpose, operand_list
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, first_type, quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.squares import root_of_sum, sums_of_squares
from rowsparse.ops import sums
from rowsparse.ops.arithmetic import multiply
from rowsparse.ops.constants import as_axes, as_keepdims, constant_number
from rowsparse.ops.indexing import getitem
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.shape import dense_head
from rowsparse.program import expr
from rowsparse.program.expr import Expr, sign, where

# Nested lists, tuples and dicts whose leaves are arrays.
ArrayTree: TypeAlias = (
    Iterable[ArrayLike]
    | Sequence["ArrayLike | ArrayTree | None"]
    | Mapping[str, "ArrayLike | ArrayTree | None"]
)


@dataclass(frozen=True)
class Norm(Reduction):
    """The reduction that takes the entrywise norm of order `ord`, which may be infinite."""

    ord: float
    name = "norm"

    @property
    def combine(self) -> str:
        return "max" if self.ord == math.inf else "add"

    def result_type(self, dtype: DType) -> DType:
        return dtype if dtype in FLOATS else FLOAT64

    def term(self, x: Expr) -> Expr:
        if self.ord in (1, math.inf):
            return abs(x)
        return x * x if self.ord == 2 else _power(abs(x), self.ord)

    def finish(self, total: Expr, count: int) -> Expr:
        if self.ord in (1, math.inf):
            return expr.maximum(total, 0)
        return expr.sqrt(total) if self.ord == 2 else _power(total, 1 / self.ord)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        g, x, norm = self.with_axes(g), call.args[0], self.with_axes(call.out)
        if self.ord != math.inf:
            return apply(_norm_gradient(self.ord), x, g, norm)
        largest = apply(_SIGN_IF_LARGEST, x, norm)  # ties split the gradient equally
        return apply(
            _SPLIT_AMONG_TIES, largest, g, apply(sums.SumGradient(self.axes, True), abs(largest))
        )


def _power(x: Expr, p: float) -> Expr:
    return expr.call("pow", x, expr.runtime_constant(p, x.dtype))


@lru_cache(maxsize=64)
def _norm_gradient(p: float) -> Elementwise:
    """Return the operator of `(x, g, norm)` that gives the gradient of a finite `p`-norm."""

    def formula(x: Expr, g: Expr, norm: Expr) -> Expr:
        unit = x * where(norm.equals(0), 0, 1 / norm)
        if p == 2:
            return g * unit
        return g * (
            sign(x) if p == 1 else sign(x) * where(x.equals(0), 0, _power(abs(unit), p - 1))
        )

    return Elementwise("norm_gradient", formula, _float_like_first)


def _float_like_first(x: ArrayType, *others: ArrayType) -> DType:
    """Return the element type of `x` if it is a floating-point type, and float64 otherwise."""
    return quotient_type(x)


_SIGN_IF_LARGEST = Elementwise(
    "norm_gradient", lambda x, norm: sign(x) * (abs(x) >= norm).cast(x.dtype), _float_like_first
)
_SPLIT_AMONG_TIES = Elementwise(
    "norm_gradient", lambda s, g, n: s * (g * (1 / expr.maximum(n, 1))), first_type
)


@implements()
def norm(
    x: ArrayLike, ord: float = 2, axis: ShapeLike | None = None, keepdims: bool = False
) -> Result:
    """Return the entrywise norm of `x` over `axis`.

    Unlike `numpy.linalg.norm`, it never takes a matrix norm. Its gradient at a norm of zero is
    zero.

    Args:
        x: An array of any storage type.
        ord: The order of the norm, which is a positive number or infinity.
        axis: The axis or axes to reduce, or None for all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A dense array. Floating-point types are kept, and integers give float64.

    Raises:
        ValueError: If `ord` is not positive, or an axis is out of range or repeated.
        TypeError: If `ord` is not a number, or `axis` holds anything but integers.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.norm(x)
        array(5.)
        >>> rs.norm(x, ord=1, axis=1)
        array([0., 7., 0.])
    """
    array, p = array_operand(x, "x", transposed=True), constant_number(ord, "ord")
    if not p > 0:
        raise ValueError(f"ord must be positive, not {p}")
    return apply(Norm(as_axes(axis, array.ndim), as_keepdims(keepdims), p), array)


def _squares_type(dtypes: Collection[DType]) -> DType:
    """Return the element type for the sums of squares of arrays that have these `dtypes`."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


@dataclass(frozen=True)
class MultiSumSq(Operator):
    """The operator that gives a vector of the sums of squares of several scaled arrays.

    Its arguments are the scale and then the arrays. With `as_norm` it gives the square root of
    the total of those sums, which is the global norm.
    """

    as_norm: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return "global_norm" if self.as_norm else "multi_sum_sq"

    def infer(self, *types: ArrayType) -> ArrayType:
        dtype = _squares_type({t.dtype for t in types[1:]})
        return array_type(() if self.as_norm else (len(types) - 1,), dtype)

    def run(self, scale: float | DenseArray, *arrays: ConcreteArray) -> DenseArray:
        values = [x._data if isinstance(x, SparseArray) else x for x in arrays]
        return self.run_on_values(values, {x.dtype for x in values}, float(scale))

    def run_on_values(
        self, values: Sequence[DenseArray], dtypes: set[DType], scale: float
    ) -> DenseArray:
        """Return the result for the arrays' stored `values`, whose element types are `dtypes`."""
        device, dtype = backend(), _squares_type(dtypes)
        partial_type = FLOAT64 if self.as_norm else dtype
        if len(dtypes) == 1:
            squares = sums_of_squares(values, scale, partial_type)
        else:
            squares = device.empty((len(values),), partial_type)
            for kind in dtypes:
                chosen = [k for k, x in enumerate(values) if x.dtype == kind]
                squares[chosen] = sums_of_squares([values[k] for k in chosen], scale, partial_type)
        return root_of_sum(squares, dtype) if self.as_norm else squares

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        g, scale, x = dense_head(g, call), call.args[0], call.args[i]
        if self.as_norm:
            return apply(_norm_gradient(2), x, g, call.out)
        if i == 0:
            return sums.sum(g * apply(self, 1.0, *call.args[1:])) * (2 * scale)
        return multiply(x, getitem(g, i - 1) * (2 * scale * scale))


def _call_multi_sum_sq(
    op: MultiSumSq,
    arrays: Any,
    scale: ArrayLike,
    out: Output | None = None,
    accumulate: bool = False,
) -> Array:
    """Apply `op` to a user's arguments, skipping dispatch if all the arrays are plain and dense."""
    scale = array_operand(scale, "scale") if holds_tensors(scale) else scale
    if not isinstance(scale, Tracer) or scale.shape:
        scale = float(constant_number(scale, "scale"))
    # A model has hundreds of small arrays, and dispatch would cost more than their arithmetic.
    if type(scale) is float and out is None and not accumulate and type(arrays) in (list, tuple):
        values = None
        if arrays and holds_tensors(arrays[0]):
            values = tensor_arguments().unwrap_all(arrays)
        elif backend() is CPU and set(map(type, arrays)) == {np.ndarray}:
            values = arrays
        if values and (dtypes := {x.dtype for x in values}) <= NUMBERS:
            return op.run_on_values(values, dtypes, scale)
    operands = [x.T if is_transpose(x) else x for x in operand_list(arrays, "arrays", True)]
    return apply_with_out(op, scale, *operands, out=out, accumulate=accumulate)


@implements()
def multi_sum_sq(
    arrays: Iterable[ArrayLike] | Mapping[str, ArrayLike],
    scale: ArrayLike = 1.0,
    *,
    out: Output | None = None,
    accumulate: bool = False,
) -> Result:
    """Return `sum((scale * a) ** 2)` for each array `a` in `arrays`.

    Args:
        arrays: A list or other iterable of arrays, or a dict whose values are arrays. They may have
            any shapes, element types and storage.
        scale: A number that multiplies every element before it is squared.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        A dense vector with one sum for each array. It is float64 if any array is, and float32
        otherwise. If `out` is given, it is returned.

    Raises:
        TypeError: If `arrays` is not a collection of numeric arrays, or if `scale` is not a number.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.multi_sum_sq([x, np.ones(3)], scale=2)
        array([100.,  12.])
    """
    return _call_multi_sum_sq(MultiSumSq(as_norm=False), arrays, scale, out, accumulate)


@implements()
def global_norm(arrays: ArrayTree) -> Result:
    """Return the 2-norm of the elements of several arrays taken together.

    Args:
        arrays: A list, tuple or dict of arrays, which may be nested. They may have any shapes,
            element types and storage.

    Returns:
        A dense array of no dimensions. It is float64 if any array is, and float32 otherwise.

    Raises:
        TypeError: If `arrays` is not a collection of numeric arrays.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.global_norm({"table": x, "bias": np.array([12.0])})
        array(13.)
    """
    return _call_multi_sum_sq(MultiSumSq(as_norm=True), _leaves(arrays)[0], 1.0)


def _leaves(arrays: ArrayTree) -> tuple[list[ArrayLike], tree.Structure]:
    """Return the arrays in a nested collection, and the structure that holds them."""
    if not isinstance(arrays, list | tuple | dict):
        arrays = operand_list(arrays, "arrays")  # type: ignore[arg-type]  # it must be flat
    return tree.flatten(arrays)


CLIP_FACTOR = Elementwise(
    "clip_factor", lambda norm, max_norm: expr.minimum(max_norm / (norm + 1e-6), 1)
)
SCALE = Elementwise("scale", lambda x, factor: x * factor, _float_like_first)


@public
def clip_by_global_norm(arrays: ArrayTree, max_norm: ArrayLike) -> tuple[Result, Result]:
    """Scale several arrays by one factor, so that their global norm is at most `max_norm`.

    The factor is `min(1, max_norm / (norm + 1e-6))`. The given arrays are not changed.

    Args:
        arrays: A list, tuple or dict of arrays, which may be nested. They may have any shapes,
            element types and storage.
        max_norm: The largest norm to allow.

    Returns:
        A pair `(clipped, norm)`. `clipped` has the structure of `arrays`, and each array in it
        keeps its storage and its floating-point type; integers become float64. `norm` is the
        `global_norm` before clipping.

    Raises:
        ValueError: If `max_norm` is negative or NaN.
        TypeError: If `arrays` is not a collection of numeric arrays, or `max_norm` is not a number.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> (clipped,), norm = rs.clip_by_global_norm([x], 1.0)
        >>> clipped.data.round(3), norm
        (array([[0.6, 0.8]]), array(5.))
    """
    if not isinstance(max_norm, Tracer) or max_norm.shape:
        max_norm = float(constant_number(max_norm, "max_norm"))
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    leaves, structure = _leaves(arrays)
    operands = operand_list(leaves, "arrays", transposed=True)
    total = global_norm(operands)
    factor = apply(CLIP_FACTOR, total, max_norm)
    return tree.unflatten(structure, [apply(SCALE, x, factor) for x in operands]), total
