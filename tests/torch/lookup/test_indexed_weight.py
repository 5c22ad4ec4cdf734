"""Tests the tables that are read without our modules: indexed weights and bare parameters."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import is_behind
from tests.support.idioms import ROW_READS

IDS = torch.tensor([3, 5, 3])


def bare(shape=(20, 2)):
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    return nn.Parameter(torch.randn(shape, generator=generator).double())


def train(read, parameters, library):
    optimizer = library.AdamW(parameters, lr=0.1, weight_decay=0.2, eps=1e-12)
    for step in range(4):
        optimizer.zero_grad()
        (read(IDS + step).sin().sum() + read(IDS[:2]).sum()).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("read", "shape"), [*((x, (20, 2)) for x in ROW_READS), ("index", (20,)), ("index", (20, 2, 3))]
)
def test_a_read_of_rows_is_sparse_under_our_optimizer(read, shape):
    ours, theirs = rst.convert(bare(shape)), bare(shape)
    for p, library in ((ours, rst.optim), (theirs, torch.optim)):
        train(lambda ids, p=p: ROW_READS[read](p, ids), [p], library)
    assert ours.grad.is_sparse and is_behind(ours)
    assert_close(ours.detach(), theirs.detach(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("ours_is_alive", [False, True])
def test_the_gradient_is_dense_under_another_optimizer(ours_is_alive):
    ours, theirs = rst.convert(bare()), bare()
    _unused = rst.optim.Adam([ours]) if ours_is_alive else None
    for p in (ours, theirs):
        train(p.__getitem__, [p], torch.optim)
    assert not ours.grad.is_sparse and torch.equal(ours, theirs)


def test_an_optimizer_that_makes_its_own_gradient_gets_a_dense_one():
    class FromLoss(torch.optim.Optimizer):
        def step(self, loss):
            loss.backward()
            return self.param_groups[0]["params"][0].grad.layout

    _ours = rst.optim.Adam([p := rst.convert(bare())])
    assert FromLoss([p], {}).step(p[IDS].sum()) is torch.strided


def test_a_wrapper_around_our_optimizer_leaves_the_gradient_sparse():
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            ours.step()

    ours = rst.optim.Adam([p := rst.convert(bare())])
    p[IDS].sum().backward()
    Wrapper([p], {}).step()
    assert p.grad.is_sparse and ours.state[p]["step"] == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["grad", "create_graph", "hook", "compile", "ddp", "make_fx"])
def test_code_that_would_see_the_gradient_gets_a_dense_one(case, request):
    model = nn.Module()
    p = model.p = rst.convert(bare())
    _optimizer, seen = rst.optim.SGD([p]), []
    model.forward = loss = lambda ids: p[ids].square().sum()
    if case == "hook":
        p.register_hook(seen.append)
    elif case == "compile":
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    elif case == "make_fx":
        loss = make_fx(loss)(IDS)
    elif case == "ddp":
        request.getfixturevalue("one_rank")
        loss = nn.parallel.DistributedDataParallel(model)
    if case == "grad":
        seen += torch.autograd.grad(loss(IDS), p)
    else:
        loss(IDS).backward(create_graph=case == "create_graph")
        seen.append(p.grad)
    expected = torch.zeros_like(p).index_add(0, IDS, 2 * p.detach()[IDS])
    for g in seen:
        assert_close(g, expected)
    del loss  # PyTorch can hang if its wrapper is the last to hold a group.


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize("library", [rst.optim, torch.optim])
def test_a_subclass_with_its_own_forward(library):
    ours = copy.deepcopy(theirs := Scaled(20, 2, padding_idx=5).double())
    train(rst.convert(ours), ours.parameters(), library)
    train(theirs, theirs.parameters(), torch.optim)
    assert type(ours) is Scaled and ours.weight.grad.is_sparse == (library is rst.optim)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-6)
    assert type(rst.revert(ours).weight) is nn.Parameter


@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_an_optimizer_that_was_built_before_the_conversion():
    optimizer = rst.optim.Adam((table := Scaled(20, 2)).parameters())
    rst.convert(table)
    for _ in range(2):
        optimizer.zero_grad()
        table(IDS).sum().backward()
        optimizer.step()
    assert table.weight.grad.is_sparse


def test_an_id_out_of_range_raises():
    _optimizer = rst.optim.SGD([p := rst.convert(bare())])
    for read in ROW_READS.values():
        with pytest.raises((IndexError, RuntimeError)):
            read(p, torch.tensor([1, 40]))


def test_what_cannot_be_a_table():
    with pytest.raises(ValueError, match="dimension"):
        rst.convert(nn.Parameter(torch.ones(())))
    with pytest.raises(TypeError, match="floating-point"):
        rst.convert(nn.Parameter(torch.ones(3).long(), False))
    with pytest.warns(UserWarning, match="found no"):
        rst.convert(nn.Linear(2, 2))
