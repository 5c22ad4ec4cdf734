"""Conversions of CSR matrices that are large enough for several threads, against SciPy."""

import gc

import numpy as np
import pytest
import scipy.sparse as sp

import rowsparse as rs
from rowsparse.arrays import from_scipy
from tests.support.arrays import BF16, C, R, dense


def scattered(rng, shape, count, dtype="float32"):
    """Return coordinates in no order, with repeats, long rows and empty ones."""
    rows = (shape[0] * rng.random(count) ** 4).astype(int) // 2 * 2
    values = rng.integers(1, 4, count).astype(dtype)
    return sp.coo_array((values, (rows, rng.integers(shape[1], size=count))), shape)


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize("shape", [(900, 1100), (3, 300_000), (300_000, 3)])
@pytest.mark.parametrize("dtype", ["float32", "int64", "int16"])
def test_every_conversion_gives_scipys_matrix(rng, shape, dtype):
    given = scattered(rng, shape, 250_000, dtype)
    theirs = given.tocsr()
    ours = rs.asarray(given)
    assert_same(ours, theirs)
    for other in (theirs, theirs.tocoo(), theirs.tocsc(), theirs.toarray(), rs.asarray(ours, R)):
        assert_same(rs.asarray(other, C), theirs)
    assert_same(ours.to_scipy(), theirs)
    assert_same(ours.T.to_scipy(), theirs.T.tocsr())
    np.testing.assert_array_equal(ours.todense(), theirs.toarray())
    np.testing.assert_array_equal(dense(rs.asarray(ours.T, R)), theirs.T.toarray())


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_one_bad_column_is_found_wherever_it_is(rng, index_type):
    a = scattered(rng, (900, 1100), 400_000).tocsr()
    for place in (1, 2047, 2048, 2049, a.indptr[451] + 1, a.indptr[451] + 2048, a.nnz - 1):
        columns = a.indices.astype(index_type)
        columns[place] = columns[place - 1]
        expected = sp.csr_array((a.data, columns, a.indptr), a.shape, copy=True)
        expected.sum_duplicates()
        assert_same(rs.CSRArray(a.data, columns, a.indptr, a.shape), expected)
        for bad in (-1, 1100, np.iinfo(index_type).min, np.iinfo(index_type).max):
            columns[place] = bad
            with pytest.raises(IndexError):
                rs.CSRArray(a.data, columns, a.indptr, a.shape)


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", [bool, "uint8", "uint32", "float16", BF16])
@pytest.mark.parametrize("values", [[[1, 1], [1, 1]], [[0, 1], [1, 1], [0, 0]]])
def test_narrow_types_convert_and_transpose(dtype, values):
    given = np.array(values, dtype)
    x = rs.asarray(given, C)
    assert x.todense().tobytes() == given.tobytes() and x.nnz == np.sum(values)
    assert dense(rs.asarray(x.T, C)).tobytes() == given.T.tobytes()


def test_a_scipy_matrix_keeps_its_pattern_while_it_lives():
    gc.collect()
    a, before = sp.eye_array(5, format="csr"), len(from_scipy._known)
    assert rs.asarray(a)._pattern is rs.asarray(a)._pattern
    del a
    assert len(from_scipy._known) == before
