"""Tests what the optimizers share: argument checks, state, copying and memory use."""

import copy
import pickle

import numpy as np
import pytest

import rowsparse as rs
from tests.support.arrays import random_array
from tests.support.assertions import assert_close, assert_same_bits
from tests.support.memory import peak_bytes


@pytest.mark.both_backends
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


@pytest.mark.both_backends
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


@pytest.mark.both_backends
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


@pytest.mark.both_backends
def test_options_of_another_kind_are_refused():
    params = [np.ones(2)]
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        rs.optim.Adam(params).load_state_dict(rs.optim.AdamW(params).state_dict())
    with pytest.raises(TypeError, match="maximize"):
        rs.optim.Adam(params, maximize="no")
    with pytest.raises(AttributeError):
        rs.optim.Adam(params).lazy = False


@pytest.mark.parametrize("resumes", [False, True])
def test_momentum_that_is_turned_on_starts_with_the_whole_gradient(resumes):
    weights, g = [np.zeros(1), np.zeros(1)], np.ones(1)
    optimizer = rs.optim.SGD(weights, lr=1.0, dampening=0.5)
    optimizer.step([g, g])
    optimizer.momentum = 0.5
    for gradients in ([g, None], [g, g], [g, g]):
        if resumes:
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(gradients)
    assert [w[0] for w in weights] == [-4, -3]


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [("SGD", "momentum", 0.9), ("RMSprop", "momentum", 0.5), ("Adam", "amsgrad", True)],
)
def test_state_that_is_switched_off_survives_a_resume(kind, option, value):
    first = getattr(rs.optim, kind)([w := np.zeros(1)], lr=1.0, **{option: value})
    first.step([np.full(1, 50.0)])
    setattr(first, option, type(value)(0))
    first.step([np.ones(1)])
    second = getattr(rs.optim, kind)([v := w.copy()])
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        setattr(optimizer, option, value)
        optimizer.step([np.ones(1)])
    assert w == v


def test_a_group_cannot_stop_being_lazy_later():
    optimizer = rs.optim.SGD([np.zeros(1)], lr=1.0)
    optimizer.step([np.ones(1)])
    optimizer.param_groups[0]["lazy"] = False
    with pytest.raises(ValueError, match="lazy"):
        optimizer.step([np.ones(1)])
