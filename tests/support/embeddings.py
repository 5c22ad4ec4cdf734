"""Tiny embedding tables, and optimizer steps on them."""

import torch

import rowsparse.torch as rst
from rowsparse.torch.table.store import store_of


def table(height=2, start=0.0, dtype=torch.float32, width=1):
    values = torch.full((height, width), start, dtype=dtype)
    return rst.Embedding.from_pretrained(values, freeze=False)


def backward(module, entries):
    """Add a gradient to the module's table, given as pairs of a row and its value."""
    ids, values = (torch.tensor([entry[k] for entry in entries]) for k in range(2))
    out = module(ids.long())
    out.backward(values.to(out.dtype)[:, None].expand_as(out))


def step(model, optimizer, ids):
    """Take one optimizer step on a loss of the model's result for `ids`."""
    optimizer.zero_grad()
    model(ids).sin().sum().backward()
    optimizer.step()


def after(steps, name, module=None, **options):
    """Return the table's first column after optimizer `name` takes one step per gradient."""
    module = module or table()
    optimizer = getattr(rst.optim, name)(module.parameters(), **options)
    for entries in steps:
        optimizer.zero_grad()
        if entries is not None:
            backward(module, entries)
        optimizer.step()
    return module.weight[:, 0].tolist()


def is_behind(weight):
    """Return whether some rows of a table's parameter have pending steps."""
    history = store_of(weight).history
    return bool(history and history.behind)
