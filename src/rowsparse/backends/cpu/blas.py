"""Calls NumPy's matrix product, and notes for how long its threads then keep the cores busy.

After a product on several threads, those of OpenBLAS spin for a tenth of a second. A kernel that
starts OpenMP's threads meanwhile waits a few milliseconds for a core, and so does the next product.
A short kernel therefore ends sooner on the calling thread alone.
"""

import contextvars
import os
import time
from functools import cache

import numpy as np

WORTH_A_WAIT = 1 << 26  # elements, from which a kernel uses all threads even while those spin

_THREADED_FROM = 1 << 19  # multiplications in a product
_SPIN_SECONDS = 0.1

_busy_until = 0.0
# Running in a copy of this context takes a tenth of the time that entering `errstate` does.
with np.errstate(all="ignore"):
    _WITHOUT_WARNINGS = contextvars.copy_context()


@cache
def _has_spinning_threads() -> bool:
    """Return whether NumPy's BLAS is an OpenBLAS with several threads of its own."""
    blas = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {})
    asked = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    uses_openmp = "USE_OPENMP" in blas.get("openblas configuration", "").split()
    return "openblas" in blas.get("name", "") and asked != "1" and not uses_openmp


def is_spinning() -> bool:
    """Return whether the threads of the last product are likely to hold the other cores still."""
    return time.monotonic() < _busy_until


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` as an array, with no warning about overflow or invalid values."""
    global _busy_until
    product = _WITHOUT_WARNINGS.copy().run(np.matmul, a, b)
    if a.size * b.size >= _THREADED_FROM and a.dtype.kind == "f":
        height, width = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
        if height * a.shape[-1] * width >= _THREADED_FROM and _has_spinning_threads():
            _busy_until = time.monotonic() + _SPIN_SECONDS
    return product if product.ndim else np.asarray(product)
