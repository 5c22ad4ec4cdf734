"""Steps that differ in one thing from the usual ones, to show where a fast path ends."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import Sides, Step, Workloads
from inputs import HEIGHT, WIDTH, rng, skewed_ids
from models import Bags
from torch import Tensor, nn
from training import BAGS, PER_BAG, batches, fbgemm

import rowsparse.torch as rst

Arguments = tuple[Tensor, ...]  # of one table


def call(table: nn.Module, *arguments: Tensor) -> Tensor:
    return table(*arguments)


def functional(table: Any, ids: Tensor) -> Tensor:
    return nn.functional.embedding_bag(ids, table.weight, mode="sum")


def indexed(table: Any, ids: Tensor) -> Tensor:
    return table.weight[ids].sum(1) if ids.ndim > 1 else table.weight[ids]


def padded(ids: Tensor) -> Arguments:
    return (ids * (torch.rand(ids.shape) > 0.1),)


def int32_column(ids: Tensor) -> Arguments:
    return (torch.stack([ids.int()] * 26, 1)[:, 1],)


def ragged(ids: Tensor) -> Arguments:
    """As many bags of as many ids in all, cut at random places."""
    offsets = torch.randint(ids.numel(), (len(ids),)).sort().values
    offsets[0] = 0
    return ids.flatten(), offsets


class Tables(nn.ModuleList):
    def forward(self, batch: list[Arguments], look_up: Callable[..., Tensor]) -> Tensor:
        results = [look_up(table, *x) for table, x in zip(self, batch, strict=True)]
        return torch.cat(results, -1) if len(results) > 1 else results[0]


@dataclass(frozen=True)
class Setup:
    """An Adagrad step."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]  # which repeat
    ids: tuple[int, ...]  # the shape for one table
    mode: str | None = None  # None for `Embedding`
    padding_idx: int | None = None
    dtype: torch.dtype = torch.float32
    arguments: Callable[[Tensor], Arguments] = lambda ids: (ids,)
    look_up: Callable[..., Tensor] = call
    sizes: int = 1  # how many batch sizes take turns
    stack: bool | None = None  # None for separate modules
    clip: Callable[..., Any] | None = None
    micro_batches: int = 1
    uses: int = 1  # of each table, in one backward pass
    model_zeroes: bool = False
    compiled: bool = False

    def tables(self, sparse: bool) -> Tables:
        kind = partial(nn.EmbeddingBag, mode=self.mode) if self.mode else nn.Embedding
        options = {"padding_idx": self.padding_idx, "dtype": self.dtype, "sparse": sparse}
        shapes = zip(self.heights, itertools.cycle(self.widths))
        return Tables(kind(*shape, **options) for shape in shapes)

    def batches(self, width: int) -> list[tuple[tuple[Any, ...], Tensor]]:
        """The model's arguments, with the gradient of its result."""
        count, largest = max(16, self.sizes), self.ids[0] + self.sizes // 2
        head = torch.randn(largest, *(() if self.mode else self.ids[1:]), width, dtype=self.dtype)
        found = []
        for size in (largest - rng.permutation(count) % self.sizes).tolist():
            shape = size, *self.ids[1:]
            ids = [torch.tensor(skewed_ids(np.prod(shape), n)).view(shape) for n in self.heights]
            apart = [*map(self.arguments, ids)], self.look_up
            found.append((apart if self.stack is None else (torch.stack(ids, 1),), head[:size]))
        return found

    def step(self, side: str = "ours") -> Step:
        model = tables = self.tables(sparse=side == "torch sparse")
        if side != "ours":
            optimizer = partial(torch.optim.Adagrad, fused=side == "dense fused")
        elif self.stack is None:
            model, optimizer = rst.convert(tables), rst.optim.Adagrad
        else:
            model, optimizer = rst.EmbeddingCollection(tables, stack=self.stack), rst.optim.Adagrad
        parameters = list(model.parameters())
        update = optimizer(parameters, lr=0.01, eps=1e-4)  # The default is 0 in float16.
        zero_grad = (model if self.model_zeroes else update).zero_grad
        forward = torch.compile(model, fullgraph=True) if self.compiled else model
        data = itertools.cycle(self.batches(sum(x.embedding_dim for x in tables)))

        def step() -> None:
            zero_grad()
            for _ in range(self.micro_batches):
                inputs, heads = zip(*itertools.islice(data, self.uses), strict=True)
                torch.autograd.backward([forward(*x) for x in inputs], heads)
            if self.clip:
                self.clip(parameters, 1.0)
            update.step()

        return step


def beside_pytorch(base: Setup, **changes: Any) -> Sides:
    ours = replace(base, **changes)
    theirs = replace(ours, stack=None, clip=ours.clip and nn.utils.clip_grad_norm_)
    peer = "dense fused" if ours.clip or ours.mode == "max" else "torch sparse"
    return ours.step(), {peer: theirs.step(peer)}


def beside_ours(peer: str, base: Setup, **changes: Any) -> Sides:
    return replace(base, **changes).step(), {peer: base.step()}


