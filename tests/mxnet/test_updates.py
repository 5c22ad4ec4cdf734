"""Tests MXNet's optimizer updates, such as `sgd_update`."""

import pytest

from tests.support.ndarrays import DENSE, equal, nd, rows, sym


def test_updates_where_mxnet_is_wrong(x):
    one, g = nd.ones((2, 1)), rows({0: [1]}, (2, 1))
    assert nd.ftrl_update(one, g, 0 * one, 0 * one, lr=0.1).asnumpy()[1] == 1
    equal(nd.sgd_update(one, g, lr=0.5, clip_gradient=0), [[0.5], [1]])
    equal(one, [[1], [1]])
    half = one.astype("float16")
    equal(nd.adam_update(half, 0 * g.astype("float16"), 0 * half, 0 * half, lr=0.1), [[1], [1]])
    w, mean, var = (k * one.astype("float64") for k in (1, 0, 0))
    nd.adam_update(w, g.astype("float64"), mean, var, lr=0.1, out=w)
    assert var.asnumpy()[0, 0] == pytest.approx(0.001, rel=1e-12)
    equal(nd.sparse.adagrad_update(one, g, 0 * one, lr=0.5, wd=1.0), [[0.5], [1]])
    equal(
        nd.sgd_update(x, rows({1: [1, 2]}), lr=1, out=x), [[1, 2], [-1, -2], [3, 4]], "row_sparse"
    )


def test_an_update_as_a_symbol(x):
    step = sym.sgd_mom_update(*map(sym.Variable, "wgm"), lr=1, momentum=0.5)
    momentum = nd.ones((3, 2))
    equal(step.eval(w=nd.zeros((3, 2)), g=x, m=momentum)[0], (0.5 - DENSE) * (DENSE != 0))
    equal(momentum[1], [1, 1])


def test_an_update_with_state_in_another_storage_moves_every_row():
    w = nd.ones((3, 2)).tostype("row_sparse")
    nd.sgd_mom_update(w, rows({1: [1, 1]}), nd.zeros((3, 2)), lr=0.1, wd=0.1, out=w)
    equal(w, [[0.99] * 2, [0.89] * 2, [0.99] * 2])
