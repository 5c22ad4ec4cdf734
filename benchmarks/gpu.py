"""Times the GPU workloads beside PyTorch, and writes the table into docs/gpu.md.

Each group of workloads has a process of its own, since a CUDA error spoils all later calls in one.
"""

import argparse
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial, reduce

import numpy as np
import torch
import training
import triton
from harness import HEADER, ROUNDS, Workload, measure, publish, row, rows_printed_by, seconds, table
from inputs import HEIGHT, STORED, WIDTH, bert_shapes, skewed_ids, uniform_rows
from torch import nn
from training import Apart

import rowsparse as rs
import rowsparse.torch as rst

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"  # runs tiny workloads, to check this script
DEVICE = "cpu" if REHEARSAL else "cuda"
TALL = 20_000_000  # rows of the table for the large workloads
TABLES = 3 if REHEARSAL else 26
LONGEST_GROUP = 300 if REHEARSAL else 90  # seconds, so that one that hangs leaves time for others


def size(n: int) -> int:
    return min(n, 12) if REHEARSAL else n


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
        yield Workload(f"{name}, {stored:,} rows", ours, peers, passes * v.nbytes)


def norms(name: str, shapes: list[tuple[int, ...]]) -> Iterator[Workload]:
    arrays = [torch.rand(shape, device=DEVICE) for shape in shapes]
    peer = {"`_foreach_norm`": lambda: torch._foreach_norm(arrays)}
    traffic = sum(x.nbytes for x in arrays)
    yield Workload(f"`multi_sum_sq`, {name}", lambda: rs.multi_sum_sq(arrays), peer, traffic)


def merges(count: int, height: int) -> Iterator[Workload]:
    arrays = (both(np.unique(skewed_ids(count, height)), height) for _ in range(8))
    ours, theirs = zip(*arrays, strict=True)
    indices, values = [x._indices() for x in theirs], [x._values() for x in theirs]

    def joined() -> torch.Tensor:
        parts = torch.cat(indices, 1), torch.cat(values), (height, WIDTH)
        return torch.sparse_coo_tensor(*parts, check_invariants=False).coalesce()

    peers = {"torch add": lambda: reduce(torch.add, theirs).coalesce(), "cat and coalesce": joined}
    name = f"`add_n`, 8 x {round(len(values[0]), -3):,} rows"
    yield Workload(name, lambda: rs.add_n(ours), peers)
    _, repeated = both(skewed_ids(count, height), height)
    parts = repeated._values(), repeated._indices()[0], (height, WIDTH)
    peer = {"torch `coalesce`": repeated.coalesce}
    yield Workload(f"sum repeats of {count:,} ids", lambda: rs.RowSparseArray(*parts), peer)


def steps(bags: int, height: int) -> Iterator[Workload]:
    def step(
        kind: type, *args: object, sparse: bool = False, **options: bool
    ) -> Callable[[], None]:
        module = training.bag(kind, height, DEVICE, sparse=sparse)
        return training.bag_step(module, *args, bags=bags, **options)

    peer = {"torch sparse": step(nn.EmbeddingBag, torch.optim.Adagrad, sparse=True)}
    ours = step(rst.EmbeddingBag, rst.optim.Adagrad)
    yield Workload(f"Adagrad step, {bags:,} bags", ours, peer)
    dense = step(nn.EmbeddingBag, torch.optim.AdamW, nn.utils.clip_grad_norm_, fused=True)
    ours = step(rst.EmbeddingBag, rst.optim.AdamW, rst.clip_grad_norm_)
    yield Workload(f"Clipped AdamW step, {bags:,} bags", ours, {"dense fused `AdamW`": dense})


def many_tables(batch: int) -> Iterator[Workload]:
    tables, shape = TABLES, (size(100_000), 16)
    modules, sparse = (
        training.many_tables_step(kind, library.Adagrad, DEVICE, tables, shape, batch)
        for kind, library in ((rst.Embedding, rst.optim), (nn.Embedding, torch.optim))
    )
    name = f"{tables} modules of {shape[0]:,} x 16, batch {batch:,}, Adagrad"
    yield Workload(name, modules, {"torch sparse": sparse})
    collection = rst.EmbeddingCollection(
        [nn.Embedding(*shape, device=DEVICE) for _ in range(tables)], stack=True
    )
    optimizer = rst.optim.Adagrad(collection.parameters(), lr=0.01)
    ids = training.batches((batch, tables), shape[0], DEVICE)
    head = torch.randn(batch, tables * shape[1], device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        collection(next(ids)).backward(head)
        optimizer.step()

    yield Workload(
        f"A stacked collection of {tables} tables of {shape[0]:,} x 16, batch {batch:,}, Adagrad",
        step,
        {"our modules": modules},
    )


def layers(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())))


class Stacked(nn.Module):
    """All tables as one, which spares PyTorch most of its launches."""

    def __init__(self, height: int, sparse: bool):
        super().__init__()
        self.table = nn.Embedding(TABLES * height, WIDTH, sparse=sparse)
        self.register_buffer("starts", torch.arange(TABLES) * height)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids + self.starts).flatten(1)


