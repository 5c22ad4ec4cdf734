"""A model with every kind of table, and the checks of `shard` and of checkpoints on its ranks."""

import copy
import os
import pickle
import random
import shutil
import signal
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.ranks.collectives import from_every_rank, rank_and_size
from tests.support.paths import ROOT

rsd = rst.distributed
KEYS = (torch.arange(40) - 5) * (2**57 + 7)


class Job(nn.Module):
    def __init__(self, folder=None, stack=True, width=2):
        super().__init__()
        tables = {
            "user": rst.DynamicEmbeddingBag(3, min_count=3, padding_idx=0, folder=folder),
            "item": nn.EmbeddingBag(40, width, mode="sum", padding_idx=3),
            "shop": nn.EmbeddingBag(41, width, mode="sum"),
            "word": rst.DynamicEmbeddingBag(3, capacity=999, eviction="lfu", seed=1),
            "big": rst.EmbeddingBag(40, 1, mode="max", folder=folder),
        }
        self.features = rst.EmbeddingCollection(tables, stack=stack)
        self.tiny, self.frozen = rst.Embedding(2, 1), rst.Embedding(40, 1).requires_grad_(False)
        self.tied, self.head = rst.Embedding(40, 2), nn.Linear(2, 40, bias=False)
        self.head.weight, self.top = self.tied.weight, nn.Linear(7 + 2 * width, 1)
        self.register_buffer("scale", torch.rand(()))
        self.double()

    def forward(self, ids):
        keys, one = ids.clone(), ids[:, 0, 0]
        keys[:, [0, 3]] = KEYS[ids[:, [0, 3]]]
        rest = self.tiny(one % 2) * self.frozen(one) + self.head(self.tied(one))[:, :1]
        history = self.features["user"](KEYS[ids[:, 1]]).sum(1, keepdim=True)
        return self.scale * self.top(self.features(keys)) + rest + history


def start(seed=0, sharded=False, kind="AdamW", **options):
    torch.manual_seed(seed)
    model = Job(**options)
    if sharded:
        model = rsd.DistributedDataParallel(rsd.shard(model))
    options = {"eps": 1e-12} if kind == "AdamW" else {"momentum": 0.9}
    return model, getattr(rst.optim, kind)(model.parameters(), lr=0.05, weight_decay=0.1, **options)


def train(model, optimizer, steps):
    """Train on this rank's part of each batch if the model is wrapped, and else on all of it."""
    rank, size = rank_and_size() if hasattr(model, "module") else (0, 1)
    for step in steps:
        ids = (40 * torch.rand(6, 5, 2, generator=torch.Generator().manual_seed(step)) ** 2).long()
        optimizer.zero_grad()
        model(ids[rank::size]).sin().mean().backward()
        rst.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.97


def answers(model):
    """Return what a model says of every id, which does not depend on where its rows are."""
    with torch.no_grad():
        result = model.eval()(torch.arange(40)[:, None, None].expand(40, 5, 1))
    model.train()
    return result


def alone():
    """Return a context in which dynamic tables take this process for the only one."""
    return mock.patch("rowsparse.torch.modules.dynamic.rank_and_size", lambda: (0, 1))


def unbroken(steps, kind="AdamW"):
    with alone():
        train(*(run := start(kind=kind)), range(steps))
        return run[0], answers(run[0])


def all_keys(keys):
    return sorted(torch.cat(from_every_rank(keys.cpu())).tolist())


def shards_equal_one_process(folder):
    rank = dist.get_rank()
    for kind, options in (("AdamW", {}), ("SGD", {"folder": folder / "rows", "stack": False})):
        ours, optimizer = start(rank, True, kind, **options)
        train(ours, optimizer, range(12))
        theirs, expected = unbroken(12, kind)
        assert_close(answers(ours), expected, rtol=1e-6, atol=1e-6)
        for name in ("user", "word"):
            assert all_keys(ours.module.features[name].keys()) == sorted(
                theirs.features[name].keys().tolist()
            )
    assert list(ours.module.state_dict()) == list(theirs.state_dict())
    assert len(ours.module.tied.weight) == 40 > len(ours.module.frozen.weight)
    copied = pickle.loads(pickle.dumps(ours.module))
    assert_close(answers(copied), expected, rtol=1e-6, atol=1e-6)
    for source in (ours.module, theirs):
        (new := start(5, True)[0].module).load_state_dict(source.state_dict())
        assert_close(answers(new), expected, rtol=1e-6, atol=1e-6)
    with pytest.raises(RuntimeError, match="save_checkpoint"):
        theirs.features["user"].load_state_dict(ours.module.features["user"].state_dict())
    with pytest.raises(TypeError, match="sharded"):
        rst.revert(new.tiny)


