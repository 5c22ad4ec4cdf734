"""Tests `argmax` and `argmin` against NumPy on the dense twin."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import BF16, STORAGES, C, R, dense, random_array
from tests.support.assertions import assert_same_bits


def check(x, names=("argmax", "argmin"), transposed=False):
    twin = dense(x).astype("float32") if x.dtype == BF16 else dense(x)
    x, twin = (x.T, twin.T) if transposed else (x, twin)
    for name in names:
        for axis in (None, *range(x.ndim)):
            keepdims = axis == 0
            expected = np.asarray(getattr(np, name)(twin, axis, keepdims=keepdims))
            assert_same_bits(getattr(rs, name)(x, axis, keepdims), expected)


def with_ties(rng, shape, storage, density, values):
    x = random_array(rng, shape, storage, values.dtype, density)
    data = x if storage == "dense" else x.data
    data[...] = rng.choice(values, data.shape)
    return x


@pytest.mark.parametrize("storage", STORAGES)
def test_ties_zeros_and_nan(storage, rng):
    values = np.array([-1, -0.0, -np.inf, 0, 1, np.inf, np.nan])
    for _ in range(200):
        shape, density = rng.integers(1, 6, 2).tolist(), rng.choice([0, 0.3, 0.9, 1])
        chosen = rng.choice(values, rng.integers(1, 4))
        check(with_ties(rng, shape, storage, density, chosen), transposed=rng.random() < 0.5)
    if storage != C:
        check(with_ties(rng, (6, 3, 4), storage, 0.7, values))
        check(with_ties(rng, (9,), storage, 0.7, values))


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", STORAGES)
def test_both_backends(storage, rng):
    x = with_ties(rng, (5, 4), storage, 0.7, np.array([-2, -1, -1, 0, np.nan]))
    check(x, ["argmax"])
    assert rs.argmax(x.T) == dense(x).T.argmax()


def test_other_types(rng):
    largest = np.array([0, 2**64 - 2, 2**64 - 1], "uint64")
    for values in (largest, np.array([-128, -127, 127], "int8"), np.array([-1, 1], BF16)):
        check(with_ties(rng, (5, 4), C, 0.7, values), ["argmin"])
    check(random_array(rng, (5, 4), R) > 0, ["argmax"], transposed=True)


def test_the_cost_follows_what_is_stored():
    x = rs.CSRArray([-1.0, 2.0], [0, 10**12 - 1], [0, 1, 2], (2, 10**12))
    assert (rs.argmax(x), rs.argmin(x)) == (2 * 10**12 - 1, 0)
    assert rs.argmax(x.T) == 2 * 10**12 - 1 and rs.argmin(x.T) == 0
    assert rs.argmax(x, -1).tolist() == [1, 10**12 - 1]
    x = rs.RowSparseArray([[-1.0, 2.0]], [10**12 - 1], (10**12, 2))
    assert rs.argmax(x, 0).tolist() == [0, 10**12 - 1]


def test_under_grad_and_fuse(rng):
    x = rng.normal(size=(4, 3))
    gradient = rs.fuse(rs.grad(lambda x: rs.sum(x * np.argmax(x * x, axis=1, keepdims=True))))(x)
    assert_same_bits(gradient, np.argmax(x * x, axis=1, keepdims=True) + np.zeros((4, 3)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="argmax needs elements"):
        rs.argmax(rs.zeros((0, 3)), 0)
    with pytest.raises(ValueError, match="does not fit int64"):
        rs.argmin(rs.zeros((2**62, 4)))
    with pytest.raises(TypeError, match="one integer or None"):
        rs.argmax(np.ones((2, 2)), (0, 1))
    assert rs.argmax(rs.zeros((0, 3)), 1).shape == (0,)
