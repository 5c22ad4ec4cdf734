"""Lazy transposes of CSR and row-sparse matrices, against dense NumPy."""

import pickle

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, R, dense, random_array
from tests.support.assertions import assert_close, fallbacks
from tests.support.memory import peak_bytes

ROW, COLUMN, FULL = np.arange(1.0, 6), np.arange(1.0, 5)[:, None], np.arange(20.0).reshape(4, 5)
OF_TRANSPOSE = {
    "itself": lambda t: t,
    "twice": lambda t: t.T,
    "scaled": lambda t: t * 2,
    "row": lambda t: t * ROW,
    "column": lambda t: COLUMN * t,
    "full": lambda t: t * FULL,
    "plus dense": lambda t: t + FULL,
    "plus row": lambda t: t + ROW,
    "batch": lambda t: t * np.ones((2, 1, 1)),
    "pair": lambda t: t * t - t,
    "mixed": lambda t: t + t * FULL,
    "maximum": lambda t: np.maximum(t, 0.0),
    "copy": lambda t: t.copy(),
    "sum": lambda t: t.sum(),
    "sum 0": lambda t: t.sum(0),
    "mean 1": lambda t: t.mean(1, keepdims=True),
    "max 0": lambda t: t.max(0, keepdims=True),
    "ravel": lambda t: t.ravel(),
}


@pytest.mark.parametrize("storage", [C, R])
@pytest.mark.parametrize("name", OF_TRANSPOSE)
def test_a_function_of_a_transpose_and_its_gradient_are_those_of_the_dense_one(rng, name, storage):
    x, f = random_array(rng, (5, 4), storage), OF_TRANSPOSE[name]
    expected = f(dense(x).T)
    head = rng.normal(size=np.shape(expected))

    def loss(scale, x):
        return rs.sum(f((x * scale).T) * head)

    scale = rng.uniform(1, 2, (5, 4))
    with fallbacks():
        assert_close(f(x.T), np.asarray(expected))
        assert_close(rs.fuse(f)(x.T), np.asarray(expected))
        assert_close(rs.grad(loss)(scale, x), rs.grad(loss)(scale, dense(x)))
        if name not in ("maximum", "max 0"):  # whose ties at zero may go either way
            gradient = rs.grad(lambda t: rs.sum(f(t) * head))
            assert_close(gradient(x.T), gradient(dense(x).T))


@pytest.mark.both_backends
@pytest.mark.parametrize("storage", [C, R])
@pytest.mark.parametrize("shape", [(5, 4), (1, 7), (0, 3), (3, 0)])
def test_a_transpose_converts_to_every_storage(rng, storage, shape):
    x = random_array(rng, shape, storage)
    assert (x.T.stype, x.T.nnz, x.T.shape) == (C, x.nnz, shape[::-1])
    for target in ("dense", R, C):
        assert_close(rs.asarray(x.T, target), dense(x).T, target)
    assert_close(x.T.to_scipy().toarray(), dense(x).T)
    assert_close(pickle.loads(pickle.dumps(x.T)), dense(x).T, C)
    assert_close(rs.CSRArray(x.T.data, x.T.indices, x.T.indptr, shape[::-1]), dense(x).T)


@pytest.mark.parametrize(
    "x",
    [rs.CSRArray([1.0, 2.0], [5, 10**11], [0, 1, 2], (2, 10**12)),
     rs.RowSparseArray([[1.0, 0.0], [0.0, 2.0]], [5, 10**11], (10**12, 2))],
)  # fmt: skip
def test_a_transpose_takes_no_memory_for_the_long_axis(x):
    def use():
        t, axis = x.T, x.T.shape.index(10**12)
        assert (abs(t * -2) + t).astype("float32").copy().sum(axis).tolist() == [3, 6]
        assert pickle.loads(pickle.dumps(t * 2)).sum() == 6
        assert t.nnz == x.nnz and (t > 1).sum() == 1 and rs.square_sum(t) == 5
        assert rs.grad(lambda x: rs.sum(x.T * x.T))(x).sum() == 6
        assert rs.grad(lambda t: rs.sum(t * t))(t).sum() == 6

    assert peak_bytes(use) < 1 << 20


