"""Tests `RowwiseAdam` against its formula on dense float64 arrays."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from tests.support.embeddings import is_behind


class Formula:
    def __init__(self, w):
        self.w, self.m, self.v, self.t = np.array(w, float), 0.0, 0.0, 0

    def step(self, g, lr, betas, weight_decay=0.01, eps=1e-8, maximize=False):
        (b1, b2), self.t, g = betas, self.t + 1, -g if maximize else g
        m = b1 * self.m + (1 - b1) * g
        self.m = m if b1 else 0.0
        self.v = b2 * self.v + (1 - b2) * np.mean(g * g, tuple(range(1, g.ndim)), keepdims=True)
        divisor = (1 - b1**self.t) * (np.sqrt(self.v / (1 - b2**self.t)) + eps)
        self.w = self.w * (1 - lr * weight_decay) - lr * m / divisor


@pytest.mark.parametrize("shape", [(), (5,), (5, 3), (4, 2, 3), (0, 3)])
@pytest.mark.parametrize("b1", [0, 0.8])
def test_dense_gradients_of_any_shape(shape, b1):
    rng, options = np.random.default_rng(0), {"lr": 0.1, "betas": (b1, 0.9), "maximize": not b1}
    w = rng.normal(size=shape)
    formula, p = Formula(w), torch.tensor(w, requires_grad=True)
    ours, theirs = rs.optim.RowwiseAdam([w], **options), rst.optim.RowwiseAdam([p], **options)
    for _ in range(4):
        g = rng.normal(size=shape)
        p.grad = torch.tensor(g)
        formula.step(g, **options)
        ours.step([g])
        theirs.step()
    np.testing.assert_allclose(w, formula.w, rtol=1e-12)
    assert_close(p.detach(), torch.tensor(formula.w))
    shapes = {name: x.shape for name, x in theirs.state[p].items()}
    assert shapes == {"step": (), "exp_avg_sq": shape[:1], **({"exp_avg": shape} if b1 else {})}


BETAS = {
    "usual": lambda step: (0.9, 0.95),
    "no first moment": lambda step: (0, 0.99),
    "to and from zero": lambda step: (0.9 * (step // 20 % 2), 0.999),
    "replayed": lambda step: (0.95, 0.9),
}


@pytest.mark.parametrize("betas", BETAS)
def test_missed_steps_are_caught_up_across_a_checkpoint(betas):
    rng, module = np.random.default_rng(0), rst.Embedding(300, 5, dtype=torch.float64)
    formula = Formula(module.weight.tolist())
    optimizer = rst.optim.RowwiseAdam(module.parameters())
    for step in range(90):
        options = {"lr": 0.1 * min(step / 30, 1), "betas": BETAS[betas](step), "weight_decay": 0.1}
        optimizer.param_groups[0].update(options)
        if step in (20, 45):
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = rst.optim.RowwiseAdam(module.parameters())
            optimizer.load_state_dict(saved)
        ids, g = rng.integers(60, size=3), np.zeros((300, 5))
        head = rng.normal(size=(3, 5)) * 10.0 ** -(ids[:, None] % 10)
        np.add.at(g, ids, head)
        optimizer.zero_grad()
        module(torch.tensor(ids)).backward(torch.tensor(head))
        optimizer.step()
        formula.step(g, **options)
    assert is_behind(module.weight)
    assert_close(module.weight.detach(), torch.tensor(formula.w), rtol=0, atol=1e-6)


def test_a_first_moment_is_forgotten_while_it_is_not_kept():
    rng, w = np.random.default_rng(0), np.ones((4, 3))
    formula, optimizer = Formula(w), rs.optim.RowwiseAdam([w], lr=0.1)
    for b1 in (0.9, 0.9, 0, 0.9, 0, 0, 0.5):
        optimizer.betas, g = (b1, 0.95), rng.normal(size=w.shape)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step([g])
        formula.step(g, 0.1, (b1, 0.95))
        assert ("params[0].exp_avg" in optimizer.state_dict()) == bool(b1)
    np.testing.assert_allclose(w, formula.w, rtol=1e-12)


@pytest.mark.both_backends
@pytest.mark.parametrize(("b1", "width"), [(0.9, 1100), (0, 3)])
def test_each_row_decays_its_second_moment_once(b1, width):
    module = rst.Embedding(6, width)
    formula = Formula(module.weight.tolist())
    optimizer = rst.optim.RowwiseAdam(module.parameters(), lr=0.1, betas=(b1, 0.95))
    for row in (0, 1, 2, 0):
        g = np.zeros((6, width))
        g[row] = np.arange(width) + 1
        optimizer.zero_grad()
        module(torch.tensor([row])).backward(torch.tensor(g[None, row]).float())
        optimizer.step()
        formula.step(g, 0.1, (b1, 0.95))
    assert is_behind(module.weight)
    assert_close(module.weight.detach(), torch.tensor(formula.w).float())
    assert_close(
        optimizer.state[module.weight]["exp_avg_sq"], torch.tensor(formula.v[:, 0]).float()
    )
