"""Augmented assignments, such as `x *= 2`, on sparse arrays and on traced values."""

import operator

import numpy as np
import pytest

import rowsparse as rs

A = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], "float32")
B = np.array([[0, 0, 0], [5, 0, 0], [1, 1, 0]], "float64")
KINDS = {
    "rows": lambda x: rs.asarray(x, "row_sparse"),
    "csr": lambda x: rs.asarray(x, "csr"),
    "transpose": lambda x: rs.asarray(x.T, "csr").T,
    "transpose of rows": lambda x: rs.asarray(x.T, "row_sparse").T,
    "scaled transpose": lambda x: rs.asarray(x.T, "csr").T * 1,
}
CASES = [
    ("iadd", B),
    ("isub", B),
    ("imul", B),
    ("imatmul", B),
    ("imul", 2),
    ("itruediv", 2),
    ("ipow", 2),
]
TRANSFORMS = [rs.fuse, rs.grad, rs.value_and_grad, lambda f: rs.fuse(rs.grad(f))]


@pytest.mark.parametrize(("name", "other"), CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_sparse_array_changes_in_place_and_keeps_its_type(kind, name, other):
    x = KINDS[kind](A)
    view = x.T
    y = KINDS[kind](other) if other is B else other
    assert getattr(operator, name)(x, y) is x
    expected = getattr(operator, name[1:])(A, other)
    assert x.dtype == A.dtype
    np.testing.assert_array_equal(x.todense(), expected)
    np.testing.assert_array_equal(view.todense(), expected.T)


def test_the_array_that_the_values_came_from_stays():
    data = np.ones((1, 2))
    x = rs.RowSparseArray(data, [1], (3, 2))
    x *= 2
    assert (data.tolist(), x.data.tolist()) == ([[1, 1]], [[2, 2]])


def test_a_result_of_another_kind_is_a_new_array():
    x, integers = rs.asarray(A, "csr"), rs.asarray(A.astype(int), "csr")
    np.testing.assert_array_equal(operator.iadd(x, B), A + B)
    np.testing.assert_array_equal(operator.itruediv(integers, 2).todense(), A / 2)
    np.testing.assert_array_equal(x.todense(), integers.todense())


def test_autograd_follows_a_change_in_place():
    torch = pytest.importorskip("torch")
    data = torch.ones(1, 2, requires_grad=True)
    x = rs.RowSparseArray(data, [1], (3, 2))
    assert operator.imul(x, 3) is x
    x.sum().backward()
    assert data.grad.tolist() == [[3, 3]]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("part", [lambda w: w, lambda w: w.T, lambda w: w[1:].ravel()])
def test_a_traced_argument_cannot_change(transform, part):
    with pytest.raises(TypeError, match="cannot change an argument in place"):
        transform(lambda w: rs.sum(operator.isub(part(w), 1)))(A)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("alias", [lambda h: h, lambda h: h[0]])
def test_values_that_were_overwritten_cannot_be_used(transform, changed, alias):
    def f(w):
        names = [h := w * 2, alias(h)]
        names[changed] += 1
        return rs.sum(names[1 - changed])

    with pytest.raises(ValueError, match="changed in place"):
        transform(f)(A)


def test_a_traced_intermediate_changes_as_in_numpy():
    def f(w, rate):
        h, same = w * 2, w * 2
        rate *= 3
        h *= B
        h += same
        total = rs.sum(h)
        total *= rate
        return total

    for g in (f, rs.fuse(f)):
        total = g(A, 0.5)
        assert (total, total.dtype) == (1.5 * (2 * A * (B + 1)).sum(), A.dtype)
    np.testing.assert_array_equal(rs.grad(f)(A, 0.5), 3 * (B + 1))


def test_integers_keep_their_type():
    x = rs.asarray(A.astype("int32"), "csr")
    assert operator.imul(x, np.int64(2)) is x and x.dtype == np.int32
    np.testing.assert_array_equal(x.todense(), 2 * A)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_value_cannot_change_an_ordinary_array(kind, transform):
    with pytest.raises(TypeError, match="cannot be changed in place"):
        transform(lambda scale: rs.sum(operator.imul(KINDS[kind](A), scale)))(0.5)


def test_a_tensor_cannot_change_an_array_of_numpy():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="cannot be changed in place"):
        operator.imul(rs.asarray(A, "csr"), torch.tensor(0.5))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:1], lambda x: x.T[::-1].T])
def test_a_kept_stop_gradient_counts_as_a_view(transform, view):
    def f(w):
        constant = view(rs.stop_gradient(h := w * 2))
        h += 1
        return rs.sum(constant * h)

    with pytest.raises(ValueError, match="changed in place"):
        transform(f)(A)


def test_an_element_and_a_finished_stop_gradient_are_no_views():
    def f(w):
        first = (h := w * 2)[0]
        h -= rs.max(rs.stop_gradient(h))
        return first * h.sum()

    for g in (rs.grad(f), rs.fuse(rs.grad(f))):
        assert g(np.array([1.0, 2.0])).tolist() == [0, 4]
