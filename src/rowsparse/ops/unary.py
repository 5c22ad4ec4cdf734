"""Elementwise functions of one array.

Those that take 0 to 0 keep the array's storage, and the others give a dense result.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.types import DENSE, ROW_SPARSE, ArrayType, array_type
from rowsparse.dtypes import FLOAT64, FLOATS, DType
from rowsparse.engine.dispatch import operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, common_type, float_type
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.program import expr
from rowsparse.program.expr import Expr, where


class Unary(Protocol):
    """The signature of a public elementwise function of one array."""

    def __call__(
        self, x: ArrayLike, *, out: Output | None = None, accumulate: bool = False
    ) -> Result: ...


_DOCSTRING = """{summary}

Args:
    x: An array of any storage type, or a number.
    out: An array to write the result to, which is dense or has the result's storage. It may be `x`.
    accumulate: Whether to add the result to `out` instead of overwriting it.

Returns:
    {storage}
    {element_type}
    If `out` is given, it is returned.

Raises:
    ValueError: If `out` is read-only, has the wrong shape or storage, or is missing with
        `accumulate`.
    TypeError: If `x` is {refused}, or if `out` cannot hold the result's type or is
        given while the call is traced.

Example:
    >>> import numpy as np, rowsparse as rs
    >>> rs.{name}(np.array({given}))
    {expected}
