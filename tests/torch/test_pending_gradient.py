"""Between a backward pass and its step, a table's gradient is what dense PyTorch's would be.

These are the cases that the random programs do not reach. Most tests run one scenario on our tables
and on dense ones, after two ordinary steps, and compare what it returns and how training goes on.
"""

import contextlib
import copy
import gc
import itertools
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.backends.cpu import recycling
from tests.support.copies import through_a_pickle

HEIGHT = 20
FIXED = ["modules", "unstacked", "stacked"]
MOMENTUM = "SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
ADAM = "Adam", {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-2}

every_kind = pytest.mark.parametrize("kind", [*FIXED, "dynamic"])
fixed_kinds = pytest.mark.parametrize("kind", FIXED)
pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


class Model(nn.Module):
    """An `Embedding` and a bag of sums, which have a parameter each, also when they are stacked."""

    def __init__(self, kind, height, width, dtype):
        super().__init__()
        torch.manual_seed(0)
        tables = [nn.Embedding(height, width), nn.EmbeddingBag(height, width, mode="sum")]
        tables = nn.ModuleList(tables).to(dtype)
        if kind == "dynamic":
            rows = [table.weight.detach() for table in tables]
            tables[0] = rst.DynamicEmbedding(width, dtype=dtype)
            tables[1] = rst.DynamicEmbeddingBag(width, mode="sum", dtype=dtype)
            for table, values in zip(tables, rows, strict=True):
                table.insert(torch.arange(height), values)
                assert torch.equal(table.weight[1 : height + 1], values)
        elif kind == "modules":
            rst.convert(tables)
        elif kind != "dense":
            tables = rst.EmbeddingCollection(tables, stack=kind == "stacked")
        self.tables = tables

    def forward(self, ids, weights=None):
        if not isinstance(self.tables, nn.ModuleList):
            return self.tables(ids, None, weights)
        if weights is None:
            return torch.cat([self.tables[0](ids[:, 0]), self.tables[1](ids[:, 1:])], 1)
        first = self.tables[0](ids[:, 0]) * weights[:, :1].clone()
        return torch.cat([first, self.tables[1](ids[:, 1:], None, weights[:, 1:])], 1)


class Run:
    """A model and its optimizer, after two steps. Every run sees the same batches."""

    def __init__(self, kind, rule=MOMENTUM, height=HEIGHT, width=4, dtype=torch.float32, size=6):
        self.kind, self.rule, self.height, self.size = kind, rule, height, size
        self.model, self._batches = Model(kind, height, width, dtype), 0
        self.optimizer = self.new_optimizer(self.weights)
        self.train(2)

    @property
    def weights(self):
        return list(self.model.parameters())

    def new_optimizer(self, weights, library=rst.optim):
        library = torch.optim if self.kind == "dense" else library
        return getattr(library, self.rule[0])(weights, **self.rule[1])

    def ids(self):
        self._batches += 1
        uniform = torch.rand(self.size, 2, generator=torch.Generator().manual_seed(self._batches))
        return (self.height * uniform**2).long()

    def loss(self, model=None):
        return (self.model if model is None else model)(self.ids()).sin().sum()

    def backward(self):
        self.loss().backward()

    def clip(self, limit=1.0):
        library = nn.utils if self.kind == "dense" else rst
        return library.clip_grad_norm_(self.weights, limit)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.step()

    def rows(self, x):
        """Return a dense copy of a weight, gradient or state, with a row for each id."""
        if x is None:
            return None
        first = int(self.kind == "dynamic")
        return x.detach().to_dense()[first : first + self.height].clone()

    def gradients(self):
        return [self.rows(w.grad) for w in self.weights]

    def values(self):
        return [self.rows(w) for w in self.weights]


def outcome(run, scenario):
    seen = scenario(run)
    run.train(2)
    return seen, run.values()


def assert_as_dense(kind, scenario, tolerance=1e-4, **options):
    ours, theirs = (outcome(Run(x, **options), scenario) for x in (kind, "dense"))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


# Hooks


