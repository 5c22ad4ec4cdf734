"""Tests the PyTorch modules and optimizers on a device."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse import backends
from rowsparse.backends.gpu import host
from rowsparse.torch.autograd import accumulation
from rowsparse.torch.table import pending
from tests.support.embeddings import is_behind
from tests.support.features import Bags, Feature, build, call, random_batch
from tests.support.interrupts import interrupted
from tests.support.staging import free_interpreter_views
from tests.support.twins import REPLAYED, RULES, Model, distance, train, twins

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(("name", "options"), [*RULES[::2], REPLAYED[0], ("Adagrad", {"lr": 0.05})])
def test_training_equals_the_dense_twin(name, options, device):
    models = twins(Model().to(device))
    steps = range(17 if name == "AdamW" else 4)  # A closed form's sweep comes every 16 steps.
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        train(model, getattr(library, name)(model.parameters(), **options), steps)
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


@pytest.mark.parametrize("name", ["Adagrad", "Lamb"])
@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_a_collection_trains_as_its_tables_do(name, device):
    tables = nn.ModuleList(
        [nn.Embedding(9, 2, 1), nn.EmbeddingBag(5, 3, padding_idx=2), nn.Embedding(4, 2)]
    ).to(device)
    ours, ids = (
        rst.EmbeddingCollection(copy.deepcopy(tables), stack=True),
        torch.tensor([[1, 2, 3], [8, 4, 3]], device=device),
    )
    ours(ids).sin().sum().backward()
    for k, table in enumerate(tables):
        table(ids[:, k, None]).sin().sum().backward()
    for model in (ours, tables):
        getattr(rst.optim, name)(model.parameters(), lr=0.1, eps=0.1).step()
    assert distance(ours, tables) < 1e-5
    with pytest.raises(IndexError, match="table '2'"):
        ours(ids + torch.tensor([0, 0, 1], device=device))


@pytest.mark.parametrize("ragged", [False, True])
def test_unstacked_tables_of_two_kinds_train_as_on_the_cpu(ragged, device):
    features = [
        Feature(kind, mode) for kind in ("fixed", "dynamic") for mode in (None, "sum", "sum")
    ]
    found = []
    for place, backend in ((device, "triton"), ("cpu", "numba")):
        torch.manual_seed(0)
        model = build(features, "unstacked").float().to(place)
        model[1].padding_idx = 0
        optimizer = rst.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            batch = random_batch(features, 3, ragged, weighted=True)
            batch = [
                Bags(*(x.to(place) for x in bags[:2]), bags.weights.to(place).requires_grad_())
                for bags in batch
            ]
            with rs.use_backend(backend):
                optimizer.zero_grad()
                call(model, features, batch, as_matrix=not ragged).sin().sum().backward()
                optimizer.step()
        found.append((model.state_dict(), [bags.weights.grad for bags in batch]))
    torch.testing.assert_close(*found, check_device=False, rtol=1e-5, atol=1e-5)


def test_a_dynamic_table_grows_and_evicts(device):
    table = rst.DynamicEmbeddingBag(2, mode="sum", capacity=3, min_count=2, std=0, device=device)
    optimizer = rst.optim.SGD(table.parameters(), lr=1, momentum=0.5)
    for keys in ([5, 5, 6], [7, 7, 6], [8, 8, 7]):
        optimizer.zero_grad()
        table(torch.tensor([keys], device=device)).sum().backward()
        optimizer.step()
    rows = table.eval()(torch.tensor([[5], [6], [7], [8]], device=device))
    assert rows[:, 0].tolist() == [0, -1.5, -4, -2]


@pytest.mark.parametrize(("name", "options"), [RULES[2], REPLAYED[-1]])
@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_reads_and_writes_see_pending_steps(name, options, device):
    found = []
    for module, library in zip(
        twins(nn.Embedding(300, 2, device=device)), (rst.optim, torch.optim), strict=True
    ):
        optimizer = getattr(library, name)(module.parameters(), **options)
        p, reads = module.weight, []
        for step in range(8):
            optimizer.zero_grad()
            module(torch.tensor([step % 5, 7, 7], device=device)).sin().sum().backward()
            (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_)[step % 2](p, 0.5)
            free_interpreter_views()
            optimizer.step()
            assert library is torch.optim or is_behind(p)
            with torch.no_grad():
                p[step] += 1
                reads.append(p[1].clone() if step % 4 < 3 else p.sum(0))
        found.append((reads, optimizer.state[p]["momentum_buffer"], rst.revert(module).weight))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_compiled_model_trains_as_the_dense_twin(device, launches):
    ours, theirs = twins(Model().to(device))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    train(compiled, rst.optim.AdamW(ours.parameters()), range(2))
    train(theirs, torch.optim.AdamW(theirs.parameters()), range(2))
    assert launches and distance(ours, theirs) < 1e-5


@pytest.mark.parametrize("backend", [None, "cuda:nccl" if torch.cuda.is_available() else "gloo"])
def test_collectives_use_the_tables_device(backend, device, monkeypatch):
    devices, gather = set(), dist.all_gather
    monkeypatch.setattr(
        dist, "all_gather", lambda *a, **k: devices.add(a[1].device) or gather(*a, **k)
    )
    theirs = Model().to(device)
    ours = copy.deepcopy(theirs)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        ours.items = rst.distributed.ShardedEmbeddingBag.from_pretrained(ours.items.weight, False)
        ours.head.requires_grad_(False)
        wrapped = rst.distributed.DistributedDataParallel(rst.convert(ours))
        train(wrapped, rst.optim.Adagrad(ours.parameters()), range(2))
        del wrapped  # PyTorch can hang if this is the last to hold a group that was just used.
    finally:
        dist.destroy_process_group()
    train(theirs, torch.optim.Adagrad(theirs.parameters()), range(2))
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    assert devices == {device}


def test_the_uses_of_a_table_on_two_streams_wait_for_each_other(device, monkeypatch):
    first, second = streams = [mock.Mock(), mock.Mock()]
    monkeypatch.setattr(accumulation, "current_stream", iter(streams).__next__)
    table, ids = rst.Embedding(3, 1, device=device), torch.tensor([1], device=device)
    (table(ids) + table(ids)).sum().backward()
    second.wait_stream.assert_called_once_with(first)
    first.wait_stream.assert_called_once_with(second)
    assert table.weight.grad.values().item() == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_use_on_a_slow_stream_reaches_the_gradient(device):
    table, ids = rst.Embedding(3, 1, device=device), torch.tensor([1], device=device)
    near, side = table(ids), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        far = table(ids)
        far.register_hook(lambda g: torch.cuda._sleep(10**8) or g * 5)
    torch.cuda.current_stream().wait_stream(side)
    (near + far).sum().backward()
    assert table.weight.grad.values().item() == 6


def test_a_read_waits_for_rows_that_another_stream_catches_up(device, monkeypatch):
    table, ids = rst.Embedding(300, 1, device=device), torch.tensor([1], device=device)
    table(ids + 1).sum().backward()
    free_interpreter_views()
    rst.optim.SGD(table.parameters(), weight_decay=0.1).step()
    first, second, third = (mock.Mock() for _ in range(3))
    for stream, read in ((first, table), (second, lambda _: table.eval()), (third, table)):
        monkeypatch.setattr(pending, "current_stream", lambda stream=stream: stream)
        read(ids)
    second.wait_stream.assert_called_once_with(first)
    third.wait_stream.assert_called_once_with(second)


@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_ctrl_c_never_leaves_the_gpu_as_the_current_backend(device):
    table, ids = rst.Embedding(300, 1, device=device), torch.tensor([1], device=device)
    optimizer = rst.optim.SGD(table.parameters(), weight_decay=0.1)
    calls = [  # On a GPU the backward pass runs in another thread, which no signal reaches.
        lambda: table(ids),
        lambda: rst.clip_grad_norm_(table.parameters(), 1.0),
        lambda: rst.get_total_norm([table.weight.grad]),
        optimizer.step,
        optimizer.state_dict,
        optimizer.sync,
        lambda: table.weight[ids],
        lambda: table.weight.sum(),
        lambda: rs.square_sum(ids),
    ]
    left = set()
    for k, work in enumerate(calls):
        for at in itertools.count():
            optimizer.zero_grad(), table(ids).sum().backward()
            free_interpreter_views(), optimizer.step()
            if not interrupted(work, at, within="backends/__init__.py"):
                break
            if backends.backend() is not backends.CPU:
                left.add(k)
                backends.make_current(backends.CPU)
    assert not left


@pytest.mark.parametrize("shape", [(300,), (300, 2, 2)], ids=str)
@pytest.mark.filterwarnings("error::rowsparse.torch.DenseStepWarning")
def test_every_step_of_a_parameter_that_is_no_matrix_is_deferred(shape, device):
    theirs = nn.Parameter(torch.rand(shape, device=device))
    ours = rst.convert(copy.deepcopy(theirs))
    for p, library in ((theirs, torch.optim), (ours, rst.optim)):
        optimizer = library.SGD([p], lr=0.1, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            p[torch.tensor([step, 7], device=device)].sin().sum().backward()
            optimizer.step()
            assert p is theirs or is_behind(p)
    torch.testing.assert_close(ours.detach(), theirs.detach())


@pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_cuda_graph_cannot_replay_is_refused(device):
    ours, theirs = twins(Model().to(device))
    optimizer, reference = (
        rst.optim.AdamW(ours.parameters()),
        torch.optim.AdamW(theirs.parameters()),
    )
    train(ours, optimizer, range(2))
    weight, ids = ours.items.weight, torch.tensor([[1]], device=device)
    calls = [
        optimizer.step,
        lambda: ours.items(ids),
        lambda: weight.sum(),
        lambda: rst.clip_grad_norm_(ours.parameters(), 1e-3),
    ]
    for refused in calls:
        with (
            pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            refused()
    train(ours, optimizer, range(2, 4))
    train(theirs, reference, range(4))
    assert distance(ours, theirs) < 1e-5
