"""The checks, for each rank, of dynamic tables whose ranks share a capacity."""

import copy
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.kernels.admission import ranks_of
from rowsparse.torch.ranks.collectives import rank_and_size
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.share import ShardParameter
from tests.support.jobs import all_keys, alone

rsd = rst.distributed
ORDER = torch.from_numpy(np.random.default_rng(0).permutation(1000)[:110])


def own_part(x):
    rank, size = rank_and_size()
    return x.tensor_split(size)[rank]


def gathers(call, *args):
    """Return how many times a call gathers from all ranks."""
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
        call(*args)
    return spy.call_count


def shards_evict_as_one_process(folder):
    rng, (rank, size) = np.random.default_rng(1), rank_and_size()
    torch.manual_seed(0)  # so that each rank's twin has the seeds of rank 0
    tied = rst.DynamicEmbedding(2, capacity=40)
    tables = [
        *(tied, rst.DynamicEmbedding(2, capacity=25, eviction="lfu", min_count=2), tied),
        *(rst.DynamicEmbedding(1, capacity=19, padding_idx=0), rst.DynamicEmbedding(2)),
    ]
    theirs = rst.EmbeddingCollection(tables).double()
    ours = rsd.shard(copy.deepcopy(theirs))
    optimizers = [rst.optim.Adam(x.parameters(), lr=0.1, eps=1e-12) for x in (ours, theirs)]
    for step in range(24):
        keys = torch.from_numpy((150 * rng.random((rng.integers(1, 17), 5)) ** 2).astype(np.int64))
        result = ours(own_part(keys))
        (size * result.sin().sum()).backward()
        with alone():
            (expected := theirs(keys)).sin().sum().backward()
        assert_close(result, own_part(expected), rtol=1e-6, atol=1e-6)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        if step % 5 == 2:
            keys, rows = keys[:, 0] + 1, torch.from_numpy(rng.random((len(keys), 2)))
            ours[step % 2].insert(own_part(keys), own_part(rows))
            with alone():
                theirs[step % 2].insert(keys, rows)
        if step == 12:
            with alone():
                expired = theirs[0].expire(4)
            assert all_keys(ours[0].expire(4)) == sorted(expired.tolist())
        if step == 18:
            rst.save_checkpoint(folder / "saved", ours, optimizers[0])
            rst.load_checkpoint(folder / "saved", ours, optimizers[0])
        for table, twin in ((ours[k], theirs[k]) for k in range(5)):
            own = twin.keys()[ranks_of(twin.keys().numpy(), size) == rank]
            assert sorted(table.keys().tolist()) == sorted(own.tolist()), step
    for k in range(5):
        assert isinstance(copy.deepcopy(ours[k]).weight, ShardParameter)
        state = ours[k].state_dict()
        assert not state["weight"][state["last_used"] < 0].any()


@torch.no_grad()
def shards_make_room_together(folder):
    (rank, size), keys = rank_and_size(), torch.arange(3000)
    first, second = (keys[ranks_of(keys.numpy(), size) == k] for k in (0, 1))
    for add in (lambda x, keys: x(keys), lambda x, keys: x.insert(keys, keys[:, None] + 1.0)):
        table = rsd.shard(rst.DynamicEmbedding(1, capacity=100))
        add(table, own_part(keys[:100]))
        assert all_keys(table.keys()) == [*range(100)]
        # One rank comes to hold every key, and then has to evict for the keys of another.
        for new, left in ((first[100:200], first[:0]), (second[100:190], first[190:200])):
            add(table, own_part(new))
            assert all_keys(table.keys()) == sorted([*new.tolist(), *left.tolist()])
        before = all_keys(table.keys())
        with pytest.raises(RuntimeError, match="capacity=100 leaves no room for 1 of"):
            add(table, own_part(keys[-101:]))
        for name in ("least_needed", "_prepare_adding"):
            failure = mock.patch.object(KeyIndex, name, side_effect=MemoryError)
            with failure if rank else nullcontext(), pytest.raises((MemoryError, RuntimeError)):
                add(table, own_part(keys[-20:]))
        table.capacity += rank
        with pytest.raises(ValueError, match="same calls"):
            add(table, own_part(keys[-20:]))
        assert all_keys(table.keys()) == before
    counts = []
    for capacity in (None, 1000, 100):
        tables = [rst.DynamicEmbedding(1 + k, capacity=capacity) for k in range(3)]
        model, batches = rsd.shard(rst.EmbeddingCollection(tables)), keys[:450].view(3, 50, 3)
        counts.append(
            [gathers(model, own_part(x)) for x in batches]
            + [gathers(model, own_part(keys[-150:].view(50, 3)))]
        )
    assert counts == [[2, 2, 2, 2], [2, 2, 2, 2], [2, 2, 4, 3]]
    with mock.patch("torch.cuda.device_of", wraps=torch.cuda.device_of) as spy:
        model[0].insert([1], [[1.0]]), model[0].remove([1]), model[0].expire(9)
    assert [call.args[0] is model[0].weight for call in spy.call_args_list] == [True] * 4


@torch.no_grad()
def assert_evicts_in_order(table, oldest_first):
    for k in range(len(oldest_first)):
        table(torch.tensor([-1 - k]))
        assert set(table.keys().tolist()) == {*oldest_first[k + 1 :].tolist(), *range(-1 - k, 0)}


@torch.no_grad()
def fill_and_save(folder):
    (table := rsd.shard(rst.DynamicEmbedding(1, capacity=100)))(own_part(ORDER[:100]))
    rst.save_checkpoint(folder / "full", table)


@torch.no_grad()
def resume_full_and_save(folder):
    rst.load_checkpoint(folder / "full", table := rsd.shard(rst.DynamicEmbedding(1, capacity=100)))
    table(own_part(ORDER[100:]))
    assert all_keys(table.keys()) == sorted(ORDER[10:].tolist())
    rst.save_checkpoint(folder / "full", table)