class Clicks(nn.Module):
    """Predicts a click from the tables' rows and 13 numbers, through seven dense layers."""

    def __init__(self, tables: nn.Module):
        super().__init__()
        self.tables, self.bottom = tables, layers(13, size(512), size(256), WIDTH)
        self.top = layers((TABLES + 1) * WIDTH, size(1024), size(512), size(256), 1)[:-1]

    def forward(self, ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return self.top(torch.cat([self.tables(ids), self.bottom(numbers)], 1))[:, 0]


def whole_model(batch: int, height: int) -> Iterator[Workload]:
    numbers, labels = torch.rand(batch, 13, device=DEVICE), torch.rand(batch, device=DEVICE).round()

    def step_of(model: Clicks, *optimizers: torch.optim.Optimizer) -> Callable[[], None]:
        ids = training.batches((batch, TABLES), height, DEVICE)

        def step() -> None:
            for optimizer in optimizers:
                optimizer.zero_grad()
            scores = model(next(ids), numbers)
            nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
            for optimizer in optimizers:
                optimizer.step()

        return step

    def build(kind: Callable[[list[nn.Embedding]], nn.Module] | None, sparse: bool) -> Clicks:
        with torch.device(DEVICE):
            if kind is None:
                return Clicks(Stacked(height, sparse))
            return Clicks(kind([nn.Embedding(height, WIDTH, sparse=sparse) for _ in range(TABLES)]))

    peers = {}
    for suffix, kind in (("", Apart), (" on one stacked table", None)):
        model = build(kind, sparse=False)
        dense = torch.optim.AdamW(model.parameters(), fused=True)
        peers[f"dense fused `AdamW`{suffix}"] = step_of(model, dense)
        model = build(kind, sparse=True)
        dense = torch.optim.AdamW([*model.bottom.parameters(), *model.top.parameters()], fused=True)
        sparse = torch.optim.SparseAdam(model.tables.parameters())
        peers[f"`SparseAdam`{suffix}"] = step_of(model, dense, sparse)
    title = f"A model of 7 dense layers and {TABLES} tables of {height:,} x {WIDTH}"
    stacked = partial(rst.EmbeddingCollection, stack=True)
    for name, kind in (("as a collection", stacked), ("as modules", Apart)):
        model = rst.convert(build(kind, sparse=False))
        ours = step_of(model, rst.optim.AdamW(model.parameters()))
        yield Workload(f"{title} {name}, batch {batch:,}, AdamW", ours, peers)


def dense_update(name: str, shapes: list[tuple[int, ...]]) -> Iterator[Workload]:
    def step(kind: type, **options: bool) -> Callable[[], None]:
        parameters = [nn.Parameter(torch.rand(shape, device=DEVICE)) for shape in shapes]
        for p in parameters:
            p.grad = torch.rand_like(p)
        return kind(parameters, **options).step

    peer = {"fused `AdamW`": step(torch.optim.AdamW, fused=True)}
    yield Workload(f"`AdamW.step`, {name}", step(rst.optim.AdamW), peer)


def dense_updates() -> Iterator[Workload]:
    yield from dense_update("200 parameters of 128 x 128", [(size(128), size(128))] * size(200))
    yield from dense_update("BERT-base", BERT)


BERT = [tuple(map(size, shape)) for shape in bert_shapes()[: size(199)]]

# The most telling come first, in case the time runs out.
GROUPS: dict[str, Callable[[], Iterator[Workload]]] = {
    "whole model": partial(whole_model, size(4096), size(200_000)),
    "dense updates": dense_updates,
    "many tables": partial(many_tables, size(2048)),
    "steps": partial(steps, size(training.BAGS), size(HEIGHT)),
    "large streams": partial(streams, size(8_000_000), size(TALL)),
    "large norms": partial(norms, "64 x 4,096 x 4,096", [(size(4096), size(4096))] * size(64)),
    "large merges": partial(merges, size(4_000_000), size(TALL)),
    "large steps": partial(steps, size(65_536), size(TALL)),
    "merges": partial(merges, size(100_000), size(HEIGHT)),
    "norms": partial(norms, "BERT-base", BERT),
    "streams": partial(streams, size(STORED), size(HEIGHT)),
}


def print_rows(group: str) -> None:
    """Measure one group, and print each row of the table as JSON as soon as it is known."""
    wait, rounds = (lambda: None, 1) if REHEARSAL else (torch.cuda.synchronize, ROUNDS)
    x, y = (torch.rand(size(2**29), device=DEVICE) for _ in range(2))
    (copy,) = seconds([partial(y.copy_, x)], wait, rounds)
    bandwidth = 2 * x.nbytes / copy
    del x, y
    for workload in GROUPS[group]():
        result = measure(workload, wait, rounds)
        share = result.traffic / result.ours / bandwidth
        of_a_copy = f"{share:.0%} of {bandwidth / 1e9:.0f}"
        print(json.dumps([*row(result), of_a_copy if result.traffic else ""]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the time for all groups")
    parser.add_argument("--group", choices=GROUPS, help="measure only this, and publish nothing")
    options = parser.parse_args()
    if not (REHEARSAL or torch.cuda.is_available()):
        sys.exit("PyTorch finds no CUDA device")
    if options.group:
        warnings.filterwarnings("ignore", "Sparse invariant checks")
        with rs.use_backend("triton") if REHEARSAL else nullcontext():
            return print_rows(options.group)
    rows, failures, end = [], [], time.monotonic() + options.seconds
    for group in GROUPS:
        limit = min(end - time.monotonic(), LONGEST_GROUP)
        found, failure = rows_printed_by([sys.executable, __file__, "--group", group], limit)
        rows += found
        failures += [f'- The group "{group}" {failure}.'] if failure else []
        print(f"{group}: {failure or 'measured'}", flush=True)
    device = "Triton's interpreter" if REHEARSAL else torch.cuda.get_device_name()
    kinds = [[cells for cells in rows if bool(cells[-1]) == has_rate] for has_rate in (False, True)]
    parts = [
        f"{device}, PyTorch {torch.__version__}, Triton {triton.__version__}.",
        *(table([*HEADER, "Of a copy's GB/s"], kind) for kind in kinds if kind),
        "\n".join(failures),
    ]
    print(text := "\n\n".join(parts).strip())
    if rows and not REHEARSAL:
        publish("figures", text, "gpu.md")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
