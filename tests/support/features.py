"""Tables of every kind, held apart or in a collection, and their twin of PyTorch's dense tables."""

import pickle
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import rowsparse.torch as rst
from rowsparse.kernels.admission import first_rows

HEIGHT = 12
KEYS = (torch.arange(HEIGHT) - 5) * (2**60 + 7)  # which stand for the ids of a dynamic table


class Feature(NamedTuple):
    kind: str  # "fixed", "dynamic" or "sharded"
    mode: str | None  # None for an `Embedding`
    width: int = 2


def dense_table(feature, seed):
    """Return a table's dense twin, whose rows are those that a dynamic table gives new `KEYS`."""
    values = torch.tensor(first_rows(KEYS.numpy(), seed, feature.width)).double()
    if feature.mode is None:
        return nn.Embedding.from_pretrained(values, freeze=False)
    return nn.EmbeddingBag.from_pretrained(values, freeze=False, mode=feature.mode)


def our_table(feature, seed):
    name = "Embedding" if feature.mode is None else "EmbeddingBag"
    options = {} if feature.mode is None else {"mode": feature.mode}
    if feature.kind == "dynamic":
        kind = getattr(rst, f"Dynamic{name}")
        return kind(feature.width, seed=seed, dtype=torch.float64, **options)
    if feature.kind == "sharded":
        weight = dense_table(feature, seed).weight
        return getattr(rst.distributed, f"Sharded{name}").from_pretrained(weight, False, **options)
    return rst.convert(dense_table(feature, seed))


def build(features, holder):
    """Return our tables, named "t0", "t1" and so on.

    `holder` is "apart" for a `ModuleDict`, or "stacked" or "unstacked" for a collection.
    """
    tables = {f"t{k}": our_table(feature, k) for k, feature in enumerate(features)}
    if holder == "apart":
        return nn.ModuleDict(tables)
    return rst.EmbeddingCollection(tables, stack=holder == "stacked")


class Bags(NamedTuple):
    """One table's input."""

    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None

    def as_keys(self, feature):
        return (
            self._replace(ids=KEYS.to(self.ids.device)[self.ids])
            if feature.kind == "dynamic"
            else self
        )


def random_batch(features, examples, ragged=True, weighted=False):
    """Return `Bags` for each table, from PyTorch's generator. Unless `ragged`, each has one id."""
    batch = []
    for feature in features:
        varies = ragged and feature.mode is not None
        lengths = torch.randint(4, (examples,)) if varies else torch.ones(examples).long()
        ids = (HEIGHT * torch.rand(int(lengths.sum())) ** 2).long()
        batch.append(Bags(ids, lengths, torch.rand(len(ids)).double() if weighted else None))
    return batch


def call_table(table, bags):
    if hasattr(table, "mode"):
        return table(bags.ids, bags.lengths.cumsum(0) - bags.lengths, bags.weights)
    return table(bags.ids) if bags.weights is None else table(bags.ids) * bags.weights[:, None]


def call(model, features, batch, as_matrix=False):
    """Return the results of our tables side by side."""
    batch = [bags.as_keys(feature) for feature, bags in zip(features, batch, strict=True)]
    if isinstance(model, nn.ModuleDict):
        return torch.cat(list(map(call_table, model.values(), batch)), 1)
    ids, lengths, weights = zip(*batch, strict=True)
    join = (lambda parts: torch.stack(parts, 1)) if as_matrix else torch.cat
    offsets = None if as_matrix else F.pad(torch.cat(lengths).cumsum(0), (1, 0))
    return model(join(ids), offsets, None if weights[0] is None else join(weights))


class Twin(nn.ModuleDict):
    """The dense tables. The row of a dynamic one reads as zeros until its key is admitted."""

    def __init__(self, features):
        super().__init__({f"t{k}": dense_table(x, k) for k, x in enumerate(features)})
        self.first_rows = [table.weight.detach().clone() for table in self.values()]
        self.known = [torch.full((HEIGHT,), x.kind != "dynamic") for x in features]

    def look_up(self, k, bags, optimizer):
        table, known = self[f"t{k}"], self.known[k]
        if self.training and table.weight.requires_grad:
            new = bags.ids[~known[bags.ids]]
            known[new], table.weight.data[new] = True, self.first_rows[k][new]
            for name, x in optimizer.state[table.weight].items():
                if name != "step" and x is not None:
                    x[new] = 0
        weight, options = table.weight * known[:, None].clone(), {"padding_idx": table.padding_idx}
        if hasattr(table, "mode"):
            starts = bags.lengths.cumsum(0) - bags.lengths
            options |= {"mode": table.mode, "per_sample_weights": bags.weights}
            return F.embedding_bag(bags.ids, weight, starts, **options)
        rows = F.embedding(bags.ids, weight, **options)
        return rows if bags.weights is None else rows * bags.weights[:, None]

    def forward(self, batch, optimizer):
        return torch.cat([self.look_up(k, bags, optimizer) for k, bags in enumerate(batch)], 1)


EVERY_KIND = [
    Feature(kind, mode, width)
    for mode, width in ((None, 2), ("sum", 2), ("sum", 2), ("mean", 3), ("max", 2))
    for kind in ("fixed", "dynamic", "sharded")
]


def assert_trains_as_apart(features, holder, name):
    """Train a collection and the same tables apart, with accumulation, clipping and a pickle."""
    options = {} if name == "SparseAdam" else {"weight_decay": 0.1}
    options |= {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    options |= {"eps": 1e-12} if name == "AdamW" else {}  # where its closed form is exact
    states = []
    for model in (build(features, "apart"), build(features, holder)):
        optimizer = getattr(rst.optim, name)(model.parameters(), lr=0.05, **options)
        for step in range(5):
            torch.manual_seed(step + 10 * dist.get_rank())
            optimizer.zero_grad()
            for _ in range(2):
                batch = random_batch(features, 3)
                (bags,), k = random_batch([features[step]], 2), f"t{step}"
                alone = call_table(model[k], bags.as_keys(features[step]))
                (call(model, features, batch).sin().sum() + alone.sum()).backward()
            rst.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step == 2:
                model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
        states.append({k: getattr(x, "_local_tensor", x) for k, x in model.state_dict().items()})
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=1e-6, atol=1e-6)
