"""How far catch-up is from PyTorch's dense optimizers. Prints the figures of docs/catch-up.md."""

import argparse
import copy
import math

import pandas as pd
import torch
from torch import nn

import rowsparse.torch as rst

BETAS = [(0.9, 0.999), (0.8, 0.995), (0.9, 0.98), (0.9, 0.95), (0.95, 0.98), (0.95, 0.95)]


def twins(model, name, **options):
    models = rst.convert(copy.deepcopy(model)), model
    return [
        (m, getattr(library, name)(m.parameters(), **options))
        for m, library in zip(models, (rst.optim, torch.optim), strict=True)
    ]


RATES = {
    "constant": lambda step: 1.0,
    "warm-up and cosine decay": lambda step: min(step / 200, 0.5 + 0.5 * math.cos(step / 450)),
    "restarts from zero": lambda step: max(step % 300 - 150, 0) / 150,
    "jumps": lambda step: (0.001, 1.0, 0.13, 1.0)[step // 170 % 4],
}


def worst_gap(betas, rate):
    """The largest error of a row after a gap, as a share of the distance that it moves in it."""
    sizes = torch.logspace(-12, 0, 49, dtype=torch.float64)
    firsts = torch.tensor([*range(1, 30), *range(30, 400, 7), 1000])
    first, gap = torch.cartesian_prod(firsts, torch.tensor([1, 3, 10, 30, 60, 100, 200, 400])).T
    # A tall table, so that the sweep does not shorten the gaps.
    table = nn.Embedding.from_pretrained(torch.zeros(70_000, len(sizes)).double(), freeze=False)
    small, moved = nn.Embedding.from_pretrained(table.weight[: len(gap)].clone(), False), []
    for module, library in ((rst.convert(table), rst.optim), (small, torch.optim)):
        optimizer = library.Adam(module.parameters(), 1.0, betas)
        move = torch.zeros(len(gap), len(sizes), dtype=torch.float64)
        for step in range(1, int((first + gap).max()) + 1):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.zero_grad()
            starting, ending = (torch.nonzero(x == step)[:, 0] for x in (first, first + gap))
            module(starting).backward(sizes.expand(len(starting), -1))
            optimizer.step()
            move[starting] -= module(starting).detach()
            move[ending] += module(ending).detach()
        moved.append(move)
    return float((moved[0] / moved[1] - 1)[moved[1] != 0].abs().max())


def factorization(path, scale):
    """The relative distance after 1,200 steps of AdamW on a file of `user::item::rating::time`."""
    ratings = pd.read_csv(path, sep="::", header=None, engine="python")
    ids = [torch.tensor(ratings[k].factorize()[0]) for k in (0, 1)]
    y = torch.tensor((ratings[2] - ratings[2].mean()).to_numpy("float32"))
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Embedding(int(x.max()) + 1, 16) for x in ids)
    for table in model:
        nn.init.normal_(table.weight, std=0.1)
    batches, results = torch.randint(len(y), (1200, 256)), []
    for (users, items), optimizer in twins(model, "AdamW", lr=0.01, weight_decay=0.5):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for batch in batches:
            optimizer.zero_grad()
            errors = (users(ids[0][batch]) * items(ids[1][batch])).sum(1) - y[batch]
            (scale * errors.square().mean()).backward()
            optimizer.step()
            schedule.step()
        results.append(torch.cat([users.weight, items.weight]).detach())
    return float((results[0] - results[1]).norm() / results[1].norm())


def long_run(steps):
    """The relative error of a float32 row that only decays."""
    module = rst.Embedding.from_pretrained(torch.ones(200_000, 1), freeze=False)
    optimizer = rst.optim.AdamW(module.parameters(), lr=1e-3, weight_decay=1e-3)
    module(torch.tensor([0])).sum().backward()
    for _ in range(steps):
        optimizer.step()
    return abs(module.weight[1].item() / (1 - 1e-6) ** steps - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", help="MovieTweetings' ratings.dat")
    options = parser.parse_args()
    for scale in (1, 1e-4) if options.ratings else ():
        print(f"ratings, loss times {scale}: {factorization(options.ratings, scale):.1e}")
    for betas in BETAS:
        errors = ", ".join(f"{name} {worst_gap(betas, rate):.1e}" for name, rate in RATES.items())
        print(f"worst single gap, betas {betas}: {errors}", flush=True)
    print(f"a million steps: {long_run(10**6):.1e}")
