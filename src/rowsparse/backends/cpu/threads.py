"""The one module that decides when and how kernels run in parallel.

A kernel is `void kernel(int64 *block)`. Any number of threads may call it with the same block:
each claims tasks from a counter in the block until none is left.
"""

import contextlib
import ctypes
import operator
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from rowsparse.backends.interrupts import without_ctrl_c

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags


def _quotas() -> Iterator[int]:
    """Yield, as numbers of cores, the CPU quotas of the process's cgroup and of those above it."""
    lines = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:  # version 2
            root, names = Path("/sys/fs/cgroup"), ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = Path("/sys/fs/cgroup/cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in (own := Path(path.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max", or -1, or no file.
                words = " ".join((root / folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield -(-quota // period)


def _default_count() -> int:
    """Return the cores that the process may use, or its quota or `OMP_NUM_THREADS` if lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if "torch" in sys.modules and os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES"}:
        cores = os.cpu_count()  # OpenMP has bound this thread to one, and PyTorch knows the rest.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    quotas = _quotas() if sys.platform == "linux" else ()
    return min(filter(None, [cores or 1, *quotas, asked.isdecimal() and int(asked)]))


_DEFAULT = _default_count()
_count: int | None = None
_forked = False


def get_num_threads() -> int:
    """Return the largest number of CPU threads that one operator uses.

    Returns:
        The number given to `set_num_threads`. By default it is the number of cores that the process
        may run on, or the lowest of its CPU quota, `OMP_NUM_THREADS` and PyTorch's limit.

    Example:
        >>> import rowsparse as rs
        >>> rs.get_num_threads() >= 1
        True
    """
    if _count is None and (torch := sys.modules.get("torch")):
        return min(_DEFAULT, torch.get_num_threads())
    return _count or _DEFAULT


def set_num_threads(n: int) -> None:
    """Let each operator use up to `n` CPU threads.

    Results are the same, bit for bit, for any `n`. The default is the number of cores that the
    process may run on, or the lowest of its CPU quota, `OMP_NUM_THREADS` and PyTorch's limit.

    Args:
        n: The number of threads, from 1 to 1024.

    Raises:
        TypeError: If `n` is not an integer.
        ValueError: If `n` is out of range.

    Example:
        >>> import rowsparse as rs
        >>> before = rs.get_num_threads()
        >>> rs.set_num_threads(2)
        >>> rs.get_num_threads()
        2
        >>> rs.set_num_threads(before)
    """
    global _count
    if not hasattr(n, "__index__") or isinstance(n, bool):
        raise TypeError(f"n must be an integer, not {n!r}")
    if not 1 <= n <= 1024:
        raise ValueError(f"n must be between 1 and 1024, not {n}")
    _count = operator.index(n)


@cache
def _openmp() -> ctypes.CDLL | None:
    """Return the GNU OpenMP library, or None where it is missing or unsafe.

    It starts threads in a microsecond and shares them with PyTorch, so the two never fight over
    cores. But it hangs in a forked child, even one that imports rowsparse only after the fork.
    """
    if sys.platform != "linux" or _forked:
        return None
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL("libgomp.so.1")
    except OSError:
        return None
    library.GOMP_parallel_start.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint]
    library.GOMP_parallel.argtypes = [*library.GOMP_parallel_start.argtypes, ctypes.c_uint]
    library.GOMP_parallel.restype = None
    return None if flags & _FORKED_WITHOUT_EXEC else library


def team_size() -> int:
    """Return how many OpenMP threads to start, even if fewer have work, or 0 without OpenMP.

    libgomp ends its surplus threads whenever a smaller team starts. PyTorch shares those threads,
    so a team smaller than PyTorch's would have them ended and created again at every step.
    """
    return counts()[1]


def counts() -> tuple[int, int]:
    """Return `get_num_threads()` and `team_size()`, in less time than the two calls take."""
    shared = torch.get_num_threads() if (torch := sys.modules.get("torch")) else 0
    own = _count or min(_DEFAULT, shared or _DEFAULT)
    return own, max(own, shared) if _openmp() else 0


def start() -> int:
    """Return the address of OpenMP's function that runs a kernel on a team, or 0 without OpenMP."""
    openmp = _openmp()
    return (ctypes.cast(openmp.GOMP_parallel, ctypes.c_void_p).value or 0) if openmp else 0


@cache
def _pool() -> ThreadPoolExecutor:
    """Return the thread pool that runs kernels where OpenMP cannot."""
    return ThreadPoolExecutor(1024, "rowsparse")  # threads start only when none is idle


_overlapped_work: ContextVar[list[Callable[[], object]] | None] = ContextVar(
    "overlapped_work", default=None
)


def overlap(main: Callable[[], T], serial_work: Callable[[], object]) -> T:
    """Return `main()`, doing `serial_work` in this thread while the others start on its kernel.

    If `main` runs no kernel in parallel, the work is done after it.
    """
    waiting = [serial_work]
    try:
        _overlapped_work.set(waiting)
        result = main()
        if waiting:
            waiting.pop()()
    except BaseException:
        waiting.clear()
        raise
    return result


def in_parallel(kernel: Callable[[bytes], None], block: bytes, threads: int) -> None:
    """Call `kernel(block)` on `threads` threads, this one included, and wait for them.

    Once any task has begun, all are finished, even if an exception arrives.
    """
    if threads == 1:
        return kernel(block)
    openmp, waiting = _openmp(), _overlapped_work.get()
    if openmp is None:
        return without_ctrl_c(partial(_in_pool, kernel, block, threads))
    if not waiting:
        return openmp.GOMP_parallel(kernel, block, threads, 0)
    level = openmp.omp_get_level()

    def finish() -> None:
        kernel(block)
        if openmp.omp_get_level() > level:
            openmp.GOMP_parallel_end()

    try:
        openmp.GOMP_parallel_start(kernel, block, threads)
        waiting.pop()()
        finish()
    except BaseException:
        finish()
        raise


def _in_pool(kernel: Callable[[bytes], None], block: bytes, threads: int) -> None:
    """Call `kernel(block)` on this thread and on Python's thread pool, where OpenMP is unusable."""
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at interpreter exit
            for _ in range(threads - 1):
                helpers.append(_pool().submit(kernel, block))
        if waiting := _overlapped_work.get():
            waiting.pop()()
    finally:  # wait for the other threads, which write to arrays that our caller may free
        kernel(block)
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def in_python_threads(work: Callable[[int], None], tasks: int) -> None:
    """Call `work` with each number below `tasks`, side by side while those release the GIL."""
    helpers = {}
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at interpreter exit
            for task in range(1, tasks):
                helpers[task] = _pool().submit(work, task)
        for task in range(tasks):
            if task not in helpers or helpers[task].cancel():
                work(task)
            else:
                helpers[task].result()
    finally:
        for helper in helpers.values():
            if not helper.cancel():
                helper.exception()


def _after_fork() -> None:
    """Make a forked child forget its parent's threads, which it does not have."""
    global _forked
    _forked = True
    _openmp.cache_clear()
    _pool.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
