"""Tests training under `torch.compile` and `torch.fx`, where a lookup is a custom operator."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import is_behind
from tests.support.served import inputs, pair, train

pytestmark = pytest.mark.filterwarnings("error::rowsparse.torch.DenseStepWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "fx"])
def test_one_graph_trains_as_the_dense_twin(backend):
    ours, theirs = pair()
    if backend == "fx":
        compiled = torch.fx.symbolic_trace(ours)
    else:
        compiled = torch.compile(ours, fullgraph=True, backend=backend)
    optimizer = rst.optim.AdamW(ours.parameters(), lr=0.01, eps=1e-3)
    train(compiled, optimizer, range(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        train(compiled, optimizer, range(3, 8))
    assert is_behind(ours.users.weight)
    assert all(p.grad.is_sparse for name, p in ours.named_parameters() if "out" not in name)
    train(theirs, torch.optim.AdamW(theirs.parameters(), lr=0.01, eps=1e-3), range(8))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


def test_the_gradient_of_per_sample_weights():
    ours, theirs = pair()
    ids, weights, *rest = inputs(0)
    weights.requires_grad_()
    models = torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs
    assert_close(*(torch.autograd.grad(m(ids, weights, *rest).sum(), weights) for m in models))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Embedding, {"padding_idx": 2, "scale_grad_by_freq": True}),
        (nn.EmbeddingBag, {"mode": "mean", "padding_idx": 2}),
        (nn.EmbeddingBag, {"mode": "max"}),
    ],
)
def test_gradients_add_up_over_passes_and_reach_a_later_hook(kind, options, backend):
    ours = rst.convert(copy.deepcopy(theirs := kind(9, 3, **options)))
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    _optimizer, ids = rst.optim.SGD(ours.parameters()), torch.tensor([[1, 2, 1], [4, 1, 2]])
    for table, run in ((ours, compiled), (theirs, theirs)):
        run(ids).sin().sum().backward()
        table.weight.grad = None
        for call in (table, run, run):  # The first of these leaves a pending gradient.
            call(ids).sin().sum().backward()
        table.weight.register_hook(lambda g: 3 * g)
        run(ids + 1).sum().backward()
    assert ours.weight.grad.is_coalesced()
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


def test_the_schemas_that_stored_graphs_rely_on():
    batch = "Tensor table, Tensor input, Tensor? offsets, Tensor? weights, str description"
    for name, arguments in {
        "lookup": batch,
        "lookup_gradient": f"Tensor head, {batch}, bool of_weights",
        "sum_gradients": "Tensor table, Tensor[] parts",
    }.items():
        schema = getattr(torch.ops.rowsparse, name).default._schema
        assert str(schema) == f"rowsparse::{name}({arguments}) -> Tensor"


def test_max_norm_in_two_calls_and_a_bad_id():
    module = rst.Embedding.from_pretrained(torch.full((5, 1), 3.0), False, max_norm=1)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    (compiled(torch.tensor([1, 2])) * compiled(torch.tensor([2, 2]))).sum().backward()
    assert module.weight.grad.is_coalesced()
    assert module.weight.grad.to_dense().ravel().tolist() == pytest.approx([0, 1, 3, 0, 0], 1e-3)
    with pytest.raises(IndexError, match="7"):
        compiled(torch.tensor([1, 7]))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_tied_output_layer(backend):
    results = []
    for library in (rst.optim, torch.optim):
        torch.manual_seed(0)
        model = run = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
        model[1].weight = model[0].weight
        if library is rst.optim:
            run = torch.compile(rst.convert(model), fullgraph=True, backend=backend)
        optimizer = library.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            warns = library is rst.optim and not step
            with pytest.warns(rst.DenseStepWarning, match="compiled") if warns else nullcontext():
                run(torch.tensor([step])).sin().sum().backward()
            optimizer.step()
        results.append(model.state_dict())
    assert_close(*results)


def test_inductor_rewrites_around_a_lookup_with_dynamic_shapes():
    table = rst.Embedding(9, 2, padding_idx=0, max_norm=99.0)
    loss = torch.compile(lambda ids: table(ids)[:, 0].sum(), fullgraph=True, dynamic=True)
    for count in (2, 3):
        loss(torch.full((count, 4), count)).backward()
    assert table.weight.grad.values().tolist() == [[2, 2], [3, 3]]


def test_fx_records_a_lookup_of_constant_ids():
    class Positions(nn.Module):
        def forward(self, x):
            return x + self.table(self.ids) + self.both(self.ids[None])

    model = Positions()
    model.table, model.both = (
        rst.Embedding(3, 2),
        rst.EmbeddingCollection([nn.Embedding(3, 1)] * 2, stack=True),
    )
    model.register_buffer("ids", torch.arange(2))
    torch.fx.symbolic_trace(model)(0).sum().backward()
    assert all(p.grad.is_sparse for p in model.parameters())
