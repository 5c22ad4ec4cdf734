"""Functions of one array. Those that take 0 to 0 keep its storage; others give a dense result."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from rowsparse.arrays.base import Array, Operand, Result
from rowsparse.arrays.types import ArrayType
from rowsparse.dtypes import FLOATS, DType
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import apply, operand, type_of
from rowsparse.engine.elementwise import Elementwise, common_type, float_type
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import call
from rowsparse.program import expr
from rowsparse.program.expr import Expr, where


class Unary(Protocol):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Result: ...


def _unary(
    name: str,
    doc: str,
    formula: Callable[[Expr], Expr] | None = None,
    dtype: Callable[..., DType] = common_type,
    numpy_name: str | None = None,
) -> Unary:
    """With no `formula`, it is the floating-point primitive of the same name."""
    if formula is None:
        formula, dtype = partial(expr.call, name), float_type
    op = Elementwise(name, formula, dtype, keeps_zeros=True)

    def function(x: Any, *, out: Any = None, accumulate: bool = False) -> Array:
        return call(op, operand(x, "x"), out=out, accumulate=accumulate)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return implements(numpy_name or name)(function)


def _rounding(name: str, doc: str) -> Unary:
    return _unary(name, doc, lambda x: expr.call(name, x) if x.dtype in FLOATS else x)


identity = _unary(
    "identity", "A copy of `x`, in the same storage.", lambda x: x, numpy_name="positive"
)
negative = _unary("negative", "`-x`.", lambda x: -x)
square = _unary("square", "`x * x`.", lambda x: x * x)
abs = _unary("abs", "The absolute value.", Expr.__abs__, numpy_name="absolute")
sign = _unary("sign", "-1, 0 or 1, as `x` is negative, zero or positive.", expr.sign)
relu = _unary("relu", "`x` where it is positive, and 0 elsewhere.", lambda x: where(x <= 0, 0, x))
floor = _rounding("floor", "`x` rounded down.")
ceil = _rounding("ceil", "`x` rounded up.")
trunc = _rounding("trunc", "`x` rounded toward zero.")
sqrt = _unary("sqrt", "The square root.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sin = _unary("sin", "The sine.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near zero.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near zero.")
exp = _unary("exp", "The exponential; dense.")
log = _unary("log", "The natural logarithm; dense.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))` without overflow; dense.")
softplus = _unary("softplus", "`log(1 + exp(x))` without overflow; dense.")


_MAXIMUM = Elementwise("maximum", expr.maximum)


def maximum(x: Operand, y: Operand) -> Result:
    return apply(_MAXIMUM, x, y)


@lru_cache(maxsize=1024, typed=True)
def _clip_to(low: float | None, high: float | None) -> Elementwise:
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
    x: Any, min: Any = None, max: Any = None, *, out: Any = None, accumulate: bool = False
) -> Result:
    """`x` limited by two numbers, or None for no limit. Storage is kept if they admit 0."""
    low = None if min is None else constant_number(min, "min")
    high = None if max is None else constant_number(max, "max")
    return call(_clip_to(low, high), operand(x, "x"), out=out, accumulate=accumulate)
