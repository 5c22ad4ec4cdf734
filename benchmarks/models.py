"""Ordinary models, whose kernels are so small that the time spent in Python decides."""

import itertools
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic import random_keys
from harness import Sides, Step, Workloads
from inputs import rng, skewed_ids
from torch import nn
from training import batches, fbgemm, many_tables_step

import rowsparse as rs
import rowsparse.torch as rst


def modules(name: str, batch: int) -> Sides:
    peer = "SparseAdam" if name == "AdamW" else name
    ours = many_tables_step(rst.Embedding, getattr(rst.optim, name), batch=batch)
    theirs = many_tables_step(nn.Embedding, getattr(torch.optim, peer), batch=batch)
    return ours, {"`SparseAdam`" if peer != name else "torch sparse": theirs}


@dataclass
class Bags:
    """Tables under row-wise Adagrad, whose ids come in FBGEMM's layout."""

    tables: int = 26
    height: int = 100_000
    width: int = 16
    batch: int = 128
    length: int = 1
    weighted: bool = False

    def backward(self, module: nn.Module) -> Step:
        count = self.tables * self.batch
        ids = batches((count, self.length), self.height, "cpu")
        offsets = torch.arange(count + 1) * self.length
        weights = torch.rand(count * self.length) if self.weighted else None
        head = torch.randn(self.batch, self.tables * self.width)
        return lambda: module(next(ids).view(-1), offsets, weights).backward(head)

    def step(self, stack: bool) -> Step:
        bags = [nn.EmbeddingBag(self.height, self.width, mode="sum") for _ in range(self.tables)]
        ours = rst.EmbeddingCollection(bags, stack=stack)
        update, backward = rst.optim.RowwiseAdagrad(ours.parameters(), lr=0.01), self.backward(ours)
        return lambda: (update.zero_grad(), backward(), update.step())

    def sides(self, stack: bool) -> Sides:
        theirs = fbgemm("EXACT_ROWWISE_ADAGRAD", self.height, self.width, self.tables)
        return self.step(stack), {"FBGEMM": self.backward(theirs)}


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


def beside_modules(dynamic: bool) -> Sides:
    tables = [rst.DynamicEmbedding(16) if dynamic else nn.Embedding(100_000, 16) for _ in range(26)]
    ours = unstacked_step(tables, random_keys(100_000) if dynamic else torch.arange(100_000))
    peer = "torch sparse on row numbers" if dynamic else "torch sparse"
    return ours, {peer: many_tables_step(nn.Embedding, torch.optim.Adagrad, batch=128)}


def one_table() -> Sides:
    height, ids, head = 10**6, batches((1, 256), 10**6, "cpu"), torch.randn(256, 64)
    theirs, offsets = fbgemm("EXACT_ADAGRAD", height, 64), torch.arange(257)
    ours, sparse = (
        many_tables_step(kind, library.Adagrad, tables=1, shape=(height, 64), batch=256)
        for kind, library in ((rst.Embedding, rst.optim), (nn.Embedding, torch.optim))
    )
    peers = {"torch sparse": sparse, "FBGEMM": lambda: theirs(next(ids)[0], offsets).backward(head)}
    return ours, peers


def small_tables(tables: int, shape: tuple[int, int], **options: Any) -> Sides:
    step = partial(many_tables_step, tables=tables, shape=shape, batch=256, **options)
    dense = step(nn.Embedding, torch.optim.Adam, fused=True)
    return step(rst.Embedding, rst.optim.Adam), {"dense fused": dense}


def dense_layers() -> Sides:
    def step(optimizer: Any) -> Callable[[], None]:
        parameters = list(nn.Sequential(*(nn.Linear(128, 128) for _ in range(50))).parameters())
        for p in parameters:
            p.grad = torch.randn_like(p)
        return optimizer(parameters, fused=True).step

    return step(rst.optim.AdamW), {"fused `AdamW`": step(torch.optim.AdamW)}


def inference(bags: int) -> Sides:
    def call(module: nn.Module) -> Step:
        ids = batches((bags, 20), 10**6, "cpu")
        return lambda: module(next(ids))

    ours, theirs = (nn.EmbeddingBag(10**6, 64, mode="sum").eval() for _ in range(2))
    return call(rst.convert(ours)), {"`nn.EmbeddingBag`": call(theirs)}


def two_towers() -> Sides:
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

    return lambda: optimizer.step(gradients(params, *next(turns), shares)), {"torch sparse": sparse}


_26 = "26 tables of 100,000 x 16"
STEPS: Workloads = {
    **{
        f"26 modules of 100,000 x 16, batch {batch:,}, {name}": partial(modules, name, batch)
        for name, batch in [("SGD", 128), ("Adagrad", 128), ("Adagrad", 2048), ("AdamW", 128)]
    },
    **{
        f"{kind} collection of {_26}, batch {batch:,}, row-wise Adagrad": partial(
            Bags(batch=batch).sides, stack
        )
        for kind, stack in [("Unstacked", False), ("Stacked", True)]
        for batch in (128, 2048)
    },
    f"Unstacked collection of {_26}, 128 weighted bags of 3, row-wise Adagrad": partial(
        Bags(length=3, weighted=True).sides, stack=False
    ),
    "Unstacked collection of 100 tables of 20,000 x 32, 512 bags of 3, row-wise Adagrad": partial(
        Bags(100, 20_000, 32, 512, 3).sides, stack=False
    ),
    f"Unstacked collection of {_26}, batch 128, Adagrad": partial(beside_modules, dynamic=False),
    "Collection of 26 dynamic tables of 100,000 x 16, batch 128, Adagrad": partial(
        beside_modules, dynamic=True
    ),
    "One table of 1,000,000 x 64, 256 ids, Adagrad": one_table,
    "Two tables of 2,000 x 64, 256 ids, Adam": partial(small_tables, 2, (2000, 64)),
    "One table of 300,000 x 1, 256 ids, Adam with `weight_decay`": partial(
        small_tables, 1, (300_000, 1), weight_decay=1e-5
    ),
    "`AdamW.step` on 50 dense layers of 128 x 128": dense_layers,
    "The two-tower example in NumPy, batch 256": two_towers,
}
INFERENCE: Workloads = {  # to be timed under `torch.no_grad`
    f"Inference, {bags:,} x 20 ids in 1,000,000 x 64": partial(inference, bags)
    for bags in (1, 4096)
}
