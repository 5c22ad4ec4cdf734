"""Tests `convert` with a `folder`, against the same model in memory."""

import copy
import errno

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.backends.cpu import mapping
from rowsparse.torch.table.memory import folder_of
from tests.support.embeddings import is_behind


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Model(nn.Module):
    """Has a table of every kind, and ties by parameter and by memory."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain, self.scaled, self.tied = nn.Embedding(50, 3), Scaled(50, 3), nn.Embedding(50, 3)
        self.head, self.twin = nn.Linear(3, 50), nn.Linear(3, 50)
        self.head.weight, self.twin.weight.data = self.tied.weight, self.tied.weight.data
        self.bag, self.keyed = nn.EmbeddingBag(50, 3), rst.DynamicEmbedding(3)
        self.bare = rst.convert(nn.Parameter(torch.randn(50, 3)))
        self.stack = rst.EmbeddingCollection([nn.Embedding(50, 3) for _ in "ab"], stack=True)

    def tables(self):
        modules = self.plain, self.scaled, self.tied, self.twin, self.bag, self.keyed
        return [*(x.weight for x in modules), self.bare, *self.stack.parameters()]

    def forward(self, ids):
        parts = [x(ids) for x in (self.plain, self.scaled, self.bag, self.keyed, self.stack)]
        parts += self.bare[ids], self.head(self.tied(ids)), self.twin(self.tied(ids))
        return sum(x.sin().sum() for x in parts)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.tensor([[step, step + 9], [3 * step, 0]])).backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:a step of")
@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("was_converted", [False, True])
def test_training_goes_on_in_files_with_the_same_results(before, was_converted, tmp_path):
    results = []
    for folder in (None, str(tmp_path)):
        model = rst.convert(Model()) if was_converted else Model()
        optimizer, parameters = rst.optim.AdamW(model.parameters(), 0.1), [*model.parameters()]
        train(model, optimizer, range(before))
        rst.convert(model, folder=folder)
        train(model, optimizer, range(before, 8))
        if folder:
            assert all(map(is_behind, [model.plain.weight, model.scaled.weight, model.bare]))
        assert [*map(id, model.parameters())] == [*map(id, parameters)]
        assert {*map(folder_of, model.tables())} == {folder}
        states = [optimizer.state[p] for p in model.tables() if p is not model.twin.weight]
        assert {folder_of(x["exp_avg"]) for x in states} == {folder}
        assert folder_of(model.head.bias) is None
        assert model.twin.weight.data_ptr() == model.head.weight.data_ptr()
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_close(*results)


def test_modules_stay_in_the_folder_and_meta_ones_get_there(tmp_path):
    source = rst.EmbeddingCollection([nn.Embedding(9, 2), nn.Embedding(9, 2)], stack=True)
    for assign in (False, True):
        with torch.device("meta"):
            tables = [nn.Embedding(9, 2), nn.Embedding(9, 2)]
            models = [nn.ModuleList(copy.deepcopy(tables))]
            models.append(rst.EmbeddingCollection(tables, stack=True))
        for model in models:
            rst.convert(model, folder=tmp_path)
            (model if assign else model.to_empty(device="cpu")).load_state_dict(
                source.state_dict(), assign=assign
            )
            for x in (model, copy.deepcopy(model).double()):
                assert {*map(folder_of, x.parameters())} == {str(tmp_path)}
                assert_close(x.state_dict(), source.state_dict(), check_dtype=False)


def test_a_subclass_with_its_own_forward_is_sharded_in_its_folder(one_rank, tmp_path):
    table, ids = Scaled(9, 2), torch.arange(9)
    expected = table(ids)
    rst.distributed.shard(rst.convert(table, folder=tmp_path))
    assert folder_of(table.local_weight) == str(tmp_path)
    assert_close(table(ids), expected)


def test_a_parameter_moves_and_can_move_again(tmp_path):
    with torch.inference_mode():
        frozen = nn.Parameter(torch.randn(7, 2, 2).bfloat16(), False)
    for p in (frozen, nn.Parameter(torch.randn(7)), nn.Parameter(torch.randn(2, 7).T)):
        rows = p.detach().clone()
        for name in "aab":
            assert folder_of(rst.convert(p, folder=tmp_path / name)) == str(tmp_path / name)
            assert torch.equal(p, rows)
    assert rst.convert(nn.Embedding(0, 3), folder=tmp_path).weight.shape == (0, 3)


def test_a_move_that_fails_changes_nothing(tmp_path, monkeypatch):
    model = nn.ModuleList([nn.Embedding(9, 2), nn.Embedding(99, 2)])
    addresses = [p.data_ptr() for p in model.parameters()]

    def reserve(file, size, real=mapping._reserve):
        if size > 100:
            raise OSError(errno.ENOSPC, "full")
        real(file, size)

    monkeypatch.setattr(mapping, "_reserve", reserve)
    with pytest.raises(OSError, match="full"):
        rst.convert(model, folder=tmp_path)
    with pytest.raises(TypeError, match="must be a path"):
        rst.convert(model, folder=3)
    with pytest.raises(TypeError, match="follows its tables"):
        rst.convert(torch.optim.SGD(model.parameters()), folder=tmp_path)
    with pytest.raises(ValueError, match="to_empty"):
        rst.convert(nn.ModuleList([model, Scaled(3, 2, device="meta")]), folder=tmp_path)
    model.register_buffer("part", model[0].weight.detach()[2:4])
    with pytest.raises(ValueError, match=r"'0\.weight' shares memory"):
        rst.convert(model, folder=tmp_path)
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert all(type(x) is nn.Embedding and "_folder" not in vars(x) for x in model)
