"""Making, saving and loading arrays. The default element type is float32."""

import os
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, ROW_SPARSE, as_shape
from rowsparse.dtypes import number_type
from rowsparse.engine.dispatch import is_scipy
from rowsparse.io import params
from rowsparse.mxnet.arrays import NDArray, check_context, unwrap, wrap
from rowsparse.mxnet.graph import write
from rowsparse.mxnet.operators import storage

_generator = [np.random.default_rng(0)]


def _values(x: Any, dtype: Any, keeps_type: bool = True) -> Array:
    """A copy. An array keeps its type unless one is given, and a list does not."""
    x = x._value if isinstance(x, NDArray) else x
    dtype = number_type(dtype or getattr(x if keeps_type else None, "dtype", "float32"))
    if is_scipy(x) or hasattr(x, "stype"):
        return rs.asarray(x).astype(dtype)
    return np.array(x, dtype, order="C", ndmin=1)


def _shape(shape: Any) -> Any:
    return None if shape is None else as_shape(shape)


def _ids(x: Any) -> Array:
    return x._value if isinstance(x, NDArray) else np.asarray(x)


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    check_context(ctx)
    return wrap(
        _values(source_array, dtype, isinstance(source_array, NDArray) or is_scipy(source_array))
    )


def zeros(shape: Any, ctx: Any = None, dtype: Any = None, stype: str | None = None) -> NDArray:
    check_context(ctx)
    return wrap(rs.zeros(as_shape(shape) or 1, dtype or "float32", storage(stype or "default")))


def sparse_zeros(stype: str, shape: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    return zeros(shape, ctx, dtype, stype)


def ones(shape: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    out = zeros(shape, ctx, dtype)
    out[:] = 1
    return out


def _sparse(stype: str, source: Any, shape: Any, ctx: Any, dtype: Any) -> NDArray:
    """From a shape or from another array."""
    is_shape = isinstance(source, tuple)
    out = (
        zeros(source, ctx, dtype, stype)
        if is_shape
        else wrap(rs.asarray(_values(source, dtype), stype))
    )
    if shape is not None and as_shape(shape) != out.shape:
        raise ValueError(f"shape is {shape}, but the array's is {out.shape}")
    return out


def _has_parts(arg1: Any) -> bool:
    return isinstance(arg1, tuple) and not all(isinstance(n, int | np.integer) for n in arg1)


def _extent(ids: Array) -> int:
    if not ids.size:
        raise ValueError("an array that stores nothing needs its shape")
    return int(ids.max()) + 1


def row_sparse_array(arg1: Any, shape: Any = None, ctx: Any = None, dtype: Any = None) -> NDArray:
    """From `(data, indices)`, a shape, or another array."""
    check_context(ctx)
    if not _has_parts(arg1):
        return _sparse(ROW_SPARSE, arg1, shape, ctx, dtype)
    data, indices, shape = _values(arg1[0], dtype), _ids(arg1[1]), _shape(shape)
    return wrap(rs.RowSparseArray(data, indices, shape or (_extent(indices), *data.shape[1:])))


def csr_matrix(arg1: Any, shape: Any = None, ctx: Any = None, dtype: Any = None) -> NDArray:
    """From `(data, indices, indptr)`, `(data, (rows, columns))`, a shape, or another array."""
    check_context(ctx)
    if not _has_parts(arg1):
        return _sparse(CSR, arg1, shape, ctx, dtype)
    data, shape = _values(arg1[0], dtype), _shape(shape)
    if len(arg1) == 3:
        indices, indptr = map(_ids, arg1[1:])
        return wrap(
            rs.CSRArray(data, indices, indptr, shape or (len(indptr) - 1, _extent(indices)))
        )
    rows, columns = map(_ids, arg1[1])
    if not data.shape == rows.shape == columns.shape:
        raise ValueError(
            f"data, rows and columns differ in shape: {data.shape}, {rows.shape}, {columns.shape}"
        )
    shape, order = shape or (_extent(rows), _extent(columns)), rows.argsort(kind="stable")
    counts = rs.RowSparseArray(np.ones(len(rows), int), rows, shape[0]).todense()
    return wrap(rs.CSRArray(data[order], columns[order], np.append(0, counts.cumsum()), shape))


def seed(seed_state: int, ctx: Any = "all") -> None:
    """The numbers repeat for a seed, but are not MXNet's."""
    _generator[0] = np.random.default_rng(seed_state)


def uniform(
    low: float = 0,
    high: float = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> NDArray:
    shape = _shape(shape)
    out = zeros(shape or 1, ctx, dtype) if out is None else out
    write(unwrap(out, "out"), _generator[0].uniform(float(low), float(high), shape or out.shape))
    return out


def waitall() -> None:
    """Every call has finished by the time that it returns."""


def load(fname: str | os.PathLike[str]) -> list[NDArray | None] | dict[str, NDArray | None]:
    """A list, or a dict if the arrays have names. A placeholder for no array is None."""
    arrays = params.read(fname)
    if isinstance(arrays, dict):
        return {name: x if x is None else wrap(x) for name, x in arrays.items()}
    return [x if x is None else wrap(x) for x in arrays]


def save(fname: str | os.PathLike[str], data: Any) -> None:
    """An array, a list of them, or a dict of them by name, in MXNet's format."""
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
