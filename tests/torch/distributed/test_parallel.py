"""Tests what one rank can show of our `DistributedDataParallel` and of shards."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.torch import internals
from rowsparse.torch.distributed import DistributedDataParallel, ShardedEmbedding, parallel

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize("device", [0, "meta:0", torch.device("meta", 0)])
def test_device_ids_move_the_inputs_of_a_model_that_is_all_tables(device, monkeypatch):
    class Probe(nn.Embedding):
        def forward(self, ids, *, more):
            return ids.device.type, more["ids"][0].device.type

    monkeypatch.setattr(parallel, "all_gather_counts", mock.Mock())  # "meta" stands in for a GPU.
    table, ids = Probe(4, 1, sparse=True, device="meta"), torch.tensor([1])
    model = DistributedDataParallel(table, [device], init_sync=False)
    assert model.device_ids == [0] and model(ids, more={"ids": [ids]}) == ("meta", "meta")
    with pytest.raises(ValueError, match="device_ids"):
        DistributedDataParallel(table, [0, 1])


def test_device_ids_are_refused_on_the_cpu_as_by_pytorch():
    for model in (rst.Embedding(4, 1), nn.Linear(1, 1)):
        with pytest.raises(ValueError, match="device_ids"):
            DistributedDataParallel(model, device_ids=[0])


def test_a_copy_while_our_class_stands_in_for_pytorchs():
    with mock.patch("torch.nn.parallel.DistributedDataParallel", DistributedDataParallel):
        model = DistributedDataParallel(nn.Sequential(rst.Embedding(4, 1), nn.Linear(1, 1)))
        copy.deepcopy(model)(torch.tensor([1])).sum().backward()


@pytest.mark.parametrize(
    ("name", "broken"), [("ddp_ignores", lambda *_: nullcontext()), ("run_last", lambda _: None)]
)
def test_a_pytorch_that_ignores_our_requests_is_refused(name, broken, monkeypatch):
    monkeypatch.setattr(internals, name, broken)
    with pytest.raises(RuntimeError, match="use an earlier PyTorch"):
        DistributedDataParallel(nn.Sequential(ShardedEmbedding(4, 1), nn.Linear(1, 1)))


def test_a_plain_scaler_takes_the_only_shard():
    table = ShardedEmbedding.from_pretrained(torch.ones(1, 1), freeze=False)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(table(torch.tensor([0])).sum()).backward()
    scaler.step(rst.optim.SGD(table.parameters(), lr=0.25))
    assert table.weight.item() == 0.75


@pytest.mark.filterwarnings("error")
def test_the_copy_from_rank_0_keeps_no_view_that_would_make_steps_dense():
    model = DistributedDataParallel(rst.Embedding(100_000, 8))
    optimizer = rst.optim.Adam(model.parameters())
    before = model.module.weight.detach().clone()
    for k in range(40):
        optimizer.zero_grad()
        model(torch.tensor([k])).sum().backward()
        optimizer.step()
    assert (model.module.weight != before).any(1).nonzero().ravel().tolist() == [*range(40)]


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def test_a_subclass_with_its_own_forward_is_sharded_from_the_meta_device():
    with pytest.warns(UserWarning, match="its own forward and is on the meta device"):
        table = rst.convert(Doubled(8, 2, device="meta"))
    rst.distributed.shard(table)
    assert table.local_weight.std() > 0.1
    torch.testing.assert_close(table(torch.tensor([3]))[0], 2 * table.local_weight[3])
