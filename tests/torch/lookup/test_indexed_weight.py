"""Tests the tables that are read without our modules: indexed weights and bare parameters."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch import internals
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


@pytest.mark.parametrize("is_copy", [False, True])
def test_the_gradient_is_dense_wherever_another_optimizer_reads_it(is_copy):
    _ours = rst.optim.Adam([p := rst.convert(bare())])
    other = torch.optim.Adam([p])
    other = copy.copy(other) if is_copy else other
    gc.collect()
    p[IDS].sum().backward()
    assert type(other.param_groups[0]["params"][0].grad) is torch.Tensor and not p.grad.is_sparse


def test_a_wrapper_that_shares_our_optimizers_groups_leaves_the_gradient_sparse():
    ours = rst.optim.Adam([p := rst.convert(bare())])
    _wrapper = torch.optim.Optimizer(ours.param_groups, {})
    p[IDS].sum().backward()
    assert p.grad.is_sparse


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


@pytest.mark.parametrize("read", ROW_READS)
def test_a_plain_step_builds_no_coo_tensor(read, monkeypatch):
    ours, theirs = rst.convert(bare()), bare()
    with monkeypatch.context() as patch:
        if ours.is_cpu:
            patch.setattr(internals, "coo_tensor", None)
        _optimizer = train(lambda ids: ROW_READS[read](ours, ids), [ours], rst.optim)
    train(lambda ids: ROW_READS[read](theirs, ids), [theirs], torch.optim)
    assert_close(ours.grad.to_dense(), theirs.grad, rtol=1e-6, atol=1e-6)


CALLS = [
    "w[ids[:0]]",
    "w[ids.int() - 4]",
    "w[ids - 24]",
    "w[ids[0]]",
    "w[ids, ..., None]",
    "w[ids, ids % 2]",
    "w[(ids[0], ids[1]),]",
    "w[ids.float()]",
    "w[ids.short()]",
    "w[torch.arange(20) < 3]",
    "w[ids].mul_(2)",
    "w.index_select(0, ids - 4)",
    "w.index_select(0, ids[None])",
    "w.index_select(-1, ids % 2)",
    "w.index_select(axis=1, index=ids % 2)",
    "F.embedding(ids[0], w)",
    "F.embedding(ids - 4, w)",
    "F.embedding(ids, w, 20)",
    "F.embedding(ids, w, scale_grad_by_freq=True)",
    "torch.embedding(w, ids, 5)",
    "torch.embedding(w, ids, -15)",
    "F.embedding_bag(ids, w)",
    "F.embedding_bag(ids[None, None], w)",
    "F.embedding_bag(ids[None], w, mode='max')",
    "F.embedding_bag(ids[None], w, mode='other')",
    "F.embedding_bag(ids[None], w, padding_idx=-15).mul_(2)",
    "F.embedding_bag(ids[None], w, include_last_offset=True)",
    "F.embedding_bag(ids, w, starts)",
    "F.embedding_bag(ids, w, starts.int(), include_last_offset=True)",
    "F.embedding_bag(ids, w, starts.short())",
    "F.embedding_bag(ids, w, starts[1:])",
    "F.embedding_bag(ids[:0], w, starts[:1])",
    "F.embedding_bag(ids, w, starts, per_sample_weights=ids.double())",
    "F.embedding_bag(ids, w, starts, mode='sum', per_sample_weights=ids.double())",
    "F.embedding_bag(ids, w, starts, mode='sum', per_sample_weights=ids.float())",
]


@pytest.mark.parametrize("shape", [(20, 2), (20,), (20, 2, 3)])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_results_gradients_and_errors_are_pytorchs(shape, is_hooked):
    def outcome(call, w):
        names = {"w": w, "ids": IDS, "starts": torch.tensor([0, 1, 1, 3]), "F": F, "torch": torch}
        try:
            out = eval(call, names)
        except Exception as error:
            return type(error)
        out.sin().sum().backward()
        return out.detach().clone(), w.grad.to_dense().clone()

    if not IDS.is_cpu:
        pytest.skip("PyTorch answers a bad id by ending the use of the device")
    weights = rst.convert(bare(shape)), bare(shape)
    optimizers = [
        library.SGD([w], lr=0.1, momentum=0.5)
        for library, w in zip((rst.optim, torch.optim), weights, strict=True)
    ]
    if is_hooked:
        weights[0].register_hook(lambda g: g + 0 * g.exp())
    for call in 2 * CALLS:
        ours, theirs = (outcome(call, w) for w in weights)
        if isinstance(ours, type) or isinstance(theirs, type):
            assert ours is theirs, call
        else:
            assert_close(ours, theirs, msg=call)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(20, 2), (20,), (20, 2, 3)])
def test_a_second_derivative(shape):
    _optimizer, theirs = rst.optim.SGD([ours := rst.convert(bare(shape))]), bare(shape)
    for p in (ours, theirs):
        (g,) = torch.autograd.grad(p[IDS - 4].sin().sum(), p, create_graph=True)
        g.square().sum().backward()
    assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.parametrize("indexes_first", [False, True])
def test_a_hook_that_comes_after_a_module_and_indexing_have_read(indexes_first):
    ours = rst.convert(copy.deepcopy(theirs := nn.Embedding(20, 2)))
    _optimizer, seen = rst.optim.SGD(ours.parameters()), []
    for table in (ours, theirs):
        reads = [table, table.weight.__getitem__][:: -1 if indexes_first else 1]
        loss = (reads[0](IDS) * reads[1](IDS + 2)).sum()
        table.weight.register_hook(seen.append)
        loss.backward()
    assert_close(*seen)


def test_ids_that_change_before_the_backward_pass():
    _optimizer, ids = rst.optim.SGD([p := rst.convert(bare())]), torch.tensor([3, 5, 3])
    loss = p[ids].sum()
    ids.zero_()
    if p.is_cpu:
        with pytest.raises(RuntimeError, match="inplace"):
            torch.autograd.grad(loss, p, retain_graph=True)
    else:  # A GPU's ids are copied, since it cannot tell whether any counts from the end.
        (g,) = torch.autograd.grad(loss, p, retain_graph=True)
        assert g.reshape(len(p), -1).any(1).nonzero().ravel().tolist() == [3, 5]
    loss.backward()
    assert p.grad.indices().tolist() == [[3, 5]]


def test_only_a_gradient_with_a_part_from_indexing_is_dense_for_another_optimizer():
    table = rst.Embedding(20, 2)
    ours, other = rst.optim.SGD(table.parameters()), torch.optim.SGD(table.parameters())
    index = table.weight.__getitem__
    for reads in ([index], [table], [index, table], [table, table], [table, index]):
        ours.zero_grad()
        for read in reads:
            read(IDS).sum().backward()
        other.step()
        assert table.weight.grad.is_sparse == (index not in reads)


def test_the_gradient_is_dense_once_our_optimizer_is_gone():
    optimizer = train((p := rst.convert(bare())).__getitem__, [p], rst.optim)
    optimizer.zero_grad()
    loss = p[IDS].sum()
    del optimizer
    gc.collect()
    loss.backward()
    assert not p.grad.is_sparse


def test_what_cannot_be_a_table():
    with pytest.raises(ValueError, match="dimension"):
        rst.convert(nn.Parameter(torch.ones(())))
    with pytest.raises(TypeError, match="floating-point"):
        rst.convert(nn.Parameter(torch.ones(3).long(), False))
    with pytest.warns(UserWarning, match="found no"):
        rst.convert(nn.Linear(2, 2))
