"""Gradients against finite differences, and what they cost."""

import numpy as np
import pytest
from helpers import assert_close, fallbacks, peak_bytes, random_array, rows, stype, wide

import rowsparse as rs

D, R, C = "dense", "row_sparse", "csr"
IDS, OFFSETS = np.array([5, 1, 1, 3, 5, 0]), np.array([0, 2, 2, 5])
BATCH = rs.asarray(np.array([[0, 2, 0, 0, 0, 0, 0], [1, 0, 0, 3, 0, 0, 0.0]]), C)
TABLE = (7, 3)

# The function, its arguments' shapes and storage, and the storage of the first gradient.
CASES = {
    "embedding": (lambda t: rs.embedding(t, IDS.reshape(2, 3)), [(TABLE, D)], R),
    "retain": (lambda t: rs.retain(t, IDS), [(TABLE, D)], R),
    "bag sum": (lambda t: rs.embedding_bag(t, IDS, OFFSETS), [(TABLE, R)], R),
    "bag mean": (lambda t: rs.embedding_bag(t, IDS, OFFSETS, "mean"), [(TABLE, D)], R),
    "bag max": (lambda t: rs.embedding_bag(t, IDS, OFFSETS, "max"), [(TABLE, D)], R),
    "bag weights": (
        lambda t, w: rs.embedding_bag(t, IDS, OFFSETS, weights=w),
        [(TABLE, D), ((6,), D)],
        R,
    ),
    "csr @ table": (lambda t, a: a @ t, [(TABLE, D), ((4, 7), C)], R),
    "csr.T @ dense": (lambda b, a: a.T @ b, [((4, 3), D), ((4, 7), C)], D),
    "csr @ vector": (lambda t: BATCH @ t, [((7,), D)], R),
    "dense @ dense": (lambda a, b: a @ b, [((2, 4, 3), D), ((3,), D)], D),
    "many uses": (
        lambda t: rs.sum(BATCH @ t) * rs.embedding(t, IDS) + rs.square_sum(rs.retain(t, [6])),
        [(TABLE, D)],
        R,
    ),
    "square_sum rows": (lambda x: rs.square_sum(x, 1, True), [(TABLE, R)], R),
    "square_sum columns": (lambda x: rs.square_sum(x, 0), [((7, 2, 2), R)], R),
    "multi_sum_sq": (lambda *xs: rs.multi_sum_sq(xs, 0.5), [(TABLE, R), ((3,), D), (TABLE, C)], R),
    "add_n": (lambda *xs: rs.add_n(xs), [(TABLE, R)] * 3 + [(TABLE, D)], D),
    "clipping": (
        lambda x, y: rs.multiply(*rs.clip_by_global_norm([x, y], 0.5)[0]),
        [(TABLE, D), ((3,), D)],
        D,
    ),
    "norms": (lambda x: rs.norm(x, 3, 0) + rs.norm(x, np.inf) + rs.norm(x, 1), [(TABLE, D)], D),
    "broadcasts": (lambda x, r, c: x * r * c / 3, [(TABLE, R), ((3,), D), ((7, 1), D)], D),
    "functions": (
        lambda x, p: rs.softplus(x) * rs.log(x * x) + rs.exp(x) * rs.sqrt(x * x + 1) ** p,
        [(TABLE, D), ((), D)],
        D,
    ),
    "views": (lambda x: x[1:5:2, None].T.reshape(-1)[::-1].mean() * x[0], [(TABLE, D)], D),
}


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


def test_square_sum_takes_a_head_with_any_rows():
    x = rows({0: [1, 2], 2: [3, 4]}, (4, 2))
    _, pullback = rs.vjp(lambda x: rs.square_sum(x, 1, True), x)
    (g,) = pullback(rows({1: [1], 2: [10]}, (4, 1)))
    assert (g.indices.tolist(), g.data.tolist()) == ([2], [[60, 80]])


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


def test_trees_argnums_and_unused_arguments():
    params = {"a": np.ones(2), "unused": [np.ones((5, 2), "float32")]}
    value, (g, scale) = rs.value_and_grad(lambda p, s: (p["a"] * s).sum(), (0, 1))(params, 3.0)
    assert (value, scale, g["a"].tolist()) == (6, 2, [3, 3])
    assert_close(g["unused"][0], np.zeros((5, 2)), R, np.float32)


def test_gradients_share_no_memory():
    head = np.ones(3)
    a, b = rs.vjp(rs.add, np.ones(3), np.ones(3))[1](head)
    assert not any(np.shares_memory(x, y) for x, y in [(a, b), (a, head), (b, head)])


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


@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
def test_csr_head_through_a_transpose(wrap, rng):
    x, c = random_array(rng, (4, 2)), random_array(rng, (2, 4), C)
    assert_close(rs.grad(wrap(lambda x: rs.sum((x * 2).T * c)))(x), 2 * wide(c).T)


def test_scipy_transpose_is_not_written_out():
    matrix = rs.CSRArray([2.0], [5], [0, 1], (1, 2**50)).to_scipy()
    assert rs.matmul(matrix.T, np.ones((1, 2))).indices.tolist() == [5]
