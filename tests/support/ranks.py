"""The checks that each rank runs, when `tests.support.rank_processes` asks for them."""

import copy
import datetime
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.fx.experimental.proxy_tensor import make_fx

import rowsparse as rs
import rowsparse.torch as rst
from tests.support import capacities, fully_sharded, jobs, shares
from tests.support.arrays import random_array
from tests.support.assertions import assert_close
from tests.support.features import EVERY_KIND, assert_trains_as_apart
from tests.support.top_k import assert_best, best_by_sorting, small_integers
from tests.support.twins import Model, batch

rsd = rst.distributed
RULES = {"Adagrad": {"lr": 0.05}, "AdamW": {"lr": 0.01, "weight_decay": 0.3}}


def from_all(x):
    found = [None] * SIZE
    dist.all_gather_object(found, x)
    return found


def all_reduce():
    rng = np.random.default_rng(RANK)
    ids = torch.tensor([[[0, 2], [1, 2], [], [], []][RANK]], dtype=torch.long)
    x = torch.sparse_coo_tensor(ids, torch.ones(ids.shape[1]), (4,), check_invariants=True)
    assert rsd.all_reduce(x).to_dense().tolist() == [1, 1, 2, 0]
    for dtype in ("float32", "bfloat16", "int16"):
        for shape in ((50, 3, 2), (9,), (4, 0)):
            x, average = random_array(rng, shape, "row_sparse", dtype, RANK / 4), dtype != "int16"
            total = rsd.all_reduce(x, average=average)
            expected = sum(part.todense().astype(float) for part in from_all(x))
            assert_close(total, expected / SIZE**average, "row_sparse", x.dtype)
            assert len(set(from_all(total.data.tobytes()))) == 1
    tall = rs.RowSparseArray(torch.full((1, 2), 6e4).half(), [2**50], (2**60, 2))
    assert rsd.all_reduce(tall, average=True).data.tolist() == [[6e4, 6e4]]


def model_of(way):
    model = Model(tied=way == "tied")
    model.head.requires_grad_(way == "tied")
    if way == "sharded":
        model.items = rsd.ShardedEmbeddingBag.from_pretrained(model.items.weight, freeze=False)
        model.users = rsd.ShardedEmbedding.from_pretrained(model.users.weight, freeze=False)
        model.again = rsd.ShardedEmbedding(200, 8)
        model.again.weight = model.users.weight
    elif RANK and way != "dense":
        nn.init.zeros_(model.items.weight)
    return model if way == "dense" else rsd.DistributedDataParallel(rst.convert(model))


def train(model, optimizer, steps, tied=False):
    """Train on this rank's part of two micro-batches a step, or on all parts if not parallel."""
    parallel = isinstance(model, nn.parallel.DistributedDataParallel)
    sharded = parallel and isinstance(model.module.items, rsd.ShardedEmbeddingBag)
    clip = rst.clip_grad_norm_ if parallel else nn.utils.clip_grad_norm_
    for step in steps:
        optimizer.zero_grad()
        for k in range(2):
            with model.no_sync() if parallel and not k else nullcontext():
                for rank in [RANK] if parallel else range(SIZE):
                    users, items, y = (x[rank::SIZE] for x in batch(2 * step + k))
                    options = {"with_head": tied and step % 3 == rank}
                    options["with_items"] = sharded or not model.uneven or step % 4 > rank
                    loss = (model(users, items, **options) - y).square().mean()
                    (loss if parallel else loss / SIZE).backward()
        clip(model.parameters(), 0.5)
        optimizer.step()


def assert_same_weights(ours, theirs):
    for name, x in ours.module.state_dict().items():
        x, expected = x.full_tensor() if hasattr(x, "full_tensor") else x, theirs.state_dict()[name]
        assert (x - expected).norm() / expected.norm() < 1e-4, name


