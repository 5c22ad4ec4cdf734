"""Tests the accuracy of sin, cos and pow, within and beyond the range of their shortcuts."""

import numpy as np
import pytest

import rowsparse as rs

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_within_two_places(actual, function, *args):
    with np.errstate(all="ignore"):
        expected = function(*(np.asarray(x, np.longdouble) for x in args)).astype(actual.dtype)
    info = np.finfo(actual.dtype)
    np.testing.assert_allclose(actual, expected, 2 * info.eps, info.smallest_subnormal)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def any_size(rng, dtype):
    info = np.finfo(dtype)
    return np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, 10_000))


def special(dtype):
    info = np.finfo(dtype)
    odd = 2 ** (info.nmant + 1) - 1
    sizes = np.array([0, 0.5, 1, 2, 2.5, 3, odd, info.max, info.smallest_subnormal, np.inf, np.nan])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_of_any_size_and_near_the_zeros(name, dtype, rng):
    turns = np.floor(2 ** rng.uniform(0, 40, 10_000)) * np.arccos(np.longdouble(0))
    x = np.concatenate([any_size(rng, dtype), turns, rng.normal(size=10_000) * 5, special(dtype)])
    x = rng.permutation(np.concatenate([x, -x]).astype(dtype))
    assert_within_two_places(getattr(rs, name)(x), getattr(np, name), x)


def test_powers_over_the_whole_range(dtype, rng):
    x = np.concatenate([any_size(rng, dtype), rng.uniform(0.5, 2, 10_000)]).astype(dtype)
    p = (rng.uniform(-1.2, 1.2, len(x)) * np.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
    assert_within_two_places(rs.power(x, p), np.power, x, p)
    assert (rs.power(x, np.ones_like(x)) == x).all()


def test_special_and_whole_powers(dtype):
    x = special(dtype)
    assert_within_two_places(rs.power(x[:, None], x), np.power, x[:, None], x)
    for p in (-2, -1, -0.5, 2.5, 7):
        assert_within_two_places(rs.power(x, p), np.power, x, p)
    x, p = np.meshgrid(np.arange(-10, 11), np.arange(8))
    assert (rs.power(x.astype(dtype), p.astype(dtype)) == x**p).all()
