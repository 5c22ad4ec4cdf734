"""What is particular to tensors on a device, and to the Triton kernels."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch
from compiling import describe
from helpers import (
    assert_close,
    assert_same_bits,
    output_of,
    random_array,
    start_python,
    to_numpy,
    to_torch,
)
from test_catch_up import RULES
from torch import nn
from twins import Model, distance, train, twins

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.arrays import boundary
from rowsparse.backends import triton_on
from rowsparse.backends.gpu import host, index, tiling
from rowsparse.backends.gpu.kernel import Kernel
from rowsparse.tensors import guests


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Kernel.launch

    def record(kernel, device, blocks, *args):
        seen.append((kernel, args))
        launch(kernel, device, blocks, *args)

    monkeypatch.setattr(Kernel, "launch", record)
    return seen


def on_both(f, device, *args):
    """Compare with the CPU backend, which has its own tests."""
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
def test_long_runs_and_wide_rows(width, device, rng):
    workload(device, rng, width, "float64")


@pytest.mark.parametrize("width", [1, 8, 1104])
def test_the_kernels_for_large_arrays(width, device, rng, monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", 0)
    workload(device, rng, width, "float64")
    on_both(formulas, device, *(random_array(rng, (16, width)) for _ in range(2)))


def test_ids_that_fill_many_thread_blocks(device, rng, monkeypatch):
    ids = rng.integers(3000, size=5000)
    expected, counts = np.unique(ids, return_counts=True)
    spans = index._spans
    for most in (2, 1024):  # with two, each block takes several turns
        monkeypatch.setattr(index, "_spans", lambda count, _, most=most: spans(count, most))
        x = rs.RowSparseArray(torch.ones(5000, device=device), to_torch(ids, device), 3000)
        assert (x.indices.tolist(), x.data.tolist()) == (expected.tolist(), counts.tolist())


@pytest.mark.parametrize("place", [0, 1023, 1024, 2499])
def test_a_fault_is_found_at_the_edge_of_a_thread_block(place, device):
    ones, ids = torch.ones(2501, device=device), torch.arange(2501, device=device)
    ids[place + 1] = place
    assert rs.RowSparseArray(ones, ids, 2501).data[place].item() == 2
    ids[place] = place + 1
    with pytest.raises(ValueError, match="offsets must"):
        rs.embedding_bag(ones, ids, ids)
    ids[place] = 2501
    with pytest.raises(IndexError, match="2501"):
        rs.embedding(ones, ids)


def test_a_kernel_is_launched_again_with_other_alignments(device):
    x = torch.arange(64 * 9, dtype=torch.float32, device=device)
    for start in (0, 1, 0, 2, 1, 4):
        part = x[start : start + 64 * 8].view(8, 64)
        assert torch.equal(rs.square_sum(part, 1), part.double().square().sum(1).float())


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


def test_a_frequent_id_repeats_bit_for_bit(device, rng):
    ids = to_torch(rng.permutation(np.r_[np.full(3000, 7), np.arange(50)]), device)
    data = to_torch(rng.random((len(ids), 2), np.float32), device)
    first, second = (to_numpy(rs.RowSparseArray(data, ids, (50, 2))) for _ in range(2))
    assert_same_bits(first, second)
    assert_close(first.data[7], to_numpy(data[ids == 7].double().sum(0)))


def test_offsets_beyond_2_to_the_31(device):
    shape = (2**21 + 1, 1024)
    table = torch.from_numpy(np.zeros(shape, np.uint8)).to(device)
    g = rs.RowSparseArray(torch.ones(1, 1024, dtype=torch.uint8, device=device), [2**21], shape)
    rs.row_update(lambda g, w: w + g)(g, table)
    assert table[-1].sum().item() == rs.sum(rs.embedding(table, [2**21, 0])).item() == 1024


def test_multi_sum_sq_takes_three_launches(device, launches):
    arrays = [torch.full((n,), 2.0, device=device) for n in [*range(40), 40_000]]
    assert rs.multi_sum_sq(arrays).tolist() == [4 * len(x) for x in arrays]
    assert len(launches) == 3


@pytest.mark.parametrize(("name", "options"), [*RULES[::2], ("Adagrad", {"lr": 0.05})])
def test_training_equals_the_dense_twin(name, options, device):
    models = twins(Model().to(device))
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        train(model, getattr(library, name)(model.parameters(), **options), range(17))
    assert distance(*models) < 1e-5


MODULES = [
    (nn.Embedding, {}),
    (nn.Embedding, {"padding_idx": 2, "scale_grad_by_freq": True}),
    (nn.EmbeddingBag, {"mode": "mean", "max_norm": 1.0}),
    (nn.EmbeddingBag, {"mode": "max", "include_last_offset": True}),
    (nn.EmbeddingBag, {"mode": "sum", "include_last_offset": True, "padding_idx": 2}),
]


@pytest.mark.parametrize(("kind", "options"), MODULES)
def test_modules_wait_for_the_device_once_a_step(kind, options, device, monkeypatch):
    ours, theirs = twins(kind(9, 3, device=device, **options))
    ids, offsets = (torch.tensor(x, device=device) for x in ([2, 5, 1, 2, 5, 8], [0, 1, 4, 6]))
    weights = [ids / 2] * (options.get("mode") == "sum")
    args = (ids,) if kind is nn.Embedding else (ids, offsets, *weights)
    reads, read = [], host.read
    monkeypatch.setattr(host, "read", lambda x: reads.append(x) or read(x))
    for module, library, utils in ((ours, rst.optim, rst), (theirs, torch.optim, nn.utils)):
        optimizer = library.AdamW(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            module(*args).sin().sum().backward()
            utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
    assert len(reads) == 3
    assert distance(ours, theirs) < 1e-5


@pytest.mark.parametrize(("kind", "options"), MODULES)
@pytest.mark.parametrize("training", [True, False])
def test_a_bad_id_is_an_error_before_any_row_is_met(kind, options, training, device):
    module = rst.convert(kind(9, 3, device=device, **options)).requires_grad_(training)
    before = module.weight.clone()
    for bad in (9, -1, 2**40 + 1):
        with pytest.raises(IndexError, match=str(bad)):
            module(torch.tensor([[1, bad]], device=device))
    if kind is nn.EmbeddingBag:
        with pytest.raises(ValueError, match="offsets"):
            module(*(torch.tensor(x, device=device) for x in ([1, 2], [0, 2**40, 2])))
    assert torch.equal(module.weight, before)


def test_tables_that_share_memory_are_refused(device):
    x = torch.ones(4, 2, device=device)
    rs.optim.SGD([x[:, 0], x[:, 1]]).step([x[:, 1], None])
    assert x[:, 0].tolist() == pytest.approx([0.999] * 4)
    with pytest.raises(ValueError, match="share memory"):
        rs.optim.SGD([x[:3], x[2:]])


def test_autograd_checkpoints_and_out(device, tmp_path):
    table = torch.ones(5, 2, device=device, requires_grad=True)
    rs.square_sum(rs.retain(table, [3, 1]) * 3).backward()
    assert table.grad.to_dense()[:, 0].tolist() == [0, 18, 0, 18, 0]
    total = rs.asarray(table.grad).copy()
    assert rs.add(total, rs.retain(table.detach(), [0]), out=total) is total
    rs.save(tmp_path / "a", {"total": total, "step": 1})
    assert rs.load(tmp_path / "a")["total"].data[:, 0].tolist() == [1, 18, 18]
    assert pickle.loads(pickle.dumps(total)).to_scipy().sum() == 74


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_numpy_arrays_go_through_the_interpreter(launches):
    table = np.ones((3, 1))
    rs.optim.SGD([table], lr=1).step([rs.RowSparseArray([[2.0]], [1], (3, 1))])
    assert table[:, 0].tolist() == [1, -1, 1]
    assert type(rs.square(table)) is np.ndarray
    assert len(launches) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_devices_and_streams(device):
    x = torch.ones(3, device=device)
    for other in (torch.ones(3), np.ones(3)):
        for args in ((x, other), (other, x)):
            with pytest.raises(ValueError, match="one device"):
                rs.add(*args)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert rs.square_sum(torch.full((3,), 2.0, device=device)).item() == 12


@pytest.fixture
def chosen_by_device(device, monkeypatch):
    """No `use_backend`: as on CUDA, the first tensor that a call meets picks its backend."""
    monkeypatch.setattr(guests, "backend_for", lambda x, name: triton_on(device))
    monkeypatch.setattr(boundary, "asked_for", lambda: None)


def test_a_call_that_starts_again_on_the_device(device, chosen_by_device, launches):
    t = torch.ones(6, 3, device=device)
    assert rs.add_n(x for x in (t, t, t)).sum() == 54
    assert rs.multi_sum_sq(arrays=iter([t, 2 * t])).tolist() == [18, 72]
    assert len(rs.clip_by_global_norm(iter([t, t]), 1.0)[0]) == 2
    assert [x.item() for x in rs.value_and_grad(lambda a: rs.sum(a * t))(2.0)] == [36, 18]
    assert rs.fuse(lambda a: rs.sum(a * t))(2.0).item() == 36
    assert launches


def test_a_missing_triton_is_named():
    code = """
        import sys; sys.modules["triton"] = None
        import rowsparse as rs
        try:
            rs.use_backend("triton").__enter__()
        except ImportError as error:
            print(error)
    """
    assert "pip install triton" in output_of(start_python(code))


def test_every_kernel_family_compiles_for_sm_90(device, rng, launches, tmp_path, monkeypatch):
    for width, dtype in ((1, "float32"), (48, "bfloat16"), (1100, "float64")):
        workload(device, rng, width, dtype)
    monkeypatch.setattr(tiling, "LARGE", 0)
    for name, dtype in (("AdamW", torch.float16), ("RowwiseAdagrad", torch.bfloat16)):
        module = rst.Embedding(9, 64, max_norm=1.0, dtype=dtype, device=device)
        optimizer = getattr(rst.optim, name)(module.parameters())
        for k in range(2):
            module(torch.tensor([k], device=device)).sum().backward()
            optimizer.step()
    kernels = dict.fromkeys(describe(*call) for call in launches)
    (tmp_path / "kernels").write_bytes(pickle.dumps(list(kernels)))
    code = f"import compiling; compiling.compile_all({str(tmp_path / 'kernels')!r})"
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(output_of(start_python(code, env))) == len(kernels) > 50
