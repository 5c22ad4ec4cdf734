"""MXNet's scatter operators, which change only what their first argument stores."""

import math
from dataclasses import dataclass, replace

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType
from rowsparse.dtypes import FLOATS
from rowsparse.engine.dispatch import apply, array_operand, operand, type_of, written_out
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, common_type, first_type
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.ops.storage import asarray, dense_fallback

PLUS = Elementwise("scatter_plus_scalar", lambda x, s: x + s, first_type, pattern_of=0)
MINUS = Elementwise("scatter_minus_scalar", lambda x, s: x - s, first_type, pattern_of=0)


def _with_scalar(
    op: Elementwise, x: ArrayLike, s: ArrayLike, out: Output | None, accumulate: bool
) -> Array:
    """Apply `op` to `x` and the scalar `s`, which is truncated first if `x` holds integers."""
    array: Array = array_operand(x, "x", transposed=True)
    s = operand(s, "s") if holds_tensors(s) else s
    if isinstance(s, Tracer):
        if s.shape:
            raise TypeError(f"s must be a number, not {s!r}")
    else:
        s = constant_number(s, "s")
        if array.dtype not in FLOATS:
            if not math.isfinite(s):
                raise ValueError(f"s must be finite for an array of {array.dtype}, not {s}")
            s = int(s)
    return apply_with_out(op, array, operand(s, "s"), out=out, accumulate=accumulate)


@implements()
def scatter_plus_scalar(
    x: ArrayLike, s: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Add `s` to the values that `x` stores, zeros included, and leave the rest absent.

    The gradient of a sparse `x` is zero at the entries that it does not store.

    Args:
        x: An array of any storage type. A dense one stores all of its entries.
        s: A number, which is truncated first if `x` holds integers.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        An array with the storage and element type of `x`. If `out` is given, it is returned.

    Raises:
        ValueError: If `x` holds integers and `s` is not finite.
        TypeError: If `s` is not a number.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.scatter_plus_scalar(x, 10)
        >>> z.indices, z.data
        (array([0, 2]), array([11., 12.]))
    """
    return _with_scalar(PLUS, x, s, out, accumulate)


@implements()
def scatter_minus_scalar(
    x: ArrayLike, s: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Subtract `s` from the values that `x` stores, zeros included, and leave the rest absent.

    `x` is an array of any storage type, and `s` is a number. The result's type and storage, the
    gradient, the options `out` and `accumulate`, and the errors are those of `scatter_plus_scalar`.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.scatter_minus_scalar(x, 10)
        >>> z.indices, z.data
        (array([0, 2]), array([-9., -8.]))
    """
    return _with_scalar(MINUS, x, s, out, accumulate)


@dataclass(frozen=True, eq=False)
class ScatterDivide(Elementwise):
    """The operator of `scatter_elemwise_div`.

    Integer division is never fused, so that it can refuse a zero divisor before it writes.
    """

    def infer(self, *types: ArrayType) -> ArrayType:
        result = super().infer(*types)
        if types[0].stype == ROW_SPARSE != result.stype:
            raise ValueError(
                f"y of shape {types[1].shape} would repeat the rows of x, of shape {types[0].shape}"
            )
        return result

    def fuses(self, *types: ArrayType) -> bool:
        return common_type(*types) in FLOATS

    def run(self, x: ConcreteArray, y: ConcreteArray | int) -> ConcreteArray:
        divide, is_zero = _INTEGER_STEPS[self.pattern_of]
        with no_fallback_warnings():
            zeros = apply(is_zero, x, y)
            if (zeros.data if isinstance(zeros, SparseArray) else zeros).any():
                raise IntegerDivisionError("y is zero, or lacks a row, where it divides an integer")
            return apply(divide, x, y)


class IntegerDivisionError(ValueError, ZeroDivisionError):
    """The error for dividing an integer by zero, which can be caught as either base class."""


_DIVIDE_STORED_ROWS = ScatterDivide("scatter_elemwise_div", lambda x, y: x / y, pattern_of=0)
_DIVIDE_ALL = replace(_DIVIDE_STORED_ROWS, pattern_of=None, sparse=())
# For each of those two, the unchecked division and the test for a zero divisor.
_INTEGER_STEPS = {
    op.pattern_of: [
        Elementwise(op.name, formula, pattern_of=op.pattern_of, sparse=op.sparse)
        for formula in (op.formula, lambda x, y: y.equals(0).cast(x.dtype))
    ]
    for op in (_DIVIDE_STORED_ROWS, _DIVIDE_ALL)
}


@implements()
def scatter_elemwise_div(
    x: ArrayLike, y: ArrayLike, *, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Return `x / y` at the rows that a row-sparse `x` stores, or everywhere for any other `x`.

    A row that `y` lacks divides by zero. Integers keep their type, and their division truncates.

    Args:
        x: The dividend, an array of any storage type.
        y: The divisor, an array of any storage type or a number, which broadcasts with `x`.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        A row-sparse array with the rows of `x` if `x` is row-sparse, and a dense array otherwise.
        If `out` is given, it is returned.

    Raises:
        ValueError: If an integer is divided by zero (this error is also a `ZeroDivisionError`), or
            if the shapes do not broadcast or would repeat the rows of a row-sparse `x`.
        TypeError: If an operand is not numeric.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> z = rs.scatter_elemwise_div(x, np.array([2.0, 0.0, 8.0, 0.0]))
        >>> z.indices, z.data
        (array([0, 2]), array([0.5 , 0.25]))
    """
    left, right = array_operand(x, "x"), written_out(operand(y, "y"))
    if type_of(left).stype != ROW_SPARSE:
        if type_of(right).stype == DENSE and right.shape:  # An absent entry over zero is NaN.
            left = dense_fallback(left, _DIVIDE_ALL.name)
        return apply_with_out(_DIVIDE_ALL, left, right, out=out, accumulate=accumulate)
    if type_of(right).stype == CSR:
        right = asarray(right, ROW_SPARSE)
    return apply_with_out(_DIVIDE_STORED_ROWS, left, right, out=out, accumulate=accumulate)
