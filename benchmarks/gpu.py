"""Times the GPU workloads beside PyTorch, and writes the table into docs/gpu.md.

Each group of workloads has a process of its own, since a CUDA error spoils all later calls in one.
"""

import argparse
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

import rowsparse as rs
import rowsparse.torch as rst

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"  # runs tiny workloads, to check this script
DEVICE = "cpu" if REHEARSAL else "cuda"
TALL = 20_000_000  # rows of the table for the large workloads
SHARE_OF_A_COPY = 0.8  # the target for the streaming workloads
LONGEST_GROUP = 90  # seconds, so that one group that hangs leaves time for the others


def size(n: int) -> int:
    return min(n, 40) if REHEARSAL else n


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


def many_tables(batch: int) -> Iterator[Workload]:
    tables, shape = 26, (size(100_000), 16)
    modules, sparse = (
        training.many_tables_step(kind, library.Adagrad, DEVICE, tables, shape, batch)
        for kind, library in ((rst.Embedding, rst.optim), (nn.Embedding, torch.optim))
    )
    name = f"26 modules of {shape[0]:,} x 16, batch {batch:,}, Adagrad"
    yield Workload(name, 3, modules, {"torch sparse": sparse})
    collection = rst.EmbeddingCollection([nn.Embedding(*shape, device=DEVICE) for _ in range(26)])
    optimizer = rst.optim.Adagrad(collection.parameters(), lr=0.01)
    ids = training.batches((batch, tables), shape[0], DEVICE)
    head = torch.randn(batch, tables * shape[1], device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        collection(next(ids)).backward(head)
        optimizer.step()

    yield Workload(f"A collection of those 26, batch {batch:,}", 5, step, {"our modules": modules})


GROUPS: dict[str, Callable[[], Iterator[Workload]]] = {
    "large streams": partial(streams, size(8_000_000), size(TALL)),
    "large norms": partial(norms, "64 x 4,096 x 4,096", [(size(4096), size(4096))] * 64),
    "large merges": partial(merges, size(4_000_000), size(TALL)),
    "large steps": partial(steps, size(65_536), size(TALL)),
    "many tables": partial(many_tables, size(2048)),
    "steps": partial(steps, size(training.BAGS), size(HEIGHT)),
    "merges": partial(merges, size(100_000), size(HEIGHT)),
    "norms": partial(norms, "BERT-base", [tuple(map(size, shape)) for shape in bert_shapes()]),
    "streams": partial(streams, size(STORED), size(HEIGHT)),
}


def print_rows(group: str) -> None:
    """Measure one group, and print each row of the table as JSON as soon as it is known."""
    wait, rounds = (lambda: None, 1) if REHEARSAL else (torch.cuda.synchronize, ROUNDS)
    x, y = (torch.rand(size(2**29), device=DEVICE) for _ in range(2))
    (copy,) = seconds([lambda: y.copy_(x)], wait, rounds)
    bandwidth = 2 * x.nbytes / copy
    for workload in GROUPS[group]():
        result = measure(workload, wait, rounds)
        share = result.traffic / result.ours / bandwidth
        verdict = f"{share:.0%} of {bandwidth / 1e9:.0f}{' (missed)' * (share < SHARE_OF_A_COPY)}"
        print(json.dumps([*row(result), verdict if result.traffic else ""]), flush=True)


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
    parts = [
        f"{device}, PyTorch {torch.__version__}, Triton {triton.__version__}.",
        table([*HEADER, "Of a copy's GB/s"], rows),
        "\n".join(failures),
    ]
    print(text := "\n\n".join(parts).strip())
    if rows and not REHEARSAL:
        publish("figures", text, "gpu.md")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
