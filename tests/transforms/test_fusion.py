"""`fuse` and `explain`."""

import warnings

import numpy as np
import pytest
from expressions import Formula
from helpers import (
    assert_close,
    assert_same_bits,
    fallbacks,
    peak_bytes,
    random_array,
    rows,
    stored,
    stype,
    wide,
)

import rowsparse as rs
from rowsparse.backends.cpu import launch

R = rs.ArrayType((1000, 8), "float32", "row_sparse")
D = rs.ArrayType((1000, 8))
C = rs.ArrayType((50, 1000), "float32", "csr")
ROW, COLUMN = rs.ArrayType((8,)), rs.ArrayType((1000, 1))


def assert_like_eager(fused, eager):
    assert_close(fused, eager, stype(eager), eager.dtype, tolerance=1e-9)
    np.testing.assert_array_equal(stored(fused), stored(eager))


@pytest.mark.parametrize("seed", range(1000, 1250))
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


def layer_norm(x, gain):
    centred = x - rs.mean(x, 1, True)
    return gain * centred / rs.sqrt(rs.mean(centred * centred, 1, True) + 1e-5)


@pytest.mark.parametrize(
    ("f", "types", "count"),
    [
        (lambda x: rs.sum(x * x, axis=1, keepdims=True), [R], 1),
        (lambda x: rs.sqrt(rs.sum(x * x, axis=1)), [R], 1),
        (lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0), [R, R], 1),
        (lambda x, t, r, c: rs.sum(rs.tanh(x * t) * r * c), [R, D, ROW, COLUMN], 1),
        (lambda x: rs.sum(rs.sqrt(rs.square_sum(x, 1, True))), [R], 1),
        (lambda x: rs.scatter_elemwise_div(x, rs.norm(x, axis=1, keepdims=True)), [R], 1),
        (lambda x: (2 * x, rs.sum(x), rs.mean(x * x, 0)), [R], 1),
        (lambda x, y: rs.sum(x) + rs.sum(x * y) / 3, [D, D], 1),
        (layer_norm, [D, ROW], 1),
        (lambda x: x / rs.norm(x), [R], 2),
        (lambda x: x - rs.mean(x, 0), [D], 2),
        (lambda a, t: rs.sum(rs.relu(a @ t) * 2), [C, D], 2),
        (rs.grad(lambda x: rs.sum(rs.square(rs.tanh(x)))), [R], 1),
        (rs.value_and_grad(lambda x, t: rs.square_sum(x * t)), [R, D], 1),
        (rs.grad(rs.fuse(lambda x: rs.sum(x * x * x))), [R], 1),
        (lambda x: rs.reshape(x, (1000, 2, 4)), [R], 0),
    ],
)
def test_kernel_counts(f, types, count, rng):
    assert rs.explain(f, *types).kernel_count == count
    args = [random_array(rng, t.shape, t.stype, t.dtype, low=0.5) for t in types]
    fused, eager = rs.fuse(f)(*args), f(*args)
    for a, b in zip(*(y if isinstance(y, tuple) else [y] for y in (fused, eager)), strict=True):
        assert_close(a, b, stype(b), tolerance=1e-4)


def test_the_gradient_of_a_fused_function_is_one_launch(rng, monkeypatch):
    x = random_array(rng, (100, 8), "row_sparse")
    _, pullback = rs.vjp(rs.fuse(lambda x: rs.tanh(x * x) * 3 + rs.sin(x)), x)
    launches = []
    monkeypatch.setattr(
        "rowsparse.backends.cpu.run", lambda *args: launches.append(launch.run(*args))
    )
    (g,) = pullback(x)
    assert len(launches) == 1
    v = wide(x)
    assert_close(g, v * (6 * v / np.cosh(v * v) ** 2 + np.cos(v)), "row_sparse")


def test_new_rows_and_scalars_neither_trace_nor_compile(rng):
    traces = []

    @rs.fuse
    def f(x, scale):
        traces.append(1)
        return rs.sum(rs.square(x * scale), axis=0)

    f(random_array(rng, (500, 8), "row_sparse"), 2.0)
    kernels = len(launch._kernels)
    for density, scale in [(0.1, 0.0), (0.9, -3.5), (0, 1.0)]:
        x = random_array(rng, (500, 8), "row_sparse", density=density)
        assert_close(f(x, scale), ((wide(x) * scale) ** 2).sum(0))
    assert (len(traces), len(launch._kernels)) == (1, kernels)


