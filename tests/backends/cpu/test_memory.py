"""Tests the reuse of freed memory, and results larger than the processor's cache."""

import numpy as np
import pytest

import rowsparse as rs


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    x = np.ones((1 << 16, 16), np.float32)
    first = rs.negative(x)
    place, view = first.ctypes.data, first.reshape(-1)[5:].view(np.int32).T
    del first
    second = rs.square(x)
    assert second.ctypes.data != place
    assert (view.view(np.float32) == -1).all()
    del view
    assert rs.square(x).ctypes.data == place


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("width", [1, 16, 17, 48, 272])
def test_results_too_large_for_the_cache(width, dtype, rng):
    height = (25 << 20) // (width * np.dtype(dtype).itemsize) + 3
    x = rng.integers(5, size=(height, width), dtype=np.int8).astype(dtype)
    column, expected = x[:, :1].copy(), x.astype("f4") * x[:, :1]
    shifted = rs.zeros(x.size + 1, dtype, "dense")[1:].reshape(x.shape)
    for out in (None, shifted):
        assert (rs.multiply(x, column, out=out) == expected).all()
    assert (rs.embedding(x, np.arange(height)) == x).all()
