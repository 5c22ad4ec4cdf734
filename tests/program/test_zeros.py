"""Tests that absent entries stay zero beside NaN and infinity."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, R, dense


@pytest.mark.both_backends
def test_absent_entries_are_structural_zeros():
    for storage in (R, C):
        x = rs.asarray([[0.0], [2.0]], storage)
        for other in (np.inf, np.full((2, 1), np.inf), rs.asarray([[np.nan], [np.inf]], storage)):
            assert dense(x * other).tolist() == [[0], [np.inf]]
        assert dense(x / 0).tolist() == [[0], [np.inf]]
        assert dense(x / np.zeros((2, 1))).tolist() == [[0], [np.inf]]


@pytest.mark.parametrize("axis", [0, 1])
def test_scaling_rows_or_columns_costs_what_is_stored(axis):
    n = 10**6
    x = rs.CSRArray([6.0], [5], (np.arange(n + 1) > 5) * 1, (n, n))
    v = np.expand_dims(np.arange(n) - 2.0, axis)
    assert (x / v).data == 2 and (x * v).data == 18
    gradient = rs.grad(lambda v: rs.sum(x / v))(v).ravel()
    assert gradient[5] == -6 / 9 and np.count_nonzero(gradient) == 1


def test_a_row_sparse_column_scales_a_csr_matrix():
    x = rs.CSRArray([np.inf, 3.0], [0, 5], [0, 1, 2], (2, 10**12))
    column = rs.RowSparseArray([[2.0]], [1], (2, 1))
    assert (x * column).data.tolist() == (column * x).data.tolist() == [0, 6]
    assert dense(rs.grad(lambda c: rs.sum(x * c))(column)).tolist() == [[np.inf], [3]]
