"""Tests `mx.autograd`."""

import numpy as np
import pytest

import rowsparse.mxnet as mx
from tests.support.ndarrays import equal, internal, nd, rows, sym


def test_autograd(x):
    table = nd.ones((9, 2))
    table.attach_grad(stype="row_sparse")
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            looked_up = nd.Embedding(nd.array([7, 1, 7]), table, 9, 2, sparse_grad=True)
            total = nd.zeros(1)
            total += (x * looked_up).sum()
            with mx.autograd.pause():
                constant = x.sum()
            loss = total * constant + looked_up[0][1]
            with pytest.raises(RuntimeError, match="in place"):
                table += 1
        loss.backward()
    equal(table.grad.indices, [1, 7])
    equal(table.grad.data, [[0, 0], [40, 61]])
    equal(x.grad, np.full((3, 2), 20), "row_sparse")
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_gradients_where_mxnet_is_wrong(x):
    v, buffer = sym.Variable("v", stype="row_sparse"), rows({1: [10, 10]})
    executor = sym._internal._square_sum(v, axis=1, keepdims=True).bind(
        mx.cpu(), [x], [buffer], "add"
    )
    executor.forward(is_train=True)
    executor.backward(rows({0: [1], 1: [1]}, (3, 1)))
    equal(buffer, [[2, 4], [10, 10], [0, 0]], "row_sparse")
    x.attach_grad(stype="default")
    with mx.autograd.record():
        y = internal._scatter_plus_scalar(x, 1)
    y.backward()
    equal(x.grad, [[1, 1], [0, 0], [1, 1]])


def test_state_carried_between_steps_starts_a_new_graph():
    w, h = nd.ones(1), nd.ones(1)
    w.attach_grad()
    for _ in range(3):
        with mx.autograd.record():
            h = h * w
            loss = h.sum()
        loss.backward()
        w -= 0.1 * w.grad
    equal(w, [0.71])
    with mx.autograd.record():
        loss = w * w
    w += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()
