"""The table of primitives, which are the elementwise operations that row programs are made of.

An entry holds everything that the library knows about a primitive: its value, from which storage
rules learn whether it takes zero to zero; its derivatives, from which gradients are built; and how
the backends compute it. CONTRIBUTING.md shows how to add one.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from rowsparse.program import elementary, shortcuts
from rowsparse.program.expr import Expr, call, maximum, minimum, sign, where

# A rule takes the head gradient, the primitive's result and its arguments, and returns the gradient
# of one argument. None says that the result is piecewise constant in that argument.
DerivativeRule: TypeAlias = Callable[..., Expr] | None


@dataclass(frozen=True)
class Primitive:
    """One elementwise operation.

    Attributes:
        evaluate: Computes the result for Python floats. Storage rules call it to find the value
            at zero. It is None for operations on bits, whose value they treat as unknown.
        derivatives: One rule for each argument.
        expansion: Builds the result from other primitives, which serves every backend at once.
        llvm: The LLVM intrinsic that computes it, without its prefix and type suffix.
        triton: The Triton function that computes it.
        shortcut: For an intrinsic that calls the C library on each element, a quicker formula for
            the CPU. It returns a value and whether that holds; the library computes the rest.

    A primitive needs an `expansion`, or both `llvm` and `triton`, unless each backend has an
    instruction or an operator for it, as for `add`. Otherwise compiling it raises.
    """

    evaluate: Callable[..., float | np.generic] | None
    derivatives: tuple[DerivativeRule, ...]
    _: KW_ONLY
    expansion: Callable[..., Expr] | None = None
    llvm: str | None = None
    triton: str | None = None
    shortcut: Callable[..., tuple[Expr, Expr]] | None = None


def _power_by_base(g: Expr, out: Expr, x: Expr, p: Expr) -> Expr:
    """Return the gradient of `x ** p` with respect to `x`, which is zero where `p` is zero."""
    return g * where(p.equals(0), 0, p * call("pow", x, p - 1))


def _power_by_exponent(g: Expr, out: Expr, x: Expr, p: Expr) -> Expr:
    """Return the gradient of `x ** p` with respect to `p`, which is zero if `x == 0 <= p`."""
    return g * where(x.equals(0) & (p >= 0), 0, out * call("log", x))


def _share(g: Expr, a: Expr, b: Expr) -> Expr:
    """Return `g` where `a > b`, half of it where they tie, and zero elsewhere."""
    return where(a > b, g, where(a.equals(b), 0.5 * g, 0))


PRIMITIVES: dict[str, Primitive] = {
    # Arithmetic
    "add": Primitive(np.add, (lambda g, out, x, y: g, lambda g, out, x, y: g)),
    "sub": Primitive(np.subtract, (lambda g, out, x, y: g, lambda g, out, x, y: -g)),
    "mul": Primitive(np.multiply, (lambda g, out, x, y: g * y, lambda g, out, x, y: g * x)),
    "div": Primitive(np.divide, (lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out) / y)),
    "neg": Primitive(np.negative, (lambda g, out, x: -g,)),
    "abs": Primitive(np.abs, (lambda g, out, x: g * sign(x),), llvm="fabs", triton="tl.abs"),
    "fma": Primitive(
        lambda x, y, z: x * y + z,
        (lambda g, out, x, y, z: g * y, lambda g, out, x, y, z: g * x, lambda g, out, x, y, z: g),
        llvm="fmuladd",
        triton="tl.fma",
    ),
    "copysign": Primitive(
        np.copysign,
        (lambda g, out, x, y: g * sign(x) * sign(out), None),
        llvm="copysign",
        triton="copysign",
    ),
    # Elementary functions
    "pow": Primitive(
        np.power,
        (_power_by_base, _power_by_exponent),
        llvm="pow",
        triton="power",
        shortcut=shortcuts.power,
    ),
    "sqrt": Primitive(np.sqrt, (lambda g, out, x: g * (0.5 / out),), llvm="sqrt", triton="tl.sqrt"),
    "sin": Primitive(
        np.sin,
        (lambda g, out, x: g * call("cos", x),),
        llvm="sin",
        triton="tl.sin",
        shortcut=shortcuts.sin,
    ),
    "cos": Primitive(
        np.cos,
        (lambda g, out, x: -(g * call("sin", x)),),
        llvm="cos",
        triton="tl.cos",
        shortcut=shortcuts.cos,
    ),
    "exp": Primitive(np.exp, (lambda g, out, x: g * out,), expansion=elementary.exp),
    "expm1": Primitive(
        np.expm1, (lambda g, out, x: g * call("exp", x),), expansion=elementary.expm1
    ),
    "log": Primitive(np.log, (lambda g, out, x: g / x,), expansion=elementary.log),
    "log1p": Primitive(np.log1p, (lambda g, out, x: g / (1 + x),), expansion=elementary.log1p),
    "tanh": Primitive(np.tanh, (lambda g, out, x: g * (1 - out * out),), expansion=elementary.tanh),
    "sigmoid": Primitive(
        lambda x: 1 / (1 + np.exp(-x)),
        (lambda g, out, x: g * (out * call("sigmoid", -x)),),
        expansion=elementary.sigmoid,
    ),
    "softplus": Primitive(
        lambda x: np.logaddexp(0, x),
        (lambda g, out, x: g * call("sigmoid", x),),
        expansion=elementary.softplus,
    ),
    "logaddexp": Primitive(
        np.logaddexp,
        (
            lambda g, out, x, y: g * call("sigmoid", elementary.excess(x, y)),
            lambda g, out, x, y: g * call("sigmoid", elementary.excess(y, x)),
        ),
        expansion=elementary.logaddexp,
    ),
    # Rounding to whole numbers
    "floor": Primitive(np.floor, (None,), llvm="floor", triton="tl.floor"),
    "ceil": Primitive(np.ceil, (None,), llvm="ceil", triton="tl.ceil"),
    "trunc": Primitive(np.trunc, (None,), llvm="trunc", triton="truncate"),
    # Comparison and selection
    "lt": Primitive(np.less, (None, None)),
    "le": Primitive(np.less_equal, (None, None)),
    "eq": Primitive(np.equal, (None, None)),
    "and": Primitive(np.logical_and, (None, None)),
    "or": Primitive(np.logical_or, (None, None)),
    "maximum": Primitive(
        np.maximum,
        (lambda g, out, x, y: _share(g, x, y), lambda g, out, x, y: _share(g, y, x)),
        expansion=maximum,
    ),
    "minimum": Primitive(
        np.minimum,
        (lambda g, out, x, y: _share(g, y, x), lambda g, out, x, y: _share(g, x, y)),
        expansion=minimum,
    ),
    "where": Primitive(
        lambda condition, a, b: a if condition else b,
        (None, lambda g, out, c, a, b: where(c, g, 0), lambda g, out, c, a, b: where(c, 0, g)),
        triton="tl.where",
    ),
    # Conversions, and operations on bits
    "cast": Primitive(float, (lambda g, out, x: g.cast(x.dtype),)),
    "round": Primitive(float, (lambda g, out, x: g,)),  # to the precision of a half type
    "view": Primitive(None, (None,)),
    "xor": Primitive(None, (None, None)),
    "shl": Primitive(None, (None, None)),
    "shr": Primitive(None, (None, None)),
}


def find_primitive(name: str) -> Primitive:
    """Return the table's entry for `name`, or raise `NotImplementedError` if there is none."""
    if name not in PRIMITIVES:
        raise NotImplementedError(f"{name!r} is not a primitive; add it to PRIMITIVES")
    return PRIMITIVES[name]


def spelling(name: str, language: str) -> str:
    """Return the function that computes a primitive in `language`, which is "llvm" or "triton"."""
    function: str | None = getattr(find_primitive(name), language)
    if function is None:
        raise NotImplementedError(
            f"the primitive {name!r} has no {language} spelling; give it one, or an expansion"
        )
    return function
