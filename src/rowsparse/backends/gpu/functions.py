"""The primitives that take more than one line of Triton. Rendered kernels call them."""

import triton
import triton.language as tl


@triton.jit
def from_bfloat16(bits):
    """Return the float32 values of bfloat16 numbers that are given as int16 bits."""
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    """Return `x` as the bits of bfloat16, rounded to nearest even. NaN does not become infinity."""
    bits = x.to(tl.int32, bitcast=True)
    return (tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000) >> 16).to(tl.int16)


@triton.jit
def copysign(x, y):
    """Return the magnitude of `x` with the sign bit of `y`."""
    return tl.where(y.to(tl.float64).to(tl.int64, bitcast=True) < 0, tl.abs(x) * -1, tl.abs(x))


@triton.jit
def truncate(x):
    """Round `x` toward zero."""
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def power(base, exponent):
    """Raise `base` to `exponent` as C's `pow` does, which Triton's interpreter lacks."""
    x, p = base.to(tl.float64), exponent.to(tl.float64)
    size = tl.where((p == 0) | (x == 1), 1.0, tl.exp(p * tl.log(tl.abs(x))))
    size = tl.where((x == -1) & (p == p), 1.0, size)
    whole = tl.floor(p) == p
    signed = tl.where(whole & (tl.floor(p * 0.5) * 2 < p), copysign(size, x), size)
    undefined = (x < 0) & (x > -float("inf")) & (whole == 0)
    return tl.where(undefined, float("nan"), signed).to(base.dtype)


@triton.jit
def larger(a, b):
    """Return the larger of `a` and `b`, or NaN if either is NaN."""
    return tl.where((b <= a) | ((a == a) == 0), a, b)


@triton.jit
def largest(x, axis: tl.constexpr):
    """Return the maximum along `axis`, which is kept, or NaN if any element is NaN."""
    nan_or_zero = tl.sum(tl.where(x == x, 0, x), axis, keep_dims=True)
    return tl.where(nan_or_zero == 0, tl.max(x, axis, keep_dims=True), nan_or_zero)


@triton.jit
def lower_bound(among, value, low, high, live):
    """Return the first position from `low` to `high` where the sorted `among` is at least `value`.

    The result is `high` if there is none, and 0 in the lanes that are not `live`.
    """
    low, high = tl.where(live, low, 0), tl.where(live, high, 0)
    while tl.max(high - low) > 0:
        middle, searching = (low + high) >> 1, low < high
        below = tl.load(among + middle, mask=searching, other=0) < value
        low = tl.where(searching & below, middle + 1, low)
        high = tl.where(searching & (below == 0), middle, high)
    return low


@triton.jit
def last_not_above(among, stride, count, value):
    """Return the last of `count` sorted entries, `stride` apart, that is at most `value`, or 0.

    All lanes take the same number of steps, and stay within the entries whatever those hold.
    """
    low = value * 0
    while count > 1:
        half = count >> 1
        low += tl.where(tl.load(among + (low + half) * stride) <= value, half, 0)
        count -= half
    return low
