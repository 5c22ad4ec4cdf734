"""Tests collections of every kind of table, stacked or not, and their tables alone."""

import copy
import io
import pickletools
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.copies import through_a_pickle
from tests.support.embeddings import is_behind
from tests.support.features import EVERY_KIND, assert_trains_as_apart, build, call, random_batch
from tests.support.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("holder", ["stacked", "unstacked"])
@pytest.mark.parametrize("name", rst.optim.__all__)
def test_every_kind_trains_as_it_would_apart(name, holder):
    assert_trains_as_apart(EVERY_KIND, holder, name)


def two_tables(stack=True, **options):
    torch.manual_seed(0)
    tables = nn.ModuleDict({"user": nn.Embedding(9, 2), "item": nn.Embedding(7, 2, **options)})
    return rst.EmbeddingCollection(copy.deepcopy(tables), stack=stack), tables


def test_unstacked_tables_keep_their_parameters():
    tables = nn.ModuleDict(
        {"user": nn.Embedding(9, 2), "item": nn.EmbeddingBag(7, 2, include_last_offset=True)}
    )
    twin, before = copy.deepcopy(tables), list(tables.named_parameters())
    ours = rst.EmbeddingCollection(tables, stack=False)
    assert list(ours.named_parameters()) == before and ours["item"] is ours[-1] is tables["item"]
    ids, offsets = torch.tensor([8, 1, 2]), torch.tensor([0, 1, 3])
    for frozen in (None, "user"):
        for model, library in ((ours, rst.optim), (twin, torch.optim)):
            if frozen:
                model[frozen].requires_grad_(False)
            groups = [{"params": model[x].parameters(), "lr": k} for k, x in enumerate(twin, 1)]
            model.zero_grad()
            parts = twin["user"](ids[:1]), twin["item"](ids[1:], torch.tensor([0, 2]))
            (ours(ids, offsets) if model is ours else torch.cat(parts, 1)).sin().sum().backward()
            library.Adagrad(groups).step()
    assert ours["user"].weight.grad is None
    assert_close(ours.state_dict(), twin.state_dict())
    assert_close(ours(ids, offsets), rst.revert(copy.deepcopy(ours))(ids, offsets))
    ours.user = nn.Embedding.from_pretrained(torch.ones(9, 3))
    assert ours(ids, offsets)[0, :3].tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="'user'"):
        ours.user = nn.Linear(1, 1)


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("min_count", [1, 2])
def test_one_table_under_two_names(stack, min_count):
    keys, fixed = (
        rst.DynamicEmbedding(2, min_count=min_count),
        rst.Embedding(9, 2, scale_grad_by_freq=True),
    )
    apart = nn.ModuleList([keys, fixed, keys, fixed])
    ours = rst.EmbeddingCollection(copy.deepcopy(apart), stack=stack)
    ids = torch.tensor([[1, 1, 1, 1], [2, 1, 3, 4]])
    results = ours(ids), torch.cat([table(x) for table, x in zip(apart, ids.T, strict=True)], 1)
    assert_close(*results)
    for out, model in zip(results, (ours, apart), strict=True):
        out.sin().sum().backward()
        rst.optim.SGD(model.parameters(), lr=1).step()
    assert_close(ours.state_dict(), apart.state_dict())


def test_unstacked_tables_are_read_in_place_whatever_their_strides():
    tables = [nn.Embedding(100_000, 4) for _ in range(3)]
    tables[2].weight.data = tables[2].weight.data.T.contiguous().T
    ids = torch.tensor([[99_999, 5, 7]])
    assert peak_bytes(lambda: rst.EmbeddingCollection(tables, stack=False)(ids)) < 400_000
    expected = torch.cat([table.weight[k] for table, k in zip(tables, ids[0], strict=True)])
    assert_close(rst.EmbeddingCollection(tables, stack=False)(ids)[0], expected)


