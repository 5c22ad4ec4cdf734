"""Tests `save_checkpoint` and `load_checkpoint` in one process.

Their files are tested in test_checkpoint_folder.py. Checkpoints of several ranks are tested
in tests/torch/distributed/test_ranks.py.
"""

import copy
import math
import os
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.jobs import answers, start, train, unbroken

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")  # a tied layer


@pytest.fixture
def saved(tmp_path):
    train(*(run := start()), range(4))
    rst.save_checkpoint(tmp_path / "saved", *run)
    return tmp_path / "saved"


def test_a_run_goes_on_unstacked_in_a_folder_and_compiled(saved, tmp_path):
    model, optimizer = start(1, stack=False, folder=tmp_path)
    rst.load_checkpoint(saved, torch.compile(model), optimizer)
    train(model, optimizer, range(4, 6))
    rst.save_checkpoint(saved, model, optimizer)
    rst.load_checkpoint(saved, *(run := start(2)))
    train(*run, range(6, 9))
    assert_close(answers(run[0]), unbroken(9)[1], rtol=1e-6, atol=1e-6)
    assert len(os.listdir(saved)) == 3


class Extra(nn.Sequential):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


@pytest.mark.parametrize("library", [torch.optim, rst.optim])
def test_any_model_and_optimizer(library, tmp_path):
    def build():
        model = Extra(nn.Embedding(9, 3), nn.BatchNorm1d(3), nn.Linear(3, 2, bias=False))
        model.empty = nn.Parameter(torch.zeros(0, 2))
        outside = nn.Parameter(torch.ones(()))
        groups = [{"params": model.parameters()}, {"params": [outside], "lr": 0.5}]
        optimizer = library.AdamW(groups, amsgrad=True)
        return model, optimizer, outside

    (model, optimizer, outside), (new, its_optimizer, _) = build(), build()
    (model(torch.arange(4)).sin().sum() * outside).backward()
    optimizer.step()
    model.note, optimizer.param_groups[0]["lr"] = {"epoch": 3}, 0.25
    rst.save_checkpoint(tmp_path, model, optimizer)
    rst.load_checkpoint(tmp_path, new, its_optimizer)
    assert_close(new.state_dict(), model.state_dict())
    assert its_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    states = (x.state_dict()["state"] for x in (its_optimizer, optimizer))
    assert_close(*states, check_device=False)  # Step counts come back on the CPU.


def changed(change):
    model = start(1)[0]
    change(model)
    return model, rst.optim.AdamW(model.parameters())


MISFITS = {
    "features.item": lambda: start(1, width=3),
    "lacks table 'more'": lambda: changed(lambda m: m.add_module("more", rst.Embedding(2, 2))),
    "frozen.weight": lambda: changed(lambda m: setattr(m, "frozen", nn.Identity())),
    "'tiny' is dynamic": lambda: changed(lambda m: setattr(m, "tiny", rst.DynamicEmbedding(1))),
    "'features.word' has capacity": lambda: changed(
        lambda m: setattr(m.features["word"], "capacity", 3)
    ),
    "optimizer must be AdamW": lambda: start(1, kind="SGD"),
    "optimizer's 1 groups": lambda: (m := start(1)[0], rst.optim.AdamW(m.features.parameters())),
}


def assert_refused(folder, model, optimizer, match):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=match):
        rst.load_checkpoint(folder, model, optimizer)
    assert_close(model.state_dict(), before)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] in (0.05, 0.001)


def test_what_does_not_fit_is_named_and_changes_nothing(saved, tmp_path):
    for match, build in MISFITS.items():
        assert_refused(saved, *build(), match)
    assert_refused(tmp_path, *start(), "no checkpoint")
    with pytest.warns(UserWarning):
        dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path / "plain")
    assert_refused(tmp_path / "plain", *start(), "not from save_checkpoint")
    rst.save_checkpoint(saved, start()[0])
    assert_refused(saved, *start(), "without an optimizer")
    model, optimizer = start(stack=False)
    model.features["item"](torch.tensor([[1]])).sum().backward()
    optimizer.step()
    rst.save_checkpoint(saved, model, optimizer)
    assert_refused(saved, *start(), "stack=False")


