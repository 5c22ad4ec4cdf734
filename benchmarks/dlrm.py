"""A whole step of TorchRec's DLRM. The sides differ only in their tables."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from harness import Sides, Step, Workloads
from torch import nn
from training import Apart, batches, torchrec_configs, torchrec_sharded

import rowsparse.torch as rst

_TABLES, _HEIGHT, _WIDTH, _NUMBERS = 26, 100_000, 16, 13


def configs() -> list[Any]:
    return torchrec_configs(_TABLES, _HEIGHT, _WIDTH)


def step_of(
    batch: int,
    look_up: Callable[[Any], torch.Tensor],
    *optimizers: torch.optim.Optimizer,
    prepare: Callable[[torch.Tensor], Any] = lambda ids: ids,
) -> Step:
    """`look_up` takes what `prepare` makes of ids of shape `(batch, tables)`."""
    from torchrec import EmbeddingBagCollection
    from torchrec.models.dlrm import DLRM

    torch.manual_seed(0)
    no_tables = EmbeddingBagCollection(configs(), device=torch.device("meta"))
    model = DLRM(no_tables, _NUMBERS, [512, 256, 64, _WIDTH], [512, 256, 1])
    del model.sparse_arch
    model.sparse_arch = lambda ids: look_up(ids).view(batch, _TABLES, _WIDTH)
    optimizers += (torch.optim.Adagrad(model.parameters(), lr=0.01, fused=True),)
    data = itertools.cycle(
        [
            (torch.rand(batch, _NUMBERS), prepare(ids), torch.rand(batch, 1).round())
            for ids in itertools.islice(batches((batch, _TABLES), _HEIGHT, "cpu"), 16)
        ]
    )

    def step() -> None:
        numbers, ids, labels = next(data)
        for optimizer in optimizers:
            optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def torchrec_steps(batch: int) -> dict[str, Step]:
    from torchrec import KeyedJaggedTensor
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    from torchrec.optim import RowWiseAdagrad

    def jagged(ids: torch.Tensor) -> Any:
        names, offsets = [x.name for x in configs()], torch.arange(ids.numel() + 1)
        return KeyedJaggedTensor.from_offsets_sync(names, ids.T.flatten(), offsets)

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    kinds = {
        "TorchRec fused": FusedEmbeddingBagCollection(configs(), RowWiseAdagrad, {"lr": 0.01}),
        "TorchRec on one rank": torchrec_sharded(configs()),
    }
    return {
        name: step_of(batch, lambda x, tables=tables: tables(x).values(), prepare=jagged)
        for name, tables in kinds.items()
    }


def embeddings(**options: Any) -> list[nn.Embedding]:
    """Tables that start from TorchRec's distribution."""
    weights = ((2 * torch.rand(_HEIGHT, _WIDTH) - 1) / _HEIGHT**0.5 for _ in range(_TABLES))
    return [nn.Embedding.from_pretrained(x, freeze=False, **options) for x in weights]


def collection(batch: int, stack: bool) -> Sides:
    ours = rst.EmbeddingCollection(embeddings(), stack=stack)
    update = rst.optim.RowwiseAdagrad(ours.parameters(), lr=0.01)
    return step_of(batch, ours, update), torchrec_steps(batch)


def modules(batch: int) -> Sides:
    ours, theirs = (
        step_of(batch, tables, library.Adagrad(tables.parameters(), lr=0.01))
        for tables, library in [
            (rst.convert(Apart(embeddings())), rst.optim),
            (Apart(embeddings(sparse=True)), torch.optim),
        ]
    )
    return ours, {"torch sparse": theirs}


STEPS: Workloads = {
    f"DLRM with {tables}, batch {batch:,}, {rule}": partial(build, batch)
    for tables, rule, build in [
        ("an unstacked collection", "row-wise Adagrad", partial(collection, stack=False)),
        ("a stacked collection", "row-wise Adagrad", partial(collection, stack=True)),
        ("26 converted modules", "Adagrad", modules),
    ]
    for batch in (128, 2048)
}
