"""Tests the scatter operators, which change only the stored entries of their first argument."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import rows
from tests.support.assertions import assert_close
from tests.support.gradients import gradient

INF = np.inf


@pytest.mark.both_backends
def test_scatter_div_gradient_is_zero_at_absent_rows(x):
    head = rows({0: [1, 1], 2: [1, 1]}, (3, 2))
    left, right = gradient(rs.scatter_elemwise_div, head, x, x)
    assert_close(left, [[1, 1 / 2], [0, 0], [1 / 3, 1 / 4]])
    assert_close(right, -left)
    y = rows({0: [2, 2]}, (3, 2))
    assert_close(rs.scatter_elemwise_div(x, y), [[0.5, 1], [0, 0], [INF, INF]], "row_sparse")
    left, right = gradient(rs.scatter_elemwise_div, head, x, y)
    assert_close(left, [[0.5, 0.5], [0, 0], [INF, INF]], "row_sparse")
    assert_close(right, [[-0.25, -0.5], [0, 0], [-INF, -INF]], "row_sparse")


@pytest.mark.both_backends
def test_integer_division_by_zero_raises(x):
    out = np.ones((3, 2), "i4")
    with pytest.raises(ValueError, match="zero"):
        rs.scatter_elemwise_div(x.astype("i4"), rows({0: [2, 2]}, (3, 2), "i4"), out=out)
    assert (out == 1).all()


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_scatter_div_by_csr(x, dtype):
    twos = rs.asarray(np.full((3, 2), 2, dtype), "csr")
    assert_close(rs.scatter_elemwise_div(x.astype(dtype), twos), x / 2, "row_sparse", dtype)
    assert not len(rs.scatter_elemwise_div(rs.zeros((3, 2), dtype), twos).indices)


@pytest.mark.both_backends
def test_scatter_gradients_of_a_dense_head(x):
    ones, mask = np.ones((3, 2), "f4"), np.array([[1, 1], [0, 0], [1, 1]])
    assert_close(gradient(lambda x: rs.scatter_plus_scalar(x, 1), ones, x)[0], mask, "row_sparse")
    assert_close(gradient(rs.scatter_elemwise_div, ones, x, 2 * ones)[0], mask / 2, "row_sparse")


@pytest.mark.both_backends
def test_scatter_into_dense(x):
    assert_close(rs.scatter_plus_scalar(x, 1, out=np.ones((3, 2))), [[2, 3], [0, 0], [4, 5]])
    assert_close(rs.scatter_elemwise_div(x, x, out=np.ones((3, 2))), [[1, 1], [0, 0], [1, 1]])
