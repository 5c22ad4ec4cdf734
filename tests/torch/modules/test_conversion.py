"""Tests `convert`, and converted models under compilation, checkpointing and autocast."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from tests.support.copies import through_a_file
from tests.support.twins import Model, batch, loss_of, twins


class Initialized(nn.Embedding):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def test_convert():
    model = Model(tied=True)
    model.more = nn.ModuleList([Initialized(3, 1), Doubled(3, 1)])
    before = list(model.state_dict()), list(model.parameters())
    assert rst.convert(rst.convert(model)) is model
    assert (list(model.state_dict()), list(model.parameters())) == before
    for other in (model, copy.deepcopy(model), through_a_file(model, weights_only=False)):
        assert (type(other.users), type(other.items)) == (rst.Embedding, rst.EmbeddingBag)
        assert isinstance(other.more[0], Initialized)
        assert isinstance(other.more[0], rst.Embedding)
        assert type(other.more[1]) is Doubled
        assert other.head.weight is other.items.weight
        for step in range(2):
            loss_of(other, step, with_head=True).backward()
        assert other.users.weight.grad.is_coalesced()
        assert not other.items.weight.grad.is_sparse


@pytest.mark.parametrize("way", ["compile", "reentrant", "checkpoint", "autocast", "retained"])
def test_other_ways_to_run_a_model(way):
    models, (users, items, _) = twins(Model()), batch(0)
    for model in models:
        run = torch.compile(model, backend="aot_eager") if way == "compile" else model
        for _ in range(2):
            with torch.autocast(users.device.type, enabled=way == "autocast"):
                if way in ("reentrant", "checkpoint"):
                    loss = model(users, items).sum() + checkpoint(
                        lambda x, model=model: x * model(users, items).sum(),
                        torch.ones((), requires_grad=True),
                        use_reentrant=way == "reentrant",
                    )
                else:
                    loss = run(users, items).sum()
            if way == "retained":
                torch.autograd.grad(loss, model.users.weight, retain_graph=True)
                loss.backward(inputs=[model.items.weight], retain_graph=True)
            loss.backward()
    for name in ("users", "items"):
        ours, theirs = (getattr(model, name).weight.grad for model in models)
        assert ours.is_coalesced()
        assert_close(ours.to_dense(), theirs)


def test_convert_names_the_tables_that_it_leaves_alone():
    normed = nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2))
    with pytest.warns(UserWarning, match=r"computed weight: b \(ParametrizedEmbedding\)\. "):
        rst.convert(nn.ModuleDict({"a": Doubled(3, 2), "b": normed}))


@pytest.mark.parametrize("looked_up", [False, True])
def test_a_dense_gradient_warns_once(looked_up):
    module = rst.convert(nn.Embedding(9, 2))
    optimizer = rst.optim.Adam(module.parameters())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(5):
            optimizer.zero_grad()
            loss = module(torch.tensor([1])).sum() if looked_up else 0
            (loss + module.weight.square().sum()).backward()
            optimizer.step()
    ((message, file),) = [(str(w.message), w.filename) for w in caught]
    assert "weight_decay" in message and file == __file__


class Stateful(nn.Embedding):
    """Has its own pickling, a computed `max_norm`, and attributes that could clash with ours."""

    max_norm = property(lambda self: self.limit, lambda self, _: None)

    def __getstate__(self):
        return {**super().__getstate__(), "handle": None}

    def __setstate__(self, state):
        super().__setstate__({**state, "handle": "reopened"})


def test_a_subclass_keeps_its_pickling_its_properties_and_its_attributes():
    table, ids = Stateful.from_pretrained(torch.full((3, 1), 4.0)), torch.tensor([1])
    table.limit, table.handle = None, (x for x in "which cannot be pickled")
    table._kind = table._form = table._index = table._store = table._description = "mine"
    assert rst.convert(table)(ids) == 4
    table.limit = 1.0
    copied = copy.deepcopy(table)
    assert_close(table(ids), torch.ones(1, 1))
    assert (copied.handle, copied._kind, copied._description) == ("reopened", "mine", "mine")


def test_a_weight_whose_memory_has_been_freed_is_refused():
    table = rst.Embedding(9, 2)
    table(torch.tensor([1]))
    table.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        table(torch.tensor([1]))
