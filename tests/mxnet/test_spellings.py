"""Tests MXNet's further operators against results recorded from MXNet 1.9.1."""

import json
import pickle

import numpy as np
import pytest

import rowsparse.mxnet as mx
from tests.support.spellings import RECORDED, observe

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.StorageFallbackWarning")

CASES = {}
for line in RECORDED.read_text().splitlines():
    expression, *case = json.loads(line)
    CASES.setdefault(expression, []).append(case)


@pytest.mark.parametrize("expression", CASES)
def test_as_recorded(expression):
    for stypes, interface, stype, dtype, values, gradients in CASES[expression]:
        found, note = observe(mx, expression, stypes, interface), f"{stypes} {interface}"
        assert found[:2] == (stype, dtype), note
        for ours, theirs in zip([found[2], *found[3]], [values, *gradients], strict=True):
            known = np.isfinite(theirs)
            assert np.shape(ours) == known.shape, note
            np.testing.assert_allclose(
                np.array(ours)[known], np.array(theirs)[known], 1e-4, 1e-5, err_msg=note
            )


def test_inputs_that_are_counted_or_named():
    a, b = mx.sym.var("a"), mx.sym.var("b")
    assert mx.sym.ElementWiseSum(num_args=2, name="s").list_arguments() == ["s_arg0", "s_arg1"]
    assert mx.sym.multi_sum_sq(num_arrays=2, name="s").list_arguments() == [
        "s_array_0",
        "s_array_1",
    ]
    assert mx.sym.add_n(arg1=a, arg0=b).list_arguments() == ["b", "a"]
    assert mx.sym.multi_sum_sq(array_0=a, num_arrays=1).list_arguments() == ["a"]
    layer = mx.sym.FullyConnected(a, num_hidden=4)
    assert layer.infer_shape(a=(2, 3, 5))[:2] == ([(2, 3, 5), (4, 15), (4,)], [(2, 4)])


def test_contexts_are_remembered():
    x = mx.nd.sparse.zeros("csr", (2, 2), ctx=mx.cpu(1))
    with mx.cpu(1):
        made = [mx.nd.ones(2), mx.nd.arange(2)]
    made += [
        x,
        x * 2,
        x.data,
        x[:1],
        pickle.loads(pickle.dumps(x)),
        mx.nd.ones(2).as_in_context(mx.cpu(1)),
    ]
    assert {y.context for y in made} == {mx.cpu(1)} and "@cpu(1)" in repr(x)
    assert mx.nd.ones(2).context == x.copyto(mx.cpu()).context == mx.cpu(0)


def test_creation_functions_write_to_out():
    out = mx.nd.zeros(4000)
    assert mx.nd.random.normal(3, 2, out=out) is out
    assert [out.asnumpy().mean(), out.asnumpy().std()] == pytest.approx([3, 2], abs=0.2)
    assert mx.nd.ones(4000, out=out).sum().asscalar() == 4000 == mx.nd.arange(4000, out=out)[-1] + 1
    assert not mx.nd.zeros(4000, out=out).asnumpy().any()
    with pytest.raises(ValueError, match="shape"):
        mx.nd.ones(3, out=out)


def test_only_the_method_reshape_gives_a_view():
    x = mx.nd.zeros((2, 3))
    mx.nd.reshape(x, (6,))[:] = 1
    x.reshape(6)[:1] = 2
    assert x.sum().asscalar() == 2
