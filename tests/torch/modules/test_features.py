"""Compares a collection's named features with PyTorch's functions on dense tables."""

import copy
import io
import random
from functools import partial
from itertools import accumulate, combinations_with_replacement, pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import rowsparse.torch as rst

HEIGHT, MODES = 12, (None, "sum", "mean", "max")


def random_input(rng, mode, has_end):
    """Return an input in any form, and the same as ids, offsets without an end, and weights."""
    bags = rng.choice([0, 1, 3, 5])
    form = rng.choice(["matrix", "jagged", "offsets"] if bags else ["matrix"])
    lengths = torch.full((bags,), 2) if form == "matrix" else torch.randint(4, (bags,))
    ends = F.pad(lengths.cumsum(0), (1, 0))
    ids = torch.randint(HEIGHT, (int(ends[-1]),))
    weights = None
    if mode == "sum" and form != "jagged" and rng.random() < 0.4:
        weights = torch.rand(len(ids), dtype=torch.float64, requires_grad=rng.random() < 0.3)
    given = ids.to(rng.choice([torch.int64, torch.int32]))
    if form == "jagged":
        given = torch.nested.nested_tensor_from_jagged(given, ends)
    elif form == "matrix":
        given = given.view(bags, 2)
        ids = ids if mode else ids.view(bags, 2)
        given = given if weights is None else (given, None, weights.view(bags, 2))
    elif mode:
        given = given, ends if has_end else ends[:-1], weights
    return given, (ids, ends[:-1], weights)


def dense_result(weight, table, mode, ids, offsets, weights):
    options = {"padding_idx": table.padding_idx, "max_norm": getattr(table, "max_norm", None)}
    rows = F.embedding(
        ids, weight, scale_grad_by_freq=getattr(table, "scale_grad_by_freq", False), **options
    )
    if mode is None:
        return rows
    rows = rows if weights is None else rows * weights[:, None].to(rows)
    bounds, results = [*offsets.tolist(), len(ids)], [rows[:0]]
    for a, b in pairwise(bounds):
        bag = rows[a:b][ids[a:b] != (-1 if table.padding_idx is None else table.padding_idx)]
        pooled = bag.max(0).values if mode == "max" and len(bag) else bag.sum(0)
        results.append((pooled / max(len(bag), 1) if mode == "mean" else pooled)[None])
    return torch.cat(results)


def random_model(rng, kinds, dtype=torch.float64):
    """Return a collection, a dense copy of each table, and each feature's table and mode."""
    tables, twins, features = {}, {}, {}
    for name in ("items", "b", "c")[: rng.randint(1, 3)]:
        width, own = rng.choice([3, 3, 4]), rng.choice(MODES[:3])
        options = {"padding_idx": rng.choice([None, None, 2]), "dtype": dtype}
        options |= {"mode": own, "include_last_offset": rng.random() < 0.3} if own else {}
        if rng.choice(kinds) == "dynamic":
            table = (rst.DynamicEmbeddingBag if own else rst.DynamicEmbedding)(width, **options)
            ids = torch.arange(HEIGHT)
            rows = copy.deepcopy(table)(ids[:, None] if own else ids)
        else:
            options |= rng.choice([{}, {}, {}, {"max_norm": 1.5}, {"scale_grad_by_freq": not own}])
            table = (nn.EmbeddingBag if own else nn.Embedding)(HEIGHT, width, **options)
            rows = nn.init.normal_(table.weight)
        tables[name], twins[name] = table, rows.detach().clone().requires_grad_()
        for k in range(rng.randint(1, 3)):
            modes = MODES[: 4 - (getattr(table, "scale_grad_by_freq", False) or rng.random() < 0.6)]
            features[f"{name}{k}"] = name, rng.choice(modes)
    stack = rng.random() < 0.3
    return rst.EmbeddingCollection(tables, features=features, stack=stack), tables, twins, features


def random_call(rng, tables, twins, features, every=False):
    names = rng.sample(list(features), len(features) if every else rng.randint(1, len(features)))
    given, expected = {}, {}
    for name in names:
        table, mode = features[name]
        has_end = getattr(tables[table], "include_last_offset", False)
        given[name], plain = random_input(rng, mode, has_end)
        expected[name] = dense_result(twins[table], tables[table], mode, *plain)
    return given, expected


