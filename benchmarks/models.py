"""Ordinary models, whose kernels are so small that the time spent in Python decides."""

import itertools
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic import random_keys
from harness import Workload
from inputs import rng, skewed_ids
from torch import nn
from training import batches, fbgemm, many_tables_step

import rowsparse as rs
import rowsparse.torch as rst


def modules() -> Iterator[Workload]:
    cases = [("Adagrad", 128), ("Adagrad", 2048), ("SGD", 128), ("AdamW", 128)]
    for name, batch in cases:
        peer = "SparseAdam" if name == "AdamW" else name
        ours = many_tables_step(rst.Embedding, getattr(rst.optim, name), batch=batch)
        theirs = many_tables_step(nn.Embedding, getattr(torch.optim, peer), batch=batch)
        title = f"26 modules of 100,000 x 16, batch {batch:,}, {name}"
        yield Workload(title, ours, {"`SparseAdam`" if peer != name else "torch sparse": theirs})


def collection(
    tables: int, height: int, width: int, batch: int, length: int, weighted: bool = False
) -> list[Any]:
    """Our step and FBGEMM's, on the same ids in FBGEMM's layout."""
    ids = batches((tables, batch * length), height, "cpu")
    offsets, head = torch.arange(tables * batch + 1) * length, torch.randn(batch, tables * width)
    weights = torch.rand(tables * batch * length) if weighted else None
    ours = rst.EmbeddingCollection(
        [nn.EmbeddingBag(height, width, mode="sum") for _ in range(tables)]
    )
    update = rst.optim.RowwiseAdagrad(ours.parameters(), lr=0.01)
    theirs = fbgemm("EXACT_ROWWISE_ADAGRAD", height, width, tables)

    def step() -> None:
        update.zero_grad()
        ours(next(ids).view(-1), offsets, weights).backward(head)
        update.step()

    return [step, {"FBGEMM": lambda: theirs(next(ids).view(-1), offsets, weights).backward(head)}]


def collections() -> Iterator[Workload]:
    for batch in (128, 2048):
        title = f"A collection of those 26, batch {batch:,}, row-wise Adagrad"
        yield Workload(title, *collection(26, 100_000, 16, batch, 1))
    title = "The same at batch 128, as bags of 3 ids with per-sample weights"
    yield Workload(title, *collection(26, 100_000, 16, 128, 3, weighted=True))
    title = "A collection of 100 bags of 20,000 x 32, batch 512, 3 ids each"
    yield Workload(title, *collection(100, 20_000, 32, 512, 3))


def unstacked_step(tables: list[nn.Module], keys: torch.Tensor) -> Callable[[], None]:
    """The Adagrad step of a collection at batch 128. Id `k` of a table is `keys[k]`."""
    ours = rst.EmbeddingCollection(tables, stack=False)
    update = rst.optim.Adagrad(ours.parameters(), lr=0.01)
    ids = itertools.islice(batches((128, len(tables)), len(keys), "cpu"), 16)
    given, head = itertools.cycle([keys[x] for x in ids]), torch.randn(128, 16 * len(tables))
    with torch.no_grad():  # A dynamic table admits all its keys here.
        ours(keys[:, None].expand(-1, len(tables)))

    def step() -> None:
        update.zero_grad()
        ours(next(given)).backward(head)
        update.step()

    return step


def unstacked_collections() -> Iterator[Workload]:
    peer = {"torch sparse": many_tables_step(nn.Embedding, torch.optim.Adagrad, batch=128)}
    fixed = [nn.Embedding(100_000, 16) for _ in range(26)]
    title = "A collection of the 26 with `stack=False`, batch 128, Adagrad"
    yield Workload(title, unstacked_step(fixed, torch.arange(100_000)), peer)
    dynamic = [rst.DynamicEmbedding(16) for _ in range(26)]
    title = "The same with dynamic tables of 100,000 keys; the peer is given row numbers"
    yield Workload(title, unstacked_step(dynamic, random_keys(100_000)), peer)