"""
_KEEPS_STORAGE = "An array with the shape and storage of `x`."
_DENSE_RESULT = (
    "A dense array, since 0 does not map to 0. A sparse `x` gives a `StorageFallbackWarning`."
)
_KEEPS_TYPE = "It has the element type of `x`."
_FLOAT_RESULT = "Floating-point types are kept, and integers become floats as in `numpy.sqrt`."


def _unary(
    name: str,
    summary: str,
    example: tuple[list[float], str],
    formula: Callable[[Expr], Expr] | None = None,
    *,
    numpy_name: str | None = None,
) -> Unary:
    """Build a public elementwise function and its docstring.

    Args:
        name: The name of the function and of its operator.
        summary: The first sentence of the docstring.
        example: The values that the docstring's example passes, and what it prints.
        formula: The value of one element, in the argument's type. With None, the function is the
            floating-point primitive called `name`.
        numpy_name: The name of the NumPy ufunc that calls the function, if it is not `name`.
    """
    dtype = common_type if formula else float_type
    op = Elementwise(name, formula or partial(expr.call, name), dtype, keeps_zeros=True)
    dense = op.storage(array_type((1,), FLOAT64, ROW_SPARSE)).stype == DENSE

    def function(x: ArrayLike, *, out: Output | None = None, accumulate: bool = False) -> Result:
        return apply_with_out(op, operand(x, "x"), out=out, accumulate=accumulate)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(
        name=name,
        summary=summary,
        storage=_DENSE_RESULT if dense else _KEEPS_STORAGE,
        element_type=_KEEPS_TYPE if formula else _FLOAT_RESULT,
        refused="bool or not numeric" if formula else "not numeric",
        given=example[0],
        expected=example[1],
    )
    return implements(numpy_name or name)(function)


def _rounding(name: str, summary: str, example: tuple[list[float], str]) -> Unary:
    """Build a function that rounds floats by the primitive `name`, and copies integers."""
    return _unary(name, summary, example, lambda x: expr.call(name, x) if x.dtype in FLOATS else x)


identity = _unary(
    "identity",
    "Return a copy of `x`.",
    ([1, 2], "array([1, 2])"),
    lambda x: x,
    numpy_name="positive",
)
negative = _unary(
    "negative", "Return `-x`, elementwise.", ([1, -2], "array([-1,  2])"), lambda x: -x
)
square = _unary(
    "square", "Return `x * x`, elementwise.", ([-2, 3], "array([4, 9])"), lambda x: x * x
)
abs = _unary(
    "abs",
    "Return the absolute value of each element of `x`.",
    ([-2, 3], "array([2, 3])"),
    Expr.__abs__,
    numpy_name="absolute",
)
sign = _unary(
    "sign",
    "Return -1 where `x` is negative, 0 where it is zero and 1 where it is positive.",
    ([-5, 0, 3], "array([-1,  0,  1])"),
    expr.sign,
)
relu = _unary(
    "relu",
    "Return `x` with its negative elements replaced by 0.",
    ([-2, 3], "array([0, 3])"),
    lambda x: where(x <= 0, 0, x),
)
floor = _rounding("floor", "Return `x` rounded down.", ([-1.5, 1.5], "array([-2.,  1.])"))
ceil = _rounding("ceil", "Return `x` rounded up.", ([-1.5, 1.5], "array([-1.,  2.])"))
trunc = _rounding("trunc", "Return `x` rounded toward zero.", ([-1.5, 1.5], "array([-1.,  1.])"))
sqrt = _unary(
    "sqrt", "Return the square root of each element of `x`.", ([4.0, 9.0], "array([2., 3.])")
)
tanh = _unary(
    "tanh",
    "Return the hyperbolic tangent of each element of `x`.",
    ([0.0, 1.0], "array([0.        , 0.76159416])"),
)
sin = _unary(
    "sin",
    "Return the sine of each element of `x`, which is in radians.",
    ([0.0, 1.0], "array([0.        , 0.84147098])"),
)
cos = _unary(
    "cos",
    "Return the cosine of each element of `x`, which is in radians.",
    ([0.0, 1.0], "array([1.        , 0.54030231])"),
)
expm1 = _unary(
    "expm1",
    "Return `exp(x) - 1`, elementwise, without losing accuracy near zero.",
    ([1e-20], "array([1.e-20])"),
)
log1p = _unary(
    "log1p",
    "Return `log(1 + x)`, elementwise, without losing accuracy near zero.",
    ([1e-20], "array([1.e-20])"),
)
exp = _unary(
    "exp",
    "Return the exponential of each element of `x`.",
    ([0.0, 1.0], "array([1.        , 2.71828183])"),
)
log = _unary(
    "log",
    "Return the natural logarithm of each element of `x`.",
    ([1.0, 2.0], "array([0.        , 0.69314718])"),
)
sigmoid = _unary(
    "sigmoid",
    "Return `1 / (1 + exp(-x))`, elementwise, without overflow.",
    ([0.0, 1000.0], "array([0.5, 1. ])"),
)
softplus = _unary(
    "softplus",
    "Return `log(1 + exp(x))`, elementwise, without overflow.",
    ([1000.0], "array([1000.])"),
)


@lru_cache(maxsize=1024, typed=True)
def _clip_to(low: float | None, high: float | None) -> Elementwise:
    """Return the operator that clips to constant bounds, either of which may be None."""

    def bound(value: float, dtype: DType) -> Expr:
        if dtype not in FLOATS:
            value = max(np.iinfo(dtype).min, min(value, np.iinfo(dtype).max))
        return expr.runtime_constant(value, dtype)

    def formula(x: Expr) -> Expr:
        x = x if low is None else expr.maximum(x, bound(low, x.dtype))
        return x if high is None else expr.minimum(x, bound(high, x.dtype))

    def dtype(x: ArrayType) -> DType:
        result = common_type(x, *(type_of(b) for b in (low, high) if b is not None))
        if result not in FLOATS:
            limits = np.iinfo(result)
            if (low is not None and low > limits.max) or (high is not None and high < limits.min):
                raise ValueError(f"no {result} lies between min={low} and max={high}")
        return result

    return Elementwise("clip", formula, dtype, keeps_zeros=True)


@implements("clip")
def clip(
    x: ArrayLike,
    min: float | None = None,
    max: float | None = None,
    *,
    out: Output | None = None,
    accumulate: bool = False,
) -> Result:
    """Return `x` with each element limited to the range from `min` to `max`.

    A sparse `x` keeps its storage if the range includes 0. Otherwise the result is dense, with a
    `StorageFallbackWarning`.

    Args:
        x: An array of any storage type, or a number.
        min: The lower bound, or None for no bound.
        max: The upper bound, or None for no bound. It wins if it is below `min`.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        The clipped values. Integers become float64 if a bound is a float. If `out` is given, it is
        returned.

    Raises:
        ValueError: If a bound excludes every value of the integer type of `x`.
        TypeError: If a bound is not a number.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.clip(x, max=1.5)
        >>> z.indices, z.data
        (array([0, 2]), array([1. , 1.5]))
    """
    low = None if min is None else constant_number(min, "min")
    high = None if max is None else constant_number(max, "max")
    return apply_with_out(_clip_to(low, high), operand(x, "x"), out=out, accumulate=accumulate)