def assert_same(results, expected, **tolerances):
    assert list(results) == list(expected)
    results = {name: x.values() if x.is_nested else x for name, x in results.items()}
    assert_close(results, expected, **tolerances)
    return results


@pytest.mark.parametrize("way", ["plain", "hooked", "reverted"])
@pytest.mark.parametrize("seed", range(30))
def test_training_equals_dense_tables(seed, way):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    kinds = (
        ["fixed"] if way == "reverted" else [["fixed"], ["dynamic"], ["fixed", "dynamic"]][seed % 3]
    )
    model, tables, twins, features = random_model(rng, kinds)
    is_stacked = any("_stacks" in name for name, _ in model.named_parameters())
    if way == "hooked":
        model["items"].register_forward_hook(lambda *_: None)
    model = rst.revert(model) if way == "reverted" else copy.deepcopy(model)
    kind = torch.optim.SGD if way == "reverted" else rst.optim.SGD
    optimizers = [
        kind(model.parameters(), lr=0.1, momentum=0.5),
        torch.optim.SGD(twins.values(), lr=0.1, momentum=0.5),
    ]
    for _ in range(4):
        given, expected = random_call(rng, tables, twins, features, is_stacked)
        results = assert_same(model(given), expected, rtol=1e-5, atol=1e-5)
        used = [name for k, name in enumerate(given) if is_stacked or not k or rng.random() < 0.7]
        heads = [torch.randn_like(expected[name]) for name in used]
        for optimizer, found in zip(optimizers, (results, expected), strict=True):
            optimizer.zero_grad()
            torch.autograd.backward([found[name] for name in used], heads)
            optimizer.step()


@pytest.mark.parametrize("seed", range(12))
def test_served_features(seed, tmp_path):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    model, tables, twins, features = random_model(rng, ["fixed", "dynamic"], torch.float32)
    for table in model.values():
        table(torch.arange(HEIGHT)[:, None])
    rst.publish(model, tmp_path)
    rst.serve(model, tmp_path)
    for _ in range(5):
        with torch.no_grad():
            given, expected = random_call(rng, tables, twins, features)
            assert_same(model(given), expected, rtol=1e-5, atol=1e-5)


def shared(table):
    return rst.EmbeddingCollection({"t": table}, features={"one": "t", "bag": ("t", "sum")})


@pytest.mark.parametrize("hooked", [False, True])
def test_a_call_is_one_lookup_of_all_keys(hooked):
    torch.manual_seed(0)
    alone = rst.DynamicEmbedding(4, min_count=2, capacity=12)
    model = shared(copy.deepcopy(alone))
    if hooked:
        model["t"].register_forward_hook(lambda *_: None)
    for keys in torch.randint(30, (30, 9)):
        with torch.no_grad():
            results, rows = model({"bag": keys[:6].view(3, 2), "one": keys[6:]}), alone(keys)
        assert_close(results, {"bag": rows[:6].view(3, 2, 4).sum(1), "one": rows[6:]})
        assert_close(model["t"].keys(), alone.keys())


@pytest.mark.both_backends
def test_weights_learn_and_results_can_be_changed_in_place():
    model, ids = shared(nn.Embedding(HEIGHT, 4)), torch.tensor([[1, 2], [2, 3]])
    twin = model["t"].weight.detach().clone().requires_grad_()
    ours, theirs = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    for weights in (ours, ours.detach()):
        results = model({"one": ids, "bag": (ids, None, weights)})
        (results["one"].relu_().sum() + results["bag"].mul_(2).sum()).backward()
    (twin[ids].relu().sum() + 2 * (twin[ids] * theirs[..., None]).sum()).backward()
    assert_close((ours.grad, model["t"].weight.grad.to_dense()), (theirs.grad, 2 * twin.grad))


