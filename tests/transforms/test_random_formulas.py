"""Tests random formulas, eager and fused, against dense PyTorch."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import stored, stype
from tests.support.assertions import assert_close, fallbacks
from tests.support.formulas import Formula


def seeds(numba, triton):
    """Parametrize a test over both backends with separate seeds, as the interpreter is slow."""
    runs = [("numba", seed) for seed in numba]
    runs += [pytest.param("triton", seed, marks=pytest.mark.triton) for seed in triton]
    return pytest.mark.parametrize(("_backend", "seed"), runs, indirect=["_backend"])


@pytest.mark.parametrize("seed", range(300))
def test_values_and_gradients(seed):
    f = Formula(seed)
    with fallbacks():
        results, pullback = rs.vjp(f, *f.args)
    heads = f.heads(results)
    expected, gradients = f.reference(heads)
    for ours, theirs in zip([*results, *pullback(heads)], [*expected, *gradients], strict=True):
        assert_close(ours, theirs, tolerance=1e-9)


@seeds(numba=range(300, 450), triton=range(330, 370))
def test_gradients_of_a_broadcast_head(seed):
    f = Formula(seed)
    with fallbacks():
        _, gradients = f.reference([np.ones(y.shape) for y in f(*f.args)])
        ours = rs.grad(lambda args: sum(rs.sum(y) for y in f(*args)))(f.args)
    for g, expected in zip(ours, gradients, strict=True):
        assert_close(g, expected, tolerance=1e-9)


def assert_like_eager(fused, eager):
    assert_close(fused, eager, stype(eager), eager.dtype, tolerance=1e-9)
    np.testing.assert_array_equal(stored(fused), stored(eager))


@seeds(numba=range(1000, 1250), triton=range(1170, 1210))
def test_fused_equals_eager_equals_dense(seed):
    f = Formula(seed)
    with fallbacks() as eager_warnings:
        eager, eager_pullback = rs.vjp(f, *f.args)
    heads = f.heads(eager)
    expected, gradients = f.reference(heads)
    with fallbacks() as fused_warnings:
        fused = rs.fuse(f)(*f.args)
    assert len(fused_warnings) <= len(eager_warnings)  # steps that nothing uses are dropped
    plan = rs.explain(f, *f.args)
    assert plan.fallbacks == [str(w.message) for w in fused_warnings]
    for ours, theirs, reference, told in zip(fused, eager, expected, plan.result, strict=True):
        assert_like_eager(ours, theirs)
        assert_close(ours, reference, tolerance=1e-9)
        assert told == (ours.shape, ours.dtype, stype(ours))
    with fallbacks():
        outside = rs.vjp(rs.fuse(f), *f.args)[1](heads)
        inside = rs.fuse(lambda args, heads: rs.vjp(f, *args)[1](heads))(f.args, heads)
    for a, b, g, reference in zip(outside, inside, eager_pullback(heads), gradients, strict=True):
        for ours in (a, b):
            assert_close(ours, reference, tolerance=1e-9)
            assert stype(ours) == stype(g) or stype(g) == "dense"
