"""Tests that code which reads or edits a table's gradient gets what it would with a dense one."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import gradient
from tests.support.idioms import OTHER_EDITS, READS, ROW_EDITS, run
from tests.support.interrupts import interrupted
from tests.support.small_pair import backward, pair

pytestmark = pytest.mark.filterwarnings("error::rowsparse.torch.DenseStepWarning")


def trained(table, optimizer, code):
    """Return all that `code` reads in three steps, and then the weight."""
    results = []
    for step in range(3):
        optimizer.zero_grad()
        backward(table, 3, step, 6)
        results.append(run(code, table.weight))
        optimizer.step()
    return [*results, table.weight.detach()]


@pytest.mark.parametrize("code", [*ROW_EDITS, *READS, *OTHER_EDITS])
def test_training_equals_the_dense_twin(code):
    (ours, theirs), options = pair(), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = trained(ours, rst.optim.SGD(ours.parameters(), **options), code)
    assert_close(result, trained(theirs, torch.optim.SGD(theirs.parameters(), **options), code))
    if code not in OTHER_EDITS:
        assert [str(x.message) for x in caught] == [] and len(ours.weight.grad.values()) <= 4


@pytest.mark.parametrize("code", READS)
def test_logging_does_not_change_a_lazy_step(code):
    weights = []
    for logging in (code, ""):
        table = pair()[0]
        weights.append(trained(table, rst.optim.Adam(table.parameters(), lazy=True), logging)[-1])
    assert torch.equal(*weights)


def test_an_edit_of_every_row_warns_at_its_line():
    g = backward(table := pair()[0], 3)
    with pytest.warns(rst.DenseStepWarning, match=r"test_gradient.py:\d+ an edit"):
        g.add_(1)
    assert g is table.weight.grad and g.is_sparse and g.values().min() > -1


def test_kept_references_and_views_follow_the_gradient():
    results = []
    for table in pair():
        g = backward(table, 3)
        data, row, unused = g.data, g[3], g[5]
        backward(table, 3, 5)
        g.mul_(0.25)
        seen = [x.to_dense().clone() for x in (g, data, row, unused)]
        unused.add_(1)
        backward(table, 7)
        results.append([*seen, table.weight.grad.to_dense().clone()])
    assert_close(*results)


@pytest.mark.parametrize(
    "keep",
    [lambda g: g[3], lambda g: g.data, lambda g: g.detach().numpy()],
    ids=["row", "data", "numpy"],
)
def test_a_kept_view_follows_unscaling_and_zeroing(keep):
    results = []
    for table, library in zip(pair(), (rst.optim, torch.optim), strict=True):
        optimizer = library.SGD(table.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(table.weight.device.type)
        scaler.scale(table(torch.tensor([3])).sum()).backward()
        kept = torch.as_tensor(keep(table.weight.grad))
        scaler.step(optimizer)
        unscaled = kept.sum()
        optimizer.zero_grad(set_to_none=False)
        results.append([table.weight.detach(), unscaled, kept.sum()])
    assert_close(*results)


def test_edits_in_an_unknown_order_raise():
    g = backward(pair()[0], 3)
    row, values = g[3], g.values()
    row.zero_(), values.mul_(2)
    with pytest.raises(RuntimeError, match="both"):
        g.sum()


@pytest.mark.parametrize("hook", [lambda g: g / g.abs().max(), lambda g: g.data[3].zero_().any()])
def test_a_tensor_hook_can_do_what_it_would_to_a_dense_gradient(hook):
    results = []
    for table in pair():
        table.weight.register_hook(lambda g: x if (x := hook(g)).ndim else None)
        backward(table, 3, 4)
        results.append(backward(table, 3, 5).to_dense())
    assert_close(*results)


def test_an_assigned_gradient_can_be_edited_and_a_dense_one_warns():
    _optimizer = rst.optim.SGD([w := pair()[0].weight])
    w.grad = torch.ones(20, 2).to_sparse(1)
    w.grad.data.zero_()
    assert w.grad.sum() == 0
    with pytest.warns(rst.DenseStepWarning, match="an edit"):
        w.grad = torch.ones(20, 2) + w.grad


def test_the_methods_of_a_coo_tensor_keep_their_results():
    g = backward(pair()[0], 3, 1, 3)
    g.values().fill_(2)
    assert g.is_sparse and g.is_coalesced() and g.indices().tolist() == [[1, 3]]
    assert (g * 2).is_sparse and g.coalesce().values().sum() == g.sum() == 8
    assert repr(g).startswith("tensor(indices=")


def test_a_wrong_call_raises_and_changes_nothing():
    before = (g := backward(pair()[0], 3)).to_dense()
    for code in ("g[20] = 0", "g.add_(torch.ones(3))", "g.mul_(torch.ones(7, 1))"):
        with pytest.raises((IndexError, RuntimeError)):
            exec(code)
    assert torch.equal(g.to_dense(), before) and len(g.values()) == 1


def test_a_result_without_a_gradient_gives_no_step():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    table = rst.Embedding.from_pretrained(torch.ones(9, 2), freeze=False)
    optimizer = rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=1)
    for rows in (table(torch.tensor([3])), table.weight[torch.tensor([3])]):
        Blocked.apply(rows).sum().backward()
    optimizer.step()
    assert table.weight.grad is None and (table.weight == 1).all()


def test_an_interrupted_backward_pass_leaves_the_old_sum_or_the_new():
    table, sums = rst.Embedding(9, 1), set()
    for moment in range(0, 3000, 11):
        table.zero_grad()
        table(torch.tensor([3])).sum().backward()
        interrupted(table(torch.tensor([3, 4])).sum().backward, moment)
        sums.add(tuple(table.weight.grad.to_dense()[3:5, 0].tolist()))
    assert sums == {(1, 0), (2, 1)}


@pytest.mark.parametrize("change", [lambda m: m.requires_grad_(False), lambda m: m.double()])
def test_a_table_that_changes_before_the_backward_pass_acts_as_pytorchs(change):
    results = []
    for table in pair():
        loss = table(torch.tensor([3])).sum()
        change(table)
        loss.backward()
        results.append(None if (g := table.weight.grad) is None else g.to_dense())
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse invariant")
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_what_trainers_do_at_every_step_needs_no_mirror(name, foreach, monkeypatch):
    options = {"SGD": {"momentum": 0.5, "nesterov": True}}.get(name, {})
    options |= {} if name == "SparseAdam" else {"foreach": foreach}
    w = (table := pair()[0]).weight
    optimizer = getattr(torch.optim, name)([w], maximize=True, **options)
    scaler = torch.amp.GradScaler(w.device.type)
    for step in range(3):
        with monkeypatch.context() as patch:
            patch.setattr(gradient, "Mirror", None)
            scaler.scale(table(torch.tensor([3, step])).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([w], 0.5, foreach=foreach)
            nn.utils.clip_grad_value_([w], 0.1, foreach=foreach)
            w.grad /= 2
            w.grad.data.mul_(0.5).add_(w.grad, alpha=2)
            assert w.grad.norm() > 0 and w.grad.data.pow(2).sum() > 0 and not w.grad.isnan().any()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)


def test_clipping_after_an_overflow_stores_no_more_rows_until_they_are_read():
    (g := backward(table := pair()[0], 3)).values().fill_(torch.nan)
    nn.utils.clip_grad_norm_(table.parameters(), 1.0)
    with internals.subclass_hooks_off():
        assert internals.coo_count(g) == 1
    with pytest.warns(rst.DenseStepWarning):
        assert g.isnan().all()


def test_an_operand_of_another_subclass():
    class Other(torch.Tensor):
        pass

    results = []
    for table in pair():
        g, x = backward(table, 3), torch.zeros(20, 2).as_subclass(Other)
        results.append([g / x, x + g, g.mul_(x + 2).to_dense().clone(), x.add_(g)])
    assert_close(*results, equal_nan=True)
