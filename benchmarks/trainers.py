"""Training inside other people's code, and the models that rowsparse cannot speed up."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import Result, Sides, Workloads, shown, wanted
from inputs import HEIGHT, WIDTH
from torch import nn
from training import BAGS, LARGE, PER_BAG, bag, batches

import rowsparse.torch as rst


def lightning_seconds(kind: Any, optimizer: Any, steps: int) -> float:
    """The mean time from one step's start to the next, after the first four."""
    import lightning

    starts, head = [], torch.randn(BAGS, WIDTH)

    class Task(lightning.LightningModule):
        def training_step(self, ids: torch.Tensor, _: int) -> torch.Tensor:
            starts.append(time.perf_counter())
            return (self.table(ids) * head).sum()

        def configure_optimizers(self) -> Any:
            return optimizer(self.parameters(), lr=0.01, fused=True)

    task, quiet = (
        Task(),
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"],
    )
    task.table = bag(kind)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.Trainer(
        accelerator="cpu", max_steps=steps + 5, gradient_clip_val=1.0, **dict.fromkeys(quiet, False)
    ).fit(task, batches((BAGS, PER_BAG), HEIGHT, "cpu"))
    return statistics.mean(b - a for a, b in itertools.pairwise(starts[4:]))


def through_lightning() -> Iterator[Result]:
    if not wanted(title := f"{LARGE}, AdamW through Lightning, with `gradient_clip_val`"):
        return
    sides = (rst.EmbeddingBag, rst.optim.AdamW, 64), (nn.EmbeddingBag, torch.optim.AdamW, 6)
    rounds = [[lightning_seconds(*side) for side in sides] for _ in range(3)]
    ours, dense = map(statistics.median, zip(*rounds, strict=True))
    yield shown(Result(title, ours, {"dense fused `AdamW`": dense}, 0))


def limit(height: int, use: str) -> Sides:
    def step(library: Any) -> Callable[[], None]:
        table = (rst if library is rst.optim else nn).Embedding(height, WIDTH)
        optimizer = library.AdamW(table.parameters(), fused=True)
        ids = batches((1, 256), height, "cpu")

        def run() -> None:
            optimizer.zero_grad()
            rows = table(next(ids)[0])
            loss = (rows @ table.weight.T).sum() if use == "tied" else rows.sum()
            (loss + table.weight.square().sum() if use == "penalty" else loss).backward()
            optimizer.step()
            if use == "constraint":
                with torch.no_grad():
                    nn.functional.normalize(table.weight, out=table.weight)

        return run

    return step(rst.optim), {"dense fused `AdamW`": step(torch.optim)}


LIMITS: Workloads = {
    title: partial(limit, height, use)
    for title, height, use in [
        ("Lookups only, 200,000 rows", 200_000, ""),
        ("Lookups only, 20,000 rows", 20_000, ""),
        ("Lookups only, 2,000 rows", 2000, ""),
        ("Lookups only, 200 rows", 200, ""),
        ("A tied output layer, 200,000 rows", 200_000, "tied"),
        ("A penalty on the whole table, 200,000 rows", 200_000, "penalty"),
        ("Every row normalized after each step, 200,000 rows", 200_000, "constraint"),
    ]
}
