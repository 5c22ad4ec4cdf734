"""Tests the products of every pair of storage types, and their gradients."""

import itertools

import numpy as np
import pytest
import scipy.sparse.linalg

import rowsparse as rs
from tests.support.arrays import FLOATS, C, D, R, dense, random_array, stored, wide
from tests.support.assertions import assert_close, assert_same_bits, fallbacks

KINDS = ["D", "Dt", "R", "Rt", "C", "Ct"]
# The storage of the product of two matrices, with a row for each kind of left operand.
STORAGE = dict(
    zip(KINDS, ["DDDCDD", "DDDCDD", "RRRCRR", "DDDCCD", "DDDCCC", "RRRCCC"], strict=True)
)
NAMES = {"D": D, "R": R, "C": C}


def source(rng, kind, shape, dtype="float64"):
    """Return a random array which has that kind and shape once `as_kind` is applied to it."""
    return random_array(rng, shape[::-1] if "t" in kind else shape, NAMES[kind[0]], dtype)


def as_kind(x, kind):
    return x.T if "t" in kind else x


def pairs(m=5, k=7, n=4):
    """Yield the kind and shape of both operands, for all pairs of matrices and vectors."""
    lefts = [*((kind, (m, k)) for kind in KINDS), ("D", (k,)), ("R", (k,))]
    rights = [*((kind, (k, n)) for kind in KINDS), ("D", (k,)), ("R", (k,))]
    return itertools.product(lefts, rights)


def check_all_pairs(rng, sizes, dtypes):
    for sides in pairs(*sizes):
        a, b = (as_kind(source(rng, *s, t), s[0]) for s, t in zip(sides, dtypes, strict=True))
        storage = None
        if a.ndim == b.ndim == 2:
            storage = NAMES[STORAGE[sides[0][0]][KINDS.index(sides[1][0])]]
        dtype = (np.zeros(1, dtypes[0]) + np.zeros(1, dtypes[1])).dtype
        assert_close(rs.matmul(a, b), np.asarray(wide(a) @ wide(b)), storage, dtype)


@pytest.mark.parametrize(
    "sizes", [(5, 7, 4), (1, 1, 1), (0, 3, 2), (3, 0, 2), (3, 2, 0), (19, 9, 21)]
)
def test_every_pair(sizes, rng):
    check_all_pairs(rng, sizes, ["float64"] * 2)


@pytest.mark.both_backends
@pytest.mark.parametrize("dtypes", [("float16", "float16"), ("int32", "int8")], ids=str)
def test_every_pair_in_other_types(dtypes, rng):
    check_all_pairs(rng, (4, 7, 4), dtypes)


@pytest.mark.parametrize("head", ["dense", "sum", "rows", "square"])
@pytest.mark.parametrize("local", [(), (0,), (1,), (0, 1)], ids=str)
def test_gradients_of_every_pair(local, head, rng):
    """An operand that is a constant times a variable has a local gradient, if it is sparse."""
    for sides in pairs(4, 7, 4):
        x = [source(rng, *side) for side in sides]
        args = [np.ones(x[k].shape) if k in local else x[k] for k in range(2)]
        a, b = (as_kind(dense(x[k]), sides[k][0]) for k in range(2))
        shape = np.shape(a @ b)
        weights = rng.normal(size=shape if head == "dense" else (*shape[:1], *[1] * len(shape[1:])))

        def loss(*args, x=x, sides=sides, weights=weights):
            a, b = (as_kind(x[k] * args[k] if k in local else args[k], sides[k][0]) for k in (0, 1))
            y = a @ b
            return rs.sum(y if head == "sum" else rs.square(y) if head == "square" else y * weights)

        g = 2 * (a @ b) if head == "square" else np.ones(shape) * (1 if head == "sum" else weights)
        left, right = a.reshape(-1, 7), b.reshape(7, -1)
        g = np.reshape(g, (len(left), -1))
        expected = (g @ right.T).reshape(a.shape), (left.T @ g).reshape(b.shape)
        for k, found in enumerate(rs.grad(loss, (0, 1))(*args)):
            factor = dense(x[k]) if k in local else 1
            assert_close(found, as_kind(expected[k], sides[k][0]) * factor)


