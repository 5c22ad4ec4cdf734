"""exp, log and their relatives as branch-free arithmetic.

The C library computes one element per call; these formulas fill whole vector registers. They are
within four units in the last place, for float32 and float64.
"""

import math
from collections.abc import Iterable

import numpy as np

from rowsparse.dtypes import FLOAT32, INT32, INT64, DType
from rowsparse.program.expr import Expr, call, const, where

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def bits_type(x: Expr) -> DType:
    """Return the signed integer type that is as wide as the floating-point `x`."""
    return INT32 if x.dtype == FLOAT32 else INT64


def polynomial(x: Expr, coefficients: Iterable[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule, given its coefficients from the lowest degree up."""
    *lower, highest = coefficients
    result = const(highest, x.dtype)
    for coefficient in reversed(lower):
        result = call("fma", result, x, coefficient)
    return result


def nearest_integer(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """Return the integer nearest `x * scale`, which must be small, as a float and as an integer."""
    shifter = const(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)  # whose spacing is 1
    shifted = call("fma", x, scale, shifter)
    return shifted - shifter, shifted.view(bits_type(x)) - shifter.view(bits_type(x))


def powers_of_two(n: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """Return two powers of two whose product is `2 ** n`, which may be subnormal or overflow."""
    info, half = np.finfo(dtype), n >> 1
    a, b = (((k + (info.maxexp - 1)) << info.nmant).view(dtype) for k in (half, n - half))
    return a, b


def _reduce_exponent(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return a small `p` and two powers of two, `a` and `b`, with `exp(x) = (1 + p) * a * b`."""
    info = np.finfo(x.dtype)
    limit = (info.maxexp + info.nmant + 2) * math.log(2)
    x = where(x > limit, limit, where(x < -limit, -limit, x))
    n, whole = nearest_integer(x, 1 / math.log(2))
    r = call("fma", n, -_LN2_LOW, call("fma", n, -_LN2_HIGH, x))
    degree = 7 if x.dtype == FLOAT32 else 13
    p = call("fma", r * r, polynomial(r, (1 / math.factorial(k) for k in range(2, degree + 1))), r)
    return p, *powers_of_two(whole, x.dtype)


def exp(x: Expr) -> Expr:
    """Return `e ** x`, from a range reduction and a Taylor polynomial."""
    p, a, b = _reduce_exponent(x)
    return (1 + p) * a * b


def expm1(x: Expr) -> Expr:
    """Return `exp(x) - 1`, without cancellation near zero."""
    p, a, b = _reduce_exponent(x)
    scale = a * b
    return where(x > 40, (1 + p) * a * b, where(x.equals(0), x, call("fma", p, scale, scale - 1)))


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Return `f` near 0 and a whole `n` such that `x = (1 + f) * 2**n`, for a positive `x`."""
    info, integer = np.finfo(x.dtype), bits_type(x)
    subnormal = x < float(info.smallest_normal)
    bits = where(subnormal, x * 2.0**info.nmant, x).view(integer)
    whole = (bits - const(math.sqrt(0.5), x.dtype).view(integer)) >> info.nmant
    f = (bits - (whole << info.nmant)).view(x.dtype) - 1
    return f, where(subnormal, whole - info.nmant, whole).cast(INT32).cast(x.dtype)


def log(x: Expr) -> Expr:
    """Return the natural logarithm, from the exponent's bits and a series in the mantissa."""
    f, n = split_exponent(x)
    s = f / (2 + f)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    terms = 4 if x.dtype == FLOAT32 else 10
    tail = s * s * polynomial(s * s, (2 / (2 * k + 3) for k in range(terms)))
    result = call("fma", n, _LN2_HIGH, call("fma", n, _LN2_LOW, call("fma", s, tail - f, f)))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    """Return `log(1 + x)`, corrected for the bits that rounding `1 + x` loses."""
    u = 1 + x
    lost = where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return where(x.equals(0), x, log(u) + lost)


def tanh(x: Expr) -> Expr:
    """Return the hyperbolic tangent, from an `expm1` that cannot overflow."""
    e = expm1(-2 * abs(x))
    return call("copysign", e / (e + 2), x)


def sigmoid(x: Expr) -> Expr:
    """Return `1 / (1 + exp(-x))`, in a form that cannot overflow."""
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


def softplus(x: Expr) -> Expr:
    """Return `log(1 + exp(x))`, in a form that cannot overflow."""
    return where(x > 0, x, 0) + log1p(exp(-abs(x)))


def excess(x: Expr, y: Expr) -> Expr:
    """Return `x - y`, but zero where the two are the same infinity."""
    return where(x.equals(y) & abs(x).equals(math.inf), 0, x - y)


def logaddexp(x: Expr, y: Expr) -> Expr:
    """Return `log(exp(x) + exp(y))`, in a form that cannot overflow."""
    return where(x > y, x, y) + log1p(exp(-abs(excess(x, y))))
