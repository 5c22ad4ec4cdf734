"""Comparisons that also check the sparse arrays' invariant, and a recorder of fallback warnings."""

import contextlib
import warnings

import numpy as np

import rowsparse as rs
from tests.support.arrays import FLOATS, dense, stored, stype, wide

TOLERANCE = dict(zip(FLOATS, [1e-2, 4e-2, 1e-5, 1e-12], strict=True))


def assert_close(actual, expected, storage=None, dtype=None, tolerance=None):
    if storage is not None:
        assert stype(actual) == storage
    if dtype is not None:
        assert actual.dtype == dtype
    actual, expected = dense(actual), dense(expected)
    assert actual.shape == expected.shape
    if actual.dtype in FLOATS:
        limit = tolerance or TOLERANCE[actual.dtype]
        np.testing.assert_allclose(wide(actual), wide(expected), rtol=limit, atol=limit)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_same_bits(a, b):
    assert (stype(a), a.dtype, a.shape) == (stype(b), b.dtype, b.shape)
    assert dense(a).tobytes() == dense(b).tobytes()
    np.testing.assert_array_equal(stored(a), stored(b))


@contextlib.contextmanager
def fallbacks():
    """Allow fallbacks to dense storage, and yield the list of their warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rs.StorageFallbackWarning)
        yield caught