def training():
    for way in ("replicated", "tied", "sharded"):
        for name, options in RULES.items():
            ours, theirs = model_of(way), Model(tied=way == "tied")
            for model, library in ((ours, rst.optim), (theirs, torch.optim)):
                model.uneven = way != "sharded"
                optimizer = getattr(library, name)(model.parameters(), **options)
                train(model, optimizer, range(25), way == "tied")
            assert_same_weights(ours, theirs)


def pytorchs_own_wrapper():
    for tied, late, head_first in [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)]:
        ours, theirs, tied = rst.convert(Model(tied and not late)), Model(tied), bool(tied)
        if late:
            ours.head.weight = ours.items.weight
        ours.head.requires_grad_(tied)
        if head_first:  # PyTorch asks the first module that holds a weight whether it is sparse.
            items = ours.items
            del ours.items
            ours.items = items
        ours = nn.parallel.DistributedDataParallel(ours)
        for model, library in ((ours, rst.optim), (theirs, torch.optim)):
            optimizer = library.AdamW(model.parameters(), **RULES["AdamW"])
            for step in range(30 if tied else 150):
                optimizer.zero_grad()
                for rank in [RANK] if model is ours else range(SIZE):
                    users, items, y = (x[rank::SIZE] for x in batch(step))
                    out = model(users, items, with_head=tied and step % 3 == rank)
                    ((out - y).square().mean() / (1 if model is ours else SIZE)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        assert_same_weights(ours, theirs)
    sharded = rsd.ShardedEmbedding(9, 2)
    sharded(torch.tensor([1])).sum().backward()
    for _ in ("sparse", "dense"):
        for foreach in (None, False):
            with pytest.raises(NotImplementedError, match="sharded"):
                nn.utils.clip_grad_norm_(sharded.parameters(), 1.0, foreach=foreach)
        g = sharded.weight.grad
        for plain in (copy.deepcopy(g), pickle.loads(pickle.dumps(g)), g * 1):
            assert torch.equal(plain.to_dense(), own := g.clone().to_dense())
            assert torch.linalg.vector_norm(plain) == own.norm()  # A copy is no shard's.
        if g.is_sparse:
            with pytest.raises(NotImplementedError, match="sharded"):
                nn.utils.get_total_norm([g])
        sharded.weight.square().sum().backward()
    assert not sharded.weight.grad.is_sparse
    doubled = torch.compile(lambda p: 2 * p.grad, backend="eager")(sharded.weight)
    assert torch.equal(doubled, 2 * sharded.weight.grad)


def dynamic_tables_refuse():
    for wrap in (lambda m: m, nn.parallel.DistributedDataParallel, rsd.DistributedDataParallel):
        with pytest.raises(NotImplementedError, match=r"distributed\.shard"):
            wrap(rst.DynamicEmbedding(2))(torch.tensor([RANK]))


def norms_of_a_sharded_table():
    start = torch.arange(1.0, 19).view(9, 2)
    for name in ("Lamb", "Lars"):
        ours, whole = (
            kind.from_pretrained(start.clone(), freeze=False)
            for kind in (rsd.ShardedEmbedding, nn.Embedding)
        )
        ours(torch.tensor([RANK])).sin().sum().backward()
        (whole(torch.arange(SIZE)).sin().sum() / SIZE).backward()
        for module in (ours, whole):
            getattr(rst.optim, name)(module.parameters(), lr=0.5, weight_decay=0.1).step()
        torch.testing.assert_close(ours.weight, whole.weight[list(ours.local_rows)])


def scalers_with_shards():
    table = rsd.ShardedEmbedding.from_pretrained(torch.ones(SIZE, 1), freeze=False)
    optimizer = rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=0.5)
    scaler = ShardedGradScaler("cpu", init_scale=8)
    for factor, expected in ((float("inf"), 1), (SIZE, 0.25)):  # Only rank 0's shard overflows.
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor([RANK])).sum() * (SIZE if RANK else factor)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (table.local_weight.item(), scaler.get_scale()) == (expected, 4)
    for model in (table, rst.EmbeddingCollection([rsd.ShardedEmbedding(9, 2)])):
        for optimizer in (rst.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())):
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(model(torch.tensor([[0]])).sum()).backward()
            with pytest.raises(NotImplementedError, match="ShardedGradScaler"):
                scaler.step(optimizer)


