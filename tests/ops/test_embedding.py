"""Tests `embedding` and `embedding_bag`."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import FLOATS, D, R, random_array, wide
from tests.support.assertions import assert_close


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", [D, R])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rest", [(), (5,), (2, 20)], ids=str)
def test_lookups(rest, dtype, storage, rng):
    table = random_array(rng, (30, *rest), storage, dtype)
    ids, offsets, weights = (
        rng.integers(30, size=24, dtype=np.int32),
        [0, 0, 5, 6, 24],
        rng.random(24),
    )
    v = wide(table)
    assert_close(rs.embedding(table, ids.reshape(2, 12)), v[ids.reshape(2, 12)], D, dtype)
    kept = rs.retain(table, ids)
    assert kept.indices.tolist() == sorted(set(ids))
    assert_close(kept.data, v[kept.indices])
    for mode in ("sum", "mean", "max"):
        bags = np.split(v[ids], offsets[1:])
        expected = [getattr(np, mode)(bag, 0) if len(bag) else np.zeros(rest) for bag in bags]
        assert_close(rs.embedding_bag(table, ids, offsets, mode), np.array(expected), D, dtype)
    expected = [bag.sum(0) for bag in np.split((v[ids].T * weights).T, offsets[1:])]
    assert_close(rs.embedding_bag(table, ids, offsets, weights=weights), np.array(expected))
