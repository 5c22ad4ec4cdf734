"""How far catch-up is from PyTorch's dense optimizers. Prints the figures of docs/catch-up.md."""

import argparse
import copy
import itertools

import pandas as pd
import torch
from torch import nn

import rowsparse.torch as rst


def twins(model, name, **options):
    models = rst.convert(copy.deepcopy(model)), model
    return [
        (m, getattr(library, name)(m.parameters(), **options))
        for m, library in zip(models, (rst.optim, torch.optim), strict=True)
    ]


def worst_gap(betas):
    """The largest error of one catch-up, as a share of the distance that the row moves in it."""
    worst, sizes = 0.0, torch.logspace(-10, 0, 101, dtype=torch.float64)[None]
    for first, gap in itertools.product((1, 2, 10, 90, 273, 1000), (3, 10, 30, 100, 1000)):
        # A tall table, so that the sweep does not shorten the gap.
        table = nn.Embedding.from_pretrained(torch.zeros(70_000, 101).double(), freeze=False)
        small, moved = nn.Embedding.from_pretrained(sizes * 0, freeze=False), []
        for module, library in ((rst.convert(table), rst.optim), (small, torch.optim)):
            optimizer, row = library.Adam(module.parameters(), 1.0, betas), torch.tensor([0])
            for step in range(1, first + gap + 1):
                optimizer.zero_grad()
                count = int(step == first)
                module(row[:count]).backward(sizes[:count])
                optimizer.step()
                if count:
                    start = module(row).detach()
            moved.append(module(row).detach() - start)
        worst = max(worst, float((moved[0] / moved[1] - 1).abs().max()))
    return worst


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
    for betas in ((0.9, 0.999), (0.9, 0.9999), (0.8, 0.999), (0.5, 0.999), (0.99, 0.99)):
        print(f"worst single gap, betas {betas}: {worst_gap(betas):.1e}", flush=True)
    print(f"a million steps: {long_run(10**6):.1e}")