def collections_with_shards():
    features = [feature for feature in EVERY_KIND if feature.kind != "dynamic"]
    for holder, name in (("stacked", "AdamW"), ("unstacked", "Lamb")):
        assert_trains_as_apart(features, holder, name)
    torch.manual_seed(0)
    twin = nn.ModuleList([nn.Embedding(9, 2), nn.Embedding(5, 2), nn.Embedding(7, 2)])
    first, _, last = copy.deepcopy(twin)
    tables = [first, rsd.ShardedEmbedding.from_pretrained(twin[1].weight, False), last]
    ours = rsd.DistributedDataParallel(rst.EmbeddingCollection(tables, stack=True))
    optimizers = rst.optim.AdamW(ours.parameters()), torch.optim.AdamW(twin.parameters())
    for ids in torch.randint(5, (6, SIZE, 3)):
        ours(ids[RANK, None]).sin().sum().backward()
        (sum(t(x).sin().sum() for t, x in zip(twin, ids.T, strict=True)) / SIZE).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours, twin)
    with pytest.raises(RuntimeError if RANK else IndexError):
        ours(torch.tensor([[0, 0, 0 if RANK else 7]]))


def features_with_shards():
    torch.manual_seed(0)
    tables = {"keys": rst.DynamicEmbedding(2), "ids": nn.Embedding(9, 2, 1)}
    modes = {"one": None, "sum": "sum", "max": "max", "mean": "mean"}
    features = {f"{name} {k}": (name, mode) for name in tables for k, mode in modes.items()}
    ours = rsd.shard(rst.EmbeddingCollection(copy.deepcopy(tables), features=features))
    first_rows = rsd.shard(tables["keys"])(torch.arange(9)).detach()
    tables["keys"] = nn.Embedding.from_pretrained(first_rows, freeze=False)
    twin = rst.EmbeddingCollection(tables, features=features)
    optimizers = [rst.optim.SGD(x.parameters(), 0.1, 0.5) for x in (ours, twin)]
    for step, ids in enumerate(torch.randint(9, (5, SIZE, 2, 2, 2))):
        # The ranks pass different features in different orders, and one process gets them all.
        inputs = [
            {f"{x} {[*modes][(k + step) % 4]}": ids[k, t] for t, x in enumerate(tables)}
            for k in range(SIZE)
        ]
        expected = twin({name: x for some in inputs for name, x in some.items()})
        results = ours(dict([*inputs[RANK].items()][:: -1 if RANK else 1]))
        torch.testing.assert_close(results, {name: expected[name] for name in results})
        sum(x.sin().sum() for x in results.values()).backward()
        (sum(x.sin().sum() for x in expected.values()) / SIZE).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    every = dict.fromkeys(features, torch.arange(8).view(4, 2))
    with torch.no_grad():
        torch.testing.assert_close(ours(every), twin(every))
    for given, error in (
        ({"other": ids}, KeyError),
        ({"ids one": ()}, TypeError),
        ({**every, "ids sum": torch.tensor([[9]])}, IndexError),
        ({"ids one": ids}, ValueError),
        ({}, ValueError),
    ):
        with pytest.raises(RuntimeError if RANK and error is not ValueError else error):
            ours(every if RANK else given)
    with pytest.raises(RuntimeError if RANK else TypeError):
        ours(every, None if RANK else ids)
    assert ours({}) == {}


