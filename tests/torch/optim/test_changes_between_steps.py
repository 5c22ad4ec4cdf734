"""Tests that bound lookups and updates notice whatever changes between two steps.

A call that repeats is *bound*: later calls reuse its prepared launch and skip most checks.
"""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch import internals
from rowsparse.torch.table.store import store_of
from tests.support.embeddings import is_behind
from tests.support.twins import REPLAYED, RULES, Model, distance, train, twins


def rebind(convert):
    def change(module, optimizer):
        state = optimizer.state[module.weight]
        state.update({k: convert(x) for k, x in state.items() if k != "step"})
        module.weight.data = convert(module.weight.data)

    return change


CHANGES = {
    "storage": rebind(torch.clone),
    "dtype": rebind(torch.Tensor.double),
    "taller": rebind(lambda x: torch.cat([x, x])),
    "wider": rebind(lambda x: torch.cat([x, x], 1)),
    "strides": rebind(lambda x: x.T.contiguous().T),
    "rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.3),
    "flag": lambda _, optimizer: optimizer.param_groups[0].update(maximize=True),
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "count": lambda module, optimizer: optimizer.state[module.weight]["step"].add_(7),
    "state": lambda _, optimizer: optimizer.state.clear(),
    "padding": lambda module, _: setattr(module, "padding_idx", 3),
    "mode": lambda module, _: setattr(module, "mode", "sum"),
    "max_norm": lambda module, _: setattr(module, "max_norm", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
def test_a_change_between_steps(change, name):
    torch.manual_seed(0)
    models = twins(nn.EmbeddingBag(20, 4))
    for module, library in zip(models, (rst.optim, torch.optim), strict=True):
        optimizer = getattr(library, name)(module.parameters(), lr=0.1)
        for step in range(6):
            optimizer.zero_grad()
            if step == 3:
                CHANGES[change](module, optimizer)
            if (change, name, step) == ("state", "Adagrad", 3):
                # PyTorch's Adagrad makes its state only in its constructor.
                optimizer = library.Adagrad(module.parameters(), lr=0.1)
            module(torch.tensor([[step, 3], [len(module.weight) - 1, 0]])).sin().sum().backward()
            optimizer.step()
    assert_close(models[0].weight, models[1].weight, rtol=1e-4, atol=1e-5)


def test_a_table_that_shrank_refuses_its_old_ids_and_state():
    module = rst.Embedding(20, 2)
    optimizer = rst.optim.Adagrad(module.parameters())
    for _ in range(2):
        module(torch.tensor([19])).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    module.weight.data = torch.ones(5, 2)
    with pytest.raises(IndexError, match="19"):
        module(torch.tensor([19]))
    module(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()
    assert module.weight.eq(1).all()


@pytest.mark.usual_sizes
@pytest.mark.parametrize(("name", "options"), [*RULES[:3], REPLAYED[0]])
def test_small_tables_move_every_row_and_keep_sparse_gradients(name, options):
    models = twins(Model())
    with warnings.catch_warnings(action="error"):
        for model, library in zip(models, (rst.optim, torch.optim), strict=True):
            train(model, getattr(library, name)(model.parameters(), **options), range(20))
    assert models[0].users.weight.grad.is_sparse and not is_behind(models[0].users.weight)
    assert distance(*models) < 1e-5


@pytest.mark.usual_sizes
def test_a_lazy_rule_stays_lazy_on_a_small_table():
    module = rst.Embedding.from_pretrained(torch.ones(3, 1), freeze=False)
    optimizer = rst.optim.AdamW(module.parameters(), lazy=True)
    for _ in range(2):
        module(torch.tensor([0])).sum().backward()
        optimizer.step()
    assert (module.weight.ravel() == 1).tolist() == [False, True, True]


def planned_twins(make, *arguments):
    """Return our module and PyTorch's, after ours has planned a lookup of `arguments`."""
    ours, theirs = twins(make())
    for _ in range(3):
        ours(*arguments)
    assert store_of(ours.weight).bindings
    return ours, theirs


def test_a_planned_lookup_takes_any_other_input_of_its_shape():
    ids, offsets = torch.arange(6), torch.tensor([0, 2, 4])
    models = planned_twins(lambda: nn.EmbeddingBag(12, 4, mode="sum"), ids, offsets)
    for arguments in [
        (ids.flip(0), offsets),
        (ids, torch.tensor([0, 1, 5])),
        (ids, torch.tensor([0, 3])),
        (ids.int(), offsets.int()),
        (torch.arange(12)[::2], offsets),
        (ids, offsets, ids / 2),
    ]:
        results = [module(*arguments) for module in models]
        for out in results:
            out.sin().sum().backward()
        assert_close(*results)
        assert_close(models[0].weight.grad.to_dense(), models[1].weight.grad)
    for bad in (ids - 1, ids + 7):
        with pytest.raises(IndexError, match="out of range"):
            models[0](bad, offsets)
    for bad in ([offsets + 1], []):
        with pytest.raises(ValueError, match="offsets"):
            models[0](ids, *bad)


def test_a_planned_lookup_keeps_neither_the_input_nor_an_earlier_batch():
    ids = torch.tensor([[1, 2], [2, 3]])
    models = planned_twins(lambda: nn.Embedding(9, 4), ids)
    for module in models:
        given = ids.clone()
        loss = module(given).sin().sum() + module(ids + 4).cos().sum()
        if module is models[0]:
            given.fill_(10**9)
        loss.backward()
    assert_close(models[0].weight.grad.to_dense(), models[1].weight.grad)


def test_the_guard_of_a_bound_step_notices_each_difference():
    x, sparse = torch.ones(2, 2), torch.ones(2, 2).to_sparse(1)
    are_alike = internals.guard_for([x, sparse])
    assert are_alike(x + 1, sparse * 2) and not are_alike(x, None)
    negated = torch.ones(2, 2, dtype=torch.cfloat).conj().imag.as_strided((2, 2), (2, 1))
    for other in (x.T, x[:1], x.double(), x.to("meta"), sparse, nn.Parameter(x), negated):
        assert not are_alike(other, sparse)
    for other in (x, sparse.double(), torch.ones(3, 2).to_sparse(1)):
        assert not are_alike(x, other)


def test_a_change_of_eps_ends_the_pending_steps():
    models = twins(nn.Embedding(30, 2))
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        optimizer = library.AdamW(model.parameters(), lr=0.01)
        for step in range(30):
            optimizer.param_groups[0]["eps"] = 1e-8 if step < 5 else 1e-3
            optimizer.zero_grad()
            (1e-3 * model(torch.tensor([step])).sum()).backward()
            optimizer.step()
    assert distance(*models) < 1e-3


def test_parameters_that_share_memory_step_in_their_order():
    results = []
    for library in (rst.optim, torch.optim):
        first, second = nn.Parameter(shared := torch.ones(2, 2)), nn.Parameter(shared)
        optimizer = library.SGD([first, second], lr=0.5, weight_decay=1.0)
        for _ in range(3):
            first.grad, second.grad = torch.full((2, 2), 4.0), torch.zeros(2, 2).t()
            optimizer.step()
        results.append(shared)
    torch.testing.assert_close(*results)


def test_a_gradient_whose_memory_was_freed_is_refused():
    p = nn.Parameter(torch.ones(3))
    p.grad = torch.ones(3)
    p.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        rst.optim.SGD([p]).step()
    assert p.tolist() == [1, 1, 1]
