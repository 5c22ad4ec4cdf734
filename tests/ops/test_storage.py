"""Tests the operators on sparse arrays whose storage type or element type was changed."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import dense
from tests.support.assertions import assert_close, fallbacks
from tests.support.gradients import gradient


@pytest.mark.both_backends
def test_between_sparse_storage_types(x):
    assert_close(rs.asarray(x, "csr"), x, "csr")
    assert_close(rs.asarray(rs.asarray(x, "csr"), "row_sparse"), x, "row_sparse")


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["f2", "i4"])
def test_float16_and_integers_work_everywhere(x, dtype):
    c, d = rs.asarray(x, "csr").astype(dtype), np.ones((2, 2), dtype)
    assert_close(c @ d, [[3, 3], [0, 0], [7, 7]], dtype=dtype)
    with fallbacks() as caught:
        assert_close(c + np.ones((3, 2), dtype), dense(x) + 1, dtype=dtype)
    assert not caught
    assert_close(rs.norm(c), np.sqrt(30))
    (g,) = gradient(lambda table: rs.embedding(table, [1, 1]), d, d)
    assert_close(g, [[0, 0], [2, 2]], "row_sparse", dtype)
