"""Tests that each primitive's entry is right, and that an incomplete one raises."""

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, operand
from rowsparse.engine.elementwise import Elementwise
from rowsparse.program.expr import call
from rowsparse.program.primitives import PRIMITIVES, Primitive
from tests.support.arrays import rows
from tests.support.assertions import assert_close

# The others take or give something that is not a float, or need a type as well as arguments.
NOT_ON_FLOATS = ("lt", "le", "eq", "and", "or", "where", "round", "view", "xor", "shl", "shr")
ON_FLOATS = [name for name in PRIMITIVES if name not in NOT_ON_FLOATS]


def as_function(name):
    op = Elementwise(name, lambda *args: call(name, *args))
    return public(lambda *args: apply(op, *(operand(x, "x") for x in args)))


@pytest.mark.both_backends
@pytest.mark.parametrize("name", ON_FLOATS)
def test_kernels_and_derivatives_agree_with_the_value(name, rng):
    entry, f = PRIMITIVES[name], as_function(name)
    evaluate, args = (
        np.vectorize(entry.evaluate),
        rng.uniform(0.2, 0.8, (len(entry.derivatives), 5)),
    )
    assert_close(f(*args), evaluate(*args))
    gradients = rs.vjp(f, *args)[1](np.ones(5))
    for gradient, step in zip(gradients, np.eye(len(args))[:, :, None] * 1e-6, strict=True):
        slope = (evaluate(*(args + step)) - evaluate(*(args - step))) / 2e-6
        assert_close(gradient, slope, tolerance=1e-7)


def test_a_primitive_with_no_entry_raises():
    f = as_function("unheard_of")
    for use in (f, rs.grad(lambda x: rs.sum(f(x)))):
        for x in (np.ones(2), rows({0: 1}, 2)):
            with pytest.raises(NotImplementedError, match="'unheard_of' is not a primitive"):
                use(x)


def test_an_entry_needs_its_value_and_its_derivatives():
    with pytest.raises(TypeError, match="derivatives"):
        Primitive(np.exp2)
    with pytest.raises(TypeError, match="evaluate"):
        Primitive(derivatives=(None,))


def test_a_missing_derivative_rule_raises(monkeypatch):
    monkeypatch.setitem(
        PRIMITIVES, "twice", Primitive(lambda x: 2 * x, (), expansion=lambda x: x + x)
    )
    f = as_function("twice")
    assert f(np.ones(1)) == 2
    with pytest.raises(NotImplementedError, match="'twice' needs a derivative rule"):
        rs.grad(lambda x: rs.sum(f(x)))(np.ones(1))


@pytest.mark.both_backends
def test_a_missing_spelling_raises(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "unspelled", Primitive(np.exp2, (None,)))
    with pytest.raises(NotImplementedError, match=r"'unspelled' has no (llvm|triton) spelling"):
        as_function("unspelled")(np.ones(1))
