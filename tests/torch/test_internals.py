"""Tests what we assume of each of PyTorch's private names, so that a change fails by name."""

import ast
import datetime
import json
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from rowsparse.torch import internals
from tests.support.paths import ROOT
from tests.support.processes import output_of, start_python

SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")}


def test_no_other_module_uses_a_private_name_or_the_garbage_collector():
    owners = torch, torch.Tensor, nn.Module(), nn.Parameter, dist.ProcessGroup, forward_ad
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-zA-Z]", name)}
    found = set()
    for path, tree in SOURCES.items():
        nodes = list(ast.walk(tree))
        imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
        assert "gc" not in imported
        if any(name.startswith("torch") for name in imported) and path.name != "internals.py":
            used = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
            used |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
            found |= {(path.name, name) for name in used & private}
            found |= {(path.name, name) for name in imported if re.match(r"torch.*\._", name)}
    assert not found


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_missing_or_changed_name_gives_the_right_result_or_a_clear_error():
    code = "import tests.support.without_names as x; x.main()"
    outcomes = json.loads(output_of(start_python(code)))
    assert len(outcomes) > 30 and "refused" in outcomes.values()
    assert {case: x for case, x in outcomes.items() if x not in ("right", "refused")} == {}
    assert outcomes["dispensable"] == "right"


def test_every_trial_of_a_private_name_passes_today():
    replaced = ("refuse", "<lambda>", "_guard_in_python", "_no_ddp_without_ranks")
    found = {n: x for n, x in vars(internals).items() if getattr(x, "__name__", "") in replaced}
    assert found.keys() == {"_guard_in_python", "_no_ddp_without_ranks", "_NO_HOOKS"}


def test_the_parts_of_a_coo_tensor():
    x = torch.sparse_coo_tensor([[1, 2]], [3.0, 4.0], (5,), check_invariants=True)
    assert (internals.coo_indices(x).tolist(), internals.coo_count(x)) == ([[1, 2]], 2)
    internals.coo_values(x).neg_()
    assert x.to_dense().tolist() == [0, -3, -4, 0, 0]


def test_assert_on_device():
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


def test_run_last():
    internals.reserve_last_place()
    x, order = torch.ones((), requires_grad=True), []
    results = [x * k for k in range(3)]
    for k, y in enumerate(results):
        y.grad_fn.register_prehook(lambda _, k=k: order.append(k))
    internals.run_last(results[2].grad_fn)
    sum(results).backward()
    assert order == [1, 0, 2]


def test_is_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    x = torch.zeros(())
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Probe(), (x,), strict=True).module()(x) == 1


def test_norm_of_each():
    assert internals.norm_of_each([torch.ones(4), torch.ones(9)]) == (2, 3)


def test_multiply_all():
    internals.multiply_all(xs := [torch.ones(1), torch.ones(1)], torch.tensor(2.0))
    assert torch.cat(xs).tolist() == [2, 2]


