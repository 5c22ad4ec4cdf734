"""A table of ones under SGD with momentum, whose row 500 has two pending steps after `train`."""

import torch
from torch import nn

import rowsparse.torch as rst

HEIGHT = 1000
ROW_500 = 0.729  # its value in dense training; it is 0.9 until it is caught up


def build(ours=True, name="SGD"):
    model = nn.Embedding(HEIGHT, 1, dtype=torch.float64)
    nn.init.ones_(model.weight)
    options = {"momentum": 0.9} if name == "SGD" else {}
    library = rst.optim if ours else torch.optim
    model = rst.convert(model) if ours else model
    return model, getattr(library, name)(model.parameters(), lr=0.1, **options)


def train(model, optimizer, rows=(500, 1, 1)):
    for row in rows:
        optimizer.zero_grad()
        model(torch.tensor([row])).sum().backward()
        optimizer.step()
    return model, optimizer


def equals_its_twin(program, name="SGD"):
    """Run `program(model, optimizer)` after `train`, on our parts and PyTorch's, and compare."""
    found = []
    for ours in (True, False):
        model, optimizer = train(*build(ours, name))
        result = program(model, optimizer)
        state = {k: x for k, x in optimizer.state[model.weight].items() if k != "step"}
        found.append((result, model.state_dict(), state))
    tolerance = 1e-10 if name == "SGD" else 1e-5
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
