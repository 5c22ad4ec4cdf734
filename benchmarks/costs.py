"""Start-up time, memory, and how time grows with the stored rows."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import seconds
from inputs import WIDTH, uniform_rows, values

import rowsparse as rs
import rowsparse.mxnet as mx
from rowsparse.backends.cpu import recycling

_START = "import rowsparse as rs\nx = rs.RowSparseArray([[1.0], [2.0]], [0, 2], (4, 1))\n"
_CALLS = ["rs.square_sum(x, 1)", "rs.add_n([x, x * 2, rs.zeros(x.shape)])", "rs.tanh(x)"]


def start_up() -> Iterator[list[str]]:
    def timed(call: str, cache: str) -> float:
        start = time.perf_counter()
        env = {**os.environ, "ROWSPARSE_CACHE_DIR": cache}
        subprocess.run([sys.executable, "-c", _START + call], env=env, check=True)
        return time.perf_counter() - start

    cold, warm = [], []
    for call in _CALLS:
        with tempfile.TemporaryDirectory() as cache:
            cold.append(timed(call, cache))
            warm.append(min(timed(call, cache) for _ in range(3)))
    what = "Python, the import and a first result; slowest of `square_sum`, `add_n`, `tanh`"
    yield [f"{what}; warm cache", f"{max(warm):.2f} s"]
    yield [f"{what}; cold cache", f"{max(cold):.2f} s"]


def peak(f: Callable[[], Any]) -> int:
    f()
    recycling.idle.clear()  # so that every block is counted
    tracemalloc.start()
    f()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def sparse(count: int, height: int) -> rs.RowSparseArray:
    return rs.RowSparseArray(values(count, WIDTH), uniform_rows(count, height), (height, WIDTH))


def memory() -> Iterator[list[str]]:
    def gradient_of_sum(height: int) -> int:
        arrays = [sparse(10_000, height) for _ in range(3)]
        return peak(lambda: rs.grad(lambda xs: rs.square_sum(rs.add_n(xs)))(arrays))

    ratio = gradient_of_sum(2**40) / gradient_of_sum(2**20)
    yield ["Peak memory of `grad` through `add_n`, 2^40 rows over 2^20", f"{ratio:.2f}"]
    x, fused = sparse(200_000, 2**21), rs.fuse(lambda x: rs.sum(rs.abs(x) * x, axis=0))
    share = peak(lambda: fused(x)) / x.nbytes
    yield ["Peak memory of a fused reduction over its input's", f"{share:.3f}"]


def growth() -> Iterator[list[str]]:
    few, many = ([sparse(n, 20_000_000) for _ in range(3)] for n in (200_000, 2_000_000))
    for name, f in [
        ("square_sum", lambda xs: [rs.square_sum(x, 1, keepdims=True) for x in xs]),
        ("scatter_plus_scalar", lambda xs: [rs.scatter_plus_scalar(x, 1) for x in xs]),
        ("add_n", rs.add_n),
    ]:
        ratio = np.divide(*seconds([lambda f=f: f(many), lambda f=f: f(few)], rounds=21))
        yield [
            f"Time of `{name}`, 3 x 2,000,000 rows over 3 x 200,000",
            f"{ratio:.1f}",
        ]


def wrapper() -> Iterator[list[str]]:
    x = sparse(20, 1000)
    wrapped = mx.nd.array(x)
    theirs, ours = seconds(
        [lambda: mx.nd._internal._square_sum(wrapped, axis=1), lambda: rs.square_sum(x, axis=1)]
    )
    yield ["What `rowsparse.mxnet` adds to a call", f"{(theirs - ours) * 1e6:.0f} µs"]


ALL = [start_up, memory, growth, wrapper]
