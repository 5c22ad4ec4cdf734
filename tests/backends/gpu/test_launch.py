"""Tests how Triton kernels are launched, and how often."""

import pytest
import torch

import rowsparse as rs

pytestmark = pytest.mark.triton


def test_a_kernel_is_launched_again_with_other_alignments(device):
    x = torch.arange(64 * 9, dtype=torch.float32, device=device)
    for start in (0, 1, 0, 2, 1, 4):
        part = x[start : start + 64 * 8].view(8, 64)
        assert torch.equal(rs.square_sum(part, 1), part.double().square().sum(1).float())


def test_multi_sum_sq_takes_two_launches(device, launches):
    arrays = [torch.full((n,), 2.0, device=device) for n in [*range(40), 40_000]]
    assert rs.multi_sum_sq(arrays).tolist() == [4 * len(x) for x in arrays]
    assert len(launches) == 2
