"""Tests `SampledSoftmaxLoss` against its formula, and against the full loss in dense PyTorch."""

import copy
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from rowsparse.torch.lookup.keys import without_occurrences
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


def losses_over(rows, keys, queries, targets, **options):
    """Return PyTorch's loss, where `rows` belong to `keys`, and the targets are keys too."""
    places = {key: k for k, key in enumerate(keys.tolist())} | {-100: -100}
    classes = torch.tensor([places[key] for key in targets.ravel().tolist()])
    return F.cross_entropy(queries.flatten(0, -2) @ rows.T, classes, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("counts", [COUNTS, None], ids=["counts", "None"])
@pytest.mark.parametrize("kind", ["fixed", "dynamic", "stacked", "plain"])
def test_each_reduction_is_that_of_cross_entropy(kind, counts, reduction, monkeypatch):
    table, options, rows, queries, targets = case(kind)
    each = F.cross_entropy(queries.flatten(0, 1) @ rows.T, targets.ravel(), reduction=reduction)
    each = each.view(targets.shape) if reduction == "none" else each
    total = (each * (weights := torch.rand_like(each))).sum()
    expected = total, *torch.autograd.grad(total, [queries, rows])
    if counts is None and options.pop("keys", None) is not None:
        targets = KEYS[targets.clamp(0)].where(targets >= 0, targets)
    loss = rst.SampledSoftmaxLoss(counts, 40_000, reduction=reduction, **options)
    monkeypatch.setattr(sampled_softmax, "_CLASSES_AT_ONCE", 7)
    monkeypatch.setattr(sampled_softmax, "_QUERIES_AT_ONCE", 4)
    for training, tolerance in ((True, 0.05), (False, 1e-12)):
        ours = loss.train(training)(queries, table, targets)
        assert_close(ours, each, rtol=tolerance, atol=0)
        found = gradients((ours * weights).sum(), queries, table)
        assert all((x - y).norm() < tolerance * y.norm() for x, y in zip(found, expected))  # noqa: B905
        nothing = loss(queries, table, torch.full_like(targets, -100))
        assert nothing.isnan() if reduction == "mean" else not nothing.any()


def test_without_counts_the_draws_follow_the_keys_through_admission_eviction_and_removal():
    torch.manual_seed(0)
    table, seen = rst.DynamicEmbedding(3, capacity=40, dtype=torch.float64), []
    table.register_forward_pre_hook(lambda _, ids: seen.append(ids[0]))
    loss = rst.SampledSoftmaxLoss(None, 2000, reduction="none")
    optimizer = rst.optim.Adam(table.parameters(), lr=0.1)
    for step in range(24):
        queries, targets = torch.randn(12, 3).double(), torch.randint(-50, 50, (12,)) * 2**56
        optimizer.zero_grad()
        (ours := loss(queries, table, targets)).sum().backward()
        keys, draws = table.keys(), seen[-1]
        times = (draws[:, None] == keys).sum(0) * len(keys) / 2000
        assert set(draws.tolist()) == set(keys.tolist()) and (times - 1).abs().max() < 0.7
        is_target = targets[:, None] == keys
        with without_occurrences(), torch.no_grad():
            scores = (queries @ table(keys).T).exp()
        expected = (scores * times.where(~is_target, 1)).sum(1) / scores[is_target]
        assert_close(ours, expected.log(), rtol=1e-6, atol=1e-6)
        optimizer.step()
        if step > 7:
            table.remove(keys[torch.rand(len(keys)) < step / 23])


def test_a_draw_takes_no_memory_that_grows_with_the_table():
    table, loss = rst.DynamicEmbedding(1), rst.SampledSoftmaxLoss(None, 16)
    table.insert(keys := torch.arange(200_000), torch.ones(200_000, 1))
    table.remove(keys[keys % 3 > 0])
    loss(*(arguments := (torch.ones(2, 1), table, torch.tensor([3, -100]))))
    tracemalloc.start()
    loss(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("kind", ["fixed", "dynamic"])
def test_without_counts_padding_is_no_class(kind, is_served, tmp_path):
    table, _, rows, queries, targets = case(kind)
    keys, others = KEYS if kind == "dynamic" else torch.arange(30), torch.arange(30) != 4
    table.padding_idx, targets = int(keys[4]), keys[targets.clamp(5)]
    if is_served:
        rst.publish(table.float(), tmp_path)
        rst.serve(table, tmp_path)
    targets[0, 0] = -100
    expected = losses_over(rows[others], keys[others], queries, targets)
    loss = rst.SampledSoftmaxLoss(None, 40_000)
    assert_close(loss(queries, table, targets), expected, rtol=0.004, atol=0)
    assert_close(loss.eval()(queries, table, targets), expected, rtol=1e-6, atol=0)
    targets[0, 0] = keys[4]
    with pytest.raises(IndexError, match="padding_idx"):
        loss(queries, table, targets)
    loss.ignore_index = table.padding_idx
    assert_close(loss(queries, table, targets), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_a_target_without_a_row_is_a_class_of_score_zero_for_its_own_query(training):
    torch.manual_seed(0)
    table, queries = rst.DynamicEmbedding(2, min_count=9), torch.randn(3, 2, requires_grad=True)
    loss, targets = rst.SampledSoftmaxLoss(None, 40_000, reduction="none"), torch.tensor([7, 8, 5])
    (alone := loss.train(training)(queries, table, targets)).sum().backward()
    loss(queries, table, torch.full((3,), -100)).sum().backward()
    assert not alone.any() and not queries.grad.any()
    table.insert([5, 6], rows := torch.randn(2, 2))
    scores = queries @ rows.T
    new = F.pad(scores[:2], (0, 1)).logsumexp(1)
    expected = torch.cat([new, -scores[2].log_softmax(0)[:1]])
    both = [
        (x, *torch.autograd.grad(x.sum(), queries))
        for x in (loss(queries, table, targets), expected)
    ]
    assert_close(*both, rtol=0, atol=0.02 if training else 1e-6)
    assert table.keys().tolist() == [5, 6]


def test_a_key_that_equals_ignore_index_is_never_dropped_by_default():
    table, queries, keys = rst.DynamicEmbedding(2), torch.ones(2, 2), torch.tensor([-100, 3])
    scores = queries @ table(keys).T
    with pytest.raises(ValueError, match="ignore_index=None"):
        rst.SampledSoftmaxLoss(None)(queries, table, keys + torch.tensor([0, 1]))
    assert table.keys().tolist() == [-100, 3]
    for ours, theirs in ((None, -100), (3, 1)):
        loss = rst.SampledSoftmaxLoss(None, ignore_index=ours).eval()
        expected = F.cross_entropy(scores, torch.arange(2), ignore_index=theirs)
        assert_close(loss(queries, table, keys), expected)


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
        ("keys", None, {"keys": [7]}),
        ("reduction", None, {"reduction": "max"}),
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
    for error, match, other in [
        (IndexError, "target 1 ", rst.Embedding(1, 2)),
        (TypeError, "num_embeddings", nn.Sequential(table)),
    ]:
        with pytest.raises(error, match=match):
            rst.SampledSoftmaxLoss(None)(queries, other, targets)
    assert not len(table.keys())


def test_it_is_named_as_the_remedy_for_a_full_softmax():
    optimizer = rst.optim.Adam((table := rst.Embedding(30, 2)).parameters())
    with pytest.warns(rst.DenseStepWarning, match="SampledSoftmaxLoss"):
        (table(torch.tensor([3])) @ table.weight.T).logsumexp(1).backward()
        optimizer.step()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("counts", [torch.ones(4), None], ids=["counts", "None"])
def test_a_checkpoint_raises_if_drawn_keys_have_been_admitted_since(counts, reentrant):
    table, loss = rst.DynamicEmbedding(2), rst.SampledSoftmaxLoss(counts, 64)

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
