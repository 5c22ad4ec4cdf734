"""Tests the warning that an operator gives when it goes dense."""

import pytest

import rowsparse as rs
from tests.support.arrays import rows


@pytest.mark.both_backends
def test_the_warning_names_operator_storage_bytes_and_line():
    with pytest.warns(rs.StorageFallbackWarning, match=r"add\(row_sparse.*4000 bytes") as caught:
        rs.zeros((100, 10)) + 1
    assert caught[0].filename == __file__


@pytest.mark.both_backends
def test_a_fallback_warns_at_every_call():
    f = rs.fuse(lambda x: rs.exp(x))
    for _ in range(2):
        with pytest.warns(rs.StorageFallbackWarning, match=r"exp\(row_sparse\)"):
            f(rows({0: [1]}, (2, 1)))
