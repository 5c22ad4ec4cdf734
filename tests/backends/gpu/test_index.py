"""Tests the Triton kernels that sort, group and check ids."""

import numpy as np
import pytest
import torch

import rowsparse as rs
from rowsparse.backends.gpu import index
from tests.support.assertions import assert_close, assert_same_bits
from tests.support.tensors import to_numpy, to_torch

pytestmark = pytest.mark.triton


def test_ids_that_fill_many_thread_blocks(device, rng, monkeypatch):
    ids = rng.integers(3000, size=5000)
    expected, counts = np.unique(ids, return_counts=True)
    spans = index._spans
    for most in (2, 1024):  # with two, each block takes several turns
        monkeypatch.setattr(index, "_spans", lambda count, _, most=most: spans(count, most))
        x = rs.RowSparseArray(torch.ones(5000, device=device), to_torch(ids, device), 3000)
        assert (x.indices.tolist(), x.data.tolist()) == (expected.tolist(), counts.tolist())


@pytest.mark.parametrize("place", [0, 1023, 1024, 2499])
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


def test_a_frequent_id_repeats_bit_for_bit(device, rng):
    ids = to_torch(rng.permutation(np.r_[np.full(3000, 7), np.arange(50)]), device)
    data = to_torch(rng.random((len(ids), 2), np.float32), device)
    first, second = (to_numpy(rs.RowSparseArray(data, ids, (50, 2))) for _ in range(2))
    assert_same_bits(first, second)
    assert_close(first.data[7], to_numpy(data[ids == 7].double().sum(0)))
