"""Tests the `out` and `accumulate` arguments, and that a refused call leaves `out` unchanged."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rowsparse as rs
from rowsparse.ops import running_sum
from tests.support.arrays import STORAGES, C, D, dense, random_array, read_only, rows, stype, wide
from tests.support.assertions import assert_close, assert_same_bits, fallbacks
from tests.support.memory import peak_bytes

WRITERS = [
    lambda x, **out: rs.square_sum(x, 1, True, **out),
    lambda x, **out: rs.add_n([x, x, rs.retain(x, [0])], **out),
    lambda x, **out: rs.scatter_elemwise_div(x, np.full(x.shape, 2.0), **out),
    lambda x, **out: rs.scatter_plus_scalar(x, 3, **out),
    lambda x, **out: rs.identity(x, **out),
    lambda x, **out: rs.multiply(x, x, **out),
    lambda x, **out: rs.multi_sum_sq([x, x], **out),
]


@pytest.mark.both_backends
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


@pytest.mark.both_backends
def test_out_may_overlap_an_input():
    x = np.arange(100.0)
    rs.add(x[:-1], x[:-1], out=x[1:])
    assert x[1:].tolist() == list(range(0, 198, 2))


X, TABLE = rows({0: [1, 2], 2: [3, 4]}, (3, 2)), np.ones((3, 2), "float32")


@pytest.mark.both_backends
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


@pytest.mark.both_backends
def test_gradient_goes_into_any_buffer(x):
    g = rs.grad(rs.square_sum)(x)
    assert_close(rs.identity(g, out=np.ones((3, 2))), 2 * dense(x))
    assert_close(rs.identity(g, out=np.ones((3, 2)), accumulate=True), 2 * dense(x) + 1)


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "f",
    [
        rs.identity,
        lambda g, **out: rs.add_n([g], **out),
        lambda g, **out: rs.scatter_plus_scalar(g, 0, **out),
        lambda g, **out: rs.scatter_elemwise_div(g, np.ones(2), **out),
    ],
)
def test_accumulating_into_other_rows(f):
    out = rows({1: [10, 10]}, (3, 2))
    f(rows({0: [1, 1]}, (3, 2)), out=out, accumulate=True)
    assert (out.indices.tolist(), out.data.tolist()) == ([0, 1], [[1, 1], [10, 10]])


@pytest.mark.parametrize("on_tensors", [False, True])
@pytest.mark.parametrize("storage", STORAGES[1:])
def test_a_running_total_is_right_whenever_it_is_read(storage, on_tensors, rng, monkeypatch):
    convert = pytest.importorskip("torch").tensor if on_tensors else np.array
    monkeypatch.setattr(running_sum, "_LEAST_MERGED", 2000)

    def term(dtype):
        x = random_array(rng, (200, 3), storage, dtype, density=0.02)
        parts = (x.indices, x.indptr) if storage == C else (x.indices,)
        return type(x)(convert(x.data), *parts, x.shape), wide(x)

    total, expected = term("float32")
    readers = [rs.identity, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x]
    for step in range(120):
        x, values = term("float32" if step % 7 else "float64")
        assert rs.identity(x, out=total, accumulate=True) is total
        x.data[...] = 99
        expected += values
        if rng.random() < 0.1:
            read = readers[step % 4](total)
            assert type(read) is type(x) and type(read.data) is type(x.data)
            assert_allclose(read.todense(), expected, atol=1e-4)
        elif rng.random() < 0.05:
            rs.multiply(total, -0.5, out=total, accumulate=True)
            expected /= 2
    assert np.asarray(total.data).dtype == np.float32
    assert_allclose(total.todense(), expected, atol=1e-4)


def test_accumulating_does_not_copy_the_total_each_time():
    given = np.ones((50_000, 8))
    total = rs.RowSparseArray(given, np.arange(50_000), (10**6, 8))

    def add(row):
        rs.identity(rows({row: [1] * 8}, total.shape, "float64"), out=total, accumulate=True)

    add(7)
    assert total.data is given and peak_bytes(lambda: add(8)) < 100_000
    add(60_000)
    given[...] = 0
    new_rows = iter(range(70_000, 80_000))
    assert peak_bytes(lambda: add(next(new_rows))) < 100_000
    assert total.indices[50_000:50_002].tolist() == [60_000, 70_000] and total.data[7, 0] == 2


def test_out_with_transposed_operands(rng):
    x, out = random_array(rng, (4, 3), C), np.zeros((3, 4))
    assert_close(rs.add(x.T, x.T, out=out), 2 * wide(x).T)
    assert_close(rs.negative(x.T, out=x.T * 3, accumulate=True), 2 * wide(x).T, C)
    with pytest.raises(ValueError, match="read-only"):
        rs.negative(x.T, out=x.T, accumulate=True)
