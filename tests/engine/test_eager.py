"""The shortcuts of repeated eager calls give what the first call gave, for any values."""

import warnings

import numpy as np
import pytest
import scipy.sparse

import rowsparse as rs
from rowsparse.engine import calls, eager

REPEATS = eager.CALLS_BEFORE_SHORTCUT + 2
SHAPE = (6, 5)

FUNCTIONS = {
    "add": (lambda x, y: rs.add(x, y), np.add),
    "scale": (lambda x, y: rs.multiply(x, 2.5), lambda x, y: x * 2.5),
    "integer factor": (lambda x, y: rs.multiply(3, y), lambda x, y: 3 * y),
    "multiply": (lambda x, y: rs.multiply(x, y), np.multiply),
    "by a row": (lambda x, y: rs.multiply(x, np.arange(5.0)), lambda x, y: x * np.arange(5.0)),
    "tanh": (lambda x, y: rs.tanh(x), lambda x, y: np.tanh(x)),
    "power": (lambda x, y: rs.power(x, 2.0), lambda x, y: x**2),
    "clip": (lambda x, y: rs.clip(x, -0.5, 0.25), lambda x, y: x.clip(-0.5, 0.25)),
    "greater": (lambda x, y: rs.greater(x, 0.1), lambda x, y: x > 0.1),
    "sum": (lambda x, y: rs.sum(x), lambda x, y: x.sum()),
    "mean of columns": (lambda x, y: rs.mean(x, 0), lambda x, y: x.mean(0)),
    "max of rows": (lambda x, y: rs.max(x, axis=1), lambda x, y: x.max(1)),
    "square_sum": (
        lambda x, y: rs.square_sum(x, axis=1, keepdims=True),
        lambda x, y: (x * x).sum(1, keepdims=True),
    ),
    "add_n": (lambda x, y: rs.add_n([x, y, x]), lambda x, y: 2 * x + y),
    "concatenate": (lambda x, y: rs.concatenate([x, y]), lambda x, y: np.concatenate([x, y])),
    "matmul": (lambda x, y: rs.matmul(x, np.ones(5)), lambda x, y: x.sum(1)),
}


def draw(rng, kind):
    """Return an array with new values, a new pattern and a new layout, and its dense twin."""
    values = rng.standard_normal(SHAPE) * (rng.random((SHAPE[0], 1)) < rng.random())
    if kind == "dense":
        layouts = [values, np.asfortranarray(values), values.repeat(2, 1)[:, ::2]]
        return layouts[rng.integers(3)], values
    if kind == "transposed":
        return rs.asarray(scipy.sparse.csr_array(values.T)).T, values
    return rs.asarray(values, kind), values


def warmed(f):
    for _ in range(REPEATS):
        f()


@pytest.fixture
def ordinary_calls(monkeypatch):
    """A list that gains an item at each call that takes the ordinary route."""
    seen, real = [], calls._call_in_context
    monkeypatch.setattr(calls, "_call_in_context", lambda *a, **k: seen.append(1) or real(*a, **k))
    return seen