def test_backward_passes():
    x, passes, accumulating, ends = torch.ones((), requires_grad=True), set(), [], []
    keeping = []

    def look(_):
        keeping.append(internals.keeps_graph())
        passes.add(internals.current_backward_pass())
        accumulating.append(internals.accumulates_gradients())
        internals.after_backward_pass(lambda: ends.append(x.grad is not None))

    (y := 2 * x).register_hook(look)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert (len(passes), accumulating, ends) == (2, [False, True], [False, True])
    assert keeping == [True, False] and internals.current_backward_pass() < 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes():
    def modes():
        tests = internals.is_jit_tracing, internals.in_func_transform, internals.in_forward_mode
        return [bool(test()) for test in tests]

    seen = [modes()]
    torch.func.vmap(lambda x: seen.append(modes()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(modes())
    assert seen == [[0, 0, 0], [0, 1, 0], [0, 0, 1]]
    if hasattr(torch.jit, "trace"):  # which later releases of PyTorch lack
        torch.jit.trace(lambda x: seen.append(modes()) or x + 1, torch.ones(1), check_trace=False)
        assert seen[-1] == [1, 0, 0]


def test_memory():
    x = torch.ones(3)
    assert (internals.other_holders(x), internals.was_written(x)) == (0, False)
    holders = [x[1:], x.detach(), x.untyped_storage()]
    assert internals.other_holders(x) == 3
    assert internals.base_of(holders[0]) is x and internals.was_written(x.neg_())
    assert internals.version(x) == 1


def test_a_changed_count_of_holders_is_noticed(monkeypatch):
    assert internals.COUNTS_HOLDERS
    monkeypatch.setattr(internals, "_use_count", lambda _: 2)
    assert not internals._counts_holders()


def test_subclass_hooks():
    class Hooked(nn.Parameter):
        @classmethod
        def __torch_function__(cls, *args, **options):
            return "hooked"

    x = Hooked(torch.ones(3))
    assert (x.numel(), internals.without_subclass_hooks(x.numel)()) == ("hooked", 3)
    assert internals.has_own_hook(Hooked) and not internals.has_own_hook(nn.Parameter)


def test_the_weight_of_a_module():
    class Doubled(internals.ModuleWithState, nn.Embedding):
        def _after_saving(self, state, prefix):
            state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]

        def _before_loading(self, loading):
            loading.state[f"{loading.prefix}weight"] += 1 + loading.assigns

        def _after_conversion(self):
            self.converted = True

    module = Doubled.from_pretrained(torch.ones(1, 1))
    module.load_state_dict(module.state_dict())
    assert internals.own_weight(module).item() == 3 and module.double().converted
    module.load_state_dict(module.state_dict(), assign=True)
    assert module.weight.item() == 8 and internals.own_weight(nn.ReLU()) is None


def test_distributed_data_parallel():
    timeout, seen = datetime.timedelta(seconds=77), []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert internals.timeout_of(dist.group.WORLD, torch.device("cpu")) == timeout
        module = nn.Linear(1, 1)
        module.register_forward_hook(lambda *_: seen.append(internals.running_ddp()))
        with internals.ddp_ignores(module, ["bias"]):
            wrapped = nn.parallel.DistributedDataParallel(module)
        assert wrapped.parameters_to_ignore == {"bias"} and not internals.ignored_by_ddp(module)
        with pytest.raises(RuntimeError, match="earlier PyTorch"):  # Its reducer looks for ".bias".
            internals.check_ignored(wrapped, {"bias": module.bias})
        assert internals.ddp_expects_sparse(wrapped, module.weight) is False
        assert internals.ddp_expects_sparse(wrapped, torch.ones(1)) is None
        wrapped(torch.ones(1))
        assert seen == [wrapped]
        del wrapped, seen[:]  # PyTorch can hang if its wrapper is the last to hold a group.
    finally:
        dist.destroy_process_group()


def test_the_nodes_and_hooks_of_a_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    used, unused = 2 * x, 3 * x
    (y := used + 1).register_hook(
        lambda _: seen.extend(internals.will_run(z.grad_fn) for z in (used, unused))
    )
    x.register_post_accumulate_grad_hook(hook := lambda _: None)
    y.backward()
    assert (seen, list(internals.hooks_after_accumulation(x))) == ([True, False], [hook])


def test_the_compiler_is_noticed():
    compiled = torch.compile(lambda x: x + internals.compiler_is_on(), backend="eager")
    assert compiled(torch.zeros(())) == 1 and not internals.compiler_is_on()

    def backend(graph, _):
        assert internals.is_compiler_at_work()
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(()))
    assert not internals.is_compiler_at_work()


