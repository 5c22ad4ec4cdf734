"""The helpers that MXNet's own sparse tests use. Like MXNet's, they draw from `np.random`."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowsparse.mxnet import creation
from rowsparse.mxnet.arrays import Context, NDArray

__all__ = ["assert_almost_equal", "default_context", "rand_ndarray", "same"]

# MXNet's default relative and absolute tolerance for each element type.
_TOLERANCES = {"float16": (1e-2, 1e-1), "float32": (1e-4, 1e-3), "float64": (1e-5, 1e-20)}


def default_context() -> Context:
    """Return the context that tests run in, which is `mx.cpu()`."""
    return Context()


def rand_ndarray(
    shape: int | Sequence[int],
    stype: str = "default",
    density: float | None = None,
    dtype: DTypeLike | None = None,
    modifier_func: Callable[[float], float] | None = None,
    *,
    ctx: Context | None = None,
) -> NDArray:
    """Make an array of uniform random values, from -1 to 1 if dense and from 0 to 1 if sparse.

    Args:
        shape: The size of each dimension.
        stype: "default", "row_sparse" or "csr".
        density: The chance that each row, or each entry of a CSR array, is stored. By default it is
            itself random. A dense array ignores it.
        dtype: The element type, which is float32 by default.
        modifier_func: A function to apply to each value that is drawn.
        ctx: `mx.cpu()` or None.

    Returns:
        A new array of the storage type `stype`.

    Raises:
        ValueError: If `stype` is unknown or does not fit the shape.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.test_utils.rand_ndarray((4, 2), "row_sparse", density=0).data.shape
        (0, 2)
    """
    values = np.random.uniform(-1 if stype == "default" else 0, 1, shape)
    values = np.vectorize(modifier_func, [float])(values) if modifier_func else values
    if stype != "default":
        density = np.random.rand() if density is None else density
        values[np.random.rand(*values.shape[: 1 if stype == "row_sparse" else 2]) >= density] = 0
    return creation.array(values, ctx, dtype).tostype(stype)


def _dense(x: NDArray | ArrayLike) -> np.ndarray:
    return x.asnumpy() if isinstance(x, NDArray) else np.asarray(x)


def same(a: NDArray | ArrayLike, b: NDArray | ArrayLike) -> bool:
    """Compare two arrays exactly, whatever their storage types.

    Args:
        a: An `NDArray`, or anything that NumPy takes as an array.
        b: The array to compare it with.

    Returns:
        Whether the shapes and all the values are equal.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.test_utils.same(mx.nd.sparse.zeros("csr", (1, 2)), [[0, 0]])
        True
    """
    return np.array_equal(_dense(a), _dense(b))


def assert_almost_equal(
    a: NDArray | ArrayLike,
    b: NDArray | ArrayLike,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
    use_broadcast: bool = True,
) -> None:
    """Check that `abs(a - b) <= atol + rtol * abs(b)` holds for every element.

    Args:
        a: An `NDArray`, or anything that NumPy takes as an array.
        b: The expected values.
        rtol: The relative tolerance. By default it is MXNet's for the less exact element type.
        atol: The absolute tolerance, whose default is chosen in the same way.
        names: What the error message calls the two arrays.
        equal_nan: Whether NaNs at the same position count as equal.
        use_broadcast: Whether to broadcast the arrays against each other first.

    Raises:
        AssertionError: If the arrays differ by more than the tolerances.
        ValueError: If `use_broadcast` is set and the shapes do not broadcast.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.test_utils.assert_almost_equal(mx.nd.array([1, 2]) / 3, [0.3333, 0.6667])
    """
    a, b = _dense(a), _dense(b)
    usual = max(_TOLERANCES.get(x.dtype.name, (0, 0)) for x in (a, b))
    rtol, atol = (d if t is None else t for t, d in zip((rtol, atol), usual, strict=True))
    a, b = np.broadcast_arrays(a, b) if use_broadcast else (a, b)
    np.testing.assert_allclose(a, b, rtol, atol, equal_nan, " and ".join(names))
