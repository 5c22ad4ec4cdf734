"""Tests choosing a backend with `use_backend`."""

import numpy as np
import pytest

import rowsparse as rs


def test_use_backend():
    with rs.use_backend("numba"):
        assert rs.square_sum(np.ones(3)) == 3
    with pytest.raises(ValueError, match="opencl"), rs.use_backend("opencl"):
        pass