@pytest.mark.parametrize("stack", [False, True])
def test_frozen_tied_hooked_and_file_backed_tables(stack, tmp_path):
    tables = nn.ModuleDict({name: nn.Embedding(HEIGHT, 4) for name in "abcd"})
    tables["b"].weight, _ = tables["a"].weight, tables["c"].requires_grad_(False)
    twins, ids = copy.deepcopy(tables), torch.tensor([1, 2, 1])
    tables["d"] = rst.Embedding(HEIGHT, 4, folder=tmp_path)
    tables["d"].load_state_dict(twins["d"].state_dict())
    model = rst.EmbeddingCollection(tables, stack=stack)
    model["d"].weight.register_hook(lambda g: 2 * g)
    for names, used in (("cad", "a"), ("dbca", "abd")):
        results, expected = model(dict.fromkeys(names, ids)), {x: twins[x](ids) for x in names}
        assert not assert_same(results, expected)["c"].requires_grad
        for found in (results, expected):
            sum(found[x].square().sum() for x in used).backward()
    assert_close(
        next(x for x in model.parameters() if x.requires_grad).grad.to_dense(),
        twins["a"].weight.grad,
    )
    assert_close(model["d"].weight.grad.to_dense(), 2 * twins["d"].weight.grad)


@pytest.mark.parametrize("tables", [1, 3])
@pytest.mark.parametrize("bags", [300, 5000])
def test_batches_that_are_shared_among_threads(tables, bags):
    twins = nn.ModuleList(nn.Embedding(500, 32, dtype=torch.float64) for _ in range(tables))
    features = {f"{k} {mode}": (k, mode) for k in range(tables) for mode in (None, "mean")}
    model = rst.EmbeddingCollection(copy.deepcopy(twins), features=features)
    optimizers = rst.optim.Adam(model.parameters()), torch.optim.Adam(twins.parameters())
    for step in range(3):
        given = {name: torch.randint(200, (bags, 4)) + 150 * (step % 2) for name in features}
        rows = {name: twins[k](given[name]) for name, (k, _) in features.items()}
        expected = {name: x.mean(1) if features[name][1] else x for name, x in rows.items()}
        for optimizer, found in zip(
            optimizers, (assert_same(model(given), expected), expected), strict=True
        ):
            optimizer.zero_grad()
            sum(x.sin().sum() for x in found.values()).backward()
            optimizer.step()


@pytest.mark.both_backends
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_every_mode_on_one_table(is_dynamic):
    table = rst.DynamicEmbedding(4, padding_idx=2) if is_dynamic else rst.Embedding(5, 4, 2)
    twin = table(torch.arange(5)).detach().requires_grad_()
    features = {str(mode): ("t", mode) for mode in MODES}
    model = rst.EmbeddingCollection({"t": table}, features=features)
    ids, offsets = torch.tensor([4, 2, 1, 3, 1]), torch.tensor([0, 3, 3])
    expected = {str(x): dense_result(twin, table, x, ids, offsets, None) for x in MODES}
    results = assert_same(model({str(x): (ids, offsets) if x else ids for x in MODES}), expected)
    for found in (results, expected):
        sum(x.sin().sum() for x in found.values()).backward()
    rst.optim.SGD(model.parameters(), lr=1).step()
    assert_close(table(torch.arange(5)), twin - twin.grad)


def test_ids_that_differ_from_the_earlier_ones_in_shape_stride_or_type():
    model, ids = shared(table := nn.Embedding(HEIGHT, 4)), torch.arange(HEIGHT).view(3, 4)
    for other in (ids.flip(0), ids.view(4, 3), ids.view(4, 3).T, ids.int()):
        for x in (ids, ids, ids, other):
            rows = table.weight.detach()[x.clone()]
            assert_close(model({"one": x, "bag": x}), {"one": rows, "bag": rows.sum(1)})


IDS = torch.tensor([1, 2, 3])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("name", "given", "error"),
    [
        ("other", IDS, KeyError),
        ("one", IDS + HEIGHT, IndexError),
        ("one", (IDS, IDS), TypeError),
        ("one", IDS.float(), TypeError),
        ("one", None, TypeError),
        ("bag", IDS, ValueError),
        ("bag", (IDS, IDS), ValueError),
        ("bag", (IDS, torch.tensor([0, 2, 1])), ValueError),
        ("bag", (IDS, torch.tensor([0, 4])), ValueError),
        ("bag", (-IDS, IDS - 1), IndexError),
        ("bag", (IDS, IDS - 1, torch.ones(2)), ValueError),
        ("mean", (IDS, IDS - 1, torch.ones(3)), NotImplementedError),
    ],
)
def test_bad_input_names_the_feature_and_changes_nothing(name, given, error, hooked):
    tables = {"keys": rst.DynamicEmbedding(4), "t": nn.Embedding(HEIGHT, 4)}
    features = {"one": "t", "bag": ("t", "sum"), "mean": ("t", "mean")}
    model = rst.EmbeddingCollection(tables, features=features)
    if hooked:
        model["t"].register_forward_hook(lambda *_: None)
    given = tree_map_only(torch.Tensor, lambda x: x.to(torch.get_default_device()), given)
    for others in ({}, {"keys": torch.tensor([1, 2, 3])}):
        with pytest.raises(error, match=f"feature '{name}'"):
            model({**others, name: given})
    assert not len(model["keys"].keys())


