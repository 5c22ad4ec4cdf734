"""MXNet's scatter operators, which change only what their first argument stores."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, ROW_SPARSE, ArrayType
from rowsparse.dtypes import FLOATS
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, array_operand, operand, type_of
from rowsparse.engine.elementwise import Elementwise, common_type, first_type
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.out import call
from rowsparse.ops.storage import asarray

PLUS = Elementwise("scatter_plus_scalar", lambda x, s: x + s, first_type, pattern_of=0)
MINUS = Elementwise("scatter_minus_scalar", lambda x, s: x - s, first_type, pattern_of=0)


def _with_scalar(op: Elementwise, x: Any, s: Any, out: Any, accumulate: bool) -> Array:
    x = array_operand(x, "x")
    s = operand(s, "s") if holds_tensors(s) else s
    if isinstance(s, Tracer):
        if s.shape:
            raise TypeError(f"s must be a number, not {s!r}")
    else:
        s = constant_number(s, "s")
        if x.dtype not in FLOATS:
            if not math.isfinite(s):
                raise ValueError(f"s must be finite for an array of {x.dtype}, not {s}")
            s = int(s)
    return call(op, x, operand(s, "s"), out=out, accumulate=accumulate)


@public
def scatter_plus_scalar(x: Any, s: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """Add `s` to the values that `x` stores, zeros included. Storage and element type are kept.

    For an integer array, `s` is truncated first.
    """
    return _with_scalar(PLUS, x, s, out, accumulate)


@public
def scatter_minus_scalar(x: Any, s: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """Subtract `s` from the values that `x` stores; see `scatter_plus_scalar`."""
    return _with_scalar(MINUS, x, s, out, accumulate)


@dataclass(frozen=True, eq=False)
class ScatterDivide(Elementwise):
    """Integer division runs alone, so that it can refuse a zero divisor before it writes."""

    def infer(self, *types: ArrayType) -> ArrayType:
        result = super().infer(*types)
        if types[0].stype == ROW_SPARSE != result.stype:
            raise ValueError(
                f"y of shape {types[1].shape} would repeat the rows of x, of shape {types[0].shape}"
            )
        return result

    def fuses(self, *types: ArrayType) -> bool:
        return common_type(*types) in FLOATS

    def run(self, x: Array, y: Array) -> Array:
        plain, is_zero = _INTEGER_STEPS[self.pattern_of]
        with no_fallback_warnings():
            zeros = apply(is_zero, x, y)
            if (zeros.data if isinstance(zeros, SparseArray) else zeros).any():
                raise IntegerDivisionError("y is zero, or lacks a row, where it divides an integer")
            return apply(plain, x, y)


class IntegerDivisionError(ValueError, ZeroDivisionError):
    pass


_ON_ROWS = ScatterDivide("scatter_elemwise_div", lambda x, y: x / y, pattern_of=0)
_ON_ALL = replace(_ON_ROWS, pattern_of=None, sparse=())
_INTEGER_STEPS = {
    op.pattern_of: [
        Elementwise(op.name, formula, pattern_of=op.pattern_of, sparse=op.sparse)
        for formula in (op.formula, lambda x, y: y.equals(0).cast(x.dtype))
    ]
    for op in (_ON_ROWS, _ON_ALL)
}


@public
def scatter_elemwise_div(x: Any, y: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """`x / y` at the rows that a row-sparse `x` stores; plain division for any other `x`.

    A row that `y` lacks divides by zero. Integers keep their type and truncate, and for them a
    zero divisor raises `ValueError`.
    """
    x, y = array_operand(x, "x"), operand(y, "y")
    if type_of(x).stype != ROW_SPARSE:
        return call(_ON_ALL, x, y, out=out, accumulate=accumulate)
    if type_of(y).stype == CSR:
        y = asarray(y, ROW_SPARSE)
    return call(_ON_ROWS, x, y, out=out, accumulate=accumulate)
