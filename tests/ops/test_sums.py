"""The operators against float64 NumPy, over types, widths, axes and layouts."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.special
from helpers import (
    BF16,
    FLOATS,
    INTEGERS,
    STORAGES,
    assert_close,
    assert_same_bits,
    dense,
    fallbacks,
    random_array,
    rows,
    stored,
    stype,
    wide,
)

import rowsparse as rs

D, R, C = STORAGES
KEEP_ZERO = {
    **{name: getattr(np, name) for name in ("negative", "square", "sqrt", "abs", "sign", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "expm1", "log1p", "floor", "ceil", "trunc")},
    "relu": lambda x: np.maximum(x, 0),
    "identity": np.positive,
}
GO_DENSE = {
    "exp": np.exp,
    "log": np.log,
    "sigmoid": scipy.special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int32")], ids=str)
@pytest.mark.parametrize("width", [0, 1, 3, 8, 16, 31, 48, 67, 256, 1001])
def test_square_sum_at_every_width(width, dtype, rng):
    x = random_array(rng, (150, width), R, dtype, 0.25)
    for axis, keepdims in [(None, False), (0, False), (1, True), (-1, False)]:
        expected = (wide(x) ** 2).sum(axis, keepdims=keepdims)
        assert_close(rs.square_sum(x, axis, keepdims), expected, R if keepdims else D, dtype)


@pytest.mark.parametrize(
    "shape", [(5,), (5, 4), (5, 2, 3), (4, 2, 1, 3), (0, 3), (3, 0, 2)], ids=str
)
@pytest.mark.parametrize("storage", STORAGES)
def test_reductions_over_every_set_of_axes(storage, shape, rng):
    x = random_array(rng, shape, storage if len(shape) == 2 or storage != C else R)
    v = wide(x)
    choices = [c for n in range(v.ndim + 1) for c in itertools.combinations(range(v.ndim), n)]
    for axis, keepdims in itertools.product(choices, [False, True]):
        axes = {"axis": axis, "keepdims": keepdims}
        keeps = stype(x) == R and keepdims and 0 not in axis
        assert_close(rs.square_sum(x, **axes), (v * v).sum(**axes), R if keeps else D)
        assert_close(rs.sum(x, **axes), v.sum(**axes), D)
        assert_close(rs.norm(x, 1, **axes), abs(v).sum(**axes), D)
        assert_close(rs.norm(x, 3, **axes), (abs(v) ** 3).sum(**axes) ** (1 / 3), D)
        assert_close(rs.norm(x, np.inf, **axes), abs(v).max(initial=0, **axes), D)
        with warnings.catch_warnings(action="ignore"):
            expected = v.mean(**axes)
        assert_close(rs.mean(x, **axes), expected, D)


def test_sums_of_100_million_float32_values(rng):
    block = rng.random(10**6, np.float32)
    x = rs.RowSparseArray(np.tile(block, 100).reshape(-1, 50), np.arange(2 * 10**6), (2**40, 50))
    total, squares = 100 * wide(block).sum(), 100 * (wide(block) ** 2).sum()
    assert rs.sum(x) == pytest.approx(total, rel=1e-6)
    assert rs.square_sum(x) == pytest.approx(squares, rel=1e-6)
    assert rs.multi_sum_sq([x])[0] == pytest.approx(squares, rel=1e-6)
    assert wide(rs.square_sum(x, 0)).sum() == pytest.approx(squares, rel=1e-6)
    assert rs.sum(x.data.reshape(1, -1), axis=1)[0] == pytest.approx(total, rel=1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_propagate(value, dtype):
    x = rows({1: [1] * 20 + [value]}, (3, 21), dtype)
    results = [rs.square_sum(x), rs.sum(x), rs.global_norm([x]), rs.norm(x, np.inf)]
    results += [rs.square_sum(x, 0)[-1], rs.square_sum(x, 1)[1], rs.add_n([x] * 3).data[0, -1]]
    np.testing.assert_array_equal([float(y) for y in results], value)


def test_absent_entries_are_structural_zeros():
    for storage in (R, C):
        x = rs.asarray([[0.0], [2.0]], storage)
        for other in (np.inf, np.full((2, 1), np.inf), rs.asarray([[np.nan], [np.inf]], storage)):
            assert dense(x * other).tolist() == [[0], [np.inf]]
        assert dense(x / 0).tolist() == [[0], [np.inf]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*KEEP_ZERO, *GO_DENSE])
def test_unary(name, dtype, rng):
    for storage in STORAGES:
        x = random_array(rng, (9, 5), storage, dtype)
        with fallbacks() as caught:
            y = getattr(rs, name)(x)
        with np.errstate(all="ignore"):
            expected = (KEEP_ZERO | GO_DENSE)[name](wide(x))
        assert_close(y, expected, storage if name in KEEP_ZERO else D, dtype)
        assert len(caught) == (name in GO_DENSE and storage != D)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus"])
def test_elementary_functions_to_a_few_last_places(name, dtype, rng):
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, 20_000))
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max]
    x = np.concatenate([sizes, -sizes, rng.normal(size=20_000) * 20, special]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = (KEEP_ZERO | GO_DENSE)[name](x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(getattr(rs, name)(x), expected, 4 * info.eps, info.smallest_normal)


STORAGE_RULES = {
    "add": {(R, R): R, (C, C): C, (R, D): D, (D, R): D, (C, D): D, (D, C): D},
    "multiply": {(R, R): R, (C, C): C, (R, D): R, (D, R): R, (C, D): C, (D, C): C},
    "divide": {},
}
STORAGE_RULES["subtract"] = STORAGE_RULES["add"]


@pytest.mark.parametrize("name", STORAGE_RULES)
@pytest.mark.parametrize("pair", list(itertools.product(STORAGES, repeat=2)), ids=str)
def test_storage_rules_and_warnings(name, pair, rng):
    x, y = (random_array(rng, (12, 5), storage) for storage in pair)
    with fallbacks() as caught:
        z = getattr(rs, name)(x, y)
    with np.errstate(all="ignore"):
        assert_close(z, getattr(np, name)(wide(x), wide(y)), STORAGE_RULES[name].get(pair, D))
    assert len(caught) == (pair not in STORAGE_RULES[name] and pair != (D, D))
    if stype(z) != D:
        both = np.logical_and if name == "multiply" else np.logical_or
        np.testing.assert_array_equal(stored(z), both(stored(x), stored(y)))


def test_the_warning_names_operator_storage_bytes_and_line():
    with pytest.warns(rs.StorageFallbackWarning, match=r"add\(row_sparse.*4000 bytes") as caught:
        rs.zeros((100, 10)) + 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize("a", FLOATS + INTEGERS, ids=str)
def test_promotion_follows_numpy(a, rng):
    x = random_array(rng, (6, 3), R, a, low=0)
    for y in [2, 2.5, *(random_array(rng, (3,), D, b, low=0) for b in [*FLOATS, "i1", "u8"])]:
        expected = dense(x) * y
        dtype = BF16 if a == BF16 and np.ndim(y) == 0 else expected.dtype
        assert_close(x * y, expected, R, dtype)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 17, 40])
@pytest.mark.parametrize("shape", [(300,), (300, 5), (60, 2, 33)], ids=str)
def test_add_n(shape, count, rng):
    arrays = [random_array(rng, shape, R, density=rng.choice([0, 0.05, 0.3])) for _ in range(count)]
    total = rs.add_n(arrays)
    assert_close(total, sum(map(wide, arrays)), R)
    np.testing.assert_array_equal(stored(total), np.any([stored(x) for x in arrays], 0))
    extra = random_array(rng, shape, D, "float32")
    assert_close(rs.add_n([*arrays, extra]), wide(total) + extra, D, np.float64)
    assert_close(rs.add_n([arrays[0]] * count), count * wide(arrays[0]), R)


@pytest.mark.parametrize("height", [50, 10**5, 2**40, 2**63 - 1])
def test_add_n_at_any_height(height, rng):
    ids = [
        np.unique(rng.choice([0, height - 1, *rng.integers(height, size=30)], 20)) for _ in "abcd"
    ]
    total = rs.add_n([rs.RowSparseArray(np.ones(len(i)), i, (height,)) for i in ids])
    expected = np.unique(np.concatenate(ids), return_counts=True)
    np.testing.assert_array_equal(total.indices, expected[0])
    np.testing.assert_array_equal(total.data, expected[1])


def test_multi_sum_sq_of_any_mix(rng):
    shapes = [(0, 3), (1, 1), (300, 700), (17, 3)]
    arrays = [random_array(rng, *c) for c in itertools.product(shapes, STORAGES, [*FLOATS, "int8"])]
    expected = [((0.5 * wide(x)) ** 2).sum() for x in arrays]
    assert_close(rs.multi_sum_sq(arrays, scale=0.5), expected, D, np.float64)
    assert_close(rs.global_norm(arrays), 2 * np.sqrt(sum(expected)))
    assert_close(rs.multi_sum_sq([]), np.zeros(0), D, np.float32)


@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clip_by_global_norm(max_norm, rng):
    arrays = {storage: random_array(rng, (6, 2), storage, "float32") for storage in STORAGES}
    clipped, norm = rs.clip_by_global_norm(arrays, max_norm)
    assert_close(norm, np.sqrt(sum((wide(x) ** 2).sum() for x in arrays.values())))
    for storage, x in arrays.items():
        assert_close(
            clipped[storage], wide(x) * min(1, max_norm / (norm + 1e-6)), storage, "float32"
        )


@pytest.mark.parametrize("storage", [D, R])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rest", [(), (5,), (2, 20)], ids=str)
def test_lookups(rest, dtype, storage, rng):
    table = random_array(rng, (30, *rest), storage, dtype)
    ids, offsets, weights = (
        rng.integers(30, size=24, dtype=np.int32),
        [0, 0, 5, 6, 24],
        rng.random(24),
    )
    v = wide(table)
    assert_close(rs.embedding(table, ids.reshape(2, 12)), v[ids.reshape(2, 12)], D, dtype)
    kept = rs.retain(table, ids)
    assert kept.indices.tolist() == sorted(set(ids))
    assert_close(kept.data, v[kept.indices])
    for mode in ("sum", "mean", "max"):
        bags = np.split(v[ids], offsets[1:])
        expected = [getattr(np, mode)(bag, 0) if len(bag) else np.zeros(rest) for bag in bags]
        assert_close(rs.embedding_bag(table, ids, offsets, mode), np.array(expected), D, dtype)
    expected = [bag.sum(0) for bag in np.split((v[ids].T * weights).T, offsets[1:])]
    assert_close(rs.embedding_bag(table, ids, offsets, weights=weights), np.array(expected))


@pytest.mark.parametrize("storage", [D, R])
@pytest.mark.parametrize("dtype", [*FLOATS, "int32"], ids=str)
@pytest.mark.parametrize("rest", [(), (1,), (21,)], ids=str)
def test_csr_products(rest, dtype, storage, rng):
    a = random_array(rng, (6, 9), C, dtype, 0.3)
    b, c = (random_array(rng, (n, *rest), storage, dtype) for n in (9, 6))
    assert_close(a @ b, wide(a) @ wide(b), D, dtype)
    assert_close(a.T @ c, wide(a).T @ wide(c), R, dtype)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = [
    np.asfortranarray,
    lambda x: x.repeat(2, -1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(x.dtype.newbyteorder()),
    read_only,
    unaligned,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_changes_nothing(layout, rng):
    parts = rng.normal(size=(4, 6)), np.array([1, 3, 4, 8]), rng.normal(size=(9, 6))
    csr = random_array(rng, (3, 9), C)

    def results(data, ids, table):
        x = rs.RowSparseArray(data, ids, table.shape)
        yield from (rs.square_sum(y, axis) for y in (x, table) for axis in (None, 0, 1))
        yield from (
            x * table,
            x + table,
            rs.scatter_elemwise_div(x, table),
            x.todense(),
            csr @ table,
        )
        yield from (rs.add_n([x, x * 2, rs.retain(table, ids[:2])]), rs.multi_sum_sq([x, table]))
        yield from (rs.embedding(table, ids), rs.embedding_bag(table, ids, ids[:2] - 1))
        yield rs.RowSparseArray(data, ids[::-1], table.shape)

    for ours, plain in zip(results(*map(layout, parts)), results(*parts), strict=True):
        assert_close(ours, plain, stype(plain))


WRITERS = [
    lambda x, **out: rs.square_sum(x, 1, True, **out),
    lambda x, **out: rs.add_n([x, x, rs.retain(x, [0])], **out),
    lambda x, **out: rs.scatter_elemwise_div(x, np.full(x.shape, 2.0), **out),
    lambda x, **out: rs.scatter_plus_scalar(x, 3, **out),
    lambda x, **out: rs.identity(x, **out),
    lambda x, **out: rs.multiply(x, x, **out),
    lambda x, **out: rs.multi_sum_sq([x, x], **out),
]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("f", WRITERS)
def test_out_and_accumulate(f, storage, accumulate, rng):
    x = random_array(rng, (8, 3), storage)
    with fallbacks():
        result = f(x)
        outs = [random_array(rng, result.shape, kind) for kind in (D, stype(result))]
        outs.append(np.asfortranarray(outs[0], "float32"))
        if (result.shape, stype(result)) == (x.shape, storage):
            outs.append(x)
        for out in outs:
            expected = wide(result) + accumulate * wide(out)
            assert f(x, out=out, accumulate=accumulate) is out
            assert_close(out, expected)


def test_out_may_overlap_an_input():
    x = np.arange(100.0)
    rs.add(x[:-1], x[:-1], out=x[1:])
    assert x[1:].tolist() == list(range(0, 198, 2))


X, TABLE = rows({0: [1, 2], 2: [3, 4]}, (3, 2)), np.ones((3, 2), "float32")


@pytest.mark.parametrize(
    ("f", "error", "text"),
    [
        (lambda out: rs.add(X, np.ones((4, 2)), out=out), ValueError, r"\(3, 2\) and \(4, 2\)"),
        (lambda out: rs.add_n([X, np.ones((3, 1))], out=out), ValueError, r"arrays\[1\]"),
        (lambda out: rs.add_n([], out=out), ValueError, "empty"),
        (lambda out: rs.square_sum(X, 2, out=out), ValueError, "axis 2"),
        (lambda out: rs.square_sum(X, 1, out=out), ValueError, "shape"),
        (lambda out: rs.scatter_plus_scalar(X, "1", out=out), TypeError, "s must be a number"),
        (lambda out: rs.scatter_elemwise_div(X.astype(int), 0, out=out), ValueError, "zero"),
        (lambda out: rs.identity(X, accumulate=True), ValueError, "out is None"),
        (lambda out: rs.identity(X, out=np.ones((3, 2), int)), TypeError, "cannot hold"),
        (lambda out: rs.identity(X, out=read_only(out)), ValueError, "read-only"),
        (lambda out: rs.identity(TABLE, out=X.copy()), ValueError, "storage"),
        (lambda out: rs.embedding(TABLE, [3]), IndexError, "ids holds 3"),
        (lambda out: rs.embedding(TABLE, [-1]), IndexError, "ids holds -1"),
        (lambda out: rs.embedding(TABLE, np.array([2**64 - 1], "u8")), IndexError, "18446744"),
        (lambda out: rs.embedding(TABLE, [1.5]), ValueError, "1.5"),
        (lambda out: rs.retain(X, [np.nan]), ValueError, "nan"),
        (lambda out: rs.embedding_bag(TABLE, [0], [0, 2]), ValueError, "offsets holds 2"),
        (lambda out: rs.embedding_bag(TABLE, [0, 0], [0, 2, 1]), ValueError, "decrease"),
        (lambda out: rs.embedding_bag(TABLE, [0], [1]), ValueError, "start at 0"),
        (lambda out: rs.embedding_bag(TABLE, [0], [0], "min"), ValueError, "mode"),
        (lambda out: rs.embedding_bag(TABLE, [0], [0], weights=[1, 2]), ValueError, "weights"),
        (lambda out: rs.matmul(rs.asarray(TABLE, C), TABLE), ValueError, "shape"),
        (lambda out: rs.reshape(X, (4, 2)), ValueError, "shape"),
        (lambda out: rs.set_num_threads(0), ValueError, "n must be"),
    ],
)
def test_bad_input_changes_nothing(f, error, text):
    out = TABLE.copy()
    with pytest.raises(error, match=text):
        f(out)
    assert_same_bits(out, TABLE)
