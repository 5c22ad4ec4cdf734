"""An optimizer's state that was saved for stacks loads for the same tables unstacked."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.persistence import load

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


def build(stack, second=None):
    torch.manual_seed(0)
    tables = {
        "keys": rst.DynamicEmbedding(2, seed=0),
        "a": nn.Embedding(9, 2),
        "bag": nn.EmbeddingBag(9, 3),
        "b": nn.Embedding(9, 2),
        "frozen": nn.Embedding(9, 2).requires_grad_(False),
        "tied": nn.Embedding(9, 2),
        "other bag": nn.EmbeddingBag(12, 3),
    }
    tables["tied"].weight = tables["a"].weight
    more = [nn.Embedding(9 + k, 1) for k in range(3)]
    modules = {
        "before": nn.PReLU(),
        "first": rst.EmbeddingCollection(tables, stack=stack),
        "second": rst.EmbeddingCollection(more, stack=stack if second is None else second),
        "after": nn.Linear(19, 1),
    }
    return nn.ModuleDict(modules).double()


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(9, (3, 10), generator=torch.Generator().manual_seed(step))
        rows = torch.cat([model["first"](ids[:, :7]), model["second"](ids[:, 7:])], 1)
        optimizer.zero_grad()
        model["after"](model["before"](rows)).sin().sum().backward()
        optimizer.step()
    # A checkpoint may give a dynamic table's keys other rows.
    fixed = {name: x for name, x in model.state_dict().items() if ".keys." not in name}
    return fixed, rows.detach()


GROUPS = {
    "one": lambda m: m.parameters(),
    "named": lambda m: m.named_parameters(),
    "trainable": lambda m: [p for p in m.parameters() if p.requires_grad],
    "by module": lambda m: [{"params": x.parameters(), "lr": 0.01 * len(k)} for k, x in m.items()],
    "by width": lambda m: [
        {"params": [p for p in m.parameters() if (p.shape[-1] == 3) == x]} for x in (True, False)
    ],
}
OPTIONS = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "RowwiseAdagrad": {}, "Lamb": {}}


@pytest.mark.parametrize("way", ["state_dict", "checkpoint"])
@pytest.mark.parametrize(
    ("name", "groups", "second"),
    [
        *((name, "one", True) for name in OPTIONS),
        *(("Adam", groups, False) for groups in GROUPS),
        ("SGD", "by module", True),
    ],
)
def test_training_goes_on_unstacked(name, groups, second, way, tmp_path):
    old, new = build(True, second), build(False)
    theirs = getattr(rst.optim, name)(GROUPS[groups](old), lr=0.1, **OPTIONS[name])
    ours = getattr(rst.optim, name)(GROUPS[groups](new), lr=1)
    names = ours.param_groups[0].get("param_names")
    train(old, theirs, range(3))
    if way == "checkpoint":
        rst.save_checkpoint(tmp_path, old, theirs)
        rst.load_checkpoint(tmp_path, new, ours)
    else:
        new.load_state_dict(old.state_dict())
        ours.load_state_dict(saved := theirs.state_dict())
        assert saved["param_groups"] == theirs.state_dict()["param_groups"]
    assert ours.param_groups[0].get("param_names") == names
    assert_close(train(new, ours, range(3, 6)), train(old, theirs, range(3, 6)))


def stepped(tables, stack):
    model = rst.EmbeddingCollection(tables, stack=stack)
    optimizer = rst.optim.Adagrad(model.parameters())
    model(torch.arange(len(tables))[None]).sum().backward()
    optimizer.step()
    return model, optimizer


def test_tables_that_shared_a_count_of_steps_each_get_their_own(tmp_path, monkeypatch):
    def as_in_format_1(stored, header_of=load.header_of):
        first, second = (header := header_of(stored))["optimizers"][0]["state"].values()
        second["others"] = first["others"]
        return header

    rst.save_checkpoint(tmp_path, *stepped([nn.Embedding(9, 2) for _ in range(2)], True))
    monkeypatch.setattr(load, "header_of", as_in_format_1)
    model = rst.EmbeddingCollection([nn.Embedding(9, 2) for _ in range(2)])
    rst.load_checkpoint(tmp_path, model, optimizer := torch.optim.Adagrad(model.parameters()))
    for p in model.parameters():
        p.grad = torch.ones(9, 2)
    optimizer.step()
    assert [x["step"] for x in optimizer.state.values()] == [2, 2]


def sums(model, optimizer):
    return [optimizer.state[p]["sum"].clone() for p in model.parameters()]


@pytest.mark.parametrize("stack", [False, True])
def test_as_many_parameters_in_another_order(stack):
    def tables():
        return [rst.DynamicEmbedding(2, seed=0), nn.Embedding(9, 2)]

    model, optimizer = stepped(tables(), False)
    expected = sums(model, optimizer)
    optimizer.state.clear()
    optimizer.load_state_dict(stepped(tables(), stack)[1].state_dict())
    assert_close(sums(model, optimizer), expected)


@pytest.mark.parametrize("stack", [False, True])
def test_a_state_that_fits_in_two_ways_must_say_which(stack, tmp_path):
    def tables():
        return [rst.Embedding(9, 2, folder=tmp_path), nn.Embedding(9, 2)]

    (model, optimizer), saved = stepped(tables(), False), stepped(tables(), stack)[1].state_dict()
    expected = sums(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())  # which says so by itself
    optimizer.state.clear()
    saved.pop("stacked", None)
    with pytest.raises(ValueError, match="several ways"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state
    optimizer.load_state_dict(saved | {"stacked": stack})
    assert_close(sums(model, optimizer), expected)


@pytest.mark.parametrize("fault", ["order", "height", "part", "frozen"])
def test_a_state_that_cannot_be_divided_changes_nothing(fault):
    saved = stepped([nn.Embedding(9, 2) for _ in range(3)], True)[1].state_dict()
    model = rst.EmbeddingCollection([nn.Embedding(9 + (fault == "height"), 2) for _ in range(3)])
    model[1].requires_grad_(fault != "frozen")
    given = list(model.parameters())
    optimizer = rst.optim.Adagrad({"order": given[::-1], "part": given[:2]}.get(fault, given), 0.5)
    model(torch.tensor([[1, 2, 3]])).sum().backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="stack=True"):
        optimizer.load_state_dict(saved)
    assert_close(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
