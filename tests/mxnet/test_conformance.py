"""Tests every case recorded from MXNet through MXNet's own spellings."""

import numpy as np
import pytest

import rowsparse.mxnet as mx
from tests.support.arrays import stored
from tests.support.assertions import TOLERANCE, assert_close, fallbacks
from tests.support.conformance import FILES, FOLDER, array, cases

CASES = cases(*sorted(path.stem for path in FOLDER.glob("*.jsonl")))


def nd(record):
    x = array(record)
    return mx.nd.array(x, dtype=x.dtype)


def find(family, name):
    return getattr(family._internal if name.startswith("_") else family, name)


def check(x, record, pattern=True):
    expected = array(record)
    assert (x.stype, x.shape) == (record["stype"], expected.shape)
    assert_close(x.asnumpy(), expected, tolerance=TOLERANCE.get(expected.dtype))
    if pattern:
        np.testing.assert_array_equal(stored(x._value), stored(expected))


def test_all_are_here():
    assert (len(CASES), len(FILES)) == (1301, 11)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(case):
    name, inputs, gradients = case["op"], list(map(nd, case["inputs"])), case.get("in_grads")
    with fallbacks():
        if "grad_req" in case:
            variables = [mx.sym.Variable(f"x{k}", stype=x.stype) for k, x in enumerate(inputs)]
            buffers = list(map(nd, case["grad_init"]))
            symbol = find(mx.sym, name)(*variables, **case["params"])
            executor = symbol.bind(mx.cpu(), inputs, buffers, case["grad_req"])
            (out,) = executor.forward(is_train=True)
            executor.backward([nd(case["out_grad"])])
        elif gradients:
            for x, record in zip(inputs, gradients, strict=True):
                if record:
                    x.attach_grad(stype=record["stype"])
            with mx.autograd.record():
                out = find(mx.nd, name)(*inputs, **case["params"])
            out.backward(nd(case["out_grad"]))
            buffers = [x.grad for x in inputs]
        else:
            target = inputs[0] if "outputs" in case else None
            out = find(mx.nd, name)(*inputs, out=target, **case["params"])
    check(out, case["output"])
    wide = name == "multi_sum_sq" and inputs[0].dtype == np.float64
    assert out.dtype == np.dtype("float64" if wide else case["output"]["dtype"])
    for state, record in zip(inputs[2:], case.get("outputs", ()), strict=False):
        check(state, record)
    for k, record in enumerate(gradients or ()):
        if record:
            check(buffers[k], record)
