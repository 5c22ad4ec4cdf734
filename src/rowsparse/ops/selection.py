"""Comparisons, and the operators that choose between their operands element by element."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from rowsparse.arrays.base import ArrayLike, Operand, Result
from rowsparse.arrays.types import NUMBER, SPARSE, ArrayType
from rowsparse.backends.dense import DeviceArray
from rowsparse.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType
from rowsparse.engine.dispatch import apply, is_transpose, operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, common_type
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.program import expr
from rowsparse.program.expr import Expr

T = TypeVar("T")

_TRUE, _FALSE = expr.const(1, BOOL), expr.const(0, BOOL)


@dataclass(frozen=True, eq=False)
class _Test(Elementwise):
    """An operator whose formula gives a bool, from arguments of the type `compared_as`."""

    compared_as: DType = FLOAT64
    differentiable, allows_bool = False, True

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        return self.formula(*(x.cast(self.compared_as).rounded(self.compared_as) for x in args))


class _Choice(Elementwise):
    """An operator that copies one of its arguments, and so works on bools too."""

    allows_bool = True


class _Constant(NamedTuple):
    """An argument that is fixed in an operator."""

    position: int
    value: float
    type: ArrayType


def _operand(x: ArrayLike, name: str) -> Result:
    """Convert an argument as `operand` does, but keep an integer that only uint64 can hold."""
    return operand(np.uint64(x) if type(x) is int and 2**63 <= x < 2**64 else x, name)


def _merged(
    constants: tuple[_Constant, ...], args: tuple[T, ...], make: Callable[[_Constant], T]
) -> list[T]:
    """Return `args` with each of `constants` made and put at its position."""
    merged = list(args)
    for constant in constants:
        merged.insert(constant.position, make(constant))
    return merged


@lru_cache(maxsize=1024)
def _with_constants(op: Elementwise, constants: tuple[_Constant, ...]) -> Elementwise:
    """Return `op` with some arguments fixed."""

    def formula(*args: Expr) -> Expr:
        def make(constant: _Constant) -> Expr:
            number = expr.runtime_constant(constant.value, args[0].dtype)
            return number.rounded(op.compared_as) if isinstance(op, _Test) else number

        return op.formula(*_merged(constants, args, make))

    def dtype(*types: ArrayType) -> DType:
        result = op.dtype(*_merged(constants, types, lambda constant: constant.type))
        for _, value, _ in constants if result.kind in "iu" else ():
            if not np.iinfo(result).min <= value <= np.iinfo(result).max:
                raise ValueError(f"the Python integer {value} does not fit {result}")
        return result

    return replace(op, formula=formula, dtype=dtype)


def _apply(op: Elementwise, *args: Operand) -> Result:
    """Apply `op`. If any argument is sparse, numbers become constants of the operator.

    Their values decide the result's storage: `maximum(x, 0)` is sparse, but `maximum(x, 1)` is not.
    """
    if not any(type_of(x).stype in SPARSE or is_transpose(x) for x in args):
        return apply(op, *args)
    constants = tuple(
        _Constant(k, constant_number(x, "a number beside a sparse array"), type_of(x))
        for k, x in enumerate(args)
        if _is_fixed(x)
    )
    op = _with_constants(op, constants) if constants else op
    return apply(op, *(x for x in args if not _is_fixed(x)))


def _is_fixed(x: Operand) -> bool:
    """Return whether `x` is a Python or NumPy number whose value can be known."""
    if isinstance(x, Tracer):
        return x._type.stype == NUMBER and x._trace.has_constants
    return not type_of(x).shape and type_of(x).dtype != BOOL and not isinstance(x, DeviceArray)


@lru_cache(maxsize=256)
def _test(name: str, formula: Callable[..., Expr], dtype: DType) -> _Test:
    return _Test(name, formula, lambda *_: BOOL, additive=True, compared_as=dtype)


def _compare(name: str, formula: Callable[..., Expr], *args: Operand) -> Result:
    """Apply a test, in a type that holds all its arguments."""
    types = list(map(type_of, args))
    dtype, numbers = common_type(*types), [x for x in args if type_of(x).stype == NUMBER]
    if dtype in FLOATS and not any(t.dtype in FLOATS for t in types):
        # uint64 with a signed type promotes to float64, which loses digits. That is harmless where
        # the signed value is negative. Elsewhere, the two are compared as uint64.
        signed = next(x for x, t in zip(args, types, strict=True) if t.dtype.kind == "i")
        rough, exact = (_apply(_test(name, formula, x), *args) for x in (dtype, UINT64))
        if _is_fixed(signed):
            return rough if constant_number(signed, "an integer") < 0 else exact
        return where(less(signed, 0), rough, exact)
    if dtype == UINT64:
        dtype = FLOAT64 if any(constant_number(x, "an integer") < 0 for x in numbers) else dtype
    elif dtype == BOOL or (numbers and dtype not in FLOATS):
        dtype = INT64
    return _apply(_test(name, formula, dtype), *args)


class Comparison(Protocol):
    """The signature of a public comparison."""

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Result: ...


_DOCSTRING = """Return `x {sign} y`, elementwise, with NumPy's broadcasting.

Args:
    x: An array of any storage type, or a number.
    y: An array or a number that broadcasts with `x`.