def test_numbers_that_decide_an_operator_are_constants():
    f = rs.fuse(lambda x, low, p, axis: rs.sum(rs.clip(x, low, 5) ** p, axis))
    x = rows({1: [-3, 2]}, (2, 2))
    assert_close(f(x, -1.0, 2, 1), [0, 5])
    assert_close(f(x, -2.0, 3, 0), [-8, 8])
    with pytest.warns(rs.StorageFallbackWarning):
        assert_close(f(x, 1.0, 2, 1), [2, 5])


def test_bools_strings_and_nested_arguments():
    @rs.fuse
    def f(pair, *, flip=False, name="a"):
        return {name: -pair[0] if flip else pair[0], "both": [pair[0] + pair[1]]}

    x, y = rows({0: [1]}, (3, 1)), rows({2: [5]}, (3, 1))
    assert_close(f((x, y), flip=True, name="b")["b"], [[-1], [0], [0]])
    assert_close(f((x, y))["both"][0], [[1], [0], [5]], "row_sparse")


def test_results_are_new_arrays():
    x = np.ones((2, 2))
    a, b, c, d = rs.fuse(lambda x: (x, x * 2, x * 2, x.reshape(4)))(x)
    assert not any(np.shares_memory(p, q) for p, q in [(a, x), (b, c), (d, x)])


@pytest.mark.parametrize(
    "f",
    [lambda x: x if rs.sum(x) > 0 else -x, lambda x: x if rs.sum(x) else -x, lambda x: float(x)],
)
def test_branching_on_a_traced_value_is_a_clear_error(f):
    with pytest.raises(TypeError, match="traced"):
        rs.fuse(f)(np.ones(()))


def test_a_closure_over_a_differentiated_value():
    def loss(w, x):
        return rs.fuse(lambda x: rs.sum(x * w))(x)

    for x in np.array([[1.0, 2.0], [3.0, 4.0]]):
        assert_close(rs.grad(loss)(np.ones(2), x), x)


def test_second_derivative_of_a_fused_function():
    cube = rs.fuse(lambda x: rs.sum(x**3))
    assert_close(rs.grad(lambda x: rs.sum(rs.grad(cube)(x)))(np.array([1.0, 2.0])), [6, 12])


def test_a_fused_reduction_has_no_temporaries(rng):
    x = random_array(rng, (40_000, 64), "row_sparse", "float32")
    y, other = x * 2, random_array(rng, x.shape, "row_sparse", "float32")
    f = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    assert peak_bytes(lambda: f(x, y)) < x.nbytes / 100
    assert peak_bytes(lambda: f(x, other)) < (x.nbytes + other.nbytes) / 10


def test_fused_row_sums_are_square_sums(rng):
    x = random_array(rng, (300, 48), "row_sparse", "float64")
    assert_same_bits(rs.fuse(lambda x: rs.square_sum(x, 1, True))(x), rs.square_sum(x, 1, True))


def test_a_fallback_warns_at_every_call():
    f = rs.fuse(lambda x: rs.exp(x))
    for _ in range(2):
        with pytest.warns(rs.StorageFallbackWarning, match=r"exp\(row_sparse\)"):
            f(rows({0: [1]}, (2, 1)))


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


def test_an_array_type_is_not_an_array():
    with pytest.raises((TypeError, ValueError)):
        rs.fuse(rs.negative)(D)


def test_lists_of_numbers_as_arguments():
    table, f = np.arange(8.0).reshape(4, 2), rs.fuse(lambda t, ids, c: rs.embedding(t, ids) * c)
    for ids in ([1, 2], [3, 0], [[0]] * 300):
        assert_close(f(table, ids, [1.0, 2.0]), table[ids] * [1, 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_explicit_cast_rounds(dtype):
    x = np.float32([1.0001, 3.3])
    assert_same_bits(
        rs.fuse(lambda x: x.astype(dtype).astype("f4"))(x), x.astype(dtype).astype("f4")
    )
