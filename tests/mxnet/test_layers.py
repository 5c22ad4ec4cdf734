"""Tests the layers, and models made of them, against results recorded from MXNet 1.9.1."""

import copy
import json

import numpy as np
import pytest

import rowsparse.mxnet as mx
from tests.support import layers
from tests.support.assertions import fallbacks
from tests.support.ndarrays import equal, nd, sym

CASES = [json.loads(line) for line in (layers.FOLDER / "cases.jsonl").read_text().splitlines()]


def check(found, recorded, tolerance=2e-5):
    assert [x[:2] for x in found] == [x[:2] for x in recorded]
    for ours, theirs in zip(found, recorded, strict=True):
        np.testing.assert_allclose(ours[2], theirs[2], tolerance, tolerance)


def test_every_case_is_recorded():
    assert [case[:-1] for case, *_ in CASES[::2]] == json.loads(json.dumps(list(layers.cases())))


@pytest.mark.parametrize(("case", "arrays", "shapes"), CASES, ids=[c[0][0] for c in CASES])
def test_as_recorded(case, arrays, shapes):
    with fallbacks():
        found = layers.observe(mx, *case)
    check(found[0], arrays)
    assert found[1] == shapes


@pytest.mark.parametrize("model", layers.MODELS)
def test_training_follows_mxnets(model):
    """Any fallback to dense storage would fail this too, since warnings are errors."""
    names, history, end = layers.train(mx, model)
    recorded = json.loads((layers.FOLDER / f"{model.__name__}.json").read_text())
    assert names == recorded[0]
    check(history + end, recorded[1] + recorded[2], 1e-4)
    outputs, labels = (np.array([x[2] for x in history[k::2]]) for k in (0, 1))
    errors = (outputs.reshape(*labels.shape, -1)[..., -1] - labels) ** 2
    assert errors[-3:].mean() < errors[:3].mean() / 2


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("layer", ["LinearRegressionOutput", "SoftmaxOutput"])
def test_types_are_kept_and_gradients_add_up(layer, dtype):
    out = getattr(sym, layer)(sym.Activation(sym.var("x"), "softsign"), name="loss")
    executor = out.simple_bind(mx.cpu(), "add", {"x": dtype}, x=(1, 2))
    executor.arg_dict["loss_label"][:] = 1
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
    equal(executor.grad_dict["x"], [[1, -1] if layer == "SoftmaxOutput" else [-1, -1]])
    assert {x.dtype for x in executor.outputs + executor.grad_arrays} == {np.dtype(dtype).type}


def test_out_grad_multiplies_by_the_head_gradient():
    """MXNet 1.9.1 documents this, but multiplies by the layer's output instead."""
    x = nd.zeros((1, 2))
    x.attach_grad()
    with mx.autograd.record():
        y = nd.SoftmaxOutput(x, nd.ones(1), out_grad=True) * nd.array([[4, 10]])
    y.backward()
    equal(x.grad, [[2, -5]])


def test_several_outputs():
    x = sym.var("x")
    parts = sym.split(x, 3, name="s")
    both = copy.deepcopy(sym.Group([sym.Group([x]), parts[1:]]))
    assert (len(parts), parts.name, both.name) == (3, "s", None)
    assert (repr(parts[-1]), repr(both)) == ("<Symbol s>", "<Symbol group [x, s, s]>")
    assert parts["s_output1"].list_outputs() == ["s_output1"]
    assert both.infer_type(x="float16")[1] == [np.float16] * 3
    executor = both.simple_bind(mx.cpu(), x=(1, 3))
    executor.forward(x=nd.array([[4, 5, 6]]))
    executor.backward()
    equal(executor.output_dict["s_output2"], [[6]])
    equal(executor.grad_dict["x"], [[1, 2, 2]])
    with pytest.raises(ValueError, match="3 outputs"):
        executor.backward(nd.ones((1, 3)))


def test_split_copies_and_writes_to_out():
    x, out = nd.array([[1, 2], [3, 4]]), [nd.zeros(2), nd.zeros(2)]
    nd.split(x, 2, 0)[0][:] = 0
    x.flatten()[:] = 0
    with pytest.raises(ValueError, match="out must"):
        nd.split(x, 2, 0, True, out=[out[0], nd.zeros(3)])
    equal(out[0], [0, 0])
    assert nd.split(x, 2, 0, True, out=out)[1] is out[1]
    equal(nd.concat(*out, dim=0), [1, 2, 3, 4])


def softmax_backward(shape, label):
    out = sym.SoftmaxOutput(sym.var("x"), sym.var("y"))
    executor = out.bind(mx.cpu(), [nd.ones(shape), nd.array(label)], {"x": nd.zeros(shape)})
    executor.forward()  # A prediction needs no valid labels.
    executor.backward()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: nd.Activation(x, "gelu"), "act_type"),
        (lambda x: nd.Activation(x.astype("int32"), "relu"), "floating"),
        (lambda x: sym.Activation(sym.var("x")), "act_type"),
        (lambda x: nd.split(x), "num_outputs"),
        (lambda x: sym.split(sym.var("x"), 0), "num_outputs"),
        (lambda x: nd.split(x, 3), "3 equal parts"),
        (lambda x: nd.split(x, 2, squeeze_axis=True), "size 1"),
        (lambda x: nd.split(x, 2, axis=2), "axis"),
        (lambda x: sym.split(sym.var("x"), 2) * 2, "one output"),
        (lambda x: sym.split(sym.var("x"), 2)["y"], "outputs"),
        (lambda x: sym.Group([x]), "symbols"),
        (lambda x: nd.LinearRegressionOutput(x), "label is missing"),
        (lambda x: nd.LinearRegressionOutput(x, x.T), "label of shape"),
        (lambda x: nd.SoftmaxOutput(x[0], x[0]), "examples and classes"),
        (lambda x: nd.SoftmaxOutput(x, nd.zeros(4)), "label of shape"),
        (lambda x: nd.SoftmaxOutput(x, x, normalization="mean"), "normalization"),
        (lambda x: nd.SoftmaxOutput(x, x, smooth_alpha=2), "smooth_alpha"),
        (lambda x: nd.SoftmaxOutput(x, x, use_ignore="False"), "use_ignore"),
        (lambda x: sym.SoftmaxOutput(sym.var("x"), axis=1), "axis"),
        (lambda x: softmax_backward((2, 4), [0, 4]), "4.0 is not one of 4 classes"),
        (lambda x: softmax_backward((2, 4), [0, 0.5]), "0.5 is not one"),
        (lambda x: softmax_backward((1, 2, 4), [[0, 1]]), "preserve_shape"),
    ],
)
def test_bad_calls(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call(nd.ones((2, 4)))


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (mx.init.Normal(2), 0, 2),
        (mx.init.Uniform(3), 0, 3**0.5),
        (mx.init.Zero(), 0, 0),
        (mx.init.One(), 1, 0),
    ],
)
def test_initializers(initializer, mean, deviation):
    mx.random.seed(0)
    weight, bias = nd.ones((100, 40)).tostype("row_sparse") * 9, nd.ones(2)
    initializer("a_weight", weight)
    initializer("a_bias", bias)
    values = weight.asnumpy()
    assert [values.mean(), values.std()] == pytest.approx([mean, deviation], abs=0.1)
    equal(bias, [0, 0])
    with pytest.raises(ValueError, match="weight"):
        initializer("v", weight)
