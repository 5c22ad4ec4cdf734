"""Tests `SampledSoftmaxLoss` against its formula, and against the full loss in dense PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from rowsparse.torch.modules import sampled_softmax

COUNTS, KEYS = torch.arange(30.0) ** 2, (torch.arange(30) - 9) * (2**58 + 1)


def case(kind="fixed"):
    """Return a table, its loss's options, the rows as a dense leaf, queries and targets."""
    torch.manual_seed(0)
    rows, options = torch.randn(30, 4, dtype=torch.float64), {}
    table = nn.Embedding.from_pretrained(rows.clone(), freeze=False)
    if kind == "dynamic":
        table, options = rst.DynamicEmbedding(4, dtype=torch.float64), {"keys": KEYS}
        table.insert(KEYS, rows)
    elif kind == "stacked":
        table = rst.EmbeddingCollection([copy.deepcopy(table) for _ in range(2)], stack=True)[1]
    elif kind == "fixed":
        table = rst.convert(table)
    queries, targets = torch.randn(3, 5, 4).double().requires_grad_(), torch.randint(30, (3, 5))
    targets[0, :2] = -100
    return table, options, rows.requires_grad_(), queries, targets


def gradients(loss, queries, table):
    """Return the loss, and its gradients for the queries and for the rows of the classes."""
    weight = getattr(table, "_stack_module", table).weight
    queries.grad = weight.grad = None
    loss.backward()
    g = weight.grad.to_dense()
    return loss, queries.grad, g[1:31] if isinstance(table, rst.DynamicEmbedding) else g[-30:]


def full(rows, queries, targets):
    loss = F.cross_entropy(queries.flatten(0, 1) @ rows.T, targets.ravel())
    return loss, *torch.autograd.grad(loss, [queries, rows])


def test_the_loss_follows_its_formula_for_the_classes_that_were_drawn():
    table, _, rows, queries, targets = case()
    seen, q = [], 0.75 * COUNTS.double() / COUNTS.sum() + 0.25 / 30
    table.register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
    ours = rst.SampledSoftmaxLoss(COUNTS, 20, uniform=0.25).half()(queries, table, targets)
    losses = [
        (s[y].exp() + sum(s[n].exp() / (20 * q[n]) for n in seen[-20:] if n != y)).log() - s[y]
        for s, y in zip(queries.flatten(0, 1) @ rows.T, targets.ravel(), strict=True)
        if y != -100
    ]
    expected = sum(losses) / len(losses)
    assert set(seen[-20:]) & set(seen[:-20])
    theirs = expected, *torch.autograd.grad(expected, [queries, rows])
    assert_close(gradients(ours, queries, table), theirs)


@pytest.mark.parametrize("kind", ["fixed", "dynamic", "stacked", "plain"])
def test_mean_loss_and_gradients_approach_the_full_ones(kind, monkeypatch):
    table, options, rows, queries, targets = case(kind)
    expected, errors = full(rows, queries, targets), []
    for samples in (8, 4096):
        loss = rst.SampledSoftmaxLoss(COUNTS, samples, **options)
        runs = [gradients(loss(queries, table, targets), queries, table) for _ in range(20)]
        means = [sum(x) / 20 for x in zip(*runs, strict=True)]
        errors.append([(x - y).norm() / y.norm() for x, y in zip(means, expected, strict=True)])
    assert all(many < 0.01 < few for few, many in zip(*errors, strict=True))
    monkeypatch.setattr(sampled_softmax, "_CLASSES_AT_ONCE", 7)
    monkeypatch.setattr(sampled_softmax, "_QUERIES_AT_ONCE", 4)
    assert_close(gradients(loss.eval()(queries, table, targets), queries, table), expected)


def test_only_targets_count_towards_admitting_or_keeping_a_key():
    table = rst.DynamicEmbedding(2, min_count=2)
    table.insert(KEYS[29:], torch.ones(1, 2))
    loss = rst.SampledSoftmaxLoss(COUNTS, 500, keys=KEYS)
    for _ in range(2):
        loss(torch.ones(1, 2), table, torch.tensor([3])).backward()
    loss.eval()(torch.ones(2, 2), table, torch.tensor([4, 4]))
    assert table.keys().tolist() == KEYS[[29, 3]].tolist() and not len(table.candidate_keys)
    assert table.weight.grad.to_dense()[1].all()
    assert table.expire(2).tolist() == KEYS[29:].tolist()


def test_one_class_and_no_targets():
    table, queries = rst.Embedding(2, 2), torch.ones(3, 2, requires_grad=True)
    loss = rst.SampledSoftmaxLoss([0, 5], 4, uniform=0)
    assert loss(queries, table, torch.ones(3).int()).item() == 0
    (ignored := loss(queries, table, torch.full((3,), -100))).backward()
    assert ignored.isnan() and not queries.grad.any() and not table.weight.grad.to_dense().any()


def test_bad_arguments():
    for match, counts, options in [
        *(("counts", x, {}) for x in ([1, -1], [0, 0], [1, torch.inf], [], [[1]], ["1"])),
        ("samples", [1], {"samples": 0}),
        ("uniform", [1], {"uniform": 1.5}),
        ("keys", [1, 1], {"keys": [7, 7]}),
        ("keys", [1, 1], {"keys": [7]}),
    ]:
        with pytest.raises((ValueError, TypeError), match=match):
            rst.SampledSoftmaxLoss(counts, **options)
    table, queries, targets = rst.DynamicEmbedding(2), torch.ones(2, 2), torch.tensor([0, 1])
    for error, match, arguments in [
        (IndexError, "target 2 ", (queries, table, targets + 1)),
        (IndexError, "target -1 ", (queries, table, targets - 1)),
        (TypeError, "targets", (queries, table, targets.float())),
        (ValueError, "shape", (queries[:, :1], table, targets)),
        (TypeError, "single rows", (queries, rst.EmbeddingBag(2, 2), targets)),
        (ValueError, "3 rows", (queries, rst.Embedding(3, 2), targets)),
    ]:
        with pytest.raises(error, match=match):
            rst.SampledSoftmaxLoss([1, 1])(*arguments)
    assert not len(table.keys())


def test_it_is_named_as_the_remedy_for_a_full_softmax():
    optimizer = rst.optim.Adam((table := rst.Embedding(30, 2)).parameters())
    with pytest.warns(rst.DenseStepWarning, match="SampledSoftmaxLoss"):
        (table(torch.tensor([3])) @ table.weight.T).logsumexp(1).backward()
        optimizer.step()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_raises_if_drawn_keys_have_been_admitted_since(reentrant):
    table, loss = rst.DynamicEmbedding(2), rst.SampledSoftmaxLoss(torch.ones(4), 64)

    def call(target):
        queries = torch.ones(1, 2, requires_grad=True)
        return checkpoint(loss, queries, table, torch.tensor([target]), use_reentrant=reentrant)

    call(0).backward()
    with pytest.raises(RuntimeError, match="activation checkpoint"):
        (call(1) + call(2)).backward()


def test_the_full_loss_under_autocast_is_pytorchs():
    table, targets = nn.Embedding(30, 256), torch.arange(30)
    with torch.autocast("cpu"):
        ours = rst.SampledSoftmaxLoss(COUNTS).eval()(table.weight, table, targets)
        assert_close(ours, F.cross_entropy(table.weight @ table.weight.T, targets))
