"""Tests that results are the same under any thread count, from any thread and after a fork."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.backends.cpu import batch, threads
from tests.support.arrays import random_array
from tests.support.assertions import assert_same_bits
from tests.support.processes import ANSWER, WORK, output_of, start_python


def workload(rng):
    arrays = [random_array(rng, (30_000, 24), "row_sparse", "float32") for _ in range(4)]
    x, ids = arrays[0], (rng.random(50_000) ** 8 * 30_000).astype(int)
    table, csr = x.todense(), random_array(rng, (300, 30_000), "csr", "float32", 0.005)

    def results():
        yield from (rs.square_sum(x, axis) for axis in (None, 0, 1))
        yield from (rs.add_n(arrays), rs.multi_sum_sq(arrays), csr.T @ (csr @ table))
        yield rs.grad(lambda t: rs.square_sum(rs.embedding_bag(t, ids, np.arange(0, 50_000, 7))))(
            table
        )
        w = table.astype("float16")
        rs.optim.Adam([w]).step([x])
        yield w

    return lambda: list(results())


def test_any_number_of_threads_gives_the_same_bits(rng):
    run = workload(rng)
    rs.set_num_threads(1)
    expected = run()
    for count in (2, 3, 7):
        rs.set_num_threads(count)
        for a, b in zip(run(), expected, strict=True):
            assert_same_bits(a, b)


def test_calls_from_several_threads(rng):
    run = workload(rng)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: run(), range(8))
    for other in others:
        for a, b in zip(other, first, strict=True):
            assert_same_bits(a, b)


@pytest.mark.parametrize("before", ["work()", "import torch; torch.ones(10**7).sum()"])
def test_a_forked_child(before):
    if "torch" in before:
        pytest.importorskip("torch")
    code = f"""{WORK}
import multiprocessing
from rowsparse.backends.cpu import batch
batch.PER_POOL_THREAD = batch.PER_THREAD
rs.set_num_threads(2)
{before}
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.apply(work), work())
"""
    assert output_of(start_python(code)).split() == [ANSWER] * 2


def test_the_pool_is_woken_only_for_work_that_pays_for_it(monkeypatch):
    counts, in_pool = [], threads._in_pool
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(threads, "_in_pool", lambda *args: counts.append(args[2]) or in_pool(*args))
    rs.set_num_threads(8)
    for size in (4 * batch.PER_THREAD, batch.PER_POOL_THREAD, 3 * batch.PER_POOL_THREAD):
        assert (rs.square(np.full((size // 64, 64), 2, "float32")) == 4).all()
    assert counts == [3]


def test_omp_num_threads_is_honoured():
    code = "import rowsparse; print(rowsparse.get_num_threads())"
    assert output_of(start_python(code, os.environ | {"OMP_NUM_THREADS": "1"})) == "1"


def test_no_thread_is_started_again_beside_pytorchs():
    pytest.importorskip("torch")
    code = """
        import os, numpy as np, torch, rowsparse as rs
        torch.set_num_threads(16)
        rs.set_num_threads(16)
        x, y, seen = np.ones((4096, 64), "float32"), torch.ones(1 << 20), set()
        for _ in range(20):
            assert rs.square(x).all() and y.sin().all()
            seen.add(frozenset(os.listdir("/proc/self/task")))
        print(len(seen))
    """
    assert output_of(start_python(code)) == "1"


def test_bound_threads():
    pytest.importorskip("torch")
    code = "import torch, rowsparse as rs; print(rs.get_num_threads() - torch.get_num_threads())"
    assert output_of(start_python(code, os.environ | {"OMP_PROC_BIND": "close"})) == "0"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        (
            "5:pids:/\n2:cpu,cpuacct:/a",
            {"cpu/cpu.cfs_quota_us": "5", "cpu/cpu.cfs_period_us": "9"},
            1,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
    ids=["container", "parent", "version 1", "none"],
)
def test_a_cpu_quota_on_64_cores(cgroup, files, expected):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    code = f"""
        import os, pathlib, numpy
        files, read = {files | {"/proc/self/cgroup": cgroup}!r}, pathlib.Path.read_text
        pathlib.Path.read_text = lambda path, *args: (
            files.get(str(path), "") if "cgroup" in path.parts else read(path, *args)
        )
        os.sched_getaffinity = lambda _: range(64)
        os.environ.pop("OMP_NUM_THREADS", None)
        import rowsparse
        print(rowsparse.get_num_threads())
    """
    assert output_of(start_python(code)) == str(expected)


def test_a_python_without_madv_free_and_a_disabled_jit(tmp_path):
    code = """
        import mmap, sys
        vars(mmap).pop("MADV_FREE", None)
        sys.unraisablehook = sys.excepthook = lambda *error: print(error)
        import numpy as np, rowsparse as rs
        rs.square(np.ones(1 << 24))
        print((rs.RowSparseArray([1.0], [0], 3) + rs.RowSparseArray([1.0], [2], 3)).indices)
    """
    env = os.environ | {"NUMBA_DISABLE_JIT": "1", "ROWSPARSE_CACHE_DIR": str(tmp_path)}
    assert output_of(start_python(code, env)) == "[0 2]"