@pytest.mark.parametrize("way", ["plain", "hooked", "reverted"])
def test_a_matrix_of_empty_bags(way):
    features = {mode: ("t", mode) for mode in MODES[1:]}
    model = rst.EmbeddingCollection({"t": nn.EmbeddingBag(3, 4)}, features=features)
    if way == "hooked":
        model["t"].register_forward_hook(lambda *_: None)
    model = rst.revert(model) if way == "reverted" else model
    results = model(dict.fromkeys(features, torch.zeros(3, 0, dtype=torch.long)))
    assert_close(results, dict.fromkeys(features, torch.zeros(3, 4)))


@pytest.mark.parametrize("kind", [partial(rst.Embedding, 9), rst.DynamicEmbedding])
@pytest.mark.parametrize("used", "ab")
@pytest.mark.parametrize("modes", [*combinations_with_replacement(MODES, 2)])
def test_a_table_whose_result_is_unused_gets_no_gradient(modes, used, kind):
    features = {name: (name, mode) for name, mode in zip("ab", modes, strict=True)}
    model = rst.EmbeddingCollection({name: kind(4) for name in "ab"}, features=features)
    model(dict.fromkeys("ab", IDS[None]))[used].sum().backward()
    assert [name for name, x in model.items() if x.weight.grad is not None] == [used]


def test_a_full_table_names_its_features():
    with pytest.raises(RuntimeError, match=r"feature 'one' and feature 'bag'.*capacity"):
        shared(rst.DynamicEmbedding(4, capacity=2))({"one": IDS, "bag": IDS[None]})


@pytest.mark.parametrize("given", ["u", ("t", "median"), ("t",), None])
def test_bad_declarations(given):
    with pytest.raises((TypeError, ValueError), match="'f'"):
        rst.EmbeddingCollection({"t": nn.Embedding(3, 4)}, features={"f": given})


class Keyed:
    """Has the methods of TorchRec's `KeyedJaggedTensor`, for two bags of "bag" and some others."""

    def __init__(self, other, offsets, weights=None, inverse=None):
        self.keys, self.values = lambda: ["bag", other], lambda: torch.arange(5)
        self.offsets, self.weights_or_none = lambda: torch.tensor(offsets), lambda: weights
        self.variable_stride_per_key = lambda: len(offsets) != 5
        self.stride_per_key = lambda: [2, len(offsets) - 3]
        self.inverse_indices_or_none = lambda: inverse


@pytest.mark.parametrize("max_norm", [None, 100.0])
def test_a_keyed_jagged_tensor(max_norm):
    table = nn.EmbeddingBag(5, 4, max_norm, mode="sum", include_last_offset=True)
    model = rst.EmbeddingCollection(
        {"t": table}, features={"bag": "t", "b": "t", "one": ("t", None)}
    )
    w = table.weight.detach().clone()
    results = model(Keyed("one", [0, 2, 2, 3, 5]))
    assert_close(results["bag"], torch.stack([w[:2].sum(0), 0 * w[0]]))
    assert_close(results["one"].unbind(), (w[2:3], w[3:]))
    one = SimpleNamespace(values=IDS.clone, weights_or_none=lambda: None)
    one.offsets = torch.tensor([0, 1, 3]).clone
    results = model({"bag": one, "one": one})
    assert_close(results["bag"], torch.stack([w[1], w[2] + w[3]]))
    assert_close(results["one"].unbind(), (w[1:2], w[2:4]))
    inverse = ["b", "bag"], torch.tensor([[0, 0, 0], [1, 0, 1]])
    results = model(Keyed("b", [0, 1, 2, 5], torch.full((5,), 2.0), inverse))
    assert_close(results, {"bag": 2 * w[[1, 0, 1]], "b": 2 * w[2:].sum(0).expand(3, 4)})
    with pytest.raises(ValueError, match="feature 'b'"):
        model(Keyed("b", [0, 1, 2, 3, 6]))