@pytest.mark.parametrize("storage", [C, R])
def test_a_transpose_follows_changes_to_the_values(rng, storage):
    x = random_array(rng, (5, 4), storage)
    t = x.T
    before = t.data
    x.data[...] *= 2
    assert_close(t.data, 2 * before)
    with pytest.raises(ValueError, match="read-only"):
        t.data[0] = 1


@pytest.mark.parametrize("storage", [C, R])
@pytest.mark.parametrize("f", [lambda t: t.copy(), lambda t: t * 1, rs.fuse(lambda t: t * 1)])
def test_the_result_of_an_operator_on_a_transpose_can_be_written_to(rng, storage, f):
    x = random_array(rng, (5, 4), storage)
    given, result = dense(x), f(x.T)
    back = result.T
    result.data *= 3
    assert_close(result, 3 * given.T, C)
    assert_close(back, 3 * given)
    assert_close(x, given)
    out = f(x.T)
    assert rs.multiply(x.T, 5, out=out) is out
    assert_close(out, 5 * given.T, C)


@pytest.mark.parametrize("storage", [C, R])
def test_a_trace_outlives_a_result_on_a_transpose_becoming_writable(rng, storage):
    x, v = random_array(rng, (4, 4), storage), rng.normal(size=4)

    def loss(v):
        total = rs.sum(v @ (matrix := x.T * 2))
        return total + matrix.data.sum()

    for _ in range(10):
        assert_close(rs.grad(loss)(v), 2 * dense(x).sum(0))
    captured = x.T * 2
    f = rs.fuse(lambda v: captured @ v + v @ captured)
    f(v)
    captured.data[...] *= 3
    assert_close(f(v), 6 * (dense(x).T + dense(x)) @ v)


@pytest.mark.parametrize("storage", [C, R])
def test_values_that_a_user_took_from_a_results_transpose_stay_in_force(storage):
    result = rs.asarray(np.ones((3, 4)), storage).T * 2
    values = result.T.data
    assert not result.data.flags.writeable
    values[...] = 7
    assert_close(result, np.full((4, 3), 7.0))


@pytest.mark.parametrize("storage", [C, R])
@pytest.mark.parametrize("f", [lambda t: t * 2, lambda t: t > 0])
def test_a_pickled_result_on_a_transpose_can_be_written_to(rng, storage, f):
    result = f(random_array(rng, (5, 4), storage).T)
    loaded = pickle.loads(pickle.dumps(result))
    assert_close(loaded, result, C, result.dtype)
    loaded.data[...] = result.data[...] = 0


@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse])
def test_only_a_transpose_itself_gives_a_row_sparse_product(rng, wrap):
    x, v = random_array(rng, (5, 4), C), rng.normal(size=5)
    product = wrap(lambda t, v: t @ v)
    assert_close(product(x.T, v), v @ dense(x), R)
    assert_close(product(x.T * 2, v), 2 * v @ dense(x), "dense")
    assert_close(wrap(lambda x, v: (x.T * 2 + x.T) @ v)(x, v), 3 * v @ dense(x), "dense")


@pytest.mark.parametrize("storage", [C, R])
def test_a_transpose_of_tensors_has_a_count_a_gradient_and_writable_results(rng, storage):
    torch = pytest.importorskip("torch")
    given = dense(random_array(rng, (5, 4), storage))
    x = rs.asarray(torch.tensor(given), storage)
    assert x.nnz == x.T.nnz == rs.asarray(given, storage).nnz
    result = x.T * 2
    back = result.T
    result.data[...] *= 2
    assert_close(result.toarray().numpy(), 4 * given.T)
    assert_close(back.toarray().numpy(), 4 * given)
    x.data.requires_grad_()
    result = x.T * 2
    with torch.no_grad():
        assert len(result.data) == x.nnz
    ((result * result).sum() + (x.T * torch.ones(4, 5)).sum(0).sum()).backward()
    torch.testing.assert_close(x.data.grad, 8 * x.data.detach() + 1)