@every_kind
@pytest.mark.parametrize("uses", [2, 3])
@pytest.mark.parametrize("watched", [0, 1])
@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_hook_on_another_table_sees_no_part_of_an_unfinished_gradient(
    kind, uses, watched, method, has_gradient
):
    def scenario(run):
        seen, w = [], run.weights[watched]
        if has_gradient:
            run.backward()
        handle = getattr(run.weights[1 - watched], method)(lambda _: seen.append(run.rows(w.grad)))
        order = [watched, 1 - watched, *[watched] * (uses - 1)]  # The first use runs last.
        sum(run.model.tables[k](run.ids()).sin().sum() for k in order).backward()
        handle.remove()
        run.step()
        assert len(seen) == 1
        return seen

    assert_as_dense(kind, scenario)


@every_kind
def test_a_hook_on_an_activation_sees_the_gradient_of_a_table_that_is_done(kind):
    def scenario(run):
        seen, first = [], run.model.tables[0](run.ids()).sin()
        first.register_hook(lambda _: seen.append(run.gradients()))
        (first.sum() + run.model.tables[1](run.ids()).sin().sum()).backward()
        run.step()
        assert seen[0][1] is not None
        return seen

    assert_as_dense(kind, scenario)


def node_in_graph(loss, w):
    nodes = [loss.grad_fn]
    while getattr(node := nodes.pop(), "variable", None) is not w:
        nodes += [x for x, _ in node.next_functions if x is not None]
    return node


@every_kind
@pytest.mark.parametrize("route", ["edge before forward", "edge", "next_functions"])
@pytest.mark.parametrize("changes", [False, True])
def test_a_pre_hook_on_the_weights_own_node_is_given_the_gradient(kind, route, changes):
    def scenario(run):
        def hook(gradients):
            seen.append(run.rows(gradients[0]))
            return (gradients[0] * 0.5,) if changes else None

        seen, w = [], run.weights[0]
        loss = None if route == "edge before forward" else run.loss()
        if route == "next_functions":
            node = node_in_graph(loss, w)
        else:
            node = torch.autograd.graph.get_gradient_edge(w).node
        handle = node.register_prehook(hook)
        (run.loss() if loss is None else loss).backward()
        handle.remove()
        run.step()
        assert len(seen) == 1
        return seen

    assert_as_dense(kind, scenario)


@every_kind
def test_a_hook_after_the_weights_own_node_finds_the_gradient_in_place(kind):
    def scenario(run):
        seen, w = [], run.weights[0]
        node = torch.autograd.graph.get_gradient_edge(w).node
        handle = node.register_hook(lambda *_: seen.append(run.rows(w.grad)))
        run.backward(), run.backward()
        handle.remove()
        run.step()
        return seen

    assert_as_dense(kind, scenario)


@every_kind
def test_optimizers_may_step_inside_hooks_after_accumulation(kind):
    def scenario(run):
        def hook(w):
            optimizers[id(w)].step()
            optimizers[id(w)].zero_grad()

        optimizers = {id(w): run.new_optimizer([w]) for w in run.weights}
        handles = [w.register_post_accumulate_grad_hook(hook) for w in run.weights]
        for _ in range(4):
            (run.loss() + run.loss()).backward()
        for handle in handles:
            handle.remove()
        return run.gradients(), run.values()

    assert_as_dense(kind, scenario)


# Changes between the backward pass and the step


@fixed_kinds
@pytest.mark.parametrize("ours_first", [False, True])
def test_pytorchs_optimizer_and_ours_both_apply_one_gradient(kind, ours_first):
    def scenario(run):
        optimizers = [torch.optim.SGD(run.weights, lr=0.1), run.optimizer]
        for k in range(4):
            run.backward()
            run.clip()
            for optimizer in optimizers[:: -1 if ours_first else 1]:
                optimizer.step()
            optimizers[k % 2].zero_grad()

    assert_as_dense(kind, scenario)


@every_kind
def test_two_of_our_optimizers_both_apply_one_gradient(kind):
    def scenario(run):
        other = run.new_optimizer(run.weights)
        for _ in range(3):
            run.backward()
            other.step()
            run.step()

    assert_as_dense(kind, scenario)


