"""Tests the choice of a backend for a tensor."""

from types import SimpleNamespace

import pytest
import torch

from rowsparse.torch.views import backend_for


def test_the_error_for_mps_says_what_to_pass():
    x = SimpleNamespace(is_cpu=False, is_cuda=False, device=torch.device("mps", 0))
    with pytest.raises(ValueError, match=r'is on mps:0.*accelerator="cpu".*use_cpu=True'):
        backend_for(x, "weight")