@pytest.mark.parametrize("way", ["eager", "compiled", "copied", "pickled"])
def test_a_history_is_looked_up_in_a_stacked_table(way):
    ours, twin = two_tables(padding_idx=0)
    model = nn.ModuleDict({"features": ours, "history": ours["item"]})
    clone = {"copied": copy.deepcopy, "pickled": through_a_pickle}
    model = clone.get(way, lambda x: x)(model)
    assert model.history is model.features.item and isinstance(model.history, rst.Embedding)

    def loss(ids, history):
        return (model.features(ids)[:, 2:] * model.features["item"](history).sum(1)).sin().sum()

    loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if way == "compiled" else loss
    optimizers = [
        library.SGD(x.parameters(), lr=0.1, momentum=0.9)
        for x, library in ((model, rst.optim), (twin, torch.optim))
    ]
    for step in range(4):
        ids, history = torch.tensor([[step, step + 1]]), torch.tensor([[0, 6 - step, 2]])
        loss(ids, history).backward()
        (twin["item"](ids[:, 1]) * twin["item"](history).sum(1)).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    (stack,) = model.parameters()
    assert is_behind(stack)
    assert_close(model.history.weight, twin["item"].weight)
    assert list(model.state_dict()) == ["features.user.weight", "features.item.weight"]
    assert rst.revert(model).history.weight is model.features.item.weight
    assert type(model.history) is nn.Embedding


def test_a_stacked_table_is_a_view_of_its_rows():
    ours, twin = two_tables()
    item = ours["item"]
    assert item.num_embeddings == len(item.weight) == 7
    nn.init.ones_(item.weight)
    assert ours(torch.tensor([[8, 0]])).tolist() == [[*twin["user"].weight[8].tolist(), 1, 1]]
    with pytest.raises(IndexError, match="7 rows"):
        item(torch.tensor([7]))
    for change in (
        lambda: item.requires_grad_(False),
        lambda: item.weight.requires_grad_(False),
        lambda: setattr(item.weight, "requires_grad", False),
        lambda: setattr(item.weight, "data", torch.zeros(7, 2)),
        lambda: setattr(item, "weight", nn.Parameter(torch.zeros(7, 2))),
        lambda: setattr(ours, "item", nn.Embedding(7, 2)),
    ):
        with pytest.raises(RuntimeError, match="stack=False"):
            change()
    assert not ours.eval().requires_grad_(False)["item"].training and not item.weight.requires_grad
    for key, error in (("other", KeyError), (2, IndexError), (0.0, TypeError)):
        with pytest.raises(error):
            ours[key]


@pytest.mark.parametrize("way", ["compile", "fx", "export"])
def test_unstacked_tables_under_a_compiler(way):
    ours, twin = two_tables(stack=False)
    ids = torch.tensor([[8, 6], [8, 0]])
    run = {
        "compile": lambda: torch.compile(ours, fullgraph=True, backend="aot_eager"),
        "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(ours)),
        "export": lambda: torch.export.export(ours, (ids,)).module(),
    }[way]()
    assert_close(out := run(ids), torch.cat([twin["user"](ids[:, 0]), twin["item"](ids[:, 1])], 1))
    if way != "export":
        out.sum().backward()
        assert ours["user"].weight.grad.values().tolist() == [[2, 2]]


def test_a_collection_with_keys_is_compiled_around_and_never_exported():
    model, ids = (
        rst.EmbeddingCollection([nn.Embedding(3, 1), rst.DynamicEmbedding(1)]),
        torch.tensor([[2, -5]]),
    )
    assert_close(torch.compile(model, backend="aot_eager")(ids), model(ids))
    for trace in (
        lambda: torch.export.export(model, (ids,)),
        lambda: torch.fx.symbolic_trace(model),
    ):
        with pytest.raises(NotImplementedError, match="exported"):
            trace()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("holder", ["apart", "stacked", "unstacked"])
