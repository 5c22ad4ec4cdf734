"""The constructors on traced values, and the stored parts of traced sparse arrays."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, R, dense, random_array
from tests.support.assertions import assert_close
from tests.support.memory import peak_bytes

INDPTR, ROWS = np.array([0, 3, 3, 5]), np.array([0, 0, 0, 2, 2])
COLUMNS = {"sorted": np.array([0, 1, 3, 1, 2]), "repeated": np.array([3, 0, 3, 2, 1])}
TRANSFORMS = {
    "grad": rs.grad,
    "fused grad": lambda f: rs.fuse(rs.grad(f)),
    "grad of fused": lambda f: rs.grad(rs.fuse(f)),
    "vjp": lambda f: lambda x, *rest: rs.vjp(lambda x: f(x, *rest), x)[1](1.0)[0],
}
X = np.arange(8.0).reshape(4, 2)
LOSSES = {
    "product": lambda a: rs.square_sum(a @ X),
    "transposed": lambda a: rs.square_sum(a.T @ X[:3]),
    "sum": lambda a: rs.sum(a),
    "dense": lambda a: rs.square_sum(a.todense() + 1),
    "two uses": lambda a: rs.sum(a * a) + rs.sum(a.sum(0) * X[:, 0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("order", COLUMNS)
def test_edge_weights_get_the_dense_gradient_at_their_places(rng, transform, loss, order):
    w, columns, full = rng.normal(size=5), COLUMNS[order], np.zeros((3, 4))
    np.add.at(full, (ROWS, columns), w)
    f = TRANSFORMS[transform](lambda w, ids: LOSSES[loss](rs.CSRArray(w, ids, INDPTR, (3, 4))))
    assert_close(f(w, columns), dense(rs.grad(LOSSES[loss])(full))[ROWS, columns], "dense")


@pytest.mark.both_backends
@pytest.mark.parametrize("ids", [[1, 4, 10**11], [4, 10**11, 4]])
def test_rows_have_first_and_second_derivatives(rng, ids):
    def loss(w):
        x = rs.RowSparseArray(data=w, indices=ids, shape=(10**12, 2))
        return rs.sum(x * x) + rs.sum(x)

    w, same = rng.normal(size=(3, 2)), np.equal.outer(ids, ids)
    assert_close(rs.grad(loss)(w), 2 * same @ w + 1)
    assert_close(rs.grad(lambda w: rs.sum(rs.grad(loss)(w) * X[:3]))(w), 2 * same @ X[:3])


def test_the_gradient_of_edge_weights_costs_what_is_stored():
    n = 20_000
    v, indptr = np.ones(n), np.minimum(np.arange(n + 1), 1)
    f = rs.grad(lambda w: rs.sum(rs.CSRArray(w, [7], indptr, (n, n)) @ v))
    assert f(np.ones(1)).tolist() == [1] and peak_bytes(lambda: f(np.ones(1))) < 100 * n


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda w: rs.RowSparseArray(w, [0, 3], 3), IndexError),
        (lambda w: rs.RowSparseArray(w, [0], 3), ValueError),
        (lambda w: rs.CSRArray(w, [0, 3], [0, 2], (1, 3)), IndexError),
        (lambda w: rs.CSRArray(w, [0, 1], [0, 1], (1, 3)), ValueError),
        (lambda w: rs.CSRArray(w, [0, 1], [0, 2], (2, 3)), ValueError),
    ],
)
def test_bad_parts_are_refused_under_a_trace(transform, build, error):
    with pytest.raises(error):
        TRANSFORMS[transform](lambda w: rs.square_sum(build(w)))(np.ones(2))


@pytest.mark.parametrize("storage", [C, R])
def test_the_stored_parts_are_seen_under_grad_and_hidden_under_fuse(rng, storage):
    x = random_array(rng, (5, 4), storage)

    def loss(y):
        assert y.nnz == x.nnz and y.indices.tolist() == x.indices.tolist()
        return rs.square_sum((3 * y).data) + rs.square_sum(y.T.data)

    assert_close(rs.grad(loss)(x), 20 * dense(x), storage)
    with pytest.raises(AttributeError, match="hidden"):
        rs.fuse(loss)(x)


def test_traced_tensors_build_a_matrix():
    torch = pytest.importorskip("torch")
    columns, indptr = torch.tensor(COLUMNS["repeated"]), torch.tensor(INDPTR)

    def loss(w):
        return rs.sum(rs.CSRArray(w, columns, indptr, (3, 4)) @ torch.tensor(X))

    w = torch.ones(5, dtype=torch.float64, requires_grad=True)
    rs.fuse(loss)(w).backward()
    assert w.grad.tolist() == rs.grad(loss)(w.detach()).tolist() == X.sum(1)[columns].tolist()
