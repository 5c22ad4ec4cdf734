"""Tests gradient clipping against PyTorch, and on sparse gradients with repeated rows."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import backward
from tests.support.twins import Model, loss_of, twins


def with_repeats(entries, height=2):
    """Return a parameter with the uncoalesced gradient that PyTorch's own embedding leaves."""
    module = nn.Embedding(height, 1, sparse=True)
    backward(module, entries)
    return module.weight


def test_clipping_sums_repeats_first():
    p = with_repeats([(0, 3), (0, 4)])
    assert rst.clip_grad_norm_(p, 1) == 7
    assert p.grad.to_dense()[0].item() == pytest.approx(0.99999986, abs=1e-7)
    assert rst.get_total_norm([with_repeats([(0, 3)]).grad, torch.tensor([4.0])]) == 5
    assert rst.get_total_norm(with_repeats([(1, 1), (1, 1)]).grad, "inf") == 2
    rst.clip_grad_value_(p := with_repeats([(0, 3), (0, 4)]), 5)
    assert p.grad.to_dense()[0] == 5
    assert rst.clip_grad_norm_([], 1) == 0


@pytest.mark.parametrize("p", [1, 2, 3.5, float("inf")])
def test_clipping_equals_the_dense_one(p):
    ours, theirs = twins(Model())
    for model in (ours, theirs):
        loss_of(model, 0).backward()
    assert_close(
        rst.clip_grad_norm_(ours.parameters(), 0.01, p),
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.01, p),
    )
    assert_close(ours.users.weight.grad.to_dense(), theirs.users.weight.grad)
    assert_close(ours.layers[0].weight.grad, theirs.layers[0].weight.grad)
    assert ours.users.weight.grad.is_coalesced()


def test_a_norm_that_is_not_finite():
    with pytest.raises(RuntimeError, match="non-finite"):
        rst.clip_grad_norm_(with_repeats([(0, float("nan"))]), 1, error_if_nonfinite=True)


@pytest.mark.parametrize("ids", [[0], [0, 1]])
@pytest.mark.parametrize("kind", [rst.Embedding, nn.Embedding])
def test_gradients_of_a_sum_are_scaled_once(kind, ids):
    a, b = kind(2, 1, sparse=True), kind(2, 1, sparse=True)
    ((a(torch.tensor(ids)) + b(torch.tensor(ids))) * 1.0).sum().backward()
    norm = rst.clip_grad_norm_([a.weight, b.weight], 0.5).item()
    assert [m.weight.grad.to_dense()[0].item() for m in (a, b)] == pytest.approx([0.5 / norm] * 2)
