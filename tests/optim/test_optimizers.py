"""`row_update` and `rs.optim`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import BF16, assert_close, assert_same_bits, peak_bytes, random_array, rows, wide

import rowsparse as rs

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


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "options"), LIKE_TORCH)
def test_full_gradients_match_pytorch(name, options, dtype, rng):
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


def test_ftrl_leaves_absent_rows_and_survives_a_zero_gradient():
    w = np.ones((3, 1), "float32")
    rs.optim.Ftrl([w], beta=0).step([rows({0: [0]}, (3, 1))])
    assert w.tolist() == [[0], [1], [1]]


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


@pytest.mark.parametrize("start", [1.0, -1.0, 3e-6])
@pytest.mark.parametrize("dtype", ["float16", BF16])
def test_stochastic_rounding_is_unbiased_and_seeded(dtype, start):
    def train(seed):
        w = np.full((200, 50), start, dtype)
        optimizer = rs.optim.SGD([w], lr=abs(start) * 1e-4, seed=seed)
        for _ in range(200):
            optimizer.step([rs.asarray(np.ones_like(w), "row_sparse")])
        return w

    w, first = train(1), float(np.array(start, dtype))
    assert (first - wide(w).mean()) / abs(start) == pytest.approx(0.02, rel=0.05)
    assert abs(np.corrcoef(wide(w)[:, :-1].ravel(), wide(w)[:, 1:].ravel())[0, 1]) < 0.05
    assert_same_bits(w, train(1))
    assert not np.array_equal(w, train(2))


@pytest.mark.parametrize("dtype", ["float16", BF16])
def test_stochastic_rounding_keeps_exact_and_special_values(dtype):
    w = np.arange(2**16, dtype=np.uint16).view(dtype)
    before = w.astype(np.float32)
    rs.optim.SGD([w]).step([np.zeros_like(w)])
    np.testing.assert_array_equal(w.astype(np.float32), before)


def test_float16_adam_stays_finite():
    w = np.ones((2, 1), "float16")
    rs.optim.Adam([w], lr=0.25).step([rows({0: [0], 1: [1e-4]}, (2, 1), "float16")])
    assert_close(w, [[1], [0.75]])


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        (np.ones((3, 3)), ValueError, r"grads\['b'\] has shape \(3, 3\)"),
        (np.ones((1, 2)), ValueError, "shape"),
        ("text", TypeError, r"grads\['b'\]"),
    ],
)
def test_a_bad_gradient_changes_nothing(bad, error, text):
    params = {"a": np.ones((3, 2)), "b": np.ones((3, 2))}
    optimizer = rs.optim.Adam(params)
    before = optimizer.state_dict()
    with pytest.raises(error, match=text):
        optimizer.step({"a": np.ones((3, 2)), "b": bad})
    with pytest.raises(ValueError, match="keys"):
        optimizer.step({"a": np.ones((3, 2))})
    assert (params["a"] == 1).all()
    for key, x in optimizer.state_dict().items():
        assert_same_bits(x, before[key])


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda w: rs.optim.SGD([w], lr=-1), ValueError, "lr"),
        (lambda w: rs.optim.SGD([w], lr=float("nan")), ValueError, "lr"),
        (lambda w: rs.optim.SGD([w], nesterov=True), ValueError, "momentum"),
        (lambda w: rs.optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: rs.optim.Adam([w], lazy=False), ValueError, "lazy"),
        (lambda w: rs.optim.Adam([w], seed=0.5), TypeError, "seed"),
        (lambda w: rs.optim.Adam(w), TypeError, "list or dict"),
        (lambda w: rs.optim.Adam([]), ValueError, "no arrays"),
        (lambda w: rs.optim.Adam([w, w[:1]]), ValueError, "share memory"),
        (lambda w: rs.optim.Adam([w.astype(int)]), TypeError, "floating"),
        (lambda w: rs.optim.Adam([rs.asarray(w, "csr")]), TypeError, "dense"),
        (lambda w: rs.optim.Adam([np.broadcast_to(w, w.shape)]), ValueError, "read-only"),
    ],
)
def test_bad_arguments(build, error, text):
    with pytest.raises(error, match=text):
        build(np.ones((2, 2)))


def test_foreign_state_is_refused_whole():
    optimizer = rs.optim.Adagrad([np.ones((3, 2))], lr=0.5)
    others = [
        rs.optim.Adam([np.ones((3, 2))]),
        rs.optim.RowwiseAdagrad([np.ones((3, 2))]),
        rs.optim.Adagrad([np.ones((3, 2)), np.ones(1)]),
    ]
    for other in others:
        with pytest.raises(ValueError, match="state"):
            optimizer.load_state_dict(other.state_dict())
    assert optimizer.lr == 0.5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_optimizer_is_copied_with_its_parameters(clone):
    w = np.ones(3)
    twin_w, twin = clone((w, rs.optim.Adam([w], lr=0.5)))
    twin.step([np.ones(3)])
    assert_close(twin_w, [0.5] * 3, tolerance=1e-6)
    assert (w == 1).all()


def test_a_step_allocates_nothing_like_the_table(rng):
    w = np.zeros((200_000, 16), "float32")
    optimizer, g = rs.optim.AdamW([w]), random_array(rng, w.shape, "row_sparse", "float32", 0.001)
    assert peak_bytes(lambda: optimizer.step([g])) < 20_000


@rs.row_update
def normalized(g, w, count, *, lr):
    return w - lr * rs.scatter_elemwise_div(g, rs.norm(g, axis=1, keepdims=True)), count + 1


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2]])
@pytest.mark.parametrize("width", [1, 3, 16, 70])
def test_a_rule_with_a_row_reduction_and_a_table_of_counts(layout, width, rng):
    w, count = layout(random_array(rng, (30, width))), np.zeros(30, np.int32)
    g, expected = random_array(rng, w.shape, "row_sparse"), w.copy()
    normalized(g, w, count, lr=np.float32(0.5))
    expected[g.indices] -= 0.5 * g.data / np.linalg.norm(g.data, axis=1, keepdims=True)
    assert_close(w, expected)
    assert count.nonzero()[0].tolist() == g.indices.tolist()


def test_rules_read_old_values_and_may_alias_their_gradient():
    a, b = np.arange(4.0), np.zeros(4)
    rs.row_update(lambda g, a, b: (b + g, a))(a[::-1], a, b)
    assert (a.tolist(), b.tolist()) == ([3, 2, 1, 0], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("rule", "tables", "text"),
    [
        (lambda g, w: w - g, [np.ones((4, 2))], "shape"),
        (lambda g, w: (w, w), [np.ones((3, 2))], "must return 1"),
        (lambda g, w: w - rs.sum(g, 0), [np.ones((3, 2))], "each row on its own"),
        (lambda g, w: w - g, [np.ones((3, 2), int)], "float32|float64"),
        (lambda g, w: w - g, [], "at least one table"),
    ],
)
def test_bad_rules(rule, tables, text):
    with pytest.raises((ValueError, TypeError), match=text):
        rs.row_update(rule)(rows({1: [1, 1]}, (3, 2)), *tables)
    assert all((table == 1).all() for table in tables)


def test_operands_that_are_views_of_the_tables():
    a, b = np.ones(2), np.full(2, 2.0)
    rs.optim.SGD([a, b], lr=1).step([b, a])
    assert (a.tolist(), b.tolist()) == ([-1, -1], [1, 1])
    w = np.full((3, 2), 2.0)
    rs.row_update(lambda g, w, *, c: w - g * c)(np.ones((3, 2)), w, c=w[0])
    assert not w.any()


def test_options_of_another_kind_are_refused():
    params = [np.ones(2)]
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        rs.optim.Adam(params).load_state_dict(rs.optim.AdamW(params).state_dict())
    with pytest.raises(TypeError, match="maximize"):
        rs.optim.Adam(params, maximize="no")
    with pytest.raises(AttributeError):
        rs.optim.Adam(params).lazy = False
