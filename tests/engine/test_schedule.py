"""Tests how many kernels and temporaries a fused function needs."""

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.backends.cpu.recorder import Recorder
from rowsparse.engine import loop_plan
from rowsparse.transforms.fusion import Fused
from rowsparse.transforms.symbolic import Signatures
from tests.support.arrays import random_array, stype, wide
from tests.support.assertions import assert_close
from tests.support.memory import peak_bytes

R = rs.ArrayType((1000, 8), "float32", "row_sparse")
D = rs.ArrayType((1000, 8))
C = rs.ArrayType((50, 1000), "float32", "csr")
ROW, COLUMN = rs.ArrayType((8,)), rs.ArrayType((1000, 1))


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
    launches, record = [], Recorder.run
    monkeypatch.setattr(Recorder, "run", lambda *args: launches.append(record(*args)))
    (g,) = pullback(x)
    assert len(launches) == 1
    v = wide(x)
    assert_close(g, v * (6 * v / np.cosh(v * v) ** 2 + np.cos(v)), "row_sparse")


def test_a_fused_reduction_has_no_temporaries(rng):
    x = random_array(rng, (40_000, 64), "row_sparse", "float32")
    y, other = x * 2, random_array(rng, x.shape, "row_sparse", "float32")
    f = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    assert peak_bytes(lambda: f(x, y)) < x.nbytes / 100
    assert peak_bytes(lambda: f(x, other)) < (x.nbytes + other.nbytes) / 8


def test_long_formulas_are_split_into_kernels_of_bounded_length():
    def chain(x, library=rs):
        for _ in range(400):
            x = library.tanh(x)
        return x

    def total(x, library=rs):
        return sum(library.sin(x * k) for k in range(500))

    x = np.linspace(-1, 1, 7)
    for f in (chain, total):
        np.testing.assert_allclose(rs.fuse(f)(x), f(x, np), atol=1e-9)
        traced = Signatures(f, Fused)((x,), {})[0]
        assert max(len(launch.steps) for launch in traced.compiled.schedule.launches) <= 128


@pytest.mark.filterwarnings("ignore::rowsparse.StorageFallbackWarning")
def test_a_result_that_cannot_fit_is_refused_at_once(monkeypatch):
    monkeypatch.delattr(loop_plan, "_places_of_all_rows")  # which would fill 800 MB
    with pytest.raises(MemoryError):
        rs.RowSparseArray(np.ones((1, 2**20)), [5], (10**8, 2**20)) + 1
