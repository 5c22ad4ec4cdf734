"""`rowsparse.mxnet`: arrays, autograd, symbols, and the right value where MXNet has none."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import fallbacks

import rowsparse.mxnet as mx
from rowsparse.mxnet.test_utils import assert_almost_equal, default_context, rand_ndarray

nd, sym, internal = mx.nd, mx.sym, mx.nd._internal
DENSE = np.float32([[1, 2], [0, 0], [3, 4]])


def rows(stored, shape=(3, 2), dtype="float32"):
    return nd.sparse.row_sparse_array((list(stored.values()), list(stored)), shape, dtype=dtype)


@pytest.fixture
def x():
    return nd.array(DENSE).tostype("row_sparse")


def equal(array, expected, stype=None):
    np.testing.assert_allclose(array.asnumpy(), np.array(expected), rtol=1e-6, strict=False)
    assert array.shape == np.shape(expected)
    assert stype in (None, array.stype)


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


@pytest.mark.parametrize("count", range(1, 10))
@pytest.mark.parametrize("ndim", [2, 3, 4])
def test_bound_add_n(count, ndim, rng):
    np.random.seed(count)
    shape = tuple(rng.integers(2, 6, ndim))
    out = mx.symbol.sparse.add_n(*(sym.Variable(f"arg{k}") for k in range(count)), name="esum")
    arrays = [rand_ndarray(shape, "row_sparse", rng.choice([0, 0.5, 1])) for _ in range(count)]
    buffers, head = [nd.empty(shape) for _ in arrays], nd.random.uniform(-9, 9, shape)
    executor = out.bind(default_context(), args=arrays, args_grad=buffers)
    executor.forward(is_train=True)
    assert executor.outputs[0].stype == "row_sparse"
    assert_almost_equal(executor.outputs[0], sum(a.asnumpy() for a in arrays), atol=1e-5)
    executor.backward([head])
    assert all(mx.test_utils.same(buffer, head) for buffer in buffers)


def test_inference_and_simple_bind():
    ids, shift = sym.Variable("ids"), sym.var("shift")
    rows_ = sym.Embedding(data=ids, input_dim=9, output_dim=2, sparse_grad=True, name="embed")
    loss = sym.sum(2 * rows_ + shift, axis=0, name="loss")
    assert (loss.list_arguments(), loss.list_outputs()) == (
        ["ids", "embed_weight", "shift"],
        ["loss_output"],
    )
    assert loss.infer_shape(ids=(3,)) == ([(3,), (9, 2), (3, 2)], [(2,)], [])
    assert loss.infer_type(ids="int32") == ([np.int32, np.float32, np.float32], [np.float32], [])
    with pytest.warns(UserWarning, match="ids"):
        assert loss.infer_shape() == (None, None, None)
    with pytest.raises(ValueError, match="one shape"):
        loss.infer_shape(ids=(3,), shift=(4, 2))
    executor = loss.simple_bind(mx.cpu(), {"embed_weight": "write", "shift": "add"}, ids=(3,))
    executor.arg_dict["embed_weight"][:] = 1
    (out,) = executor.outputs
    for _ in range(2):
        executor.forward(ids=nd.array([4, 0, 4]))
        executor.backward()
    equal(out, [6, 6])
    assert executor.grad_arrays[0] is None
    equal(executor.grad_dict["embed_weight"].data, [[2, 2], [4, 4]])
    equal(executor.grad_dict["shift"], np.full((3, 2), 2))


def test_an_update_as_a_symbol(x):
    step = sym.sgd_mom_update(*map(sym.Variable, "wgm"), lr=1, momentum=0.5)
    momentum = nd.ones((3, 2))
    equal(step.eval(w=nd.zeros((3, 2)), g=x, m=momentum)[0], (0.5 - DENSE) * (DENSE != 0))
    equal(momentum[1], [1, 1])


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


def test_gradient_buffers_have_mxnets_storage():
    csr, rsp, w = sym.var("x", stype="csr"), sym.var("x", stype="row_sparse"), sym.var("w")
    for out, expected in [
        (sym.sparse.dot(csr, 2 * w), ["default", "row_sparse"]),
        (sym.dot(csr, w, transpose_a=True), ["default", "default"]),
        (sym._internal._square_sum(rsp) + sym.sum(w), ["row_sparse", "default"]),
    ]:
        executor = out.simple_bind(mx.cpu(), x=(3, 3), w=(3, 3), label=(3,))
        assert [g.stype for g in executor.grad_arrays] == expected


def test_an_update_with_state_in_another_storage_moves_every_row():
    w = nd.ones((3, 2)).tostype("row_sparse")
    nd.sgd_mom_update(w, rows({1: [1, 1]}), nd.zeros((3, 2)), lr=0.1, wd=0.1, out=w)
    equal(w, [[0.99] * 2, [0.89] * 2, [0.99] * 2])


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
