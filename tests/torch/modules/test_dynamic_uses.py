"""Whatever other code does with a dynamic table gives the right result, or a deliberate error."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from tests.support.copies import through_a_pickle
from tests.support.surface import calls, difference

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


def keys(*given):
    return torch.tensor(given)


def step(table, optimizer, *given):
    optimizer.zero_grad()
    table(keys(*given)).sin().sum().backward()
    optimizer.step()


def holding(*given, **options):
    table = rst.DynamicEmbedding(4, **options)
    with torch.no_grad():
        table(keys(*given))
    return table


# Seeds


def test_default_tables_are_independent_and_follow_pytorchs_seed():
    torch.manual_seed(0)
    users, items = rst.DynamicEmbedding(4), rst.DynamicEmbeddingBag(4)
    assert not users(keys(5)).equal(items(keys(5)[None]))
    torch.manual_seed(0)
    with torch.device("meta"):
        assert rst.DynamicEmbedding(4).seed == users.seed


def by_state_dict(source, target, _, **options):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), **options)


def by_checkpoint(source, target, folder):
    rst.save_checkpoint(folder, source)
    rst.load_checkpoint(folder, target)


@pytest.mark.parametrize("seed", [None, 0, 7])
@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, through_a_pickle])
@pytest.mark.parametrize(
    "load", [by_state_dict, lambda *args: by_state_dict(*args, assign=True), by_checkpoint]
)
def test_a_state_brings_its_seed_unless_one_is_given(load, clone, seed, tmp_path):
    source, target = holding(1), clone(rst.DynamicEmbedding(4, seed=seed))
    for _ in range(2):  # A seed that was loaded does not count as given.
        load(source := holding(1), target, tmp_path)
    expected = source if seed is None else rst.DynamicEmbedding(4, seed=seed)
    assert_close(clone(target)(keys(2)), expected(keys(2)))


def test_an_older_state_has_seed_0():
    state = holding(1).state_dict() | {"version": torch.tensor(2)}
    del state["seed"]
    tables = [rst.DynamicEmbedding(4) for _ in range(2)]
    tables[1].seed = 7
    for table in tables:
        table.load_state_dict(state)
    assert [table.seed for table in tables] == [0, 7]


# Frozen tables


def test_a_frozen_table_admits_counts_and_evicts_nothing():
    tables = [holding(1, 2, capacity=2) for _ in range(2)]
    before = tables[0].requires_grad_(False).state_dict()
    assert not tables[0](keys(7, 8)).any()
    rst.EmbeddingCollection(tables)(keys([7, 7], [8, 8]))
    assert_close(tables[0].state_dict(), before)
    assert tables[1].keys().tolist() == [7, 8]
    assert tables[0].requires_grad_()(keys(7)).all()


# Every use of the weight


def with_pending_steps():
    table = rst.DynamicEmbedding(4, capacity=5, std=0.5, seed=3)
    optimizer = rst.optim.AdamW(table.parameters(), lr=0.1, weight_decay=1)
    table.insert(keys(1, 2, 3, 4, 5), torch.linspace(0.2, 0.8, 20).view(5, 4))
    step(table, optimizer, 1)
    optimizer.zero_grad()
    assert table.weight.is_behind
    return table, optimizer


@torch.no_grad()
@pytest.mark.parametrize("view", ["weight", "data"])
def test_every_call_is_right_or_refused(view):
    build = torch.enable_grad()(with_pending_steps)
    rows, promised = build()[0].state_dict()["weight"], holding(9, std=0.5, seed=3)(keys(9))
    failures, refused = [], set()
    for call in calls((6, 4), 2):
        if view == "data" and not ("_(" in call.name or "__i" in call.name or "out=" in call.name):
            continue
        twin, (table, _optimizer) = nn.Parameter(rows.clone()), build()
        x, y = (p if view == "weight" else p.data for p in (table.weight, twin))
        try:
            expected = call(y)
        except Exception:
            continue
        try:
            problem = difference(call(x), expected)
        except ValueError as error:
            refused.add(call.name.partition("(")[0])
            is_deliberate = "std=" in str(error) or "reshape a copy" in str(error)
            problem, twin = None if is_deliberate else repr(error), rows
        except Exception as error:
            problem = repr(error)
        problem = problem or difference(table.weight, twin)
        if not problem and not twin.equal(rows):
            table.requires_grad_().remove([5])
            problem = difference(table.eval()(keys(5, 9)), torch.zeros(2, 4))
            problem = problem or difference(table.train()(keys(9)), promised)
        failures += [f"{call.name}: {problem}"] if problem else []
    assert not failures, "\n".join(failures)
    initializers = {x.name.partition("(")[0] for x in calls((6, 4), 2) if "nn.init" in x.name}
    assert {name for name in initializers if name.endswith("_")} <= refused
    assert not refused & {"Tensor.mul_", "Tensor.clamp_", "Tensor.index_fill_", "Tensor.renorm_"}


INITIALIZERS = [
    nn.init.zeros_,
    nn.init.orthogonal_,
    lambda w: nn.init.trunc_normal_(tensor=w.data),
    lambda w: w.data.normal_(std=0.02),
    lambda w: w.detach()[1:].zero_(),
    lambda w: w.data[:, 0].fill_(1),
    lambda w: w.data.view(-1).uniform_(),
    lambda w: w.data.__setitem__(..., 0),
    lambda w: w.data.copy_(torch.ones(4)),
]
EDITS = [
    lambda w: w.data.mul_(0.1),
    lambda w: w.data.copy_(nn.functional.normalize(w)),
    lambda w: setattr(w, "data", w.data.clamp(-0.1, 0.1)),
    lambda w: w.data.__setitem__(slice(1, None), w[1:].detach() / 2),
]


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("given", [(), (1, 2)])
def test_an_initializer_names_std(given, mode):
    table = holding(*given) if given else rst.DynamicEmbedding(4)
    table = copy.deepcopy(table).double().float().cpu().train(mode)
    table.load_state_dict(before := table.state_dict())
    for initialize in INITIALIZERS if given else INITIALIZERS + EDITS:
        with pytest.raises(ValueError, match="std="):
            table.apply(lambda module, initialize=initialize: initialize(module.weight))
    assert_close(table.state_dict(), before)


def test_a_new_parameter_is_no_initializer():
    with pytest.raises(ValueError, match="std="):
        rst.DynamicEmbedding(4).weight = nn.Parameter(torch.zeros(1, 4))


def test_edits_of_present_rows_work():
    table = holding(1, 2)
    twin = nn.Parameter(table.weight.detach().clone())
    assert type(twin) is nn.Parameter
    for edit in (*EDITS, lambda w: w.data[1].zero_(), lambda w: nn.init.ones_(w[2])):
        edit(table.weight), edit(twin)
        assert_close(table(keys(1, 2)), twin[1:3])
    assert type(through_a_pickle(table.weight.data)) is torch.Tensor
    assert not nn.init.zeros_(table.weight.detach().clone()).any()


# Other code that keeps something for each row


@pytest.mark.parametrize(
    "build",
    [
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
    ],
)
def test_another_optimizers_state_is_refused(build):
    table = holding(1, 2, capacity=2)
    optimizer = build(list(table.parameters()))
    with pytest.raises(ValueError, match=r"rowsparse\.torch\.optim"):
        for key in (1, 2, 3):
            before = table(keys(key)).detach()
            step(table, optimizer, key)
    assert_close(table(keys(key)), before)


def test_another_optimizer_without_state_trains():
    tables = [rst.DynamicEmbedding(4, capacity=3, min_count=2, seed=1) for _ in range(2)]
    for table, module in zip(tables, (rst.optim, torch.optim), strict=True):
        optimizer = module.SGD(table.parameters(), lr=0.1)
        for key in range(9):
            step(table, optimizer, key, key + 1)
    assert_close(*(table.state_dict() for table in tables))


AVERAGES = [
    lambda a, p: a.lerp_(p, 0.5),
    lambda a, p: a.data.add_(p.data - a.data, alpha=0.5),
    lambda a, p: a.copy_(0.5 * a + 0.5 * p),
    lambda a, p: setattr(a, "data", 0.5 * a.data + 0.5 * p.detach().clone()),
    lambda a, p: swa_utils.get_ema_multi_avg_fn(0.5)([a.detach()], [p.detach()], 1),
]


@torch.no_grad()
@pytest.mark.parametrize("is_a_table", [True, False])
@pytest.mark.parametrize("average", AVERAGES)
def test_a_moving_average_needs_the_same_keys(average, is_a_table):
    table = holding(1, 2, capacity=2)
    other = copy.deepcopy(table)
    mean = other.weight if is_a_table else table.weight.detach().clone()
    table.weight.mul_(3)
    average(mean, table.weight)
    assert_close(mean * 1.5, table.weight)
    table(keys(3))
    with pytest.raises(ValueError, match="different keys"):
        average(mean, table.weight)
        table.weight.copy_(mean)


def test_averaged_model_needs_the_same_keys():
    averaged = swa_utils.AveragedModel(table := holding(1, 2, capacity=2))
    for _ in range(2):
        averaged.update_parameters(table)
        table.weight.data.mul_(3)
    assert_close(averaged(keys(1, 2)) * 4.5, table(keys(1, 2)))
    table(keys(3))
    with pytest.raises(ValueError, match="different keys"):
        averaged.update_parameters(table)


# Autograd


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("again", [(1,), (1, 2)])
def test_a_checkpoint_notices_a_key_that_was_admitted_since(reentrant, again):
    table, x = rst.DynamicEmbedding(4, min_count=2), torch.ones((), requires_grad=True)

    def loss(*given):
        return checkpoint(lambda x: (table(keys(*given)) * x).sum(), x, use_reentrant=reentrant)

    for _ in range(3):  # The same batch has other rows from step to step.
        loss(7).backward()
    with pytest.raises(RuntimeError, match="recomputed"):
        (loss(1) + loss(*again)).backward()


def test_a_partial_backward_pass_after_growth_raises():
    table = rst.DynamicEmbedding(4)
    loss = table.weight.sum()
    table.insert(keys(1), torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="grown"):
        loss.backward(inputs=[table.weight])
    loss = table(keys(1)).sum()
    with torch.no_grad():
        table(torch.arange(100))
    with pytest.raises(RuntimeError, match="grown"):
        loss.backward(inputs=[table.weight])
    with pytest.raises(RuntimeError, match="grown"):
        torch.autograd.grad(loss, table.weight, allow_unused=True)
    loss.backward()
    table(keys(1)).sum().backward(inputs=[table.weight])
    assert table.weight.grad.sum() == 8


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_gets_the_whole_gradient_or_none(register):
    table, seen = rst.DynamicEmbedding(4), []
    getattr(table.weight, register)(seen.append)
    with pytest.raises(RuntimeError, match="hooks"):
        (table(keys(1)).sum() + table(torch.arange(100)).sum()).backward()
    assert not seen and table.weight.grad is None
    gc.collect()  # The traceback holds the graph.
    (table(torch.arange(999)).sum() + table(keys(1)).sum()).backward()
    assert len(seen) == 1


@pytest.mark.parametrize("layer", [nn.Linear, nn.Embedding, rst.EmbeddingBag])
def test_the_weight_cannot_be_tied(layer):
    with pytest.raises(ValueError, match="tied"):
        layer(1, 4).weight = rst.DynamicEmbedding(4).weight


@pytest.mark.parametrize("kept", [lambda m: m.weight.norm(), lambda m: m(torch.tensor([0]))])
def test_a_graph_from_before_growth_does_not_stop_a_pass_that_lacks_it(kept):
    table, calls = rst.DynamicEmbedding(2), []
    table(torch.tensor([0])).sum().backward()
    table.weight.register_hook(calls.append)
    old = kept(table)
    (g,) = torch.autograd.grad(table(torch.arange(5000)).sum(), [table.weight])
    table(torch.arange(5000)).sum().backward()
    assert g.sum() == 10_000 and len(calls) == 2
    with pytest.raises(RuntimeError, match="grown"):
        (old.sum() + table(torch.arange(5000)).sum()).backward()
