"""Tests mixed precision, and models that move or span devices, against dense PyTorch."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from tests.support.embeddings import is_behind
from tests.support.staging import free_interpreter_views
from tests.support.twins import twins

pytestmark = pytest.mark.triton

CLOSED_FORM = "AdamW", {"lr": 0.05, "weight_decay": 0.3, "eps": 1e-12}
REPLAYED = "Adam", {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3}
MOMENTUM = "SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}


class Scorer(nn.Module):
    """A table and a dense layer, which may be on two devices."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer = nn.EmbeddingBag(300, 4), nn.Linear(4, 4, bias=False)

    def forward(self, step):
        ids = torch.tensor([[step, 7], [7, 20 + step % 2]], device=self.table.weight.device)
        return self.layer(self.table(ids).to(self.layer.weight.device))


def both_sides(model, name, options):
    """Return our model and its dense twin, each with its optimizer and its way to clip."""
    parts = zip(twins(model), (rst.optim, torch.optim), (rst, nn.utils), strict=True)
    return [
        (m, getattr(library, name)(m.parameters(), **options), utils.clip_grad_norm_)
        for m, library, utils in parts
    ]


def backward(model, optimizer, step):
    optimizer.zero_grad()
    model(step).sin().sum().backward()


def update(model, optimizer, clip):
    clip(model.parameters(), 0.5)
    free_interpreter_views()
    optimizer.step()


def assert_same_training(ours, theirs, tolerance=1e-5):
    """Compare the weights and the optimizers' state, wherever they are."""
    found = [
        (model.state_dict(), [{**optimizer.state[p], "step": 0} for p in model.parameters()])
        for model, optimizer, _ in (ours, theirs)
    ]
    assert_close(*found, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("unscales", [False, True], ids=["plain", "clipped"])
def test_grad_scaler_skips_the_step_whose_table_overflows(unscales, device):
    sides, scales = both_sides(Scorer().to(device), *CLOSED_FORM), []
    for model, optimizer, clip in sides:
        scaler = torch.amp.GradScaler(device.type, init_scale=1024, growth_interval=2)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(step).sin().sum()
            if step == 1:
                loss = loss + model.table(torch.tensor([[9]], device=device)).sum() * torch.inf
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(optimizer)
                clip(model.parameters(), 0.5)
            free_interpreter_views()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert scales == [1024, 512, 512, 1024] * 2
    assert is_behind(sides[0][0].table.weight)
    assert_same_training(*sides)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_leaves_the_table_and_its_gradient_in_float32(dtype, device):
    sides = both_sides(Scorer().to(device), *MOMENTUM)
    for model, optimizer, _ in sides:
        scaler = torch.amp.GradScaler(device.type, 256, enabled=dtype is torch.float16)
        for step in range(2):
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype):
                out = model(step)
            scaler.scale(out.float().sin().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (out.dtype, model.table.weight.grad.dtype) == (dtype, torch.float32)
    assert sides[0][0].table.weight.grad.is_sparse
    assert_same_training(*sides, tolerance=torch.finfo(dtype).eps)


def move(model, place, device):
    """Move a model to "cpu" or to "card", and return the context in which it then runs.

    The interpreter has one device, so there a move is to new memory and to the other backend.
    """
    if device.type == "cuda":
        model.to(device if place == "card" else "cpu")
        return nullcontext()
    model._apply(torch.clone)
    return rs.use_backend("triton" if place == "card" else "numba")


@pytest.mark.parametrize(
    ("places", "rule", "with_gradient"),
    [
        (["cpu", "card", "cpu"], CLOSED_FORM, False),
        (["card", "cpu", "card"], REPLAYED, False),
        (["cpu", "card", "cpu"], MOMENTUM, True),
    ],
    ids=["there and back", "back and there", "between backward and step"],
)
def test_a_model_moves_with_its_pending_steps_and_state(places, rule, with_gradient, device):
    ours, theirs = both_sides(Scorer(), *rule)  # The twin stays on the CPU.
    model, optimizer, _ = ours
    for k, place in enumerate(places):
        with move(model, place, device):
            for step in (2 * k, 2 * k + 1):
                for side in (ours, theirs):
                    if not (with_gradient and k and step == 2 * k):  # or it has come along
                        backward(*side[:2], step)
                    update(*side)
            if with_gradient:
                backward(*ours[:2], 2 * k + 2), backward(*theirs[:2], 2 * k + 2)
        assert is_behind(model.table.weight)
        state = [x for s in optimizer.state.values() for key, x in s.items() if key != "step"]
        expected = device if place == "card" else torch.device("cpu")
        assert {x.device for x in (*state, *model.parameters())} == {expected}
    assert_same_training(ours, theirs)


@pytest.mark.parametrize(
    ("on_the_card", "rule"),
    [("layer", CLOSED_FORM), ("table", MOMENTUM)],
    ids=["a CPU table", "a CPU layer"],
)
def test_one_optimizer_for_a_model_on_two_devices(on_the_card, rule, device):
    ours, theirs = both_sides(Scorer(), *rule)  # The twin stays on the CPU.
    getattr(ours[0], on_the_card).to(device)
    for side in (ours, theirs):
        for step in range(3):
            backward(*side[:2], step)
            update(*side)
    weight = ours[0].table.weight
    assert is_behind(weight) and weight.grad.is_sparse
    assert weight.device.type == (device.type if on_the_card == "table" else "cpu")
    assert_same_training(ours, theirs)