def test_fused_products_and_gradients_match_eager_ones(rng):
    for sides in pairs(4, 7, 4):
        x = [source(rng, *side) for side in sides]

        def loss(scale, a, b, sides=sides):
            y = as_kind(a * scale, sides[0][0]) @ as_kind(b * scale, sides[1][0])
            return rs.sum(rs.square(y))

        value = np.sum((as_kind(dense(x[0]), sides[0][0]) @ as_kind(dense(x[1]), sides[1][0])) ** 2)
        found = rs.fuse(rs.value_and_grad(loss))(np.ones(()), *x)
        np.testing.assert_allclose(found, [value, 4 * value])


@pytest.mark.both_backends
@pytest.mark.parametrize("other", ["D", "C", "Ct", "Rt"])
def test_second_derivative_by_edge_weights(other, rng):
    a, b = source(rng, "C", (4, 7)), as_kind(source(rng, other, (7, 4)), other)
    first = rs.grad(lambda w: rs.sum(rs.square((a * w) @ b)))
    second = rs.grad(lambda w: rs.sum(first(w)))(np.ones(a.shape))
    assert_close(second, 2 * dense(a) * (dense(a) @ dense(b) @ dense(b).T))


@pytest.mark.parametrize(
    ("left", "right", "storage"),
    [
        (("D", (3, 4, 7)), ("C", (7, 4)), D),
        (("D", (3, 4, 7)), ("Rt", (7, 4)), D),
        (("D", (2, 3, 4, 7)), ("D", (7, 4)), D),
        (("Ct", (4, 7)), ("D", (2, 3, 7, 4)), D),
        (("R", (4, 7)), ("D", (3, 7, 4)), D),
        (("R", (7,)), ("D", (3, 7, 4)), D),
        (("D", (3, 4, 7)), ("R", (7,)), D),
        (("R", (6, 4, 7)), ("D", (7, 4)), R),
        (("R", (6, 4, 7)), ("D", (7,)), R),
        (("R", (6, 4, 7)), ("D", (1, 7, 4)), R),
        (("D", (6, 4, 7)), ("R", (6, 7, 4)), R),
        (("D", (4, 7)), ("R", (6, 7, 4)), R),
        (("R", (6, 4, 7)), ("R", (6, 7, 4)), R),
    ],
    ids=str,
)
def test_batches(left, right, storage, rng):
    a, b = (as_kind(source(rng, *side), side[0]) for side in (left, right))
    assert_close(rs.matmul(a, b), dense(a) @ dense(b), storage)
    head = rng.normal(size=(dense(a) @ dense(b)).shape)
    for k, found in enumerate(rs.vjp(rs.matmul, a, b)[1](head)):
        step = rng.normal(size=found.shape)
        change = dense(a) @ step if k else step @ dense(b)
        np.testing.assert_allclose((dense(found) * step).sum(), (change * head).sum())
    by_scale = rs.grad(lambda s: rs.sum(rs.matmul(a * s, b * s)))(np.ones(()))
    np.testing.assert_allclose(by_scale, 2 * (dense(a) @ dense(b)).sum())


def test_sparse_batch_by_sparse_matrix_falls_back(rng):
    a, b = source(rng, "R", (3, 4, 7)), source(rng, "C", (7, 4))
    with fallbacks() as caught:
        assert_close(a @ b, dense(a) @ dense(b), D)
    assert len(caught) == 1


@pytest.mark.parametrize("width", [70, 5000, 300_000, 10**7])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_csr_by_csr_matches_scipy_on_any_threads(width, dtype, rng):
    a, b = (
        scipy.sparse.csr_array(
            (rng.integers(1, 4, n).astype(dtype), [rng.integers(0, size, n) for size in shape]),
            shape,
        )
        for shape, n in (((3000, 4000), 9000), ((4000, width), 50_000))
    )
    expected = (a @ b).sorted_indices()
    for found in on_threads(lambda: rs.matmul(a, b)):
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))


