"""sin, cos and pow as branch-free arithmetic, for all but rare arguments.

The C library computes one element per call, and these formulas fill whole vector registers. Each
returns its value and whether that holds. It does not for huge angles, or for powers with an
infinite or NaN argument, which are left to the library. The formulas need an "fma" that rounds only
once, and are then within two units in the last place. A power that its type can hold is exact.
"""

import math
from fractions import Fraction

import numpy as np

from rowsparse.dtypes import FLOAT32, FLOAT64, INT64, DType
from rowsparse.program import elementary
from rowsparse.program.elementary import bits_type, polynomial
from rowsparse.program.expr import Expr, ExprLike, call, const, where

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
_LN2_HIGH = round(_LN2 * 2**40) / 2**40  # so few bits that its product with any exponent is exact
_LN2_LOW = float(_LN2 - Fraction(_LN2_HIGH))
# Below these angles, three parts of pi / 2 give every digit of the remainder.
_LARGEST_ANGLE = {FLOAT32: 2.0**18, FLOAT64: 2.0**36}


def _parts(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Return `count` floats of `dtype`, from the largest down, whose sum is nearest `number`."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number - sum(map(Fraction, parts))))))
    return parts


def _fma(x: ExprLike, y: ExprLike, z: ExprLike) -> Expr:
    return call("fma", x, y, z)


def _shifted_sine(x: Expr, quarter_turns: int) -> tuple[Expr, Expr]:
    """Return `sin(x + quarter_turns * pi / 2)` for `x >= 0`, and whether that holds."""
    info, bits = np.finfo(x.dtype), bits_type(x)
    (n, whole), r = elementary.nearest_integer(x, 2 / math.pi), x
    for part in _parts(_HALF_PI, x.dtype, 3):
        r = _fma(n, -part, r)
    square, degree = r * r, 10 if x.dtype == FLOAT32 else 17
    taylor = [(-1) ** (k // 2) / math.factorial(k) for k in range(degree + 1)]
    sine = _fma(r * square, polynomial(square, taylor[3::2]), r)
    cosine = polynomial(square, taylor[::2])
    quadrant = whole + quarter_turns
    value = where((quadrant & 1).equals(0), sine, cosine)
    sign = (quadrant & 2) << (info.bits - 2)
    return (value.view(bits) ^ sign).view(x.dtype), x <= _LARGEST_ANGLE[x.dtype]


def sin(x: Expr) -> tuple[Expr, Expr]:
    """Return the sine, from a reduction by quarter turns and Taylor polynomials."""
    value, holds = _shifted_sine(abs(x), 0)
    return value * call("copysign", 1, x), holds


def cos(x: Expr) -> tuple[Expr, Expr]:
    """Return the cosine, as the sine a quarter turn later."""
    return _shifted_sine(abs(x), 1)


def _within(x: Expr, limit: float) -> Expr:
    """Clip `x` to the range from `-limit` to `limit`."""
    x = where(x < limit, x, limit)
    return where(x > -limit, x, -limit)


def _single_power(x: Expr, p: Expr) -> Expr:
    """Return `x ** p` for a positive float32 `x`, by short series in float64."""
    f, n = elementary.split_exponent(x)
    f, n = f.cast(FLOAT64), n.cast(FLOAT64)
    s = f / (2 + f)
    log2 = _fma(s, polynomial(s * s, (2 / (2 * k + 1) / math.log(2) for k in range(7))), n)
    y = _within(p.cast(FLOAT64) * log2, 200)
    n, whole = elementary.nearest_integer(y, 1)
    fraction = polynomial(y - n, (math.log(2) ** k / math.factorial(k) for k in range(8)))
    return (fraction.view(INT64) + (whole << 52)).view(FLOAT64).cast(FLOAT32)


def _product(x: Expr, y: ExprLike) -> tuple[Expr, Expr]:
    """Return the rounded product, and what rounding has lost."""
    rounded = x * y
    return rounded, _fma(x, y, -rounded)


def _sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """Return the rounded sum, and what rounding has lost. `larger` may also be zero."""
    rounded = larger + smaller
    return rounded, smaller - (rounded - larger)


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """Return the logarithm of a positive float64 to about 64 bits, as a value and a correction.

    It is `n log(2) + 2 atanh(s)`. The first two terms of the series in `s` carry corrections too.
    """
    f, n = elementary.split_exponent(x)
    divisor, divisor_low = _sum(const(2, FLOAT64), f)
    s = f * (inverse := 1 / divisor)
    s_low = _fma(-s, divisor_low, _fma(-s, divisor, f)) * inverse
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    factor, factor_low = _parts(Fraction(2, 3), FLOAT64, 2)
    term, low = _product(cube, factor)
    low = _fma(_fma(square_low, s, cube_low), factor, low)
    low = _fma(s_low + s_low, _fma(square, square + 1, 1), low)  # by the derivative of the series
    tail = polynomial(square, (2 / (2 * k + 5) for k in range(10)))
    low = _fma(cube, _fma(square, tail, factor_low), low)
    series, series_low = _sum(s + s, term)
    high, high_low = _sum(n * _LN2_HIGH, series)
    return _sum(high, _fma(n, _LN2_LOW, low + series_low + high_low))


def _double_power(x: Expr, p: Expr) -> Expr:
    """Return `x ** p` for a positive float64 `x`."""
    log, log_low = _precise_log(x)
    y, y_low = _product(p, log)
    y_low, y = where(abs(y) < 800, _fma(p, log_low, y_low), 0), _within(y, 800)
    n, whole = elementary.nearest_integer(y, 1 / math.log(2))
    r, r_low = _fma(n, -_LN2_HIGH, y), _fma(n, -_LN2_LOW, y_low)
    head, head_low = _sum(const(1, FLOAT64), r)
    tail = r * r * polynomial(r, (1 / math.factorial(k) for k in range(2, 14)))
    a, b = elementary.powers_of_two(whole, FLOAT64)
    return (head + (tail + _fma(r_low, head + tail, head_low))) * a * b


def power(x: Expr, p: Expr) -> tuple[Expr, Expr]:
    """Return `x ** p`, as `exp(p * log(x))` with a logarithm of more than the usual precision."""
    size = (_single_power if x.dtype == FLOAT32 else _double_power)(abs(x), p)
    size = where(x.equals(0), where(p < 0, math.inf, p.equals(0).cast(x.dtype)), size)
    is_whole, half = call("floor", p).equals(p), p * 0.5
    signed = where(call("floor", half) < half, call("copysign", size, x), size)
    value = where(is_whole, signed, where(x < 0, math.nan, size))
    return value, (abs(x) < math.inf) & (abs(p) < math.inf)
