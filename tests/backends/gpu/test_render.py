"""Tests that the rendered Triton kernels match the CPU backend and compile for an H100."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.backends.gpu import tiling
from tests.support.arrays import random_array
from tests.support.assertions import assert_close
from tests.support.embeddings import is_behind
from tests.support.processes import output_of, start_python
from tests.support.staging import free_interpreter_views
from tests.support.tensors import to_numpy, to_torch

pytestmark = pytest.mark.triton


def on_both(f, device, *args):
    """Check that `f` gives the same results on `device` as on the CPU backend."""
    with rs.use_backend("numba"):
        expected = f(*args)
    found = f(*(to_torch(x, device) for x in args))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.device == device
        assert_close(to_numpy(ours), theirs, getattr(theirs, "stype", "dense"), theirs.dtype)
    return found


def bags(table, ids, offsets, weights):
    results = []
    for mode, extra in (("sum", [weights]), ("mean", []), ("max", [])):
        out, pullback = rs.vjp(
            lambda t, *w, mode=mode: rs.embedding_bag(t, ids, offsets, mode, *w), table, *extra
        )
        results += [out, *pullback(out)]
    return results


@rs.fuse
def formulas(x, d):
    centred = x * d - rs.mean(x * d, 1, True) * x
    return centred, rs.sum(centred, 0), rs.norm(centred, np.inf), rs.sum(rs.norm(x, 3, 1))


def merges(x, y, c):
    return x + y, x * y, rs.add_n([x, y, x]), c + rs.asarray(y, "csr"), c.T @ y, rs.sum(c, 0)


def functions(x):
    y = rs.sin(x) * rs.softplus(x) / rs.sqrt(rs.abs(x) + 1) + rs.trunc(x) * rs.tanh(x)
    return y, x.astype("int8"), rs.multi_sum_sq([x, y]), rs.scatter_elemwise_div(x.astype("i4"), 2)


def workload(device, rng, width, dtype="float32"):
    x, y, c, d = (
        random_array(rng, (9, width), kind, dtype)
        for kind in ("row_sparse", "row_sparse", "csr", "dense")
    )
    ids = rng.permutation(np.r_[np.full(64, 4), rng.integers(9, size=6)])
    on_both(bags, device, d, ids, np.array([0, 1, 1, 67]), rng.random(70).astype(dtype))
    on_both(formulas, device, x, d)
    if width < 100:
        on_both(merges, device, x, y, c)
    on_both(rs.fuse(functions), device, d)


@pytest.mark.parametrize("width", [1, 5, 64, 1100])
def test_long_segments_and_wide_rows(width, device, rng):
    workload(device, rng, width, "float64")


@pytest.mark.parametrize("width", [1, 8, 1104])
def test_the_kernels_for_large_arrays(width, device, rng, monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", 0)
    workload(device, rng, width, "float64")
    on_both(formulas, device, *(random_array(rng, (16, width)) for _ in range(2)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="takes too long in the interpreter")
@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (64, "float32"), (48, "float16")])
def test_arrays_that_fill_the_device(width, dtype, device, rng):
    shape = (40_000_000 // max(width, 16), width)
    x, y, d = (random_array(rng, shape, kind, dtype) for kind in (*["row_sparse"] * 2, "dense"))
    ids = (shape[0] * rng.random(1_200_000) ** 8).astype(np.int64)
    offsets = np.r_[0, np.sort(rng.integers(50_000, len(ids), size=30_000))]

    def work(x, y, d, ids, offsets):
        pooled, pullback = rs.vjp(lambda t: rs.embedding_bag(t, ids, offsets, "mean"), d)
        means = rs.mean(d, 0), rs.mean(x * d), rs.square_sum(x, 1), rs.multi_sum_sq([x, d])
        return pooled, *pullback(pooled), rs.add_n([x, y, x]), x * 2, *means

    on_both(work, device, x, y, d, ids, offsets)


def test_offsets_beyond_2_to_the_31(device):
    shape = (2**21 + 1, 1024)
    table = torch.from_numpy(np.zeros(shape, np.uint8)).to(device)
    g = rs.RowSparseArray(torch.ones(1, 1024, dtype=torch.uint8, device=device), [2**21], shape)
    rs.row_update(lambda g, w: w + g)(g, table)
    assert table[-1].sum().item() == rs.sum(rs.embedding(table, [2**21, 0])).item() == 1024


def compile_for_sm_90(kernels, folder, must_not_spill):
    (folder / "kernels").write_bytes(pickle.dumps(set(kernels)))
    code = f"""
        from tests.support.gpu_compilation import compile_all
        compile_all({str(folder / "kernels")!r}, {must_not_spill})
    """
    return int(without_the_interpreter(code))


def test_every_family_of_operators_compiles_for_sm_90(device, rng, launches, tmp_path):
    for width, dtype in ((1, "float32"), (48, "bfloat16"), (1100, "float64")):
        workload(device, rng, width, dtype)
    assert compile_for_sm_90(launches, tmp_path, must_not_spill=False) > 50


# Closed forms, replay, updates of every row, and the widths and types that need most registers.
TRAINING = [
    ("AdamW", {}, 1, torch.float16),
    ("AdamW", {"betas": (0.9, 0.95)}, 64, torch.float32),
    ("RowwiseAdam", {}, 64, torch.bfloat16),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}, 1, torch.float16),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}, 64, torch.bfloat16),
    ("RMSprop", {"momentum": 0.5, "centered": True}, 64, torch.float32),
    ("SGD", {"momentum": 0.9}, 1, torch.float16),
    ("Adagrad", {}, 64, torch.float32),
    ("RowwiseAdagrad", {}, 64, torch.bfloat16),
    ("RowwiseAdagrad", {}, 5, torch.float64),
    ("Lamb", {"lazy": True}, 64, torch.float32),
    ("Lars", {"lr": 0.1, "lazy": True}, 64, torch.float32),
]


def test_training_kernels_compile_for_sm_90_without_spills(device, launches, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", 0)
    for name, options, width, dtype in TRAINING:
        place = {"dtype": dtype, "device": device}
        tables = [nn.EmbeddingBag(9, width, **place), nn.Embedding(9, width, max_norm=1, **place)]
        model = nn.Sequential(
            rst.EmbeddingCollection(tables, stack=True), nn.Linear(2 * width, 8, **place)
        )
        optimizer = getattr(rst.optim, name)(model.parameters(), **options)
        for k in range(2):
            optimizer.zero_grad()
            model(torch.tensor([[k, k]], device=device)).sum().backward()
            rst.clip_grad_norm_(model.parameters(), 1.0)
            free_interpreter_views()
            optimizer.step()
        assert is_behind(next(model.parameters())) == ("Adam" in name or name in ("RMSprop", "SGD"))
        optimizer.sync()
    assert compile_for_sm_90(launches, tmp_path, must_not_spill=True) > 50


def test_a_direct_launch_passes_what_tritons_launcher_does():
    code = "from tests.support.gpu_compilation import compare_launches; compare_launches()"
    assert without_the_interpreter(code) == "6"


def without_the_interpreter(code):
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return output_of(start_python(code, env))
