"""The helpers that MXNet's own sparse tests use. Like them, these draw from `np.random`."""

from typing import Any

import numpy as np

from rowsparse.mxnet import creation
from rowsparse.mxnet.arrays import Context, NDArray
from rowsparse.mxnet.overloads import not_covered

__all__ = ["assert_almost_equal", "default_context", "rand_ndarray", "same"]

_TOLERANCES = {"float16": (1e-2, 1e-1), "float32": (1e-4, 1e-3), "float64": (1e-5, 1e-20)}


def default_context() -> Context:
    return Context()


def rand_ndarray(
    shape: Any,
    stype: str = "default",
    density: float | None = None,
    dtype: Any = None,
    modifier_func: Any = None,
    *,
    ctx: Any = None,
) -> NDArray:
    """Uniform values, in a share `density` of the rows or of a CSR array's entries."""
    values = np.random.uniform(-1 if stype == "default" else 0, 1, shape)
    values = np.vectorize(modifier_func, [float])(values) if modifier_func else values
    if stype != "default":
        density = np.random.rand() if density is None else density
        values[np.random.rand(*values.shape[: 1 if stype == "row_sparse" else 2]) >= density] = 0
    return creation.array(values, ctx, dtype).tostype(stype)


def _dense(x: Any) -> Any:
    return x.asnumpy() if isinstance(x, NDArray) else np.asarray(x)


def same(a: Any, b: Any) -> bool:
    return np.array_equal(_dense(a), _dense(b))


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
    use_broadcast: bool = True,
) -> None:
    """The default tolerances are those of the less exact type."""
    a, b = _dense(a), _dense(b)
    usual = max(_TOLERANCES.get(x.dtype.name, (0, 0)) for x in (a, b))
    rtol, atol = (d if t is None else t for t, d in zip((rtol, atol), usual, strict=True))
    a, b = np.broadcast_arrays(a, b) if use_broadcast else (a, b)
    np.testing.assert_allclose(a, b, rtol, atol, equal_nan, " and ".join(names))


def __getattr__(name: str) -> Any:
    raise not_covered("mx.test_utils", name)
