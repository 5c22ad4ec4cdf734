"""Tests the construction and transposition of `CSRArray`."""

import numpy as np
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


def test_scipys_bools_indices_and_operators():
    a, w = scipy.sparse.csr_array(np.array([[False, True], [True, True]])), np.array([1.0, 2.0])
    assert rs.matmul(a, w).tolist() == [2, 3] and (rs.asarray(a).T @ w).todense().tolist() == [2, 3]
    ours = rs.asarray(a).astype(float)
    assert (
        ours.to_scipy().indices.dtype == rs.asarray(ours, "row_sparse").to_scipy().row.dtype == "i4"
    )
    assert rs.zeros((2, 2**40), stype="csr").to_scipy().indices.dtype == "i8"
    assert_close(a * ours, a.toarray(), "csr")
