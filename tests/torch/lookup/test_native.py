"""The native call of a lookup, on random tables and batches, against a reference in float64."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.kernels import native_lookup
from rowsparse.torch.lookup import native

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
STORED = "float32", "float16", "int8"
KEYS = np.array([-(2**63), -7, -1, 0, 5, 2**40, 2**63 - 1, 11, 12])  # The last two have no row.


class Table(NamedTuple):
    height: int | None  # None for a dynamic table
    width: int
    mode: str | None
    padding: int | None
    trains: bool


class Batch(NamedTuple):
    arguments: tuple  # the input, offsets and weights
    bags: list  # for each table, the range of each example's ids in the flat input


@pytest.fixture(autouse=True)
def shared_when_small(monkeypatch):
    """Have threads share all but the smallest batches."""
    before = rs.get_num_threads()
    for module in ("rowsparse.backends.cpu.batch", native_lookup.__name__):
        monkeypatch.setattr(f"{module}.PER_THREAD", 64)
    yield
    rs.set_num_threads(before)


@pytest.fixture
def finished(monkeypatch):
    """Return a list that says for each native call whether it gave the result."""
    found, run = [], native.Call.run

    def recorded(*arguments):
        found.append((result := run(*arguments)) is not None)
        return result

    monkeypatch.setattr(native.Call, "run", recorded)
    return found


def pick(rng, values):
    return values[rng.integers(len(values))]


def random_tables(rng, stacks=False, has_keys=False):
    """Return some tables. Those of one stack are pooled alike, as the native call needs."""
    modes = pick(rng, [[None, "sum"], ["sum"], [None], [None, "sum", "mean", "max"], ["mean"]])
    widths, padded, tables, kinds = pick(rng, [[4], [1, 4, 20]]), rng.random() < 0.4, [], {}
    for _ in range(pick(rng, [1, 1, 2, 5])):
        width, mode, trains = pick(rng, widths), pick(rng, modes), rng.random() < 0.8
        if stacks:
            mode, trains = kinds.setdefault(width, (mode, trains))
        height = None if has_keys and rng.random() < 0.5 else pick(rng, [1, 7, 300])
        padding = int(rng.integers(-height, height) if height else pick(rng, [-1, 0, 11]))
        padding = padding if padded and rng.random() < 0.7 else None
        tables.append(Table(height, width, mode, padding, trains and mode != "max"))
    return tables


def module_for(table, values=None):
    height, width, mode, padding, trains = table
    options = {"padding_idx": padding} | ({"mode": mode} if mode else {})
    if height is None:
        module = (rst.DynamicEmbeddingBag if mode else rst.DynamicEmbedding)(width, **options)
        if values is not None:
            kept = torch.tensor([key != padding for key in KEYS[:-2].tolist()])
            module.insert(torch.from_numpy(KEYS[:-2])[kept], values[kept])
        return module
    values = torch.zeros(height, width) if values is None else values.clone()
    kind = nn.EmbeddingBag if mode else nn.Embedding
    return kind.from_pretrained(values, freeze=not trains, **options)


def model_of(modules, is_collection, stacks):
    return (
        rst.EmbeddingCollection(modules, stack=stacks) if is_collection else rst.convert(*modules)
    )


def random_batch(rng, tables, is_collection):
    count, examples = len(tables), pick(rng, [1, 3, 70, 150])
    pools = np.array([x.mode is not None for x in tables])
    has_offsets = rng.random() < 0.6 and (is_collection or pools[0])
    lengths = np.full((count, examples), pick(rng, [1, 3]) if pools.all() else 1)
    if has_offsets and rng.random() < 0.7:
        lengths[pools] = rng.integers(0, 5, lengths[pools].shape)
        lengths[0, 0] = max(lengths[0, 0], 1)
    ends = lengths.cumsum().reshape(lengths.shape)
    if not has_offsets:
        ends = lengths.cumsum().reshape(examples, count).T
    bags = [[*map(range, stops - n, stops)] for stops, n in zip(ends, lengths, strict=True)]
    ids = np.empty(lengths.sum(), np.int64)
    for table, own in zip(tables, bags, strict=True):
        places = [k for bag in own for k in bag]
        ids[places] = rng.choice(KEYS if table.height is None else table.height, len(places))
    input, offsets, weights = torch.from_numpy(ids), None, None
    if has_offsets:
        offsets = torch.from_numpy(np.r_[0, ends.ravel()][: None if is_collection else -1])
    elif is_collection or pools[0]:
        input = input.view(examples, *[count] * is_collection, -1)
    takes_weights = all(x.mode in (None, "sum") for x in tables) and (is_collection or pools[0])
    if takes_weights and rng.random() < 0.4:
        weights = torch.from_numpy(rng.standard_normal(input.shape)).to(pick(rng, FLOATS))
    if all(x.height for x in tables) and rng.random() < 0.2:
        input = input.int()
    return Batch((input, offsets, weights)[: 3 if is_collection or pools[0] else 1], bags)


def reference(tables, rows, batch, head=None):
    """Return the result, and each table's gradient for that of the result. `rows` go by id."""
    input, _, weights = (*batch.arguments, None, None)[:3]
    ids = input.ravel().tolist()
    factors = np.ones(len(ids)) if weights is None else weights.double().numpy().ravel()
    results, gradients, column = [], [], 0
    for (height, width, mode, padding, _), values, bags in zip(
        tables, rows, batch.bags, strict=True
    ):
        padding = padding % height if height and padding is not None else padding
        out, gradient = np.zeros((len(bags), width)), np.zeros((height or 0, width))
        for example, bag in enumerate(bags):
            kept = [k for k in bag if ids[k] != padding or (height and mode is None)]
            scales = factors[kept] / (len(kept) if mode == "mean" else 1)
            terms = [values[ids[k]] * scale for k, scale in zip(kept, scales, strict=True)]
            if terms:
                out[example] = np.max(terms, 0) if mode == "max" else np.sum(terms, 0)
            for k, scale in zip(kept, scales, strict=True):
                if head is not None and ids[k] != padding:
                    gradient[ids[k]] += scale * head[example, column : column + width]
        results.append(out)
        gradients.append(gradient)
        column += width
    return np.hstack(results), gradients


