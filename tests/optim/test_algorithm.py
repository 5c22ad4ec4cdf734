"""Tests that one `Algorithm` gives a NumPy and a PyTorch optimizer, and what its defaults are."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.optim import base
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.transition import REPLAY
from rowsparse.torch.optim import base as torch_base
from tests.support.embeddings import is_behind


def average(g, w, mean, *, lr):
    mean = (mean + g) / 2
    return w - lr * mean, mean


@dataclass
class Silent(Algorithm):
    """Steps along a moving average."""

    lr: float = 1.0

    def state_shapes(self, shape):
        return {"mean": shape}

    def rule(self, step):
        return average, {"lr": self.lr}


def optimizers(answer):
    """Return the NumPy and the PyTorch class of an algorithm whose `zero_gradient` is `answer`."""
    algorithm = type("Average", (Silent,), {"zero_gradient": lambda self: answer})
    return [type("Average", (m.Optimizer,), {}, algorithm=algorithm) for m in (base, torch_base)]


def table_with_a_gradient():
    table = rst.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    table(torch.tensor(1)).backward()
    return table


def test_one_definition_serves_both_libraries():
    for_numpy, for_torch = optimizers(REPLAY)
    weight, table = np.zeros((3, 1)), table_with_a_gradient()
    for_numpy([weight], 2).step([rs.RowSparseArray([[1.0]], [1], (3, 1))])
    for_torch(table.parameters(), 2, lazy=True).step()
    assert weight.ravel().tolist() == table.weight.ravel().tolist() == [0, -1, 0]
    assert list(inspect.signature(for_numpy).parameters) == ["params", "lr", "lazy", "seed"]
    with pytest.raises(ValueError, match="lr must be finite"):
        for_torch(table.parameters(), lr=-1)
    with pytest.raises(TypeError, match=r"Average\(\) .* 'momentum'"):
        for_numpy([weight], momentum=1)


def test_a_wrong_answer_about_a_zero_gradient_is_refused():
    table = table_with_a_gradient()
    with pytest.raises(TypeError, match="must return"):
        optimizers(None)[1](table.parameters()).step()
    assert not table.weight.any()


def test_an_algorithm_that_says_nothing_of_a_zero_gradient_is_replayed():
    table = table_with_a_gradient()
    optimizer = type("Silent", (torch_base.Optimizer,), {}, algorithm=Silent)(table.parameters())
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert is_behind(table.weight)
    assert table.weight.ravel().tolist() == [0, -0.875, 0]


@pytest.mark.parametrize("library", [rs.optim, rst.optim])
def test_a_users_subclass_keeps_its_own_constructor(library):
    class Slow(library.AdamW):
        def __init__(self, params, factor):
            super().__init__(params, 0.5 / factor, weight_decay=0)

    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    optimizer = Slow([weight], 2)
    optimizer.step(*[[weight.grad]] * (library is rs.optim))
    assert weight.item() == pytest.approx(-0.25)
    assert list(inspect.signature(Slow).parameters) == ["params", "factor"]


@pytest.mark.parametrize("library", [rs.optim, rst.optim])
def test_help_puts_seed_last_and_says_how_a_pytorch_class_is_used(library):
    for name in library.__all__:
        optimizer = getattr(library, name)
        assert list(inspect.signature(optimizer).parameters)[-1] == "seed"
        assert optimizer.__doc__.count("as those of `torch.optim`") == (library is rst.optim)
        assert "Args:" in optimizer.__doc__
        assert "Raises:" in optimizer.__doc__


def by_an_integer(g, w, total, *, step):
    return w - g / step + step, total + step * g


def by_a_rows_norm(g, w, total, *, step):
    return w - g / (1 + rs.norm(g, axis=1, keepdims=True)), total + rs.sum(g * w, 1, keepdims=True)


def by_the_shape(g, w, total, *, step):
    return w - rs.tanh(g) / g.shape[0], total + g / g.shape[1]


def without_the_gradient(g, w, total, *, step):
    return w * 0.5, total + w


@pytest.mark.parametrize(
    "rule", [by_an_integer, by_a_rows_norm, by_the_shape, without_the_gradient]
)
@pytest.mark.parametrize("width", [1, 33])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_users_rule_takes_a_pending_gradient_as_it_takes_a_coo_tensor(rule, width, lazy):
    algorithm = type("Own", (Silent,), {"rule": lambda self, step: (rule, {"step": step})})
    kind = type("Own", (torch_base.Optimizer,), {}, algorithm=algorithm)
    results = []
    for reads in (False, True):
        torch.manual_seed(0)
        tables = [rst.EmbeddingBag(9 + k, width, dtype=torch.float64) for k in range(2)]
        optimizer = kind([x.weight for x in tables], lazy=lazy)
        for _ in range(6):
            optimizer.zero_grad()
            sum(x(torch.randint(9, (3, 2))).sin().sum() for x in tables).backward()
            assert not reads or all(x.weight.grad.is_sparse for x in tables)
            optimizer.step()
        results.append([[x.weight, optimizer.state[x.weight]["mean"]] for x in tables])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
