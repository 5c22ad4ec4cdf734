"""Tests gradients against finite differences, and the memory that they need."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, R, random_array, stype, wide
from tests.support.assertions import assert_close, fallbacks
from tests.support.gradients import CASES, IDS
from tests.support.memory import peak_bytes


@pytest.mark.both_backends
@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name, wrap, rng):
    f, types, storage = CASES[name]
    args = [random_array(rng, *t) for t in types]
    out, pullback = rs.vjp(wrap(f), *args)
    head = rng.normal(size=out.shape)
    gradients = pullback(head)
    assert stype(gradients[0]) == storage
    for k, g in enumerate(gradients):
        direction = rng.normal(size=g.shape)
        with fallbacks():
            ahead, behind = (
                wide(
                    f(
                        *(
                            wide(x) + (j == k) * h * direction if j == k else x
                            for j, x in enumerate(args)
                        )
                    )
                )
                for h in (1e-6, -1e-6)
            )
        slope = ((ahead - behind) * head).sum() / 2e-6
        assert (wide(g) * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, ids: rs.sum(rs.square(x)),
        lambda x, ids: rs.mean(rs.abs(x) * 3 - x * x),
        lambda x, ids: rs.sum(-(0.5 * (x * rs.retain(x, ids))) / 3),
        lambda x, ids: rs.sum(rs.sqrt(rs.square_sum(x, 1, True))),
        lambda x, ids: rs.norm(rs.add_n([x, rs.retain(x, ids), rs.tanh(x)])),
        lambda x, ids: rs.sum(rs.embedding(x, ids)) + rs.sum(rs.embedding_bag(x, ids, [0], "mean")),
        lambda x, ids: rs.sum(rs.scatter_elemwise_div(rs.scatter_plus_scalar(x, 1), x)),
        lambda x, ids: rs.global_norm([x, rs.reshape(x, (x.shape[0], 2, 2))]),
    ],
)
def test_a_table_of_2_to_the_40_rows_costs_its_stored_rows(loss, wrap, rng):
    ids = np.array([5, 2**39, 2**40 - 1])
    x = rs.RowSparseArray(rng.normal(size=(3, 4)), ids, (2**40, 4))
    gradient = rs.grad(wrap(loss))
    assert gradient(x, ids).indices.tolist() == ids.tolist()
    assert peak_bytes(lambda: gradient(x, ids)) < 100_000


def test_a_dense_table_used_many_times_needs_no_buffer_of_its_size():
    table = np.zeros((10**6, 8), "float32")
    batch = rs.CSRArray(np.ones(6, "float32"), IDS, [0, 3, 6], (2, 10**6))

    def loss(t):
        squares = rs.square_sum(rs.retain(t, IDS), 1, True)
        return rs.sum(batch @ t) + rs.sum(batch @ squares) + rs.sum(rs.embedding(t, IDS))

    assert peak_bytes(lambda: rs.grad(loss)(table)) < 100_000


@pytest.mark.both_backends
def test_trees_argnums_and_unused_arguments():
    params = {"a": np.ones(2), "unused": [np.ones((5, 2), "float32")]}
    value, (g, scale) = rs.value_and_grad(lambda p, s: (p["a"] * s).sum(), (0, 1))(params, 3.0)
    assert (value, scale, g["a"].tolist()) == (6, 2, [3, 3])
    assert_close(g["unused"][0], np.zeros((5, 2)), R, np.float32)


@pytest.mark.both_backends
def test_gradients_share_no_memory():
    head = np.ones(3)
    a, b = rs.vjp(rs.add, np.ones(3), np.ones(3))[1](head)
    assert not any(np.shares_memory(x, y) for x, y in [(a, b), (a, head), (b, head)])


@pytest.mark.both_backends
@pytest.mark.parametrize(
    ("f", "x", "error", "text"),
    [
        (lambda x: x, np.ones(2), ValueError, "scalar"),
        (lambda x: rs.sum(x), np.ones(2, int), TypeError, "floating"),
        (lambda x: np.linalg.norm(x), np.ones(2), TypeError, "cannot be traced"),
        (lambda x: rs.sum(rs.negative(x, out=np.ones(2))), np.ones(2), TypeError, "out"),
    ],
)
def test_misuse(f, x, error, text):
    with pytest.raises(error, match=text):
        rs.grad(f)(x)


@pytest.mark.both_backends
@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
def test_csr_head_through_a_transpose(wrap, rng):
    x, c = random_array(rng, (4, 2)), random_array(rng, (2, 4), C)
    assert_close(rs.grad(wrap(lambda x: rs.sum((x * 2).T * c)))(x), 2 * wide(c).T)
