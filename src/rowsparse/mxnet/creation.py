"""Functions that make, save and load an `NDArray`. The default element type is float32."""

import os
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

import rowsparse as rs
from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.types import CSR, ROW_SPARSE, Shape, ShapeLike, as_shape
from rowsparse.dtypes import number_type
from rowsparse.engine.dispatch import is_scipy
from rowsparse.io import params
from rowsparse.mxnet.arrays import Context, NDArray, check_context, unwrap, wrap
from rowsparse.mxnet.operators import storage

Source: TypeAlias = "NDArray | ArrayLike"  # what an array's values can be copied from

_generator = [np.random.default_rng(0)]  # a list, so that `seed` can replace its one item


def _copy_values(x: Source, dtype: DTypeLike | None, keeps_type: bool = True) -> Result:
    """Return a copy of `x` as a NumPy array, or as a sparse array if it is sparse.

    Without a `dtype`, an array keeps its own if `keeps_type` is set. Anything else, such as a list,
    becomes float32.
    """
    x = x._value if isinstance(x, NDArray) else x
    dtype = number_type(dtype or getattr(x if keeps_type else None, "dtype", "float32"))
    if is_scipy(x) or hasattr(x, "stype"):
        return rs.asarray(x).astype(dtype)
    return np.array(x, dtype, order="C", ndmin=1)


def _optional_shape(shape: ShapeLike | None) -> Shape | None:
    return None if shape is None else as_shape(shape)


def _ids(x: Source) -> Result:
    """Return the array of ids that `x` holds or lists, without changing their type."""
    return x._value if isinstance(x, NDArray) else np.asarray(x)


def array(
    source_array: Source, ctx: Context | None = None, dtype: DTypeLike | None = None
) -> NDArray:
    """Copy values into a new array.

    Args:
        source_array: An `NDArray`, a NumPy array, a sparse array of SciPy or rowsparse, a nested
            list, or a number, which gives the shape `(1,)`.
        ctx: `mx.cpu()` or None.
        dtype: The element type. By default an `NDArray` or a SciPy matrix keeps its own, and
            anything else becomes float32.

    Returns:
        An array that is sparse if the source is.

    Raises:
        TypeError: If `ctx` is not a context, or `dtype` is not an integer or floating-point type.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.array([1, 2]).asnumpy()
        array([1., 2.], dtype=float32)
    """
    check_context(ctx)
    return wrap(
        _copy_values(
            source_array, dtype, isinstance(source_array, NDArray) or is_scipy(source_array)
        ),
        ctx,
    )


