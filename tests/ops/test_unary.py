"""Tests the elementwise functions of one array."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import FLOATS, STORAGES, D, random_array, wide
from tests.support.assertions import assert_close, fallbacks
from tests.support.gradients import gradient
from tests.support.unary import GO_DENSE, KEEP_ZERO


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*KEEP_ZERO, *GO_DENSE])
def test_unary(name, dtype, rng):
    for storage in STORAGES:
        x = random_array(rng, (9, 5), storage, dtype)
        with fallbacks() as caught:
            y = getattr(rs, name)(x)
        with np.errstate(all="ignore"):
            expected = (KEEP_ZERO | GO_DENSE)[name](wide(x))
        assert_close(y, expected, storage if name in KEEP_ZERO else D, dtype)
        assert len(caught) == (name in GO_DENSE and storage != D)


@pytest.mark.both_backends
def test_clip_to_a_range_without_zero(x):
    with pytest.warns(rs.StorageFallbackWarning):
        assert_close(rs.clip(x, 1, 2), [[1, 2], [1, 1], [2, 2]], "dense")


@pytest.mark.both_backends
def test_relu_gradient_of_empty_csr():
    (g,) = gradient(rs.relu, np.ones((2, 3)), rs.zeros((2, 3), stype="csr"))
    assert (g.stype, len(g.data)) == ("csr", 0)


@pytest.mark.parametrize("name", [*KEEP_ZERO, *GO_DENSE])
def test_the_docstring_says_whether_the_result_is_dense(name):
    assert ("A dense array, since" in getattr(rs, name).__doc__) == (name in GO_DENSE)
