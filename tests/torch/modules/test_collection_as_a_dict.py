"""A collection does what a `ModuleDict` of dense tables does. With `stack=True` it may raise."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import rowsparse.torch as rst

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")

IDS = torch.tensor([[1, 2, 3], [4, 2, 0]])
either_way = pytest.mark.parametrize("stack", [False, True])


class Twin(nn.ModuleDict):
    def forward(self, ids):
        a, b, c = ids.T
        return torch.cat([self["a"](a), self["b"](b), self["c"](c[:, None])], 1)


def tables():
    torch.manual_seed(0)
    return {"a": nn.Embedding(9, 2), "b": nn.Embedding(30, 2), "c": nn.EmbeddingBag(5, 3)}


def xavier(module):
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        nn.init.xavier_uniform_(module.weight)


def freeze(model):
    for p in model["a"].parameters():
        p.requires_grad = False


# What is done once to the model, and gives the twin's result whether or not it is stacked.
ALWAYS = {
    "apply": lambda m: nn.Sequential(m).apply(xavier),
    "double": lambda m: m.double(),
    "idle conversion": lambda m: m["a"].float().cpu().to("cpu"),
    "hook": lambda m: m["a"].register_forward_hook(lambda _, ids, out: out * ids[0][:, None]),
    "pre-hook": lambda m: m["c"].register_forward_pre_hook(lambda _, ids: 4 - ids[0]),
    "backward hook": lambda m: m["b"].register_full_backward_pre_hook(lambda _, g: (-g[0],)),
    "forward": lambda m: setattr(m["a"], "forward", lambda x, f=m["a"].forward: 2 * f(x)),
    "option": lambda m: setattr(m["b"], "padding_idx", 2),
}
ONLY_UNSTACKED = {
    "freeze": freeze,
    "double one": lambda m: m["a"].double(),
    "to one": lambda m: m["a"].to(torch.float64),
    "tie": lambda m: setattr(m["a"], "weight", m["b"].weight),
    "gradient hook": lambda m: m["a"].weight.register_hook(lambda g: -g),
    "buffer": lambda m: m["a"].register_buffer("count", torch.ones(1)),
    "replace": lambda m: setattr(m, "a", nn.Embedding(7, 2)),
}
# What is done between the backward pass and the step.
BEFORE_STEP = {
    "clip one": lambda m: nn.utils.clip_grad_norm_(m["a"].parameters(), 0.01),
    "clip a weight": lambda m: nn.utils.clip_grad_norm_(m["a"].weight, 0.01),
    "clear one": lambda m: m["a"].zero_grad(),
    "drop a gradient": lambda m: setattr(m["a"].weight, "grad", None),
}


def train(model, optimizer, before_step=id, loss=lambda m: m(IDS)):
    for _ in range(3):
        optimizer.zero_grad()
        loss(model).sin().sum().backward()
        before_step(model)
        optimizer.step()
    return model.state_dict()


def sgd(model, parameters=None):
    library = torch.optim if isinstance(model, Twin) else rst.optim
    return library.SGD(parameters or model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def assert_as_twin(run, stack=False):
    ours = run(lambda x: rst.EmbeddingCollection(x, **({"stack": True} if stack else {})))
    assert_close(ours, run(Twin))


def changed_by(change):
    def run(kind):
        (model := kind(tables()))(IDS)  # so that whatever a call keeps is there
        change(model)
        return train(model, sgd(model))

    return run


@either_way
@pytest.mark.parametrize("name", ALWAYS)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_changes_that_always_work(name, stack):
    assert_as_twin(changed_by(ALWAYS[name]), stack)


@pytest.mark.parametrize("name", ONLY_UNSTACKED)
def test_changes_to_one_table(name):
    assert_as_twin(changed_by(ONLY_UNSTACKED[name]))
    with pytest.raises(RuntimeError, match="stack=False"):
        ONLY_UNSTACKED[name](rst.EmbeddingCollection(tables(), stack=True))


@pytest.mark.parametrize("name", BEFORE_STEP)
def test_changes_to_one_gradient(name):
    def run(kind):
        return train(model := kind(tables()), sgd(model), BEFORE_STEP[name])

    assert_as_twin(run)
    with pytest.raises(RuntimeError, match="stack=False"):
        assert_as_twin(run, stack=True)


def test_half_precision_for_one_table():
    def run(kind):
        (model := kind(tables()))["a"].half()
        return model(IDS), model.state_dict()

    assert_as_twin(run)
    with pytest.raises(RuntimeError, match="stack=False"):
        assert_as_twin(run, stack=True)


@pytest.mark.parametrize("library", [torch.optim, rst.optim])
@pytest.mark.parametrize("converted", [False, True])
def test_an_optimizer_that_was_built_earlier(library, converted):
    def run(kind):
        own, is_twin = nn.ModuleDict(tables()), kind is Twin
        if converted and not is_twin:
            rst.convert(own)
        optimizer = (torch.optim if is_twin else library).SGD(own.parameters(), lr=0.1)
        return train(kind(own), optimizer)

    assert_as_twin(run)
    with pytest.raises(RuntimeError, match="build the optimizer afterwards"):
        assert_as_twin(run, stack=True)


def test_a_tie_to_a_layer_outside():
    def run(kind):
        own, head = tables(), nn.Linear(2, 9, bias=False)
        head.weight = own["a"].weight
        model = kind(own)
        return train(model, sgd(model), loss=lambda m: head(m(IDS)[:, 2:4]) + m(IDS).sum())

    assert_as_twin(run)
    with pytest.raises(RuntimeError, match="ties"):
        assert_as_twin(run, stack=True)


@pytest.mark.parametrize("kind", [nn.Embedding, rst.Embedding])
def test_a_table_that_a_stack_has_taken_over_raises(kind):
    rst.EmbeddingCollection([table := kind(9, 2)], stack=True)
    for use in (
        lambda: table(IDS),
        lambda: nn.init.ones_(table.weight),
        lambda: table.state_dict(),
        lambda: rst.EmbeddingCollection([table], stack=True),
    ):
        with pytest.raises(RuntimeError, match="taken over"):
            use()


def test_an_unused_table_stays_unless_it_is_stacked():
    def run(kind):
        return train(model := kind(tables()), sgd(model), loss=lambda m: m["a"](IDS))

    def with_zeros(m):
        return m["a"](IDS) + 0 * m["b"](IDS)

    assert_as_twin(run)
    stacked = run(lambda x: rst.EmbeddingCollection(x, stack=True))
    assert_close(stacked, train(twin := Twin(tables()), sgd(twin), loss=with_zeros))


class Subclass(nn.Embedding):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.register_forward_hook(print),
        lambda x: x.register_forward_pre_hook(print),
        lambda x: x.weight.register_hook(print),
        lambda x: x.weight.register_post_accumulate_grad_hook(print),
        lambda x: x.register_buffer("count", torch.ones(1)),
        lambda x: setattr(x, "__class__", Subclass),
    ],
)
def test_what_a_stack_would_lose_is_refused_and_nothing_changes(change):
    change((own := tables())["b"])
    with pytest.raises(ValueError, match=r"'b' has .* stack=False"):
        rst.EmbeddingCollection(own, stack=True)
    assert_close(own["a"].weight, tables()["a"].weight)


def test_tables_that_are_not_stacked_stay_themselves():
    table = rst.DynamicEmbedding(2)
    assert rst.EmbeddingCollection([table, nn.Embedding(3, 2)], stack=True)[0] is table


@either_way
def test_hooks_come_and_go(stack):
    model, calls = rst.EmbeddingCollection(tables(), stack=stack), []
    plain = model(IDS)
    with model["b"].register_forward_hook(lambda *_: calls.append(1)):
        assert_close(model(IDS), plain)
        assert_close(model(IDS.T.ravel(), torch.arange(7)), plain)
        with pytest.raises(IndexError, match="'c'"):
            model(IDS + 2)
    model(IDS)
    model["b"]._forward_hooks = type(model["b"]._forward_hooks)()  # a common way to clear them
    model(IDS)
    model["b"].register_forward_hook(lambda *_: calls.append(2))
    model(IDS)
    assert calls == [1, 1, 2]


def test_a_pre_hook_can_bring_ids_into_range():
    model = rst.EmbeddingCollection(tables())
    model["a"].register_forward_pre_hook(lambda _, ids: ids[0] % 9)
    assert_close(model(IDS + torch.tensor([900, 0, 0])), model(IDS))


@pytest.mark.parametrize("way", ["compile", "export", "serve"])
def test_hooks_run_in_other_ways_of_calling(way, tmp_path):
    model, twin = rst.EmbeddingCollection(tables()), Twin(tables())
    if way == "serve":
        rst.publish(model, tmp_path)
        rst.serve(model, tmp_path)
    model(IDS)
    for x in (model, twin):
        ALWAYS["hook"](x)
    if way == "compile":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif way == "export":
        model = torch.export.export(model, (IDS,)).module()
    assert_close(model(IDS), twin(IDS))


@pytest.mark.usefixtures("one_rank")
def test_hooks_beside_sharded_tables_raise():
    model = rst.distributed.shard(rst.EmbeddingCollection(tables()))
    ALWAYS["hook"](model)
    with pytest.raises(RuntimeError, match="register them on the collection"):
        model(IDS)


def test_a_profile_leaves_the_lookup_joint(monkeypatch):
    model = rst.EmbeddingCollection(tables())
    monkeypatch.delattr(rst.Embedding, "forward")
    with rst.profile(model):
        model(IDS)


@pytest.mark.parametrize(
    "change",
    [
        rst.revert,
        lambda x: prune.identity(x, "weight"),
        lambda x: parametrize.register_parametrization(x, "weight", nn.Tanh()),
    ],
)
def test_a_table_that_is_no_longer_plain_raises(change):
    (model := rst.EmbeddingCollection(tables()))(IDS)
    change(model["a"])
    with pytest.raises(TypeError, match="'a'"):
        model(IDS)


def test_what_a_call_keeps_is_neither_copied_nor_holds_old_tables():
    model = rst.EmbeddingCollection(tables())
    expected, old = model(IDS).detach(), weakref.ref(model["a"])
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.a = nn.Embedding(9, 2)
    assert old() is None
    assert_close([x(IDS) for x in copies], [expected] * 2)
