"""Tests `fuse`."""

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.backends.cpu import launch
from tests.support.arrays import random_array, rows, wide
from tests.support.assertions import assert_close, assert_same_bits

D = rs.ArrayType((1000, 8))


@pytest.mark.both_backends
def test_new_rows_and_scalars_neither_trace_nor_compile(rng):
    traces = []

    @rs.fuse
    def f(x, scale):
        traces.append(1)
        return rs.sum(rs.square(x * scale), axis=0)

    f(random_array(rng, (500, 8), "row_sparse"), 2.0)
    kernels = len(launch._kernels)
    for density, scale in [(0.1, 0.0), (0.9, -3.5), (0, 1.0)]:
        x = random_array(rng, (500, 8), "row_sparse", density=density)
        assert_close(f(x, scale), ((wide(x) * scale) ** 2).sum(0))
    assert (len(traces), len(launch._kernels)) == (1, kernels)


@pytest.mark.both_backends
def test_numbers_that_decide_an_operator_are_constants():
    f = rs.fuse(lambda x, low, p, axis: rs.sum(rs.clip(x, low, 5) ** p, axis))
    x = rows({1: [-3, 2]}, (2, 2))
    assert_close(f(x, -1.0, 2, 1), [0, 5])
    assert_close(f(x, -2.0, 3, 0), [-8, 8])
    with pytest.warns(rs.StorageFallbackWarning):
        assert_close(f(x, 1.0, 2, 1), [2, 5])


@pytest.mark.both_backends
def test_bools_strings_and_nested_arguments():
    @rs.fuse
    def f(pair, *, flip=False, name="a"):
        return {name: -pair[0] if flip else pair[0], "both": [pair[0] + pair[1]]}

    x, y = rows({0: [1]}, (3, 1)), rows({2: [5]}, (3, 1))
    assert_close(f((x, y), flip=True, name="b")["b"], [[-1], [0], [0]])
    assert_close(f((x, y))["both"][0], [[1], [0], [5]], "row_sparse")


@pytest.mark.both_backends
def test_results_are_new_arrays():
    x = np.ones((2, 2))
    a, b, c, d = rs.fuse(lambda x: (x, x * 2, x * 2, x.reshape(4)))(x)
    assert not any(np.shares_memory(p, q) for p, q in [(a, x), (b, c), (d, x)])


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "f",
    [lambda x: x if rs.sum(x) > 0 else -x, lambda x: x if rs.sum(x) else -x, lambda x: float(x)],
)
def test_branching_on_a_traced_value_is_a_clear_error(f):
    with pytest.raises(TypeError, match="traced"):
        rs.fuse(f)(np.ones(()))


@pytest.mark.both_backends
def test_a_closure_over_a_differentiated_value():
    def loss(w, x):
        return rs.fuse(lambda x: rs.sum(x * w))(x)

    for x in np.array([[1.0, 2.0], [3.0, 4.0]]):
        assert_close(rs.grad(loss)(np.ones(2), x), x)


@pytest.mark.both_backends
def test_second_derivative_of_a_fused_function():
    cube = rs.fuse(lambda x: rs.sum(x**3))
    assert_close(rs.grad(lambda x: rs.sum(rs.grad(cube)(x)))(np.array([1.0, 2.0])), [6, 12])


@pytest.mark.both_backends
def test_fused_row_sums_are_square_sums(rng):
    x = random_array(rng, (300, 48), "row_sparse", "float64")
    assert_same_bits(rs.fuse(lambda x: rs.square_sum(x, 1, True))(x), rs.square_sum(x, 1, True))


@pytest.mark.both_backends
def test_an_array_type_is_not_an_array():
    with pytest.raises((TypeError, ValueError)):
        rs.fuse(rs.negative)(D)


@pytest.mark.both_backends
def test_lists_of_numbers_as_arguments():
    table, f = np.arange(8.0).reshape(4, 2), rs.fuse(lambda t, ids, c: rs.embedding(t, ids) * c)
    for ids in ([1, 2], [3, 0], [[0]] * 300):
        assert_close(f(table, ids, [1.0, 2.0]), table[ids] * [1, 2])


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_explicit_cast_rounds(dtype):
    x = np.float32([1.0001, 3.3])
    assert_same_bits(
        rs.fuse(lambda x: x.astype(dtype).astype("f4"))(x), x.astype(dtype).astype("f4")
    )