def on_threads(f):
    before, results = rs.get_num_threads(), []
    try:
        for count in (1, 3):
            rs.set_num_threads(count)
            results.append(f())
    finally:
        rs.set_num_threads(before)
    return results


@pytest.mark.parametrize("rest", [(), (4,), (21,)], ids=str)
def test_transposed_product_does_not_depend_on_threads(rest, rng):
    a = scipy.sparse.random_array((3000, 200), density=0.5, format="csr", rng=rng)
    a.data[a.indices == 7] = 0
    a.eliminate_zeros()
    v = rng.normal(size=(3000, *rest))
    one, several = on_threads(lambda: rs.matmul(a.T, v))
    assert_same_bits(one, several)
    assert_close(one, a.T @ v, R)
    assert 7 not in one.indices


@pytest.mark.parametrize("entries", [30, 3000])
@pytest.mark.parametrize("width", [3, 19])
def test_strided_tables(width, entries, rng):
    a = scipy.sparse.random_array((40, 900), density=entries / 36_000, format="csr", rng=rng)
    whole = rng.normal(size=(1800, width))
    for table in (np.asfortranarray(whole[:900]), whole[::-2, ::-1]):
        assert_close(rs.matmul(a, table), a @ table)
        assert_close(rs.matmul(table.T, a.T), table.T @ a.T)
        assert_close(rs.matmul(a.T, table[:40]), a.T @ table[:40])
        assert_close(rs.embedding(table, a.indices), table[a.indices])
        assert_close(rs.embedding_bag(table, a.indices, a.indptr[:-1], weights=a.data), a @ table)


@pytest.mark.parametrize("storage", [D, R])
def test_rows_that_are_summed_in_blocks_of_columns(storage, rng):
    a, b = random_array(rng, (6, 9), C, "float32"), random_array(rng, (9, 301), storage, "float32")
    assert_close(a @ b, wide(a) @ wide(b), D, "float32")
    largest = [dense(b)[[1, 4, 4]].max(0), np.zeros(301), dense(b)[7]]
    assert_close(rs.embedding_bag(b, [1, 4, 4, 7], [0, 3, 3], "max"), np.array(largest))


@pytest.mark.parametrize("right", ["D", "R"])
def test_a_result_made_from_a_transpose_acts_as_plain_csr(right, rng):
    a, b = source(rng, "Ct", (4, 7)), source(rng, right, (7, 4))
    assert_close((a.T * 2) @ b, 2 * dense(a).T @ dense(b), D)
    found = rs.grad(lambda b: rs.sum((a.T * 2) @ b))(b)
    assert_close(found, 2 * dense(a) @ np.ones((4, 4)), R)


@pytest.mark.parametrize("step", [1, -1])
def test_large_product_of_tensors_keeps_its_type_under_autocast(step, rng):
    torch = pytest.importorskip("torch")
    a, b = (rng.random(shape, "float32") for shape in ((900, 40), (40, 30)))
    with torch.autocast("cpu"):
        found = rs.matmul(torch.from_numpy(a), b[::step])
    assert_close(found.numpy(), wide(a) @ wide(b[::step]), D, "float32")


@pytest.mark.parametrize("width", [3, 17, 130])
@pytest.mark.parametrize("storage", [D, R])
def test_gradient_of_edge_weights(storage, width, rng):
    a, table = random_array(rng, (200, 150), C), random_array(rng, (150, width), storage)
    head = np.asfortranarray(rng.normal(size=(200, width)))
    head[0] = np.inf  # which an absent row of the table must not turn into NaN
    by_weights = rs.grad(
        lambda w: rs.sum((rs.CSRArray(w, a.indices, a.indptr, a.shape) @ table) * head)
    )
    with np.errstate(invalid="ignore"):
        expected = np.where(stored(table)[:, 0], head @ dense(table).T, 0)[stored(a)]
    for found in on_threads(lambda: by_weights(a.data)):
        assert_close(found, expected)


