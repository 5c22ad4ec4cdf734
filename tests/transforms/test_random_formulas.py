"""Random formulas over random shapes and storage types, against dense PyTorch."""

import numpy as np
import pytest
from expressions import Formula
from helpers import assert_close, fallbacks

import rowsparse as rs


@pytest.mark.parametrize("seed", range(300))
def test_values_and_gradients(seed):
    f = Formula(seed)
    with fallbacks():
        results, pullback = rs.vjp(f, *f.args)
    heads = f.heads(results)
    expected, gradients = f.reference(heads)
    for ours, theirs in zip([*results, *pullback(heads)], [*expected, *gradients], strict=True):
        assert_close(ours, theirs, tolerance=1e-9)


@pytest.mark.parametrize("seed", range(300, 450))
def test_gradients_of_a_broadcast_head(seed):
    f = Formula(seed)
    with fallbacks():
        _, gradients = f.reference([np.ones(y.shape) for y in f(*f.args)])
        ours = rs.grad(lambda args: sum(rs.sum(y) for y in f(*args)))(f.args)
    for g, expected in zip(ours, gradients, strict=True):
        assert_close(g, expected, tolerance=1e-9)