def test_pytorchs_checkpoint_package_follows_every_key(holder, tmp_path):
    model = nn.ModuleDict({"features": build(EVERY_KIND, holder)})
    optimizer, batch = rst.optim.Adam(model.parameters()), random_batch(EVERY_KIND, 4)
    call(model.features, EVERY_KIND, batch).sum().backward()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    assert (
        list(weights)
        == list(model.state_dict())
        == [f"features.{x}" for x in build(EVERY_KIND, "apart").state_dict()]
    )
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    other = nn.ModuleDict({"features": build(EVERY_KIND, holder)})
    its_optimizer = rst.optim.Adam(other.parameters())
    set_state_dict(other, its_optimizer, model_state_dict=weights, optim_state_dict=state)
    results = []
    for run, update in ((model, optimizer), (other, its_optimizer)):
        update.zero_grad()
        call(run.features, EVERY_KIND, batch).sum().backward()
        update.step()
        results.append(call(run.features, EVERY_KIND, batch))
    assert_close(*results)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("holder", ["stacked", "unstacked"])
def test_a_pickle_names_only_public_classes(holder):
    model = build(EVERY_KIND, holder)
    optimizer, batch = rst.optim.Adam(model.parameters()), random_batch(EVERY_KIND, 4)
    call(model, EVERY_KIND, batch).sum().backward()
    optimizer.step()
    torch.save((model, optimizer, model[0]), file := io.BytesIO())
    archive = zipfile.ZipFile(file)
    data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    named = {x for op, x, _ in pickletools.genops(data) if op.name == "GLOBAL" and "rowsparse" in x}
    public = [getattr(x, name) for x in (rst, rst.optim, rst.distributed) for name in x.__all__]
    classes = [x for x in public if isinstance(x, type)]
    assert named <= {f"{x.__module__} {x.__name__}" for x in classes}
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([*classes, nn.ModuleList]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(call(loaded, EVERY_KIND, batch), call(model, EVERY_KIND, batch))


def test_a_pickle_of_a_later_version_is_refused():
    state = rst.Embedding(1, 1).__getstate__()
    with pytest.raises(ValueError, match="later release"):
        rst.Embedding(1, 1).__setstate__({**state, "_rowsparse_version": 3})


@pytest.mark.parametrize("stack", [True, False])
def test_any_name_that_a_module_dict_takes(stack):
    tables = nn.ModuleDict({name: nn.Embedding(5, 2) for name in ("weight", "bias")})
    collection = rst.EmbeddingCollection(copy.deepcopy(dict(tables)), stack=stack)
    assert_close(collection.state_dict(), tables.state_dict())
    assert_close(collection(torch.tensor([[1, 2]]))[0, 2:], tables["bias"].weight[2])
    with pytest.raises(ValueError, match="cannot be named"):
        rst.EmbeddingCollection({"a.b": nn.Embedding(5, 2)}, stack=False)


def test_a_stacked_table_alone_is_saved_loaded_edited_traced_and_reverted():
    collection = rst.EmbeddingCollection({name: nn.Embedding(5, 2) for name in "ab"}, stack=True)
    before, ids = collection["a"].weight.detach().clone(), torch.tensor([1])
    collection["b"].load_state_dict({"weight": torch.ones(5, 2)})
    with torch.no_grad():
        collection["b"].weight *= 3
    assert_close(collection["b"].state_dict(), {"weight": torch.full((5, 2), 3.0)})
    assert_close(collection["a"].weight.detach(), before)

    class Model(nn.Module):
        def forward(self, ids):
            return self.tables["b"](ids)

    (model := Model()).tables = collection
    assert torch.fx.symbolic_trace(model)(ids).tolist() == [[3, 3]]
    assert rst.revert(model)(ids).tolist() == [[3, 3]]


def test_max_norm_with_weights_that_learn():
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        table, ids = nn.Embedding(5, 2, max_norm=0.5), torch.tensor([[1], [3]])
        weights = torch.ones(2, 1, requires_grad=True)
        look_up = rst.EmbeddingCollection([table]) if is_ours else None
        (look_up(ids, None, weights) if is_ours else table(ids[:, 0]) * weights).sum().backward()
        results.append(weights.grad)
    assert_close(*results)
