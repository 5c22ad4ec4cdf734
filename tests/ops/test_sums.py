"""Tests `sum`, `mean`, `square_sum` and the other reductions over axes."""

import itertools
import warnings

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import FLOATS, STORAGES, C, D, R, random_array, rows, stype, wide
from tests.support.assertions import assert_close
from tests.support.gradients import gradient


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int32")], ids=str)
@pytest.mark.parametrize("width", [0, 1, 3, 8, 16, 31, 48, 67, 256, 1001])
def test_square_sum_at_every_width(width, dtype, rng):
    x = random_array(rng, (150, width), R, dtype, 0.25)
    for axis, keepdims in [(None, False), (0, False), (1, True), (-1, False)]:
        expected = (wide(x) ** 2).sum(axis, keepdims=keepdims)
        assert_close(rs.square_sum(x, axis, keepdims), expected, R if keepdims else D, dtype)


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "shape", [(5,), (5, 4), (5, 2, 3), (4, 2, 1, 3), (0, 3), (3, 0, 2)], ids=str
)
@pytest.mark.parametrize("storage", STORAGES)
def test_reductions_over_every_set_of_axes(storage, shape, rng):
    x = random_array(rng, shape, storage if len(shape) == 2 or storage != C else R)
    v = wide(x)
    choices = [c for n in range(v.ndim + 1) for c in itertools.combinations(range(v.ndim), n)]
    for axis, keepdims in itertools.product(choices, [False, True]):
        axes = {"axis": axis, "keepdims": keepdims}
        keeps = stype(x) == R and keepdims and 0 not in axis
        assert_close(rs.square_sum(x, **axes), (v * v).sum(**axes), R if keeps else D)
        assert_close(rs.sum(x, **axes), v.sum(**axes), D)
        assert_close(rs.norm(x, 1, **axes), abs(v).sum(**axes), D)
        assert_close(rs.norm(x, 3, **axes), (abs(v) ** 3).sum(**axes) ** (1 / 3), D)
        assert_close(rs.norm(x, np.inf, **axes), abs(v).max(initial=0, **axes), D)
        with warnings.catch_warnings(action="ignore"):
            expected = v.mean(**axes)
        assert_close(rs.mean(x, **axes), expected, D)


def test_sums_of_100_million_float32_values(rng):
    block = rng.random(10**6, np.float32)
    x = rs.RowSparseArray(np.tile(block, 100).reshape(-1, 50), np.arange(2 * 10**6), (2**40, 50))
    total, squares = 100 * wide(block).sum(), 100 * (wide(block) ** 2).sum()
    assert rs.sum(x) == pytest.approx(total, rel=1e-6)
    assert rs.square_sum(x) == pytest.approx(squares, rel=1e-6)
    assert rs.multi_sum_sq([x])[0] == pytest.approx(squares, rel=1e-6)
    assert wide(rs.square_sum(x, 0)).sum() == pytest.approx(squares, rel=1e-6)
    assert rs.sum(x.data.reshape(1, -1), axis=1)[0] == pytest.approx(total, rel=1e-6)


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_propagate(value, dtype):
    x = rows({1: [1] * 20 + [value]}, (3, 21), dtype)
    results = [rs.square_sum(x), rs.sum(x), rs.global_norm([x]), rs.norm(x, np.inf)]
    results += [rs.square_sum(x, 0)[-1], rs.square_sum(x, 1)[1], rs.add_n([x] * 3).data[0, -1]]
    np.testing.assert_array_equal([float(y) for y in results], value)


@pytest.mark.both_backends
def test_square_sum_takes_any_axes(x):
    assert_close(rs.square_sum(x, -1), [5, 0, 25])
    assert_close(rs.square_sum(x, -2), [10, 20])
    assert_close(rs.square_sum(x, (1,)), [5, 0, 25])
    assert rs.square_sum(x) == rs.square_sum(x, (0, 1)) == 30


@pytest.mark.both_backends
def test_square_sum_takes_any_head(x):
    for head, expected in [
        ({0: [1], 1: [1]}, ([0], [[2, 4]])),
        ({1: [1], 2: [10]}, ([2], [[60, 80]])),
    ]:
        (g,) = gradient(lambda x: rs.square_sum(x, 1, True), rows(head, (3, 1)), x)
        assert (g.indices.tolist(), g.data.tolist()) == expected
    (g,) = gradient(lambda x: rs.square_sum(x, 1, True), np.ones((3, 1)), x)
    assert_close(g, 2 * x, "row_sparse")
    for axis in (0, 1):
        head = rs.asarray(np.ones(x.shape[1 - axis]), "row_sparse")
        assert_close(
            gradient(lambda x, a=axis: rs.square_sum(x, a), head, x)[0], 2 * x, "row_sparse"
        )


@pytest.mark.both_backends
@pytest.mark.parametrize(("count", "value", "total"), [(10**6, 0.1, 9995), (10**4, 1e-4, 1e-4)])
def test_square_sum_of_float16(count, value, total):
    row = rows({0: np.full(count, value)}, (1, count), "float16")
    assert float(rs.square_sum(row, 1)[0]) == pytest.approx(total, rel=1e-3)
