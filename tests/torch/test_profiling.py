"""Tests that the warning and the profile name the table, the line and the cause of a dense step."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel._functions import Broadcast

import rowsparse.torch as rst

IDS, GRAPH = torch.tensor([3, 5, 3]), torch.eye(50).to_sparse()


def constrain(table):
    with torch.no_grad():
        table.weight.clamp_(-1, 1)  # The warning must name this line.


# Each is a function that returns a term of the loss, and words that the message must have.
USES = [
    (lambda m: F.cross_entropy(m(IDS) @ m.weight.T, IDS), "SampledSoftmaxLoss"),
    (lambda m: m.weight.square().sum(), "weight_decay"),
    (lambda m: m.weight.norm() ** 2, "weight_decay"),
    (lambda m: m.weight.norm(), "Penalize only"),
    (lambda m: m.weight.pow(2).sum().sqrt(), "Penalize only"),
    (lambda m: F.cross_entropy(-(m.weight - 1).norm(dim=1), IDS[0]), "SampledSoftmaxLoss"),
    (lambda m: (m.weight.T @ m.weight).sum(), "only the rows that the loss needs"),
    (lambda m: m.weight.abs().sum(), "Penalize only"),
    (lambda m: torch.sparse.mm(GRAPH, m.weight)[IDS].sum(), "neighbours"),
    (lambda m: F.normalize(m.weight)[IDS].sum(), "Look the rows up first"),
    (lambda m: m.weight.data.device, "w.device"),
    (lambda m: m.weight.data[0].zero_().sum(), "w[0] under torch.no_grad()"),
    (lambda m: m.eval().train(), "eval() less often"),
    (constrain, "max_norm"),
]


def build(convert=True, height=50):
    torch.manual_seed(0)
    model = nn.ModuleDict({"item": nn.Embedding(height, 4), "bias": nn.Embedding(20, 1)})
    return rst.convert(model) if convert else model


def train(model, use=lambda _: None, steps=12, library=rst.optim):
    optimizer = library.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        terms = [term for table in model.values() for term in (use(table), table(IDS).sum())]
        sum(term for term in terms if torch.is_tensor(term)).backward()
        optimizer.step()


@pytest.mark.parametrize(("use", "remedy"), USES)
def test_the_remedy_fits_the_cause(use, remedy):
    line = use.__code__.co_firstlineno + (2 if use is constrain else 0)
    model, profiled = build(), build()
    del model["bias"], profiled["bias"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model, use)
        with rst.profile(profiled) as report:
            train(profiled, use)
    (warning,) = caught
    assert (warning.category, warning.lineno) == (rst.DenseStepWarning, line)
    for text in (str(warning.message), str(report).splitlines()[0]):
        assert all(x in text for x in ("item.weight", "50 x 4", f"{__file__}:{line}", remedy))
        assert ("weight_decay" in text) == (remedy == "weight_decay")
    assert torch.equal(model["item"].weight, profiled["item"].weight)


def test_data_parallel_is_named_as_the_cause(monkeypatch):
    """PyTorch's own `replicate` runs, with copies on the CPU in place of those between GPUs."""

    def copy_twice(_, devices, *tensors):
        return tuple(x.clone() for _ in devices for x in tensors)

    def add_up(_, first, second):
        return None, first + second

    monkeypatch.setattr(Broadcast, "forward", staticmethod(copy_twice))
    monkeypatch.setattr(Broadcast, "backward", staticmethod(add_up))
    table = build()["item"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(
            nn.ModuleDict({"item": table}),
            lambda m: sum(r(IDS).sum() for r in nn.parallel.replicate(m, [0, 1])),
        )
    (warning,) = caught
    assert all(x in str(warning.message) for x in ("nn.DataParallel copies", "torchrun"))


@pytest.mark.usual_sizes
def test_a_small_table_gives_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(build(height=40_000), lambda table: table.weight.square().sum(), steps=2)
    assert ["'item.weight'" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_report_lists_tables_and_tall_parameters_and_changes_nothing(is_converted):
    models = [build(is_converted) for _ in range(2)]
    for model, context in zip(models, (nullcontext, rst.profile), strict=True):
        model.tall = nn.Parameter(torch.ones(10_000))
        with context(model) as report:
            train(model, lambda _, m=model: m.tall[IDS].sum(), steps=3, library=torch.optim)
    tall, item, _, end = str(report).splitlines()
    assert tall.startswith("tall (10000): not converted, 2 rows a step; dense")
    assert "rst.convert" in tall and "% of the time" in end
    assert item.endswith("converted, 2 rows a step; sparse") == is_converted
    assert type(model.tall) is nn.Parameter and not vars(model.tall)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
