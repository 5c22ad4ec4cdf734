"""Predicts whether a flight is late from one table for each column, as click models do.

The same model is trained as plain PyTorch, with converted modules, and as one collection.
"""

import argparse
import copy
import time
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import rowsparse.torch as rst

FLIGHTS = Path(__file__).with_name("nycflights13.csv.gz")


class Tables(nn.ModuleList):
    def forward(self, ids):
        return torch.cat([table(x) for table, x in zip(self, ids.T, strict=True)], 1)


def train(model, optimizer, ids, late, batch):
    """Take one pass over the data, and return the median seconds of a step."""
    times = []
    for x, y in zip(ids.split(batch), late.split(batch), strict=True):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return float(torch.tensor(times).median())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()

    flights = pd.read_csv(FLIGHTS).sample(frac=1, random_state=0)
    late = torch.tensor((flights.pop("arr_delay") > 15).to_numpy("float32"))
    ids = torch.stack([torch.tensor(flights[name].factorize()[0]) for name in flights], 1)
    split = int(0.8 * len(ids))

    torch.manual_seed(0)
    tables = Tables(nn.Embedding(int(x.max()) + 1, options.width) for x in ids.T)
    for table in tables:
        nn.init.normal_(table.weight, std=0.01)
    layers = nn.Linear(len(tables) * options.width, 64), nn.ReLU(), nn.Linear(64, 1)
    plain = nn.Sequential(tables, *layers)
    converted, collected = rst.convert(copy.deepcopy(plain)), copy.deepcopy(plain)
    collected[0] = rst.EmbeddingCollection(collected[0], stack=True)

    for name, model, library in [
        ("plain PyTorch", plain, torch.optim),
        ("converted", converted, rst.optim),
        ("collection", collected, rst.optim),
    ]:
        optimizer = library.Adagrad(model.parameters(), lr=0.05, fused=True)
        seconds = train(model, optimizer, ids[:split], late[:split], options.batch)
        with torch.no_grad():
            auc = roc_auc_score(late[split:], model(ids[split:])[:, 0])
        print(f"{name}: {1e3 * seconds:.2f} ms a step, test AUC {auc:.4f}")


if __name__ == "__main__":
    main()
