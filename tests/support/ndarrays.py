"""Literal arrays and a comparison for the tests of `rowsparse.mxnet`."""

import numpy as np

import rowsparse.mxnet as mx

nd, sym, internal = mx.nd, mx.sym, mx.nd._internal
DENSE = np.float32([[1, 2], [0, 0], [3, 4]])


def rows(stored, shape=(3, 2), dtype="float32"):
    return nd.sparse.row_sparse_array((list(stored.values()), list(stored)), shape, dtype=dtype)


def equal(array, expected, stype=None):
    np.testing.assert_allclose(array.asnumpy(), np.array(expected), rtol=1e-6, strict=False)
    assert array.shape == np.shape(expected)
    assert stype in (None, array.stype)
