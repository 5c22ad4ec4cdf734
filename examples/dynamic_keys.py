"""Learns from the flights in the order that they left, keyed by 64-bit hashes of raw values.

New dates, flights and aircraft keep arriving. A dynamic table is compared with a fixed one of the
same memory, into which the keys are hashed. Each batch is scored before it is trained on.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import rowsparse.torch as rst

FLIGHTS = Path(__file__).with_name("nycflights13.csv.gz")
WIDTH, MAP_BYTES = 8, 48  # the most that a dynamic table's map takes for a key
FEATURES = [
    ["date"],
    ["date", "origin", "hour"],
    ["date", "dest"],
    ["hour"],
    ["carrier"],
    ["flight"],
    ["tailnum"],
]


def progressive_auc(table, keys, late, batch):
    torch.manual_seed(0)
    model = nn.Sequential(table, nn.Linear(WIDTH, 1))
    optimizer, scores = (
        rst.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1),
        [],
    )
    for x, y in zip(keys.split(batch), late.split(batch), strict=True):
        optimizer.zero_grad()
        logits = model(x)[:, 0]
        nn.functional.binary_cross_entropy_with_logits(logits, y, reduction="sum").backward()
        optimizer.step()
        scores.append(logits.detach())
    return roc_auc_score(late, torch.cat(scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=4000)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    flights = pd.read_csv(FLIGHTS).sort_values(["date", "hour"], kind="stable")
    late = torch.tensor((flights["arr_delay"] > 15).to_numpy("float32"))
    hashes = [
        pd.util.hash_pandas_object(flights[names].assign(feature=k), index=False)
        for k, names in enumerate(FEATURES)
    ]
    keys = torch.stack([torch.tensor(x.to_numpy().view("int64")) for x in hashes], 1)
    print(f"{len(keys):,} flights with {len(keys.unique()):,} distinct keys")

    row_bytes = 2 * 4 * WIDTH  # a float32 weight, and Adagrad's state
    height = options.capacity * (row_bytes + MAP_BYTES) // row_bytes
    hashed = rst.EmbeddingBag.from_pretrained(torch.zeros(height, WIDTH), freeze=False, mode="sum")
    auc = progressive_auc(hashed, keys % height, late, options.batch)
    print(f"hashed into {height:,} rows: AUC {auc:.4f}")

    dynamic = rst.DynamicEmbeddingBag(WIDTH, mode="sum", capacity=options.capacity, std=0)
    auc = progressive_auc(dynamic, keys, late, options.batch)
    print(f"dynamic with {len(dynamic.keys()):,} rows: AUC {auc:.4f}")


if __name__ == "__main__":
    main()
