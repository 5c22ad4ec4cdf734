"""Tests that hooks on a table's gradient, and kept references to it, act as for a dense one."""

import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.small_pair import backward, pair

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


MASK = torch.arange(20, device="cpu")[:, None] % 2 == 0
HOOKS = {
    "masked_fill": lambda g: g.masked_fill(MASK.to(g.device), 0),
    "where": lambda g: torch.where(MASK.to(g.device), g, 1.0),
    "constant": lambda g: torch.ones(20, 2),
    "view": lambda g: g.view(-1).view(20, 2),
    "edited copy": lambda g: (copy := g.clone(), copy[5].add_(1))[0],
}


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("route", ["backward", "grad", "create_graph", "compile", "node"])
def test_a_hook_may_return_a_dense_gradient(name, route):
    results = []
    for table, library in zip(pair(), (rst.optim, torch.optim), strict=True):
        w, optimizer = table.weight, library.SGD(table.parameters(), lr=0.5)
        if route == "node":
            node = torch.autograd.graph.get_gradient_edge(w).node
            handles = [node.register_prehook(lambda gs: (HOOKS[name](gs[0]),)) for _ in range(2)]
        else:
            handles = [w.register_hook(HOOKS[name]) for _ in range(2)]
        look_up = torch.compile(table, backend="aot_eager") if route == "compile" else table
        seen = []
        for _ in range(3):
            loss = look_up(torch.tensor([3, 4, 4])).sum()
            if route == "grad":
                seen.append(torch.autograd.grad(loss, w)[0].to_dense())
            else:
                loss.backward(create_graph=route == "create_graph")
            if handles:
                handles.pop().remove()
        optimizer.step()
        results.append([*seen, w.detach()])
    assert_close(*results)


@pytest.mark.parametrize("method", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("found", ["before the optimizer", "before", "after", "by walking"])
@pytest.mark.parametrize("read", ["module", "twice", "index"])
@pytest.mark.parametrize("library", [rst.optim, torch.optim])
def test_a_hook_on_the_weights_node_gets_the_gradient(method, found, read, library):
    def seen_by_hook(table, library):
        w, ids, seen, nodes = table.weight, torch.tensor([3, 4]), [], []

        def hook_if(moment, loss=None):
            if moment == found and not nodes:
                node = loss.grad_fn if loss else torch.autograd.graph.get_gradient_edge(w).node
                while node.next_functions:
                    node = next(x for x, _ in node.next_functions if x is not None)
                getattr(node, method)(lambda *given: seen.append(given[-1][0].to_dense().clone()))
                nodes.append(node)

        hook_if("before the optimizer")
        optimizer = library.SGD([w], lr=0.5, momentum=0.5)
        for step in range(4):
            optimizer.zero_grad()
            step and hook_if("before")
            rows = w[ids] if read == "index" else table(ids)
            loss = (rows * table(ids + 1) if read == "twice" else rows).sin().sum()
            step and (hook_if("after"), hook_if("by walking", loss))
            loss.backward()
            optimizer.step()
        return seen, w.detach()

    ours, theirs = pair()
    assert_close(seen_by_hook(ours, library), seen_by_hook(theirs, torch.optim))


@pytest.mark.parametrize("has_dense_use", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        "w.grad.data = x",
        "g.data = x",
        "w.grad.data = x; x.mul_(2)",
        "g.data = x; w.grad[3] = 0",
        "w.grad.data = x; w.grad = g; g.mul_(2)",
        "g.data = x[:1].expand(20, 2)",
    ],
)
def test_a_kept_reference_follows_new_data(code, has_dense_use):
    results = []
    for table, library in zip(pair(), (rst.optim, torch.optim), strict=True):
        w, x = table.weight, torch.arange(40.0).view(20, 2)
        optimizer, alias = library.SGD([w], lr=0.5), (g := backward(table, 3)).data
        if has_dense_use:
            w.sum().backward()
        exec(code, {"w": w, "g": g, "x": x})
        optimizer.step()
        results.append([y.detach().to_dense() for y in (g, alias, x, w.grad, w)])
    assert_close(*results)
