"""Tests the accuracy of exp, log and their relatives."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.unary import GO_DENSE, KEEP_ZERO


@pytest.mark.both_backends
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
