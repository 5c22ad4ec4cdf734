"""Says which route each kind of input takes, and that a plain step builds no COO tensor."""

import copy
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.torch.lookup import run
from rowsparse.torch.optim import step
from rowsparse.torch.table.store import store_of

HEIGHT, WIDTH = 40, 5
IDS = torch.tensor([[3, 7, 3], [0, 39, 7], [7, 7, 1], [2, 0, 5]])
OFFSETS = torch.tensor([0, 0, 5, 6])

rows = partial(nn.Embedding, HEIGHT, WIDTH)
bags = partial(nn.EmbeddingBag, HEIGHT, WIDTH, mode="sum")


class Route(NamedTuple):
    lookup: str  # "native" for one call, or "stages"
    gradient: str  # the class of the pending part, or "COO"
    update: str  # "kept" if the last step's checks are only renewed, or "checked"


FUSED, STAGED = Route("native", "Unsummed", "kept"), Route("stages", "Unsummed", "kept")
SUMMED, OBSERVED = Route("stages", "Summed", "kept"), Route("native", "COO", "kept")


def collection(stack):
    tables = [rows(), bags(padding_idx=7), nn.EmbeddingBag(HEIGHT, 2, mode="mean")]
    return rst.EmbeddingCollection(tables, stack=stack)


def hooked():
    (table := rows()).weight.register_hook(lambda g: None)
    return table


def weights(learns=False):
    return torch.linspace(-1, 1, IDS.numel()).view(IDS.shape).requires_grad_(learns)


CASES = {
    "rows": (rows, [IDS], FUSED),
    "one id": (rows, [IDS[0, 0]], FUSED),
    "a column of int32": (rows, [IDS.int()[:, 1]], FUSED),
    "padding": (partial(rows, padding_idx=7), [IDS], FUSED),
    "sums": (bags, [IDS], FUSED),
    "ragged means with padding": (
        partial(bags, mode="mean", padding_idx=7),
        [IDS.ravel(), OFFSETS],
        FUSED,
    ),
    "weights": (bags, [IDS, None, weights()], FUSED),
    **{
        str(dtype): (partial(bags, dtype=dtype), [IDS], FUSED)
        for dtype in (torch.float16, torch.bfloat16, torch.float64)
    },
    "a collection of two widths": (partial(collection, False), [IDS], FUSED),
    "stacks": (partial(collection, True), [IDS], FUSED),
    "weights that learn": (bags, [IDS, None, weights(learns=True)], STAGED),
    "max_norm": (partial(rows, max_norm=1.0), [IDS], STAGED),
    "ids of int16": (rows, [IDS.short()], STAGED),
    "maxima": (partial(bags, mode="max"), [IDS], SUMMED),
    "scale_grad_by_freq": (partial(rows, scale_grad_by_freq=True), [IDS], SUMMED),
    "rows of over 4,096 values": (
        partial(nn.Embedding, HEIGHT, 4097),
        [IDS],
        SUMMED._replace(update="checked"),
    ),
    "a tensor hook": (hooked, [IDS], OBSERVED),
}


@pytest.fixture
def calls(monkeypatch):
    """Count the COO tensors that are built, the lookups by stages, and the updates checked."""
    seen = Counter()

    def count(owner, name, key):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.update([key]) or original(*a, **k))

    count(torch, "sparse_coo_tensor", "COO")
    count(run, "_by_stages", "stages")
    count(step, "Update", "checked")
    return seen


def route_of(model, arguments, calls, rule=rst.optim.AdamW, clips=False):
    optimizer = rule(model.parameters(), lr=0.01)
    for _ in range(5):
        built = calls["COO"]
        calls.clear()
        calls["COO"] = built
        optimizer.zero_grad()
        model(*arguments).sin().sum().backward()
        if clips:
            rst.clip_grad_norm_(model.parameters(), 0.01)
        (kind,) = {type(*store_of(p).gradient_parts or [None]).__name__ for p in model.parameters()}
        optimizer.step()
    return Route(
        "stages" if calls["stages"] else "native",
        "COO" if calls["COO"] else kind,
        "checked" if calls["checked"] else "kept",
    )


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_input_takes_its_route(name, clips, calls):
    make, arguments, expected = CASES[name]
    assert route_of(rst.convert(make()), arguments, calls, clips=clips) == expected


@pytest.mark.parametrize(
    "rule", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "RowwiseAdam", "SparseAdam"]
)
@pytest.mark.parametrize("is_small", [False, pytest.param(True, marks=pytest.mark.usual_sizes)])
def test_the_optimizers_sum_inside_their_update(rule, is_small, calls):
    assert route_of(rst.convert(rows()), [IDS], calls, getattr(rst.optim, rule)) == FUSED


@pytest.mark.parametrize("rule", ["RMSprop", "Lamb", "Lars"])
@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_no_optimizer_needs_a_coo_tensor(rule, calls):
    assert route_of(rst.convert(rows()), [IDS], calls, getattr(rst.optim, rule))[:2] == FUSED[:2]


def test_keys_leave_their_gradient_unsummed(calls):
    assert route_of(rst.DynamicEmbeddingBag(WIDTH), [IDS], calls)[1:] == FUSED[1:]


def test_a_shard_leaves_its_gradient_unsummed(calls, one_rank):
    assert (
        route_of(rst.distributed.shard(rst.convert(nn.Sequential(bags()))), [IDS], calls) == STAGED
    )


@pytest.mark.both_backends
def test_accumulation_builds_no_coo_tensor_on_either_backend(calls):
    theirs = bags()
    ours = rst.convert(copy.deepcopy(theirs))
    for model, library in ((theirs, torch.optim), (ours, rst.optim)):
        optimizer = library.Adagrad(model.parameters(), eps=0.1)
        calls.clear()
        for passes in (1, 2, 9):
            optimizer.zero_grad()
            for k in range(passes):
                model((IDS + k) % HEIGHT).sin().sum().backward()
            optimizer.step()
    assert not calls["COO"]
    torch.testing.assert_close(ours.weight, theirs.weight)