def collectives_do_not_grow_with_the_tables(folder):
    counts = []
    for count in (1, 5):
        tables = [
            x
            for k in range(count)
            for x in (rst.DynamicEmbedding(1 + k), nn.Embedding(9, 1 + k % 2))
        ]
        model = rsd.DistributedDataParallel(rsd.shard(rst.EmbeddingCollection(tables, stack=True)))
        optimizer, spies = rst.optim.Adam(model.parameters()), {}
        for name in (
            "all_gather",
            "all_to_all_single",
            "all_reduce",
            "broadcast",
            "all_gather_object",
        ):
            spies[name] = mock.Mock(wraps=getattr(dist, name))
        with mock.patch.multiple(dist, **spies):
            model(torch.randint(9, (4, 2 * count))).sum().backward()
            rst.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        counts.append(sum(spy.call_count for spy in spies.values()))
    assert counts == [7, 7]


def shard_takes_the_values_of_rank_0(folder):
    rank, ids = dist.get_rank(), torch.arange(7)
    torch.manual_seed(rank)
    blank = rsd.shard(rst.EmbeddingCollection([nn.Embedding(7, 2, 3, device="meta")], stack=True))
    torch.manual_seed(0)
    assert_close(blank[0](ids), rsd.ShardedEmbedding(7, 2, 3)(ids))
    rows = torch.arange(14.0).view(7, 2)
    table = rst.Embedding(7, 2, device="meta") if rank else rst.Embedding.from_pretrained(rows)
    assert_close(rsd.shard(table.requires_grad_(False))(ids), rows)
    with alone():
        table = rst.DynamicEmbedding(2, min_count=2)
        table.insert(KEYS[ids + rank], rows), table(KEYS[20 + rank])
    assert_close(rsd.shard(rsd.shard(table)).eval()(KEYS[ids]), rows)
    table.train()(KEYS[20:21] if rank == 1 else KEYS[:0])
    assert all_keys(table.keys()) == KEYS[[*range(7), 20]].tolist()


def sharded_keys_are_changed_together(folder):
    (rank, size), table = rank_and_size(), rsd.shard(rst.DynamicEmbedding(1, min_count=9))
    assert len(set(from_every_rank(table.seed))) == 1
    with pytest.raises(ValueError, match="std="):
        nn.init.zeros_(table.weight)
    assert not table.requires_grad_(False)(KEYS.repeat(9)).any()
    table.requires_grad_()
    table.insert(KEYS[[rank, 9]], torch.full((2, 1), rank + 1.0))
    assert table(KEYS[[*range(size), 9]]).ravel().tolist() == [*range(1, size + 1), size]
    table.remove(KEYS[:1] if rank else [])
    table(KEYS[9:10] if rank else KEYS[:0])
    assert all_keys(table.expire(1)) == KEYS[1:size].tolist()
    for error, call in [
        (TypeError, lambda: table.insert([1] if rank else [0.5], [[1.0]])),
        (ValueError, lambda: table.insert([1], [[1.0]] if rank else [[1.0, 2.0]])),
        (TypeError, lambda: table.remove([9] if rank else "9")),
        (ValueError, lambda: table.expire(rank)),
        (ValueError, lambda: table.train(bool(rank))(KEYS)),
    ]:
        with pytest.raises(error):
            call()
    assert all_keys(table.keys()) == KEYS[9:10].tolist()
    small = rsd.shard(rst.DynamicEmbedding(1, capacity=2 * size - 1))
    for key in KEYS:
        small(key)
    before = all_keys(small.keys())
    assert len(before) == small.capacity
    crowd = torch.cat([x.clone() for x in from_every_rank(small.keys())])
    for call in (small, lambda keys: small.insert(keys, torch.ones(len(keys), 1))):
        with pytest.raises(RuntimeError):  # There is no room, so no rank admits anything.
            call(torch.cat([crowd, torch.tensor([12345])]))
    assert all_keys(small.keys()) == before


def parameters_of(model):
    """Return `model.parameters()`, which a stacked table refuses."""
    return [p for module in model.modules() for p in module.parameters(recurse=False)]


