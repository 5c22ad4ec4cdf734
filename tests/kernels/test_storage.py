"""Tests conversions between storage types, and from SciPy and lists."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import rowsparse as rs
from tests.support.arrays import FLOATS, INTEGERS, STORAGES, dense, random_array, wide
from tests.support.assertions import assert_close, assert_same_bits


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("source", STORAGES)
def test_conversions(source, dtype, rng):
    x = random_array(rng, (7, 5), source, dtype)
    for target in STORAGES:
        assert_close(rs.asarray(x, target), dense(x), target, dtype, tolerance=1e-300)
    if source != "dense":
        assert_close(x.astype("float64"), wide(x), source, np.float64)
        assert_close(rs.asarray(x.to_scipy()), wide(x), "csr")
        for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), x.copy()):
            assert_same_bits(twin, x)
            assert not np.shares_memory(twin.data, x.data)


@pytest.mark.parametrize("kind", ["csr_array", "coo_matrix", "csc_array", "lil_matrix"])
def test_operators_take_scipy_and_lists(kind):
    values = [[0.0, 2.0], [0.0, 0.0], [3.0, 0.0]]
    x = getattr(scipy.sparse, kind)(values)
    assert_close(rs.multiply(x, 2), 2 * np.array(values), "csr")
    assert_close(rs.matmul(x, [1, 1]), [2, 0, 3])
    assert rs.asarray(x, "row_sparse").indices.tolist() == [0, 2]