@pytest.mark.parametrize("kind", ["dense", "row_sparse", "csr", "transposed"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_repeated_calls_follow_new_values_patterns_and_layouts(rng, name, kind):
    ours, reference = FUNCTIONS[name]
    kinds = set()
    for _ in range(2 * REPEATS):
        (x, a), (y, b) = draw(rng, kind), draw(rng, kind)
        result = ours(x, y)
        kinds.add((getattr(result, "stype", "dense"), result.dtype))
        np.testing.assert_allclose(rs.asarray(result, "dense"), reference(a, b), atol=1e-12)
    assert len(kinds) == 1


@pytest.mark.parametrize("name", ["add", "scale", "power", "sum", "square_sum", "add_n"])
def test_a_repeated_call_skips_the_ordinary_route(name, ordinary_calls):
    x = rs.RowSparseArray(np.ones((2, 5)), [0, 3], SHAPE)
    warmed(lambda: FUNCTIONS[name][0](x, x))
    ordinary_calls.clear()
    FUNCTIONS[name][0](x, x)
    assert not ordinary_calls


def test_floats_that_choose_the_operator_are_not_taken_for_those_of_earlier_calls():
    x = rs.RowSparseArray([-2.0, 3.0], [0, 2], 4)
    warmed(lambda: (rs.power(x, 2.0), rs.maximum(x, 0.0), rs.multiply(x, 2.0)))
    assert rs.power(x, 3.0).data.tolist() == [-8, 27]
    assert rs.multiply(x, 4.0).data.tolist() == [-8, 12]
    with pytest.warns(rs.StorageFallbackWarning):
        assert rs.maximum(x, 1.0).tolist() == [1, 1, 3, 1]


def test_checks_and_warnings_outlast_the_repeats():
    table, x = np.ones((4, 2)), rs.RowSparseArray([1.0], [0], 2)
    warmed(lambda: (rs.embedding(table, np.array([3])), rs.sum(table, 1)))
    with pytest.raises(IndexError):
        rs.embedding(table, np.array([4]))
    with pytest.raises(TypeError):
        rs.sum(table, True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warmed(lambda: rs.exp(x))
    assert len(caught) == REPEATS


def test_out_is_written_once_in_each_call():
    total = np.zeros(3)
    warmed(lambda: rs.add(total, 1.0, out=total))
    assert total.tolist() == [REPEATS] * 3


def test_a_byte_swapped_array_is_still_converted():
    x = np.arange(3.0).astype(np.dtype(float).newbyteorder())
    assert [rs.sum(x) for _ in range(REPEATS)] == [3] * REPEATS


def test_tensors_take_the_shortcut_only_while_nothing_follows_them(ordinary_calls):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3)
    rows = rs.RowSparseArray(x, [1, 4], (9, 3))
    warmed(lambda: (rs.multiply(x, x), rows * 2.0, rs.reshape(x, (3, 2))))
    ordinary_calls.clear()
    assert torch.equal(rs.multiply(x, x), x * x) and torch.equal((rows * 3.0).data, 3 * x)
    assert not ordinary_calls
    rs.reshape(x, (3, 2)).add_(0)
    assert x._version == 1
    rs.multiply(x.requires_grad_(), x).sum().backward()
    assert torch.equal(x.grad, 2 * x)


VIEWS = {
    "reshape": (lambda x: rs.reshape(x, (-1, 2)), lambda x: x.reshape(-1, 2)),
    "transpose": (rs.transpose, lambda x: x.T),
    "expand_dims": (lambda x: rs.expand_dims(x, 1), lambda x: x[:, None]),
    "stored rows": (lambda x: rs.reshape(x, (6, 2, 2)), lambda x: x.reshape(6, 2, 2)),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_repeated_view_of_a_tensor_is_pytorchs_own(name, requires_grad, ordinary_calls):
    torch = pytest.importorskip("torch")
    ours, reference = VIEWS[name]
    whole = torch.arange(96.0).reshape(12, 8).requires_grad_(requires_grad)
    with torch.no_grad():
        warmed(lambda: ours(torch.zeros(6, 4)))
        for x in whole[3:6].view(6, 4), whole[1::2, 2:6], whole[:4, 1:7].T:
            given = rs.RowSparseArray(x, range(6), x.shape) if name == "stored rows" else x
            warmed(lambda given=given: ours(given))
            ordinary_calls.clear()
            result, expected, version = ours(given), reference(x), whole._version
            assert not ordinary_calls
            result = result.data if name == "stored rows" else result
            assert torch.equal(result, expected) and not result.requires_grad
            is_view = result.data_ptr() == x.data_ptr()
            assert is_view == (expected.data_ptr() == x.data_ptr())
            result.add_(1)
            assert whole._version == version + is_view


def test_a_tensor_that_needs_no_conversion_keeps_coming_back_itself():
    x = pytest.importorskip("torch").ones(2, 3)
    assert all(rs.reshape(x, (2, 3)) is x for _ in range(REPEATS))


def test_transposes_of_tensors_take_the_shortcut_only_while_nothing_follows_them(ordinary_calls):
    torch = pytest.importorskip("torch")
    values, u = torch.tensor([2.0, 3.0]), torch.tensor([5.0, 7.0])
    a = rs.CSRArray(values, [2, 0], [0, 1, 2], (2, 3))
    warmed(lambda: (a.T @ u, a.T * 2.0))
    ordinary_calls.clear()
    product, scaled = a.T @ u, a.T * 3.0
    assert not ordinary_calls
    assert product.todense().tolist() == [21, 0, 10]
    assert scaled.todense().tolist() == [[0, 9], [0, 0], [6, 0]]
    values.requires_grad_()
    (a.T @ u).sum().backward()
    assert values.grad.tolist() == [5, 7]


def test_slices_are_not_taken_for_those_of_earlier_calls(rng):
    for rows in np.s_[1:4, :4, 1:, 1:4:2, ::-1]:
        for _ in range(REPEATS):
            x, dense = draw(rng, "row_sparse")
            np.testing.assert_array_equal(x[rows, None].todense(), dense[rows, None])
    with pytest.raises((TypeError, IndexError)):
        x[1.0:4, None]
