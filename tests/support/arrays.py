"""Random and literal arrays, and their dense values computed without rowsparse."""

import ml_dtypes
import numpy as np

import rowsparse as rs

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BF16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
STORAGES = ["dense", "row_sparse", "csr"]

D, R, C = STORAGES


def stype(x):
    return getattr(x, "stype", "dense")


def dense(x):
    """Return the dense values of `x` without rowsparse's conversion, checking its indices."""
    if stype(x) == "dense":
        return np.asarray(x)
    out = np.zeros(x.shape, x.dtype)
    assert x.indices.dtype == np.int64
    if x.stype == "row_sparse":
        assert (np.diff(x.indices) > 0).all()
        out[x.indices] = x.data
    else:
        rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
        assert (np.diff(rows * x.shape[1] + x.indices) > 0).all()
        out[rows, x.indices] = x.data
    assert x.data.dtype == x.dtype
    assert (x.indices >= 0).all()
    return out


def wide(x):
    return dense(x).astype(np.float64)


def stored(x):
    """Return a mask of the positions at which `x` stores a value."""
    if stype(x) == "dense":
        return np.ones(np.shape(x), bool)
    parts = (x.indices, x.indptr) if x.stype == "csr" else (x.indices,)
    kind = rs.CSRArray if x.stype == "csr" else rs.RowSparseArray
    return dense(kind(np.ones(x.data.shape), *parts, x.shape)) != 0


def random_array(rng, shape, storage="dense", dtype="float64", density=0.5, low=-2.0):
    dtype = np.dtype(dtype)
    if dtype in FLOATS:
        values = rng.uniform(low, 2, shape).astype(dtype)
    else:
        values = rng.integers(0 if dtype.kind == "u" else int(low), 4, shape).astype(dtype)
    if storage == "row_sparse":
        rows = np.flatnonzero(rng.random(shape[0]) < density)
        return rs.RowSparseArray(values[rows], rows, shape)
    if storage == "csr":
        mask = rng.random(shape) < density
        return rs.CSRArray(values[mask], mask.nonzero()[1], [0, *mask.sum(1).cumsum()], shape)
    return np.asarray(values)


def rows(stored_rows, shape, dtype="float32"):
    """Build a row-sparse array from a dict that maps row indices to rows."""
    data = np.array(list(stored_rows.values()), dtype)
    return rs.RowSparseArray(data, list(stored_rows), shape)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x
