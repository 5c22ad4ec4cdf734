"""Times `fuse(grad(loss))` and a step, for plainly written losses around lookups."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from harness import Sides, Step, Workloads, temporary_folder
from inputs import rng, skewed_ids

import rowsparse as rs

_WORDS, _WIDTH, _NEGATIVES, _WINDOW = 12_000, 100, 5, 5


def factorization_machine(features: int) -> Sides:
    """Both sides start from a batch of SciPy's, and keep nothing from an earlier one."""
    rank, rows, stored = 16, 256, 7
    data = []
    for _ in range(16):
        entries = np.repeat(np.arange(rows), stored), skewed_ids(rows * stored, features)
        x = scipy.sparse.csr_array((np.ones(rows * stored, "float32"), entries), (rows, features))
        data.append((x, rng.standard_normal((rows, 1), "float32")))
    start = np.zeros((features, 1), "float32"), 0.01 * rng.standard_normal((features, rank), "f")
    params, turns = [x.copy() for x in start], itertools.cycle(data)
    optimizer = rs.optim.Adagrad(params, lr=0.01)

    @rs.fuse
    @rs.grad
    def gradients(params: Any, x: Any, y: Any) -> Any:
        w, v = params
        pairs = rs.sum(rs.square(x @ v) - rs.square(x) @ rs.square(v), axis=1, keepdims=True)
        return 0.5 * rs.square_sum(x @ w + 0.5 * pairs - y)

    def ours() -> None:
        x, y = next(turns)
        optimizer.step(gradients(params, rs.asarray(x), y))

    sums = [np.zeros_like(x) for x in start]

    def by_hand() -> None:
        x, y = next(turns)
        columns, places = np.unique(x.indices, return_inverse=True)
        x = scipy.sparse.csr_array((x.data, places, x.indptr), (rows, len(columns)))
        (w, v), squared = (table[columns] for table in start), x.power(2)
        xv = x @ v
        pairs = (xv * xv).sum(1, keepdims=True) - squared @ (v * v).sum(1, keepdims=True)
        error, transposed = x @ w + 0.5 * pairs - y, x.T
        grads = transposed @ error, transposed @ (error * xv) - (squared.T @ error) * v
        for table, total, old, g in zip(start, sums, (w, v), grads, strict=True):
            total[columns] = new = total[columns] + g * g
            table[columns] = old - 0.01 * g / (np.sqrt(new) + 1e-10)

    return ours, {"SciPy by hand": by_hand}


def skip_gram(batch: int) -> Sides:
    """Both sides train on the same 1,024,000 pairs. Ours are drawn beforehand, with negatives."""
    from gensim.models import Word2Vec

    text = skewed_ids(102_400 + 320, _WORDS).reshape(-1, 856)
    near = [(text[:, :-k].ravel(), text[:, k:].ravel()) for k in range(1, _WINDOW + 1)]
    pairs = rng.permutation(np.concatenate([np.c_[x] for x in (*near, *(x[::-1] for x in near))]))
    shares = np.bincount(text.ravel(), minlength=_WORDS) + 1
    noise = rng.choice(_WORDS, (len(pairs), _NEGATIVES), p=(p := shares**0.75) / p.sum())
    words, contexts = pairs[:, 0].copy(), np.c_[pairs[:, 1], noise]
    signs = np.array([-1] + [1] * _NEGATIVES, "float32")

    @rs.fuse
    @rs.grad
    def gradients(params: Any, words: Any, contexts: Any) -> Any:
        inputs, outputs = params
        scores = rs.sum(outputs[contexts] * inputs[words][:, None], axis=2)
        return rs.sum(rs.softplus(signs * scores))

    params = [(rng.random((_WORDS, _WIDTH), "float32") - 0.5) / _WIDTH for _ in range(2)]
    optimizer = rs.optim.SGD(params, lr=0.001)

    def epoch() -> None:
        for k in range(0, len(words), batch):
            optimizer.step(gradients(params, words[k : k + batch], contexts[k : k + batch]))

    options = {
        "sample": 0,
        "shrink_windows": False,
        "alpha": 0.001,
        "workers": rs.get_num_threads(),
    }
    model = Word2Vec(vector_size=_WIDTH, window=_WINDOW, sg=1, min_count=1, **options)
    model.build_vocab_from_freq({str(k): int(n) for k, n in enumerate(shares)})
    sentences = text.astype(str).tolist()
    (path := Path(temporary_folder(), "text")).write_text("\n".join(map(" ".join, sentences)))
    sizes = {"total_words": text.size, "epochs": 1}
    return epoch, {
        "gensim": lambda: model.train(sentences, **sizes),
        "gensim from a file": lambda: model.train(corpus_file=str(path), **sizes),
    }


def varying_bags() -> Sides:
    """Each batch has a number of ids that the last few thousand batches did not have."""
    height, bags = 100_000, 256
    ids, head = skewed_ids(8000, height), rng.standard_normal((bags, 32), "float32")
    data = [(ids[:n], np.arange(bags) * n // bags) for n in rng.permutation(4000) + 4000]

    def loss(table: Any, ids: Any, offsets: Any) -> Any:
        return rs.square_sum(rs.tanh(rs.embedding_bag(table, ids, offsets, "mean")) - head)

    def step(gradient: Any) -> Step:
        table, turns = rng.standard_normal((height, 32), "float32"), itertools.cycle(data)
        optimizer = rs.optim.Adagrad([table], lr=0.01)
        return lambda: optimizer.step([gradient(table, *next(turns))])

    return step(rs.fuse(rs.grad(loss))), {"ours without `fuse`": step(rs.grad(loss))}


STEPS: Workloads = {
    **{
        f"Factorization machine, 256 x 7 of {n:,} features, rank 16, Adagrad": partial(
            factorization_machine, n
        )
        for n in (10_000, 1_000_000)
    },
    **{
        f"Skip-gram, 12,000 x 100, 5 negatives, SGD: a million pairs, {n:,} a batch": partial(
            skip_gram, n
        )
        for n in (1024, 8192)
    },
    "256 bags of varying length, 4,000 to 8,000 ids in 100,000 x 32, Adagrad": varying_bags,
}
