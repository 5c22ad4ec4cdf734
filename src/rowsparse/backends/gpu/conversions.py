"""NumPy's arrays and types as PyTorch's, and back. Neither library knows the other's bfloat16."""

from functools import cache
from typing import Any

import numpy as np
import torch

from rowsparse.dtypes import bfloat16, is_bfloat16


@cache
def torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_numpy(x: torch.Tensor) -> Any:
    """A view of a tensor on the CPU, and a copy of any other."""
    if x.dtype is torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(bfloat16())
    return x.numpy(force=True)


def from_numpy(x: Any) -> torch.Tensor:
    """A view of an array that is writeable and has no negative strides."""
    if is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
