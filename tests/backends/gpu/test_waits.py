"""Counts the waits that PyTorch itself sees on a card, which include those inside its operators."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.backends.gpu import host
from tests.support.staging import free_interpreter_views
from tests.support.twins import distance, twins

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _needs_a_card_or_its_rehearsal(device, pytestconfig):
    if device.type != "cuda" and not pytestconfig.pluginmanager.hasplugin("tests.gpu_run"):
        pytest.skip("needs a GPU")


@contextlib.contextmanager
def waits(count, device):
    """Check how often a block waits. In the interpreter only our own reads can be counted."""
    if device.type != "cuda":
        with mock.patch.object(host, "read", side_effect=host.read) as read:
            yield
        assert read.call_count == count
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    lines = [f"{w.filename}:{w.lineno}" for w in caught if "a synchronizing" in str(w.message)]
    assert len(lines) == count, "\n".join(["the block waited at:", *lines])


def checked_after_the_first(step, count, device):
    """Return `waits`, except for the first step, which makes state and uploads constants."""
    return waits(count, device) if step else contextlib.nullcontext()


def test_a_wait_is_seen(device):
    x = torch.ones(2, device=device)
    with waits(1, device):
        assert host.read(x + 1) == [2, 2]


def test_the_step_of_200_dense_parameters_does_not_wait(device):
    parameters = nn.ParameterList(torch.randn(1 + k % 5, 4, device=device) for k in range(200))
    models = copy.deepcopy(parameters), parameters
    ours, theirs = rst.optim.AdamW(models[0]), torch.optim.AdamW(models[1])
    for step in range(2):
        for a, b in zip(*models, strict=True):
            a.grad = b.grad = torch.randn_like(b)
        with checked_after_the_first(step, 0, device):
            ours.step()
        theirs.step()
    assert distance(*models) < 1e-5


@pytest.mark.parametrize(
    ("name", "options", "tables", "steps"),
    [
        ("Adagrad", {}, 26, 2),
        ("AdamW", {"eps": 1e-12}, 26, 2),
        ("AdamW", {"eps": 1e-12}, 1, 18),  # A closed form's sweep comes every 16 steps.
        ("Adam", {"weight_decay": 0.1, "eps": 1e-3}, 1, 4),
    ],
)
def test_tables_wait_only_in_their_lookups(name, options, tables, steps, device):
    ours, theirs = twins(nn.ModuleList(nn.Embedding(300, 4, device=device) for _ in range(tables)))
    optimizer = getattr(rst.optim, name)(ours.parameters(), **options)
    reference = getattr(torch.optim, name)(theirs.parameters(), **options)
    for step in range(steps):
        ids = torch.tensor([step, 7, 7], device=device)
        with checked_after_the_first(step, tables, device):
            loss = sum(table(ids).sin().sum() for table in ours)
        with checked_after_the_first(step, 0, device):
            loss.backward()
            rst.clip_grad_norm_(ours.parameters(), 1.0)
            free_interpreter_views()
            optimizer.step()
            optimizer.zero_grad()
        sum(table(ids).sin().sum() for table in theirs).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
        reference.zero_grad()
    assert distance(ours, theirs) < 1e-5


def rows_of_one_width(step, device):
    """Return a collection's arguments, and those of each of its 26 tables."""
    ids = (torch.arange(52, device=device).view(2, 26) + step) % 9
    return (ids,), [(x,) for x in ids.T]


def bags_with_offsets(step, device):
    lengths = (torch.arange(52, device=device).view(26, 2) + step) % 3
    ids = (torch.arange(int(lengths.sum()), device=device) * 5 + step) % 9
    offsets = nn.functional.pad(lengths.ravel().cumsum(0), (1, 0))
    apart = zip(ids.split(lengths.sum(1).tolist()), lengths.cumsum(1) - lengths, strict=True)
    return (ids, offsets), list(apart)


@pytest.mark.parametrize(("name", "options"), [("Adagrad", {"eps": 1e-3}), ("AdamW", {})])
@pytest.mark.parametrize("batch", [rows_of_one_width, bags_with_offsets])
def test_the_step_of_a_collection_waits_once(batch, name, options, device):
    torch.manual_seed(0)
    theirs = nn.ModuleList(
        nn.Embedding(9, 4) if batch is rows_of_one_width else nn.EmbeddingBag(9, 1 + k % 4)
        for k in range(26)
    ).to(device)
    ours = rst.EmbeddingCollection(copy.deepcopy(theirs), stack=True)
    optimizer = getattr(rst.optim, name)(ours.parameters(), **options)
    reference = getattr(torch.optim, name)(theirs.parameters(), **options)
    for step in range(3):
        together, apart = batch(step, device)
        with checked_after_the_first(step, 1, device):
            optimizer.zero_grad()
            ours(*together).sin().sum().backward()
            free_interpreter_views()
            optimizer.step()
        reference.zero_grad()
        sum(table(*x).sin().sum() for table, x in zip(theirs, apart, strict=True)).backward()
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)
