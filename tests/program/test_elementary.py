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


@pytest.mark.both_backends
def test_logaddexp_and_its_gradient_at_extreme_arguments():
    y = np.array([-np.inf, -1e300, -800, -1, 0, 1e-20, 3, 800, 1e300, np.inf, np.nan])
    x = y[:, None]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(rs.logaddexp(x, y), np.logaddexp(x, y), 1e-15)
    x, y = np.array([-np.inf, -np.inf, 1e300, np.inf]), np.array([-np.inf, 0, 1e300, 0])
    assert rs.grad(lambda x: rs.sum(np.logaddexp(x, y)))(x).tolist() == [0.5, 0, 0.5, 1]
