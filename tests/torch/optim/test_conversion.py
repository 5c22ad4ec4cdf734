"""Tests `convert` of an optimizer that is already in use."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"fused": True}),
        ("AdamW", {"eps": 1e-12}),
        ("Adagrad", {}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_groups_state_hooks_scheduler_and_scaler_go_on_working(name, options):
    torch.manual_seed(0)
    ours = copy.deepcopy(theirs := nn.Sequential(nn.Embedding(20, 2), nn.Linear(2, 1)))
    for model in (ours, theirs):
        groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[1].parameters()}]
        optimizer, calls = getattr(torch.optim, name)(groups, lr=0.01, **options), []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for step in range(6):
            if model is ours and step == 3:
                rst.convert(model)
                assert rst.convert(optimizer) is optimizer
                assert type(optimizer) is getattr(rst.optim, name)
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([step, 9])).sin().sum()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
        assert len(calls) == 6
    assert ours[0].weight.grad.is_sparse
    assert_close(ours.state_dict(), theirs.state_dict())


def test_what_we_lack_is_refused_and_left_as_it_is():
    p = nn.Parameter(torch.ones(3))
    with pytest.raises(TypeError, match=r"LBFGS.*Adagrad, Adam"):
        rst.convert(torch.optim.LBFGS([p]))
    with pytest.raises(ValueError, match="differentiable"):
        rst.convert(optimizer := torch.optim.SGD([p], differentiable=True))
    assert type(optimizer) is torch.optim.SGD


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_parameter_that_is_listed_twice_steps_twice(name, options):
    torch.manual_seed(0)
    ours = rst.convert(copy.deepcopy(theirs := nn.Embedding(20, 2)))
    for table, library in ((ours, rst.optim), (theirs, torch.optim)):
        optimizer = getattr(library, name)([table.weight] * 2, lr=0.1, weight_decay=0.1, **options)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.tensor([step])).sin().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())
