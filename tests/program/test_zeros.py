"""Tests that absent entries stay zero beside NaN and infinity."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, R, dense


@pytest.mark.both_backends
def test_absent_entries_are_structural_zeros():
    for storage in (R, C):
        x = rs.asarray([[0.0], [2.0]], storage)
        for other in (np.inf, np.full((2, 1), np.inf), rs.asarray([[np.nan], [np.inf]], storage)):
            assert dense(x * other).tolist() == [[0], [np.inf]]
        assert dense(x / 0).tolist() == [[0], [np.inf]]
