"""Functions whose gradients are checked against finite differences, and a shorthand for `vjp`."""

import numpy as np

import rowsparse as rs
from tests.support.arrays import C, D, R

IDS, OFFSETS = np.array([5, 1, 1, 3, 5, 0]), np.array([0, 2, 2, 5])
BATCH = rs.asarray(np.array([[0, 2, 0, 0, 0, 0, 0], [1, 0, 0, 3, 0, 0, 0.0]]), C)
TABLE = (7, 3)

# The function, its arguments' shapes and storage, and the storage of the first gradient.
CASES = {
    "embedding": (lambda t: rs.embedding(t, IDS.reshape(2, 3)), [(TABLE, D)], R),
    "retain": (lambda t: rs.retain(t, IDS), [(TABLE, D)], R),
    "bag sum": (lambda t: rs.embedding_bag(t, IDS, OFFSETS), [(TABLE, R)], R),
    "bag mean": (lambda t: rs.embedding_bag(t, IDS, OFFSETS, "mean"), [(TABLE, D)], R),
    "bag max": (lambda t: rs.embedding_bag(t, IDS, OFFSETS, "max"), [(TABLE, D)], R),
    "bag weights": (
        lambda t, w: rs.embedding_bag(t, IDS, OFFSETS, weights=w),
        [(TABLE, D), ((6,), D)],
        R,
    ),
    "csr @ table": (lambda t, a: a @ t, [(TABLE, D), ((4, 7), C)], R),
    "csr.T @ dense": (lambda b, a: a.T @ b, [((4, 3), D), ((4, 7), C)], D),
    "csr @ vector": (lambda t: BATCH @ t, [((7,), D)], R),
    "dense @ dense": (lambda a, b: a @ b, [((2, 4, 3), D), ((3,), D)], D),
    "many uses": (
        lambda t: rs.sum(BATCH @ t) * rs.embedding(t, IDS) + rs.square_sum(rs.retain(t, [6])),
        [(TABLE, D)],
        R,
    ),
    "square_sum rows": (lambda x: rs.square_sum(x, 1, True), [(TABLE, R)], R),
    "square_sum columns": (lambda x: rs.square_sum(x, 0), [((7, 2, 2), R)], R),
    "multi_sum_sq": (lambda *xs: rs.multi_sum_sq(xs, 0.5), [(TABLE, R), ((3,), D), (TABLE, C)], R),
    "add_n": (lambda *xs: rs.add_n(xs), [(TABLE, R)] * 3 + [(TABLE, D)], D),
    "clipping": (
        lambda x, y: rs.multiply(*rs.clip_by_global_norm([x, y], 0.5)[0]),
        [(TABLE, D), ((3,), D)],
        D,
    ),
    "norms": (lambda x: rs.norm(x, 3, 0) + rs.norm(x, np.inf) + rs.norm(x, 1), [(TABLE, D)], D),
    "broadcasts": (lambda x, r, c: x * r * c / 3, [(TABLE, R), ((3,), D), ((7, 1), D)], D),
    "functions": (
        lambda x, p: rs.softplus(x) * rs.log(x * x) + rs.exp(x) * rs.sqrt(x * x + 1) ** p,
        [(TABLE, D), ((), D)],
        D,
    ),
    "choices": (
        lambda x, y: (
            rs.where(x > y, rs.maximum(x, 0.1) * y, rs.minimum(x, y)) * rs.max(x, 0) - rs.min(y)
        ),
        [(TABLE, D), ((3,), D)],
        D,
    ),
    "softmax": (
        lambda x: rs.softmax(x, 1) * rs.log_softmax(x, 0) + rs.logsumexp(x),
        [(TABLE, D)],
        D,
    ),
    "subscripts": (
        lambda t: rs.stack([t[IDS, IDS % 3], rs.concatenate([t[IDS[:2]], t[-IDS[:4]]])[:, 1]]),
        [(TABLE, D)],
        R,
    ),
    "views": (lambda x: x[1:5:2, None].T.reshape(-1)[::-1].mean() * x[0], [(TABLE, D)], D),
}


def gradient(f, head, *args):
    return rs.vjp(f, *args)[1](head)