def assert_rounded(found, wanted, dtype, slack=1e-12):
    found = found.detach().to_dense().double().numpy()
    np.testing.assert_allclose(found, wanted, rtol=torch.finfo(dtype).eps, atol=slack)


def for_any_threads(model, batch, finished):
    """Return the result of a batch, which the native call must give alike on any threads."""
    results = []
    for threads in (1, 2, 5):
        rs.set_num_threads(threads)
        finished.clear()
        with torch.no_grad():
            results.append(model(*batch.arguments))
        assert finished == [True]
    assert all(torch.equal(x.view(torch.uint8), results[0].view(torch.uint8)) for x in results)
    return results[0]


def assert_refuses_bad_input(rng, model, tables, batch):
    input, *rest = batch.arguments
    number = rng.integers(len(tables))
    if (height := tables[number].height) and (bag := pick(rng, batch.bags[number])):
        for bad in (-1, height, -(2**63), 2**63 - 1):
            (ids := input.long().clone()).view(-1)[pick(rng, bag)] = bad
            with pytest.raises(IndexError, match=f"input holds {bad}, which is out of range"):
                model(ids, *rest)
    if rest and rest[0] is not None:
        for place, bad in ((0, 1), (-1, len(input) + 1), (rng.integers(len(rest[0])), -1)):
            (offsets := rest[0].clone())[place] = bad
            with pytest.raises((ValueError, IndexError), match="offsets"):
                model(input, offsets, rest[1])


def random_rows(rng, tables, dtype=torch.float32):
    shapes = [(x.height or len(KEYS) - 2, x.width) for x in tables]
    return [torch.from_numpy(rng.standard_normal(shape)).to(dtype) for shape in shapes]


