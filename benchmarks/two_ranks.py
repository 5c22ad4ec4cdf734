"""The distributed figures. `run.py` starts this under torchrun, for "times" or "memory"."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import inputs
import numpy as np
import retrieval
import torch
import torch.distributed as dist
import training
from harness import ms
from inputs import HEIGHT, WIDTH, skewed_ids

import rowsparse.torch as rst

rsd = rst.distributed


def in_turns(sides: list[Callable[[], Any]], turns: int = 8) -> list[float]:
    """The ranks have to make the same calls, so turns are counted and not timed."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for side, found in zip(sides, times, strict=True):
            for _ in range(7):
                dist.barrier()
                start = time.perf_counter()
                side()
                found.append(time.perf_counter() - start)
    return [statistics.median(found[7:]) for found in times]


def megabytes_sent(step: Callable[[], Any]) -> float:
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        step()
    return sum(sum(c.args[3]) - c.args[3][dist.get_rank()] for c in spy.call_args_list) / 1e6


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def step_of(module: Any) -> Callable[[], None]:
    return training.bag_step(rsd.DistributedDataParallel(module), rst.optim.Adagrad)


def collection_row(
    batch: int, count: int = 26, height: int = 100_000, width: int = 16
) -> list[str]:
    from torchrec import KeyedJaggedTensor

    tables = [torch.nn.EmbeddingBag(height, width, mode="sum") for _ in range(count)]
    ours = rsd.DistributedDataParallel(rsd.shard(rst.EmbeddingCollection(tables, stack=True)))
    update = rst.optim.RowwiseAdagrad(ours.parameters(), lr=0.01)
    configs = training.torchrec_configs(count, height, width)
    sharded, names = training.torchrec_sharded(configs), [x.name for x in configs]
    ids, offsets = training.batches((count, batch), height, "cpu"), torch.arange(count * batch + 1)
    head = torch.randn(batch, count * width)

    def step() -> None:
        update.zero_grad()
        ours(next(ids).view(-1), offsets).backward(head)
        update.step()

    def theirs() -> None:
        features = KeyedJaggedTensor(names, next(ids).view(-1), offsets=offsets)
        sharded(features).values().backward(head)

    a, b = in_turns([step, theirs])
    return [
        f"`shard` of 26 stacked tables of 100,000 x 16, batch {batch:,} a rank, row-wise Adagrad",
        f"{ms(a)} ms; TorchRec's row-wise sharding {ms(b)} ms: **{b / a:.2f}**",
    ]


def search_rows() -> Iterator[list[str]]:
    """The peer holds the whole table on each rank, and so exchanges nothing."""
    import faiss

    # On one thread, faiss's BLAS path beats its default for many queries, but not for one.
    faiss.cvar.distance_compute_blas_threshold = 2 * WIDTH
    rows = retrieval.normal(1_000_000)
    table = rsd.shard(rst.Embedding.from_pretrained(torch.from_numpy(rows)))
    index = retrieval.flat(rows)
    for count, label in [(1, "1 query"), (256, "256 queries")]:
        queries = retrieval.normal(count, 1 + dist.get_rank())
        ours, peers = retrieval.sides(table, index, queries)
        np.testing.assert_allclose(ours()[0], peers["faiss"]()[0], rtol=1e-4)
        a, b = in_turns([ours, peers["faiss"]], turns=2)
        yield [
            f"`top_k`, 20 of 1,000,000 x 64 sharded rows, {label} a rank",
            f"{ms(a)} ms; faiss on a whole copy for each rank {ms(b)} ms: **{b / a:.2f}**",
        ]


def memory() -> list[list[str]]:
    step_of(training.bag(rsd.ShardedEmbeddingBag, 100))()  # loads the code, before measuring
    before, sharded = peak_megabytes(), step_of(training.bag(rsd.ShardedEmbeddingBag))
    for _ in range(20):
        sharded()
    peaks: list[Any] = [None] * 2
    dist.all_gather_object(peaks, peak_megabytes() - before)
    whole = 2 * HEIGHT * WIDTH * 4 / 1e6
    return [
        [
            f"Each rank's memory for {whole:.0f} MB of sharded table and state",
            " and ".join(f"{peak:.0f} MB ({peak / whole:.0%})" for peak in peaks),
        ]
    ]


def times() -> list[list[str]]:
    sharded = step_of(training.bag(rsd.ShardedEmbeddingBag))
    replicated = step_of(training.bag(rst.EmbeddingBag))

    ids = torch.tensor(np.unique(skewed_ids(100_000)))[None]
    values, flags = (
        torch.rand(ids.shape[1], WIDTH),
        {"is_coalesced": True, "check_invariants": True},
    )

    def gradient() -> torch.Tensor:  # gloo's works in place, but leaves these values alone
        return torch.sparse_coo_tensor(ids, values, (HEIGHT, WIDTH), **flags)

    ours, gloo = in_turns([lambda: rsd.all_reduce(gradient()), lambda: dist.all_reduce(gradient())])
    return [
        [
            "`all_reduce`, 42,000 skewed rows x 64",
            f"{ms(ours)} ms; gloo's sparse one {ms(gloo)} ms: **{gloo / ours:.2f}**",
        ],
        *map(collection_row, (128, 2048)),
        *search_rows(),
        *(
            [f"Adagrad step, {name} table", f"{ms(time)} ms, {megabytes_sent(step):.1f} MB sent"]
            for name, step, time in zip(
                ("replicated", "sharded"),
                (replicated, sharded),
                in_turns([replicated, sharded]),
                strict=True,
            )
        ),
    ]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    inputs.rng = np.random.default_rng(dist.get_rank())
    rows = {"times": times, "memory": memory}[sys.argv[1]]()
    if dist.get_rank() == 0:
        print(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()