def test_a_failed_save_leaves_the_earlier_checkpoint_and_no_files(saved, monkeypatch):
    before = sorted(saved.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "fsync", mock.Mock(side_effect=OSError("full")))
        rst.save_checkpoint(saved, *start())
    assert sorted(saved.rglob("*")) == before


def test_parameters_outside_the_model_must_fit_too(tmp_path):
    def build(height):
        outside = nn.Parameter(torch.ones(height))
        outside.grad = torch.ones(height)
        return nn.Identity(), rst.optim.Adam([outside])

    (run := build(3))[1].step()
    rst.save_checkpoint(tmp_path, *run)
    with pytest.raises(
        ValueError, match=r"parameter 1 of 1 outside the model must have the shape \(3,\)"
    ):
        rst.load_checkpoint(tmp_path, *build(5))
    with pytest.raises(ValueError, match="table that the model lacks"):
        rst.save_checkpoint(tmp_path, run[0], rst.optim.Adam(rst.DynamicEmbedding(1).parameters()))


def test_several_optimizers_and_a_schedule_resume_together(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(rst.DynamicEmbedding(3, seed=1), nn.Linear(3, 1))
        pair = rst.optim.Adagrad(model[0].parameters()), torch.optim.Adam(model[1].parameters())
        return model, pair, torch.optim.lr_scheduler.MultiStepLR(pair[1], [1, 4])

    def run(model, pair, schedule, steps):
        for step in steps:
            model.zero_grad()
            model(torch.tensor([step, -7])).sin().sum().backward()
            [x.step() for x in (*pair, schedule)]

    run(*(first := build(0)), range(3))
    rst.save_checkpoint(tmp_path, *first[:2], extra={"schedule": first[2].state_dict(), "at": 3})
    model, pair, schedule = build(1)
    with pytest.raises(ValueError, match="saved with 2, and not 1"):
        rst.load_checkpoint(tmp_path, model, pair[0])
    extra, missing, unexpected = rst.load_checkpoint(tmp_path, model, list(pair))
    schedule.load_state_dict(extra["schedule"])
    run(model, pair, schedule, range(extra["at"], 6)), run(*first, range(3, 6))
    ids = torch.arange(-7, 6)
    assert torch.equal(model.eval()(ids), first[0].eval()(ids)) and missing == unexpected == []


Point = namedtuple("Point", "x y")


@dataclass
class Place:
    epoch: int


VALUES = [
    *(
        b"",
        {"a": 1, "b": "c"},
        [0.5, math.nan],
        Counter({np.int64(1): 2}),
        np.array([1, [2]], object),
    ),
    *(
        np.ones(2, [("a", "i4"), ("b", "f4", 2)]),
        np.datetime64("2020-01"),
        nn.Parameter(torch.ones(1)),
    ),
    *(None, True, -(10**30), 0.1, math.inf, "\ud800é", b"\0", 2j, range(1, 9, 2), Path("a/b")),
    *((), [[1], (2,)], {1, 2}, frozenset(), deque([1], 3), {(1, 2): {None: 3}}, {"float": "nan"}),
    *(
        OrderedDict(b=1, a=2),
        Counter([1, 1]),
        defaultdict(list, a=[1]),
        random.Random(0).getstate(),
    ),
    *(
        np.float32(0.1),
        np.str_(""),
        np.arange(6).reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array(["a"]),
    ),
    *(torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.eye(2).to_sparse()),
    *(
        torch.ones(2, 3).T,
        torch.tensor(2.5),
        torch.ones(0, 2),
        torch.ones(2, 0),
        torch.arange(5)[::4],
    ),
    *(torch.tensor([1j], dtype=torch.complex128).conj(), torch.ones(2).to(torch.float8_e5m2)),
]


def test_extra_comes_back_as_it_was(tmp_path):
    rst.save_checkpoint(tmp_path, nn.Identity(), extra=VALUES)
    for x, y in zip(rst.load_checkpoint(tmp_path, nn.Identity()).extra, VALUES, strict=True):
        assert type(x) is type(y) and repr(x) == repr(y)


@pytest.mark.parametrize("value", [Point(1, 2), Place(3), print, lambda: 0])
def test_what_could_not_be_loaded_is_refused_when_it_is_saved(value, tmp_path):
    with pytest.raises(TypeError, match=r"extra\['a'\]\[0\] must be made of plain values"):
        rst.save_checkpoint(tmp_path / "new", nn.Identity(), extra={"a": [value]})
    assert not os.listdir(tmp_path)


def test_a_class_is_built_only_while_the_user_allows_it(tmp_path):
    with torch.serialization.safe_globals([Place]):
        rst.save_checkpoint(tmp_path, nn.Identity(), extra=Place(3))
        assert rst.load_checkpoint(tmp_path, nn.Identity()).extra == Place(3)
    with pytest.raises(ValueError, match=r"Place.*add_safe_globals"):
        rst.load_checkpoint(tmp_path, nn.Identity())


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
def test_a_changed_model_starts_from_what_both_have(name, stack, tmp_path):
    def build(tables, top):
        model = nn.ModuleDict({"f": rst.EmbeddingCollection(tables, stack=stack), top: nn.PReLU()})
        options = {"initial_accumulator_value": 0.5} if name == "Adagrad" else {}
        return model, getattr(rst.optim, name)(model.parameters(), **options)

    dynamic = partial(rst.DynamicEmbedding, 2)
    old, optimizer = build({"a": nn.Embedding(3, 2), "b": dynamic(), "gone": dynamic()}, "x")
    old["f"](torch.tensor([[2, -5, 1]])).sin().sum().backward()
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step()
    rst.save_checkpoint(tmp_path, old, optimizer)
    tables = {"new": nn.Embedding(4, 2), "a": nn.Embedding(5, 2), "b": dynamic(), "c": dynamic()}
    new, its_optimizer = build(tables, "y")
    before, theirs = copy.deepcopy(new.state_dict()), old.state_dict()
    with pytest.raises(ValueError, match="strict=False"):
        rst.load_checkpoint(tmp_path, new, its_optimizer)
    result = rst.load_checkpoint(tmp_path, new, its_optimizer, strict=False)
    assert sorted(result.missing_keys) == sorted(before.keys() - theirs.keys())
    assert sorted(result.unexpected_keys) == sorted(theirs.keys() - before.keys())
    expected = {k: theirs.get(k, x) for k, x in before.items() if not k.startswith("f.b.")}
    expected["f.a.weight"] = torch.cat([theirs["f.a.weight"], before["f.a.weight"][3:]])
    assert_close({k: new.state_dict()[k] for k in expected}, expected)
    assert torch.equal(*(x["f"]["b"].eval()(torch.tensor(-5)) for x in (old, new)))

    key, start = ("sum", 0.5) if name == "Adagrad" else ("exp_avg", 0.0)
    saved, loaded = (
        next(y[key] for p, y in x.state.items() if len(p) > 2) for x in (optimizer, its_optimizer)
    )
    rows = [torch.full((4 * stack, 2), start), saved, torch.full((2, 2), start)]
    assert_close(loaded, torch.cat(rows))
    assert its_optimizer.param_groups[0]["lr"] == 0.25
    new.train()["f"](torch.tensor([[3, 4, 8, 9]])).sum().backward()
    its_optimizer.step()


@pytest.mark.parametrize("table", [rst.Embedding(2, 2), rst.Embedding(9, 3), nn.Linear(2, 9)])
def test_other_shapes_are_refused_even_without_strict(table, tmp_path):
    rst.save_checkpoint(tmp_path, rst.Embedding(3, 2))
    with pytest.raises(ValueError, match="needs the shape"):
        rst.load_checkpoint(tmp_path, table, strict=False)


def test_state_follows_its_parameter_into_another_arrangement(tmp_path):
    def build(*layers):
        model = nn.Sequential(rst.Embedding(3, 1), nn.PReLU(), *layers)
        return model, [nn.Parameter(torch.ones(1)) for _ in range(2)]

    old, outside = build()
    pair = [rst.optim.Adam(old[0].parameters()), rst.optim.Adam([old[1].weight, *outside])]
    for k, p in enumerate([*old.parameters(), *outside], 1):
        p.grad = torch.full_like(p, 10.0 * k)
    [x.step() for x in pair]
    rst.save_checkpoint(tmp_path, old, pair)
    new, outside = build(nn.PReLU())
    optimizer = rst.optim.Adam(parameters := [*new.parameters(), *outside])
    rst.load_checkpoint(tmp_path, new, optimizer, strict=False)
    found = [optimizer.state[p].get("exp_avg", torch.zeros(1)).mean().item() for p in parameters]
    assert found == pytest.approx([1, 2, 0, 3, 4])


def test_a_state_that_zeros_would_spoil_is_not_extended(tmp_path):
    old, new = nn.Embedding(2, 1), nn.Embedding(3, 1)
    old.weight.sum().backward()
    (optimizer := torch.optim.Rprop(old.parameters())).step()
    rst.save_checkpoint(tmp_path, old, optimizer)
    with pytest.raises(ValueError, match="cannot be extended"):
        rst.load_checkpoint(tmp_path, new, torch.optim.Rprop(new.parameters()), strict=False)


class Wrapper(torch.optim.Optimizer):
    """Shares the groups of what it wraps, and has PyTorch's `state_dict`."""

    def __init__(self, inner, shares_state):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.step = inner, inner.param_groups, lambda: inner.step()
        self.state = inner.state if shares_state else self.state


class Counting(rst.optim.Adam):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]


