"""Tests symbols, their inference and their executors."""

import pickle

import numpy as np
import pytest
from rowsparse.mxnet.test_utils import assert_almost_equal, default_context, rand_ndarray

import rowsparse.mxnet as mx
from tests.support.ndarrays import equal, nd, sym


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


def test_gradient_buffers_have_mxnets_storage():
    csr, rsp, w = sym.var("x", stype="csr"), sym.var("x", stype="row_sparse"), sym.var("w")
    for out, expected in [
        (sym.sparse.dot(csr, 2 * w), ["default", "row_sparse"]),
        (sym.dot(csr, w, transpose_a=True), ["default", "default"]),
        (sym._internal._square_sum(rsp) + sym.sum(w), ["row_sparse", "default"]),
    ]:
        executor = out.simple_bind(mx.cpu(), x=(3, 3), w=(3, 3), label=(3,))
        assert [g.stype for g in executor.grad_arrays] == expected


def test_a_pickled_symbol_names_its_operators_as_mxnet_does():
    saved = pickle.dumps(sym.square(sym.Variable("a") * 2))
    assert b"rowsparse.mxnet.operators" not in saved
    assert pickle.loads(saved).eval(a=nd.array([1, 2]))[0].asnumpy().tolist() == [4, 16]
