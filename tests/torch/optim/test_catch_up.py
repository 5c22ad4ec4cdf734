"""Tests that with `lazy=False`, pending steps add up to PyTorch's steps on dense gradients."""

import copy
import gc
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.optim.closed_form import ClosedFormRing
from rowsparse.torch.table.store import store_of
from tests.support.copies import through_a_file, through_a_pickle
from tests.support.embeddings import after, backward, is_behind, table
from tests.support.twins import RULES, Model, distance, train, twins

EACH_RULE = pytest.mark.parametrize(("name", "options"), RULES)


def pairs(model, name="AdamW", options=RULES[0][1]):
    libraries = zip(twins(model), (rst.optim, torch.optim), strict=True)
    return [(m, getattr(library, name)(m.parameters(), **options)) for m, library in libraries]


def test_rows_outside_the_batch_reach_the_known_values_of_dense_training():
    for name in ("SGD", "AdamW"):
        found = after([[(0, 0)]] * 3, name, table(start=1.0), lr=0.1, weight_decay=0.5)
        assert found == pytest.approx([0.857375] * 2)
    assert after([[(0, 1)], [(1, 1)]], "Adam", lr=0.1) == pytest.approx([-0.1670058, -0.0744137])
    found = after([[(0, 1)], [(1, 1)], [(1, 1)]], "SGD", lr=0.1, momentum=0.9)
    assert found == pytest.approx([-0.271, -0.29])
    assert after([[(0, 1)], [], None], "Adam", lr=0.1) == pytest.approx([-0.1670058, 0])


@EACH_RULE
def test_training_equals_the_dense_twin(name, options):
    both = pairs(Model(), name, options)
    for model, optimizer in both:
        schedule = lr_scheduler.OneCycleLR(  # which also cycles momentum and the first beta
            optimizer, options["lr"], 300, cycle_momentum=len(options) > 2 or name != "SGD"
        )
        train(model, optimizer, range(300), schedule, lambda step: {"with_items": step % 7 != 3})
    assert is_behind(both[0][0].users.weight)
    assert distance(both[0][0], both[1][0]) < 1e-4


@pytest.mark.parametrize("seed", range(30))
def test_random_gaps_schedules_and_scales(seed):
    rng = np.random.default_rng(seed)
    name, options = RULES[seed % 5]
    height, scale = rng.choice([3, 40, 3000]), 10.0 ** rng.choice([0, -4, -6, -7, -8])
    both = pairs(nn.Embedding(height, 3, dtype=torch.float64), name, options)
    start = both[1][0].weight.detach().clone()
    for _ in range(150):
        ids = torch.tensor((height * rng.random(rng.integers(4)) ** 4).astype(int))
        head = torch.tensor(scale * rng.normal(size=(len(ids), 3)))
        lr, steps = options["lr"] * rng.choice([0, 0.1, 1, 2]), rng.choice([1, 1, 1, 2])
        for module, optimizer in both:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            module(ids).backward(head)
            for _ in range(steps):
                optimizer.step()
    (ours, optimizer), (theirs, reference) = both
    error = (ours.weight - theirs.weight).norm() / (theirs.weight - start).norm()
    assert error < (1e-9 if name == "SGD" else 1e-6)
    for key, x in reference.state[theirs.weight].items():
        found = optimizer.state[ours.weight][key]
        assert_close(found, x, rtol=1e-9, atol=0, check_dtype=False, check_device=key != "step")


SCHEDULES = {
    "steady": lambda step: {},
    "warm-up and decay": lambda step: {"lr": min(step / 200, (400 - step) / 200)},
    "a late start": lambda step: {"lr": 1e-9 if step < 130 else 1.0},
    "jumping betas": lambda step: {"betas": (0.9, 0.999 if step % 100 < 50 else 0.9999)},
    "cycling betas": lambda step: {"betas": (0.85 + abs(step % 200 - 100) / 1000, 0.98)},
    "jumping eps": lambda step: {"eps": 1e-8 if step % 100 < 50 else 1e-6},
}


