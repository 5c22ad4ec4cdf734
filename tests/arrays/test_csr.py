"""Tests the construction and transposition of `CSRArray`."""

import scipy.sparse

import rowsparse as rs
from tests.support.assertions import assert_close


def test_csr_is_made_canonical(rng):
    indptr, columns, data = [0, 9, 9, 30], rng.integers(5, size=30), rng.normal(size=30)
    expected = scipy.sparse.csr_array((data, columns, indptr), (3, 5)).toarray()
    x = rs.CSRArray(data, columns, indptr, (3, 5))
    assert_close(x, expected, "csr")
    assert_close(x.T, expected.T, "csr")
    assert_close(x.T.T, expected, "csr")
    assert rs.CSRArray([1, 2], [2**62, 5], [0, 2, 2, 2], (3, 2**63 - 1)).data.tolist() == [2, 1]
