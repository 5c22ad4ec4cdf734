"""Tests that threads, interrupts and failed allocations never leave a table half changed."""

import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import step
from tests.support.interrupts import interrupted
from tests.support.processes import output_of, start_python

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


@pytest.fixture
def _switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def while_training(train, other):
    """Call `other` over and over in a second thread, until `train` returns."""
    done = threading.Event()

    def repeat():
        while not done.wait(1e-4):
            other()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            train()
        finally:
            done.set()
        repeating.result()


@pytest.mark.usefixtures("_switch_often")
@pytest.mark.parametrize("way", ["plain", "half", "hooked", "dense use", "dynamic", "collection"])
def test_backward_passes_in_four_threads_add_up(way):
    table = rst.DynamicEmbedding(2) if way == "dynamic" else rst.Embedding(3000, 2)
    module = rst.EmbeddingCollection([table] * 2, stack=False) if way == "collection" else table
    ids, row = torch.tensor([[7] * (1 + (way == "collection"))]), 1 if way == "dynamic" else 7
    if way == "half":
        table.half()
    if way == "hooked":
        table.weight.register_hook(lambda g: g * 1)

    def passes(thread):
        for k in range(250):
            loss = module(ids).sum() / ids.numel()
            (
                loss + 0 * table.weight.sum() if way == "dense use" and thread == k % 4 else loss
            ).backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(passes, range(4)))
    assert table.weight.grad.to_dense()[row].tolist() == [1000, 1000]


@pytest.mark.usefixtures("_switch_often")
@pytest.mark.parametrize("capacity", [None, 400])
def test_another_thread_admits_keys_while_one_trains(capacity):
    table, keys = rst.DynamicEmbedding(2, capacity=capacity, dtype=torch.float64), torch.arange(8)
    twin, fresh = copy.deepcopy(table), itertools.count(100, 20)

    def train(module):
        optimizer = rst.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
        for k in range(200):
            (module if k % 2 else optimizer).zero_grad()
            for half in keys.view(2, 4):
                (module(half).sin().sum() + module(keys).sum()).backward()
            (rst if k % 3 else nn.utils).clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()

    @torch.no_grad()
    def admit():
        table(torch.cat([keys, torch.arange(20) + next(fresh)]))

    while_training(lambda: train(table), admit)
    train(twin)
    assert len(table.keys()) > 8
    assert_close(table(keys), twin(keys))


@pytest.mark.usefixtures("_switch_often")
def test_a_state_dict_from_another_thread_is_of_one_moment():
    table = rst.DynamicEmbedding(1, capacity=16)
    optimizer = rst.optim.SGD(table.parameters(), lr=0, momentum=0.5)
    expected = rst.DynamicEmbedding(1, seed=table.seed)(torch.arange(2400)).detach()

    def train():
        for keys in torch.arange(2400).split(8):
            optimizer.zero_grad()
            table(keys).sum().backward()
            optimizer.step()

    def check():
        state = table.state_dict()
        used = state["last_used"] >= 0
        assert torch.equal(state["weight"][used], expected[state["keys"][used]])

    while_training(train, check)


@pytest.mark.usefixtures("_switch_often")
def test_another_thread_copies_the_state_of_a_table_and_its_optimizer():
    table = rst.Embedding(3000, 2)
    optimizer, copies = rst.optim.Adam(table.parameters()), []

    def train():
        for k in range(1500):
            optimizer.zero_grad()
            table(torch.tensor([k])).sum().backward()
            optimizer.step()

    def take_copies():
        copies[:] = copy.deepcopy([table.state_dict(), optimizer.state_dict(), optimizer])

    while_training(train, take_copies)
    assert type(copies[0]["weight"]) is torch.Tensor


def test_running_out_of_memory_while_growing_changes_nothing():
    code = """
        import resource, torch, rowsparse.torch as rst

        def step(table, optimizer, keys):
            optimizer.zero_grad()
            table(keys).sin().sum().backward()
            optimizer.step()

        def build():
            table = rst.DynamicEmbedding(4096, seed=0)
            return table, rst.optim.Adam(table.parameters())

        ours, twin, resumed = build(), build(), build()
        for run in (ours, twin):
            for keys in torch.arange(2000).split(1000):
                step(*run, keys)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        room = 2 * ours[0].weight.nbytes  # which is enough for the new weight alone
        resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
        try:
            ours[0](torch.arange(2000, 2010))
        except MemoryError:
            print("refused", len(ours[0].keys()), len(ours[0].weight))
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        for part, saved in zip(resumed, ours):
            part.load_state_dict(saved.state_dict())
        for run in (ours, twin, resumed):
            step(*run, torch.arange(1995, 2005))
        print([torch.equal(run[0].weight, twin[0].weight) for run in (ours, resumed)])
    """
    assert output_of(start_python(code)).splitlines() == ["refused 2000 2001", "[True, True]"]