def prepared(optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)


def proxied(optimizer):
    return pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer(optimizer)


WRAPPINGS = {
    "nothing": lambda x: [x],
    "Accelerate": lambda x: [prepared(x)],
    "Lightning": lambda x: [proxied(x)],
    "shared state": lambda x: [Wrapper(x, True)],
    "own state": lambda x: [Wrapper(x, False), x],
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_no_state_of_an_optimizer_is_dropped(wrapping, tmp_path):
    def build():
        table = rst.DynamicEmbedding(2)
        inner = (rst.optim.Adam if "state" in wrapping else Counting)(table.parameters())
        return table, inner, WRAPPINGS[wrapping](inner)

    def step(table, inner, given):
        table.zero_grad()
        table(torch.tensor([5, -1])).sin().sum().backward()
        inner.step()

    step(*(old := build()))
    old[1].state["k"], old[1].count = 7, 3
    if wrapping == "own state":
        with pytest.raises(ValueError, match="give both in a list"):
            rst.save_checkpoint(tmp_path, old[0], old[2][0])
    rst.save_checkpoint(tmp_path, old[0], old[2])
    table, inner, given = new = build()
    rst.load_checkpoint(tmp_path, table, given)
    assert inner.state["k"] == 7 and getattr(inner, "count", 3) == 3
    assert given[0].param_groups is inner.param_groups
    step(*old), step(*new)
    assert torch.equal(table(table.keys()), old[0](table.keys()))


def test_rows_of_state_that_could_not_follow_their_keys_are_refused(tmp_path):
    (table := rst.DynamicEmbedding(2))(torch.arange(3))
    (optimizer := Counting(table.parameters())).count = [table.weight.detach().clone()]
    with pytest.raises(ValueError, match="could not follow"):
        rst.save_checkpoint(tmp_path, table, optimizer)


@pytest.mark.parametrize("refuser", ["extra state", "hook", "optimizer"])
def test_a_refusal_by_the_users_code_changes_nothing(refuser, tmp_path):
    class Choosy(Extra):
        def set_extra_state(self, note):
            self.note = {"old": "old", "new": "new"}[note]

    def build(kind, note):
        model = kind(rst.DynamicEmbedding(2), Extra(nn.Linear(2, 2)), nn.BatchNorm1d(2))
        model.note = model[1].note = note
        optimizer = rst.optim.Adam(model.parameters(), lr=len(note))
        model(torch.arange(len(note))).sin().sum().backward()
        optimizer.step()
        return model, optimizer

    rst.save_checkpoint(tmp_path, *build(Extra, "other"))
    model, optimizer = build(Choosy if refuser == "extra state" else Extra, "old")
    if refuser == "hook":
        model[2].register_load_state_dict_post_hook(lambda *_: {}["other"])
    elif refuser == "optimizer":
        optimizer.register_load_state_dict_post_hook(lambda _: {}["other"])

    def states():
        tensors = {k: x for k, x in model.state_dict().items() if torch.is_tensor(x)}
        return copy.deepcopy([tensors, optimizer.state_dict()["state"]])

    before = states()
    with pytest.raises(ValueError, match="KeyError: 'other'"):
        rst.load_checkpoint(tmp_path, model, optimizer)
    assert_close(states(), before, rtol=0, atol=0)
    assert (model.note, model[1].note, optimizer.param_groups[0]["lr"]) == ("old", "old", 3)


def test_a_refused_load_does_not_run_a_parametrization(tmp_path):
    rst.save_checkpoint(tmp_path, nn.Identity())
    table = nn.utils.parametrizations.spectral_norm(nn.Embedding(9, 4))
    nn.init.normal_(table.parametrizations.weight.original)  # Its next iteration would show.
    before = copy.deepcopy(table.state_dict())
    with pytest.raises(ValueError, match="lacks"):
        rst.load_checkpoint(tmp_path, table)
    assert_close(table.state_dict(), before, rtol=0, atol=0)


def test_a_buffer_may_resize_itself_but_must_otherwise_fit(tmp_path):
    def build():
        observer = torch.ao.quantization.PerChannelMinMaxObserver()
        return nn.Sequential(rst.Embedding(3, 2), observer)

    (old := build())(torch.arange(3))
    rst.save_checkpoint(tmp_path, old)
    rst.save_checkpoint(tmp_path / "empty", new := build())
    rst.load_checkpoint(tmp_path, new)
    assert_close(new.state_dict(), old.state_dict())
    rst.save_checkpoint(tmp_path, nn.BatchNorm1d(2, affine=False))
    with pytest.raises(ValueError, match="running_mean"):
        rst.load_checkpoint(tmp_path, nn.BatchNorm1d(3, affine=False))


def test_a_hook_that_copies_tensors_is_refused_only_for_keys_and_shards(tmp_path):
    def copying(model):
        def hook(module, state, *_):
            state.update({k: x.detach().clone() for k, x in state.items()})

        model.register_state_dict_post_hook(hook)
        return model

    rst.save_checkpoint(tmp_path, old := copying(rst.Embedding(3, 2)))
    rst.load_checkpoint(tmp_path, new := copying(rst.Embedding(3, 2)))
    assert torch.equal(old.weight, new.weight)
    with pytest.raises(ValueError, match="hooks on state_dict"):
        rst.save_checkpoint(tmp_path, copying(rst.DynamicEmbedding(2)))


def test_a_pickled_optimizer_is_refused_with_a_table_of_another_moment():
    table = rst.DynamicEmbedding(2, capacity=1)
    optimizer = rst.optim.Adam(table.parameters())

    def step(table, optimizer, key):
        table(torch.tensor(key)).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    class Meanwhile:
        def __reduce__(self):
            step(table, optimizer, 2)
            return int, ()

    step(table, optimizer, 1)
    step(*pickle.loads(pickle.dumps((table, optimizer))), 1)
    with pytest.raises(ValueError, match="other keys"):
        step(*pickle.loads(pickle.dumps((table, Meanwhile(), optimizer)))[::2], 1)
