"""Tests products with CSR matrices."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import FLOATS, C, D, R, random_array, wide
from tests.support.assertions import assert_close


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", [D, R])
@pytest.mark.parametrize("dtype", [*FLOATS, "int32"], ids=str)
@pytest.mark.parametrize("rest", [(), (1,), (21,)], ids=str)
def test_csr_products(rest, dtype, storage, rng):
    a = random_array(rng, (6, 9), C, dtype, 0.3)
    b, c = (random_array(rng, (n, *rest), storage, dtype) for n in (9, 6))
    assert_close(a @ b, wide(a) @ wide(b), D, dtype)
    assert_close(a.T @ c, wide(a).T @ wide(c), R, dtype)


@pytest.mark.both_backends
def test_scipy_transpose_is_not_written_out():
    matrix = rs.CSRArray([2.0], [5], [0, 1], (1, 2**50)).to_scipy()
    assert rs.matmul(matrix.T, np.ones((1, 2))).indices.tolist() == [5]
