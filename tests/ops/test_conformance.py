"""Tests the operators against every forward and gradient case recorded from MXNet."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import dense, stored, stype
from tests.support.assertions import TOLERANCE, assert_close, fallbacks
from tests.support.conformance import array, cases

SAME_NAME = "negative square abs sign relu sqrt tanh sin expm1 log1p floor ceil trunc identity"
OPERATORS = {
    **{name: getattr(rs, name) for name in [*SAME_NAME.split(), "sum", "mean", "norm"]},
    "_copy": rs.identity,
    "_square_sum": rs.square_sum,
    "multi_sum_sq": lambda *xs, num_arrays: rs.multi_sum_sq(xs),
    "add_n": lambda *xs: rs.add_n(xs),
    "_scatter_elemwise_div": rs.scatter_elemwise_div,
    "_scatter_plus_scalar": lambda x, scalar: rs.scatter_plus_scalar(x, scalar),
    "_scatter_minus_scalar": lambda x, scalar: rs.scatter_minus_scalar(x, scalar),
    "cast_storage": lambda x, stype: rs.asarray(x, stype.replace("default", "dense")),
    "_sparse_retain": rs.retain,
    "elemwise_add": rs.add,
    "elemwise_sub": rs.subtract,
    "elemwise_mul": rs.multiply,
    "elemwise_div": rs.divide,
    "_mul_scalar": lambda x, scalar: rs.multiply(x, scalar),
    "_div_scalar": lambda x, scalar: rs.divide(x, scalar),
    "clip": lambda x, a_min, a_max: rs.clip(x, a_min, a_max),
    "dot": lambda a, b, transpose_a: rs.matmul(a.T if transpose_a else a, b),
    "Embedding": lambda ids, table, **_: rs.embedding(table, ids),
}
FILES = "square_sum multi_sum_sq scatter add_n copy storage elemwise unary reduce dot embedding"
# Where these are dense in MXNet, ours may be sparse.
MAY_BE_SPARSER = {"add_n", "elemwise_div", "dot"}


def check(actual, record, structural_zeros=False):
    expected = array(record)
    if structural_zeros:  # an absent entry over zero is NaN in MXNet, and stays absent here
        expected = dense(expected)
        expected = np.where(np.isnan(expected) & (dense(actual) == 0), 0, expected)
    tolerance = TOLERANCE.get(expected.dtype)
    assert_close(dense(actual).reshape(expected.shape), expected, tolerance=tolerance)
    return expected


@pytest.mark.both_backends
@pytest.mark.parametrize("case", cases(*FILES.split()), ids=lambda case: case["id"])
def test_recorded_case(case):
    name, inputs = case["op"], [array(record) for record in case["inputs"]]
    with fallbacks():
        out, pullback = rs.vjp(lambda *xs: OPERATORS[name](*xs, **case["params"]), *inputs)
    sparser = name in MAY_BE_SPARSER and case["output"]["stype"] == "default"
    structural_zeros = name == "elemwise_div" and stype(out) != "dense"
    expected = check(out, case["output"], structural_zeros)
    assert out.shape == expected.shape or (out.shape, expected.shape) == ((), (1,))
    if name not in ("multi_sum_sq", "_mul_scalar"):  # these follow NumPy's promotion
        assert out.dtype == expected.dtype
    assert sparser or stype(out) == stype(expected)
    if sparser or name in ("elemwise_mul", "dot"):  # MXNet stores more than it needs to
        assert (stored(out) <= stored(expected)).all()
    elif name != "_sparse_retain" or len(inputs[0].indices):  # MXNet leaves an empty array empty
        np.testing.assert_array_equal(stored(out).ravel(), stored(expected).ravel())

    if "in_grads" in case:
        head = array(case["out_grad"])
        gradients = pullback(head if head.shape == out.shape else head.reshape(out.shape))
        for gradient, x, record in zip(gradients, inputs, case["in_grads"], strict=True):
            if record is not None:
                expected = check(gradient, record, structural_zeros)
                assert gradient.dtype == x.dtype
                if stype(expected) == "row_sparse":
                    assert stype(gradient) == "row_sparse"