@pytest.mark.parametrize(
    ("schedule", "betas", "whole_reads"),
    [
        *[(name, (0.9, 0.95), ()) for name in SCHEDULES],
        *[("warm-up and decay", x, ()) for x in ((0.9, 0.999), (0.9, 0.98), (0.8, 0.995))],
        ("steady", (0.9, 0.999), (2, 30)),
        ("a late start", (0, 0.95), (2, 30)),
    ],
)
def test_adam_catches_up_to_rounding_from_any_step(schedule, betas, whole_reads):
    """Row `k` has one gradient, at step `k + 1`, whose columns run from far below `eps` to 1."""
    sizes = torch.logspace(-10, 0, 11, dtype=torch.float64)[None]
    table = nn.Embedding.from_pretrained(torch.zeros(20_000, 11).double(), freeze=False)
    both = [(rst.convert(table), rst.optim)]
    both += [(nn.Embedding.from_pretrained(torch.zeros(320, 11).double(), False), torch.optim)]
    for module, library in both:
        optimizer = library.Adam(module.parameters(), 1.0, tuple(map(float, betas)))
        for step in range(1, 381):
            optimizer.param_groups[0].update(SCHEDULES[schedule](step))
            optimizer.zero_grad()
            ids = torch.arange(320)[step - 1 : step]
            module(ids).backward(sizes[: len(ids)])
            optimizer.step()
            if step in whole_reads:
                module.weight.detach()
    assert type(store_of(table.weight).history.ring) is ClosedFormRing
    assert_close(table.weight[:320], both[1][0].weight, rtol=1e-6, atol=0)
    assert_close(table.weight[:320, -1], both[1][0].weight[:, -1], rtol=1e-9, atol=0)


def raw(module):
    return next(module.parameters()).detach()


READS = {
    "lookup": lambda module, optimizer: module(torch.arange(50)),
    "inference": lambda module, optimizer: torch.inference_mode()(module)(torch.arange(50)),
    "weight": lambda module, optimizer: module.weight,
    "state_dict": lambda module, optimizer: nn.Sequential(module).state_dict()["0.weight"],
    "eval": lambda module, optimizer: raw(nn.Sequential(module).eval()),
    "pickle": lambda module, optimizer: raw(through_a_pickle(module)),
    "deepcopy": lambda module, optimizer: raw(copy.deepcopy((optimizer, module))[1]),
    "to": lambda module, optimizer: raw(module.double()).float(),
    "sync": lambda module, optimizer: optimizer.sync() or raw(module),
    "compiled": lambda module, _: torch.compile(lambda: module.weight * 1, backend="eager")(),
}


@pytest.mark.parametrize("read", READS)
def test_every_read_is_up_to_date(read):
    both = pairs(nn.Embedding(50, 2))
    for first in (0, 5):
        for module, optimizer in both:
            for step in range(first, first + 5):
                module.float().zero_grad()
                backward(module, [(step, 1)])
                optimizer.step()
        expected = both[1][0].weight
        assert is_behind(both[0][0].weight)
        assert_close(READS[read](*both[0]), expected)


