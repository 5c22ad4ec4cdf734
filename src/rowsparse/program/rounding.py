"""Stochastic rounding to half types, so that steps smaller than their spacing still add up."""

from collections.abc import Iterable

from rowsparse.dtypes import FLOAT16, FLOAT32, HALVES, UINT32, DType
from rowsparse.program.expr import Expr, call, position, where

_SMALLEST_NORMAL_HALF = 2.0**-14


def _noise(place: Expr, seed: Expr) -> Expr:
    """Hash `place` and `seed` to 32 random bits, by multiplying and folding the high bits down."""
    x = place.cast(UINT32) * 0x2545F491 + seed.cast(UINT32)
    x = (x ^ (x >> 16)) * 0x7A3C9B4D
    return (x ^ (x >> 15)) * 0x6C8E9CF5


def round_stochastically(x: Expr, dtype: DType, place: Expr, seed: Expr) -> Expr:
    """Round `x` to one of its two neighbours in the half type `dtype`, so that the mean is `x`.

    The choice is a function of `seed` and of `place`, the element's position in its array.
    """
    x, dropped = x.cast(FLOAT32), 16 if dtype != FLOAT16 else 13

    def rounded(y: Expr) -> Expr:
        bits = y.view(UINT32) + (_noise(place, seed) >> (32 - dropped))
        return ((bits >> dropped) << dropped).view(FLOAT32)

    if dtype != FLOAT16:
        return where(x.equals(x), rounded(x), x)
    # Subnormal float16 values have the spacing of the smallest normal ones, so move them there.
    lift = (abs(x) < _SMALLEST_NORMAL_HALF).cast(FLOAT32) * _SMALLEST_NORMAL_HALF
    return where(x.equals(x), call("copysign", rounded(abs(x) + lift) - lift, x), x)


def rounded_for_table(x: Expr, dtype: DType, slot: int, seed: Expr, number: int) -> Expr:
    """Return what to store for `x` in the buffer `slot`, which holds `dtype`.

    Half types are rounded stochastically. `number` is 0 for a weight and counts its tables of state
    from 1, so that each gets noise of its own from the one seed.
    """
    if dtype not in HALVES:
        return x
    if number:
        seed = seed.cast(UINT32) + (rounding_seed(number) >> 1)
    return round_stochastically(x, dtype, position(slot), seed)


def needs_seed(dtypes: Iterable[DType]) -> bool:
    """Return whether an update of tables of these types rounds stochastically."""
    return any(dtype in HALVES for dtype in dtypes)


def rounding_seed(*parts: int) -> int:
    """Return a 32-bit seed that changes unpredictably with any of `parts`."""
    x = 0
    for part in parts:
        for _ in range(2):
            x = (x + part + 1) * 0x9E3779B97F4A7C15 % 2**64
            x ^= x >> 29
    return x >> 32
