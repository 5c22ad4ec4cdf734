"""A small model, and its training beside a twin made of PyTorch's own dense parts."""

import copy

import torch
from torch import nn

import rowsparse.torch as rst

# Optimizers that move a row even when its gradient is zero, and so leave steps pending.
RULES = [
    ("AdamW", {"lr": 0.01, "weight_decay": 0.3}),
    ("Adam", {"lr": 0.01, "betas": (0.9, 0.95)}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.05}),
]

# Settings whose pending steps have no closed form.
REPLAYED = [
    ("Adam", {"weight_decay": 0.1, "eps": 1e-3}),
    ("AdamW", {"amsgrad": True}),
    ("Adam", {"betas": (0.99, 0.9), "maximize": True, "eps": 1e-2}),
    ("Adagrad", {"weight_decay": 0.1, "lr_decay": 0.01}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-2}),
]


class Model(nn.Module):
    """The model has two tables, and with `tied` its optional output layer shares one of them."""

    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.again = nn.Embedding(200, 8), nn.Embedding(200, 8)
        self.again.weight = self.users.weight
        self.items = nn.EmbeddingBag(300, 8)
        self.layers = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))
        self.head = nn.Linear(8, 300, bias=False)
        if tied:
            self.head.weight = self.items.weight

    def forward(self, users, items, with_head=False, with_items=True):
        a = self.users(users) + 0.5 * self.again(users // 2)
        b = self.items(items) if with_items else torch.zeros_like(a)
        out = self.layers(torch.cat([a, b], 1))[:, 0]
        return out + self.head(a).tanh().mean(1) if with_head else out


def twins(model):
    return rst.convert(copy.deepcopy(model)), model


def batch(number, device=None):
    device = device or torch.get_default_device()
    generator = torch.Generator().manual_seed(number)
    users = (200 * torch.rand(12, generator=generator, device="cpu") ** 3).long()
    items = (300 * torch.rand(12, 3, generator=generator, device="cpu") ** 3).long()
    return users.to(device), items.to(device), (users.sin() + items[:, 0].cos()).to(device)


def loss_of(model, number, **options):
    users, items, y = batch(number, next(model.parameters()).device)
    return (model(users, items, **options) - y).square().mean()


def train(model, optimizer, steps, schedule=None, options=lambda step: {}):
    """Train `model` with two micro-batches a step and gradient clipping."""
    ours = type(optimizer).__module__.startswith("rowsparse")
    clip = rst.clip_grad_norm_ if ours else nn.utils.clip_grad_norm_
    for step in steps:
        optimizer.zero_grad()
        for k in range(2):
            loss_of(model, 2 * step + k, **options(step)).backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        if schedule:
            schedule.step()


def distance(ours, theirs):
    """Return the largest relative distance between two models' parameters."""
    pairs = zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
    return max(float((a - b).norm() / b.norm()) for a, b in pairs)