def test_an_interrupted_backward_pass_leaves_the_old_sum_or_the_new():
    outcomes = set()
    for at in itertools.count():
        table, ids = rst.Embedding(9, 1), torch.tensor([7])
        table(ids).sum().backward()
        stopped = interrupted(table(ids).sum().backward, at)
        outcomes.add(total := table.weight.grad.to_dense()[7].item())
        table(ids).sum().backward()
        assert table.weight.grad.values().item() == total + 1
        if not stopped:
            break
    assert outcomes == {1, 2}


def trained(*batches):
    """Return two dynamic tables beside fixed ones, and their optimizer, with a gradient left."""
    torch.manual_seed(len(batches))
    tables = [rst.DynamicEmbedding(1, capacity=17, min_count=2), rst.DynamicEmbedding(1)]
    model = rst.EmbeddingCollection([*tables, nn.Embedding(50, 1), nn.Embedding(50, 1)], stack=True)
    optimizer = rst.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for keys in batches:
        step(model, optimizer, as_batch(keys))
    return model, optimizer


def as_batch(keys):
    return torch.tensor([*keys, *keys[1:]])[:, None].expand(-1, 4)


def outcome(parts):
    """Return all that each table holds after one more step, as lists."""
    step(*parts, as_batch([3, 40, 41]))
    model, optimizer = parts
    found = [model[k].state_dict() for k in (0, 1)] + [
        {"stack": model[2].weight, "": model[3].weight}
    ]
    found = [{name: x.tolist() for name, x in state.items()} for state in found]
    for state in found[:2]:  # An interrupt may use up timestamps, so compare only their order.
        for name in ("last_used", "candidate_last_seen", "lookup_starts"):
            state[name] = np.argsort(state[name], kind="stable").tolist()
    return found, [x["momentum_buffer"].tolist() for x in optimizer.state_dict()["state"].values()]


@pytest.mark.parametrize("change", ["growth and eviction", "removal"])
def test_an_interrupted_change_of_keys_is_whole(change):
    def work(model):
        with torch.no_grad():
            return (
                model[0].remove([0, 2, 3])
                if change == "removal"
                else model(as_batch(range(20, 32)))
            )

    start = trained(range(6), range(6, 12))
    work((done := copy.deepcopy(start))[0])
    outcomes = [outcome(copy.deepcopy(start)), outcome(done)]
    found = set()
    for at in itertools.count(0, 3):
        parts = copy.deepcopy(start)
        stopped = interrupted(lambda: work(parts[0]), at)  # noqa: B023
        found.add(outcomes.index(outcome(parts)))
        if not stopped:
            break
    assert found == {0, 1}


@pytest.mark.parametrize("part", [0, 1], ids=["model", "optimizer"])
def test_an_interrupted_load_leaves_each_store_old_or_new(part):
    def stores(parts):
        if part:
            return [str(parts[1].state_dict())]
        tables = [parts[0][k] for k in range(4)]
        return [str(x.state_dict()) for x in tables[:2]] + [
            str([x.weight.tolist() for x in tables[2:]])
        ]

    start, other = trained(range(6)), trained(range(3, 16), range(16, 30))
    saved, old, new = other[part].state_dict(), stores(start), stores(other)
    for at in itertools.count(0, 5):
        parts = copy.deepcopy(start)
        stopped = interrupted(lambda: parts[part].load_state_dict(saved), at)  # noqa: B023
        assert all(x in pair for x, *pair in zip(stores(parts), old, new, strict=True)), at
        if not stopped:
            break
    assert stores(parts) == new


def test_one_table_without_room_keeps_the_others_from_admitting():
    model = rst.EmbeddingCollection([rst.DynamicEmbedding(1), rst.DynamicEmbedding(2, capacity=1)])
    with pytest.raises(RuntimeError, match="capacity=1"):
        model(torch.tensor([[1, 1], [2, 2]]))
    assert not len(model[0].keys())


@pytest.mark.parametrize("name", ["Adam", "Lamb"])
def test_the_default_device_does_not_matter(name):
    def run():
        for keys in batches:
            model(keys).sin().sum().backward()
            rst.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_norm_(model.parameters(), 0.4)
            nn.utils.clip_grad_value_(model.parameters(), 0.2)
            optimizer.step()
        model[0].remove([20])
        return copy.deepcopy(model.state_dict()), optimizer.state_dict()["state"]

    batches, found = [as_batch(keys) for keys in ([1], [1], range(2, 18), range(20, 30))], []
    for device in ("cpu", "meta"):
        model = trained()[0]
        optimizer = getattr(rst.optim, name)(model.parameters())
        with torch.device(device):
            found.append(run())
    assert_close(*found)
