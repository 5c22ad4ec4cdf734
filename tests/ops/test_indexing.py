"""Tests subscripts, joining and transposing against NumPy, with their gradients."""

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_allclose, assert_array_equal

import rowsparse as rs
from tests.support.arrays import C, D, R
from tests.support.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.StorageFallbackWarning")

X = np.arange(24.0).reshape(4, 3, 2) * [[[1]], [[0]], [[1]], [[1]]] * [1, 0]
IDS = np.array([2, -1, 2, 1])
KEYS = [
    *(s_[1], s_[-1], s_[1:3], s_[::-2], s_[3:1], s_[2:, 1], s_[:, ::-1], s_[None, 1:], s_[..., 1:]),
    *(IDS, [], IDS.reshape(2, 2), s_[IDS, IDS], s_[IDS[:, None], IDS], s_[:, IDS], s_[IDS, 1:]),
    *(s_[np.tile(IDS, 3), 0], s_[0, IDS], s_[IDS, None, IDS], s_[None, IDS], s_[IDS, ..., 1]),
    *(IDS > 1, s_[:, [True, False, True]], s_[3, 0]),
]


def check(f, *args):
    """Check the values, and the gradient by the adjoint identity of a linear function."""
    expected, rng = f(*(rs.asarray(x, D) for x in args)), np.random.default_rng(0)
    head, changes = rng.random(expected.shape), [rng.random(x.shape) for x in args]
    for g in (f, rs.fuse(f)):
        found, pullback = rs.vjp(g, *args)
        inferred = rs.explain(f, *args).result.stype
        assert getattr(found, "stype", D) == (C if inferred.endswith(".T") else inferred)
        assert_array_equal(rs.asarray(found, D), expected, strict=True)
        slopes = zip(pullback(head), changes, strict=True)
        assert_allclose(
            sum((rs.asarray(a, D) * b).sum() for a, b in slopes), (head * f(*changes)).sum()
        )
    return found


@pytest.mark.parametrize("key", KEYS, ids=str)
@pytest.mark.parametrize(("stype", "values"), [(D, X), (R, X), (R, X[..., 0]), (C, X[..., 0])])
def test_subscripts(key, stype, values):
    check(lambda x: x[key], x := rs.asarray(values, stype))
    assert_array_equal(rs.asarray(x[key], D), values[key], strict=True)


@pytest.mark.both_backends
@pytest.mark.parametrize("stype", [R, C])
def test_rows_of_a_sparse_array_keep_its_storage(stype):
    x = rs.asarray(X[..., 0], stype)
    for key in (IDS, s_[1:], s_[::-2]):
        assert x[key].stype == stype
        assert_array_equal(x[key].todense(), X[key, :, 0])
    assert x[2, -1] == 16 and x.nnz == (9 if stype == R else 8)
    assert_array_equal(rs.concatenate([x, x[:2]]).todense(), X[[0, 1, 2, 3, 0, 1], :, 0])


def test_a_tall_array_costs_what_it_stores():
    x = rs.RowSparseArray([[1.0], [2.0]], [5, 2**50], (2**55, 1))
    assert x[4:].indices.tolist() == [1, 2**50 - 4] and x[2**50].tolist() == [2]
    assert rs.concatenate([x, x]).indices[-1] == 2**55 + 2**50 and rs.max(x, 0) == 2


def test_bad_indices_are_named():
    x = rs.asarray(X, R)
    for key, error, message in [
        (4, IndexError, "4 .* axis 0"),
        (s_[:, [0, -4]], IndexError, "-4 .* axis 1"),
        (s_[0, 0, 0, 0], IndexError, "too many"),
        (s_[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
        ([True], IndexError, "mask"),
        (0.5, TypeError, "0.5"),
        ([0.5], TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            x[key]
    with pytest.raises(TypeError, match="mask"):
        rs.fuse(lambda x: x[x > 0])(X)
    with pytest.raises(ValueError, match=r"arrays\[1\] of shape \(4, 2, 2\)"):
        rs.concatenate([X, X[:, :2]])
    with pytest.raises(ValueError, match="axes"):
        rs.transpose(X, (0, 1, 1))


@pytest.mark.parametrize("stypes", [(D, D), (R, R), (C, C), (R, C), (D, R)])
@pytest.mark.parametrize("axis", [0, -1])
def test_joining(stypes, axis):
    args = [rs.asarray(x, s) for x, s in zip((X[..., 0], X[::-1, :, 0]), stypes, strict=True)]
    found = check(lambda *xs: np.concatenate([*xs, xs[0]], axis), *args)
    assert getattr(found, "stype", D) == (D if D in stypes else C if C in stypes else R)
    check(lambda *xs: np.stack(xs, axis), *args)


@pytest.mark.parametrize("axes", [None, (0, 2, 1), (1, -1, 0)])
@pytest.mark.parametrize("stype", [D, R])
def test_transpose(axes, stype):
    check(lambda x: np.transpose(x, axes), rs.asarray(X, stype))


def test_a_model_of_looked_up_rows_allocates_nothing_the_size_of_the_table():
    torch = pytest.importorskip("torch")

    def loss(table, ids, library=rs):
        rows = library.concatenate([table[ids], table[ids, 1:], table[ids, ids * 0][:, None]], 1)
        scores = library.log_softmax(rows @ rows.T, 1)
        return -scores[np.arange(4), np.arange(4)].mean(), {"scores": scores}

    table, ids = np.random.default_rng(0).random((500_000, 4)), np.array([7, -1, 7, 9])
    loss(tensor := torch.tensor(table, requires_grad=True), torch.tensor(ids), torch)[0].backward()
    for f in (gradient := rs.grad(loss, has_aux=True), rs.fuse(gradient)):
        g, aux = f(table, ids)
        assert g.indices.tolist() == [7, 9, 499_999] and type(aux["scores"]) is np.ndarray
        assert peak_bytes(lambda f=f: f(table, ids)) < 300_000
        assert_allclose(g.data, tensor.grad[g.indices.tolist()])


def test_a_wide_matrix_costs_what_it_stores():
    x = rs.CSRArray([1.0, -2.0], [5, 10**11], [0, 2], (1, 10**12))
    assert x[0, 5] == 1 and x[[0, 0], [10**11, 6]].tolist() == [-2, 0] and x[x < 0].tolist() == [-2]
    assert x[:, 7:3:-1].todense().tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
@pytest.mark.parametrize("key", [s_[0:2], s_[::-1], s_[:], s_[1:, :], s_[:, 1:], s_[[2, 0]]])
def test_part_of_a_result_on_a_transpose_can_be_written(key, stype):
    dense = np.arange(1.0, 13).reshape(4, 3)
    x = rs.asarray(dense, stype)
    y = x.T * 2
    part = y[key]
    assert_array_equal(part.todense(), 2 * dense.T[key])
    part.data[...] = 9
    assert (part.todense() == 9).all()
    assert_array_equal(x.todense(), dense)
    if part is not y:
        assert_array_equal(y.todense(), 2 * dense.T)