def test_reading_the_weight_at_every_step_warns_once():
    module = table()
    optimizer = rst.optim.AdamW(module.parameters())
    for every, count in ((2, 0), (1, 1)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for step in range(10):
                backward(module, [(0, 1)])
                optimizer.step()
                assert step % every or module.weight.sum() < 0
        assert [w.filename for w in caught] == [__file__] * count


@pytest.mark.parametrize("when", ["before", "frozen", "after"])
def test_an_output_layer_that_is_tied_and_seldom_used(when, request):
    both = pairs(Model(tied=when != "after"))
    if when == "frozen":
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    for model, optimizer in both:
        train(model, optimizer, range(10))
        if when == "after":
            model.head.weight = next(model.items.parameters())
        train(model, optimizer, range(10, 40), options=lambda step: {"with_head": step % 9 == 8})
    assert distance(both[0][0], both[1][0]) < 1e-5


def test_steps_that_grad_scaler_skips():
    both = pairs(nn.Embedding(9, 2))
    for module, optimizer in both:
        scaler = torch.amp.GradScaler(module.weight.device.type)
        for step in range(9):
            optimizer.zero_grad()
            loss = module(torch.tensor([step])).sum() * (float("inf") if step % 3 == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert distance(both[0][0], both[1][0]) < 1e-6


@EACH_RULE
@pytest.mark.parametrize("order", [1, -1])
def test_checkpoints_and_a_switch_from_torch(name, options, order):
    ours, theirs = pairs(Model(), name, options)
    train(*theirs, range(10))
    saved = through_a_file([part.state_dict() for part in theirs], weights_only=False)
    train(*theirs, range(10, 40))
    for first in (10, 25):
        train(*ours, range(100, 105))  # leaves steps pending, which loading must not apply
        for part, state in list(zip(ours, saved, strict=True))[::order]:
            part.load_state_dict(state)
        train(*ours, range(first, first + 15))
        saved = [through_a_file(x.state_dict(), weights_only=False) for x in ours[::order]][::order]
    assert distance(ours[0], theirs[0]) < 1e-5


def test_a_new_optimizer_takes_over_the_pending_steps_of_the_old_one():
    models = twins(Model())
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        for k, (name, options) in enumerate(RULES):
            train(model, getattr(library, name)(model.parameters(), **options), range(k, k + 5))
    assert distance(*models) < 1e-5


def test_max_norm_and_padding():
    both = pairs(nn.Embedding(9, 4, padding_idx=0, max_norm=1.0))
    for module, optimizer in both:
        for step in range(40):
            optimizer.zero_grad()
            module(torch.tensor([0, step % 9])).sin().sum().backward()
            optimizer.step()
    assert distance(both[0][0], both[1][0]) < 1e-5


def test_half_tables_decay_on_average():
    module = table(2, 1.0, torch.bfloat16, width=4096)
    after([[(0, 0)]] * 100, "AdamW", module, lr=1e-3, weight_decay=1.0)
    assert module.weight.float().mean(1).tolist() == pytest.approx([0.999**100] * 2, abs=2e-3)


def test_long_runs_keep_their_size_and_count_in_64_bits():
    module = table(100, 1.0)
    optimizer = rst.optim.AdamW(module.parameters(), lr=1e-3, weight_decay=1e-3)
    backward(module, [(0, 0)])
    optimizer.step()
    state = optimizer.state_dict()
    state["state"][0]["step"] += 2**40
    optimizer.load_state_dict(state)
    sizes = []
    for _ in range(2):
        for _ in range(2500):
            optimizer.step()
        history = store_of(module.weight).history
        sizes.append(len(pickle.dumps((history.ring._arrays, history._slots))))
    assert sizes[1] <= sizes[0] + 8
    assert module.weight[1].item() == pytest.approx((1 - 1e-6) ** 5001, rel=2e-6)
    assert optimizer.state_dict()["state"][0]["step"] == 2**40 + 5001


def test_a_plain_module_takes_dense_steps_with_one_warning():
    ours, theirs = (nn.Embedding.from_pretrained(torch.ones(9, 2), False) for _ in range(2))
    ours.sparse = True
    with warnings.catch_warnings(record=True, action="always") as caught:
        for module, library in ((ours, rst.optim), (theirs, torch.optim)):
            optimizer = library.AdamW(module.parameters(), lr=0.1)
            for step in range(5):
                optimizer.zero_grad()
                backward(module, [(step, 1), (step, 2)])
                optimizer.step()
    assert_close(ours.weight, theirs.weight)
    ((message, file),) = [(str(w.message), w.filename) for w in caught]
    assert "rst.convert" in message and file == __file__
