"""What `top_k` should give, by sorting all scores."""

import numpy as np


def small_integers(rng, *shape):
    """Return float32 values whose products are exact in any order, and often tie."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def best_by_sorting(queries, rows, keys, k, exclude=None):
    """Return the scores, rounded to float32, and the keys, which by default are row numbers."""
    keys = np.arange(len(rows)) if keys is None else np.asarray(keys)
    out = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    with np.errstate(all="ignore"):
        products = np.einsum("qd,rd->qr", np.asarray(queries, "f8"), np.asarray(rows, "f8"))
        products = products.astype(np.float32)
    for n, scores in enumerate(products):
        kept = (scores > -np.inf) & ~np.isin(keys, [] if exclude is None else exclude[n])
        order = np.lexsort((keys[kept], -scores[kept]))[:k]
        out[0][n, : len(order)], out[1][n, : len(order)] = scores[kept][order], keys[kept][order]
    return out


def assert_best(found, expected):
    """Check that scores and keys are exactly the expected ones."""
    for x, y in zip(found[::-1], expected[::-1], strict=True):
        assert tuple(x.shape) == tuple(y.shape)
        np.testing.assert_array_equal(x.cpu() if hasattr(x, "cpu") else x, y)