def shard_refuses_on_every_rank(folder):
    rank, trained = dist.get_rank(), rst.EmbeddingCollection([nn.Embedding(4, 1)], stack=True)
    optimizer, blocked = (
        rst.optim.Adam(trained.parameters()),
        rst.Embedding(4, 1, folder=folder / f"r{rank}"),
    )
    if rank == 1:
        shutil.rmtree(folder / "r1"), (folder / "r1").touch()
    for error, match, model in [
        (ValueError, "convert", nn.Embedding(4, 1)),
        (ValueError, "differ", rst.Embedding(4 + rank, 1)),
        (ValueError, "scale_grad_by_freq", rst.Embedding(4, 1, scale_grad_by_freq=not rank)),
        (ValueError, "before", trained),
        (ValueError, "in a stack", trained[0]),
        (ValueError, "min_count", rst.DynamicEmbedding(1, min_count=1 + rank)),
        (OSError, "r1", nn.Sequential(rst.Embedding(4, 1), blocked)),
    ]:
        shapes = [p.shape for p in parameters_of(model)]
        with pytest.raises(error, match=match):
            rsd.shard(model)
        assert [p.shape for p in parameters_of(model)] == shapes
    assert optimizer.param_groups
    mixed = rst.EmbeddingCollection(
        [rst.DynamicEmbedding(1), nn.Embedding(4, 1, device="meta")], stack=True
    )
    early = torch.optim.SGD(mixed.parameters())
    rsd.shard(mixed)(torch.tensor([[7, 3]])).sum().backward()
    with pytest.raises(RuntimeError, match="build the optimizer afterwards"):
        early.step()
    with pytest.raises(dcp.CheckpointException, match="save_checkpoint"):
        dcp.save(mixed.state_dict(), checkpoint_id=folder / "lossy")
    whole = weakref.ref((table := rst.Embedding(4, 1)).weight)
    assert rsd.shard(table) and whole() is None
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = nn.parallel.DistributedDataParallel(rsd.shard(rst.Embedding(6, 1)))
        with pytest.raises(TypeError, match="overwrites"):
            model(torch.tensor([0]))


def save_first_steps(folder):
    train(*(run := start(dist.get_rank(), True)), range(5))
    rst.save_checkpoint(folder / "job", *run)


def resume_and_save(folder):
    rank, run = dist.get_rank(), start(7, True, folder=folder / "rows")
    before = copy.deepcopy(answers(run[0]))
    with pytest.raises(ValueError, match="no checkpoint"):
        rst.load_checkpoint(folder / ("job" if rank else "nothing"), *run)
    with pytest.raises(ValueError, match="all or none"):
        rst.load_checkpoint(folder / "job", run[0], run[1] if rank else None)
    with pytest.raises(ValueError, match="one folder"):
        rst.save_checkpoint(folder / ("job" if rank else "other"), *run)
    assert_close(answers(run[0]), before)
    rst.load_checkpoint(folder / "job", *run)
    train(*run, range(5, 10))
    rst.save_checkpoint(folder / "job", *run)


def checkpoints_of_a_changed_model(folder):
    """Save shards with two optimizers, and start taller shards from them."""
    rank, rows = dist.get_rank(), torch.arange(4.0)[:, None]

    def build(height):
        table = rst.Embedding.from_pretrained(torch.arange(height * 1.0)[:, None] - 9, False)
        model = rsd.shard(nn.ModuleDict({"table": table, "top": nn.Linear(1, 1)}))
        return model, [rst.optim.Adagrad(x.parameters(), lr=0) for x in model.values()]

    model, optimizers = build(4)
    model["table"].weight.data += 9
    model["table"](torch.arange(4)).sum().backward()
    optimizers[0].step()
    rst.save_checkpoint(folder, model, optimizers, extra={"rank": rank})
    new, others = build(9)
    assert rst.load_checkpoint(folder, new, others, strict=False) == ({"rank": 0}, [], [])
    assert_close(new["table"](torch.arange(9)), torch.cat([rows, torch.arange(-5.0, 0)[:, None]]))
    sums = others[0].state[new["table"].weight]["sum"].ravel().tolist()
    assert sums == [x < 4 for x in new["table"].local_rows]

    before = new["table"].weight.detach().clone().add_(1)
    new["table"].weight.data += 1
    hook = new.register_load_state_dict_post_hook(lambda *_: {0: None, 2: None}[rank])
    with pytest.raises(ValueError, match="KeyError"):  # on rank 1 alone
        rst.load_checkpoint(folder, new, strict=False)
    assert torch.equal(new["table"].local_weight, before)
    hook.remove()
    new.register_state_dict_post_hook(lambda _, x, *a: x.update({k: x[k].clone() for k in x}))
    with pytest.raises(ValueError, match="hooks on state_dict"):
        rst.save_checkpoint(folder, new)


