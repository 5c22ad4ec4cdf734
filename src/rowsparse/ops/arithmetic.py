"""Arithmetic on two operands, with NumPy's broadcasting and promotion."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import NUMBER, ArrayType
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOATS, DType
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import operand, type_of
from rowsparse.engine.elementwise import Elementwise, common_type, quotient_type
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import ADD, call, target
from rowsparse.ops.unary import negative
from rowsparse.program import expr
from rowsparse.program.expr import Expr

SUBTRACT = Elementwise("subtract", lambda x, y: x - y, additive=True, keeps_zeros=True)
MULTIPLY = Elementwise("multiply", lambda x, y: x * y)
DIVIDE = Elementwise("divide", lambda x, y: x / y, quotient_type)
POWER = Elementwise("power", lambda x, p: expr.call("pow", x, p), quotient_type)

_MULTIPLIED_OUT = 4  # whole exponents up to this size become products


def _updates_rows(x: Array, y: Array, out: Any, accumulate: bool) -> bool:
    """Whether this is `dense += sparse`, which need touch only what the sparse array stores."""
    return (
        out is x
        and isinstance(x, DENSE_ARRAYS)
        and isinstance(y, SparseArray)
        and (x.shape, True) == (y.shape, y.dtype in FLOATS)
        and not accumulate
    )


@implements("add")
def add(x: Any, y: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x + y`. Two sparse arrays of one kind give the union of what they store."""
    x, y, out = operand(x, "x"), operand(y, "y"), target(out)
    for dense, sparse in ((x, y), (y, x)) if out is not None else ():
        if _updates_rows(dense, sparse, out, accumulate):
            return multiply(sparse, 1, out=out, accumulate=True)
    return call(ADD, x, y, out=out, accumulate=accumulate)


@implements("subtract")
def subtract(x: Any, y: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x - y`. Two sparse arrays of one kind give the union of what they store."""
    x, y, out = operand(x, "x"), operand(y, "y"), target(out)
    if _updates_rows(x, y, out, accumulate):
        return negative(y, out=out, accumulate=True)
    return call(SUBTRACT, x, y, out=out, accumulate=accumulate)


@implements("multiply")
def multiply(x: Any, y: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x * y`. An entry that a sparse operand lacks stays absent, even times NaN or infinity."""
    return call(MULTIPLY, operand(x, "x"), operand(y, "y"), out=out, accumulate=accumulate)


@implements("divide")
def divide(x: Any, y: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x / y`. Sparse over a scalar stays sparse; see `scatter_elemwise_div` for other divisors."""
    return call(DIVIDE, operand(x, "x"), operand(y, "y"), out=out, accumulate=accumulate)


@lru_cache(maxsize=1024, typed=True)
def _power_of(p: float, strong: DType | None) -> Elementwise:
    def dtype(x: ArrayType) -> DType:
        result = common_type(x, type_of(p if strong is None else np.empty((), strong)))
        if result not in FLOATS and p < 0:
            raise ValueError(f"integers cannot be raised to the negative integer power p={p}")
        return result

    def formula(x: Expr) -> Expr:
        if p == 0.5:
            return expr.sqrt(x)
        whole = math.isfinite(p) and p == int(p) and p >= 0
        if whole and (p <= _MULTIPLIED_OUT or x.dtype not in FLOATS):
            return _multiply_out(x, int(p))
        return expr.call("pow", x, expr.runtime_constant(p, x.dtype))

    return Elementwise("power", formula, dtype, keeps_zeros=True)


def _multiply_out(x: Expr, n: int) -> Expr:
    if n < 2:
        return x if n else expr.const(1, x.dtype)
    half = _multiply_out(x, n // 2)
    return half * half * x if n % 2 else half * half


@implements("power")
def power(x: Any, p: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x ** p`. Storage is kept if `p` is a positive number, which is a constant of a trace.

    An array of exponents gives a dense floating-point result.
    """
    x, p = operand(x, "x"), operand(p, "p")
    exponent = type_of(p)
    is_constant = not exponent.shape and not isinstance(p, Tracer)
    if isinstance(p, Tracer) and exponent.stype == NUMBER and p._trace.has_constants:
        is_constant = type_of(x).stype != NUMBER
    if not is_constant or type_of(x).stype == NUMBER:
        return call(POWER, x, p, out=out, accumulate=accumulate)
    op = _power_of(constant_number(p, "p"), None if exponent.stype == NUMBER else exponent.dtype)
    return call(op, x, out=out, accumulate=accumulate)
