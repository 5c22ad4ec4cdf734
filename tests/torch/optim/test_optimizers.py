"""Tests the optimizers against PyTorch's, and against known values where PyTorch has none."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.copies import through_a_file
from tests.support.embeddings import after, backward, table
from tests.support.twins import Model, distance, train, twins


def test_grad_scaler():
    a, b, ids = table(), table(), torch.tensor([0, 1])
    optimizer = rst.optim.SGD([a.weight, b.weight], lr=1)
    scaler = torch.amp.GradScaler(ids.device.type)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(((a(ids) + b(ids)) * factor).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert a.weight.tolist() == b.weight.tolist() == [[-1], [-1]]
    assert a.weight.grad._indices().data_ptr() != b.weight.grad._indices().data_ptr()


def test_lazy_rules():
    zero, near = [(0, 0)], lambda *values: pytest.approx(values, rel=2e-6)
    for name in ("SGD", "AdamW"):
        options = {"lr": 0.1, "weight_decay": 0.5, "lazy": True}
        assert after([zero] * 3, name, table(start=1.0), **options) == near(0.857375, 1)
    lazy = {"name": "Adam", "lazy": True}
    assert after([[(0, 1)], [(1, 1)]], lr=0.1, **lazy) == near(-0.1, -0.0744137)
    assert after([[(0, 1)], zero], lr=0.1, **lazy) == near(-0.1670058, 0)
    assert after([[(0, 1e-8)]], lr=1, **lazy) == near(-0.5, 0)
    assert after([[(0, 1e-8)]], "SparseAdam", lr=1) == near(-0.0306534, 0)
    assert after([zero] * 999 + [[(1, 1)]], lr=1, **lazy) == near(0, -2.514566)
    assert after([[], [(1, 1)]], lr=0.1, **lazy) == near(0, -0.0744137)
    assert after([None, [(1, 1)]], lr=0.1, **lazy) == near(0, -0.1)


def test_half_tables():
    module = table(start=1.0, dtype=torch.float16)
    assert after([[(0, 1e-4), (1, 0)]], "Adam", module, lr=0.125, lazy=True) == pytest.approx(
        [0.875, 1], abs=1e-3
    )
    module = table(1, 1.0, torch.bfloat16, width=4096)
    after([[(0, 1)]] * 100, "Adam", module, lazy=True)
    assert module.weight.float().mean().item() == pytest.approx(0.9, abs=2e-3)
    backward(module := table(dtype=torch.bfloat16), [(0, 1)] * 4096)
    assert module.weight.grad.values() == 4096


def test_state_of_a_half_table_comes_back_bit_for_bit():
    module = table(start=1.0, dtype=torch.bfloat16)
    optimizer, other = (rst.optim.Adam(module.parameters(), lazy=True) for _ in range(2))
    backward(module, [(0, 0.3)])
    optimizer.step()
    other.load_state_dict(through_a_file(optimizer.state_dict(), weights_only=True))
    assert other.state[module.weight]["exp_avg"].dtype == torch.float32
    assert_close(other.state[module.weight], optimizer.state[module.weight], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("tied", [False, True])
def test_training_equals_the_dense_twin(name, tied):
    models = twins(Model(tied))
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        tables = [model.users.weight, model.items.weight]
        groups = [{"params": tables, "lr": 0.1}, {"params": model.layers.parameters()}]
        optimizer = getattr(library, name)(groups, lr=0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        train(model, optimizer, range(300), schedule, lambda step: {"with_head": tied})
    assert distance(*models) < 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"lr": torch.tensor(0.01, dtype=torch.float64)}),
    ],
)
def test_dense_gradients_and_state_move_both_ways(name, options):
    ours, theirs = Model().double(), Model().double()
    kinds = getattr(rst.optim, name), getattr(torch.optim, name)
    train(theirs, kinds[1](theirs.parameters(), **options), range(12))
    state = None
    for k in range(4):
        optimizer = kinds[k % 2](ours.parameters(), **options)
        if state:
            optimizer.load_state_dict(state)
        train(ours, optimizer, range(3 * k, 3 * k + 3))
        state = copy.deepcopy(optimizer).state_dict()
    assert distance(ours, theirs) < 1e-6


def test_sparse_adam_equals_torchs_on_a_plain_embedding():
    modules = [nn.Embedding.from_pretrained(torch.ones(50, 3), False, sparse=True) for _ in "ab"]
    for module, library in zip(modules, (rst.optim, torch.optim), strict=True):
        optimizer = library.SparseAdam(module.parameters(), lr=0.1)
        torch.manual_seed(0)
        for _ in range(30):
            optimizer.zero_grad()
            optimizer.step(lambda m=module: m(torch.randint(50, (20,))).sin().sum().backward())
    assert distance(*modules) < 1e-6


def test_rowwise_adagrad():
    module = table(width=2)
    module(torch.tensor([1])).backward(torch.tensor([[1.0, 7.0]]))
    optimizer = rst.optim.RowwiseAdagrad(module.parameters(), lr=1)
    optimizer.step()
    assert optimizer.state[module.weight]["sum"].tolist() == [0, 25]
    assert_close(module.weight[1], torch.tensor([-0.2, -1.4]))


def test_a_bad_gradient_changes_nothing():
    good, bad = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2, 1))
    good.grad = torch.ones(2)
    bad.grad = torch.sparse_coo_tensor([[7]], [[1.0]], (2, 1), check_invariants=False)
    optimizer = rst.optim.Adagrad([good, bad])
    with pytest.raises(IndexError, match="7"):
        optimizer.step()
    assert good.tolist() == [1, 1]
    assert not optimizer.state
    for options in ({"lr": -1}, {"betas": (1, 0.5)}, {"capturable": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            rst.optim.Adam([good], **options)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "RMSprop"])
def test_a_complex_parameter_and_a_tensor_as_the_rate(name):
    results = []
    for library, utils in ((rst.optim, rst), (torch.optim, nn.utils)):
        p = nn.Parameter(torch.tensor([1 + 2j, -1j]))
        optimizer = getattr(library, name)([p], lr=torch.tensor([0.1]), weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (p * 2j - 1).abs().sum().backward()
            utils.clip_grad_norm_([p], 1.0)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append((p, {k: x for k, x in optimizer.state[p].items() if k != "step"}))
    torch.testing.assert_close(*results)


def test_adagrad_shares_its_state():
    module = rst.Embedding.from_pretrained(torch.ones(3, 1), freeze=False)
    optimizer = rst.optim.Adagrad(module.parameters(), initial_accumulator_value=3)
    optimizer.share_memory()
    module(torch.tensor([1])).sum().backward()
    optimizer.step()
    total = optimizer.state[module.weight]["sum"]
    assert total.is_shared() and total.ravel().tolist() == [3, 4, 3]


def test_libraries_that_list_optimizers_by_name_pass_ours_by():
    """PyKEEN's `class_resolver` walks down from PyTorch's base class, and refuses a name twice."""
    found = [torch.optim.Optimizer]
    for kind in found:
        found += kind.__subclasses__()
    assert torch.optim.Adam in found
    assert not {getattr(rst.optim, name) for name in rst.optim.__all__} & set(found)
