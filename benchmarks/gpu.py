"""Times the GPU workloads beside PyTorch, and writes the table into docs/gpu.md."""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
import torch
import training
import triton
from harness import HEADER, Workload, measure, publish, row, seconds, table
from inputs import HEIGHT, STORED, WIDTH, bert_shapes, skewed_ids, uniform_rows
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst

DEVICE = "cuda"
TALL = 20_000_000  # rows of the table for the large workloads
SHARE_OF_A_COPY = 0.8  # the target for the streaming workloads


def both(ids: np.ndarray, height: int) -> tuple[rs.RowSparseArray, torch.Tensor]:
    """Return our array with these rows, and PyTorch's with any repeats still in it."""
    rows, data = torch.tensor(ids, device=DEVICE), torch.rand(len(ids), WIDTH, device=DEVICE)
    coo = torch.sparse_coo_tensor(rows[None], data, (height, WIDTH), check_invariants=False)
    return rs.RowSparseArray(data, rows, (height, WIDTH)), coo


def streams(stored: int, height: int) -> Iterator[Workload]:
    x, sparse = both(uniform_rows(stored, height), height)
    v, ids, sparse = x.data, x.indices, sparse.coalesce()
    y, dense = x * 0.5, torch.rand(x.shape, device=DEVICE) + 0.5
    fused = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    compiled = torch.compile(lambda x, y: ((x - 0.5 * y).square() + x.abs()).sum(0), dynamic=False)
    for name, ours, peers, passes in [
        (
            "`square_sum`, axis 1",
            lambda: rs.square_sum(x, 1, keepdims=True),
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1),
                "`vector_norm`": lambda: torch.linalg.vector_norm(v, dim=1),
            },
            1,
        ),
        (
            "`square_sum`, axis 0",
            lambda: rs.square_sum(x, 0),
            {"`vector_norm`": lambda: torch.linalg.vector_norm(v, dim=0)},
            1,
        ),
        (
            "`scatter_plus_scalar`",
            lambda: rs.scatter_plus_scalar(x, 1),
            {"values": lambda: v + 1},
            2,
        ),
        (
            "`scatter_elemwise_div` by a table",
            lambda: rs.scatter_elemwise_div(x, dense),
            {"values": lambda: v / dense[ids]},
            3,
        ),
        ("`fuse`", lambda: fused(x, y), {"`torch.compile`": lambda: compiled(v, y.data)}, 2),
    ]:
        yield Workload(f"{name}, {stored:,} rows", None, ours, peers, passes * v.nbytes)


def norms(name: str, shapes: list[tuple[int, ...]]) -> Iterator[Workload]:
    arrays = [torch.rand(shape, device=DEVICE) for shape in shapes]
    peer = {"`_foreach_norm`": lambda: torch._foreach_norm(arrays)}
    traffic = sum(x.nbytes for x in arrays)
    yield Workload(f"`multi_sum_sq`, {name}", None, lambda: rs.multi_sum_sq(arrays), peer, traffic)


def merges(count: int, height: int) -> Iterator[Workload]:
    arrays = (both(np.unique(skewed_ids(count, height)), height) for _ in range(8))
    ours, theirs = zip(*arrays, strict=True)
    indices, values = [x._indices() for x in theirs], [x._values() for x in theirs]

    def joined() -> torch.Tensor:
        parts = torch.cat(indices, 1), torch.cat(values), (height, WIDTH)
        return torch.sparse_coo_tensor(*parts, check_invariants=False).coalesce()

    peers = {"torch add": lambda: reduce(torch.add, theirs).coalesce(), "cat and coalesce": joined}
    name = f"`add_n`, 8 x {round(len(values[0]), -3):,} rows"
    yield Workload(name, 3, lambda: rs.add_n(ours), peers)
    _, repeated = both(skewed_ids(count, height), height)
    parts = repeated._values(), repeated._indices()[0], (height, WIDTH)
    peer = {"torch `coalesce`": repeated.coalesce}
    yield Workload(f"sum repeats of {count:,} ids", 3, lambda: rs.RowSparseArray(*parts), peer)


def steps(bags: int, height: int) -> Iterator[Workload]:
    def step(
        kind: type, *args: object, sparse: bool = False, **options: bool
    ) -> Callable[[], None]:
        module = training.bag(kind, height, DEVICE, sparse=sparse)
        return training.bag_step(module, *args, bags=bags, **options)

    peer = {"torch sparse": step(nn.EmbeddingBag, torch.optim.Adagrad, sparse=True)}
    ours = step(rst.EmbeddingBag, rst.optim.Adagrad)
    yield Workload(f"Adagrad step, {bags:,} bags", 3, ours, peer)
    dense = step(nn.EmbeddingBag, torch.optim.AdamW, nn.utils.clip_grad_norm_, fused=True)
    ours = step(rst.EmbeddingBag, rst.optim.AdamW, rst.clip_grad_norm_)
    yield Workload(f"Clipped AdamW step, {bags:,} bags", None, ours, {"dense fused `AdamW`": dense})


def many_tables() -> Iterator[Workload]:
    ours = training.many_tables_step(rst.Embedding, rst.optim.Adagrad, DEVICE)
    peer = {"torch sparse": training.many_tables_step(nn.Embedding, torch.optim.Adagrad, DEVICE)}
    yield Workload("Adagrad step, 26 tables of 100,000 x 16, batch 2,048", 3, ours, peer)


GROUPS: list[Callable[[], Iterator[Workload]]] = [
    partial(streams, 8_000_000, TALL),
    partial(norms, "64 x 4,096 x 4,096", [(4096, 4096)] * 64),
    partial(merges, 4_000_000, TALL),
    partial(steps, 65_536, TALL),
    partial(streams, STORED, HEIGHT),
    partial(norms, "BERT-base", bert_shapes()),
    partial(merges, 100_000, HEIGHT),
    partial(steps, training.BAGS, HEIGHT),
    many_tables,
]


def measured(wait: Callable[[], None]) -> str:
    x, y = (torch.rand(2**29, device=DEVICE) for _ in range(2))
    (copy,) = seconds([lambda: y.copy_(x)], wait)
    bandwidth, rows = 2 * x.nbytes / copy, []
    for result in (measure(workload, wait) for group in GROUPS for workload in group()):
        share = result.traffic / result.ours / bandwidth
        verdict = f"{share:.0%}{' (missed)' * (share < SHARE_OF_A_COPY)}"
        rows.append([*row(result), verdict if share else ""])
    text = table([*HEADER, "Of a copy"], rows)
    return f"A device copy moved {bandwidth / 1e9:.0f} GB/s, counting both directions.\n\n{text}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    text = f"{torch.cuda.get_device_name()}, {versions}. {measured(torch.cuda.synchronize)}"
    print(text)
    publish("figures", text, "gpu.md")