@pytest.mark.parametrize("kind", ["modules", "unstacked"])
def test_a_reverted_table_keeps_its_gradient(kind):
    def scenario(run):
        run.backward()
        run.clip()
        if run.kind != "dense":
            rst.revert(run.model)
        run.optimizer = torch.optim.SGD(run.weights, lr=0.1)
        run.step()

    assert_as_dense(kind, scenario)


@every_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, through_a_pickle])
def test_a_copy_has_no_gradient_and_leaves_the_originals_alone(kind, clone):
    def scenario(run):
        run.backward()
        other = copy.copy(run)
        other.model, other.optimizer = clone((run.model, run.optimizer))
        other.step()
        other.train(1)
        run.step()
        return other.values()

    assert_as_dense(kind, scenario)


def give_new_memory(run):
    for w in run.weights:
        w.data = w.data * 0.5


def load_other_weights(run):
    state = run.model.state_dict()
    run.model.load_state_dict({k: x * 0.5 if "weight" in k else x for k, x in state.items()})


def load_the_optimizer(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def replace_the_optimizer(run):
    del run.optimizer
    run.optimizer = run.new_optimizer(run.weights)


def look_up_again(run):
    with torch.no_grad():
        run.loss()


def change_the_options(run):
    run.optimizer.param_groups[0].update(lr=0.02, momentum=0.5, weight_decay=0.2)


CHANGES = {
    **{f.__name__: f for f in (give_new_memory, load_other_weights, load_the_optimizer)},
    **{f.__name__: f for f in (replace_the_optimizer, look_up_again, change_the_options)},
    "eval": lambda run: run.model.eval(),
    "share_memory": lambda run: run.model.share_memory(),
    "there_and_back": lambda run: run.model.double().float(),
}


NOT_DYNAMIC = "share_memory", "load_other_weights"  # The first raises, and the second is below.


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, change) for kind in FIXED for change in CHANGES),
        *(("dynamic", change) for change in CHANGES if change not in NOT_DYNAMIC),
    ],
)
@pytest.mark.parametrize("clips", [False, True])
def test_a_gradient_outlasts_a_change_before_the_step(kind, change, clips):
    def scenario(run):
        run.backward()
        if clips:
            run.clip()
        CHANGES[change](run)
        run.step()

    assert_as_dense(kind, scenario)


def test_loading_a_dynamic_table_drops_its_gradient():
    def scenario(run):
        run.backward()
        load_other_weights(run)
        if run.kind == "dense":
            run.optimizer.zero_grad()
        run.step()

    assert_as_dense("dynamic", scenario, rule=("SGD", {"lr": 0.1}))


def test_a_new_key_does_not_inherit_the_gradient_of_a_removed_one():
    run = Run("dynamic", ("SGD", {"lr": 0.1}))
    table, old, new = run.model.tables[0], torch.tensor([3]), torch.tensor([2**40])
    kept = table(torch.tensor([4])).detach()
    table(torch.tensor([3, 4])).sum().backward()
    table.remove(old)
    first = table(new).detach()
    run.step()
    assert_identical(table(new), first)
    torch.testing.assert_close(table(torch.tensor([4])), kept - 0.1)


@fixed_kinds
def test_new_padding_leaves_an_earlier_gradient_alone(kind):
    def scenario(run):
        run.model(torch.zeros(2, 2, dtype=torch.long)).sum().backward()
        run.model.tables[0].padding_idx = run.model.tables[1].padding_idx = 0
        run.step()

    assert_as_dense(kind, scenario)


@every_kind
@pytest.mark.parametrize(("cast", "tolerance"), [("double", 1e-4), ("half", 2e-2)])
@pytest.mark.parametrize("reads", [False, True])
def test_a_cast_takes_the_gradient_along(kind, cast, tolerance, reads):
    def scenario(run):
        run.backward()
        run.clip()
        getattr(run.model, cast)()
        seen = run.gradients() if reads else None
        replace_the_optimizer(run)  # PyTorch's would keep its state in the old type.
        run.step()
        return seen

    assert_as_dense(kind, scenario, tolerance)


