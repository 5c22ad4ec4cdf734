"""Whole training steps in PyTorch: forward, backward and update."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import Result, Sides, Step, Workloads, shown, wanted
from inputs import HEIGHT, WIDTH, skewed_ids
from torch import nn

import rowsparse.torch as rst

BAGS, PER_BAG = 4096, 26
LARGE = "2,000,000 x 64, 4,096 bags of 26"
_BATCHES = 16  # that take turns, so that no side finds all its rows in the cache


def batches(shape: tuple[int, ...], height: int, device: str) -> Iterator[torch.Tensor]:
    count = shape[0] * shape[1]
    ids = [torch.tensor(skewed_ids(count, height), device=device) for _ in range(_BATCHES)]
    return itertools.cycle([x.reshape(shape) for x in ids])


class Apart(nn.ModuleList):
    """A table for each column of the ids."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(x) for table, x in zip(self, ids.unbind(1), strict=True)], 1)


def bag_step(
    module: Any, optimizer: Callable[..., Any], clip: Any = None, bags: int = BAGS, **options: Any
) -> Callable[[], None]:
    (weight,) = module.parameters()
    device, update = weight.device.type, optimizer([weight], lr=0.01, **options)
    ids = batches((bags, PER_BAG), getattr(module, "module", module).num_embeddings, device)
    head = torch.randn(bags, WIDTH, device=device)

    def step() -> None:
        update.zero_grad()
        module(next(ids)).backward(head)
        if clip:
            clip([weight], 1.0)
        update.step()

    return step


def bag(kind: Any, height: int = HEIGHT, device: str = "cpu", **options: Any) -> Any:
    return kind(height, WIDTH, mode="sum", device=device, **options)


def fbgemm(rule: str, height: int = HEIGHT, width: int = WIDTH, tables: int = 1) -> Any:
    """FBGEMM's batched tables, which update themselves inside the backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    spec = height, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * tables, optimizer=getattr(tbe.OptimType, rule), learning_rate=0.01
    )


def torchrec_configs(tables: int, height: int, width: int) -> list[Any]:
    from torchrec import EmbeddingBagConfig

    names = [f"t{k}" for k in range(tables)]
    return [EmbeddingBagConfig(height, width, x, feature_names=[x]) for x in names]


def torchrec_sharded(configs: list[Any]) -> Any:
    """FBGEMM's tables under row-wise Adagrad, which TorchRec splits by rows among several ranks."""
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec import EmbeddingBagCollection
    from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan, types

    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    rule = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
    sharder = embeddingbag.EmbeddingBagCollectionSharder(fused_params=rule)
    ranks = torch.distributed.get_world_size()
    place = sharding_plan.row_wise if ranks > 1 else partial(sharding_plan.table_wise, rank=0)
    places = {x.name: place(compute_kernel="fused") for x in configs}
    plan = sharding_plan.construct_module_sharding_plan(
        tables, places, sharder, ranks, ranks, "cpu"
    )
    return DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=types.ShardingPlan({"": plan}), sharders=[sharder]
    )


def fbgemm_step(rule: str) -> Callable[[], None]:
    module = fbgemm(rule)
    ids, head = batches((BAGS, PER_BAG), HEIGHT, "cpu"), torch.randn(BAGS, WIDTH)
    offsets = torch.arange(BAGS + 1) * PER_BAG
    return lambda: module(next(ids).view(-1), offsets).backward(head)


def many_tables_step(
    kind: Any,
    optimizer: Any,
    device: str = "cpu",
    tables: int = 26,
    shape: tuple[int, int] = (100_000, 16),
    batch: int = 2048,
    **options: Any,
) -> Callable[[], None]:
    """The tables' results are concatenated. Under a fused optimizer, PyTorch's are dense."""
    modules = [kind(*shape, sparse="fused" not in options, device=device) for _ in range(tables)]
    update = optimizer([module.weight for module in modules], lr=0.01, **options)
    ids = itertools.cycle(
        [
            x.unbind()
            for x, _ in zip(
                batches((tables, batch), shape[0], device), range(_BATCHES), strict=False
            )
        ]
    )
    head = torch.randn(batch, tables * shape[1], device=device)

    def step() -> None:
        update.zero_grad()
        results = [module(x) for module, x in zip(modules, next(ids), strict=True)]
        (torch.cat(results, 1) if tables > 1 else results[0]).backward(head)
        update.step()

    return step


