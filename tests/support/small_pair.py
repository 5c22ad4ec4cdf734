"""A small table beside its dense twin, for the tests of the gradient."""

import torch
from torch import nn

import rowsparse.torch as rst


def pair():
    """Return a converted table and its dense twin."""
    values = torch.randn(
        20, 2, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
    )
    ours, theirs = (nn.Embedding.from_pretrained(values.clone(), False) for _ in range(2))
    return rst.convert(ours), theirs


def backward(table, *ids):
    table(torch.tensor(ids)).sin().sum().backward()
    return table.weight.grad
