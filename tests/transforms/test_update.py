"""Tests `row_update`."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import random_array, rows
from tests.support.assertions import assert_close


@rs.row_update
def normalized(g, w, count, *, lr):
    return w - lr * rs.scatter_elemwise_div(g, rs.norm(g, axis=1, keepdims=True)), count + 1


@pytest.mark.both_backends
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2]])
@pytest.mark.parametrize("width", [1, 3, 16, 70])
def test_a_rule_with_a_row_reduction_and_a_table_of_counts(layout, width, rng):
    w, count = layout(random_array(rng, (30, width))), np.zeros(30, np.int32)
    g, expected = random_array(rng, w.shape, "row_sparse"), w.copy()
    normalized(g, w, count, lr=np.float32(0.5))
    expected[g.indices] -= 0.5 * g.data / np.linalg.norm(g.data, axis=1, keepdims=True)
    assert_close(w, expected)
    assert count.nonzero()[0].tolist() == g.indices.tolist()


@pytest.mark.both_backends
def test_rules_read_old_values_and_may_alias_their_gradient():
    a, b = np.arange(4.0), np.zeros(4)
    rs.row_update(lambda g, a, b: (b + g, a))(a[::-1], a, b)
    assert (a.tolist(), b.tolist()) == ([3, 2, 1, 0], [0, 1, 2, 3])


@pytest.mark.both_backends
@pytest.mark.parametrize(
    ("rule", "tables", "text"),
    [
        (lambda g, w: w - g, [np.ones((4, 2))], "shape"),
        (lambda g, w: (w, w), [np.ones((3, 2))], "must return 1"),
        (lambda g, w: w - rs.sum(g, 0), [np.ones((3, 2))], "each row on its own"),
        (lambda g, w: w - g, [np.ones((3, 2), int)], "float32|float64"),
        (lambda g, w: w - g, [], "at least one table"),
    ],
)
def test_bad_rules(rule, tables, text):
    with pytest.raises((ValueError, TypeError), match=text):
        rs.row_update(rule)(rows({1: [1, 1]}, (3, 2)), *tables)
    assert all((table == 1).all() for table in tables)


@pytest.mark.both_backends
def test_operands_that_are_views_of_the_tables():
    a, b = np.ones(2), np.full(2, 2.0)
    rs.optim.SGD([a, b], lr=1).step([b, a])
    assert (a.tolist(), b.tolist()) == ([-1, -1], [1, 1])
    w = np.full((3, 2), 2.0)
    rs.row_update(lambda g, w, *, c: w - g * c)(np.ones((3, 2)), w, c=w[0])
    assert not w.any()