def test_terms_that_cancel_leave_a_stored_zero():
    a, b = rs.asarray([[1.0, 1.0]], C), rs.asarray([[1.0, 0.0], [-1.0, 0.0]], C)
    assert stored(a @ b).tolist() == [[True, False]]


def test_cost_follows_the_entries():
    n = 10**6
    b, v = rs.CSRArray([3.0], [0], np.minimum(np.arange(n + 1), 1), (n, n)), np.ones(n)
    assert (v @ b).sum() == 3
    assert [x.data.tolist() for x in (b @ b, b @ b.T, b.T @ b, b.T @ b.T)] == [[9]] * 4
    assert rs.grad(lambda s: rs.sum((b * s) @ (b * s)))(np.ones(())) == 18
    long = rs.CSRArray([2.0, 3.0], [5, 2**49], [0, 1, 2], (2, 2**50))
    assert_close(long @ long.T, np.diag([4.0, 9.0]), C)
    assert (rs.asarray(np.ones((1, 2)), C) @ long).indices.tolist() == [5, 2**49]
    assert rs.grad(lambda s: rs.sum((long * s) @ (long * s).T))(np.ones(())) == 26
    assert rs.grad(lambda c: rs.square_sum(c @ c.T))(long).data.tolist() == [32, 108]
    tall = rs.RowSparseArray([[1.0, 2.0]], [2**49], (2**50, 2))
    assert (tall @ np.ones((2, 2))).data.tolist() == [[3, 3]]
    assert_close(tall.T @ tall, np.array([[1.0, 2.0], [2.0, 4.0]]), D)
    assert rs.grad(lambda w: rs.sum(tall @ w))(np.ones(2)).tolist() == [1, 2]
    assert rs.grad(lambda s: rs.sum((tall * s) @ np.ones((2, 2))))(np.ones(())) == 6


@pytest.mark.parametrize(
    "shapes",
    [((), (3,)), ((3,), (3,)), ((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((5, 2, 3), (2, 3, 4))],
)
def test_dot_has_numpys_meaning_under_grad(shapes, rng):
    a, b = (np.asarray(rng.normal(size=shape)) for shape in shapes)
    value, pullback = rs.vjp(np.dot, a, b)
    assert_close(value, np.asarray(np.dot(a, b)))
    head = np.asarray(rng.normal(size=value.shape))
    for x, found in zip((a, b), pullback(head), strict=True):
        np.testing.assert_allclose((found * x).sum(), (value * head).sum())


@pytest.mark.parametrize("kind", ["R", "Rt", "C", "Ct"])
def test_scipys_solvers(kind, rng):
    a, y = as_kind(source(rng, kind, (12, 9)), kind), rng.normal(size=12)
    found = scipy.sparse.linalg.lsqr(a, y, atol=1e-13, btol=1e-13, iter_lim=200)[0]
    np.testing.assert_allclose(found, np.linalg.pinv(dense(a)) @ y, atol=1e-7)
    largest = scipy.sparse.linalg.svds(a, 1, rng=rng)[1]
    np.testing.assert_allclose(largest, np.linalg.norm(dense(a), 2))


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", [D, R])
@pytest.mark.parametrize("dtype", [*FLOATS, "int32"], ids=str)
@pytest.mark.parametrize("rest", [(), (1,), (21,)], ids=str)
def test_csr_products(rest, dtype, storage, rng):
    a = random_array(rng, (6, 9), C, dtype, 0.3)
    b, c = (random_array(rng, (n, *rest), storage, dtype) for n in (9, 6))
    assert_close(a @ b, wide(a) @ wide(b), D, dtype)
    assert_close(a.T @ c, wide(a).T @ wide(c), R, dtype)


@pytest.mark.both_backends
def test_scipy_transpose_is_not_written_out():
    matrix = rs.CSRArray([2.0], [5], [0, 1], (1, 2**50)).to_scipy()
    assert rs.matmul(matrix.T, np.ones((1, 2))).indices.tolist() == [5]
