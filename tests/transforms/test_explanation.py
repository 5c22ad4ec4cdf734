"""Tests `explain`."""

import warnings

import pytest

import rowsparse as rs


@pytest.mark.both_backends
def test_explain_computes_nothing_and_says_why():
    huge = rs.ArrayType((2**40, 64), "float16", "row_sparse")
    with warnings.catch_warnings(action="error"):
        plan = rs.explain(lambda x: rs.sum(rs.exp(x * 2), axis=0), huge)
    assert [(s.op, s.stype, s.dispatch, s.kernels) for s in plan.steps] == [
        ("multiply", "row_sparse", "sparse", (1,)),
        ("exp", "dense", "fallback", (1,)),
        ("sum", "dense", "dense", (1,)),
    ]
    (why,) = plan.fallbacks
    assert "exp(row_sparse)" in why
    assert "would not stay zero" in why
    assert all(text in str(plan) for text in ("multiply(args[0], 2)", "float16", "1 kernel", why))
