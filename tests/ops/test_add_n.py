"""Tests `add_n`."""

import numpy as np
import pytest
import scipy.sparse

import rowsparse as rs
from tests.support.arrays import C, D, R, dense, random_array, rows, stored, wide
from tests.support.assertions import assert_close
from tests.support.memory import peak_bytes


@pytest.mark.both_backends
@pytest.mark.parametrize("count", [1, 2, 3, 8, 17, 40])
@pytest.mark.parametrize("shape", [(300,), (300, 5), (60, 2, 33)], ids=str)
def test_add_n(shape, count, rng):
    arrays = [random_array(rng, shape, R, density=rng.choice([0, 0.05, 0.3])) for _ in range(count)]
    total = rs.add_n(arrays)
    assert_close(total, sum(map(wide, arrays)), R)
    np.testing.assert_array_equal(stored(total), np.any([stored(x) for x in arrays], 0))
    extra = random_array(rng, shape, D, "float32")
    assert_close(rs.add_n([*arrays, extra]), wide(total) + extra, D, np.float64)
    assert_close(rs.add_n([arrays[0]] * count), count * wide(arrays[0]), R)


@pytest.mark.both_backends
@pytest.mark.parametrize("height", [50, 10**5, 2**40, 2**63 - 1])
def test_add_n_at_any_height(height, rng):
    ids = [
        np.unique(rng.choice([0, height - 1, *rng.integers(height, size=30)], 20)) for _ in "abcd"
    ]
    total = rs.add_n([rs.RowSparseArray(np.ones(len(i)), i, (height,)) for i in ids])
    expected = np.unique(np.concatenate(ids), return_counts=True)
    np.testing.assert_array_equal(total.indices, expected[0])
    np.testing.assert_array_equal(total.data, expected[1])


@pytest.mark.both_backends
def test_add_n_into_an_input(x):
    nines = np.full((3, 2), 9, "f4")
    assert_close(rs.add_n([x, x, x, x, nines], out=nines), 4 * dense(x) + 9)
    assert rs.add_n([x, rows({1: [1, 1]}, (3, 2))], out=x) is x
    assert_close(x, [[1, 2], [1, 1], [3, 4]])


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", ["dense", "row_sparse"])
def test_add_n_of_float16(storage):
    arrays = [rs.asarray(np.float16([v]), storage) for v in (2048, 1, 1, 1, 1)]
    assert dense(rs.add_n(arrays))[0] == 2052


@pytest.mark.parametrize("storages", [(C, C), (C, R), (C, C, C), (R, C, R), (C,) * 20], ids=len)
def test_add_n_of_sparse_matrices_is_csr(storages, rng):
    arrays = [random_array(rng, (9, 40), storage, density=0.2) for storage in storages]
    for f in (rs.add_n, rs.fuse(rs.add_n)):
        assert_close(f(arrays), sum(map(wide, arrays)), C)
    assert_close(rs.add_n([x.T for x in arrays]), sum(map(wide, arrays)).T, C)
    gradient = rs.grad(lambda x: rs.sum(rs.square(rs.add_n([x, *arrays[1:]]))))
    assert_close(gradient(arrays[0]), 2 * sum(map(wide, arrays)))


@pytest.mark.parametrize("height", [1, 3, 30_000])
def test_large_csr_matrices_are_summed_in_blocks_of_rows(height, rng):
    def matrix(count):
        places = (height * rng.random(count) ** 3).astype(int), rng.integers(10**6, size=count)
        return scipy.sparse.csr_array((rng.random(count), places), (height + 2, 10**6))

    a, b, empty = matrix(500_000), matrix(400_000), matrix(0)
    arrays, expected = [rs.asarray(x) for x in (a, empty, b, a)], a + b + a
    total = rs.add_n(arrays)
    np.testing.assert_array_equal(total.indptr, expected.indptr)
    np.testing.assert_array_equal(total.indices, expected.indices)
    np.testing.assert_allclose(total.data, expected.data)
    if height > 3:
        assert peak_bytes(lambda: rs.add_n(arrays)) < 3.5 * total.nbytes
