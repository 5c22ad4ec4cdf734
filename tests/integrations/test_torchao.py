"""Tests that torchao quantizes a trained table as it does the dense twin."""

import copy

import pytest
import torch
from torch import nn

import rowsparse.torch as rst

quantization = pytest.importorskip("torchao.quantization")


@pytest.mark.parametrize("reverted", [False, True])
def test_a_table_with_pending_steps_quantizes_as_its_twin(reverted):
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Embedding(50, 32))
    ours = rst.convert(copy.deepcopy(twin))
    batches = torch.randint(50, (10, 4))
    for model, optimizer_class in ((twin, torch.optim.SGD), (ours, rst.optim.SGD)):
        optimizer = optimizer_class(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        for ids in batches:
            optimizer.zero_grad()
            model(ids).square().sum().backward()
            optimizer.step()
    trained = twin[0].weight.detach().clone()
    if reverted:
        ours = rst.revert(ours)
    config = quantization.IntxWeightOnlyConfig(torch.int8, granularity=quantization.PerAxis(0))
    for model in (twin, ours):
        quantization.quantize_(model, config, lambda module, _: isinstance(module, nn.Embedding))

    ids = torch.arange(50)
    assert not torch.equal(twin(ids), trained)
    # A row's largest element lies halfway between two levels, so it may round to either.
    level = trained.abs().amax(1, keepdim=True) / 127
    assert ((ours(ids) - twin(ids)).abs() <= level).all()
