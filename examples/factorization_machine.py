"""Trains a factorization machine on New York's flight delays, or on a LIBSVM file."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.datasets import load_svmlight_files
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, maxabs_scale
from tqdm import tqdm

import rowsparse as rs

FLIGHTS = Path(__file__).with_name("nycflights13.csv.gz")


def score(params, x):
    """The linear terms plus every pairwise one, and the squared norm of the factors in use."""
    squares = rs.square_sum(rs.retain(params["factors"], x), axis=1, keepdims=True)
    self_terms = rs.square(x) @ squares
    pairs = rs.square_sum(x @ params["factors"], axis=1, keepdims=True) - self_terms
    return x @ params["weights"] + 0.5 * pairs, self_terms


@rs.fuse
@rs.value_and_grad
def loss(params, x, y, intercept, penalty, logistic):
    scores, self_terms = score(params, x)
    z = scores + intercept
    errors = rs.softplus(-y * z) if logistic else 0.5 * rs.square(z - y)
    return rs.sum(errors + 0.5 * penalty * self_terms)


def default_rate(x):
    """Adagrad's first step moves every factor by the whole rate, and a row sums their effects."""
    row_sum = float(abs(x).sum()) / x.shape[0]
    return 0.05 * 8 / max(row_sum, 8)


def train(x, y, intercept, logistic, options):
    rng = np.random.default_rng(options.seed)
    params = {
        "weights": np.zeros((x.shape[1], 1), np.float32),
        "factors": 0.01 * rng.standard_normal((x.shape[1], options.rank), np.float32),
    }
    optimizer = rs.optim.Adagrad(params, lr=options.lr)

    started, seen = time.perf_counter(), options.epochs * len(y)
    with tqdm(total=seen, unit=" examples", unit_scale=True) as progress:
        for _ in range(options.epochs):
            order = rng.permutation(len(y))
            for start in range(0, len(y), options.batch):
                chosen = order[start : start + options.batch]
                batch = rs.asarray(x[chosen]), y[chosen, None]
                value, grads = loss(params, *batch, intercept, options.penalty, logistic)
                grads, _ = rs.clip_by_global_norm(grads, options.max_norm)
                optimizer.step(grads)
                progress.set_postfix(loss=f"{value / len(chosen):.3f}", refresh=False)
                progress.update(len(chosen))
    print(f"{seen / (time.perf_counter() - started):,.0f} examples per second")
    return lambda x: score(params, rs.asarray(x))[0].ravel() + intercept


def read(options):
    """The training features and labels, then those of the test."""
    if options.train:
        files = [options.train, *filter(None, [options.test])]
        parts = load_svmlight_files(files, dtype=np.float32)
        x, y = scipy.sparse.vstack(parts[::2], "csr"), np.concatenate(parts[1::2])
        if not x.nnz:
            raise ValueError("it holds no features")
        if not (np.isfinite(x.data).all() and np.isfinite(y).all()):
            raise ValueError("it holds a NaN or an infinity")
        used, columns = np.unique(x.indices, return_inverse=True)  # Feature numbers can be huge.
        x = scipy.sparse.csr_array((x.data, columns, x.indptr), (len(y), len(used)))
        x = maxabs_scale(x)  # One feature of large values would drown the others.
    else:
        flights = pd.read_csv(FLIGHTS)
        y = flights.pop("arr_delay").to_numpy()
        x = OneHotEncoder(dtype=np.float32).fit_transform(flights)
    if options.test:
        first, rest = np.split(np.arange(len(y)), [len(parts[1])])
    else:
        first, rest = np.split(np.random.default_rng(0).permutation(len(y)), [int(0.8 * len(y))])
    return x[first], y[first], x[rest], y[rest]


def refuse_if_worse(measure, ours, constant, options):
    if not ours <= constant:  # which is also so for NaN
        sys.exit(
            f"error: the {measure} is {ours:.4g}, where a constant gives {constant:.4g}. "
            f"Try an --lr below {options.lr:.2g} or a larger --penalty. If neither helps, the "
            "features may say nothing about the labels."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="?", help="a LIBSVM file; two labels make it a classifier")
    parser.add_argument("test", nargs="?", help="another; by default a fifth of the first")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--lr", type=float, help="0.05, or less for rows of many features")
    parser.add_argument("--penalty", type=float, default=0.01, help="on the factors in use")
    parser.add_argument("--max-norm", type=float, default=100.0, help="of a batch's gradient")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.batch, options.epochs) < 1 or options.rank < 0:
        parser.error("--batch and --epochs must be positive, and --rank not negative")
    try:
        x, y, test_x, test_y = read(options)
    except OverflowError:
        parser.error("cannot read the data: a feature number is above 2,147,483,647")
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read the data as lines of `label feature:value ...`: {error}")
    if not (len(y) and len(test_y)):
        parser.error("the data has too few rows to train and test on")
    print(f"{len(y):,} training rows, {len(test_y):,} test rows, {x.shape[1]:,} features")
    if options.lr is None:
        options.lr = default_rate(x)

    labels = np.unique(y)
    if len(labels) == 2:
        if set(test_y) != set(labels):
            parser.error(
                f"the labels are {labels} in training, but {np.unique(test_y)} in the test"
            )
        share = np.mean(y == labels[1])
        signs = np.where(y == labels[1], 1, -1).astype(np.float32)
        intercept = float(np.log(share / (1 - share)))
        predict = train(x, signs, intercept, True, options)
        ours, constant = (np.logaddexp(0, -signs * z).mean() for z in (predict(x), intercept))
        refuse_if_worse("training loss", ours, constant, options)
        print(f"test AUC {roc_auc_score(test_y == labels[1], predict(test_x)):.4f}")
    else:
        scale = y.std() or 1.0
        predict = train(x, (y / scale).astype(np.float32), float(y.mean() / scale), False, options)
        guesses = predict(test_x) * scale, y.mean()
        ours, constant = (np.sqrt(np.mean((z - test_y) ** 2)) for z in guesses)
        refuse_if_worse("test RMSE", ours, constant, options)
        print(f"the mean label gives {constant:.2f}\ntest RMSE {ours:.2f}")


if __name__ == "__main__":
    main()
