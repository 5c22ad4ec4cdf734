"""Tests comparisons, `where`, extremes and softmax against NumPy and SciPy, in every storage."""

import itertools
import operator
import warnings

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import rowsparse as rs
from tests.support.arrays import C, D, R

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.StorageFallbackWarning")

X = np.array([[-1, -2, -3], [0, 0, 0], [2, 0, 2], [-4, 5, 0]])
SIGNS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def dense(x):
    return rs.asarray(x, D)


def check(f, reference, *args, stype=None):
    """Compare the eager and the fused result with NumPy's, and their storage with the inferred."""
    expected = reference(*(dense(x) if hasattr(x, "shape") else x for x in args))
    inferred = rs.explain(f, *args).result.stype
    for found in (f(*args), rs.fuse(f)(*args)):
        assert getattr(found, "stype", D) == inferred == (stype or inferred)
        assert_array_equal(dense(found), expected, strict=True)


@pytest.mark.parametrize("stype", [D, R, C])
@pytest.mark.parametrize("sign", SIGNS)
def test_comparisons(stype, sign):
    x = rs.asarray(X.astype("float32"), stype)
    for number in (0, 2, -1.5):
        check(sign, sign, x, number, stype=D if sign(0, number) else stype)
        check(sign, sign, number, x)
    check(sign, sign, x, rs.asarray(X[::-1].copy(), stype), stype=D if sign(0, 0) else stype)
    check(sign, sign, X[0], x)


def test_comparisons_keep_their_precision():
    for x, number in [("float16", 0.1), ("int8", 300), ("uint64", -1), ("int64", 2**60 + 1)]:
        values = np.array([[0.1, 44, 0]] if x != "int64" else [[2**60, 2**60 + 1]]).astype(x)
        for stype, sign in itertools.product([D, R], [np.equal, np.greater]):
            check(getattr(rs, sign.__name__), sign, rs.asarray(values, stype), number)


@pytest.mark.both_backends
def test_masks():
    x = rs.asarray([[5.0, 0], [0, 2]], C)
    assert dense(x * (x != 5)).tolist() == [[0, 0], [0, 2]] and dense(x == x.copy()).all()
    mask = (x > 1) & (x != 5) | (x < 0)
    assert (mask.stype, rs.sum(mask), dense(~mask).sum()) == (C, 1, 3)
    assert x != None and {x: 1}[x] and x not in [None, "x"]  # noqa: E711
    assert rs.isfinite(np.array([1, np.inf, np.nan])).tolist() == [True, False, False]


@pytest.mark.both_backends
@pytest.mark.parametrize("stype", [D, R, C])
def test_choices(stype):
    x, y = rs.asarray(X * 1.0, stype), rs.asarray(X[::-1] * 1.0, stype)
    check(rs.maximum, np.maximum, x, y, stype=stype)
    check(rs.maximum, np.maximum, x, 0, stype=stype)
    check(rs.minimum, np.minimum, -1, x, stype=D)
    check(*[lambda x, y: np.where(x > 1, y, 0)] * 2, x, y, stype=stype)
    check(rs.where, np.where, x, 1, X[0], stype=D)
    check(rs.where, np.where, x, X > 0, X < 0)


@pytest.mark.parametrize("stype", [D, R, C])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64"])
@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes(stype, dtype, name):
    for values, axis in itertools.product([X, X[:1], X[1:2], abs(X[::3])], [None, 0, 1, ()]):
        functions = (lambda x, f=getattr(m, name), axis=axis: f(x, axis) for m in (rs, np))  # noqa: B008
        check(*functions, rs.asarray(values.astype(dtype), stype))


@pytest.mark.both_backends
@pytest.mark.parametrize("stype", [D, R, C])
def test_extremes_count_absent_rows_inside_a_kernel(stype):
    def f(x):
        return np.max(np.sum(x, 1)) + np.min(x, 1) + np.max(x, 1) + np.min(x, 0)[0] + X[:2, 0]

    check(f, f, rs.asarray(X[:2] * 1.0, stype))
    assert np.isnan(rs.max(rs.asarray([[1, np.nan], [0, 0]], stype)))
    with pytest.raises(ValueError, match="axis 0"):
        rs.max(np.zeros((0, 2)), 0)


@pytest.mark.parametrize("stype", [D, R, C])
@pytest.mark.parametrize("axis", [(0,), (1,), (0, 1)])
def test_ties_share_the_gradient(stype, axis):
    torch = pytest.importorskip("torch")

    def loss(x, library=np):
        extremes = library.amax(x, axis) - 2 * library.amin(x, axis)
        return extremes.sum() + library.maximum(x, x * x).sum() + library.minimum(x, 0 * x).sum()

    loss(tensor := torch.tensor(X * 1.0, requires_grad=True), torch).backward()
    for gradient in (rs.grad(loss), rs.fuse(rs.grad(loss))):
        assert_allclose(dense(gradient(rs.asarray(X * 1.0, stype))), tensor.grad, atol=1e-12)


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_softmax_is_finite_for_any_size(name, axis):
    for x in (X * 1e30, np.float32(X * 300), np.where(X == 5, -np.inf, X), rs.asarray(X, R)):
        expected = getattr(scipy.special, name)(dense(x).astype(float), axis)
        for f in (getattr(rs, name), rs.fuse(getattr(rs, name))):
            assert_allclose(f(x, axis), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("x", [[0, np.inf], [np.inf, np.inf], [-np.inf, -np.inf], [0, np.nan]])
def test_softmax_of_values_that_are_not_finite(x):
    for f in (rs.softmax, rs.fuse(rs.softmax)):
        assert_array_equal(f(np.array([x, [0, 0]]), 1), [scipy.special.softmax(x), [0.5, 0.5]])


def test_an_update_rule_can_choose():
    @rs.row_update
    def rule(g, w, *, limit):
        return rs.where(rs.isfinite(g) & (g != 1), rs.minimum(w - g, limit), w)

    rule(rs.RowSparseArray([np.nan, 1, -9, 2], [0, 1, 2, 3], 5), w := np.zeros(5), limit=3.0)
    assert w.tolist() == [0, 0, 3, -2, 0]


def test_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X * 1.0, requires_grad=True)
    ours = rs.concatenate([rs.where(rs.greater(x, 0), x, 0.5), rs.max(x, 1, True)], 1)
    theirs = torch.cat([torch.where(x > 0, x, 0.5), x.amax(1, True)], 1)
    results = rs.log_softmax(ours, 1), theirs.log_softmax(1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results))


def test_going_dense_warns():
    with warnings.catch_warnings(action="error"):
        for f in (lambda x: x == 0, rs.softmax, lambda x: rs.maximum(x, 1), rs.isfinite):
            with pytest.raises(rs.StorageFallbackWarning):
                f(rs.asarray(X, R))


def test_large_unsigned_keys_and_numpy_scalars():
    keys, signed = np.array([2**63 + 5, 2**63 + 6, 2**62 + 1, 0], "u8"), np.array([-1, 0, 2**62, 0])
    for x in (keys, rs.asarray(keys, R), signed):
        for y, sign in itertools.product([2**63 + 5, 2**63, signed, keys], [np.equal, np.less]):
            assert dense(getattr(rs, sign.__name__)(x, y)).tolist() == sign(dense(x), y).tolist()
    assert rs.maximum(keys, 2**63 + 5).tolist() == [2**63 + 5 + (k == 1) for k in range(4)]
    assert (rs.asarray(X, R) > np.float32(0.5)).stype == R
