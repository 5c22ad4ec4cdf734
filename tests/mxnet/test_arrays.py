"""Tests the construction, arithmetic and indexing of `NDArray`."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import scipy.sparse

import rowsparse.mxnet as mx
from tests.support.ndarrays import DENSE, equal, nd, sym


def test_constructors(x):
    assert nd.array(np.arange(3)).dtype == nd.zeros(2).dtype == nd.ones((2, 1)).dtype == np.float32
    assert nd.sparse.row_sparse_array((np.ones((1, 2)), [2])).dtype == np.float64
    for made in (
        nd.sparse.csr_matrix(([1, 2, 3, 4], [0, 1, 0, 1], [0, 2, 2, 4])),
        nd.sparse.csr_matrix(([4, 1, 2, 3], ([2, 0, 0, 2], [1, 0, 1, 0])), shape=(3, 2)),
        nd.sparse.csr_matrix(DENSE),
        nd.array(scipy.sparse.csr_matrix(DENSE)),
        pickle.loads(pickle.dumps(x.tostype("csr"))),
    ):
        equal(made, DENSE, "csr")
        assert isinstance(made, nd.sparse.CSRNDArray)
        equal(made.indptr, [0, 2, 2, 4])
        equal(made[1:3], DENSE[1:3], "csr")
    equal(nd.sparse.row_sparse_array((3, 2)), 0 * DENSE, "row_sparse")
    equal(nd.sparse.zeros("csr", (3, 2)), 0 * DENSE, "csr")
    draws = [mx.random.seed(1) or nd.random.uniform(2, 3, (50,)).asnumpy() for _ in range(2)]
    assert (draws[0] == draws[1]).all()
    assert 2 <= draws[0].min() < draws[0].max() <= 3


def test_arithmetic_and_assignment(x):
    equal(np.float32(2) * x / 4 - x + x * x, DENSE**2 - DENSE / 2, "row_sparse")
    equal(1 - 2 / (nd.array(DENSE) + nd.ones((1, 2))), 1 - 2 / (DENSE + 1))
    equal(nd.array([7, -7], dtype="int32") / 2, [3, -3])
    same, dense = x, nd.zeros((3, 2))
    x += x
    dense[1][:] = 5
    dense[2, 0] = 1
    dense -= x
    equal(same, 2 * DENSE, "row_sparse")
    equal(dense, [[-2, -4], [5, 5], [-5, -8]])
    equal(x.copyto(dense), 2 * DENSE, "default")
    x.data[:] = 0  # a copy, as in MXNet
    x.copy()[:] = 1
    equal(x, 2 * DENSE)
    for value in (DENSE[::-1], 3, 0):
        x[:] = value
        equal(x, value + 0 * DENSE, "row_sparse")
    assert x.indices.shape == (0,)


def test_names_that_we_lack_say_so(x):
    for owner in (mx, nd, nd.sparse, sym, sym.contrib, mx.autograd, mx.test_utils, x):
        with pytest.raises(AttributeError, match=r"gluon is not in rowsparse\.mxnet"):
            _ = owner.gluon
    assert importlib.import_module("rowsparse.mxnet.ndarray.sparse") is nd.sparse


def test_habits_of_mxnet_programs(x):
    dense = nd.array(DENSE)
    dense[:, 0][:] = copy.copy(dense)[:] = 9
    equal(dense[nd.array([0, 2]), nd.array([1, 0])], [2, 3])
    equal(sum([x, x]), 2 * DENSE, "row_sparse")
    equal(x.tostype("csr") / nd.array([[1], [0], [2]]), [[1, 2], [0, 0], [1.5, 2]], "csr")
    equal(nd.sum(x, axis=np.int64(1)), [3, 0, 7])
    dense.attach_grad()
    with mx.autograd.record():
        picked = dense[nd.array([0, 0, 2])]
    picked.backward()
    equal(dense.grad, [[2, 2], [0, 0], [1, 1]])
    assert (sym.var("a", shape=(0, 2)) + sym.var("b")).infer_shape(b=(3, 2))[1] == [(3, 2)]
