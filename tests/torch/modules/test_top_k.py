"""`rst.top_k` on every kind of table, against a full sort of what lookups give."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.kernels.top_k import as_results, best_entries
from rowsparse.ops.retrieval import checked_request
from rowsparse.torch.modules import searched_rows
from tests.support.top_k import assert_best, best_by_sorting, small_integers

HEIGHT, WIDTH = 1500, 19


def values(seed, height=HEIGHT):
    return torch.tensor(small_integers(np.random.default_rng(seed), height, WIDTH))


def check(table, rows, keys, loaded=None):
    """Search for few and many queries, for all rows, and with the best excluded."""
    rows, keys = rows.detach().double().cpu().numpy(), np.asarray(keys.cpu())
    for count, k in [(2, len(keys) + 2), (40, 7)]:
        queries = values(count, count)
        on_host = queries.cpu().numpy()
        for exclude in (None, best_by_sorting(on_host, rows, keys, 3)[1]):
            expected = best_by_sorting(on_host, rows, keys, k, exclude)
            found = rst.top_k(queries.requires_grad_(), table, k, exclude=exclude)
            assert_best(found, expected)
            assert not found[0].requires_grad and found[1].device == queries.device
            if loaded is not None:
                assert_best(rs.top_k(on_host, loaded, k, exclude=exclude), expected)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, rst.Embedding, rst.EmbeddingBag])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_fixed_tables_leave_out_their_padding(kind, dtype):
    table = kind.from_pretrained((rows := values(0)).to(dtype), padding_idx=-1)
    check(table, rows[:-1], torch.arange(HEIGHT - 1))
    scores, _ = rst.top_k(rows[0].to(dtype), table, 1)
    assert scores.dtype == torch.promote_types(dtype, torch.float32)


def test_a_computed_weight_is_searched():
    table = rst.Embedding.from_pretrained(values(0), freeze=False)
    nn.utils.parametrize.register_parametrization(table, "weight", nn.ReLU())
    check(table, values(0).relu(), torch.arange(HEIGHT))


@pytest.mark.parametrize("stack", [False, True])
def test_tables_of_a_collection_trained_and_served(stack, tmp_path):
    tables = {
        name: rst.EmbeddingBag.from_pretrained(values(n), padding_idx=0)
        for n, name in enumerate("ab")
    }
    collection = rst.EmbeddingCollection(tables, stack=stack)
    check(collection["b"], values(1)[1:], torch.arange(1, HEIGHT))
    rst.publish(collection, tmp_path)
    rst.serve(collection, tmp_path)
    check(collection["b"], values(1)[1:], torch.arange(1, HEIGHT), rs.load_tables(tmp_path)["b"])


KINDS = {
    "fixed": lambda _: rst.Embedding(HEIGHT, WIDTH),
    "in a folder": lambda folder: rst.Embedding(HEIGHT, WIDTH, folder=folder, device="cpu"),
    "dynamic": lambda _: rst.DynamicEmbedding(WIDTH),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pending_steps_are_applied(kind, tmp_path):
    table = KINDS[kind](tmp_path)
    optimizer = rst.optim.SGD(table.parameters(), lr=0.5, momentum=0.9, weight_decay=0.1)
    ids = torch.arange(HEIGHT, device=table.weight.device)
    for some in (ids, ids[:3], ids[5:9]):
        optimizer.zero_grad()
        table(some).square().sum().backward()
        optimizer.step()
    found = rst.top_k(values(0, 3), table, 9)
    assert_best(found, best_by_sorting(values(0, 3).cpu(), table(ids).detach().cpu(), None, 9))


def test_a_dynamic_table_gives_only_its_present_keys_and_stays_as_it_is():
    table, keys = rst.DynamicEmbedding(WIDTH, capacity=1000), torch.arange(HEIGHT) * -(2**50) + 7
    check(table, values(0, 0), keys[:0])
    for part in (slice(900), slice(900, None)):
        table.insert(keys[part], values(0)[part])
    table.remove(keys[::3])
    before = copy.deepcopy(table.state_dict())
    check(table, copy.deepcopy(table).eval()(table.keys()), table.keys())
    torch.testing.assert_close(table.state_dict(), before)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_served_tables_give_the_newest_rows(dtype, is_dynamic, tmp_path):
    make = (
        partial(rst.DynamicEmbedding, WIDTH)
        if is_dynamic
        else partial(rst.Embedding, HEIGHT, WIDTH)
    )
    table, server, ids = make(padding_idx=-1), make(padding_idx=-1), torch.arange(HEIGHT - 1)
    for version, some in enumerate([ids, ids[::40], ids[::60], ids[7:9]]):
        rows = values(version, len(some)) * (4 - version) / 7
        if is_dynamic:
            table.insert(some, rows)
            table.remove(ids[version::50])
        else:
            table.weight.data[some] = rows
        rst.publish(table, tmp_path, dtype=dtype)
        rst.serve(server, tmp_path)
        keys = table.keys() if is_dynamic else ids
        loaded = rs.load_tables(tmp_path)[""]
        check(server, torch.tensor(loaded[keys.cpu().numpy()]), keys, loaded)


@pytest.mark.parametrize("width", [1, 8, 19])
def test_estimates_from_int8_lose_no_row_among_nearly_equal_ones(width, tmp_path):
    rng = np.random.default_rng(width)
    rows = 1000 + rng.normal(size=(HEIGHT, width)) / 1000
    rst.publish(rst.Embedding.from_pretrained(torch.tensor(rows)), tmp_path, dtype="int8")
    table, queries = rs.load_tables(tmp_path)[""], rng.normal(size=(6, width)).astype("f4")
    queries *= np.float32([[1], [1], [1e-42], [1e36], [0], [np.inf]])
    assert_best(rs.top_k(queries, table, 9), best_by_sorting(queries, table[table.keys()], None, 9))


def test_an_empty_served_table(tmp_path):
    rst.publish(table := rst.DynamicEmbedding(WIDTH), tmp_path, dtype="int8")
    rst.serve(table, tmp_path)
    check(table, values(0, 0), torch.arange(0), rs.load_tables(tmp_path)[""])


def test_every_form_of_exclude():
    table, lists = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None]), [[4, 2], [], [9, 3]]
    tensors = [torch.tensor(x, dtype=torch.int32) for x in lists]
    jagged = torch.nested.nested_tensor(tensors, layout=torch.jagged)
    for exclude in (lists, tensors, jagged, torch.tensor([[4, 2], [-1, -1], [9, 3]])):
        keys = rst.top_k(torch.ones(3, 1), table, 2, exclude=exclude)[1]
        assert keys.tolist() == [[3, 1], [4, 3], [4, 2]]


def test_the_sieve_for_devices_loses_no_row(monkeypatch):
    monkeypatch.setattr(searched_rows, "_MOST_IN_TILE", 4000)
    monkeypatch.setattr(searched_rows, "_FIRST_TILE", 16)
    rows, queries = values(0), values(1, 5).cpu().numpy()
    rows[700, 3], queries[0, 0], queries[1] = torch.nan, np.inf, 0
    keys, times = -np.arange(HEIGHT), np.arange(HEIGHT) % 3 - 1
    for some in (queries, queries[2:]):
        request = checked_request(some, 6, None, WIDTH, np.dtype("f4"))
        scan = partial(searched_rows.sift_on_device, rows, keys, times)
        found = as_results(best_entries(request, HEIGHT, None, scan), request.dtype)
        assert_best(
            found, best_by_sorting(some, rows.cpu().numpy()[times >= 0], keys[times >= 0], 6)
        )


def test_bad_arguments():
    table, queries = rst.Embedding(5, 3), torch.ones(2, 3)
    for wrong in (table.weight, nn.Linear(3, 5), rst.EmbeddingCollection({"a": table})):
        with pytest.raises(TypeError, match="embedding module"):
            rst.top_k(queries, wrong, 1)
    with pytest.raises(ValueError, match="no values"):
        rst.top_k(queries, rst.Embedding(5, 3, device="meta"), 1)
    with pytest.raises(TypeError, match="queries must"):
        rst.top_k([[1.0] * 3], table, 1)
    with pytest.raises(ValueError, match="queries must"):
        rst.top_k(queries.T, table, 1)
