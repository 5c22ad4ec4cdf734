"""Tests every form of index on sparse matrices against NumPy, with storage, gradients and cost."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy import s_
from numpy.testing import assert_allclose, assert_array_equal

import rowsparse as rs
from tests.support.arrays import BF16, C, D, R, dense, random_array, stored, stype
from tests.support.assertions import fallbacks
from tests.support.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("error::rowsparse.StorageFallbackWarning")

KINDS = [R, C, "row_sparse.T", "csr.T"]
SLICES = [s_[:], s_[2:5], s_[3:], s_[::2], s_[5:0:-2], s_[4:2]]
VECTORS = [np.array(ids, int) for ids in ([1, 2, 5], [4, 0, 2], [3, -1, 3, 0], [5], [])]
MASK = np.array([1, 0, 0, 1, 1, 0, 1], bool)
ENTRIES = [3, -1, *SLICES, *VECTORS, MASK, np.array([[2], [0], [2]]), np.array([[1, 6], [1, 0]])]


def matrix(rng, kind, shape=(7, 7), dtype="float64", density=0.5):
    """Return a random sparse matrix, which may be a lazy transpose, and its dense values."""
    source = kind.removesuffix(".T")
    x = random_array(rng, shape if kind == source else shape[::-1], source, dtype, density)
    return (x, dense(x)) if kind == source else (x.T, dense(x).T)


def valid_keys(entries, values):
    for key in itertools.product(entries, repeat=values.ndim):
        try:
            yield key, np.asarray(values[key])
        except IndexError:
            continue


def expected_storage(kind, rows, columns):
    sliced = [isinstance(k, slice) for k in (rows, columns)]
    if kind == R and sliced[0]:
        return R
    is_matrix = any(sliced) and all(
        isinstance(k, slice) or np.ndim(k) == 1 for k in (rows, columns)
    )
    return D if not is_matrix else R if kind == R else C


def large_csr(rng, height, width, per_row, dtype="float32"):
    """Return a SciPy matrix with some empty rows and a few long ones."""
    lengths = rng.integers(0, 2 * per_row, height) * (1 + 40 * (rng.random(height) < 0.01))
    starts = np.append(0, lengths.cumsum())
    values = rng.integers(1, 9, starts[-1]).astype(dtype)
    x = sp.csr_array((values, rng.integers(width, size=starts[-1]), starts), (height, width))
    x.sum_duplicates()
    return x


def assert_same_matrix(found, expected):
    expected = sp.csr_array(expected)
    expected.sum_duplicates()
    assert (found.stype, found.shape, found.dtype) == (C, expected.shape, expected.dtype)
    for part in ("indptr", "indices", "data"):
        assert_array_equal(getattr(found, part), getattr(expected, part))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("density", [0, 0.5])
def test_every_pair_of_indices(kind, density, rng):
    x, values = matrix(rng, kind, density=density)
    for key, expected in valid_keys(ENTRIES, values):
        found = x[key]
        assert stype(found) == expected_storage(kind, *key), key
        assert_array_equal(dense(found), expected, str(key), strict=True)


def test_three_axes_and_new_ones(rng):
    entries = [2, s_[:], s_[::-2], np.array([3, 0, 3]), np.array([[1], [2]])]
    for x in (random_array(rng, (5, 4, 6), R), *(matrix(rng, kind)[0] for kind in KINDS)):
        values = rs.asarray(x, D)
        for key, _ in valid_keys(entries, values):
            for new in (key, *((*key[:k], None, *key[k:]) for k in range(x.ndim + 1))):
                with fallbacks():
                    assert_array_equal(dense(x[new]), values[new], str(new), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_the_dense_function(kind, rng):
    x, values = matrix(rng, kind)
    places = np.arange(49).reshape(7, 7)
    for key, taken in valid_keys([3, *SLICES[:2], SLICES[4], VECTORS[2], ENTRIES[-2]], places):
        head = rng.random(taken.shape)

        def summed(weights, taken=taken):
            return np.bincount(taken.ravel(), np.ravel(weights), 49).reshape(7, 7)

        def squares(x, key=key):
            return rs.sum(rs.square(x[key]))

        def of_stored_values(scale, key=key, head=head):
            return rs.sum((x * scale)[key] * head)

        assert_allclose(dense(rs.vjp(lambda x, key=key: x[key], x)[1](head)[0]), summed(head))
        assert_allclose(dense(rs.grad(squares)(x)), summed(2 * values[key]))
        slope = rs.grad(of_stored_values)(np.ones(7))
        assert_allclose(dense(slope), (summed(head) * values).sum(0))


@pytest.mark.parametrize("kind", [R, C])
@pytest.mark.parametrize("key", [s_[1:5], s_[:, [3, 1, 3]], s_[[0, 2, 2], [1, 4, 4]]], ids=str)
def test_second_derivatives(kind, key, rng):
    x, values = matrix(rng, kind)
    uses = np.bincount(np.arange(49).reshape(7, 7)[key].ravel(), minlength=49).reshape(7, 7)
    first = rs.grad(lambda x: rs.sum(rs.square(x[key])))
    second = rs.grad(lambda x: rs.sum(rs.square(first(x))))
    for f in (second, rs.fuse(second)):
        assert_allclose(dense(f(x)), 8 * uses**2 * values)


@pytest.mark.both_backends
@pytest.mark.parametrize("kind", [R, C])
def test_each_kernel_on_both_backends(kind, rng):
    x, values = matrix(rng, kind)
    ids = VECTORS[2]
    for key in (3, s_[1:5], s_[ids, 2:6], s_[::-2, ids], s_[:, ::3], s_[ids, ids]):
        found, pullback = rs.vjp(lambda x, key=key: x[key], x)
        assert_array_equal(dense(found), values[key])
        np.add.at(expected := np.zeros((7, 7)), key, values[key])
        assert_allclose(dense(pullback(found)[0]), expected)
    y, others = matrix(rng, kind)
    assert_array_equal(dense(rs.concatenate([x, y, x], 1)), np.hstack([values, others, values]))
    assert_allclose(dense(rs.add_n([x, y, x])), 2 * values + others)
    assert_array_equal(np.diagonal(x, 1), values.diagonal(1))
    assert_array_equal(np.nonzero(x), values.nonzero())


@pytest.mark.parametrize("dtype", ["int8", BF16, "float32", "uint64"], ids=str)
def test_values_of_every_size(dtype, rng):
    x, values = matrix(rng, C, dtype=dtype)
    strided = rs.CSRArray(x.data.repeat(2)[::2], x.indices, x.indptr, x.shape)
    for key in (s_[VECTORS[2], 1:], s_[:, VECTORS[1]], s_[:, VECTORS[2]]):
        assert_array_equal(dense(strided[key]), values[key], strict=True)


@pytest.mark.parametrize("shape", [(20_000, 300, 6), (300, 50_000, 300)], ids=str)
def test_large_matrices_match_scipy(shape, rng):
    a, b = (large_csr(rng, *shape) for _ in range(2))
    (height, width), x, y = a.shape, rs.asarray(a), rs.asarray(b)
    rows, columns = rng.integers(height, size=height), rng.integers(width, size=height)
    for key in (rows, s_[5:-5], s_[:, 9:-9], s_[:, ::-3], s_[:, columns], s_[rows, :100]):
        assert_same_matrix(x[key], a[key])
    assert_same_matrix(x[:, (order := rng.permutation(width))], a[:, order])
    assert_array_equal(x[rows, columns], a[rows, columns])
    assert_same_matrix(rs.add_n([x, y, x]), a + b + a)
    assert_same_matrix(x + y, a + b)
    assert_same_matrix(x * y, a * b)
    for axis, join in enumerate((sp.vstack, sp.hstack)):
        assert_same_matrix(rs.concatenate([x, y, x], axis), join([a, b, a]))
        assert_same_matrix(rs.concatenate([x.T, y.T], axis), join([a.T, b.T]))


def test_many_ids_into_a_row_sparse_array(rng):
    x = random_array(rng, (100_000, 2), R, density=0.3)
    for key in (rng.permutation(100_000), s_[::1000], s_[::-3]):
        assert_array_equal(dense(x[key]), dense(x)[key])
    parts = [random_array(rng, x.shape, R, density=0.3) for _ in range(3)]
    assert_allclose(dense(rs.add_n(parts)), sum(map(dense, parts)), atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_is_a_copy_that_can_be_changed(kind, rng):
    x, values = matrix(rng, kind, density=1)
    for key in (s_[1:5, 1:], s_[:, VECTORS[0]], VECTORS[0], s_[:, 1:] if C in kind else s_[1:, 1:]):
        part = x[key]
        part.data[...] = 9
        assert (dense(part) == 9).all()
    assert_array_equal(dense(x), values)


def test_memory_follows_the_result():
    size, ids = 10**6, np.arange(100) * 7
    x = rs.CSRArray([2.0], [7], (np.arange(size + 1) > 7).astype(int), (size, size))
    for key in (s_[ids, :50], s_[:, ids], np.ix_(ids, ids), s_[ids, ids], s_[:, 7], 7, s_[:9, ::7]):
        for source in (x, x.T):
            gradient = rs.value_and_grad(lambda x, key=key: rs.sum(rs.square(x[key])))
            for f in (gradient, rs.fuse(gradient)):
                value, g = f(source)
                assert (value, rs.sum(g)) == (4, 4)
                assert peak_bytes(lambda f=f, source=source: f(source)) < 200 * size
    assert rs.add_n([x, x]).data.tolist() == [4] and rs.add_n([x, x, x.T]).data.tolist() == [6]
    assert rs.concatenate([x, x], 1).indices.tolist() == [7, size + 7]
    wide = rs.CSRArray([1.0, 2.0], [5, 2**62], [0, 2], (1, 2**63 - 1))
    assert dense(wide[:, [2**62, 6, 5, 5]]).tolist() == [[2, 0, 1, 1]]
    assert wide[:, ::-1].indices.tolist() == [2**62 - 2, 2**63 - 7]


@pytest.mark.parametrize("kind", KINDS)
def test_diagonal_and_nonzero(kind, rng):
    x, values = matrix(rng, kind, (5, 8))
    for offset in (0, 2, -3, 8, -(10**18)):
        expected = values.diagonal(max(offset, -9))
        assert_array_equal(np.diagonal(x, offset), expected, strict=True)
    gradient = rs.grad(lambda x: rs.sum(x.diagonal(1)))
    for f in (gradient, rs.fuse(gradient)):
        assert_array_equal(dense(f(x)), np.eye(5, 8, 1))
    assert_array_equal(dense(gradient(values)), np.eye(5, 8, 1))
    x = rs.maximum(x, 0)
    assert (stored(x) & (values < 0)).any()
    assert_array_equal(np.nonzero(x), np.nonzero(values > 0))


def test_diagonal_of_other_dimensions(rng):
    x = random_array(rng, (4, 5, 3), R)
    assert_array_equal(x.diagonal(1), dense(x).diagonal(1))
    with pytest.raises(ValueError, match="two or more"):
        x[:, 0, 0].diagonal()
    with pytest.raises(TypeError, match="offset"):
        x.diagonal(0.5)


@pytest.mark.parametrize("kind", [R, C])
def test_autograd_follows_indexing(kind, rng):
    torch = pytest.importorskip("torch")
    x, _ = matrix(rng, kind)
    for key in (3, s_[1:5, ::2], s_[:, VECTORS[2]], s_[VECTORS[2], VECTORS[2]]):
        data = torch.tensor(x.data, requires_grad=True)
        parts = (x.indices, x.indptr) if kind == C else (x.indices,)
        rs.sum(type(x)(data, *parts, x.shape)[key]).backward()
        np.add.at(expected := np.zeros((7, 7)), key, 1)
        assert_array_equal(data.grad.ravel(), expected[stored(x)])


def test_a_lookup_in_a_csr_matrix_makes_only_its_rows_dense(rng):
    x, values = matrix(rng, C, (2100, 300), density=0.003)
    ids = np.array([7, np.flatnonzero(~values.any(1))[0], 7, 2000])
    assert_array_equal(rs.retain(x, ids).data, values[np.unique(ids)])
    assert_array_equal(rs.embedding(x, ids), values[ids])
    assert not rs.embedding_bag(x, ids[1:2], [0], weights=[np.nan]).any()
    for lookup in (rs.retain, rs.embedding):
        gradient = rs.grad(lambda x, lookup=lookup: rs.sum(lookup(x, ids)))
        assert_array_equal(gradient(x).indices, np.unique(ids))
        assert peak_bytes(lambda gradient=gradient: gradient(x)) < 200_000


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("width", [1, 5])
def test_joining_large_dense_arrays(axis, width, rng):
    shapes = [(*(60_000, 3, width)[:axis], n, *(60_000, 3, width)[axis + 1 :]) for n in (0, 1, 2)]
    parts = [rng.random(shape) for shape in (*shapes, (60_000, 3, width))]
    assert_array_equal(rs.concatenate(parts, axis), np.concatenate(parts, axis))


@pytest.mark.parametrize("kind", [D, R, C])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x[ids, 1:],
        lambda x, ids: x[:, ids],
        lambda x, ids: x[ids, ids],
        lambda x, ids: x[2:, ::-2],
        lambda x, ids: x[:, 1],
        lambda x, ids: np.diagonal(x, -1),
        lambda x, ids: rs.concatenate([x, x[ids]]),
        lambda x, ids: rs.concatenate([x, 2 * x], 1),
        lambda x, ids: rs.add_n([x, 2 * x, x * x]),
    ],
)
def test_a_fused_function_follows_changing_sizes(f, kind, rng):
    both = rs.value_and_grad(lambda x, ids: rs.sum(rs.square(f(x, ids))))
    fused = rs.fuse(both)
    for height, count in [(7, 4), (7, 4), (9, 5), (11, 3), (11, 3), (6, 8), (13, 1), (8, 0)]:
        args = random_array(rng, (height, 5), kind), rng.integers(-5, 5, count)
        value, gradient = fused(*args)
        assert_allclose(value, np.square(f(dense(args[0]), args[1])).sum())
        assert_allclose(dense(gradient), dense(both(dense(args[0]), args[1])[1]))


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_a_new_axis_may_precede_ids(stype):
    a, ids = np.arange(27.0).reshape(9, 3), np.array([1, 3, 3])
    with warnings.catch_warnings(action="ignore", category=rs.StorageFallbackWarning):
        np.testing.assert_array_equal(
            rs.asarray(rs.asarray(a, stype)[None, ids], "dense"), a[None, ids]
        )


def test_rows_of_a_tall_transpose_cost_what_they_store():
    n = 10**12
    x, ids = rs.CSRArray([1.0, -2, 3], [5, n - 1, 7], [0, 2, 2, 3], (3, n)).T, [5, 7, 8, n - 1]
    expected = [[1, 0, 0], [0, 0, 3], [0, 0, 0], [-2, 0, 0]]
    assert [part.tolist() for part in x.nonzero()] == [[5, 7, n - 1], [0, 2, 0]]
    assert rs.retain(x, ids).data.tolist() == rs.embedding(x, ids).tolist() == expected


@pytest.mark.both_backends
@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_lookups_in_a_transpose_and_their_gradients(stype):
    a, ids = np.array([[1.0, 0, 2], [0, 0, 0], [3, 0, 4], [0, 0, 5]]), np.array([2, 1, 2])
    x = rs.asarray(a, stype)
    np.testing.assert_array_equal(rs.embedding(x.T, ids), a.T[ids])
    np.testing.assert_array_equal(x.T.nonzero(), a.T.nonzero())
    gradient = rs.grad(lambda x: rs.sum(rs.embedding(x.T, ids)))(x)
    np.testing.assert_array_equal(rs.asarray(gradient, "dense"), [[0, 1, 2]] * 4)


@pytest.mark.parametrize("join", [rs.add_n, rs.concatenate, lambda xs: rs.concatenate(xs, 1)])
def test_stored_zeros_get_their_gradient_from_autograd_beside_csr(join):
    torch = pytest.importorskip("torch")
    values = torch.tensor([[1.0, 0], [0, 0]], dtype=torch.float64, requires_grad=True)
    parts = [rs.asarray(np.ones((2, 2)), "csr"), rs.RowSparseArray(values, [0, 1], (2, 2))]
    rs.sum(join(parts)).backward()
    assert values.grad.tolist() == [[1, 1], [1, 1]]
