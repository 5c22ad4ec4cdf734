"""Tests that bad input is refused and that any memory layout is accepted."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import C, random_array, read_only, stype
from tests.support.assertions import assert_close


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: rs.RowSparseArray([[1]], [3], (3, 1)), IndexError, "indices holds 3"),
        (lambda: rs.RowSparseArray([[1]], [-1], (3, 1)), IndexError, "indices holds -1"),
        (lambda: rs.RowSparseArray([[1]], [2**70], (3, 1)), IndexError, "out of range"),
        (lambda: rs.RowSparseArray([[1]], [0.5], (3, 1)), ValueError, "0.5"),
        (lambda: rs.RowSparseArray([[1]], [True], (3, 1)), TypeError, "bool"),
        (lambda: rs.RowSparseArray([[1]], [[0]], (3, 1)), ValueError, "one dimension"),
        (lambda: rs.RowSparseArray([[1]], [0], (3, 2)), ValueError, "data must have shape"),
        (lambda: rs.RowSparseArray([[1j]], [0], (3, 1)), TypeError, "complex"),
        (lambda: rs.RowSparseArray([], [], ()), ValueError, "dimensions"),
        (lambda: rs.RowSparseArray([], [], (-1,)), ValueError, "shape"),
        (lambda: rs.CSRArray([1], [2], [0, 1], (1, 2)), IndexError, "indices holds 2"),
        (lambda: rs.CSRArray([1], [0], [0, 1], (2, 2)), ValueError, "3 entries"),
        (lambda: rs.CSRArray([1], [0], [1, 1], (1, 2)), ValueError, "start at 0"),
        (lambda: rs.CSRArray([1], [0], [0, 0], (1, 2)), ValueError, "end at"),
        (lambda: rs.CSRArray([1], [0], [0, 1, 0, 1], (3, 2)), ValueError, "decrease"),
        (lambda: rs.zeros((2, 2), stype="coo"), ValueError, "coo"),
        (lambda: rs.asarray([1, 2], "csr"), ValueError, "two dimensions"),
        (lambda: np.asarray(rs.zeros((2, 2))), TypeError, r"\.todense\(\)"),
        (lambda: np.cumsum(rs.zeros((2, 2))), TypeError, r"\.todense\(\)"),
    ],
)
def test_bad_input(build, error, text):
    with pytest.raises(error, match=text):
        build()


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


@pytest.mark.both_backends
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
