"""Threads, processes and the kernel cache."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_bits, output_of, random_array, start_python

import rowsparse as rs

WORK = """
import numpy as np, rowsparse as rs
def work():
    x = rs.RowSparseArray(np.ones((40_000, 16), "float32"), np.arange(40_000) // 2, (10**9, 16))
    return int(rs.square_sum(x))
"""
ANSWER = str(20_000 * 16 * 4)


def workload(rng):
    arrays = [random_array(rng, (30_000, 24), "row_sparse", "float32") for _ in range(4)]
    x, ids = arrays[0], (rng.random(50_000) ** 8 * 30_000).astype(int)
    table, batch = x.todense(), random_array(rng, (300, 30_000), "csr", "float32", 0.005)

    def results():
        yield from (rs.square_sum(x, axis) for axis in (None, 0, 1))
        yield from (rs.add_n(arrays), rs.multi_sum_sq(arrays), batch.T @ (batch @ table))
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
    code = f"""{WORK}
import multiprocessing
rs.set_num_threads(2)
{before}
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.apply(work), work())
"""
    assert output_of(start_python(code)).split() == [ANSWER] * 2


def start_with_cache(folder, extra=""):
    return start_python(
        f"{WORK}print(work()){extra}", os.environ | {"ROWSPARSE_CACHE_DIR": str(folder)}
    )


def test_a_cache_that_is_cold_shared_warm_and_damaged(tmp_path):
    assert [output_of(p) for p in [start_with_cache(tmp_path) for _ in range(3)]] == [ANSWER] * 3
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert files
    assert not any(path.suffix for path in files)

    imported = (
        "\nimport sys; print(*{'torch', 'scipy.sparse', 'numba', 'ml_dtypes'} & set(sys.modules))"
    )
    assert output_of(start_with_cache(tmp_path, imported)) == ANSWER

    for k, (path, code) in enumerate(files.items()):
        path.write_bytes([b"", code[:100], code[:-200] + bytes(200)][k % 3])
    assert output_of(start_with_cache(tmp_path)) == ANSWER
    assert all(path.stat().st_size > 100 for path in files)


def test_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert output_of(start_with_cache(tmp_path / "file" / "cache")) == ANSWER


def test_omp_num_threads_is_honoured():
    code = "import rowsparse; print(rowsparse.get_num_threads())"
    assert output_of(start_python(code, os.environ | {"OMP_NUM_THREADS": "1"})) == "1"


@pytest.mark.parametrize(
    "x",
    [
        "rs.zeros(2, 'bfloat16')",
        "np.ones(2, __import__('ml_dtypes').bfloat16)",
        f"rs.load({os.path.dirname(__file__) + '/files/version-1.safetensors'!r})['rows']",
    ],
    ids=["name", "array", "file"],
)
def test_bfloat16_enters_a_fresh_process(x):
    assert output_of(start_python(f"{WORK}print(rs.sqrt({x}).dtype)")) == "bfloat16"


def test_use_backend():
    with rs.use_backend("numba"):
        assert rs.square_sum(np.ones(3)) == 3
    with pytest.raises(ValueError, match="opencl"), rs.use_backend("opencl"):
        pass


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    x = np.ones((1 << 16, 16), np.float32)
    first = rs.negative(x)
    place, view = first.ctypes.data, first.reshape(-1)[5:].view(np.int32).T
    del first
    second = rs.square(x)
    assert second.ctypes.data != place
    assert (view.view(np.float32) == -1).all()
    del view
    assert rs.square(x).ctypes.data == place


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("width", [1, 16, 17, 48, 272])
def test_results_too_large_for_the_cache(width, dtype, rng):
    height = (25 << 20) // (width * np.dtype(dtype).itemsize) + 3
    x = rng.integers(5, size=(height, width), dtype=np.int8).astype(dtype)
    column, expected = x[:, :1].copy(), x.astype("f4") * x[:, :1]
    shifted = rs.zeros(x.size + 1, dtype, "dense")[1:].reshape(x.shape)
    for out in (None, shifted):
        assert (rs.multiply(x, column, out=out) == expected).all()
    assert (rs.embedding(x, np.arange(height)) == x).all()
