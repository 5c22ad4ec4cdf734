"""Trains a two-tower retrieval model with a sampled softmax, in NumPy alone.

Given an aircraft and a date, it retrieves the flight that the aircraft flew, among all 5,700.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import rowsparse as rs

FLIGHTS = Path(__file__).with_name("nycflights13.csv.gz")


def queries(params, aircraft, dates):
    inputs = rs.concatenate([params["aircraft"][aircraft], params["dates"][dates]], axis=1)
    return rs.tanh(inputs @ params["layer"])


def loss(params, aircraft, dates, flights, log_shares):
    """The batch's other flights are the negatives, corrected for how often each is sampled."""
    scores = queries(params, aircraft, dates) @ params["flights"][flights].T - log_shares
    diagonal = np.arange(len(flights))
    return -rs.log_softmax(scores, axis=1)[diagonal, diagonal].mean()


def initial(sizes, width, rng):
    shapes = {name: (size, width) for name, size in sizes.items()} | {"layer": (2 * width, width)}
    return {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()

    rng, data = np.random.default_rng(0), pd.read_csv(FLIGHTS)
    ids = np.stack([data[name].factorize()[0] for name in ("tailnum", "date", "flight")], 1)
    sizes = dict(zip(("aircraft", "dates", "flights"), ids.max(0) + 1, strict=True))
    test, train = np.split(rng.permutation(ids), [10_000])
    counts = np.bincount(train[:, 2], minlength=sizes["flights"])
    log_shares = np.log((counts + 1) / len(train), dtype=np.float32)

    params = initial(sizes, options.width, rng)
    optimizer, gradients = rs.optim.Adagrad(params, lr=0.1), rs.fuse(rs.grad(loss))
    for _ in range(options.epochs):
        for batch in np.split(
            rng.permutation(train), range(options.batch, len(train), options.batch)
        ):
            optimizer.step(gradients(params, *batch.T, log_shares[batch[:, 2]]))

    scores = queries(params, test[:, 0], test[:, 1]) @ params["flights"].T
    ranks = (scores > scores[np.arange(len(test)), test[:, 2], None]).sum(1)
    print(f"popularity: recall@50 {np.isin(test[:, 2], np.argsort(-counts)[:50]).mean():.4f}")
    print(f"two towers: recall@50 {(ranks < 50).mean():.4f}")


if __name__ == "__main__":
    main()