@pytest.mark.parametrize("seed", range(20))
def test_keyed_jagged_tensors_train_as_dense_tables(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    model, tables, twins, features = random_model(rng, [["fixed"], ["dynamic"]][seed % 2])
    optimizers = rst.optim.SGD(model.parameters(), 0.1), torch.optim.SGD(twins.values(), 0.1)
    for is_weighted in (False, True, False):
        names = [name for name, (_, mode) in features.items() if mode == "sum" or not is_weighted]
        counts = [rng.choice([2, 2, 0, 3]) for _ in names]
        offsets = F.pad(torch.randint(4, (sum(counts),)).cumsum(0), (1, 0))
        ids = torch.randint(HEIGHT, (int(offsets[-1]),))
        weights, expected = torch.rand(len(ids)) if is_weighted else None, {}
        for name, (a, b) in zip(names, pairwise(accumulate(counts, initial=0)), strict=True):
            (table, mode), own = features[name], slice(offsets[a], offsets[b])
            plain = ids[own], offsets[a:b] - offsets[a], weights[own] if is_weighted else None
            expected[name] = dense_result(twins[table], tables[table], mode, *plain)
        keyed = SimpleNamespace(
            keys=names.copy,
            values=ids.clone,
            offsets=offsets.int,
            weights_or_none=weights.clone if is_weighted else lambda: None,
            variable_stride_per_key=lambda: True,
            stride_per_key=counts.copy,
        )
        results = assert_same(model(keyed), expected, rtol=1e-5, atol=1e-5)
        for optimizer, found in zip(optimizers, (results, expected), strict=True) if names else ():
            optimizer.zero_grad()
            sum(x.sin().sum() for x in found.values()).backward()
            optimizer.step()


class Towers(nn.Module):
    def __init__(self, table):
        super().__init__()
        features = {"one": "items", "bag": ("items", "mean")}
        self.tables = rst.EmbeddingCollection({"items": table}, features=features)

    def forward(self, ids, offsets):
        results = self.tables({"one": ids, "bag": (ids, offsets)})
        return torch.cat([results["one"], results["bag"]])


@pytest.mark.parametrize("way", ["compile", "dynamic", "fx", "export", "reverted"])
def test_tracers(way):
    model = Towers(rst.DynamicEmbedding(4) if way == "dynamic" else nn.Embedding(HEIGHT, 4))
    twin, arguments = copy.deepcopy(model), (IDS, torch.tensor([0, 2]))
    if way in ("compile", "dynamic"):
        traced = torch.compile(model, backend="aot_eager", fullgraph=way == "compile")
    elif way == "fx":
        traced = torch.fx.symbolic_trace(model)
    else:
        model = rst.revert(model) if way == "reverted" else model
        traced = torch.export.export(model, arguments).module()
    results = [x(*arguments) for x in (traced, twin)]
    assert_close(*results)
    torch.autograd.backward([x.square().sum() for x in results])
    assert_close(*[next(x.parameters()).grad.to_dense() for x in (traced, twin)])


@pytest.mark.parametrize("stack", [False, True])
def test_it_has_the_methods_of_its_container(stack):
    model = rst.EmbeddingCollection({x: nn.Embedding(3, 2) for x in ("items", "keys")}, stack=stack)
    listed = rst.EmbeddingCollection([nn.Embedding(3, 2), nn.Embedding(3, 2)], stack=stack)
    set_model_state_dict(model, state := get_model_state_dict(model))
    assert list(state) == ["items.weight", "keys.weight"]
    assert_close(model.items.weight, state["items.weight"])
    use = torch.compile(lambda: (model.items(IDS - 1), [*model.keys()]), backend="eager")
    assert_close(use()[0], state["items.weight"])
    assert stack or rst.EmbeddingCollection([model.items])[0] is model["items"]
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for x in (model, rst.revert(loaded)):
        assert list(x) == list(x.keys()) == ["items", "keys"] and len(x) == 2
        assert list(x.items()) == [*zip(x, x.values(), strict=True)] == [(k, x[k]) for k in x]
        assert "keys" in x and "values" not in x and x({}) == {}
    assert list(listed) == [listed[0], listed[1]] and listed[1] in listed and "0" not in listed
