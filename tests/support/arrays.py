"""Random arrays, and comparisons that also check the sparse arrays' invariant."""

import contextlib
import subprocess
import sys
import textwrap
import tracemalloc
import warnings

import ml_dtypes
import numpy as np

import rowsparse as rs
from rowsparse.backends.cpu import recycling

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BF16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
STORAGES = ["dense", "row_sparse", "csr"]
TOLERANCE = dict(zip(FLOATS, [1e-2, 4e-2, 1e-5, 1e-12], strict=True))


def stype(x):
    return getattr(x, "stype", "dense")


def dense(x):
    """The dense values, worked out without rowsparse's own conversion."""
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
    """Where `x` stores a value."""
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
    """A row-sparse array from a dict of rows."""
    data = np.array(list(stored_rows.values()), dtype)
    return rs.RowSparseArray(data, list(stored_rows), shape)


def assert_close(actual, expected, storage=None, dtype=None, tolerance=None):
    if storage is not None:
        assert stype(actual) == storage
    if dtype is not None:
        assert actual.dtype == dtype
    actual, expected = dense(actual), dense(expected)
    assert actual.shape == expected.shape
    if actual.dtype in FLOATS:
        limit = tolerance or TOLERANCE[actual.dtype]
        np.testing.assert_allclose(wide(actual), wide(expected), rtol=limit, atol=limit)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_same_bits(a, b):
    assert (stype(a), a.dtype, a.shape) == (stype(b), b.dtype, b.shape)
    assert dense(a).tobytes() == dense(b).tobytes()
    np.testing.assert_array_equal(stored(a), stored(b))


@contextlib.contextmanager
def fallbacks():
    """Allows fallbacks, and yields the list of their warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rs.StorageFallbackWarning)
        yield caught


def peak_bytes(f):
    """The most memory that a second call of `f` holds at once."""
    f()
    recycling.idle.clear()
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def start_python(code, env=None):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        out, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()


def to_torch(x, device="cpu"):
    """A copy of a dense or sparse array, on tensors."""
    import torch

    if stype(x) == "dense":
        x = np.array(x)
        return (
            torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)).to(device)
        )
    kind = rs.CSRArray if x.stype == "csr" else rs.RowSparseArray
    parts = (x.data, x.indices, x.indptr) if x.stype == "csr" else (x.data, x.indices)
    return kind(*(to_torch(part, device) for part in parts), x.shape)


def to_numpy(x):
    """The way back."""
    import torch

    if stype(x) == "dense":
        assert isinstance(x, torch.Tensor)
        x, dtype = x.detach().to_dense().cpu(), np.dtype(str(x.dtype).removeprefix("torch."))
        return x.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype).copy()
    kind = rs.CSRArray if x.stype == "csr" else rs.RowSparseArray
    parts = (x.data, x.indices, x.indptr) if x.stype == "csr" else (x.data, x.indices)
    return kind(*map(to_numpy, parts), x.shape)
