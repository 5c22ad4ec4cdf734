"""Tests that copies of a dynamic table are of one moment, and that its saved states load again."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.table.pieces import in_one_piece
from rowsparse.torch.table.saved_keys import share_of
from tests.support.copies import through_a_file, through_a_pickle

COPIERS = [copy.deepcopy, through_a_pickle, lambda x: through_a_file(x, weights_only=False)]


def insert(table, first, count):
    keys = torch.arange(first, first + count)
    table.insert(keys, keys[:, None].expand(-1, 2).float())


class Meddler:
    """Changes a table when it is copied, as another thread might at that point."""

    def __init__(self, table):
        self.change = lambda: insert(table, int(table.keys().max()) + 1, 30)

    def __reduce__(self):
        self.change()
        return int, ()


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_copy_is_of_one_moment(copier, in_folder, optimizer_first, tmp_path):
    table = rst.DynamicEmbedding(2, capacity=40, folder=tmp_path if in_folder else None)
    model = rst.EmbeddingCollection([table, nn.Embedding(3, 2)])
    insert(table, 1, 5)
    optimizer, meddler = rst.optim.SGD(model.parameters()), Meddler(table)
    table.__dict__ = {"meddler": meddler, **vars(table)}  # before the weight
    parts = [optimizer, Meddler(table), model][:: 1 if optimizer_first else -1]
    *parts, _ = copier([*parts, Meddler(table)])
    optimizer, _, model = parts[:: 1 if optimizer_first else -1]
    keys = model[0].keys()
    assert_close(model[0].eval()(keys), keys[:, None].expand(-1, 2).float())
    assert any(p is model[0].weight for p in optimizer.param_groups[0]["params"])


def test_a_pickle_has_rows_and_keys_once():
    (table := rst.DynamicEmbedding(2))(torch.arange(10_000))
    size = sum(x.nbytes for x in table.state_dict().values())
    torch.save(table, file := io.BytesIO())
    assert max(len(file.getvalue()), len(pickle.dumps(table))) < 1.1 * size
    assert_close(through_a_file(table.weight, weights_only=True), table.weight)
    assert copy.copy(table).weight is table.weight


def test_a_table_beyond_its_capacity_loads_in_every_way(tmp_path):
    insert(table := rst.DynamicEmbedding(2), 0, 12)
    table.capacity = 10  # as the shards of release 0.3.0 could leave it
    rst.save_checkpoint(tmp_path, table)
    rst.load_checkpoint(tmp_path, table := rst.DynamicEmbedding(2, capacity=10))
    (new := rst.DynamicEmbedding(2, capacity=10)).load_state_dict(state := table.state_dict())
    assert new.keys().tolist() == [*range(12)]
    insert(new, 12, 1)
    assert sorted(new.keys().tolist()) == [*range(3, 13)]
    assert list(new.state_dict()) == [x for x in state if x != "exceeded_capacity"]
    for capacity, entry in ((9, 10), (10, 10.0), (10, [10, 10])):
        with pytest.raises(RuntimeError, match="capacity"):
            rst.DynamicEmbedding(2, capacity=capacity).load_state_dict(
                {**state, "exceeded_capacity": torch.tensor(entry)}
            )


@pytest.mark.parametrize("size", [1, 3])
def test_records_from_ranks_with_their_own_clocks_stay_in_the_order_of_lookups(size):
    lookups, times = (
        np.tile(np.arange(20) // 5, 3),
        np.concatenate([np.arange(20) + k for k in (0, 0, 99)]),
    )
    records, found = np.stack([np.arange(60), lookups, times, times * 0 + 1], 1), np.zeros(60)
    for rank in range(size):
        pieces = lambda: [(0, records[:33]), (33, records[33:])]  # noqa: E731
        own, index = share_of(pieces, in_one_piece(records[:0]), 7, (rank, size), False)
        found[own] = index.map.times[1:]
        assert index.lookups.numbers_at(index.map.times[1:]).tolist() == lookups[own].tolist()
        assert index.lookups.latest == 7
    assert (np.diff(lookups[found.argsort()]) >= 0).all()
