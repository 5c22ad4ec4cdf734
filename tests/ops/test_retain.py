"""Tests `retain`."""

import numpy as np
import pytest

import rowsparse as rs


def test_a_csr_matrix_selects_the_rows_that_its_product_reads():
    table, traces = np.arange(4.0), []
    total = rs.fuse(rs.grad(lambda t, x: traces.append(1) or rs.square_sum(rs.retain(t, x))))
    for row, expected in [([0, 5.0, 0, 0], [1]), ([0, 0, 5.0, 7], [2, 3])]:
        g = total(table, rs.asarray([row], "csr"))
        assert (g.indices.tolist(), (g.data / 2).tolist()) == (expected, expected)
    assert len(traces) == 1
    with pytest.raises(ValueError, match="5 columns"):
        rs.retain(table, rs.asarray(np.ones((1, 5)), "csr"))
