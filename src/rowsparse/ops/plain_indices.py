"""Checks the positions along one axis, and takes the usual indices straight to their kernels."""

import operator
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, INT64
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import operand
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.entries import (
    Positions,
    dense_column,
    dense_row,
    element,
    submatrix,
    take_entries,
    take_rows,
)

_INTEGERS = {int, np.int32, np.int64}  # the usual types of an index, for a quick test
_BOUNDS = {*_INTEGERS, type(None)}


def out_of_range(index: object, axis: int, size: int) -> IndexError:
    return IndexError(f"the index {index} is out of range for axis {axis} of size {size}")


def checked_ids(given: DenseArray, axis: int, size: int) -> DenseArray:
    """Return a copy of indices into an axis as contiguous int64, counting negative ones back."""
    ids, device = given.astype(INT64, order="C"), backend()
    if not operator.index(device.promise(device.outside(ids, size))):
        return ids
    ids = ids.reshape((-1,))
    wrong = (ids < (0 if given.dtype.kind == "u" else -size)) | (ids > size - 1)
    if wrong.any():
        raise out_of_range(given.reshape((-1,))[wrong][0], axis, size)
    return (ids + (ids < 0) * size).reshape(given.shape)


def tidy(span: range) -> range:
    """Return a range in which fewer than two positions have a step of 1, and none start at 0."""
    return span if len(span) > 1 else range(span.start, span.start + 1) if span else range(0)


def _plain_positions(k: Any, axis: int, size: int) -> int | Positions | None:
    """Return what an integer, a slice of integers, or a vector of ids or bools picks, or None."""
    kind = type(k)
    if kind is slice:
        is_plain = {type(k.start), type(k.stop), type(k.step)} <= _BOUNDS
        return tidy(range(size)[k]) if is_plain else None
    if kind is np.ndarray and k.ndim == 1 and k.dtype.kind == "i":
        return checked_ids(k, axis, size)
    if kind is np.ndarray and k.shape == (size,) and k.dtype == BOOL:
        return k.nonzero()[0]
    return int(k) % size if kind in _INTEGERS and -size <= k < size else None


@public
def index_at_once(x: Any, key: Any) -> Array | None:
    """Return `x[key]` for the usual indices of an untraced sparse array on the CPU, or else None.

    These go straight to a kernel, which often takes less time than taking a general index apart.
    """
    if type(x) is not RowSparseArray and type(x) is not CSRArray:
        x = operand(x, "x")
    if backend() is not CPU or isinstance(x, Tracer):
        return None
    shape = x._type.shape
    if type(key) is tuple:
        if not len(key) == 2 == len(shape) or key[0] is None or key[0] is Ellipsis:
            return None
        rows, columns = _plain_positions(key[0], 0, shape[0]), _plain_positions(key[1], 1, shape[1])
    else:
        rows, columns = _plain_positions(key, 0, shape[0]), range(shape[1] if shape[1:] else 0)
    if rows is None or columns is None:
        return None
    if type(x) is not TransposedCSR:
        return _by_kernel(x, rows, columns)
    part = _by_kernel(x.source, columns, rows) if type(x.source) is CSRArray else None
    return TransposedCSR(part, True) if type(part) is CSRArray else part


def _by_kernel(x: Any, rows: int | Positions, columns: int | Positions) -> Array | None:
    """Return `x[rows, columns]` if a single kernel computes it, and otherwise None."""
    shape = x._type.shape
    all_rows = type(rows) is range and rows == range(shape[0])
    if type(columns) is range and (len(shape) == 1 or columns == range(shape[1])):
        return (
            dense_row(x, rows)
            if isinstance(rows, int)
            else None
            if all_rows
            else take_rows(x, rows)
        )
    if isinstance(rows, int):
        return element(x, rows, columns) if isinstance(columns, int) else None
    if type(rows) is np.ndarray and type(columns) is np.ndarray:
        return take_entries(x, (rows, columns)) if rows.shape == columns.shape else None
    if type(x) is CSRArray:
        if isinstance(columns, int):
            return dense_column(x, columns) if all_rows else None
        return submatrix(x, rows, columns)
    if not (all_rows and isinstance(columns, int | range)):
        return None
    if isinstance(columns, range):
        stop = columns.stop if columns.stop >= 0 else None
        return row_sparse(x._data[:, columns.start : stop : columns.step], x._pattern, shape[0])
    return row_sparse(x._data[:, columns], x._pattern, shape[0])