Returns:
    An array of bools. It is sparse if the comparison is false wherever the sparse arguments store
    nothing, as for `x != 0` and `x > 1`. Otherwise it is dense, with a `StorageFallbackWarning`
    unless an argument is a dense array.

Raises:
    ValueError: If the shapes do not broadcast.
    TypeError: If an argument is not numeric.

Example:
    >>> import numpy as np, rowsparse as rs
    >>> rs.{name}(np.array([1, 2, 3]), 2).tolist()
    {expected}
"""


def _comparison(name: str, sign: str, expected: str, formula: Callable[..., Expr]) -> Comparison:
    """Build a public comparison and its docstring."""

    def function(x: ArrayLike, y: ArrayLike) -> Result:
        return _compare(name, formula, _operand(x, "x"), _operand(y, "y"))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(name=name, sign=sign, expected=expected)
    return implements(name)(function)


equal = _comparison("equal", "==", "[False, True, False]", Expr.equals)
not_equal = _comparison(
    "not_equal", "!=", "[True, False, True]", lambda x, y: expr.where(x.equals(y), _FALSE, _TRUE)
)
less = _comparison("less", "<", "[True, False, False]", Expr.__lt__)
less_equal = _comparison("less_equal", "<=", "[True, True, False]", Expr.__le__)
greater = _comparison("greater", ">", "[False, False, True]", Expr.__gt__)
greater_equal = _comparison("greater_equal", ">=", "[False, True, True]", Expr.__ge__)


def _on_bools(name: str, formula: Callable[..., Expr]) -> None:
    """Register the operator behind `&`, `|` or `~`, which takes only arrays of bools."""

    def function(*given: ArrayLike) -> Result:
        args = [_operand(x, "an operand") for x in given]
        if any(type_of(x).dtype != BOOL for x in args):
            raise TypeError(f"{name} takes arrays of bools, such as the results of comparisons")
        return _compare(name, formula, *args)

    implements(name)(function)


_on_bools("bitwise_and", lambda x, y: expr.where(x > 0, y > 0, _FALSE))
_on_bools("bitwise_or", lambda x, y: x + y > 0)
_on_bools("invert", lambda x: x.equals(0))


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf if x.dtype in FLOATS else x.equals(x)


@implements("isfinite")
def isfinite(x: ArrayLike) -> Result:
    """Return whether each element of `x` is neither infinite nor NaN.

    Args:
        x: An array of any storage type, or a number.

    Returns:
        A dense array of bools. A sparse `x` gives a `StorageFallbackWarning`.

    Raises:
        TypeError: If `x` is not numeric.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.isfinite(np.array([1, np.inf, np.nan]))
        array([ True, False, False])
    """
    return _compare("isfinite", _is_finite, _operand(x, "x"))


_MAXIMUM = Elementwise("maximum", partial(expr.call, "maximum"), additive=True)
_MINIMUM = Elementwise("minimum", partial(expr.call, "minimum"), additive=True)


@implements("maximum")
def maximum(x: ArrayLike, y: ArrayLike) -> Result:
    """Return the larger of `x` and `y`, elementwise, or NaN where either is NaN.

    Args:
        x: An array of any storage type, or a number.
        y: Another, which broadcasts with `x`.

    Returns:
        An array that is sparse if both are, or if one is and the other is a number that is not
        positive. Where the two tie, each gets half of the gradient.

    Raises:
        ValueError: If the shapes do not broadcast.
        TypeError: If an argument is not numeric, or both are bool.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.maximum(np.array([1, 5]), 3)
        array([3, 5])
    """
    return _apply(_MAXIMUM, _operand(x, "x"), _operand(y, "y"))


@implements("minimum")
def minimum(x: ArrayLike, y: ArrayLike) -> Result:
    """Return the smaller of `x` and `y`, elementwise, or NaN where either is NaN.

    `x` and `y` are arrays of any storage type, or numbers. The result is sparse if both are, or if
    one is and the other is a number that is not negative. Broadcasting, the gradient at a tie and
    the errors are those of `maximum`.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.minimum(np.array([1, 5]), 3)
        array([1, 3])
    """
    return _apply(_MINIMUM, _operand(x, "x"), _operand(y, "y"))


_WHERE = _Choice(
    "where",
    lambda c, x, y: expr.where(c if c.dtype == BOOL else c > 0, x, y),
    lambda c, *types: common_type(*types),
    additive=True,
)


@implements("where")
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Result:
    """Return `x` where `condition` is true and `y` elsewhere, with NumPy's broadcasting.

    Args:
        condition: An array of any storage type. An element is true if it is not zero.
        x: The values where `condition` is true, as an array of any storage type or a number.
        y: The values elsewhere, in the same form.

    Returns:
        An array that is sparse if it has to be zero wherever the sparse arguments store nothing, as
        for `where(x > 1, x, 0)`.

    Raises:
        ValueError: If the shapes do not broadcast.
        TypeError: If an argument is not numeric.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.where(np.array([True, False]), 1.0, np.array([5.0, 7.0]))
        array([1., 7.])
    """
    test = _operand(condition, "condition")
    test = test if type_of(test).dtype == BOOL else not_equal(test, 0)
    return _apply(_WHERE, test, _operand(x, "x"), _operand(y, "y"))
