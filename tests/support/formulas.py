"""Random formulas that both rowsparse and dense PyTorch can evaluate."""

import numpy as np
import torch

import rowsparse as rs
from tests.support.arrays import random_array, wide


def _reduction(ours, theirs, axis, keepdims):
    def reference(x):
        return theirs(x, dim=tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims)

    return lambda x: ours(x, axis=axis, keepdims=keepdims), reference


UNARY = [
    (rs.negative, torch.neg),
    (rs.square, torch.square),
    (rs.abs, torch.abs),
    (rs.relu, torch.relu),
    (rs.tanh, torch.tanh),
    (rs.sin, torch.sin),
    (rs.identity, torch.clone),
    (rs.sigmoid, torch.sigmoid),
    (rs.softmax, lambda x: (x - x.reshape(-1).logsumexp(0)).exp()),
    (lambda x: rs.minimum(x, 0.7), lambda x: x.clamp(max=0.7)),
    (rs.stop_gradient, torch.detach),
    (lambda x: rs.clip(x, -0.75, 1.25), lambda x: x.clamp(-0.75, 1.25)),
    (lambda x: rs.log1p(x * x), lambda x: torch.log1p(x * x)),
    (lambda x: rs.expm1(rs.tanh(x)), lambda x: torch.expm1(torch.tanh(x))),
    *[(f, f) for f in (lambda x: 0.5 * x, lambda x: x / 3, lambda x: 1 - x, lambda x: x**3)],
]
BINARY = [
    *[(f, f) for f in (lambda x, y: x + y, lambda x, y: x - y, *[lambda x, y: x * y] * 2)],
    (rs.maximum, torch.maximum),
    (lambda x, y: rs.where(x > 0.3, y, 0), lambda x, y: torch.where(x > 0.3, y, 0)),
    (lambda x, y: x / (y * y + 1), lambda x, y: x / (y * y + 1)),
]
REDUCTIONS = [
    (rs.sum, torch.sum),
    (rs.mean, torch.mean),
    (rs.square_sum, lambda x, **axes: torch.sum(x * x, **axes)),
    (rs.max, torch.amax),
    (rs.min, torch.amin),
    (rs.norm, torch.linalg.vector_norm),
]


class Formula:
    """A formula is a random list of steps on earlier values, with one or two results."""

    def __init__(self, seed, dtype="float64"):
        self.rng = rng = np.random.default_rng(seed)
        n = rng.choice([1, 3, 5, 9])
        rest = [(3,), (3,), (5,), (1,), (19,), (37,), (), (2, 3)][rng.integers(8)]
        self.args = [
            self._argument((int(n), *rest), k == 0, dtype) for k in range(rng.integers(1, 4))
        ]
        self.steps = []
        values = [torch.tensor(wide(x)) for x in self.args]
        count = rng.integers(2, 8)
        while len(self.steps) < count:
            recent = [len(values) - 1 if rng.random() < 0.7 else rng.integers(len(values))]
            pair, extra = self._step(values[recent[0]], values)
            places = [*recent, *extra][:: rng.choice([1, -1]) if len(extra) == 1 else 1]
            try:
                values.append(pair[1](*(values[k] for k in places)))
            except RuntimeError:  # the shapes do not broadcast
                continue
            self.steps.append((pair, places))
        self.results = sorted({len(values) - 1, *rng.integers(len(values), size=rng.integers(2))})

    def _argument(self, shape, full, dtype):
        rng = self.rng
        if not full and rng.random() < 0.4:
            shape = tuple(1 if rng.random() < 0.5 else n for n in shape)[rng.integers(2) :]
        storages = ["dense", *["row_sparse"] * 3 * bool(shape), *["csr"] * (len(shape) == 2)]
        return random_array(rng, shape, rng.choice(storages), dtype, rng.choice([0, 0.5, 0.5, 1]))

    def _step(self, x, values):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.3 or (kind >= 0.65 and not x.ndim):
            return UNARY[rng.integers(len(UNARY))], []
        if kind < 0.6:
            return BINARY[rng.integers(len(BINARY))], [rng.integers(len(values))]
        if kind < 0.65:
            same = [k for k, y in enumerate(values) if y.shape == x.shape]
            return (lambda *xs: rs.add_n(xs), lambda *xs: sum(xs)), rng.choice(
                same, rng.integers(1, 4)
            )
        if kind < 0.72:
            ids = rng.integers(len(x), size=rng.integers(4))
            mask = torch.tensor(np.isin(np.arange(len(x)), ids)).reshape(-1, *[1] * (x.ndim - 1))
            return (lambda x: rs.retain(x, ids), lambda x: x * mask), []
        if kind < 0.78:
            shape = [(len(x), -1), (*x.shape, 1), (1, *x.shape), (-1,)][rng.integers(4)]
            return (lambda x: rs.reshape(x, shape), lambda x: x.reshape(shape)), []
        axis = [None, 0, -1, -1, -1, int(rng.integers(x.ndim))][rng.integers(6)]
        return _reduction(
            *REDUCTIONS[rng.integers(len(REDUCTIONS))], axis, bool(rng.integers(2))
        ), []

    def _evaluate(self, side, args):
        values = list(args)
        for pair, places in self.steps:
            values.append(pair[side](*(values[k] for k in places)))
        return [values[k] for k in self.results]

    def __call__(self, *args):
        return self._evaluate(0, args)

    def heads(self, results):
        """Return a random output gradient for each result, in a random storage type."""
        return [self._argument(y.shape, True, y.dtype) for y in results]

    def reference(self, heads):
        """Return the results and the gradients that dense float64 PyTorch computes."""
        args = [torch.tensor(wide(x), requires_grad=True) for x in self.args]
        results = self._evaluate(1, args)
        pairs = zip(results, heads, strict=True)
        total = sum((y * torch.tensor(wide(g))).sum() for y, g in pairs) + 0 * sum(
            x.sum() for x in args
        )
        gradients = torch.autograd.grad(total, args)
        return [y.detach().numpy() for y in results], [g.numpy() for g in gradients]
