"""Tests `Lamb` and `Lars` against float64 NumPy that follows their papers."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm

import rowsparse as rs
import rowsparse.torch as rst

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


def lamb(w, g, m, v, t, lr, weight_decay):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + weight_decay * w
    return w - lr * (norm(w) / norm(u) if norm(w) and norm(u) else 1) * u, m, v


def lars(w, g, m, v, t, lr, weight_decay):
    ratio = 1e-3 * norm(w) / (norm(g) + weight_decay * norm(w)) if norm(w) and norm(g) else 1
    m = 0.9 * m + ratio * (g + weight_decay * w)
    return w - lr * m, m, v


@pytest.mark.parametrize("rule", [lamb, lars])
@pytest.mark.parametrize("way", ["sparse", "dense", "lazy", "numpy"])
@pytest.mark.parametrize("scale", [0, 1])
def test_against_the_paper(rule, way, scale, rng):
    expected = [scale * rng.normal(size=(9, 3)), np.zeros((9, 3)), np.zeros((9, 3))]
    weight, name, options = (
        expected[0].copy(),
        rule.__name__.title(),
        {"lr": 0.1, "weight_decay": 0.2},
    )
    kind = torch.nn.Embedding if way == "dense" else rst.Embedding
    module = kind.from_pretrained(torch.as_tensor(weight), freeze=False)
    if way == "numpy":
        optimizer = getattr(rs.optim, name)([weight], **options)
    else:
        optimizer = getattr(rst.optim, name)(module.parameters(), lazy=way == "lazy", **options)
    for t in range(1, 12):
        ids, g = np.sort(rng.choice(9, t % 4, replace=False)), np.zeros((9, 3))
        g[ids] = rng.normal(size=(len(ids), 3))
        rows = ids if way in ("lazy", "numpy") else slice(None)
        w, m, v = (x[rows] for x in expected)
        for x, new in zip(expected, rule(w, g[rows], m, v, t, **options), strict=True):
            x[rows] = new
        if way == "numpy":
            optimizer.step([rs.RowSparseArray(g[ids], ids, g.shape)])
        else:
            optimizer.zero_grad()
            module(torch.as_tensor(ids)).backward(torch.as_tensor(g[ids]))
            optimizer.step()
    np.testing.assert_allclose(module.weight.detach().cpu(), expected[0], atol=1e-12)
