"""The right value for each case in which MXNet is wrong or refuses (conformance/README.md)."""

import numpy as np
import pytest
from helpers import assert_close, dense, fallbacks, rows

import rowsparse as rs

INF = np.inf


@pytest.fixture
def x():
    return rows({0: [1, 2], 2: [3, 4]}, (3, 2))


def gradient(f, head, *args):
    return rs.vjp(f, *args)[1](head)


def test_square_sum_takes_any_axes(x):
    assert_close(rs.square_sum(x, -1), [5, 0, 25])
    assert_close(rs.square_sum(x, -2), [10, 20])
    assert_close(rs.square_sum(x, (1,)), [5, 0, 25])
    assert rs.square_sum(x) == rs.square_sum(x, (0, 1)) == 30


def test_square_sum_takes_any_rank_and_storage(x):
    assert_close(rs.square_sum(rows({1: np.ones((2, 2))}, (3, 2, 2)), 1), [[0, 0], [2, 2], [0, 0]])
    assert rs.square_sum(rows({1: 3}, (3,))) == 9
    for storage in ("dense", "csr"):
        assert_close(rs.square_sum(rs.asarray(x, storage), 1), [5, 0, 25])


def test_square_sum_takes_any_head(x):
    (g,) = gradient(lambda x: rs.square_sum(x, 1, True), rows({0: [1], 1: [1]}, (3, 1)), x)
    assert (g.indices.tolist(), g.data.tolist()) == ([0], [[2, 4]])
    (g,) = gradient(lambda x: rs.square_sum(x, 1, True), np.ones((3, 1)), x)
    assert_close(g, 2 * x, "row_sparse")
    for axis in (0, 1):
        head = rs.asarray(np.ones(x.shape[1 - axis]), "row_sparse")
        assert_close(
            gradient(lambda x, a=axis: rs.square_sum(x, a), head, x)[0], 2 * x, "row_sparse"
        )


def test_gradient_goes_into_any_buffer(x):
    g = rs.grad(rs.square_sum)(x)
    assert_close(rs.identity(g, out=np.ones((3, 2))), 2 * dense(x))
    assert_close(rs.identity(g, out=np.ones((3, 2)), accumulate=True), 2 * dense(x) + 1)


def test_square_sum_into_dense(x):
    assert_close(rs.square_sum(x, 1, True, out=np.ones((3, 1), "f4")), [[5], [0], [25]])


@pytest.mark.parametrize(("count", "value", "total"), [(10**6, 0.1, 9995), (10**4, 1e-4, 1e-4)])
def test_square_sum_of_float16(count, value, total):
    row = rows({0: np.full(count, value)}, (1, count), "float16")
    assert float(rs.square_sum(row, 1)[0]) == pytest.approx(total, rel=1e-3)


def test_multi_sum_sq_scale(x):
    assert_close(rs.multi_sum_sq([x], scale=2), [120])


def test_multi_sum_sq_of_fifty_million(rng):
    assert rs.multi_sum_sq([np.ones(50_000_000, "f4")])[0] == 50_000_000
    normals = rng.standard_normal(50_000_000, "f4")
    exact = np.einsum("i,i", normals, normals, dtype="f8")
    assert rs.multi_sum_sq([normals])[0] == pytest.approx(exact, rel=1e-7)


def test_multi_sum_sq_keeps_range():
    result = rs.multi_sum_sq([np.array([v]) for v in (1 + 1e-9, 1e30, 1e-30)])
    np.testing.assert_allclose(result, [1.000000002, 1e60, 1e-60], rtol=1e-14)
    result = rs.multi_sum_sq([np.array([v], "f2") for v in (300, 1e-4)])
    np.testing.assert_allclose(result, [90000, 1e-8], rtol=1e-3)


def test_multi_sum_sq_of_mixed_types_and_its_gradient(x):
    assert_close(
        rs.multi_sum_sq([np.int8([100, 2]), x, np.float16([3])]), [10004, 30, 9], dtype="f4"
    )
    ((gx, gy),) = gradient(rs.multi_sum_sq, np.float32([2, 3]), [x, np.ones(2)])
    assert_close(gx, 4 * x, "row_sparse", "f4")
    assert_close(gy, [6, 6], dtype="f8")


def test_scatter_div_gradient_is_zero_at_absent_rows(x):
    head = rows({0: [1, 1], 2: [1, 1]}, (3, 2))
    left, right = gradient(rs.scatter_elemwise_div, head, x, x)
    assert_close(left, [[1, 1 / 2], [0, 0], [1 / 3, 1 / 4]])
    assert_close(right, -left)
    y = rows({0: [2, 2]}, (3, 2))
    assert_close(rs.scatter_elemwise_div(x, y), [[0.5, 1], [0, 0], [INF, INF]], "row_sparse")
    left, right = gradient(rs.scatter_elemwise_div, head, x, y)
    assert_close(left, [[0.5, 0.5], [0, 0], [INF, INF]], "row_sparse")
    assert_close(right, [[-0.25, -0.5], [0, 0], [-INF, -INF]], "row_sparse")


