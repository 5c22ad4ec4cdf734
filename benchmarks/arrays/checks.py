"""Compares the sides' results, and measures and limits their memory."""

import ctypes
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import rowsparse as rs
from arrays.operands import Rows
from rowsparse.backends.cpu import recycling

_SPARSE = (rs.CSRArray, rs.RowSparseArray)
_ROOM = 3 << 29  # bytes that a case may allocate
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def _numpy(x: Any) -> np.ndarray:
    return x.detach().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def _plain(x: Any) -> Any:
    """Convert any side's array to a NumPy array, a SciPy matrix or `Rows`."""
    if isinstance(x, torch.Tensor) and x.layout == torch.sparse_coo:
        x = x.detach().coalesce()
        return Rows(x.values().numpy(), x.indices()[0].numpy())
    if isinstance(x, torch.Tensor) and x.layout == torch.sparse_csr:
        parts = x.values(), x.col_indices(), x.crow_indices()
        return sp.csr_array(tuple(map(_numpy, parts)), x.shape)
    if isinstance(x, rs.CSRArray):
        return sp.csr_array(tuple(map(_numpy, (x.data, x.indices, x.indptr))), x.shape)
    if isinstance(x, rs.RowSparseArray | Rows):
        return Rows(_numpy(x.data), _numpy(x.indices))
    if type(x) is not torch.Tensor and isinstance(x, torch.Tensor):  # a row-sparse gradient
        return _plain(rs.asarray(x))
    return sp.csr_array(x) if sp.issparse(x) else _numpy(x)


def _dense(x: Any, height: int) -> np.ndarray:
    if isinstance(x, Rows):
        dense = np.zeros((height, *x.data.shape[1:]), x.data.dtype)
        dense[x.indices] = x.data
        return dense
    return x.toarray() if sp.issparse(x) else x


def _aligned(ours: Any, theirs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return both results' values at the same places, without making both dense if both are not."""
    a, b = _plain(ours), _plain(theirs)
    shape = np.shape(a) if isinstance(a, np.ndarray) else tuple(ours.shape)
    if isinstance(ours, _SPARSE) and isinstance(b, np.ndarray) and b.shape != shape:
        return a.data, b  # the peer has computed only the stored values
    if isinstance(a, Rows) and isinstance(b, Rows):
        if np.array_equal(a.indices, b.indices):
            return a.data, b.data
        ids = np.union1d(a.indices, b.indices)
        return tuple(_dense(Rows(x, ids.searchsorted(i)), len(ids)) for x, i in (a, b))
    if sp.issparse(a) and sp.issparse(b) and a.shape == b.shape:
        if np.array_equal(a.indptr, b.indptr) and np.array_equal(a.indices, b.indices):
            return a.data, b.data
        both = (a.astype("float64") + 1j * b.astype("float64")).data
        return both.real.astype(a.dtype), both.imag.astype(b.dtype)
    return tuple(_dense(x, shape[0] if shape else 1) for x in (a, b))


def agree(ours: Any, theirs: Any) -> bool:
    """Say whether two results have the same values, up to the rounding of long sums."""
    if ours is None or theirs is None:
        return ours is theirs
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    a, b = _aligned(ours, theirs)
    if a.shape != b.shape or np.array_equal(a, b):
        return a.shape == b.shape
    if b.dtype.kind != "f":
        return False
    tolerance = 1e-9 if a.itemsize == b.itemsize == 8 else 2e-3
    sizes = np.abs(b)
    typical = sizes.mean(where=np.isfinite(b) & (b != 0), dtype="float64")
    return bool(((np.abs(a - b) <= tolerance * (sizes + typical)) | (a == b)).all())


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(call: Callable[[], Any]) -> float:
    """Return how far a call raises the resident memory, or NaN if the system cannot tell.

    Unlike `tracemalloc`, this sees PyTorch's and SciPy's native buffers and mapped memory. Freed
    blocks are first given back, ours and the C library's, since reusing them would hide the cost.
    """
    if not hasattr(_LIBC, "malloc_trim"):
        return math.nan
    recycling.idle.clear()
    _LIBC.malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the process's high-water mark
    except OSError:
        return math.nan
    before = _status("VmRSS")
    result = call()
    peak = _status("VmHWM")
    del result
    return max(peak - before, 0)


@contextmanager
def limited_memory() -> Iterator[None]:
    """On Linux, make a needlessly dense result raise `MemoryError` before it fills the machine."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _status("VmData") + _ROOM
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