def top_k_over_shards():
    rows, keys = small_integers(np.random.default_rng(0), 50, 19), np.arange(50) * -(2**40)
    dynamic = rsd.shard(rst.DynamicEmbedding(19))
    dynamic.insert(keys[RANK::SIZE], torch.from_numpy(rows[RANK::SIZE]))
    fixed, tiny = (
        rsd.shard(rst.Embedding.from_pretrained(torch.tensor(rows[:n]), padding_idx=n - 1))
        for n in (50, 2)
    )
    queries = small_integers(np.random.default_rng(RANK), 20 * RANK, 19)  # Rank 0 has none.
    given = torch.from_numpy(queries).double() if RANK == 0 else torch.from_numpy(queries)
    for table, ids in ((dynamic, keys), (fixed, np.arange(49)), (tiny, np.arange(1))):
        exclude = best_by_sorting(queries, rows[: len(ids)], ids, 2)[1]
        for k, left_out in ((4 + RANK, exclude), (60, None), (3, exclude)):
            expected = best_by_sorting(queries, rows[: len(ids)], ids, k, left_out)
            assert_best(rst.top_k(given, table, k, exclude=left_out), expected)
        with pytest.raises(ValueError, match="k must be"):
            rst.top_k(given, table, RANK - 1)
    with pytest.raises(ValueError, match="different sharded tables"):
        rst.top_k(given, fixed if RANK else dynamic, 1)


def shards_refuse_pytorchs_operators():
    table, ids = (
        rsd.ShardedEmbedding.from_pretrained(torch.arange(10.0)[:, None], False),
        torch.tensor([[1], [2]]),
    )

    def differentiate(module):
        loss = torch.func.grad(lambda p: torch.func.functional_call(module, p, ids).sum())
        return loss(dict(module.named_parameters()))

    for module in (table, rst.EmbeddingCollection([table])):
        for transformed in (
            lambda m: torch.export.export(m, (ids,)),
            lambda m: torch.jit.trace(m, ids) if hasattr(torch.jit, "trace") else make_fx(m)(ids),
            lambda m: torch.vmap(m)(ids[None]),
            differentiate,
            lambda m: torch.fx.symbolic_trace(nn.Sequential(m)),
        ):
            with pytest.raises(RuntimeError, match=r"other ranks|DTensor"):
                transformed(module)
        assert torch.compile(module, backend="eager")(ids).ravel().tolist() == [1, 2]


class OnlyTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([rst.Embedding(4, 1), nn.Embedding(4, 1, sparse=True)])
        self.unused = rst.Embedding(4, 1)

    def forward(self, k):
        return {"out": self.tables[k](torch.tensor([RANK]))[0]}


def tables_only():
    torch.manual_seed(RANK)
    model = rsd.DistributedDataParallel(OnlyTables())
    assert len({str(x) for x in from_all(model.state_dict())}) == 1
    model(int(RANK > 0))["out"].mul_(SIZE).backward()
    first, second = (table.weight.grad.to_dense()[:, 0].tolist() for table in model.module.tables)
    assert (first, second) == ([1, 0, 0, 0], [0, *[1] * (SIZE - 1), *[0] * (4 - SIZE)])
    assert model.module.unused.weight.grad is None


def sharded_options():
    generator = torch.Generator().manual_seed(0)
    for kind, height, options in [
        ("Embedding", 1, {}),
        ("Embedding", 7, {"padding_idx": 5, "max_norm": 1.0}),
        ("EmbeddingBag", 7, {"mode": "max"}),
        ("EmbeddingBag", 7, {"mode": "sum", "padding_idx": 1}),
    ]:
        torch.manual_seed(0)
        ours = copy.deepcopy(getattr(rsd, f"Sharded{kind}")(height, 3, **options))
        whole = torch.cat(from_all(ours.local_weight))
        assert len(whole.unique(dim=0)) == height
        theirs = getattr(nn, kind).from_pretrained(whole, freeze=False, **options)
        for rank in range(SIZE):
            ids = torch.randint(height, (3 * rank, 4), generator=generator)
            extra = [None, ids / 3] * (options.get("mode") == "sum")
            expected = theirs(ids, *extra)
            (expected.sin().sum() / SIZE).backward()
            if rank == RANK:
                mine = ids, extra, expected
        out = ours(mine[0], *mine[1])
        out.sin().sum().backward()
        torch.testing.assert_close(out, mine[2])
        torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad[ours.local_rows])
        for p in (2, float("inf")):
            torch.testing.assert_close(
                rst.get_total_norm(ours.weight.grad, p), theirs.weight.grad.norm(p)
            )


