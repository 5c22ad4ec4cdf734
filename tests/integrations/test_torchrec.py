"""Tests the recipe for leaving TorchRec against TorchRec itself."""

from contextlib import suppress
from importlib import import_module

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.integrations.ranks import on_two_ranks, recipe

# PyKEEN lists all optimizers once, and fails on two of TorchRec's that have one name. So for the
# other tests in this process, it has to list them now, when ours exist and TorchRec's do not.
with suppress(ModuleNotFoundError):
    import_module("rowsparse.torch.optim")
    import_module("class_resolver.contrib.torch")

torchrec = pytest.importorskip("torchrec")

HEIGHTS = {"tags": 11, "bought": 300, "user": 40, "seen": 300}  # not in the order of the tables


def from_the_recipe(name):
    code, names = recipe(f"def {name}")
    exec(code, names)
    return names[name]


def configs(pooling):
    config, pooling = torchrec.EmbeddingBagConfig, torchrec.PoolingType[pooling]
    return [
        config(300, 8, "goods", feature_names=["seen", "bought"], pooling=pooling),
        config(40, 4, "user"),
        config(11, 8, "labels", feature_names=["tags"]),
    ]


def random_batch(size, is_weighted=False):
    lengths = torch.randint(4, (len(HEIGHTS), size))
    ids = [
        torch.randint(x, (int(n.sum()),)) for x, n in zip(HEIGHTS.values(), lengths, strict=True)
    ]
    weights = torch.rand(int(lengths.sum())) if is_weighted else None
    return torchrec.KeyedJaggedTensor([*HEIGHTS], torch.cat(ids), weights, lengths.ravel())


class Model(nn.Module):
    def __init__(self, plain, weighted):
        super().__init__()
        self.plain, self.weighted, self.head = plain, weighted, nn.Linear(56, 1)

    def forward(self, plain, weighted):
        results = self.plain(plain), self.weighted(weighted)
        rows = torch.cat([x[name] for x in results for name in HEIGHTS], 1)
        return rows, (self.head(rows.tanh()) - 1).square().mean()


@pytest.mark.parametrize("optimizer", ["RowwiseAdagrad", "Adam"])
def test_a_model_has_the_same_outputs_and_trains_to_the_same_weights(optimizer):
    torch.manual_seed(0)
    renamed, collection = map(from_the_recipe, ("without_torchrec_names", "from_torchrec"))
    kind = torchrec.EmbeddingBagCollection
    theirs = Model(kind(configs("MEAN")), kind(configs("SUM"), is_weighted=True))
    ours = Model(collection(configs("MEAN")), collection(configs("SUM")))
    ours.load_state_dict(renamed(theirs.state_dict()))
    first = ours.plain["goods"].weight.detach().clone()
    their_class = torch.optim.Adam if optimizer == "Adam" else torchrec.optim.RowWiseAdagrad
    optimizers = [
        kind([*model.plain.parameters(), *model.weighted.parameters()], lr=0.01, eps=1e-12)
        for model, kind in ((theirs, their_class), (ours, getattr(rst.optim, optimizer)))
    ]
    for size in (16, 1, 16, 5, 16, 16):
        batches = random_batch(size), random_batch(size, is_weighted=True)
        expected, found = theirs(*batches), ours(*batches)
        assert_close(found, expected)
        for (_, loss), update in zip((expected, found), optimizers, strict=True):
            update.zero_grad()
            loss.backward()
            update.step()
    assert_close(dict(ours.state_dict()), renamed(theirs.state_dict()))
    assert (ours.plain["goods"].weight - first).abs().max() > 0.01


def test_torchrecs_initializers_apply():
    ours = from_the_recipe("from_torchrec")(configs("SUM"))
    for x in configs("SUM"):
        x.init_fn(ours[x.name].weight)
        assert 0.5 < ours[x.name].weight.abs().max() * x.num_embeddings**0.5 <= 1


def save_shards(folder):
    from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan, types

    torch.manual_seed(torch.distributed.get_rank())
    tables = torchrec.EmbeddingBagCollection(configs("MEAN"), device=torch.device("meta"))
    sharder = embeddingbag.EmbeddingBagCollectionSharder()
    places = {
        "goods": sharding_plan.table_wise(rank=1, compute_kernel="fused"),
        "user": sharding_plan.table_wise(rank=0, compute_kernel="fused"),
        "labels": sharding_plan.column_wise(ranks=[0, 1], compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(tables, places, sharder, 2, 2, "cpu")
    model = DistributedModelParallel(
        nn.Sequential(tables),
        device=torch.device("cpu"),
        plan=types.ShardingPlan({"0": plan}),
        sharders=[sharder],
    )
    dcp.save(model.state_dict(), checkpoint_id=folder / "saved")
    with torch.no_grad():
        result = model(batch := random_batch(16)).wait().to_dict()
    return batch.values(), batch.lengths(), result


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_loads_in_one_process(tmp_path):
    ranks, ours = (
        on_two_ranks(save_shards, tmp_path),
        from_the_recipe("from_torchrec")(configs("MEAN")),
    )
    from_the_recipe("load_sharded_tables")(ours, tmp_path / "saved", "0.")
    for ids, lengths, expected in ranks:
        assert_close(ours(torchrec.KeyedJaggedTensor([*HEIGHTS], ids, lengths=lengths)), expected)
