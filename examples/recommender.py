"""Trains one PyTorch model twice, as it is and with rowsparse, and plots loss against time.

The model is built like a click-through recommender: a table for each categorical column, their
pairwise products, and a few dense layers. It predicts flight delays. Ids are hashed into large
tables, as in a service that keeps meeting new ones.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import rowsparse.torch as rst


class Recommender(nn.Module):
    def __init__(self, columns, rows, width=16):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(columns))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)
        self.top = nn.Sequential(nn.Linear(columns * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids):
        x = torch.stack([table(i) for table, i in zip(self.tables, ids.T, strict=True)], 1)
        pairs = (x.sum(1).square() - x.square().sum(1)).sum(1) / 2
        return pairs + self.top(x.flatten(1))[:, 0]


def train(sparse, ids, y, options):
    """The model, and the time and loss of each step."""
    torch.manual_seed(0)
    model = Recommender(ids.shape[1], options.rows)
    optim, clip = torch.optim, nn.utils.clip_grad_norm_
    if sparse:  # all that changes
        model, optim, clip = rst.convert(model), rst.optim, rst.clip_grad_norm_
    optimizer = optim.Adagrad(model.parameters(), lr=0.05)
    log, start = [], time.perf_counter()
    for batch in torch.randperm(len(y)).split(options.batch)[: options.steps]:
        optimizer.zero_grad()
        loss = (model(ids[batch]) - y[batch]).square().mean()
        loss.backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        log.append((time.perf_counter() - start, loss.item()))
    return model, pd.DataFrame(log, columns=["seconds", "loss"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="of each table")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--steps", type=int, help="by default one epoch")
    parser.add_argument("--plot", default="recommender.png")
    options = parser.parse_args()

    flights = pd.read_csv(Path(__file__).with_name("nycflights13.csv.gz"))
    flights = flights.sample(frac=1, random_state=0)
    delays = torch.tensor(flights.pop("arr_delay").to_numpy("float32"))
    hashed = flights.apply(pd.util.hash_pandas_object, index=False) % options.rows
    ids, cut = torch.tensor(hashed.to_numpy("int64")), int(0.8 * len(flights))
    scale = delays[:cut].std()
    y = (delays - delays[:cut].mean()) / scale
    print(f"the mean delay: test RMSE {y[cut:].square().mean().sqrt() * scale:.2f}")

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, sparse in (("PyTorch, dense", False), ("rowsparse", True)):
        model, log = train(sparse, ids[:cut], y[:cut], options)
        with torch.no_grad():
            error = (model(ids[cut:]) - y[cut:]).square().mean().sqrt() * scale
        print(f"{name}: {log.seconds.max():.1f} s, test RMSE {error:.2f}")
        axes.plot(log.seconds, log.loss.rolling(30, min_periods=10).mean(), label=name)
    axes.set(xlabel="seconds", ylabel="training loss, mean of 30 steps")
    axes.legend()
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
