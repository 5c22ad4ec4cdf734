"""Tests that `mx.nd` refuses bad calls, and is right where MXNet is wrong."""

import itertools

import numpy as np
import pytest

from tests.support.assertions import fallbacks
from tests.support.ndarrays import DENSE, equal, internal, nd, rows


def test_bad_calls(x):
    for call, message in [
        (lambda: nd.elemwise_add(x, nd.ones((1, 2))), "shape"),
        (lambda: nd.elemwise_add(x, x.astype("float64")), "type"),
        (lambda: nd.square(DENSE), "NDArray"),
        (lambda: nd.square(x, out=nd.zeros(2)), "shape"),
        (lambda: nd.sum(x, axes=1), "axes"),
        (lambda: x.tostype("dense"), "stype"),
        (lambda: x.attach_grad("keep"), "grad_req"),
        (lambda: rows({5: [1, 1]}), "5"),
        (lambda: nd.Embedding(nd.array([5]), nd.ones((2, 1)), 2, 1), "5"),
        (
            lambda: internal._scatter_elemwise_div(x.astype("i4"), rows({0: [2, 2]}, dtype="i4")),
            "zero",
        ),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()


def test_where_mxnet_is_wrong(x):
    equal(internal._square_sum(x), [30])
    equal(internal._square_sum(x, axis=0, exclude=True), [5, 0, 25])
    equal(internal._square_sum(x, 1, True, out=nd.ones((3, 1))), [[5], [0], [25]])
    equal(nd.multi_sum_sq(x, num_arrays=1, scale=2), [120])
    equal(nd.multi_sum_sq(nd.array([1e30], dtype="float64"), num_arrays=1), [1e60])
    equal(nd.multi_sum_sq(nd.array([300], dtype="float16"), num_arrays=1), [90000])
    equal(internal._scatter_plus_scalar(x, 1, out=nd.ones((3, 2))), [[2, 3], [0, 0], [4, 5]])
    equal(nd.add_n(*(nd.array([n], dtype="float16") for n in (2048, 1, 1, 1, 1))), [2052])
    nines = nd.ones((3, 2)) * 9
    equal(nd.ElementWiseSum(x, x, x, x, nines, out=nines), 4 * DENSE + 9)
    equal(nd.sparse.retain(x, nd.array([2, 0, 0])).indices, [0, 2])
    with fallbacks():
        equal(nd.clip(x, 1, 2), [[1, 2], [1, 1], [2, 2]])
    equal(nd.add_n(x, rows({1: [1, 1]}), out=x), [[1, 2], [1, 1], [3, 4]])


@pytest.mark.parametrize(
    ("left", "right"), list(itertools.product(["default", "row_sparse", "csr"], repeat=2))
)
def test_results_are_dense_where_mxnets_are(left, right):
    a, b = np.float32([[1, 2], [0, 0]]), np.float32([[4, 0], [0, 0]])
    x, y = nd.array(a).tostype(left), nd.array(b).tostype(right)
    with fallbacks(), np.errstate(all="ignore"):
        equal(nd.add_n(x, y), a + b, "row_sparse" if left == right == "row_sparse" else "default")
        equal(nd.concat(x, y, dim=1), np.hstack([a, b]), "default")
        equal(x / y, a / b, "default")
        for part in (b[:1], b[:, :1]) if left != "csr" else ():
            equal(x / nd.array(part).tostype(right), a / part, "default")
        equal(nd.dot(x, y), a @ b, "default")
        equal(nd.dot(x, y, transpose_b=True), a @ b.T, "default")
        equal(nd.dot(x, y, True, True), a.T @ b.T, "default")
        by_rows = left == "csr" and right != "csr"
        equal(nd.dot(x, y, transpose_a=True), a.T @ b, "row_sparse" if by_rows else "default")
