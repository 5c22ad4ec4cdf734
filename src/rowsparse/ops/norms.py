"""Norms of one array and of many, and clipping by them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import ArrayType, array_type
from rowsparse.backends import CPU, backend
from rowsparse.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, DType
from rowsparse.engine import tree
from rowsparse.engine.calls import public, tensor_arguments
from rowsparse.engine.dispatch import apply, array_operand, operand_list
from rowsparse.engine.elementwise import Elementwise, first_type, quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.squares import root_of_sum, sums_of_squares
from rowsparse.ops import sums
from rowsparse.ops.arithmetic import multiply
from rowsparse.ops.constants import as_axes, constant_number
from rowsparse.ops.out import call
from rowsparse.ops.reduction import Reduction
from rowsparse.ops.shape import dense_head, getitem
from rowsparse.program import expr
from rowsparse.program.expr import Expr, sign, where


@dataclass(frozen=True)
class Norm(Reduction):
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
        largest = apply(_SIGN_IF_LARGEST, x, norm)  # which share the gradient equally
        return apply(_SHARE, largest, g, apply(sums.SumGradient(self.axes, True), abs(largest)))


def _power(x: Expr, p: float) -> Expr:
    return expr.call("pow", x, expr.runtime_constant(p, x.dtype))


@lru_cache(maxsize=64)
def _norm_gradient(p: float) -> Elementwise:
    def formula(x: Expr, g: Expr, norm: Expr) -> Expr:
        unit = x * where(norm.equals(0), 0, 1 / norm)
        if p == 2:
            return g * unit
        return g * (
            sign(x) if p == 1 else sign(x) * where(x.equals(0), 0, _power(abs(unit), p - 1))
        )

    return Elementwise("norm_gradient", formula, _float_like_first)


def _float_like_first(x: ArrayType, *others: ArrayType) -> DType:
    return quotient_type(x)


_SIGN_IF_LARGEST = Elementwise(
    "norm_gradient", lambda x, norm: sign(x) * (abs(x) >= norm).cast(x.dtype), _float_like_first
)
_SHARE = Elementwise(
    "norm_gradient", lambda s, g, n: s * (g * (1 / expr.maximum(n, 1))), first_type
)


@public
def norm(x: Any, ord: Any = 2, axis: Any = None, keepdims: bool = False) -> Result:
    """The dense entrywise norm over `axis`. `ord` is a positive number, or infinity.

    Its gradient at a norm of zero is zero.
    """
    x, p = array_operand(x, "x"), constant_number(ord, "ord")
    if not p > 0:
        raise ValueError(f"ord must be positive, not {p}")
    return apply(Norm(as_axes(axis, x.ndim), bool(keepdims), p), x)


def _squares_type(dtypes: Any) -> DType:
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


@dataclass(frozen=True)
class MultiSumSq(Operator):
    """Of the scale and then the arrays. With `joined`, the square root of the sums' total."""

    joined: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return "global_norm" if self.joined else "multi_sum_sq"

    def infer(self, *types: ArrayType) -> ArrayType:
        dtype = _squares_type({t.dtype for t in types[1:]})
        return array_type(() if self.joined else (len(types) - 1,), dtype)

    def run(self, scale: Any, *arrays: Array) -> Array:
        values = [x._data if isinstance(x, SparseArray) else x for x in arrays]
        return self.on_values(values, {x.dtype for x in values}, float(scale))

    def on_values(self, values: Sequence[Array], dtypes: set[DType], scale: float) -> Array:
        device, dtype = backend(), _squares_type(dtypes)
        each = FLOAT64 if self.joined else dtype
        if len(dtypes) == 1:
            squares = sums_of_squares(values, scale, each)
        else:
            squares = device.empty((len(values),), each)
            for kind in dtypes:
                chosen = [k for k, x in enumerate(values) if x.dtype == kind]
                squares[chosen] = sums_of_squares([values[k] for k in chosen], scale, each)
        return root_of_sum(squares, dtype) if self.joined else squares

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        g, scale, x = dense_head(g, call), call.args[0], call.args[i]
        if self.joined:
            return apply(_norm_gradient(2), x, g, call.out)
        if i == 0:
            return sums.sum(g * apply(self, 1.0, *call.args[1:])) * (2 * scale)
        return multiply(x, getitem(g, i - 1) * (2 * scale * scale))


def _squares(
    op: MultiSumSq, arrays: Any, scale: Any, out: Any = None, accumulate: bool = False
) -> Array:
    scale = array_operand(scale, "scale") if holds_tensors(scale) else scale
    if not isinstance(scale, Tracer) or scale.shape:
        scale = float(constant_number(scale, "scale"))
    # A model has hundreds of small arrays, and dispatch would cost more than their arithmetic.
    plain = (
        type(scale) is float and out is None and not accumulate and type(arrays) in (list, tuple)
    )
    if plain and arrays and holds_tensors(arrays[0]):
        values = tensor_arguments().unwrap_all(arrays)
    else:
        values = plain and backend() is CPU and set(map(type, arrays)) == {np.ndarray} and arrays
    if values and (dtypes := {x.dtype for x in values}) <= NUMBERS:
        return op.on_values(values, dtypes, scale)
    return call(op, scale, *operand_list(arrays, "arrays"), out=out, accumulate=accumulate)


@public
def multi_sum_sq(
    arrays: Any, scale: Any = 1.0, *, out: Any = None, accumulate: bool = False
) -> Result:
    """The dense vector of `sum((scale * a) ** 2)` for arrays of any shapes, types and storage.

    It is float32, or float64 if an array is.
    """
    return _squares(MultiSumSq(joined=False), arrays, scale, out, accumulate)


@public
def global_norm(arrays: Any) -> Result:
    """The 2-norm of all the arrays in a list, tuple or dict together; typed as `multi_sum_sq`."""
    return _squares(MultiSumSq(joined=True), _leaves(arrays)[0], 1.0)


def _leaves(arrays: Any) -> tuple[list[Array], tree.Structure]:
    if not isinstance(arrays, list | tuple | dict):
        arrays = operand_list(arrays, "arrays")
    return tree.flatten(arrays)


CLIP_FACTOR = Elementwise("clip_factor", lambda norm, most: expr.minimum(most / (norm + 1e-6), 1))
SCALE = Elementwise("scale", lambda x, factor: x * factor, _float_like_first)


@public
def clip_by_global_norm(arrays: Any, max_norm: Any) -> tuple[Any, Array]:
    """`(clipped, norm)`: the arrays times `min(1, max_norm / (norm + 1e-6))`, and their norm.

    `clipped` has the structure of `arrays`, and each array keeps its storage and floating type.
    """
    if not isinstance(max_norm, Tracer) or max_norm.shape:
        max_norm = float(constant_number(max_norm, "max_norm"))
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    leaves, structure = _leaves(arrays)
    leaves = operand_list(leaves, "arrays")
    total = global_norm(leaves)
    factor = apply(CLIP_FACTOR, total, max_norm)
    return tree.unflatten(structure, [apply(SCALE, x, factor) for x in leaves]), total
