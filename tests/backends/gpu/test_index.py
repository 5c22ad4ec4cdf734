"""Tests the Triton kernels that sort, group and check ids."""

from unittest import mock

import numpy as np
import pytest
import torch

import rowsparse as rs
from rowsparse.backends import CPU, triton_on
from rowsparse.backends.bags import ANY_KEY, BagLayout
from rowsparse.backends.gpu import index
from tests.support.assertions import assert_close, assert_same_bits
from tests.support.tensors import to_numpy, to_torch

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("count", [1, 33, 700, 5000])
@pytest.mark.parametrize("limit", [300, 2**31 - 1, 2**63 - 1])
def test_both_sorts_are_stable(count, limit, device, rng, monkeypatch):
    ids = limit - 1 - rng.integers(300, size=count)
    order, (distinct, firsts) = ids.argsort(stable=True), np.unique(np.sort(ids), True)
    labels, spans = rng.integers(2**62, size=count), index._spans
    upload = triton_on(device).from_host
    for most_counted, most_spans in ((1000, 1024), (0, 2)):  # With two, a block takes turns.
        monkeypatch.setattr(index, "_MOST_COUNTED", most_counted)
        monkeypatch.setattr(index, "_spans", lambda n, *_, most=most_spans: spans(n, most))
        for given, expected in ((1, order), (7, order // 7), (upload(labels), labels[order])):
            found = index.sort_into_segments(upload(ids), limit, given)
            assert [x.tolist() for x in found] == [[*distinct], [*firsts, count], [*expected]]


@pytest.mark.parametrize("place", [0, 2047, 2048, 2499])
def test_a_fault_is_found_at_the_edge_of_a_thread_block(place, device):
    ones, ids = torch.ones(2501, device=device), torch.arange(2501, device=device)
    ids[place + 1] = place
    assert rs.RowSparseArray(ones, ids, 2501).data[place].item() == 2
    ids[place] = place + 1
    with pytest.raises(ValueError, match="offsets must"):
        rs.embedding_bag(ones, ids, ids)
    ids[place] = 2501
    with pytest.raises(IndexError, match="2501"):
        rs.embedding(ones, ids)


def random_batch(rng):
    """Return the arguments of `collect_bags`, of which about half have a fault."""
    batch_tables, examples = int(rng.choice([1, 1, 2, 5])), int(rng.choice([0, 1, 7, 900]))
    places = np.sort(rng.permutation(batch_tables)[: rng.integers(batch_tables) + 1])
    pools, has_offsets = (rng.random(2) < 0.7).tolist()
    allows_unused = pools and batch_tables == 1 and rng.random() < 0.5
    tables = [(k, rng.choice([9, 12, ANY_KEY]), 100 * k) for k in places]
    lengths = rng.integers(4, size=examples * batch_tables if has_offsets else 1)
    lengths = np.broadcast_to(lengths if pools else 1, examples * batch_tables)
    offsets = np.r_[0, lengths.cumsum()] if has_offsets else None
    ids = rng.integers(9, size=lengths.sum() + 2 * (allows_unused and has_offsets))
    if allows_unused and has_offsets and examples and rng.random() < 0.5:
        offsets = offsets[:-1]
    if len(damaged := offsets if has_offsets and rng.random() < 0.5 else ids):
        damaged[rng.choice([0, -1, rng.integers(len(damaged))])] += rng.choice([0, 0, -9, 1, 2**40])
    return ids, offsets, examples, BagLayout(tables, batch_tables, pools, allows_unused)


def collected(backend, ids, offsets, examples, layout):
    """Return the starts, ids and origins of a batch's bags as lists, or None if it is refused."""
    given = (
        backend.from_host(ids),
        len(ids),
        None if offsets is None else backend.from_host(offsets),
    )
    try:
        with backend.deferred_checks():
            entries = backend.collect_bags(
                *given, examples, layout, True, mock.Mock(side_effect=KeyError)
            )
    except KeyError:
        return None
    used = entries.ids, *([entries.tables, entries.positions] * (layout.batch_tables > 1))
    return entries.starts.tolist(), [x[: entries.end].tolist() for x in used]


@pytest.mark.parametrize("seed", range(4))
def test_bags_are_collected_and_refused_as_on_the_cpu(seed, device):
    rng, refusals = np.random.default_rng(seed), []
    for _ in range(40):
        batch = random_batch(rng)
        expected = collected(CPU, *batch)
        assert collected(triton_on(device), *batch) == expected
        refusals.append(expected is None)
    assert 5 < sum(refusals) < 35


def test_a_frequent_id_repeats_bit_for_bit(device, rng):
    ids = to_torch(rng.permutation(np.r_[np.full(3000, 7), np.arange(50)]), device)
    data = to_torch(rng.random((len(ids), 2), np.float32), device)
    first, second = (to_numpy(rs.RowSparseArray(data, ids, (50, 2))) for _ in range(2))
    assert_same_bits(first, second)
    assert_close(first.data[7], to_numpy(data[ids == 7].double().sum(0)))
