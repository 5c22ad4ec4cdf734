"""Tests `retain`."""

import pytest

import rowsparse as rs


@pytest.mark.both_backends
def test_retain_sorts_its_rows(x):
    assert rs.retain(x, [2, 0]).indices.tolist() == [0, 2]
    assert rs.retain(x, [0, 0]).indices.tolist() == [0]