def one_table() -> Iterator[Workload]:
    height, ids, head = 10**6, batches((1, 256), 10**6, "cpu"), torch.randn(256, 64)
    theirs, offsets = fbgemm("EXACT_ADAGRAD", height, 64), torch.arange(257)
    ours, sparse = (
        many_tables_step(kind, library.Adagrad, tables=1, shape=(height, 64), batch=256)
        for kind, library in ((rst.Embedding, rst.optim), (nn.Embedding, torch.optim))
    )
    peers = {"torch sparse": sparse, "FBGEMM": lambda: theirs(next(ids)[0], offsets).backward(head)}
    yield Workload("One table of 1,000,000 x 64, 256 ids, Adagrad", ours, peers)


def small_tables() -> Iterator[Workload]:
    sizes = {"tables": 2, "shape": (2000, 64), "batch": 256}
    yield Workload(
        "Two tables of 2,000 x 64, 256 ids, Adam",
        many_tables_step(rst.Embedding, rst.optim.Adam, **sizes),
        {"dense fused": many_tables_step(nn.Embedding, torch.optim.Adam, fused=True, **sizes)},
    )
    sizes = {"tables": 1, "shape": (300_000, 1), "batch": 256, "weight_decay": 1e-5}
    yield Workload(
        "One table of 300,000 x 1, 256 ids, Adam with `weight_decay`",
        many_tables_step(rst.Embedding, rst.optim.Adam, **sizes),
        {"dense fused": many_tables_step(nn.Embedding, torch.optim.Adam, fused=True, **sizes)},
    )


def dense_layers() -> Iterator[Workload]:
    def step(optimizer: Any) -> Callable[[], None]:
        parameters = list(nn.Sequential(*(nn.Linear(128, 128) for _ in range(50))).parameters())
        for p in parameters:
            p.grad = torch.randn_like(p)
        return optimizer(parameters, fused=True).step

    title = "`AdamW.step` on 50 dense layers of 128 x 128"
    yield Workload(title, step(rst.optim.AdamW), {"fused `AdamW`": step(torch.optim.AdamW)})


def inference() -> Iterator[Workload]:
    theirs = nn.EmbeddingBag(10**6, 64, mode="sum").eval()
    ours = rst.convert(nn.EmbeddingBag(10**6, 64, mode="sum")).eval()

    def call(module: nn.Module, bags: int) -> Callable[[], None]:
        ids = batches((bags, 20), 10**6, "cpu")
        return lambda: module(next(ids))

    with torch.no_grad():
        for bags in (1, 4096):
            title = f"Inference, {bags:,} x 20 ids in 1,000,000 x 64"
            yield Workload(title, call(ours, bags), {"`nn.EmbeddingBag`": call(theirs, bags)})


def two_towers() -> Iterator[Workload]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "two_towers.py"))
    sizes, batch = {"aircraft": 4037, "dates": 365, "flights": 5706}, 256
    params, shares = example["initial"](sizes, 32, rng), rng.standard_normal(batch, "float32")
    data = [np.stack([skewed_ids(batch, n) for n in sizes.values()]) for _ in range(16)]
    turns, diagonal = itertools.cycle(data), torch.arange(batch)
    optimizer, gradients = rs.optim.Adagrad(params, lr=0.1), rs.fuse(rs.grad(example["loss"]))
    weights = [torch.tensor(x, requires_grad=True) for x in params.values()]
    update = torch.optim.Adagrad(weights, lr=0.1)

    def sparse() -> None:
        update.zero_grad()
        pairs = zip(torch.from_numpy(next(turns)), weights, strict=False)
        *inputs, flights = (nn.functional.embedding(ids, x, sparse=True) for ids, x in pairs)
        scores = (torch.cat(inputs, 1) @ weights[3]).tanh() @ flights.T - torch.from_numpy(shares)
        nn.functional.cross_entropy(scores, diagonal).backward()
        update.step()

    yield Workload(
        "The two-tower example in NumPy, batch 256",
        lambda: optimizer.step(gradients(params, *next(turns), shares)),
        {"torch sparse": sparse},
    )


ALL = [
    modules,
    collections,
    unstacked_collections,
    one_table,
    small_tables,
    dense_layers,
    inference,
    two_towers,
]
