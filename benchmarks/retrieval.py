"""Exact search by `top_k`, beside faiss's flat indexes."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from dynamic import random_keys
from harness import Result, Sides, Workloads, seconds, shown, temporary_folder, wanted

import rowsparse as rs
import rowsparse.torch as rst

_HEIGHT, _WIDTH = 1_000_000, 64


@cache
def normal(height: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((height, _WIDTH), np.float32)


def flat(rows: np.ndarray) -> Any:
    import faiss

    (index := faiss.IndexFlatIP(_WIDTH)).add(rows)
    return index


def sides(table: Any, index: Any, queries: np.ndarray, k: int = 20, excluded: int = 0) -> Sides:
    """faiss cannot leave out keys for each query, so it is asked for that many more."""
    given = torch.from_numpy(queries)
    exclude = rst.top_k(given, table, excluded)[1] if excluded else None
    ours = partial(rst.top_k, given, table, k, exclude=exclude)
    return ours, {"faiss": partial(index.search, queries, k + excluded)}


def fixed(count: int, k: int = 20, excluded: int = 0, height: int = _HEIGHT) -> Sides:
    table = rst.Embedding.from_pretrained(torch.from_numpy(rows := normal(height)))
    found = sides(table, flat(rows), normal(count, 1), k, excluded)
    theirs = found[1]["faiss"]()[0][:, excluded:]
    np.testing.assert_allclose(found[0]()[0], theirs, rtol=1e-4)
    return found


def rising(count: int) -> Sides:
    rows = np.linspace(0, 1, _HEIGHT, dtype=np.float32)[:, None].repeat(_WIDTH, 1)
    table = rst.Embedding.from_pretrained(torch.from_numpy(rows))
    return sides(table, flat(rows), np.abs(normal(count, 1)))


def _dynamic_table() -> rst.DynamicEmbedding:
    table = rst.DynamicEmbedding(_WIDTH)
    table.insert(random_keys(_HEIGHT), torch.from_numpy(normal(_HEIGHT)))
    return table


def dynamic(count: int) -> Sides:
    return sides(_dynamic_table(), flat(normal(_HEIGHT)), normal(count, 1))


@cache
def _served(versions: int) -> Any:
    """Each version after the first has new values for a two-hundredth of the rows."""
    table, folder = _dynamic_table(), temporary_folder()
    keys, rng = table.keys(), np.random.default_rng(0)
    for _ in range(versions):
        rst.publish(table, folder, dtype="int8")
        some = keys[rng.choice(_HEIGHT, _HEIGHT // 200, replace=False)]
        table.insert(some, torch.randn(len(some), _WIDTH))
    return rst.serve(rst.DynamicEmbedding(_WIDTH), folder)


@cache
def _quantized() -> Any:
    import faiss

    kind = faiss.ScalarQuantizer.QT_8bit
    index = faiss.IndexScalarQuantizer(_WIDTH, kind, faiss.METRIC_INNER_PRODUCT)
    index.train(normal(_HEIGHT)[:10_000])
    index.add(normal(_HEIGHT))
    return index


def served(count: int, versions: int = 1) -> Sides:
    return sides(_served(versions), _quantized(), normal(count, 1))


def small_array(count: int) -> Sides:
    rows, queries = normal(1000), normal(count, 1)
    return partial(rs.top_k, queries, rows, 20), {"faiss": partial(flat(rows).search, queries, 20)}


SEARCHES: Workloads = {
    "1 query": partial(fixed, 1),
    "16 queries": partial(fixed, 16),
    "256 queries": partial(fixed, 256),
    "256 queries, `k=1`": partial(fixed, 256, 1),
    "256 queries, `k=1000`": partial(fixed, 256, 1000),
    "256 queries, each with its best 50 excluded": partial(fixed, 256, excluded=50),
    "16 queries, where each row beats the last": partial(rising, 16),
    "A dynamic table, 1 query": partial(dynamic, 1),
    "A dynamic table, 256 queries": partial(dynamic, 256),
    "Served int8 rows, 1 query": partial(served, 1),
    "Served int8 rows, 256 queries": partial(served, 256),
    "Served int8 rows after 100 versions, 1 query": partial(served, 1, 100),
    "Served int8 rows after 100 versions, 16 queries": partial(served, 16, 100),
    "20,000 rows, 1 query": partial(fixed, 1, height=20_000),
    "20,000 rows, 256 queries": partial(fixed, 256, height=20_000),
    "An array of 1,000 rows, 1 query": partial(small_array, 1),
    "An array of 1,000 rows, 256 queries": partial(small_array, 256),
}


def results() -> Iterator[Result]:
    """Few and short turns suffice, since most calls are long."""
    for name in filter(wanted, SEARCHES):
        ours, peers = SEARCHES[name]()
        own, *others = seconds([ours, *peers.values()], rounds=3, turn=0.015, quick_rounds=1)
        yield shown(Result(name, own, dict(zip(peers, others, strict=True)), 0))
