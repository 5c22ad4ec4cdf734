"""Dynamic tables: a step beside a fixed table's, and how time and memory grow with the keys."""

import itertools
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Sides, Workloads, environment, peak_memory, temporary_folder, wanted
from inputs import HEIGHT, WIDTH, rng
from torch import nn
from training import (
    BAGS,
    LARGE,
    PER_BAG,
    adagrad_step,
    batches,
    fbgemm,
    fbgemm_step,
    many_tables_step,
)

import rowsparse.torch as rst

_AT_ONCE = 100_000  # new keys in a lookup, while a table is filled
_FULL = 1_000_000


def random_keys(count: int) -> torch.Tensor:
    return torch.from_numpy(rng.integers(-(2**63), 2**63, count, np.int64))


def key_batches(keys: torch.Tensor) -> Iterator[torch.Tensor]:
    ids = itertools.islice(batches((BAGS, PER_BAG), len(keys), "cpu"), 16)
    return itertools.cycle([keys[x] for x in ids])


def dynamic_step(
    keys: torch.Tensor, width: int = WIDTH, new: int = 0, **options: Any
) -> Callable[[], None]:
    """In each batch, `new` keys are replaced by ones that the table has never seen."""
    table = rst.DynamicEmbeddingBag(width, mode="sum", **options)
    optimizer = rst.optim.Adagrad(table.parameters(), lr=0.01)
    given, head = key_batches(keys), torch.randn(BAGS, width)

    def step(batch: torch.Tensor | None = None) -> None:
        if batch is None:
            batch = next(given)
            batch[:new, 0] = random_keys(new)
        optimizer.zero_grad()
        out = table(batch)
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


def random_step(**options: Any) -> Callable[[], None]:
    return dynamic_step(random_keys(HEIGHT), **options)


def patterned(shift: int) -> Sides:
    return dynamic_step(torch.arange(HEIGHT) << shift), {"random keys": random_step()}


def in_a_folder() -> Sides:
    return random_step(folder=temporary_folder()), {"in memory": random_step()}


def full(rule: str) -> Sides:
    ours = dynamic_step(random_keys(_FULL), new=256, capacity=_FULL, eviction=rule)
    return ours, {"our fixed table": adagrad_step(_FULL)}


def only_new_keys(capacity: int = 100_000) -> Sides:
    table = rst.DynamicEmbedding(WIDTH, capacity=capacity)
    optimizer, head = rst.optim.Adagrad(table.parameters(), lr=0.01), torch.randn(256, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        table(random_keys(256)).backward(head)
        optimizer.step()

    for _ in range(capacity // 256 + 1):
        step()
    sizes = {"tables": 1, "shape": (capacity, WIDTH), "batch": 256}
    return step, {
        "torch sparse on a fixed table": many_tables_step(
            nn.Embedding, torch.optim.Adagrad, **sizes
        )
    }


STEPS: Workloads = {
    f"{LARGE}, raw keys, Adagrad": lambda: (
        random_step(),
        {"FBGEMM on row numbers": fbgemm_step("EXACT_ADAGRAD")},
    ),
    "2,000,000 random keys, beside our fixed table": lambda: (
        random_step(),
        {"our fixed table": adagrad_step()},
    ),
    "2,000,000 random keys, beside managed collisions": lambda: (
        random_step(),
        {"TorchRec": torchrec_step(random_keys(HEIGHT) & (2**62 - 1))},
    ),
    "2,000,000 keys in sequence": partial(patterned, 0),
    "2,000,000 keys that differ in their high bits": partial(patterned, 42),
    "2,000,000 keys in a `folder`, with the hot rows cached": in_a_folder,
    **{
        f'Full at 1,000,000 keys, with 256 new ones a step, `"{rule}"`': partial(full, rule)
        for rule in ("lru", "lfu")
    },
    "Full at 100,000 keys, evicting for a batch of 256 new keys, Adagrad": only_new_keys,
}


def memory_under_eviction() -> str:
    """Run this in a new process. It needs Linux."""
    table = rst.DynamicEmbedding(64, capacity=100_000, min_count=2)
    optimizer, sizes = rst.optim.AdamW(table.parameters()), []
    for step in range(1, 20_001):
        keys = random_keys(512)
        optimizer.zero_grad()
        table(torch.cat([keys, keys[:256]])).sum().backward()
        optimizer.step()
        if step in (5_000, 10_000, 20_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(f"{pages * resource.getpagesize() / 1e6:.0f}")
    return (
        "Resident memory of the process after 5,000, 10,000 and 20,000 AdamW steps, each of which "
        f"evicts 256 of 100,000 keys and forgets 256 candidates: {', '.join(sizes)} MB."
    )


def growth(count: int) -> list[str]:
    """Fill a table of width 8 under Adagrad. Run this in a new process, for its peak memory."""
    dynamic_step(random_keys(10), 8)  # compiles
    table, keys = rst.DynamicEmbeddingBag(8, mode="sum"), random_keys(count)
    optimizer, head = rst.optim.Adagrad(table.parameters()), torch.randn(BAGS, 8)
    given, before = key_batches(keys), peak_memory()

    def step(batch: torch.Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        table(batch).backward(head[: len(batch)])
        optimizer.step()
        return time.perf_counter() - start

    filling = sum(step(part[None]) for part in keys.split(_AT_ONCE))
    peak = peak_memory() - before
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


def in_a_new_process(*arguments: str) -> str:
    command = [sys.executable, __file__, *arguments]
    return subprocess.check_output(command, env=environment(tuned=False), text=True).strip()


def growth_rows() -> Iterator[list[str]]:
    for count in (2_000_000, 6_000_000, 20_000_000):
        if wanted(f"Growth to {count:,} keys"):
            yield in_a_new_process(str(count)).split()


if __name__ == "__main__":
    print(*growth(int(sys.argv[1])) if sys.argv[1:] else [memory_under_eviction()])