class Uneven(nn.Module):
    """This model has a layer that only rank 0 uses."""

    def __init__(self):
        super().__init__()
        self.side, self.shards = nn.Linear(1, 1), rsd.ShardedEmbedding(4, 1)
        self.table = rst.Embedding.from_pretrained(torch.full((4, 1), 5.0), False, max_norm=1.0)
        self.top = nn.Linear(1, 1)

    def forward(self, ids):
        side = 0 if RANK else self.side(torch.ones(1))
        return self.top(self.shards(ids) + side) + self.table(ids)


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rst.Embedding(4, 1)

    def forward(self, ids):
        return torch.distributions.Normal(self.table(ids), 1.0)


def unusual_models():
    ids, model = (
        torch.tensor([RANK]),
        rsd.DistributedDataParallel(Uneven(), find_unused_parameters=True),
    )
    model(ids).sum().backward()
    rst.optim.RowwiseAdagrad(model.parameters(), lr=0.25).step()
    expected = [0.75] * SIZE + [5] * (4 - SIZE)
    assert model.module.table.weight[:, 0].tolist() == pytest.approx(expected)
    model = copy.deepcopy(rsd.DistributedDataParallel(Hidden()))
    model(ids).mean.sum().backward()
    assert model.module.table.weight.grad.indices().tolist() == [list(range(SIZE))]
    model = rsd.DistributedDataParallel(rst.Embedding(4, 1))
    out = model(ids)
    if not RANK:
        torch.autograd.grad(out.sum(), model.module.weight, retain_graph=True)
    out.sum().backward()
    assert model.module.weight.grad._nnz() == SIZE


def bad_input():
    table, last = rsd.ShardedEmbedding(9, 2), RANK == SIZE - 1
    with pytest.raises(IndexError if last else RuntimeError):
        table(torch.tensor([9 * last]))
    with pytest.raises(ValueError, match="something else"):
        rsd.ShardedEmbedding(9, 2 + last)(torch.tensor([0]))
    with pytest.raises(ValueError, match="something else"):
        rsd.all_reduce(rs.zeros((5, 2 + last)))
    with pytest.raises(ValueError, match="something else"):
        rsd.DistributedDataParallel(rst.Embedding(5 + last, 1))
    with pytest.raises(TypeError if last else RuntimeError):
        rsd.all_reduce(torch.ones(2) if last else rs.zeros(2))
    saved = from_all(table.state_dict())[RANK - 1]
    with pytest.raises(ValueError, match="another rank's share"):
        table.load_state_dict(saved)
    with pytest.raises(TypeError, match="overwrites"):
        nn.parallel.DistributedDataParallel(rsd.ShardedEmbedding(6, 1))(torch.tensor([0]))
    alone = rsd.ShardedEmbedding(4, 1, group=dist.new_subgroups(1)[0])
    with pytest.raises(ValueError, match="spread over"):
        rsd.DistributedDataParallel(alone)
    assert table(torch.tensor([8])).shape == (1, 2)


def tables_in_different_orders():
    first, second, ids = rsd.ShardedEmbedding(9, 2), rsd.ShardedEmbedding(9, 2), torch.tensor([8])
    copies, step = [copy.deepcopy(first) for _ in range(2)], -1 if RANK else 1
    loaded = [pickle.loads(saved) for saved in [pickle.dumps(first)] * 2]
    for tables in ([first, second], copies, loaded, [first, loaded[0]]):
        for _ in ("new", "looked up before"):
            for table in tables[::step]:
                with pytest.raises(ValueError, match="same order"):
                    table(ids)
            assert [table(ids).shape for table in tables] == [(1, 2)] * 2
    for tables in ([first, second], [first, first]):
        for out in [table(ids) for table in tables][::step]:
            with pytest.raises(ValueError, match="same order"):
                out.sum().backward()
    assert first.weight.grad is second.weight.grad is None


