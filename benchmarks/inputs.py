"""The benchmarks' inputs. This needs only NumPy, so that the MXNet peer can share it."""

import numpy as np

HEIGHT, WIDTH, STORED = 2_000_000, 64, 200_000

rng = np.random.default_rng(0)


def skewed_ids(count: int, height: int = HEIGHT) -> np.ndarray:
    """Log-uniform ranks, spread over the table. 100,000 hold about 42,000 distinct rows."""
    return np.exp(rng.random(count) * np.log(height)).astype(np.int64) * 2654435761 % height


def uniform_rows(count: int, height: int = HEIGHT) -> np.ndarray:
    return np.sort(rng.choice(height, count, replace=False))


def values(*shape: int) -> np.ndarray:
    return rng.random(shape, np.float32) + 0.5


def bert_shapes() -> list[tuple[int, ...]]:
    """BERT-base's 199 parameters, with 109 million values."""
    square, vector = [(768, 768), (768,)], [(768,)] * 2
    layer = [*square * 4, *vector, (3072, 768), (3072,), (768, 3072), (768,), *vector]
    return [(30522, 768), (512, 768), (2, 768), *vector, *layer * 12, *square]
