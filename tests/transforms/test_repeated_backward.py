"""The shortcut of a backward pass that keeps coming gives what the gradient rules give."""

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.engine.eager import CALLS_BEFORE_SHORTCUT
from rowsparse.transforms import repeated_backward
from tests.support.arrays import C, R, random_array
from tests.support.assertions import assert_same_bits

LOSSES = {
    "square": lambda x, w, a, ids, s: rs.sum(x * x),
    "sum": lambda x, w, a, ids, s: rs.sum(x) + rs.sum(w),
    "shared head": lambda x, w, a, ids, s: rs.square_sum(x + w),
    "number": lambda x, w, a, ids, s: rs.mean(rs.tanh(w * s) * w) * rs.square_sum(x),
    "product": lambda x, w, a, ids, s: rs.square_sum((a * s) @ w + a.T @ x),
    "lookup": lambda x, w, a, ids, s: rs.sum(rs.embedding(w, ids) * x[ids].sum(0)),
    "wiring": lambda x, w, a, ids, s: rs.sum((x - w if s > 1.5 else w - x) * w),
    "chosen result": lambda x, w, a, ids, s: [rs.sum(x * x), rs.sum(w * w)][s > 1.5],
}


@pytest.mark.parametrize("storage", ["dense", R])
@pytest.mark.parametrize("name", LOSSES)
def test_a_repeated_gradient_has_the_same_bits_and_its_own_memory(rng, monkeypatch, name, storage):
    f, known = rs.grad(LOSSES[name], (0, 1)), {}
    for _ in range(4 * CALLS_BEFORE_SHORTCUT):
        x, w = random_array(rng, (5, 3), storage), random_array(rng, (5, 3))
        args = x, w, random_array(rng, (5, 5), C), rng.integers(5, size=4), rng.uniform(1, 2)
        monkeypatch.setattr(repeated_backward, "_known", {})
        expected = f(*args)
        monkeypatch.setattr(repeated_backward, "_known", known)
        for found, right in zip(f(*args), expected, strict=True):
            assert_same_bits(found, right)
            (found if isinstance(found, np.ndarray) else found.data)[...] = np.nan
    assert any(map(callable, known.values()))
