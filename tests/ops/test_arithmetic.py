"""Tests the values and storage rules of arithmetic on two arrays."""

import itertools

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import STORAGES, C, D, R, random_array, stored, stype, wide
from tests.support.assertions import assert_close, fallbacks

STORAGE_RULES = {
    "add": {(R, R): R, (C, C): C, (R, D): D, (D, R): D, (C, D): D, (D, C): D},
    "multiply": {(R, R): R, (C, C): C, (R, D): R, (D, R): R, (C, D): C, (D, C): C},
    "divide": {(R, D): R, (C, D): C},
}
STORAGE_RULES["subtract"] = STORAGE_RULES["add"]


@pytest.mark.both_backends
@pytest.mark.parametrize("name", STORAGE_RULES)
@pytest.mark.parametrize("pair", list(itertools.product(STORAGES, repeat=2)), ids=str)
def test_storage_rules_and_warnings(name, pair, rng):
    x, y = (random_array(rng, (12, 5), storage) for storage in pair)
    with fallbacks() as caught:
        z = getattr(rs, name)(x, y)
    with np.errstate(all="ignore"):
        assert_close(z, getattr(np, name)(wide(x), wide(y)), STORAGE_RULES[name].get(pair, D))
    assert len(caught) == (pair not in STORAGE_RULES[name] and pair != (D, D))
    if stype(z) != D:
        both = np.logical_and if name in ("multiply", "divide") else np.logical_or
        np.testing.assert_array_equal(stored(z), both(stored(x), stored(y)))


@pytest.mark.both_backends
@pytest.mark.parametrize("f", [rs.add, rs.subtract, rs.multiply])
def test_csr_columns_stay_sorted(f):
    c = rs.asarray([[1.0, 2, 3]], "csr")
    assert f(c, c.copy()).indices.tolist() == [0, 1, 2]
