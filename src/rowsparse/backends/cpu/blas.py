"""Calls NumPy's matrix product, and notes for how long its threads then keep the cores busy.

After a product on several threads, those of OpenBLAS spin for a tenth of a second. A kernel that
starts OpenMP's threads meanwhile waits a few milliseconds for a core, and so does the next product.
A short kernel therefore ends sooner on the calling thread alone. PyTorch's own operators would wait
as well, so a large product of tensors is left to PyTorch, whose BLAS runs on OpenMP's threads.
"""

import contextvars
import os
import sys
import time
from functools import cache

import numpy as np

from rowsparse.backends.cpu import threads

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


def _needs_threads(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether BLAS is likely to share the product of each pair of matrices among threads."""
    height, width = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    return a.dtype.kind == "f" and height * a.shape[-1] * width >= _THREADED_FROM


def _views_tensor(x: object, tensor: type) -> bool:
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, tensor)


def _by_pytorch(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """Return PyTorch's product if an operand views a tensor and both can be viewed as tensors."""
    torch = sys.modules.get("torch")
    if not (torch and any(_views_tensor(x, torch.Tensor) for x in (a, b)) and threads.team_size()):
        return None
    if not all(x.flags.behaved and min(x.strides) >= 0 for x in (a, b)):
        return None
    with torch.autocast("cpu", enabled=False):
        product: np.ndarray = torch.matmul(torch.from_numpy(a), torch.from_numpy(b)).numpy()
    return product


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` as an array, with no warning about overflow. Both have one element type."""
    global _busy_until
    is_threaded = a.size * b.size >= _THREADED_FROM and _needs_threads(a, b)
    if is_threaded and (product := _by_pytorch(a, b)) is not None:
        return product
    result: np.ndarray = _WITHOUT_WARNINGS.copy().run(np.matmul, a, b)
    if is_threaded and _has_spinning_threads():
        _busy_until = time.monotonic() + _SPIN_SECONDS
    return result if result.ndim else np.asarray(result)