def one_rank_makes_extra_tables():
    first, ids = rsd.ShardedEmbedding(9, 2), torch.tensor([8])
    for make in (lambda: rsd.ShardedEmbedding(9, 2), lambda: copy.deepcopy(first)):
        extra = [make() for _ in range(RANK)]
        table = make()
        extra += [make() for _ in range(RANK)]
        assert table(ids).shape == (1, 2)


def collectives_have_one_order_across_groups():
    model = rsd.DistributedDataParallel(Uneven(), find_unused_parameters=True)
    log, exchange = [], dist.all_to_all_single
    model.register_comm_hook(
        None, lambda _, bucket: log.append("dense") or allreduce_hook(_, bucket)
    )
    model.module.shards.weight.register_post_accumulate_grad_hook(lambda _: log.append("stored"))
    with mock.patch.object(
        dist, "all_to_all_single", lambda *a, **k: log.append("rows") or exchange(*a, **k)
    ):
        model(torch.tensor([RANK])).sum().backward()
    assert from_all(log) == [log] * SIZE and log.count("stored") == log.count("dense") == 1


def sharded_run():
    model = model_of("sharded")
    return model, rst.optim.AdamW(model.parameters(), **RULES["AdamW"])


def save_and_die():
    model, optimizer = sharded_run()
    train(model, optimizer, range(10))
    for name, parts in (
        ("plain", (model.state_dict(), optimizer.state_dict())),
        ("named", get_state_dict(model, optimizer)),
    ):
        dcp.save(dict(zip(("model", "optimizer"), parts, strict=True)), checkpoint_id=FOLDER / name)
    dist.barrier()
    if RANK == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        train(model, optimizer, range(10, 20))
    os._exit(0)


def resume():
    theirs = Model()
    theirs.uneven = False
    train(theirs, torch.optim.AdamW(theirs.parameters(), **RULES["AdamW"]), range(20))
    for name in ("plain", "named"):
        model, optimizer = sharded_run()
        named = name == "named"
        parts = (
            get_state_dict(model, optimizer)
            if named
            else (model.state_dict(), optimizer.state_dict())
        )
        dcp.load(dict(zip(("model", "optimizer"), parts, strict=True)), checkpoint_id=FOLDER / name)
        if named:
            set_state_dict(model, optimizer, model_state_dict=parts[0], optim_state_dict=parts[1])
        else:
            model.load_state_dict(parts[0])
            optimizer.load_state_dict(parts[1])
        train(model, optimizer, range(10, 20))
        assert_same_weights(model, theirs)


def a_rank_that_stops_answering():
    model = rsd.DistributedDataParallel(
        rst.Embedding(5, 1), process_group=dist.new_group(timeout=datetime.timedelta(seconds=3))
    )
    with pytest.raises(IndexError if RANK else RuntimeError):
        model(torch.tensor([5 * RANK])).sum().backward()
    dist.barrier()


def a_host_that_vanishes():
    """Rank 0 loses its link before it dies, so that nothing tells the other."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    table = rsd.ShardedEmbedding(4, 1, group=group)
    dist.barrier()
    if RANK == 0:
        time.sleep(1)  # for the barrier's last message to arrive
        subprocess.run(["ip", "link", "set", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="Timed out"):
        table(torch.tensor([0]))
    os._exit(0)


if __name__ == "__main__":
    store, RANK, SIZE = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    answers, sys.stdout = sys.stdout, sys.stderr
    backend = None if SIZE == 2 and not torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store, datetime.timedelta(seconds=60), SIZE, RANK)
    for line in sys.stdin:
        check, _, folder = line.strip().partition(" ")
        FOLDER = Path(folder)
        module = next((x for x in (capacities, fully_sharded, shares) if hasattr(x, check)), jobs)
        globals()[check]() if check in globals() else getattr(module, check)(FOLDER)
        dist.barrier()
        print("passed", file=answers, flush=True)
    dist.destroy_process_group()
