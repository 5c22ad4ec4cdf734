"""Tests that results stay right without what macOS, Windows or an old processor lacks."""

import pytest

from tests.support.processes import output_of, start_python

# Each of these runs in a new process, after NumPy is imported and before rowsparse is.
NO_OPENMP = """
import ctypes
load = ctypes._dlopen
ctypes._dlopen = lambda name, *args: load(name and name.replace("gomp", "absent"), *args)
"""
NO_LINUX = """
import concurrent.futures.thread, mmap, os, sys
import llvmlite.binding, ml_dtypes, numba, platformdirs, safetensors.numpy, scipy.sparse

def refuse(event, args):
    if event == "open" and str(args[0]).startswith("/proc"):
        raise AssertionError(args)
    if event == "open" and str(args[0]).startswith("/sys"):
        raise FileNotFoundError(args[0])
    if event.startswith("ctypes.dl") and {"madvise", "libgomp.so.1"} & set(args):
        raise AssertionError(args)

sys.addaudithook(refuse)
sys.platform = "darwin"
del os.sched_getaffinity, mmap.MADV_NOHUGEPAGE, mmap.MADV_HUGEPAGE
"""
NO_POSIX = f"""{NO_LINUX}
sys.platform = "win32"
del os.fork, os.register_at_fork, os.sysconf, mmap.MAP_PRIVATE
for name in [name for name in vars(mmap) if name.startswith("MADV")]:
    delattr(mmap, name)
"""
# The first x86-64 processors had SSE2 and no more, and LLVM cannot tell the features of some.
NO_FEATURES = """
import llvmlite.binding as llvm

def unknown():
    raise RuntimeError("failed to get host cpu features")

llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "generic", unknown
"""

WORK = """
import sys
import rowsparse as rs
from rowsparse.backends.cpu import batch

batch.PER_POOL_THREAD = batch.PER_THREAD  # so that these small arrays reach the pool
sys.unraisablehook = lambda error: print(error)
rs.set_num_threads(3)
rng = np.random.default_rng(0)
table, ids = rng.standard_normal((70_000, 20), "float32"), rng.integers(70_000, size=30_000)
rs.save(path, {"table": table})
mapped = rs.load(path, mmap=True)["table"]
g = rs.grad(lambda w: rs.sum(rs.floor(w[ids]) * w[ids] + rs.tanh(w[ids])))(mapped)
expected = np.bincount(ids, minlength=70_000)[:, None] * (np.floor(table) + np.cosh(table) ** -2)
np.testing.assert_allclose(g.todense(), expected, atol=1e-5)
rs.optim.Adagrad([mapped], lr=0.5, eps=0.1).step([g])
np.testing.assert_allclose(mapped, table - 0.5 * expected / (abs(expected) + 0.1), atol=1e-4)
assert (rs.load(path)["table"] == table).all()
assert rs.square(np.ones(1 << 24, "float32")).all()

# Every float16, the ties between them, and the float32 values on both sides of each.
halves = np.arange(1 << 16, dtype="uint16").view("float16")
with np.errstate(all="ignore"):
    exact = halves.astype("float32")
    ties = np.r_[exact[1:] / 2 + exact[:-1] / 2, np.float32([65520, -65520, 1e30, 1e-40])]
    singles = np.r_[exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    for x, dtype in ((halves, "float32"), (singles, "float16")):
        ours, theirs = rs.fuse(lambda x: x.astype(dtype))(x), x.astype(dtype)
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(x)].all()
x = table[:100].astype("float16")
np.testing.assert_array_equal(rs.multiply(x, x[::-1]), x * x[::-1])
print("right")
"""


@pytest.mark.parametrize(
    "removal",
    [NO_OPENMP, NO_LINUX, NO_POSIX, NO_FEATURES],
    ids=["OpenMP", "Linux", "POSIX", "F16C and AVX"],
)
def test_results_are_right_without(removal, tmp_path):
    code = f"import numpy as np, numpy.testing\npath = {str(tmp_path / 'file')!r}\n{removal}{WORK}"
    assert output_of(start_python(code)) == "right"