def adagrad_step(height: int = HEIGHT) -> Step:
    return bag_step(bag(rst.EmbeddingBag, height), rst.optim.Adagrad)


def whole_reads() -> Sides:
    def reading(module: Any, optimizer: Any) -> Callable[[], None]:
        step = bag_step(module, optimizer, fused=True)
        return lambda: (step(), module.weight.detach().sum())

    dense = reading(bag(nn.EmbeddingBag), torch.optim.AdamW)
    return reading(bag(rst.EmbeddingBag), rst.optim.AdamW), {"dense fused `AdamW`": dense}


def replay() -> Iterator[Result]:
    """Mean times over whole sweeps, so that no deferred work is hidden."""

    def times(step: Callable[[], None], count: int) -> list[float]:
        return timeit.repeat(step, number=1, repeat=count)

    names = {
        age: [
            f"{LARGE}, `Adam(weight_decay=1e-5)` after {age:,} steps, {x}"
            for x in ("mean", "slowest step")
        ]
        for age in (128, 3000)
    }
    if not (ages := [age for age in names if any(map(wanted, names[age]))]):
        return
    ours = bag_step(bag(rst.EmbeddingBag), rst.optim.Adam, weight_decay=1e-5)
    dense = bag_step(bag(nn.EmbeddingBag), torch.optim.Adam, weight_decay=1e-5, fused=True)
    times(dense, 2)
    taken = 0
    for age in ages:
        times(ours, age - taken)
        sweeps = []
        for _ in range(2):
            sweeps += times(ours, 64)
            peers = {"dense fused `Adam`": statistics.median(times(dense, 5))}
        taken = age + len(sweeps)
        for name, time in zip(names[age], (statistics.mean(sweeps), max(sweeps)), strict=True):
            if wanted(name):
                yield shown(Result(name, time, peers, 0))


def dense_adamw_step(height: int, device: str = "cpu") -> Callable[[], None]:
    module = bag(nn.EmbeddingBag, height, device)
    return bag_step(module, torch.optim.AdamW, nn.utils.clip_grad_norm_, fused=True)


def adamw_step(height: int, device: str = "cpu", lazy: bool = False) -> Callable[[], None]:
    module = bag(rst.EmbeddingBag, height, device)
    return bag_step(module, rst.optim.AdamW, rst.clip_grad_norm_, lazy=lazy)


def beside_dense_adamw(optimizer: Callable[..., Any]) -> Sides:
    """A step with the betas that language models use."""
    ours = bag_step(bag(rst.EmbeddingBag), optimizer, betas=(0.9, 0.95))
    dense = bag_step(bag(nn.EmbeddingBag), torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    return ours, {"dense fused `AdamW`": dense}


STEPS: Workloads = {
    f"{LARGE}, Adagrad": lambda: (adagrad_step(), {"FBGEMM": fbgemm_step("EXACT_ADAGRAD")}),
    f"{LARGE}, Adagrad, beside PyTorch": lambda: (
        adagrad_step(),
        {"torch sparse": bag_step(bag(nn.EmbeddingBag, sparse=True), torch.optim.Adagrad)},
    ),
    f"{LARGE}, row-wise Adagrad": lambda: (
        bag_step(bag(rst.EmbeddingBag), rst.optim.RowwiseAdagrad),
        {"FBGEMM": fbgemm_step("EXACT_ROWWISE_ADAGRAD")},
    ),
    f"{LARGE}, clipped AdamW": lambda: (
        adamw_step(HEIGHT),
        {"dense fused `AdamW`": dense_adamw_step(HEIGHT)},
    ),
    f"{LARGE}, clipped AdamW, beside our lazy step": lambda: (
        adamw_step(HEIGHT),
        {"`lazy=True`": adamw_step(HEIGHT, lazy=True)},
    ),
    f"{LARGE}, AdamW with betas of (0.9, 0.95)": partial(beside_dense_adamw, rst.optim.AdamW),
    f"{LARGE}, row-wise Adam with betas of (0.9, 0.95)": partial(
        beside_dense_adamw, rst.optim.RowwiseAdam
    ),
    f"{LARGE}, AdamW, with the whole table read at every step": whole_reads,
}
