"""Tests parameter groups, against PyTorch and against one optimizer for each group."""

import copy
import pickle

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import random_array, wide
from tests.support.assertions import assert_close, assert_same_bits

# For each optimizer, options that one group has and the others lack. Some call for more state.
OWN_OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "RowwiseAdagrad": {"initial_accumulator_value": 0.5},
    "Adam": {"betas": (0.8, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"weight_decay": 0.5, "maximize": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Ftrl": {"l1": 0.1, "l2": 0.2},
    "RowwiseAdam": {"betas": (0, 0.9), "weight_decay": 0.1},
    "Lamb": {"weight_decay": 0.1},
    "Lars": {"trust_coefficient": 0.5},
}


def grouped(name, params):
    return [
        {"params": params[:2], **OWN_OPTIONS[name]},
        {"params": [], "name": "empty"},
        {"params": params[2:], "lr": 0.3},
    ]


@pytest.fixture
def params(rng):
    return [random_array(rng, (7, 5)) for _ in range(3)]


def gradients(rng, density=0.5):
    return [random_array(rng, (7, 5), "row_sparse", density=density) for _ in range(3)]


def test_every_optimizer_is_here():
    assert set(OWN_OPTIONS) == set(rs.optim.__all__)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"])
def test_schedules_match_pytorch(name, params, rng):
    torch = pytest.importorskip("torch")
    twins = [torch.tensor(p) for p in params]
    ours = getattr(rs.optim, name)(grouped(name, params), lr=0.1)
    theirs = getattr(torch.optim, name)(grouped(name, twins), lr=0.1)
    for step in range(6):
        grads = gradients(rng, density=1)
        grads[step % 3] = None
        for twin, g in zip(twins, grads, strict=True):
            twin.grad = None if g is None else torch.tensor(wide(g))
        for optimizer in (ours, theirs):
            optimizer.param_groups[step % 3]["lr"] *= 0.7
            optimizer.param_groups[0]["weight_decay"] += 0.01
        ours.step(grads)
        theirs.step()
    for p, twin in zip(params, twins, strict=True):
        assert_close(p, twin.numpy())


@pytest.mark.parametrize("name", OWN_OPTIONS)
def test_groups_step_as_separate_optimizers_and_resume(name, params, rng, tmp_path):
    kind, twins = getattr(rs.optim, name), copy.deepcopy(params)
    optimizer = kind(grouped(name, params), lr=0.1)
    first, last = kind(twins[:2], lr=0.1, **OWN_OPTIONS[name]), kind(twins[2:], lr=0.3)
    for step in range(4):
        grads = gradients(rng)
        optimizer.step(grads)
        first.step(grads[:2])
        last.step(grads[2:])
        optimizer.param_groups[2]["lr"] = last.lr = last.lr / 2
        if step % 2:
            params, optimizer = pickle.loads(pickle.dumps((params, optimizer)))
        else:
            rs.save(tmp_path / "state", optimizer.state_dict())
            optimizer = kind([{"params": g["params"]} for g in optimizer.param_groups], lr=1)
            optimizer.load_state_dict(rs.load(tmp_path / "state"))
    for p, twin in zip(params, twins, strict=True):
        assert_same_bits(p, twin)


@pytest.mark.both_backends
def test_the_forms_of_a_group_and_the_options_as_attributes():
    a, b, c, d = params = [np.zeros(2) for _ in range(4)]
    groups = [{"params": a, "lr": 1}, {"params": {"y": b, "x": c}}, {"params": iter([d])}]
    optimizer = rs.optim.SGD(groups, lr=2)
    assert (optimizer.momentum, list(groups[1])) == (0, ["params"])
    with pytest.raises(AttributeError, match="param_groups"):
        optimizer.lr *= 0.5
    optimizer.step([np.full(2, -k) for k in (1.0, 2.0, 3.0, 4.0)])
    assert [p[0] for p in params] == [1, 4, 6, 8]
    optimizer.lr = 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [optimizer.lr] * 3 == [0.5] * 3
    plain = rs.optim.SGD({"params": a})
    plain.param_groups[0]["lr"] = 1
    plain.step({"params": np.ones(2)})
    assert (plain.lr, a[0]) == (1, 0)


@pytest.mark.parametrize(
    ("groups", "error", "text"),
    [
        (lambda w: [{"params": w}, w.copy()], TypeError, r"params\[1\] must be a dict"),
        (lambda w: [{"param": [w], "lr": 1}], ValueError, "key 'params'"),
        (lambda w: [{"params": w, "rate": 1}], ValueError, "'rate', but the options are lr"),
        (lambda w: [{"params": w, "decoupled_weight_decay": False}], ValueError, "options are"),
        (lambda w: [{"params": w, "lr": -1}], ValueError, r"group params\[0\], lr"),
        (lambda w: [{"params": w, "lazy": False}], ValueError, "lazy"),
        (lambda w: [{"params": w}, {"params": [w]}], ValueError, "share memory"),
        (lambda w: [{"params": "w"}], TypeError, r"params\[0\]\['params'\]"),
        (lambda w: [{"params": []}], ValueError, "no arrays"),
    ],
)
def test_bad_groups(groups, error, text):
    with pytest.raises(error, match=text):
        rs.optim.AdamW(groups(np.ones(2)))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda groups, grads: groups[1].update(lr=-1), r"params\[1\], lr"),
        (lambda groups, grads: groups[1].update(params=[np.ones(2)]), "cannot change"),
        (lambda groups, grads: groups.append({"params": [np.ones(2)]}), "gain or lose"),
        (lambda groups, grads: grads.pop(), "2 items"),
        (lambda groups, grads: grads.__setitem__(1, np.ones(3)), r"grads\[1\] has shape"),
    ],
)
def test_a_refused_step_changes_nothing(change, text):
    w, grads = np.ones(2), [np.ones(2), np.ones(2)]
    optimizer = rs.optim.SGD([{"params": w}, {"params": np.ones(2)}])
    change(optimizer.param_groups, grads)
    with pytest.raises(ValueError, match=text):
        optimizer.step(grads)
    assert (w == 1).all()


def test_a_state_of_other_groups_is_refused(params):
    forms = [params, [{"params": params}], [{"params": params[:1]}, {"params": params[1:]}]]
    for k, form in enumerate(forms):
        for other in forms[:k] + forms[k + 1 :]:
            optimizer = rs.optim.Adam(form, lr=0.5)
            with pytest.raises(ValueError, match="state"):
                optimizer.load_state_dict(rs.optim.Adam(other).state_dict())
            assert optimizer.lr == 0.5


def test_a_state_from_when_groups_were_plain_trees_loads():
    state = rs.optim.Adam([{"p": np.ones(2)}], lr=0.25).state_dict()
    optimizer = rs.optim.Adam([{"params": np.ones(2)}])
    optimizer.load_state_dict({k.replace("'p'", "'params'"): x for k, x in state.items()})
    assert optimizer.lr == 0.25