@pytest.mark.parametrize("seed", range(60))
def test_trained_tables(seed, finished):
    rng, dtype, stacks = np.random.default_rng(seed), FLOATS[seed % 4], seed % 3 == 0
    tables = random_tables(rng, stacks)
    rows, is_collection = random_rows(rng, tables, dtype), len(tables) > 1 or stacks
    model = model_of([*map(module_for, tables, rows)], is_collection, stacks)
    rows = [x.double().numpy() for x in rows]
    for _ in range(4):
        batch = random_batch(rng, tables, is_collection)
        out = for_any_threads(model, batch, finished)
        head = torch.from_numpy(rng.standard_normal(out.shape)).to(dtype)
        wanted, gradients = reference(tables, rows, batch, head.double().numpy())
        assert_rounded(out, wanted, dtype, 1e-7 if dtype is torch.float16 else 1e-12)
        assert_refuses_bad_input(rng, model, tables, batch)
        for threads in (1, 2) * any(x.trains for x in tables):
            rs.set_num_threads(threads)
            model.zero_grad()
            (again := model(*batch.arguments)).backward(head)
            assert torch.equal(again, out)
            groups = {}
            for k, table in enumerate(tables):
                groups.setdefault(table.width if stacks else k, []).append(k)
            for parameter, group in zip(model.parameters(), groups.values(), strict=True):
                if parameter.requires_grad:
                    joined = np.vstack([gradients[k] for k in group])
                    assert_rounded(parameter.grad, joined, dtype, 1e-7)


@pytest.mark.parametrize("seed", range(60))
def test_served_tables(seed, finished, tmp_path):
    rng, stored = np.random.default_rng(seed), STORED[seed % 3]
    tables = random_tables(rng, has_keys=seed % 2)
    is_collection = len(tables) > 1 or seed % 5 == 0
    modules = [*map(module_for, tables, random_rows(rng, tables))]
    trained = model_of(modules, is_collection, False)
    model = model_of([*map(module_for, tables)], is_collection, False)
    for _ in range(3):  # The later versions have their rows in several files.
        rst.publish(trained, tmp_path, dtype=stored)
        model = rst.serve(model, tmp_path)
        rows = []
        for table, module in zip(
            tables,
            [model[k] for k in range(len(tables))] if is_collection else [model],
            strict=True,
        ):
            values = module.weight.numpy().astype(np.float64)
            if table.height is None:
                known = zip(module.keys().tolist(), values[1:], strict=True)
                values = dict.fromkeys(KEYS.tolist(), values[0]) | dict(known)
            rows.append(values)
        for _ in range(2):
            batch = random_batch(rng, tables, is_collection)
            out, wanted = for_any_threads(model, batch, finished), reference(tables, rows, batch)[0]
            assert_rounded(out, wanted, torch.float32, 2e-6 if stored == "int8" else 1e-12)
            assert_refuses_bad_input(rng, model, tables, batch)
        if learning := [x for x in trained.parameters() if x.requires_grad]:
            trained.zero_grad()
            trained(*random_batch(rng, tables, is_collection).arguments).sum().backward()
            rst.optim.SGD(learning, lr=0.001).step()


@pytest.mark.parametrize("is_served", [False, True])
def test_ids_after_the_last_bag_are_not_read(is_served, finished, tmp_path):
    rng, tables = np.random.default_rng(0), [Table(7, 4, "sum", None, True)]
    (rows,) = random_rows(rng, tables)
    model = rst.convert(nn.EmbeddingBag(7, 4, mode="sum", include_last_offset=True, _weight=rows))
    if is_served:
        rst.publish(model, tmp_path)
        model = rst.serve(rst.EmbeddingBag(7, 4, mode="sum", include_last_offset=True), tmp_path)
    for lengths in (rng.integers(0, 4, 90), np.full(90, 2), np.full(90, 1), np.full(90, 0)):
        offsets = np.r_[0, lengths.cumsum()]
        ids = np.r_[rng.integers(7, size=offsets[-1]), [99] * 90]
        bags = [[*map(range, offsets, offsets[1:])]]
        batch = Batch((torch.from_numpy(ids), torch.from_numpy(offsets), None), bags)
        wanted = reference(tables, [rows.double().numpy()], batch)[0]
        assert_rounded(for_any_threads(model, batch, finished), wanted, torch.float32)
