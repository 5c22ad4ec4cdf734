"""Tests `multi_sum_sq`, `global_norm` and `clip_by_global_norm`."""

import itertools

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import FLOATS, STORAGES, D, random_array, wide
from tests.support.assertions import assert_close
from tests.support.gradients import gradient


@pytest.mark.both_backends
def test_multi_sum_sq_of_any_mix(rng):
    shapes = [(0, 3), (1, 1), (300, 700), (17, 3)]
    arrays = [random_array(rng, *c) for c in itertools.product(shapes, STORAGES, [*FLOATS, "int8"])]
    expected = [((0.5 * wide(x)) ** 2).sum() for x in arrays]
    assert_close(rs.multi_sum_sq(arrays, scale=0.5), expected, D, np.float64)
    assert_close(rs.global_norm(arrays), 2 * np.sqrt(sum(expected)))
    assert_close(rs.multi_sum_sq([]), np.zeros(0), D, np.float32)


@pytest.mark.both_backends
@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clip_by_global_norm(max_norm, rng):
    arrays = {storage: random_array(rng, (6, 2), storage, "float32") for storage in STORAGES}
    clipped, norm = rs.clip_by_global_norm(arrays, max_norm)
    assert_close(norm, np.sqrt(sum((wide(x) ** 2).sum() for x in arrays.values())))
    for storage, x in arrays.items():
        assert_close(
            clipped[storage], wide(x) * min(1, max_norm / (norm + 1e-6)), storage, "float32"
        )


@pytest.mark.both_backends
def test_multi_sum_sq_scale(x):
    assert_close(rs.multi_sum_sq([x], scale=2), [120])


def test_multi_sum_sq_of_fifty_million(rng):
    assert rs.multi_sum_sq([np.ones(50_000_000, "f4")])[0] == 50_000_000
    normals = rng.standard_normal(50_000_000, "f4")
    exact = np.einsum("i,i", normals, normals, dtype="f8")
    assert rs.multi_sum_sq([normals])[0] == pytest.approx(exact, rel=1e-7)


@pytest.mark.both_backends
def test_multi_sum_sq_keeps_range():
    result = rs.multi_sum_sq([np.array([v]) for v in (1 + 1e-9, 1e30, 1e-30)])
    np.testing.assert_allclose(result, [1.000000002, 1e60, 1e-60], rtol=1e-14)
    result = rs.multi_sum_sq([np.array([v], "f2") for v in (300, 1e-4)])
    np.testing.assert_allclose(result, [90000, 1e-8], rtol=1e-3)


@pytest.mark.both_backends
def test_multi_sum_sq_of_mixed_types_and_its_gradient(x):
    assert_close(
        rs.multi_sum_sq([np.int8([100, 2]), x, np.float16([3])]), [10004, 30, 9], dtype="f4"
    )
    ((gx, gy),) = gradient(rs.multi_sum_sq, np.float32([2, 3]), [x, np.ones(2)])
    assert_close(gx, 4 * x, "row_sparse", "f4")
    assert_close(gy, [6, 6], dtype="f8")
