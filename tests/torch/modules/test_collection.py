"""Tests `EmbeddingCollection` against its separate dense tables."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.backends import cpu
from rowsparse.backends.cpu.batch import KernelLaunch


def mixed():
    torch.manual_seed(0)
    tables = {
        "a": nn.Embedding(9, 3, padding_idx=1),
        "b": nn.EmbeddingBag(20, 4, mode="sum"),
        "c": nn.Embedding(5, 3),
        "d": nn.EmbeddingBag(7, 4, mode="mean", padding_idx=2),
        "e": nn.EmbeddingBag(11, 4, mode="sum", padding_idx=0),
        "f": nn.EmbeddingBag(6, 2, mode="max"),
        "g": nn.Embedding(6, 3, max_norm=1.0),
        "h": nn.Embedding(6, 3).requires_grad_(False),
        "i": nn.Embedding(5, 3, scale_grad_by_freq=True),
        "tied": nn.EmbeddingBag(20, 4, mode="mean"),
    }
    tables["tied"].weight = tables["b"].weight
    return nn.ModuleDict(tables).double()


@pytest.fixture(params=[False, True], ids=["unstacked", "stacked"])
def collect(request):
    """Return a function that builds a collection of copies of tables."""
    return lambda tables: rst.EmbeddingCollection(copy.deepcopy(tables), stack=request.param)


def ragged(tables, examples=5):
    """Return each table's ids and offsets, and the same as a collection's flat input."""
    lengths = [
        torch.randint(4, (examples,)) if hasattr(m, "mode") else torch.ones(examples).long()
        for m in tables
    ]
    ids = [
        torch.randint(len(m.weight), (int(n.sum()),)) for m, n in zip(tables, lengths, strict=True)
    ]
    own = [(x, n.cumsum(0) - n) for x, n in zip(ids, lengths, strict=True)]
    return own, (torch.cat(ids), torch.cat([torch.zeros(1).long(), *lengths]).cumsum(0))


def separately(tables, inputs):
    pairs = zip(tables, inputs, strict=True)
    return torch.cat([m(*x) if hasattr(m, "mode") else m(x[0]) for m, x in pairs], 1)


OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1}),
    ("AdamW", {}),
    ("Adagrad", {}),
    ("RMSprop", {"eps": 1e-3}),
    ("RowwiseAdagrad", {}),
    ("Lamb", {"weight_decay": 0.1}),
    ("Lars", {"trust_coefficient": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_training_equals_that_of_the_separate_tables(name, options, collect):
    tables = mixed()
    ours = collect(tables)
    library = torch.optim if hasattr(torch.optim, name) else rst.optim
    optimizers = [
        getattr(source, name)(model.parameters(), lr=0.05, **options)
        for model, source in ((ours, rst.optim), (tables, library))
    ]
    for _ in range(8):
        for _ in range(2):
            own, flat = ragged(tables.values())
            results = ours(*flat), separately(tables.values(), own)
            assert_close(*results, rtol=1e-5, atol=1e-5)
            for out in results:
                out.sin().sum().backward()
        rst.clip_grad_norm_(ours.parameters(), 1.0)
        nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), tables.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("length", "weighted"), [(1, False), (3, False), (3, True), (0, False)])
@pytest.mark.parametrize("flat", [False, True])
def test_layouts_types_and_weights(dtype, length, weighted, flat, collect):
    torch.manual_seed(0)
    tables = [nn.EmbeddingBag(30 + k, 2 + k % 2, mode="sum") for k in range(5)]
    ours, ids = collect(tables).to(dtype), torch.randint(30, (300, 5, length))
    weights = torch.rand(ids.shape, requires_grad=True) if weighted else None
    if flat:
        given = [x if x is None else x.transpose(0, 1).reshape(-1) for x in (ids, weights)]
        out = ours(given[0], torch.arange(1501) * length, given[1])
    else:
        out = ours(ids, None, weights)
    starts = torch.arange(300) * length
    inputs = [
        (ids[:, k].ravel(), starts, weights[:, k].ravel() if weighted else None) for k in range(5)
    ]
    results, head = (out.float(), separately(tables, inputs)), torch.rand(out.shape)
    close = {} if dtype is torch.float32 else {"rtol": 0.03, "atol": 0.06}
    assert_close(*results, **close)
    if weighted:
        assert_close(*(torch.autograd.grad(y, weights, head, True) for y in results), **close)
    for y, model in zip(results, (ours, nn.ModuleList(tables)), strict=True):
        y.backward(head)
        rst.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(ours.float().state_dict(), nn.ModuleList(tables).state_dict(), **close)


@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_load_both_ways(assign, collect):
    tables, ours = mixed(), collect(mixed())
    nn.init.normal_(tables["c"].weight)
    ours.load_state_dict(tables.state_dict(), assign=assign)
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        (other := mixed()).load_state_dict(clone.state_dict())
        own, flat = ragged(tables.values())
        assert_close(clone(*flat), separately(other.values(), own))
        assert_close(other["c"].weight, tables["c"].weight)
    with pytest.raises(RuntimeError, match=r"Missing.*c\.weight"):
        ours.load_state_dict({k: x for k, x in tables.state_dict().items() if k != "c.weight"})


def test_bad_input_names_its_table_and_changes_nothing(collect):
    tables = {"first": nn.Embedding(9, 2, max_norm=0.1), "second": nn.Embedding(3, 2)}
    for ours in (
        collect(tables),
        collect({"x": nn.Embedding(9, 2), "second": tables["second"]}),
    ):
        before = copy.deepcopy(ours.state_dict())
        for bad in (3, -1, 2**40):
            with pytest.raises(IndexError, match="'second' of 3 rows"):
                ours(torch.tensor([[8, bad]]))
        for offsets in ([0, 2, 2], [1, 1, 2], [0, 1, 3], [0, 3, 2], [0, 1]):
            with pytest.raises(ValueError, match=r"offsets|one id"):
                ours(torch.tensor([1, 1]), torch.tensor(offsets))
        assert_close(ours.state_dict(), before)


@pytest.mark.parametrize("kind", ["stacked", "unstacked", "dynamic"])
def test_the_number_of_launches_does_not_grow_with_the_tables(kind, monkeypatch):
    counts, launch, run = [], KernelLaunch.__call__, cpu.run
    monkeypatch.setattr(KernelLaunch, "__call__", lambda x: counts.append(tables) or launch(x))
    monkeypatch.setattr(cpu, "run", lambda *args: counts.append(tables) or run(*args))
    make = rst.DynamicEmbedding if kind == "dynamic" else lambda width: nn.Embedding(9, width)
    for tables in (4, 40):
        ours = rst.EmbeddingCollection(
            [make(2 + k % 2) for k in range(tables)], stack=kind == "stacked"
        )
        ours(torch.ones(3, tables).long()).sum().backward()
        rst.optim.Adagrad(ours.parameters()).step()
    assert 0 < counts.count(4) == counts.count(40)


def test_saving_needs_no_dlpack(monkeypatch):
    """DLPack refuses a tensor that is on a GPU other than the current one."""
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    ours = rst.EmbeddingCollection([nn.Embedding(5, 2), nn.Embedding(6, 2)], stack=True)
    rows = ours.state_dict()["1.weight"]
    assert (rows.untyped_storage().nbytes(), rows.data_ptr()) == (48, ours[1].weight.data_ptr())


def test_a_kept_state_dict_stays_current():
    ours = rst.EmbeddingCollection(
        [nn.Embedding.from_pretrained(torch.ones(5, 1), False)] * 2, stack=True
    )
    kept = ours.state_dict()["0.weight"]
    ours(torch.tensor([[0, 0]])).sum().backward()
    with pytest.warns(UserWarning, match="shares its memory"):
        rst.optim.SGD(ours.parameters(), lr=0.5, weight_decay=1).step()
    assert kept[4] == 0.5


def test_safetensors_saves_and_loads_a_collection(tmp_path, collect):
    tables = nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(6, 2)])
    ours = collect([nn.Embedding(5, 2), nn.Embedding(6, 2)])
    save_model(collect(tables), tmp_path / "file")
    load_model(ours, tmp_path / "file")
    assert_close(ours.state_dict(), tables.state_dict())


def test_a_negative_padding_index_counts_from_the_end(collect):
    table, ids = nn.EmbeddingBag(10, 2), torch.tensor([[9, 1]])
    table.padding_idx = -1
    assert_close(collect([table])(ids[None]), table.weight[1:2])
    assert_close(rst.convert(table)(ids), table.weight[1:2])