def test_step_hooks_run_once():
    class Ours(torch.optim.Optimizer):
        @internals.with_step_hooks
        def step(self):
            seen.append("step")

    class Subclass(Ours):
        def step(self):
            super().step()

    for kind in (Ours, Subclass):
        optimizer, seen = kind([torch.ones(1)], {}), []
        with optimizer.register_step_pre_hook(lambda *_: seen.append("before")):  # noqa: B023
            optimizer.step()
        with register_optimizer_step_post_hook(lambda *_: seen.append("after")):  # noqa: B023
            optimizer.step()
        with torch.profiler.profile() as profile:
            optimizer.step()
        assert seen == ["before", "step", "step", "after", "step"]
        assert f"Optimizer.step#{kind.__name__}.step" in [e.name for e in profile.events()]


def test_what_custom_operators_need():
    assert internals.has_kernel("aten::mul_.Tensor", "SparseCPU")
    assert not internals.has_kernel("aten::cumsum", "SparseCPU")
    x = torch.ones(1)
    with internals.keeping_version(x):
        x.neg_()
    assert not internals.was_written(x) and internals.is_view(x[:])

    @torch.library.custom_op("rowsparse_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with internals.autograd_inside_an_operator():
            return torch.autograd.grad(3 * (leaf := x.clone().requires_grad_()), leaf)[0]

    assert slope(x) == 3


def test_tracing_and_fake_tensors():
    x, seen = torch.ones(2), []
    make_fx(lambda y: seen.append(internals.is_transformed()) or y)(x)
    make_fx(lambda y: seen.append(internals.has_own_dispatch(y)) or y, tracing_mode="fake")(x)
    assert seen == [True] * 2 and not internals.has_own_dispatch(nn.Parameter(x))


def test_hooks_can_be_removed():
    module, x = nn.Sequential(nn.ReLU()), torch.ones((), requires_grad=True)
    module.register_state_dict_post_hook(hook := lambda *_: pytest.fail("it ran"))
    module.register_load_state_dict_pre_hook(hook)
    x.register_post_accumulate_grad_hook(hook)
    module.register_load_state_dict_post_hook(hook)
    vars(module).update(internals.without_state_hooks(vars(module), [hook]))
    internals.remove_hooks_after_accumulation(x, type(hook))
    module.load_state_dict(module.state_dict())
    x.backward()
    assert list(internals.children_of(module)) == ["0"]


def test_our_saving_hook_runs_first():
    module, order = nn.ReLU(), []
    module.register_state_dict_post_hook(lambda *_: order.append("theirs"))
    internals.add_first_saving_hook(module, lambda *_: order.append("ours"))
    module.state_dict()
    assert order == ["ours", "theirs"]


def test_a_leafs_hooks_run_although_its_node_is_given_nothing():
    x, seen = torch.ones((), requires_grad=True), []
    assert not internals.gradient_hooks(x)
    x.register_hook(lambda g: seen.append(g.item()))
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad))
    (y := 2 * x).grad_fn.next_functions[0][0].register_prehook(lambda _: (None,))
    y.backward()
    assert seen == [2, None] and internals.gradient_hooks(x)


def test_what_the_nodes_of_a_graph_tell():
    x = torch.ones(2, 3, requires_grad=True)
    norm = (cube := x**3).norm(p=1)
    assert internals.result_shapes(cube.grad_fn) == [[2, 3]]
    assert [internals.order_of(y.grad_fn) for y in (cube, norm, x + 1)] == [3, 1, None]


def test_the_modes_of_make_fx():
    def look(x):
        seen.append((internals.is_making_fx(), internals.is_faking()))
        return x

    seen = []
    for f in (look, make_fx(look), make_fx(look, tracing_mode="fake")):
        f(torch.ones(1))
    assert seen == [(False, False), (True, False), (True, True)]


def test_the_names_that_wrappers_add_and_the_versions_of_modules(one_rank):
    inner = nn.Sequential(nn.BatchNorm1d(1))
    for wrap in (torch.compile, checkpoint_wrapper, nn.parallel.DistributedDataParallel):
        ((name, _),) = (outer := wrap(inner)).named_children()
        assert internals.is_added_by_wrapper(outer, name)
    assert not internals.is_added_by_wrapper(inner, "module")
    assert internals.with_module_versions({}, inner)._metadata == inner.state_dict()._metadata