def changes_to(title: str, base: Setup, bags: Setup) -> Workloads:
    """`bags` stands in for `base` where a change needs bags."""
    vary, vary_bags = partial(beside_pytorch, base), partial(beside_pytorch, bags)
    changes = {
        "unchanged": vary,
        "mode mean": partial(vary_bags, mode="mean"),
        "mode max": partial(vary_bags, mode="max"),
        "`padding_idx` for a tenth of the ids": partial(vary, padding_idx=0, arguments=padded),
        "ids as int32 column slices": partial(vary, arguments=int32_column),
        "a batch size that changes at every step": partial(vary, sizes=128),
        "ragged bags": partial(vary_bags, arguments=ragged),
        **{f"width {n}": partial(vary, widths=(n,)) for n in (1, 33, 50)},
        **{x: partial(vary, dtype=getattr(torch, x)) for x in ("float16", "bfloat16")},
        "our clipping": partial(vary, clip=rst.clip_grad_norm_),
        "PyTorch's clipping": partial(vary, clip=nn.utils.clip_grad_norm_),
        "accumulation over 4 micro-batches": partial(vary, micro_batches=4),
        "used twice in a step": partial(vary, uses=2),
        "`model.zero_grad()`": partial(vary, model_zeroes=True),
        "`F.embedding_bag(ids, weight)`": partial(
            beside_ours, "our module", bags, look_up=functional
        ),
        "`weight[ids]`": partial(beside_ours, "our module", base, look_up=indexed),
        "`torch.compile`": partial(beside_ours, "our eager step", base, compiled=True),
    }
    return {f"{title}, {name}": build for name, build in changes.items()}


def thousands(stack: bool) -> Sides:
    many, few = (Bags(tables, height=1000).step(stack) for tables in (3000, 300))
    return many, {"ten steps of 300 tables": lambda: [few() for _ in range(10)]}


def named_features(keyed: bool, stack: bool = False) -> Sides:
    """FBGEMM is given the same ids in its own layout, and concatenates by itself."""
    names, head = [f"t{k}" for k in range(26)], torch.randn(128, 26 * 16)
    ids = [x.view(26, 128, 3) for x in itertools.islice(batches((26, 384), 100_000, "cpu"), 16)]
    offsets, theirs = (
        torch.arange(26 * 128 + 1) * 3,
        fbgemm("EXACT_ROWWISE_ADAGRAD", 100_000, 16, 26),
    )
    tables = {name: nn.EmbeddingBag(100_000, 16, mode="sum") for name in names}
    model = rst.EmbeddingCollection(tables, stack=stack)
    update = rst.optim.RowwiseAdagrad(model.parameters(), lr=0.01)
    inputs: list[Any] = [dict(zip(names, x, strict=True)) for x in ids]
    if keyed:
        from torchrec import KeyedJaggedTensor

        inputs = [KeyedJaggedTensor(names, x.view(-1), offsets=offsets) for x in ids]
    data, flat = itertools.cycle(inputs), itertools.cycle([x.view(-1) for x in ids])

    def step() -> None:
        update.zero_grad()
        torch.cat([*model(next(data)).values()], 1).backward(head)
        update.step()

    return step, {"FBGEMM": lambda: theirs(next(flat), offsets).backward(head)}


def item_and_history(size: int) -> Sides:
    """One dynamic table serves an item, and the mean of the 20 before it."""
    keys = [x * 7919 for x in itertools.islice(batches((size, 21), 100_000, "cpu"), 16)]
    inputs = [{"item": x[:, 0].clone(), "history": x[:, 1:].clone()} for x in keys]
    features, head = {"item": "t", "history": ("t", "mean")}, torch.randn(size, WIDTH)

    def step_of(model: nn.Module, forward: Callable[..., dict[str, Tensor]]) -> Step:
        update, data = rst.optim.RowwiseAdagrad(model.parameters()), itertools.cycle(inputs)

        def step() -> None:
            update.zero_grad()
            results = forward(next(data))
            (results["item"] * results["history"]).backward(head)
            update.step()

        return step

    def by_hand(x: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"item": table(x["item"]), "history": table(x["history"]).mean(1)}

    table = rst.DynamicEmbedding(WIDTH)
    ours = rst.EmbeddingCollection({"t": rst.DynamicEmbedding(WIDTH)}, features=features)
    return step_of(ours, ours), {"pooling by hand": step_of(table, by_hand)}


_NAMED = "26 named features as bags of 3, batch 128, row-wise Adagrad"
_MANY = Setup((100_000,) * 26, (16,), (128,))
_MIXED = Setup(tuple(np.geomspace(10, 10**6, 26).astype(int).tolist()), (8, 16, 32), (128,))
_LARGE = Setup((HEIGHT,), (WIDTH,), (BAGS, PER_BAG), "sum")
_COLLECTIONS = {"Unstacked collection": False, "Stacked collection": True}

STEPS: Workloads = {
    **changes_to("26 modules", _MANY, replace(_MANY, ids=(128, 3), mode="sum")),
    "26 modules, 2-D ids of 128 x 4": partial(beside_pytorch, _MANY, ids=(128, 4)),
    **changes_to("One large bag table", _LARGE, _LARGE),
    **{
        f"{kind} of 26 heights from 10 to 1,000,000, widths 8, 16 and 32": partial(
            beside_pytorch, _MIXED, stack=stack
        )
        for kind, stack in {"Modules": None, **_COLLECTIONS}.items()
    },
    **{
        f"{kind} of 3,000 tables of 1,000 x 16, batch 128": partial(thousands, stack)
        for kind, stack in _COLLECTIONS.items()
    },
    _NAMED: partial(named_features, False),
    f"{_NAMED}, stacked": partial(named_features, False, stack=True),
    f"{_NAMED}, from a `KeyedJaggedTensor`": partial(named_features, True),
    **{
        f"A dynamic table for an item and a pooled history of 20, batch {size:,}": partial(
            item_and_history, size
        )
        for size in (128, 4096)
    },
}
