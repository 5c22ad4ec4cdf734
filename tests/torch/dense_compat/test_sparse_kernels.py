"""Tests the norm and clamp kernels that let PyTorch's own clipping take sparse gradients."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.dense_compat import sparse_kernels
from tests.support.twins import Model, loss_of, twins

# Later releases of PyTorch have a norm of their own, which sees only the stored entries.
NORM_IS_OURS = any("linalg_vector_norm" in name for name in sparse_kernels._library._op_impls)


def uncoalesced(dimensions, count):
    torch.manual_seed(0)
    ids = torch.randint(3, (dimensions, count))
    values = torch.randn(count, *[3] * (2 - dimensions)).double()
    return torch.sparse_coo_tensor(ids, values, (3, 3), check_invariants=True)


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize("count", [0, 1, 4, 60])
def test_any_coo_tensor_gives_the_dense_result(dimensions, count):
    x = uncoalesced(dimensions, count)
    for order in (2, 1, 0, 0.5, *[math.inf, -1, -math.inf] * NORM_IS_OURS):
        for options in ({}, {"dim": (1, -2), "keepdim": True, "dtype": torch.float64}):
            assert_close(
                *(torch.linalg.vector_norm(y, order, **options) for y in (x, x.to_dense()))
            )
    for name, bounds in [("clamp_", (-0.2, 0.5)), ("clamp_min_", (0,)), ("clamp_max_", (0.1,))]:
        assert_close(*(getattr(y, name)(*bounds).to_dense() for y in (x.clone(), x.to_dense())))


def test_what_cannot_stay_sparse_still_raises():
    x = uncoalesced(1, 4)
    for call in (
        lambda: x.clamp_(1, 2),
        lambda: x.clamp_max_(-1),
        lambda: torch.linalg.vector_norm(x, dim=1),
    ):
        with pytest.raises(NotImplementedError if NORM_IS_OURS else RuntimeError):
            call()


def test_a_kernel_that_exists_is_not_replaced():
    with warnings.catch_warnings(action="error"):
        sparse_kernels.register()
    assert torch.linalg.vector_norm(torch.tensor([3.0, 0, 4]).to_sparse()) == 5


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_pytorchs_clipping_under_a_grad_scaler(clip, foreach):
    models = twins(Model())
    for model, library in zip(models, (rst.optim, torch.optim), strict=True):
        optimizer, scaler = library.SGD(model.parameters(), 0.1, 0.9), torch.amp.GradScaler("cpu")
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (math.inf if step == 2 else 1)).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 0.01, foreach=foreach)
            scaler.step(optimizer)
            scaler.update()
    assert models[0].users.weight.grad.is_sparse
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("count", [1, 60])
def test_clamping_an_alias_changes_the_gradient(count):
    module = rst.Embedding(9, 2)
    (100 * module(torch.arange(count) % 9)).sum().backward()
    for x in (module.weight.grad, uncoalesced(1, count).clone()):
        expected = x.to_dense().clamp(-0.1, 0.1)
        x.data.clamp_(-0.1, 0.1)
        assert_close(x.to_dense(), expected)


def test_gradients_that_share_their_values():
    tables = nn.ModuleList(nn.Embedding(3, 1, sparse=True) for _ in range(2))
    (tables[0](torch.tensor([0, 1])) + tables[1](torch.tensor([2, 2]))).backward(
        torch.tensor([[5.0], [-3.0]])
    )
    nn.utils.clip_grad_value_(tables.parameters(), 2.5)
    assert [m.weight.grad.to_dense().ravel().tolist() for m in tables] == [
        [2.5, -2.5, 0],
        [0, 0, 2],
    ]