@every_kind
def test_a_gradient_outlasts_its_optimizer(kind):
    def scenario(run):
        run.backward()
        del run.optimizer
        run.backward()
        seen = run.gradients()
        run.optimizer = run.new_optimizer(run.weights)
        run.step()
        return seen

    assert_as_dense(kind, scenario)


@every_kind
@pytest.mark.parametrize("weighted", [False, True])
def test_buffers_may_be_refilled_once_the_backward_pass_is_over(kind, weighted):
    def scenario(run):
        ids, weights, g = run.ids(), torch.ones(run.size, 2), torch.ones(run.size, 8)
        for _ in range(3):
            out = run.model(ids, weights if weighted else None)
            out.backward(g)
            ids.copy_(run.ids()), weights.mul_(0.5), g.mul_(-0.7), out.detach().zero_()
        run.step()

    assert_as_dense(kind, scenario)


# Changes between steps


@every_kind
@pytest.mark.parametrize(("rule", "name"), [(MOMENTUM, "momentum_buffer"), (ADAM, "exp_avg")])
@pytest.mark.parametrize("how", ["edit", "replace", "new data", "new dict", "clear"])
def test_a_step_uses_the_state_as_it_has_been_left(kind, rule, name, how):
    def scenario(run):
        w, states = run.weights[0], run.optimizer.state
        if how == "edit":
            states[w][name].mul_(0.5)
        elif how == "replace":
            states[w][name] = states[w][name] * 0.5
        elif how == "new data":
            states[w][name].data = states[w][name] * 0.5
        elif how == "new dict":
            states[w] = {**states[w], name: states[w][name] * 0.5}
        else:
            states.clear()
        run.train(2)
        return run.rows(run.optimizer.state[w][name])

    assert_as_dense(kind, scenario, rule=rule)


@every_kind
@pytest.mark.parametrize("alias", [lambda w: w.data, torch.detach, lambda w: w.detach()[:]])
def test_an_alias_of_the_weight_shows_later_steps_and_takes_writes(kind, alias):
    def scenario(run):
        seen, x = [], alias(run.weights[0])
        for _ in range(3):
            run.train(1)
            seen.append(run.rows(x))
            x.mul_(0.9)
        return seen

    assert_as_dense(kind, scenario)


# PyTorch's wrappers


@every_kind
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_an_activation_checkpoint_counts_each_lookup_once(kind, use_reentrant):
    def scenario(run):
        def part(scale, ids):
            return (run.model(ids) * scale).sin().sum()

        scale = torch.ones((), requires_grad=True)
        for _ in range(2):
            parts = [checkpoint(part, scale, run.ids(), use_reentrant=use_reentrant) for _ in "ab"]
            (sum(parts) + run.loss()).backward()
            run.step()
        return scale.grad

    assert_as_dense(kind, scenario)


@every_kind
def test_autocast_leaves_the_gradient_in_the_weights_type(kind):
    def scenario(run):
        for reads in (False, True):
            with torch.autocast("cpu", torch.bfloat16):
                loss = (run.model(run.ids()) @ torch.full((8, 2), 0.25)).float().sin().sum()
            loss.backward()
            seen = run.gradients() if reads else None
            run.step()
        return seen

    assert_as_dense(kind, scenario, 1e-2)


@pytest.fixture
def compiled():
    """Return a function that compiles another for a run, unless that is the dense one."""
    torch.compiler.reset()
    yield lambda run, f, backend: f if run.kind == "dense" else torch.compile(f, backend=backend)
    torch.compiler.reset()


@every_kind
def test_a_compiled_function_reads_each_new_gradient(kind, compiled):
    def scenario(run):
        def norm(w):
            return torch.zeros(()) if w.grad is None else w.grad.norm()

        seen, read = [], compiled(run, norm, "eager")
        for _ in range(2):
            seen.append(read(run.weights[0]))
            run.backward()
            seen.append(read(run.weights[0]))
            run.step()
        return seen

    assert_as_dense(kind, scenario)


@fixed_kinds
def test_a_compiled_step_of_pytorchs_optimizer_finds_the_gradient(kind, compiled):
    def scenario(run):
        step = compiled(run, torch.optim.SGD(run.weights, lr=0.1).step, "eager")
        for _ in range(2):
            run.backward()
            step()
            run.step()

    assert_as_dense(kind, scenario)


