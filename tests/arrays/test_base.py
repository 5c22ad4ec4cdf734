"""Tests the operator overloads and NumPy protocols of the sparse arrays."""

import numpy as np

from tests.support.arrays import dense, rows
from tests.support.assertions import assert_close


def test_numpy_dispatches_to_us():
    x, table = rows({1: [-4, 9]}, (2, 2)), np.ones((2, 2), "float32")
    assert_close(np.sqrt(np.abs(x)), [[0, 0], [2, 3]], "row_sparse")
    assert_close(table * x, x, "row_sparse")
    assert_close(np.float32(2) * x, 2 * dense(x), "row_sparse")
    assert_close(np.clip(x, -1, 1), [[0, 0], [-1, 1]], "row_sparse")
    assert_close(np.sum(x, axis=1), [0, 5])
    assert_close(np.mean(x), 1.25)
    table -= x
    assert_close(table, [[1, 1], [5, -8]])
