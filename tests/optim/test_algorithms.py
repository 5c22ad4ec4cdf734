"""Tests each optimizer's steps against PyTorch or its formula."""

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import BF16, random_array, rows, wide
from tests.support.assertions import assert_close, assert_same_bits

LIKE_TORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.8, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "maximize": True}),
]
ALL = [*LIKE_TORCH, ("RowwiseAdagrad", {"weight_decay": 0.1}), ("Ftrl", {"l1": 0.1, "l2": 0.2})]
SHAPES = [(7, 5), (9,), (4, 2, 3), (3, 1)]


def make(name, params, options):
    return getattr(rs.optim, name)(params, **options)


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "options"), LIKE_TORCH)
def test_full_gradients_match_pytorch(name, options, dtype, rng):
    torch = pytest.importorskip("torch")
    params = [random_array(rng, shape, dtype=dtype) for shape in [*SHAPES, ()]]
    twins = [torch.tensor(p) for p in params]
    ours, theirs = make(name, params, options), getattr(torch.optim, name)(twins, **options)
    for step in range(6):
        storages = ["row_sparse" if p.ndim and rng.random() < 0.5 else "dense" for p in params]
        grads = [
            random_array(rng, p.shape, s, dtype, 1) for p, s in zip(params, storages, strict=True)
        ]
        grads[step % 5] = None
        for twin, g in zip(twins, grads, strict=True):
            twin.grad = None if g is None else torch.tensor(wide(g)).to(twin.dtype)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.9
        ours.step(grads)
        theirs.step()
    for p, twin in zip(params, twins, strict=True):
        assert_close(p, twin.numpy())


@pytest.mark.both_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_rowwise_adagrad(shape, rng):
    w = random_array(rng, shape)
    expected, total = w.copy(), np.zeros((len(w), *[1] * (w.ndim - 1)))
    optimizer = rs.optim.RowwiseAdagrad({"w": w}, lr=0.3)
    for _ in range(4):
        g = random_array(rng, shape, "row_sparse")
        optimizer.step({"w": g})
        total += (wide(g) ** 2).mean(tuple(range(1, w.ndim)), keepdims=True)
        expected -= 0.3 * wide(g) / (np.sqrt(total) + 1e-10)
    assert_close(w, expected)
    assert_close(optimizer.state_dict()["params['w'].sum"], total.ravel())


@pytest.mark.both_backends
@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_ftrl(beta, rng):
    w = random_array(rng, (20, 3))
    expected, z, n = w.copy(), np.zeros_like(w), np.zeros_like(w)
    optimizer = rs.optim.Ftrl([w], lr=0.2, l1=0.7, l2=0.1, beta=beta)
    for _ in range(5):
        g = random_array(rng, w.shape, "row_sparse")
        optimizer.step([g])
        i = g.indices
        z[i] += g.data - (np.sqrt(n[i] + g.data**2) - np.sqrt(n[i])) / 0.2 * expected[i]
        n[i] += g.data**2
        free = (np.sign(z[i]) * 0.7 - z[i]) / ((beta + np.sqrt(n[i])) / 0.2 + 0.1)
        expected[i] = np.where(abs(z[i]) > 0.7, free, 0)
    assert_close(w, expected)
    assert (w == 0).any()


@pytest.mark.both_backends
def test_ftrl_leaves_absent_rows_and_survives_a_zero_gradient():
    w = np.ones((3, 1), "float32")
    rs.optim.Ftrl([w], beta=0).step([rows({0: [0]}, (3, 1))])
    assert w.tolist() == [[0], [1], [1]]


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["float32", "float16", BF16])
@pytest.mark.parametrize(("name", "options"), ALL)
def test_absent_rows_keep_their_bits_and_a_checkpoint_resumes(name, options, dtype, rng, tmp_path):
    w = random_array(rng, (40, 19), dtype=dtype)
    optimizer = make(name, {"w": w}, {**options, "seed": 7})
    optimizer.step({"w": random_array(rng, w.shape, dtype=dtype)})
    before = {"w": w.copy(), **optimizer.state_dict()}
    rs.save(tmp_path / "c", {"params": {"w": w}, "optimizer": optimizer.state_dict()})
    g = random_array(rng, w.shape, "row_sparse", dtype)
    optimizer.step({"w": g})
    after, absent = {"w": w, **optimizer.state_dict()}, np.setdiff1d(np.arange(40), g.indices)
    for key, old in before.items():
        if old.shape[:1] == (40,):
            assert_same_bits(after[key][absent], old[absent])
            assert key == "w" or old.dtype == np.float32
    assert not np.array_equal(w, before["w"])

    saved = rs.load(tmp_path / "c")
    resumed = make(name, saved["params"], {})
    resumed.load_state_dict(saved["optimizer"])
    resumed.step({"w": g})
    for key, x in {**saved["params"], **resumed.state_dict()}.items():
        assert_same_bits(x, after[key])


@pytest.mark.both_backends
def test_float16_adam_stays_finite():
    w = np.ones((2, 1), "float16")
    rs.optim.Adam([w], lr=0.25).step([rows({0: [0], 1: [1e-4]}, (2, 1), "float16")])
    assert_close(w, [[1], [0.75]])
