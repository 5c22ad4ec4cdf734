"""A model with every kind of table, for the tests of compilation, export and conversion."""

import copy

import torch
from torch import nn

import rowsparse.torch as rst


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(50, 4, padding_idx=0)
        self.tags = nn.EmbeddingBag(40, 4, mode="sum")
        self.recent = nn.EmbeddingBag(40, 4, mode="max")
        tables = [nn.Embedding(30, 2), nn.EmbeddingBag(35, 3), nn.Embedding(31, 2)]
        self.others = rst.EmbeddingCollection(tables, stack=True)
        self.out = nn.Linear(26, 1)

    def forward(self, ids, weights, flat, offsets):
        parts = [
            self.users(ids[:, 0]) * self.users(ids[:, 1]),
            self.tags(ids, None, weights),
            self.recent(ids),
            self.others(ids),
            self.others(flat, offsets),
        ]
        return self.out(torch.cat(parts, 1).tanh())


def inputs(seed, examples=6):
    torch.manual_seed(seed)
    ones = torch.ones(examples).long()
    offsets = torch.cat([ones[:1] * 0, ones, torch.randint(4, (examples,)), ones]).cumsum(0)
    ids, flat = torch.randint(30, (examples, 3)), torch.randint(30, (int(offsets[-1]),))
    return ids, torch.rand(examples, 3), flat, offsets


def train(model, optimizer, steps=range(5)):
    for step in steps:
        optimizer.zero_grad()
        for k in range(2):
            model(*inputs(2 * step + k)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def pair():
    """Return a converted model and its dense twin."""
    return rst.convert(model := Clicks()), rst.revert(copy.deepcopy(model))


def trained_pair():
    """Return both after the same steps, some of which are still pending in the first."""
    return [
        train(model, library.SGD(model.parameters(), lr=0.1, momentum=0.9))
        for model, library in zip(pair(), (rst.optim, torch.optim), strict=True)
    ]
