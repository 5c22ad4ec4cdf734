"""Tests type promotion and the first use of bfloat16 in a process."""

import numpy as np
import pytest

from tests.support.arrays import BF16, FLOATS, INTEGERS, D, R, dense, random_array
from tests.support.assertions import assert_close
from tests.support.paths import VERSION_1
from tests.support.processes import WORK, output_of, start_python


@pytest.mark.both_backends
@pytest.mark.parametrize("a", FLOATS + INTEGERS, ids=str)
def test_promotion_follows_numpy(a, rng):
    x = random_array(rng, (6, 3), R, a, low=0)
    for y in [2, 2.5, *(random_array(rng, (3,), D, b, low=0) for b in [*FLOATS, "i1", "u8"])]:
        expected = dense(x) * y
        dtype = BF16 if a == BF16 and np.ndim(y) == 0 else expected.dtype
        assert_close(x * y, expected, R, dtype)


@pytest.mark.parametrize(
    "x",
    [
        "rs.zeros(2, 'bfloat16')",
        "np.ones(2, __import__('ml_dtypes').bfloat16)",
        f"rs.load({str(VERSION_1)!r})['rows']",
    ],
    ids=["name", "array", "file"],
)
def test_bfloat16_enters_a_fresh_process(x):
    assert output_of(start_python(f"{WORK}print(rs.sqrt({x}).dtype)")) == "bfloat16"


def test_bfloat16_from_a_pickle_of_another_ml_dtypes():
    code = """
        import ml_dtypes, numpy as np, rowsparse as rs
        x = np.full(2, 3, "float32").astype(ml_dtypes.bfloat16)
        rs.square(x)
        *state, flags = x.dtype.__reduce__()[2]
        x.dtype.__setstate__((*state, flags ^ 16))  # Releases 0.5 and 0.7 differ in this flag.
        rs.optim.SGD([x], lr=1).step([rs.square(x)])
        print(*x)
    """
    assert output_of(start_python(code)) == "-6 -6"
