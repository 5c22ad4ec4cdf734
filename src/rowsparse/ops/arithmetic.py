"""Arithmetic on two operands, with NumPy's broadcasting and promotion."""

import math
from functools import lru_cache, partial

import numpy as np

from rowsparse.arrays.base import ArrayLike, Operand, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import NUMBER, ArrayType
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOATS, DType
from rowsparse.engine.dispatch import operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, common_type, float_type, quotient_type
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import ADD, Output, apply_with_out, output_operand
from rowsparse.ops.unary import negative
from rowsparse.program import expr
from rowsparse.program.expr import Expr

SUBTRACT = Elementwise("subtract", lambda x, y: x - y, additive=True, keeps_zeros=True)
MULTIPLY = Elementwise("multiply", lambda x, y: x * y)
DIVIDE = Elementwise("divide", lambda x, y: x / y, quotient_type)
POWER = Elementwise("power", lambda x, p: expr.call("pow", x, p), quotient_type)
LOGADDEXP = Elementwise("logaddexp", partial(expr.call, "logaddexp"), float_type, additive=True)

_MAX_UNROLLED_POWER = 4  # whole exponents up to this size become products


def _is_sparse_update(x: Operand, y: Operand, out: Output | None, accumulate: bool) -> bool:
    """Return whether a call is `dense += sparse`, which need touch only the stored entries."""
    return (
        out is x
        and isinstance(x, DENSE_ARRAYS)
        and isinstance(y, SparseArray)
        and x.shape == y.shape
        and y.dtype in FLOATS
        and not accumulate
    )


