"""Tests `Embedding` and `EmbeddingBag` against PyTorch's dense modules."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from tests.support.embeddings import backward, table
from tests.support.memory import peak_bytes
from tests.support.processes import output_of, start_python
from tests.support.twins import distance, twins


def compare(ours, theirs, *args, weights=None):
    ours.load_state_dict(theirs.state_dict())
    found = []
    for module in (ours, theirs.cpu()):  # On CUDA, some of PyTorch's options fail without ids.
        device = module.weight.device
        extra = [] if weights is None else [weights.to(device, copy=True).requires_grad_()]
        out = module(*(x if x is None else x.to(device) for x in args), *extra)
        out *= torch.arange(out.numel(), device=device).reshape(out.shape).cos()
        out.sum().backward()
        found.append([out, module.weight, module.weight.grad.to_dense(), *(w.grad for w in extra)])
    assert_close(*found, check_device=False)
    g = ours.weight.grad
    assert g.is_coalesced()
    assert g.indices()[0].tolist() == sorted(set(args[0].flatten().tolist()) - {ours.padding_idx})


@pytest.mark.parametrize("shape", [(), (0,), (30,), (2, 3, 4)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": -8},
        {"max_norm": 1.5, "padding_idx": 1},
        {"max_norm": 2.0, "norm_type": 1},
        {"scale_grad_by_freq": True, "padding_idx": 0},
    ],
    ids=str,
)
def test_embedding(shape, options):
    torch.manual_seed(0)
    modules = (kind(9, 5, **options) for kind in (rst.Embedding, nn.Embedding))
    compare(*modules, torch.randint(9, shape, dtype=torch.int32))


@pytest.mark.parametrize("form", ["offsets", "closed", "matrix"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"max_norm": 1.5}], ids=str)
def test_embedding_bag(form, mode, options):
    torch.manual_seed(0)
    ids = torch.cat([torch.tensor([2, 2]), torch.randint(9, (22,))])
    args = {
        "offsets": (ids, torch.tensor([0, 2, 2, 9, 24])),
        "closed": (ids, torch.tensor([0, 2, 2, 9, 24])),
        "matrix": (ids.reshape(2, 12).T, None),
    }[form]
    options = {**options, "mode": mode.replace("weighted", "sum")}
    modules = (
        kind(9, 5, include_last_offset=form == "closed", **options)
        for kind in (rst.EmbeddingBag, nn.EmbeddingBag)
    )
    compare(*modules, *args, weights=torch.randn(args[0].shape) if mode == "weighted" else None)


def test_bags_scale_by_frequency():
    bags = rst.EmbeddingBag(3, 1, mode="sum", scale_grad_by_freq=True)
    (bags(torch.tensor([[0, 0], [0, 2]])) * torch.tensor([[1.0], [4.0]])).sum().backward()
    assert bags.weight.grad.to_dense().flatten().tolist() == [2, 0, 4]


def test_nested_input():
    ids = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3])], layout=torch.jagged)
    ours, theirs = twins(nn.ModuleList([nn.EmbeddingBag(5, 2), nn.Embedding(5, 2)]))
    assert_close(ours[0](ids), theirs[0](ids))
    assert_close(ours[1](ids).values(), theirs[1](ids).values())


def test_from_pretrained_shares_and_freezes():
    table, weights = torch.randn(5, 2), torch.ones(1, 2, requires_grad=True)
    module = rst.EmbeddingBag.from_pretrained(table, mode="sum")
    module(torch.tensor([[1, 3]]), per_sample_weights=weights).sum().backward()
    assert module.weight.data_ptr() == table.data_ptr()
    assert module.weight.grad is None
    assert_close(weights.grad[0], table[[1, 3]].sum(1))
    assert type(rst.Embedding.from_pretrained(table)) is rst.Embedding


@pytest.mark.parametrize("bad", [5, -1, 2**40])
@pytest.mark.parametrize("kind", [rst.Embedding, rst.EmbeddingBag])
def test_an_id_out_of_range_changes_nothing(kind, bad):
    module = kind(5, 2, max_norm=0.01)
    before = module.weight.clone()
    with pytest.raises(IndexError, match=str(bad)):
        module(torch.tensor([[0, bad]]))
    assert torch.equal(module.weight, before)


def test_bad_input_is_named():
    bags, ids = rst.EmbeddingBag(5, 2), torch.tensor([1, 2])
    for args, message in [
        ((ids,), "offsets is needed"),
        ((ids, torch.tensor([1])), "start at 0"),
        ((ids, torch.tensor([0, 3])), "offsets"),
        ((ids[None], ids), "must be None"),
        ((ids[None].float(),), "integers"),
        (([[1]],), "tensor"),
        ((ids[None], None, torch.ones(3)), "shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            bags(*args)


def test_ids_may_be_reused_before_the_backward_pass():
    module, ids = rst.Embedding(9, 1), torch.tensor([1, 2])
    loss = module(ids).sum()
    ids += 5
    loss.backward()
    ids.zero_()
    assert module.weight.grad.indices().tolist() == [[1, 2]]


def test_second_derivatives_are_refused_not_dropped():
    module = rst.Embedding(3, 1)
    with pytest.raises(RuntimeError, match=r"rs\.embedding"):
        torch.autograd.grad(
            module(torch.tensor([1])).square().sum(), module.weight, create_graph=True
        )


def test_a_step_allocates_nothing_the_size_of_the_table():
    module, ids = rst.EmbeddingBag(500_000, 16), torch.randint(500_000, (64, 4))
    optimizer = rst.optim.Adagrad(module.parameters())

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            module(ids).sum().backward()
        rst.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()

    assert peak_bytes(step) < 500_000
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 500_000


def test_thread_counts_change_no_bit():
    results, before = [], torch.get_num_threads()
    for count, ours in itertools.product((1, 2), (1, 3)):
        torch.set_num_threads(count)
        rs.set_num_threads(ours)
        torch.manual_seed(0)
        module = rst.EmbeddingBag(5000, 64)
        module(torch.randint(5000, (1000, 20))).square().sum().backward()
        rst.optim.Adagrad(module.parameters()).step()
        results.append(module)
    torch.set_num_threads(before)
    assert all(distance(module, results[0]) == 0 for module in results)


def test_forked_workers_can_look_up():
    code = """
        import torch, rowsparse.torch as rst
        module = rst.EmbeddingBag(5000, 64).requires_grad_(False)
        ids = torch.randint(5000, (1000, 20))
        expected = module(ids)
        loader = torch.utils.data.DataLoader(
            [ids] * 2, None, num_workers=2, collate_fn=module, multiprocessing_context="fork"
        )
        import rowsparse as rs
        torch.set_num_threads(1)
        print([torch.equal(out, expected) for out in loader], rs.get_num_threads())
    """
    assert output_of(start_python(code)) == "[True, True] 1"


def test_accumulation_stores_each_row_once():
    module, batches = table(500), torch.randint(500, (8, 300))
    for ids in batches:
        module(ids).sum().backward()
    assert torch.equal(module.weight.grad.indices()[0], batches.unique())
    module = table()
    backward(module, [(0, 3)])
    backward(module, [(0, 4)])
    rst.optim.Adagrad(module.parameters(), lr=1).step()
    assert module.weight[0] == -1
    module.zero_grad(set_to_none=False)
    backward(module, [(1, 4), (0, 0)])
    assert module.weight.grad.values().tolist() == [[0], [4]]
