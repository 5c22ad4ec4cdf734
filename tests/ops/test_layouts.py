"""Tests reductions and softmax on the shapes and memory orders that have routes of their own."""

import numpy as np
import pytest
import scipy.special

import rowsparse as rs
from tests.support.arrays import INTEGERS, C, D, R, dense, random_array, wide
from tests.support.assertions import assert_close

REDUCTIONS = {
    rs.sum: np.sum,
    rs.mean: np.mean,
    rs.max: np.max,
    rs.min: np.min,
    rs.argmin: np.argmin,
    rs.norm: lambda x, axis: np.sqrt(np.sum(x * x, axis)),
    rs.logsumexp: scipy.special.logsumexp,
}


@pytest.mark.parametrize(("storage", "order"), [(D, "C"), (D, "F"), (R, "C"), (R, "F"), (C, "C")])
def test_reductions_of_short_and_long_rows(storage, order, rng):
    for shape in [(7, 641), (641, 7)]:
        for density in (0.6, 1):
            x = random_array(rng, shape, storage, "float32", density)
            x = np.asarray(x, order=order) if storage == D else x
            if storage == R:
                x = rs.RowSparseArray(np.asarray(x.data, order=order), x.indices, shape)
            for ours, theirs in REDUCTIONS.items():
                for axis in (None, 0, 1):
                    assert_close(ours(x, axis=axis), theirs(wide(x), axis), D)


def test_fortran_order_is_kept(rng):
    x, y = rng.normal(size=(2, 5, 3)).transpose(0, 2, 1)
    for other in (y, y[0], y[:, :1], 2.0):
        assert_close(z := rs.subtract(other, x), other - x)
        assert z.flags.f_contiguous
    assert_close(rs.subtract(x, y.copy()), x - y)
    assert_close(rs.softmax(x, 0), scipy.special.softmax(x, 0))
    rows = rs.RowSparseArray(x, [0, 2, 3], (4, 5))
    shifted = rs.RowSparseArray(y, [0, 1, 2], (4, 5))
    for other in (y[0], 2.0, np.arange(4.0)[:, None], -rows, shifted):
        assert_close(other * rows, dense(other) * dense(rows), R)
    assert_close(rs.square_sum(rows, 1, True), (dense(rows) ** 2).sum(1, keepdims=True), R)
    expected = x * y
    assert rs.multiply(x, y, out=x) is x
    assert_close(x, expected)


def test_logsumexp_costs_what_is_stored():
    x = rs.CSRArray([1000.0, -np.inf], [0, 5], [0, 1, 2, 2], (3, 10**12))
    assert_close(rs.logsumexp(x, 1), np.log([1, 10**12 - 1, 10**12]) + np.array([1000, 0, 0]))


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", [D, C])
def test_the_gradient_of_logsumexp_is_the_softmax(storage, rng):
    x = random_array(rng, (4, 3), storage) * 1e17
    x = x if storage == C else np.full((4, 3), 1e17)

    def loss(x):
        return rs.sum(rs.logsumexp(x, 1))

    for gradient in (rs.grad(loss), rs.fuse(rs.grad(loss)), rs.grad(rs.fuse(loss))):
        assert_close(gradient(x), scipy.special.softmax(dense(x), 1))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_saturate_as_integers(source):
    edges = [0.9, 127.9, 128, 256, 2**15, 2**16, 2**31, 2**32, 2**63, 2**64, 1e30]
    x = np.array([*edges, *(-np.array(edges))], source)
    x = np.concatenate([x, np.nextafter(x, 0)])
    stored = rs.RowSparseArray(
        np.append(x, x.dtype.type([np.inf, -np.inf, np.nan]))[None], [0], (1, 47)
    )
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        expected = [min(max(int(value), low), high) for value in x]
        assert stored.astype(dtype).data[0].tolist() == [*expected, high, low, 0]


def test_extremes_of_more_elements_than_their_type_can_count(rng):
    for storage in (R, C):
        x = random_array(rng, (300, 2), storage, "int8", density=1, low=1)
        for axis in (None, 0):
            assert_close(rs.min(x, axis), dense(x).min(axis), D, "int8")