@every_kind
def test_compiled_and_plain_passes_add_to_one_gradient(kind, compiled):
    def scenario(run):
        model = compiled(run, run.model, "aot_eager")
        for models in ([model], [run.model, model], [model, run.model]):
            for x in models:
                run.loss(x).backward()
            run.step()
        (run.loss(model) + run.loss()).backward()
        run.step()

    assert_as_dense(kind, scenario)


@fixed_kinds
@pytest.mark.parametrize("library", [nn.parallel, rst.distributed], ids=["pytorchs", "ours"])
@pytest.mark.usefixtures("one_rank")
def test_data_parallel_keeps_gradients_from_before_it_and_from_no_sync(kind, library):
    def scenario(run):
        run.backward()
        is_dense = run.kind == "dense"
        model = run.model if is_dense else library.DistributedDataParallel(run.model)
        for _ in range(3):
            with contextlib.nullcontext() if is_dense else model.no_sync():
                run.loss(model).backward()
            run.loss(model).backward()
            run.clip()
            run.step()

    assert_as_dense(kind, scenario)


# Threads, and results to the bit


@every_kind
@pytest.mark.parametrize("reads", [False, True])
def test_backward_passes_in_several_threads_lose_no_contribution(kind, reads):
    def scenario(run):
        def work(batches):
            barrier.wait(timeout=60)
            for ids in batches:
                run.model(ids).sum().backward()  # whose sums are exact in any order
                if reads:
                    assert run.weights[0].grad is not None

        batches = [[run.ids() for _ in range(25)] for _ in range(4)]
        threads = 1 if run.kind == "dense" else 4
        barrier = threading.Barrier(threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, batches))
        run.optimizer.step()
        seen = run.gradients()
        run.optimizer.zero_grad()
        return seen

    assert_as_dense(kind, scenario, rule=("SGD", {"lr": 1e-3, "momentum": 0.9}))


def train_with_clipping(run, most_passes, look=lambda run: None):
    norms = []
    for passes, clips in itertools.product((1, most_passes), (False, True)):
        for _ in range(passes):
            run.backward()
            look(run)
        if clips:
            norms.append(run.clip())
            look(run)
        run.step()
    return norms, run.values()


@every_kind
@pytest.mark.parametrize(("height", "size"), [(HEIGHT, 6), (3000, 10_000)])
def test_the_number_of_threads_changes_no_bit(kind, height, size):
    results = []
    for count in (1, 2, 5):
        rs.set_num_threads(count)
        run = Run(kind, height=height, width=16, size=size)
        results.append(train_with_clipping(run, 3))
    assert_identical(results[1:], [results[0]] * 2)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 16, 33])
def test_reading_the_gradient_of_one_pass_changes_no_bit(kind, dtype, width):
    rule = ADAM if width == 16 else MOMENTUM
    unread, read = (Run(kind, rule, width=width, dtype=dtype, size=40) for _ in "ab")
    assert_identical(train_with_clipping(unread, 1), train_with_clipping(read, 1, Run.gradients))


# Memory


def test_swapped_tables_get_their_own_gradients():
    first, second = tables = rst.Embedding(9, 2), rst.Embedding(9, 2)
    optimizer, ids = rst.optim.SGD([x.weight for x in tables], lr=0.1), torch.tensor([1, 2])
    for step in range(8):
        if step in (2, 6):
            torch.utils.swap_tensors(first.weight, second.weight)
        if step == 3:
            rst.EmbeddingCollection(tables)(ids[None])
        (first(ids).sum() + 2 * second(ids).sum()).backward()
        assert [x.weight.grad.to_dense().sum() for x in tables] == [4, 8]
        optimizer.step()
        optimizer.zero_grad()


def test_a_table_that_is_converted_anew_between_the_passes_gets_its_gradient():
    def scenario(run):
        loss = run.loss()
        if run.kind != "dense":
            rst.convert(rst.revert(run.model))
        run.optimizer = run.new_optimizer(run.weights)
        loss.backward()
        return run.gradients()

    assert_as_dense("modules", scenario)


