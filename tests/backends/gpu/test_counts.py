"""Tests how many launches and waits a step takes on the Triton backend."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.backends.gpu import bags, batch, host
from rowsparse.backends.gpu.kernel import Kernel
from tests.support.twins import distance, twins

pytestmark = pytest.mark.triton


@pytest.fixture
def waits(monkeypatch):
    """Return a list that grows at each wait. An upload is one unless `host.from_host` makes it."""
    seen, read, download = [], host.read, host.download
    monkeypatch.setattr(host, "download", lambda x: seen.append("download") or download(x))
    monkeypatch.setattr(host, "read", lambda x: seen.append("read") or read(x))

    def upload(make, *args, **options):
        if options.get("device") not in (None, "cpu"):
            seen.append("upload")
        return make(*args, **options)

    for name in ("tensor", "as_tensor"):
        monkeypatch.setattr(torch, name, partial(upload, getattr(torch, name)))
    return seen


def test_200_dense_parameters_take_one_or_two_launches(device, launches, waits):
    models = twins(nn.ParameterList(torch.randn(1 + k % 5, 4, device=device) for k in range(200)))
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        optimizer = library.AdamW(model.parameters(), lr=0.1)
        for _ in range(2):
            for p in model:
                p.grad = p.detach().sin()
            before = len(launches)
            optimizer.step()
            assert len(launches) - before <= 2
    assert not waits and distance(*models) < 1e-5


def test_26_modules_are_updated_in_one_or_two_launches(device, launches, waits):
    ours, theirs = twins(nn.ModuleList(nn.Embedding(5 + k, 4, device=device) for k in range(26)))
    ids = torch.arange(3, device=device)
    for model, library in ((theirs, torch.optim), (ours, rst.optim)):
        optimizer = library.Adagrad(model.parameters(), lr=0.1)
        sum(table(ids).sin().sum() for table in model).backward()
        for _ in range(2):
            launches.clear(), waits.clear()
            optimizer.step()
    assert 1 <= len(launches) <= 2 and not waits
    assert distance(ours, theirs) < 1e-5


def test_rows_that_a_lookup_has_caught_up_take_no_launch_in_the_step(device, launches):
    models = twins(nn.ModuleList(nn.Embedding(9, 4, device=device) for _ in range(5)))
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        optimizer = library.AdamW(model.parameters(), lr=0.1)
        for p in model.parameters():  # In Adam's first steps all rows catch up now and then.
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[p] = {**moments, "step": torch.tensor(1000.0, dtype=torch.float64)}
        for step in range(3):
            optimizer.zero_grad()
            sum(table(torch.tensor([step]).to(device)).sum() for table in model).backward()
            launches.clear()
            optimizer.step()
            assert len(launches) <= 3
    assert distance(*models) < 1e-5


def bags_of_four_widths(device):
    tables = [
        nn.EmbeddingBag(9, 1 + k % 4, mode="sum", padding_idx=k or None, device=device)
        for k in range(8)
    ]
    lengths = torch.arange(8 * 3) % 4
    offsets = torch.cat([lengths[:1], lengths.cumsum(0)]).to(device)
    ids = torch.arange(lengths.sum(), device=device) * 5 % 9

    def apart():
        starts = offsets[:-1].view(8, 3)
        pieces = ids.tensor_split(starts[1:, 0].tolist())
        return torch.cat(
            [t(x, s - s[0]) for t, x, s in zip(tables, pieces, starts, strict=True)], 1
        )

    return tables, (ids, offsets), apart


def rows_of_one_width(device):
    tables = [nn.Embedding(9, 4, device=device) for _ in range(26)]
    ids = torch.arange(52, device=device).view(2, 26) % 9
    return tables, (ids,), lambda: torch.cat([t(ids[:, k]) for k, t in enumerate(tables)], 1)


@pytest.mark.parametrize("make", [rows_of_one_width, bags_of_four_widths])
def test_a_collection_waits_once_and_uploads_only_its_update(make, device, waits, monkeypatch):
    tables, arguments, apart = make(device)
    expected, ours = apart(), rst.EmbeddingCollection(copy.deepcopy(tables), stack=True)
    optimizer, uploads, upload = rst.optim.Adagrad(ours.parameters()), [], host.from_host
    monkeypatch.setattr(host, "from_host", lambda *args: uploads.append(1) or upload(*args))
    for step in range(2):
        waits.clear(), uploads.clear()
        optimizer.zero_grad()
        (out := ours(*arguments)).sum().backward()
        assert step or torch.allclose(out, expected, atol=1e-6)
        assert not (step and uploads)
        optimizer.step()
        assert waits == ["read"]


@pytest.mark.parametrize("make", [rows_of_one_width, bags_of_four_widths])
def test_a_sharded_collection_waits_at_most_three_times(make, device, waits, request):
    with torch.device(device):
        request.getfixturevalue("one_rank")
    tables, arguments, apart = make(device)
    expected, ours = (
        apart(),
        rst.distributed.shard(rst.EmbeddingCollection(copy.deepcopy(tables), stack=True)),
    )
    optimizer = rst.optim.Adagrad(ours.parameters())
    waits.clear()
    (out := ours(*arguments)).sum().backward()
    optimizer.step()
    assert len(waits) <= 3 and torch.allclose(out, expected, atol=1e-6)


@pytest.mark.parametrize("most", [0, 1000])
def test_bad_offsets_and_ids_are_refused_although_the_wait_is_put_off(most, device, monkeypatch):
    monkeypatch.setattr(bags, "_MOST_PADDED", most)
    tables, (ids, offsets), apart = bags_of_four_widths(device)
    expected, ours = apart(), rst.EmbeddingCollection(copy.deepcopy(tables), stack=True)
    for wrong in (offsets.flip(0), offsets * 2**40, -offsets):
        with pytest.raises(ValueError, match="offsets"):
            ours(ids, wrong)
    with pytest.raises(IndexError, match="9"):
        ours(ids + 1, offsets)
    assert torch.allclose(ours(ids, offsets), expected, atol=1e-6)


def test_a_kernel_that_fails_to_compile_leaves_the_step_untaken(device, monkeypatch):
    weights = [
        nn.Parameter(torch.ones(3, dtype=x, device=device)) for x in (torch.float, torch.half)
    ]
    optimizer, compiled = (
        rst.optim.SGD(weights, lr=0.5, maximize=True, weight_decay=0.37),
        batch.compiled,
    )

    def fail_for_half(device, program, width):
        if any(buffer.dtype == np.float16 for buffer in program.buffers):
            raise RuntimeError("no compiler")
        return compiled(device, program, width)

    monkeypatch.setattr(batch, "compiled", fail_for_half)
    for p in weights:
        p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match="no compiler"):
        optimizer.step()
    assert all(p.eq(1).all() for p in weights)


def test_rocm_is_given_no_limit_on_registers(monkeypatch):
    source = "def kernel(x):\n    pass\n"
    assert Kernel.from_source(source, 4, 64).options["maxnreg"] == 64
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "maxnreg" not in Kernel.from_source(source, 4, 64).options
