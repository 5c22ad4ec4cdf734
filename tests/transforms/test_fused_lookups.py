"""Tests formulas around lookups under `fuse`, against dense PyTorch in float64."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.transforms.fusion import Fused
from rowsparse.transforms.symbolic import Signatures
from tests.support.embeddings import is_behind


class Torch:
    """The few functions of `rs` that the formulas use, on dense tensors."""

    tanh, exp, sqrt, square, softplus = (
        torch.tanh,
        torch.exp,
        torch.sqrt,
        torch.square,
        torch.nn.functional.softplus,
    )
    embedding = staticmethod(lambda table, ids: table[ids])
    max = staticmethod(lambda x, axis: x.amax(axis))
    transpose = torch.permute
    softmax = staticmethod(lambda x, axis: x.softmax(axis))
    norm = staticmethod(lambda x, p, axis, keepdims: x.norm(p, axis, keepdims))

    @staticmethod
    def embedding_bag(table, ids, offsets, mode, weights=None):
        return torch.nn.functional.embedding_bag(
            ids, table, offsets, mode=mode, per_sample_weights=weights
        )


def unit(m, t):
    return t / m.norm(t, 2, 1, True)


# Each takes the library, two tables, queries, ids of shape (batch, k), and a CSR matrix.
FORMULAS = {
    "scores": lambda m, t, u, q, i, x: (t[i] * q[:, None]).sum(-1),
    "skip-gram": lambda m, t, u, q, i, x: m.softplus(
        (m.embedding(t, i) * u[i[:, 0]][:, None]).sum(2)
    ),
    "product": lambda m, t, u, q, i, x: (t[i] @ q[:, :, None])[..., 0] + t[i] @ q[0],
    "transposed": lambda m, t, u, q, i, x: (
        m.transpose(u[i], (0, 2, 1))
        @ (q[:, None] @ m.transpose(t[i], (0, 2, 1))).reshape(len(q), -1, 1)
    ),
    "attention": lambda m, t, u, q, i, x: m.softmax((t[i] * q[:, None]).sum(2), 1)[:, None] @ u[i],
    "distance": lambda m, t, u, q, i, x: m.sqrt(m.square(m.tanh(q)[:, None] - t[i]).sum(2)),
    "penalty": lambda m, t, u, q, i, x: m.square(t[i]).mean() + m.tanh(u[i]).sum((0, 1)) * 0.5,
    "other axes": lambda m, t, u, q, i, x: m.exp(t[i]).sum(0) * m.max(t[i] * u[i], (1, 2)).sum(),
    "one id": lambda m, t, u, q, i, x: t[i[0, 0]] * u[i[:1, :1]] * q + t[i[0]][:, None] * u[0],
    "centred": lambda m, t, u, q, i, x: t[i] - t[i].mean(2)[..., None] + u[:, 0][i][..., None],
    "cosine": lambda m, t, u, q, i, x: (unit(m, t)[i] * unit(m, u)[i[:, 0]][:, None]).sum(2),
    "norms": lambda m, t, u, q, i, x: m.sqrt((t * u).sum(1) ** 2 + 1)[i] + (t * q[0])[i].sum(2),
    "many ids": lambda m, t, u, q, i, x: m.tanh(t[:3])[SMALL] * q[:, None],
    "twice": lambda m, t, u, q, i, x: m.tanh(m.tanh(t)[i[:, 0]])[SMALL].sum(1),
    "blocks": lambda m, t, u, q, i, x: (t.reshape(len(t), 2, -1)[i] * q[:, None, :2, None]).sum(
        (2, 3)
    ),
    "bags": lambda m, t, u, q, i, x: sum(
        m.embedding_bag(unit(m, t), i.reshape(-1), OFFSETS, k) for k in ("mean", "max")
    ),
    "weighted": lambda m, t, u, q, i, x: m.embedding_bag(
        t * u, i[:, 0], OFFSETS // 4, "sum", q[:, 0]
    ),
    "machine": lambda m, t, u, q, i, x: (
        m.square(x @ t) - x @ m.square(t) + x @ m.square(u).sum(1)[:, None]
    ),
}
SMALL, OFFSETS = torch.arange(15).view(5, 3) % 3, torch.tensor([0, 0, 4, 9])


def arguments(height, width, batch=5, k=3, density=None):
    rng = np.random.default_rng(0)
    t, u, q = (torch.tensor(rng.standard_normal((n, width))) for n in (height, height, batch))
    x = scipy.sparse.random_array((batch, height), density=density or 2 / height, rng=rng).tocsr()
    return t, u, q, torch.tensor(rng.integers(height, size=(batch, k)) // 2 * 2), x


def check(name, *given):
    def loss(m, *args):
        return m.tanh(FORMULAS[name](m, *args)).sum()

    *tensors, ids, x = given
    leaves = [y.clone().requires_grad_() for y in tensors]
    value = loss(Torch, *leaves, ids, torch.tensor(x.toarray()))
    expected = torch.autograd.grad(value, leaves, materialize_grads=True)
    fused = rs.fuse(rs.value_and_grad(lambda *args: loss(rs, *args), (0, 1, 2)))
    ours, gradients = fused(*(y.numpy() for y in (*tensors, ids)), x)
    found = [torch.as_tensor(rs.asarray(y, "dense")) for y in (ours, *gradients)]
    assert_close(found, [value, *expected])


ON_BOTH = ["skip-gram", "cosine", "machine", "penalty"]


@pytest.mark.parametrize("name", [x for x in FORMULAS if x not in ON_BOTH])
def test_values_and_gradients(name):
    check(name, *arguments(40, 6))


@pytest.mark.both_backends
@pytest.mark.parametrize("name", ON_BOTH)
def test_values_and_gradients_on_both_backends(name):
    check(name, *arguments(40, 6))


@pytest.mark.parametrize(("height", "width"), [(1, 4), (40, 1), (8, 301)])
@pytest.mark.parametrize("name", ["cosine", "machine"])
def test_odd_sizes_and_strides(name, height, width):
    t, u, q, ids, x = arguments(height, width, density=0.9)
    check(name, t.T.contiguous().T, u, q, ids.int(), x)


def largest_stored(name, height, k):
    """Return the size of the largest dense array that a kernel stores, in either pass."""
    types = [rs.ArrayType(x, "float32", "dense") for x in ((height, 64), (height, 64), (32, 64))]
    types += [rs.ArrayType((32, k), "int64", "dense"), rs.ArrayType((32, height), "float32", "csr")]
    f = rs.value_and_grad(lambda *args: rs.tanh(FORMULAS[name](rs, *args)).sum(), (0, 1, 2))
    launches = Signatures(f, Fused, abstract=True)(tuple(types), {})[0].compiled.schedule.launches
    return max(
        y.type.size for x in launches if x.passes for y in x.roots if y.type.stype == "dense"
    )


@pytest.mark.parametrize(
    "name",
    [
        "scores",
        "skip-gram",
        "product",
        "transposed",
        "attention",
        "distance",
        "penalty",
        "cosine",
        "machine",
    ],
)
def test_no_array_has_a_row_for_each_id_or_for_each_of_the_tables(name):
    assert largest_stored(name, 10**9, 100) < 32 * 100 * 64


@pytest.mark.parametrize(
    "largest",
    [
        lambda t, i: rs.max(rs.tanh(t[i] * 0.3), 1),
        lambda t, i: rs.max(rs.tanh(t * 0.3), 0),
        lambda t, i: rs.embedding_bag(unit(rs, t), i.reshape(-1), [0, 7], "max"),
    ],
)
def test_a_maximum_of_half_values_keeps_its_gradient(largest):
    t, _, _, ids, _ = arguments(40, 6)
    gradient = rs.grad(lambda t, i: rs.sum(largest(t, i)))
    assert_close(
        *(rs.asarray(f(t.half(), ids), "dense") for f in (rs.fuse(gradient), gradient)),
        atol=0.01,
        rtol=0,
    )


def test_ids_are_checked_in_every_kernel():
    t, u, q, ids, x = arguments(40, 6)
    for name in ("scores", "skip-gram", "cosine", "bags"):
        f = rs.fuse(lambda *args, name=name: FORMULAS[name](rs, *args))
        with pytest.raises(IndexError, match="40"):
            f(t, u, q, ids.index_fill(1, torch.tensor(2), 40), x)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", ["skip-gram", "cosine", "machine", "one id"])
def test_tables_are_caught_up_only_where_they_are_read(name, inside):
    def loss(m, *args):
        return m.tanh(FORMULAS[name](m, *args)).sum()

    t, u, q, ids, x = arguments(60, 6)
    ours, theirs = ([torch.nn.Parameter(y.clone()) for y in (t, u)] for _ in range(2))
    optimizers = [
        library.SGD(tables, lr=0.1, momentum=0.9, weight_decay=0.1)
        for library, tables in ((rst.optim, [*map(rst.convert, ours)]), (torch.optim, theirs))
    ]
    fused = rs.fuse(rs.grad(partial(loss, rs), (0, 1)) if inside else partial(loss, rs))
    for step in range(6):
        ids, x = (ids + 7 * step) % 60, x[:, np.roll(np.arange(60), step)]
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss(Torch, *theirs, q, ids, torch.tensor(x.toarray())).backward()
        if inside:
            with torch.no_grad():
                found = [rs.asarray(g, "dense") for g in fused(*ours, q, ids, x)]
            assert_close(found, [p.grad for p in theirs])
            for p, g in zip(ours, found, strict=True):
                p.grad = g.to_sparse(1)
        else:
            fused(*ours, q, ids, x).backward()
        assert not step or (is_behind(ours[0]) and is_behind(ours[1]) == (name != "one id"))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs)
