"""Converts arrays and dtypes between NumPy and PyTorch, which do not know each other's bfloat16."""

from functools import cache

import numpy as np
import torch

from rowsparse.dtypes import DType, bfloat16, is_bfloat16


@cache
def torch_type(dtype: DType) -> torch.dtype:
    """Return PyTorch's form of a NumPy dtype."""
    return getattr(torch, np.dtype(dtype).name)


def to_numpy(x: torch.Tensor) -> np.ndarray:
    """Return a tensor as a NumPy array: a view if it is on the CPU, and a copy otherwise."""
    if x.dtype is torch.bfloat16:
        return x.view(torch.int16).numpy(force=True).view(bfloat16())
    return x.numpy(force=True)


def from_numpy(x: np.ndarray) -> torch.Tensor:
    """Return a tensor that views `x`, which must be writeable and have no negative strides."""
    if x.itemsize == 2 and is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