def zeros(
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: DTypeLike | None = None,
    stype: str | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Make an array of zeros. `mx.nd.empty` is the same function.

    Args:
        shape: The size of each dimension. `()` gives the shape `(1,)`.
        ctx: `mx.cpu()` or None.
        dtype: The element type, which is float32 by default.
        stype: "default", "row_sparse" or "csr". None gives a dense array.
        out: An array of that shape to fill, in place of making a new one.

    Returns:
        `out` if it is given, and otherwise a new array, which stores nothing if it is sparse.

    Raises:
        TypeError: If `ctx` is not a context, or `dtype` is not an integer or floating-point type.
        ValueError: If a size is negative, or `stype` is unknown or does not fit the shape.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.zeros((1, 2)).asnumpy().tolist()
        [[0.0, 0.0]]
    """
    check_context(ctx)
    if out is not None:
        return _filled(out, shape, 0)
    return wrap(
        rs.zeros(as_shape(shape) or 1, dtype or "float32", storage(stype or "default")), ctx
    )


def sparse_zeros(
    stype: str,
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: DTypeLike | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Make an array of zeros in a given storage type, as `mx.nd.sparse.zeros` or `empty`.

    `stype` is "row_sparse", "csr" or "default", and `shape` has the size of each dimension. The
    other arguments, the result and the errors are those of `mx.nd.zeros`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.sparse.zeros("row_sparse", (1000, 2)).data.shape
        (0, 2)
    """
    return zeros(shape, ctx, dtype, stype, out)


def ones(
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: DTypeLike | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Make a dense array of ones, of the given `shape` and by default of float32.

    `ctx`, `dtype`, `out` and the errors are those of `mx.nd.zeros`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.ones(2).asnumpy().tolist()
        [1.0, 1.0]
    """
    return _filled(zeros(shape, ctx, dtype) if out is None else out, shape, 1)


def _filled(out: NDArray, shape: ShapeLike | None, values: np.ndarray | float) -> NDArray:
    """Write `values` to all of `out`, which must have `shape` if that is given, and return it."""
    if unwrap(out, "out").shape != (_optional_shape(shape) or out.shape):
        raise ValueError(f"out has shape {out.shape}, not {shape}")
    out[:] = values
    return out


def _sparse_from(
    stype: str,
    source: Source,
    shape: ShapeLike | None,
    ctx: Context | None,
    dtype: DTypeLike | None,
) -> NDArray:
    """Return a sparse copy of the array `source`, or zeros if `source` is a shape."""
    if isinstance(source, tuple):
        out = zeros(source, ctx, dtype, stype)
    else:
        out = wrap(rs.asarray(_copy_values(source, dtype), stype), ctx)
    if shape is not None and as_shape(shape) != out.shape:
        raise ValueError(f"shape is {shape}, but the array's is {out.shape}")
    return out


def _has_parts(arg1: Source) -> TypeGuard[tuple[Any, ...]]:
    """Return whether `arg1` is a tuple of values and index arrays, and not a shape or an array."""
    return isinstance(arg1, tuple) and not all(isinstance(n, int | np.integer) for n in arg1)


def _size_to_hold(ids: np.ndarray) -> int:
    """Return the size of the smallest axis on which all of `ids` are in range."""
    if not ids.size:
        raise ValueError("an array that stores nothing needs its shape")
    return int(ids.max()) + 1


def row_sparse_array(
    arg1: Source,
    shape: ShapeLike | None = None,
    ctx: Context | None = None,
    dtype: DTypeLike | None = None,
) -> NDArray:
    """Make a row-sparse array from its parts, from a shape, or from another array.

    Args:
        arg1: A tuple `(data, indices)` of rows and their ids, a tuple of sizes for an array of
            zeros, or an array to copy. Ids are sorted, and the rows of a repeated id are summed.
        shape: The result's shape. Given the parts, it ends by default at the last stored row.
        ctx: `mx.cpu()` or None.
        dtype: The element type. By default it is that of the values, or float32 if they have none.

    Returns:
        A new `RowSparseNDArray`.

    Raises:
        TypeError: If `ctx` is not a context, or `dtype` is not an integer or floating-point type.
        ValueError: If the parts and `shape` disagree, or the parts are empty and there is no shape.
        IndexError: If an id is out of range.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.sparse.row_sparse_array(([[1, 2]], [1]), shape=(3, 2)).asnumpy().tolist()
        [[0.0, 0.0], [1.0, 2.0], [0.0, 0.0]]
    """
    check_context(ctx)
    if not _has_parts(arg1):
        return _sparse_from(ROW_SPARSE, arg1, shape, ctx, dtype)
    data, indices, shape = _copy_values(arg1[0], dtype), _ids(arg1[1]), _optional_shape(shape)
    return wrap(
        rs.RowSparseArray(data, indices, shape or (_size_to_hold(indices), *data.shape[1:])), ctx
    )


def csr_matrix(
    arg1: Source,
    shape: ShapeLike | None = None,
    ctx: Context | None = None,
    dtype: DTypeLike | None = None,
) -> NDArray:
    """Make a CSR matrix from its parts, from coordinates, from a shape, or from another array.

    Args:
        arg1: A tuple `(data, indices, indptr)` or `(data, (rows, columns))`, a tuple of sizes for a
            matrix of zeros, or an array to copy. Values at the same position are summed.
        shape: The result's shape. Given the parts, it is by default the smallest that holds them.
        ctx: `mx.cpu()` or None.
        dtype: The element type. By default it is that of the values, or float32 if they have none.

    Returns:
        A new `CSRNDArray`.

    Raises:
        TypeError: If `ctx` is not a context, or `dtype` is not an integer or floating-point type.
        ValueError: If the parts and `shape` disagree, or the parts are empty and there is no shape.
        IndexError: If a row or a column is out of range.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.nd.sparse.csr_matrix(([5, 6], ([0, 1], [2, 0]))).asnumpy().tolist()
        [[0.0, 0.0, 5.0], [6.0, 0.0, 0.0]]
    """
    check_context(ctx)
    if not _has_parts(arg1):
        return _sparse_from(CSR, arg1, shape, ctx, dtype)
    data, shape = _copy_values(arg1[0], dtype), _optional_shape(shape)
    if len(arg1) == 3:
        indices, indptr = map(_ids, arg1[1:])
        return wrap(
            rs.CSRArray(data, indices, indptr, shape or (len(indptr) - 1, _size_to_hold(indices))),
            ctx,
        )
    rows, columns = map(_ids, arg1[1])
    if not data.shape == rows.shape == columns.shape:
        raise ValueError(
            f"data, rows and columns differ in shape: {data.shape}, {rows.shape}, {columns.shape}"
        )
    shape, order = (
        shape or (_size_to_hold(rows), _size_to_hold(columns)),
        rows.argsort(kind="stable"),
    )
    counts = rs.RowSparseArray(np.ones(len(rows), int), rows, shape[0]).todense()
    return wrap(rs.CSRArray(data[order], columns[order], np.append(0, counts.cumsum()), shape), ctx)


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Seed the generator of `mx.random`. Its numbers repeat for a seed, but are not MXNet's.

    Args:
        seed_state: The seed.
        ctx: Ignored, since there is one generator.

    Raises:
        ValueError: If the seed is negative.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.random.seed(7)
        >>> first = mx.random.uniform()
        >>> mx.random.seed(7)
        >>> mx.test_utils.same(mx.random.uniform(), first)
        True
    """
    _generator[0] = np.random.default_rng(seed_state)


def uniform(
    low: float = 0,
    high: float = 1,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Draw values from a uniform distribution.

    Args:
        low: The lower bound.
        high: The upper bound.
        shape: The result's shape. By default it is that of `out`, or else `(1,)`.
        dtype: The element type of a new array, which is float32 by default.
        ctx: `mx.cpu()` or None.
        out: An array to write the values to.

    Returns:
        `out` if it is given, and otherwise a new dense array.

    Raises:
        TypeError: If `out` is not an `NDArray`, or `ctx` or `dtype` is not valid for a new array.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.random.uniform(-1, 1, (2, 3)).shape
        (2, 3)
    """
    shape = _optional_shape(shape)
    out = zeros(shape or 1, ctx, dtype) if out is None else out
    return _filled(out, shape, _generator[0].uniform(float(low), float(high), out.shape))


def normal(
    loc: float = 0,
    scale: float = 1,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Draw values from a normal distribution, with the other arguments of `uniform`."""
    out = zeros(_optional_shape(shape) or 1, ctx, dtype) if out is None else out
    return _filled(out, shape, _generator[0].normal(float(loc), float(scale), out.shape))


def waitall() -> None:
    """Do nothing, since every call has finished by the time that it returns."""


def load(fname: str | os.PathLike[str]) -> list[NDArray | None] | dict[str, NDArray | None]:
    """Read the arrays of a file in any version of MXNet's format.

    Args:
        fname: The file's path.

    Returns:
        A dict if the arrays have names, and otherwise a list. A placeholder loads as None.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the file is damaged or in another format, or `fname` is a URL.

    Example:
        >>> import tempfile, rowsparse.mxnet as mx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mx.nd.save(f"{folder}/x.params", {"w": mx.nd.ones(2)})
        ...     mx.nd.load(f"{folder}/x.params")["w"].asnumpy().tolist()
        [1.0, 1.0]
    """
    arrays = params.read(fname)
    if isinstance(arrays, dict):
        return {name: x if x is None else wrap(x) for name, x in arrays.items()}
    return [x if x is None else wrap(x) for x in arrays]


def save(
    fname: str | os.PathLike[str],
    data: NDArray | list[NDArray] | tuple[NDArray, ...] | dict[str, NDArray],
) -> None:
    """Write arrays to a file in MXNet's format.

    Args:
        fname: The file's path.
        data: An array, a list of arrays, or a dict of arrays by name.

    Raises:
        TypeError: If an item is not an `NDArray`, or a key is not a string.
        ValueError: If `fname` is a URL.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile, rowsparse.mxnet as mx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mx.nd.save(f"{folder}/x.params", mx.nd.sparse.zeros("csr", (2, 2)))
        ...     [x.stype for x in mx.nd.load(f"{folder}/x.params")]
        ['csr']
    """
    names = list(data) if isinstance(data, dict) else []
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"the keys of data must be strings, not {names}")
    arrays = (
        data.values()
        if isinstance(data, dict)
        else data
        if isinstance(data, list | tuple)
        else [data]
    )
    params.write(fname, [unwrap(x, "each item of data") for x in arrays], names)
