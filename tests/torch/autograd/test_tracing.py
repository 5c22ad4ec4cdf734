"""Tests the operators under `torch.compile` and PyTorch's other tracers."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import rowsparse as rs


def test_operators_inside_a_compiled_function(caplog):
    def f(x):
        for g in (rs.square, rs.tanh, rs.sin, rs.abs, rs.relu, rs.sqrt, rs.exp, rs.log, rs.sigmoid):
            x = g(x) + 1
        return rs.square_sum(rs.embedding(x, [1]) * 2)

    x, y = (torch.ones(3, 2, requires_grad=True) for _ in range(2))
    torch.compile(f, backend="aot_eager")(x).backward()
    f(y).backward()
    assert_close(x.grad, y.grad)


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_cannot_follow_are_refused():
    if hasattr(torch.jit, "trace"):  # which later releases of PyTorch lack
        with pytest.raises(RuntimeError, match="cannot follow"):
            torch.jit.trace(lambda x: rs.square(x), torch.ones(2))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="cannot follow"):
        rs.square(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
