"""Tests the construction of `RowSparseArray`."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import BF16
from tests.support.assertions import assert_close


@pytest.mark.parametrize("height", [1, 50, 2**40, 2**63 - 1])
@pytest.mark.parametrize("rest", [(), (1,), (19,), (2, 3), (0,)])
def test_repeats_are_summed_in_any_order(height, rest, rng):
    ids = rng.choice(rng.integers(height, size=20), 100)
    data = rng.normal(size=(100, *rest))
    x = rs.RowSparseArray(data, ids, (height, *rest))
    assert x.indices.tolist() == sorted(set(ids.tolist()))
    assert_close(x.data, np.array([data[ids == i].sum(0) for i in x.indices]))


def test_half_repeats_are_summed_wide():
    x = rs.RowSparseArray(np.ones((4096, 1), BF16), np.zeros(4096, np.int32), (1, 1))
    assert float(x.data[0, 0]) == 4096


def test_indices_are_owned_and_data_is_shared():
    data, ids = np.ones((2, 2)), np.array([0, 2])
    x = rs.RowSparseArray(data, ids, (3, 2))
    ids[1] = 99
    assert x.data is data
    assert x.indices.tolist() == [0, 2]
    with pytest.raises(ValueError, match="read-only"):
        x.indices[0] = 99
    assert (x.ndim, x.stype, x.device, x.nbytes) == (2, "row_sparse", "cpu", 48)
    assert repr(x) == "RowSparseArray(shape=(3, 2), dtype=float64, stored=2)"


@pytest.mark.both_backends
def test_constructor_sorts_merges_and_checks():
    u = rs.RowSparseArray([[1.0], [2.0]], [2, 0], (3, 1))
    assert_close(rs.add_n([u, u]), [[4], [0], [2]])
    assert_close(rs.retain(u, [0, 2]), [[2], [0], [1]])
    repeated = rs.RowSparseArray([[1.0], [2.0]], [1, 1], (3, 1))
    assert_close(repeated, [[0], [3], [0]])
    assert_close(rs.square_sum(repeated, 0), [9])
    with pytest.raises(IndexError, match="5"):
        rs.RowSparseArray([[1.0]], [5], (3, 1))


def test_many_ids_in_a_tall_array(rng):
    ids = rng.integers(10_000, size=40_000) * 99_991
    x = rs.RowSparseArray(np.arange(40_000.0), ids, 2**30)
    distinct, which = np.unique(ids, return_inverse=True)
    assert (x.indices == distinct).all() and (x.data == np.bincount(which, np.arange(40_000))).all()
