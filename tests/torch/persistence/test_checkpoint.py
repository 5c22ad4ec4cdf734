"""Tests `save_checkpoint` and `load_checkpoint` in one process.

Checkpoints of several ranks are tested in tests/torch/distributed/test_ranks.py.
"""

import copy
import os
import sys
from unittest import mock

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
    assert len(os.listdir(saved)) == 2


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
    assert_close(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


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


def test_damage_is_found_before_anything_changes(saved):
    (file,) = saved.glob("*/*.distcp")
    data, last = file.read_bytes(), unbroken(4)[0].top.weight.detach().numpy().tobytes()
    assert last in data
    for damaged in (data[:-99], data.replace(last, bytes(len(last))), b""):
        file.write_bytes(damaged)
        assert_refused(saved, *start(1), "damaged")
    (saved / ".metadata").write_bytes(b"")
    assert_refused(saved, *start(1), "damaged")


def test_the_folder_has_a_whole_checkpoint_at_every_moment_of_a_save(tmp_path):
    table, seen = rst.Embedding(3, 1), []

    def load_now(frame, event, function):
        if event == "c_return" and getattr(function, "__module__", None) in ("posix", "io", "_io"):
            rst.load_checkpoint(tmp_path, new := rst.Embedding(3, 1))
            seen.append(new.weight.unique().item())

    for value in (1, 2):
        nn.init.constant_(table.weight, value)
        sys.setprofile(load_now if value == 2 else None)
        try:
            rst.save_checkpoint(tmp_path, table)
        finally:
            sys.setprofile(None)
    assert seen == sorted(seen) and set(seen) == {1, 2}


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
    with pytest.raises(ValueError, match=r"parameter 0 must have the shape \(3,\)"):
        rst.load_checkpoint(tmp_path, *build(5))
    with pytest.raises(ValueError, match="table that the model lacks"):
        rst.save_checkpoint(tmp_path, run[0], rst.optim.Adam(rst.DynamicEmbedding(1).parameters()))