def test_integer_division_by_zero_raises(x):
    out = np.ones((3, 2), "i4")
    with pytest.raises(ValueError, match="zero"):
        rs.scatter_elemwise_div(x.astype("i4"), rows({0: [2, 2]}, (3, 2), "i4"), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_scatter_div_by_csr(x, dtype):
    twos = rs.asarray(np.full((3, 2), 2, dtype), "csr")
    assert_close(rs.scatter_elemwise_div(x.astype(dtype), twos), x / 2, "row_sparse", dtype)
    assert not len(rs.scatter_elemwise_div(rs.zeros((3, 2), dtype), twos).indices)


def test_scatter_gradients_of_a_dense_head(x):
    ones, mask = np.ones((3, 2), "f4"), np.array([[1, 1], [0, 0], [1, 1]])
    assert_close(gradient(lambda x: rs.scatter_plus_scalar(x, 1), ones, x)[0], mask, "row_sparse")
    assert_close(gradient(rs.scatter_elemwise_div, ones, x, 2 * ones)[0], mask / 2, "row_sparse")


def test_scatter_into_dense(x):
    assert_close(rs.scatter_plus_scalar(x, 1, out=np.ones((3, 2))), [[2, 3], [0, 0], [4, 5]])
    assert_close(rs.scatter_elemwise_div(x, x, out=np.ones((3, 2))), [[1, 1], [0, 0], [1, 1]])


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


def test_add_n_into_an_input(x):
    nines = np.full((3, 2), 9, "f4")
    assert_close(rs.add_n([x, x, x, x, nines], out=nines), 4 * dense(x) + 9)
    assert rs.add_n([x, rows({1: [1, 1]}, (3, 2))], out=x) is x
    assert_close(x, [[1, 2], [1, 1], [3, 4]])


@pytest.mark.parametrize("storage", ["dense", "row_sparse"])
def test_add_n_of_float16(storage):
    arrays = [rs.asarray(np.float16([v]), storage) for v in (2048, 1, 1, 1, 1)]
    assert dense(rs.add_n(arrays))[0] == 2052


def test_constructor_sorts_merges_and_checks():
    u = rs.RowSparseArray([[1.0], [2.0]], [2, 0], (3, 1))
    assert_close(rs.add_n([u, u]), [[4], [0], [2]])
    assert_close(rs.retain(u, [0, 2]), [[2], [0], [1]])
    repeated = rs.RowSparseArray([[1.0], [2.0]], [1, 1], (3, 1))
    assert_close(repeated, [[0], [3], [0]])
    assert_close(rs.square_sum(repeated, 0), [9])
    with pytest.raises(IndexError, match="5"):
        rs.RowSparseArray([[1.0]], [5], (3, 1))


def test_retain_sorts_its_rows(x):
    assert rs.retain(x, [2, 0]).indices.tolist() == [0, 2]
    assert rs.retain(x, [0, 0]).indices.tolist() == [0]


def test_between_sparse_storage_types(x):
    assert_close(rs.asarray(x, "csr"), x, "csr")
    assert_close(rs.asarray(rs.asarray(x, "csr"), "row_sparse"), x, "row_sparse")


def test_clip_to_a_range_without_zero(x):
    with pytest.warns(rs.StorageFallbackWarning):
        assert_close(rs.clip(x, 1, 2), [[1, 2], [1, 1], [2, 2]], "dense")


@pytest.mark.parametrize("f", [rs.add, rs.subtract, rs.multiply])
def test_csr_columns_stay_sorted(f):
    c = rs.asarray([[1.0, 2, 3]], "csr")
    assert f(c, c.copy()).indices.tolist() == [0, 1, 2]


def test_relu_gradient_of_empty_csr():
    (g,) = gradient(rs.relu, np.ones((2, 3)), rs.zeros((2, 3), stype="csr"))
    assert (g.stype, len(g.data)) == ("csr", 0)


@pytest.mark.parametrize("dtype", ["f2", "i4"])
def test_float16_and_integers_work_everywhere(x, dtype):
    c, d = rs.asarray(x, "csr").astype(dtype), np.ones((2, 2), dtype)
    assert_close(c @ d, [[3, 3], [0, 0], [7, 7]], dtype=dtype)
    with fallbacks() as caught:
        assert_close(c + np.ones((3, 2), dtype), dense(x) + 1, dtype=dtype)
    assert not caught
    assert_close(rs.norm(c), np.sqrt(30))
    (g,) = gradient(lambda table: rs.embedding(table, [1, 1]), d, d)
    assert_close(g, [[0, 0], [2, 2]], "row_sparse", dtype)


def test_embedding_id_out_of_range():
    with pytest.raises(IndexError, match="5"):
        rs.embedding(np.ones((2, 3)), [5])
