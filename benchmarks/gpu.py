"""Times the GPU workloads beside PyTorch, and writes the table into docs/gpu.md."""

import sys
import warnings
from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch
import training
from harness import HEADER, Workload, measure, publish, row, seconds, table
from inputs import HEIGHT, STORED, WIDTH, bert_shapes, skewed_ids, uniform_rows
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst

SHAPE = HEIGHT, WIDTH


def both(ids: np.ndarray, device: str) -> tuple[rs.RowSparseArray, torch.Tensor]:
    """Ours, and PyTorch's with its repeats still in it."""
    rows, data = torch.tensor(ids, device=device), torch.rand(len(ids), WIDTH, device=device)
    coo = torch.sparse_coo_tensor(rows[None], data, SHAPE, check_invariants=False)
    return rs.RowSparseArray(data, rows, SHAPE), coo


def streams(device: str) -> Iterator[Workload]:
    x, sparse = both(uniform_rows(STORED), device)
    v, ids, sparse = x.data, x.indices, sparse.coalesce()
    y, dense = x * 0.5, torch.ones(SHAPE, device=device)
    arrays = [torch.rand(shape, device=device) for shape in bert_shapes()]
    fused = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    compiled = torch.compile(lambda x, y: ((x - 0.5 * y).square() + x.abs()).sum(0))
    for name, ours, peers, traffic in [
        (
            "`square_sum`, axis 1",
            lambda: rs.square_sum(x, 1, keepdims=True),
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1),
                "`vector_norm`": lambda: torch.linalg.vector_norm(v, dim=1),
            },
            v.nbytes,
        ),
        (
            "`square_sum`, axis 0",
            lambda: rs.square_sum(x, 0),
            {"values": lambda: (v * v).sum(0)},
            v.nbytes,
        ),
        (
            "`scatter_plus_scalar`",
            lambda: rs.scatter_plus_scalar(x, 1),
            {"values": lambda: v + 1},
            2 * v.nbytes,
        ),
        (
            "`scatter_elemwise_div` by a table",
            lambda: rs.scatter_elemwise_div(x, dense),
            {"values": lambda: v / dense[ids]},
            3 * v.nbytes,
        ),
        (
            "`multi_sum_sq`, BERT-base",
            lambda: rs.multi_sum_sq(arrays),
            {"`_foreach_norm`": lambda: torch._foreach_norm(arrays)},
            sum(a.nbytes for a in arrays),
        ),
        (
            "`fuse`",
            lambda: fused(x, y),
            {"`torch.compile`": lambda: compiled(v, y.data)},
            2 * v.nbytes,
        ),
    ]:
        yield Workload(name, None, ours, peers, traffic)


def merges(device: str) -> Iterator[Workload]:
    ours, theirs = zip(
        *(both(np.unique(skewed_ids(100_000)), device) for _ in range(8)), strict=True
    )
    peer = {"torch sparse": lambda: reduce(torch.add, theirs).coalesce()}
    yield Workload("`add_n`, 8 x 42,000 rows", 3, lambda: rs.add_n(ours), peer)
    _, repeated = both(skewed_ids(100_000), device)
    parts = repeated._values(), repeated._indices()[0], SHAPE
    peer = {"torch `coalesce`": repeated.coalesce}
    yield Workload("sum repeats of 100,000 ids", 3, lambda: rs.RowSparseArray(*parts), peer)


def steps(device: str) -> Iterator[Workload]:
    ours, theirs = (
        training.bag(kind, HEIGHT, device, sparse=True)
        for kind in (rst.EmbeddingBag, nn.EmbeddingBag)
    )
    peer = {"torch sparse": training.bag_step(theirs, torch.optim.Adagrad)}
    yield Workload("Adagrad step", 3, training.bag_step(ours, rst.optim.Adagrad), peer)
    peer = {"dense fused `AdamW`": training.dense_adamw_step(HEIGHT, device)}
    yield Workload("Clipped AdamW step", None, training.adamw_step(HEIGHT, device), peer)


def measured(device: str, wait: object) -> str:
    x, y = (torch.ones(2**28, device=device) for _ in range(2))
    (copy,) = seconds([lambda: y.copy_(x)], wait)
    rows = []
    for result in (measure(w, wait) for f in (streams, merges, steps) for w in f(device)):
        share = result.traffic / result.ours / (2 * x.nbytes / copy)
        rows.append([*row(result), f"{share:.0%}{' (missed)' * (share < 0.8)}" if share else ""])
    text = table([*HEADER, "Of a copy"], rows)
    return f"A device copy moved {2 * x.nbytes / copy / 1e9:.0f} GB/s.\n\n{text}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}."
    text = f"{card} {measured('cuda', torch.cuda.synchronize)}"
    print(text)
    publish("figures", text, "gpu.md")
