"""Construction, conversion and the protocols of the sparse arrays."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import (
    BF16,
    FLOATS,
    INTEGERS,
    STORAGES,
    assert_close,
    assert_same_bits,
    dense,
    random_array,
    rows,
    wide,
)

import rowsparse as rs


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


def test_csr_is_made_canonical(rng):
    indptr, columns, data = [0, 9, 9, 30], rng.integers(5, size=30), rng.normal(size=30)
    expected = scipy.sparse.csr_array((data, columns, indptr), (3, 5)).toarray()
    x = rs.CSRArray(data, columns, indptr, (3, 5))
    assert_close(x, expected, "csr")
    assert_close(x.T, expected.T, "csr")
    assert_close(x.T.T, expected, "csr")
    assert rs.CSRArray([1, 2], [2**62, 5], [0, 2, 2, 2], (3, 2**63 - 1)).data.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: rs.RowSparseArray([[1]], [3], (3, 1)), IndexError, "indices holds 3"),
        (lambda: rs.RowSparseArray([[1]], [-1], (3, 1)), IndexError, "indices holds -1"),
        (lambda: rs.RowSparseArray([[1]], [2**70], (3, 1)), IndexError, "out of range"),
        (lambda: rs.RowSparseArray([[1]], [0.5], (3, 1)), ValueError, "0.5"),
        (lambda: rs.RowSparseArray([[1]], [True], (3, 1)), TypeError, "bool"),
        (lambda: rs.RowSparseArray([[1]], [[0]], (3, 1)), ValueError, "one dimension"),
        (lambda: rs.RowSparseArray([[1]], [0], (3, 2)), ValueError, "data must have shape"),
        (lambda: rs.RowSparseArray([[1j]], [0], (3, 1)), TypeError, "complex"),
        (lambda: rs.RowSparseArray([], [], ()), ValueError, "dimensions"),
        (lambda: rs.RowSparseArray([], [], (-1,)), ValueError, "shape"),
        (lambda: rs.CSRArray([1], [2], [0, 1], (1, 2)), IndexError, "indices holds 2"),
        (lambda: rs.CSRArray([1], [0], [0, 1], (2, 2)), ValueError, "3 entries"),
        (lambda: rs.CSRArray([1], [0], [1, 1], (1, 2)), ValueError, "start at 0"),
        (lambda: rs.CSRArray([1], [0], [0, 0], (1, 2)), ValueError, "end at"),
        (lambda: rs.CSRArray([1], [0], [0, 1, 0, 1], (3, 2)), ValueError, "decrease"),
        (lambda: rs.zeros((2, 2), stype="coo"), ValueError, "coo"),
        (lambda: rs.asarray([1, 2], "csr"), ValueError, "two dimensions"),
        (lambda: np.asarray(rs.zeros((2, 2))), TypeError, r"\.todense\(\)"),
        (lambda: np.cumsum(rs.zeros((2, 2))), TypeError, r"\.todense\(\)"),
    ],
)
def test_bad_input(build, error, text):
    with pytest.raises(error, match=text):
        build()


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