@pytest.mark.parametrize("hooked", [0, 1, 2])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_hook_on_one_lookups_node_scales_that_lookups_gradient(is_indexed, hooked):
    def scenario(run):
        table = run.model.tables[0]
        outs = [table.weight[run.ids()] if is_indexed else table(run.ids()) for _ in range(3)]
        outs[hooked].grad_fn.register_hook(
            lambda gs, _: tuple(g if g is None else g / 2 for g in gs)
        )
        sum(outs).sin().sum().backward()
        return run.gradients()

    assert_as_dense("modules", scenario)


@every_kind
@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_detection_finds_nan_in_a_tables_gradient(kind):
    run = Run(kind)
    with torch.autograd.detect_anomaly():
        out = run.model(run.ids())
        with pytest.raises(RuntimeError, match="nan"):
            out.backward(torch.full_like(out, torch.nan))


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs `grad_dtype`")
def test_gradients_accumulate_in_the_type_that_the_weight_asks_for():
    table, ids = rst.Embedding(9, 2, dtype=torch.bfloat16), torch.tensor([1])
    table.weight.grad_dtype = torch.float32
    optimizer = rst.optim.SGD(table.parameters(), lr=0.1)
    for _ in range(301):
        table(ids).sum().backward()
    assert table.weight.grad.to_dense()[1].tolist() == [301, 301]
    optimizer.zero_grad()


def test_a_gradient_without_memory_is_refused():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return args[0]

    out = Run("modules").model.tables[0](torch.tensor([1]))
    with pytest.raises(TypeError, match="no memory"):
        out.backward(Hollow._make_wrapper_subclass(Hollow, out.shape, device=out.device))


@every_kind
def test_the_gradients_other_name_reads_and_clears_it(kind):
    def scenario(run):
        run.backward()
        seen = run.rows(run.weights[0]._grad)
        run.weights[1]._grad = None
        return seen, run.gradients()

    assert_as_dense(kind, scenario)


def test_a_hook_that_comes_too_late_for_a_part_of_the_gradient_raises():
    run = Run("modules")
    table, ids = run.model.tables[0], run.ids()
    first = table(ids)
    first.register_hook(lambda g: table.weight.register_hook(lambda g: g) and None)
    with pytest.raises(RuntimeError, match="Register it before"):
        (first + table(ids)).sum().backward()


def test_a_hooked_node_can_add_to_a_gradient_without_rows():
    table = rst.EmbeddingBag(9, 2, mode="sum")
    node = torch.autograd.graph.get_gradient_edge(table.weight).node
    optimizer = rst.optim.SGD(table.parameters(), lr=0.1)
    with node.register_prehook(lambda g: None):
        for size in (0, 3):
            table(torch.ones(size, 2, dtype=torch.long)).sum().backward()
    assert table.weight.grad.to_dense().sum() == 12
    optimizer.zero_grad()


def traced_bytes():
    recycling.idle.clear()
    return tracemalloc.get_traced_memory()[0]


@every_kind
def test_accumulation_holds_about_one_gradient_and_zero_grad_frees_it(kind):
    run = Run(kind, height=256, width=256, size=256)
    summed = 2 * 256 * 256 * 4  # bytes, which is also the size of one batch's result
    run.backward(), run.backward(), run.step()  # so that nothing is compiled below
    tracemalloc.start()
    try:
        held = []
        for _ in range(200):
            run.backward()
            held.append(traced_bytes())
        run.optimizer.zero_grad()
        left = traced_bytes()
    finally:
        tracemalloc.stop()
    assert summed / 2 < max(held) < 8 * summed  # The lower bound shows that it is traced at all.
    assert left < (2 * summed if kind == "dynamic" else summed / 4)  # It holds its last gradient.


@every_kind
def test_a_model_and_its_optimizer_are_freed_with_a_gradient_in_place(kind):
    runs = [Run(kind) for _ in range(3)]
    for run in runs:
        run.backward()
    runs[1].clip(), runs[2].gradients()
    references = [weakref.ref(x) for run in runs for x in (run.model, run.optimizer, *run.weights)]
    del run, runs
    gc.collect()
    assert [x() is None for x in references] == [True] * len(references)