def save_and_end(folder):
    rst.save_checkpoint(folder, rsd.shard(rst.Embedding(9, 2)))


def save_until_killed(folder):
    """Save again and again with the number of the save in every row, while rank 0 is killed."""
    (table := rsd.shard(rst.DynamicEmbedding(64)))(torch.arange(20_000))
    try:
        for number in range(1000):
            table.weight.data[: len(table.weight)] = number
            start = time.perf_counter()
            rst.save_checkpoint(folder / "killed", table)
            if number == 1 and not dist.get_rank():
                seconds = (0.2 + random.random()) * (time.perf_counter() - start)
                threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
    except RuntimeError:
        os._exit(0)


def shards_are_published_together(folder):
    rank, (model, optimizer), served = dist.get_rank(), start(0, True), Job().float()
    for step in range(3):
        train(model, optimizer, [step])
        model.module.features["word"].remove(KEYS[step : step + 2])
        rst.publish(model, folder / "published")
        rst.serve(served, folder / "published")
        assert_close(answers(served), answers(model).float())
    with pytest.raises(ValueError, match="one folder"):
        rst.publish(model, folder / f"apart{rank}")
    with pytest.raises(ValueError, match="is sharded"):
        rst.serve(model, folder / "published")


def the_kind_of_table_in_the_guide_works_everywhere(folder):
    (rank, size), names = rank_and_size(), {"np": np}
    guide = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding a kind of table")[2]
    exec(guide.partition("```python")[2].partition("with tempfile")[0], names)
    tags, ids = np.arange(7) * 11, torch.arange(7)[:, None]

    def build(tags):
        return rst.EmbeddingCollection([names["TaggedEmbedding"](tags, 2)], stack=True)

    ours = rsd.shard(build(tags + rank))
    assert np.concatenate(from_every_rank(ours[0].tags)).tolist() == tags.tolist()
    optimizer = rst.optim.Adam(ours.parameters())
    ours(ids[rank::size]).sum().backward()
    optimizer.step()
    rst.save_checkpoint(folder / "saved", ours, optimizer)
    rst.publish(ours, folder / "published")
    for new, expected in ((build(0 * tags), tags), (rsd.shard(build(0 * tags)), ours[0].tags)):
        rst.load_checkpoint(folder / "saved", new, rst.optim.Adam(new.parameters()))
        assert new[0].tags.tolist() == expected.tolist()
        assert_close(new(ids), ours(ids))
    assert_close(rst.serve(build(tags), folder / "published")(ids), ours(ids))
    with pytest.raises(ValueError, match="another kind"):
        rst.load_checkpoint(folder / "saved", rst.EmbeddingCollection([nn.Embedding(7, 2)]))


def a_sampled_softmax_over_shards(folder):
    (rank, size), rows = rank_and_size(), torch.arange(80.0).view(40, 2).sin()
    queries, targets = torch.arange(12.0).view(6, 2).cos(), torch.arange(6) * 7
    dense = rows.clone().requires_grad_()
    (expected := nn.functional.cross_entropy(queries @ dense.T, targets)).backward()
    with alone():
        (dynamic := rst.DynamicEmbedding(2)).insert(KEYS, rows)
    fixed = rst.Embedding.from_pretrained(rows.clone(), freeze=False)
    for table, keys in ((fixed, None), (dynamic, KEYS)):
        optimizer = rst.optim.SGD(rsd.shard(table).parameters(), lr=1)
        loss = rst.SampledSoftmaxLoss(torch.ones(40), 20_000, keys=keys)
        assert_close(loss.eval()(queries, table, targets), expected)
        uniform = rst.SampledSoftmaxLoss(None, 20_000)
        if keys is None:
            assert_close(uniform(queries, table, targets), expected, rtol=0.01, atol=0)
            assert_close(uniform.eval()(queries, table, targets), expected)
        else:
            with pytest.raises(NotImplementedError, match="counts and keys"):
                uniform(queries, table, keys[targets])
        with pytest.raises(RuntimeError if rank else IndexError):
            loss.train()(queries, table, targets + 99 * (not rank))
        loss(queries[rank::size], table, targets[rank::size]).backward()
        optimizer.step()
        found = table(torch.arange(40) if keys is None else keys)
        assert_close(found, rows - dense.grad, rtol=0, atol=0.005)
