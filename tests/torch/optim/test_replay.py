"""Tests the settings whose missed steps have no closed form, against dense PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.table.store import store_of
from tests.support.embeddings import is_behind
from tests.support.twins import REPLAYED, twins


def run(module, optimizer, steps):
    """Train on ids with gaps of every length, under a changing rate and betas."""
    for step in steps:
        rng, group = np.random.default_rng(step), optimizer.param_groups[0]
        group["lr"] = 0.01 * rng.random()
        if "betas" in group:
            group["betas"] = group["betas"][0], rng.choice([0.95, 0.99])
        ids = torch.tensor((len(module.weight) * rng.random(rng.integers(4)) ** 4).astype(int))
        optimizer.zero_grad()
        module(ids).sub(1).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(("name", "options"), REPLAYED)
@pytest.mark.parametrize("width", [1, 5, 37])
def test_replay_is_exact_and_resumes_in_both_libraries(name, options, width):
    torch.manual_seed(0)
    ours, theirs = twins(nn.Embedding(300, width, dtype=torch.float64))
    optimizer = getattr(rst.optim, name)(ours.parameters(), **options)
    run(ours, optimizer, range(150))
    assert is_behind(ours.weight)
    saved = copy.deepcopy((ours.state_dict(), optimizer.state_dict()))
    run(theirs, reference := getattr(torch.optim, name)(theirs.parameters(), **options), range(180))
    for model, library in zip(twins(copy.deepcopy(theirs)), (rst.optim, torch.optim), strict=True):
        resumed = getattr(library, name)(model.parameters(), **options)
        model.load_state_dict(saved[0])
        resumed.load_state_dict(copy.deepcopy(saved[1]))
        run(model, resumed, range(150, 180))
        assert_close(model.weight, theirs.weight, rtol=1e-9, atol=1e-10)
        for key, x in reference.state[theirs.weight].items():
            found = resumed.state[model.weight][key]
            assert_close(found.cpu(), x.cpu(), rtol=1e-8, atol=1e-10, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["Adam", "RowwiseAdagrad"])
def test_replay_equals_our_own_dense_steps(dtype, name):
    torch.manual_seed(0)
    ours, theirs = twins(nn.Embedding(300, 8, dtype=dtype))
    for model in (ours, theirs):
        optimizer = getattr(rst.optim, name)(model.parameters(), weight_decay=0.01)
        for step in range(100):
            optimizer.zero_grad()
            model(torch.tensor([step])).sum().backward()
            optimizer.step()
    assert_close(ours.weight, theirs.weight)


def test_the_history_does_not_grow_and_subnormals_work_afterwards():
    module = rst.Embedding(300, 2)
    optimizer, sizes = rst.optim.Adam(module.parameters(), weight_decay=0.1), set()
    for first in (0, 200):
        run(module, optimizer, range(first, first + 200))
        sizes.add(store_of(module.weight).history.ring._numbers.shape)
    assert len(sizes) == 1
    assert np.float32(1e-38) / 10 > 0
