"""Tests stochastic rounding to the half types."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import BF16, wide
from tests.support.assertions import assert_same_bits


@pytest.mark.parametrize("start", [1.0, -1.0, 3e-6])
@pytest.mark.parametrize("dtype", ["float16", BF16])
def test_stochastic_rounding_is_unbiased_and_seeded(dtype, start):
    def train(seed):
        w = np.full((200, 50), start, dtype)
        optimizer = rs.optim.SGD([w], lr=abs(start) * 1e-4, seed=seed)
        for _ in range(200):
            optimizer.step([rs.asarray(np.ones_like(w), "row_sparse")])
        return w

    w, first = train(1), float(np.array(start, dtype))
    assert (first - wide(w).mean()) / abs(start) == pytest.approx(0.02, rel=0.05)
    assert abs(np.corrcoef(wide(w)[:, :-1].ravel(), wide(w)[:, 1:].ravel())[0, 1]) < 0.05
    assert_same_bits(w, train(1))
    assert not np.array_equal(w, train(2))


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["float16", BF16])
def test_stochastic_rounding_keeps_exact_and_special_values(dtype):
    w = np.arange(2**16, dtype=np.uint16).view(dtype)
    before = w.astype(np.float32)
    rs.optim.SGD([w]).step([np.zeros_like(w)])
    np.testing.assert_array_equal(w.astype(np.float32), before)