@implements("add")
def add(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x + y`, with NumPy's broadcasting and type promotion.

    Two row-sparse arrays, or two CSR arrays, give the union of what they store. With a dense array
    the result is dense. A sparse array with a scalar gives a dense result and a
    `StorageFallbackWarning`.

    Args:
        x: An array of any storage type, or a number.
        y: An array or a number that broadcasts with `x`.
        out: An array to write the result to, which is dense or has the result's storage. It may be
            one of the inputs.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        The elementwise sum. If `out` is given, it is returned.

    Raises:
        ValueError: If the shapes do not broadcast, or if `out` is read-only, has the wrong shape or
            storage, or is missing with `accumulate`.
        TypeError: If an operand is not numeric or both are bool, or if `out` cannot hold the
            result's type or is given while the call is traced.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> y = rs.RowSparseArray([10.0, 20.0], [2, 3], (4,))
        >>> z = rs.add(x, y)
        >>> z.indices, z.data
        (array([0, 2, 3]), array([ 1., 12., 20.]))
    """
    left, right, out = operand(x, "x"), operand(y, "y"), output_operand(out)
    for dense, sparse in ((left, right), (right, left)) if out is not None else ():
        if _is_sparse_update(dense, sparse, out, accumulate):
            return multiply(sparse, 1, out=out, accumulate=True)
    return apply_with_out(ADD, left, right, out=out, accumulate=accumulate)


@implements("subtract")
def subtract(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x - y`, with NumPy's broadcasting and type promotion.

    `x` and `y` are arrays of any storage type, or numbers. The result's storage, the options `out`
    and `accumulate`, and the errors are those of `add`.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> y = rs.RowSparseArray([10.0, 20.0], [2, 3], (4,))
        >>> z = rs.subtract(y, x)
        >>> z.indices, z.data
        (array([0, 2, 3]), array([-1.,  8., 20.]))
    """
    left, right, out = operand(x, "x"), operand(y, "y"), output_operand(out)
    if _is_sparse_update(left, right, out, accumulate):
        return negative(right, out=out, accumulate=True)
    return apply_with_out(SUBTRACT, left, right, out=out, accumulate=accumulate)


@implements("multiply")
def multiply(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x * y`, with NumPy's broadcasting and type promotion.

    Two sparse arrays of one kind give the intersection of what they store. A sparse array times a
    dense array or a scalar keeps its pattern. An entry that a sparse operand lacks stays absent,
    even times NaN or infinity.

    `x` and `y` are arrays of any storage type, or numbers. The options `out` and `accumulate`, and
    the errors, are those of `add`.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> y = rs.RowSparseArray([10.0, 20.0], [2, 3], (4,))
        >>> z = rs.multiply(x, y)
        >>> z.indices, z.data
        (array([2]), array([20.]))
    """
    return apply_with_out(
        MULTIPLY, operand(x, "x"), operand(y, "y"), out=out, accumulate=accumulate
    )


@implements("divide")
def divide(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x / y`, with NumPy's broadcasting and type promotion. Integers give float64.

    A sparse array over a dense array or a scalar keeps its pattern: an entry that it lacks stays
    absent, even over zero or NaN. A sparse divisor gives a dense result and a
    `StorageFallbackWarning`; `scatter_elemwise_div` divides only the stored rows.

    `x` and `y` are arrays of any storage type, or numbers. The options `out` and `accumulate`, and
    the errors, are those of `add`, except that both operands may be bool.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.divide(x, 4)
        >>> z.indices, z.data
        (array([0, 2]), array([0.25, 0.5 ]))
    """
    return apply_with_out(DIVIDE, operand(x, "x"), operand(y, "y"), out=out, accumulate=accumulate)


@implements("logaddexp")
def logaddexp(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `log(exp(x) + exp(y))`, with NumPy's broadcasting, and without overflow.

    `x` and `y` are arrays of any storage type, or numbers. The result is a dense floating-point
    array. A sparse operand gives a `StorageFallbackWarning`, unless the other is a dense array. The
    options `out` and `accumulate`, and the errors, are those of `add`, except that both operands
    may be bool.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.logaddexp(0, np.array([0.0, 1000.0])).round(3).tolist()
        [0.693, 1000.0]
    """
    return apply_with_out(
        LOGADDEXP, operand(x, "x"), operand(y, "y"), out=out, accumulate=accumulate
    )


@lru_cache(maxsize=1024, typed=True)
def _power_of(p: float, p_dtype: DType | None) -> Elementwise:
    """Return the operator that raises its argument to the constant power `p`.

    `p_dtype` is the element type that the exponent came in, which takes part in promotion. It is
    None for a Python number, which adopts the type of the base.
    """

    def dtype(x: ArrayType) -> DType:
        result = common_type(x, type_of(p if p_dtype is None else np.empty((), p_dtype)))
        if result not in FLOATS and p < 0:
            raise ValueError(f"integers cannot be raised to the negative integer power p={p}")
        return result

    def formula(x: Expr) -> Expr:
        if p == 0.5:
            return expr.sqrt(x)
        if p == -0.5:  # The power of negative zero is infinity, and that of -inf is zero.
            return 1 / expr.sqrt(expr.where(x.equals(-math.inf), math.inf, x + 0))
        if p in (-1, -2):
            return _multiply_out(1 / x, -int(p))
        whole = math.isfinite(p) and p == int(p) and p >= 0
        if whole and (p <= _MAX_UNROLLED_POWER or x.dtype not in FLOATS):
            return _multiply_out(x, int(p))
        return expr.call("pow", x, expr.runtime_constant(p, x.dtype))

    return Elementwise("power", formula, dtype, keeps_zeros=True)


def _multiply_out(x: Expr, n: int) -> Expr:
    """Return `x ** n` as a product, by repeated squaring."""
    if n < 2:
        return x if n else expr.const(1, x.dtype)
    half = _multiply_out(x, n // 2)
    return half * half * x if n % 2 else half * half


@implements("power")
def power(
    x: ArrayLike, p: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x ** p`, elementwise.

    A sparse `x` keeps its storage if `p` is a positive number. Since its value decides the storage,
    such an exponent is a constant of a trace. An array of exponents gives a dense floating-point
    result.

    Args:
        x: An array of any storage type, or a number.
        p: The exponent, which is a number or an array that broadcasts with `x`.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        The elementwise power. If `out` is given, it is returned.

    Raises:
        ValueError: If the shapes do not broadcast, or if an integer array is raised to a constant
            negative integer.
        TypeError: If an operand is not numeric.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.power(x, 3)
        >>> z.indices, z.data
        (array([0, 2]), array([1., 8.]))
    """
    base, exponent = operand(x, "x"), operand(p, "p")
    p_type = type_of(exponent)
    is_constant = not p_type.shape and not isinstance(exponent, Tracer)
    if isinstance(exponent, Tracer) and p_type.stype == NUMBER and exponent._trace.has_constants:
        is_constant = type_of(base).stype != NUMBER
    if not is_constant or type_of(base).stype == NUMBER:
        return apply_with_out(POWER, base, exponent, out=out, accumulate=accumulate)
    op = _power_of(constant_number(exponent, "p"), None if p_type.stype == NUMBER else p_type.dtype)
    return apply_with_out(op, base, out=out, accumulate=accumulate)
