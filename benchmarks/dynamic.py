"""Dynamic tables: a step beside a fixed table's, and how time and memory grow with the keys."""

import itertools
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Workload
from inputs import HEIGHT, WIDTH, rng
from training import BAGS, PER_BAG, bag, bag_step, batches, fbgemm

import rowsparse.torch as rst

_AT_ONCE = 100_000  # new keys in a lookup, while a table is filled


def random_keys(count: int) -> torch.Tensor:
    return torch.from_numpy(rng.integers(-(2**63), 2**63, count, np.int64))


def key_batches(keys: torch.Tensor) -> Iterator[torch.Tensor]:
    ids = itertools.islice(batches((BAGS, PER_BAG), len(keys), "cpu"), 16)
    return itertools.cycle([keys[x] for x in ids])


def dynamic_step(keys: torch.Tensor, width: int = WIDTH) -> Callable[[], None]:
    table = rst.DynamicEmbeddingBag(width, mode="sum")
    optimizer = rst.optim.Adagrad(table.parameters(), lr=0.01)
    given, head = key_batches(keys), torch.randn(BAGS, width)

    def step(batch: torch.Tensor | None = None) -> None:
        optimizer.zero_grad()
        out = table(next(given) if batch is None else batch)
        out.backward(head[: len(out)])
        optimizer.step()

    for part in keys.split(_AT_ONCE):
        step(part[None])
    return step


def torchrec_step(keys: torch.Tensor) -> Callable[[], None]:
    """TorchRec's managed collisions in front of FBGEMM, with all keys admitted beforehand.

    It is in eval mode, and so spared the counting and eviction that ours does.
    """
    from torchrec import JaggedTensor
    from torchrec.modules import mc_modules

    policy, table = mc_modules.LRU_EvictionPolicy(), fbgemm("EXACT_ADAGRAD", HEIGHT + 1)
    remap = mc_modules.MCHManagedCollisionModule(HEIGHT + 1, torch.device("cpu"), policy, 1)
    given, head = key_batches(keys), torch.randn(BAGS, WIDTH)
    offsets = torch.arange(BAGS + 1) * PER_BAG

    def rows(x: torch.Tensor, offsets: torch.Tensor) -> Any:
        return remap({"key": JaggedTensor(x, offsets=offsets)})["key"].values()

    assert len(rows(keys, torch.tensor([0, len(keys)])).unique()) == len(keys)
    remap.eval()
    return lambda: table(rows(next(given).view(-1), offsets), offsets).backward(head)


def steps() -> Iterator[Workload]:
    keys = random_keys(HEIGHT)
    ours, fixed = dynamic_step(keys), bag_step(bag(rst.EmbeddingBag), rst.optim.Adagrad)
    yield Workload("2,000,000 random keys", ours, {"our fixed table": fixed})
    yield Workload("The same", ours, {"TorchRec": torchrec_step(keys & (2**62 - 1))})
    for title, shift in [("Keys in sequence", 0), ("Keys that differ in their high bits", 42)]:
        yield Workload(title, dynamic_step(torch.arange(HEIGHT) << shift), {"random keys": ours})


def growth(count: int) -> list[str]:
    """Fill a table of width 8 under Adagrad. Run this in a new process, for its peak memory."""
    dynamic_step(random_keys(10), 8)  # compiles
    table, keys = rst.DynamicEmbeddingBag(8, mode="sum"), random_keys(count)
    optimizer, head = rst.optim.Adagrad(table.parameters()), torch.randn(BAGS, 8)
    given, before = key_batches(keys), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def step(batch: torch.Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        table(batch).backward(head[: len(batch)])
        optimizer.step()
        return time.perf_counter() - start

    filling = sum(step(part[None]) for part in keys.split(_AT_ONCE))
    peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    steady = np.median([step(next(given)) for _ in range(64)]) / (BAGS * PER_BAG)
    held = table._key_index.map.nbytes
    figures = (
        1e9 * filling / count,
        1e9 * steady,
        held / count,
        (held + 2 * table.weight.nbytes) / count,
        peak / count,
    )
    return [f"{count:,}", *(f"{x:.0f}" for x in figures)]


GROWTH_HEADER = (
    *("Keys", "Admitting, ns a key", "A step, ns a lookup"),
    *("Map, bytes a key", "All, bytes a key", "Peak, bytes a key"),
)


def growth_rows() -> Iterator[list[str]]:
    for count in (2_000_000, 6_000_000, 20_000_000):
        yield subprocess.check_output([sys.executable, __file__, str(count)], text=True).split()


if __name__ == "__main__":
    print(*growth(int(sys.argv[1])))
