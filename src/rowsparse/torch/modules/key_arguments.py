"""Checks the keys and rows that are given to a dynamic table."""

import math
from typing import Any

import numpy as np
import torch

from rowsparse.arrays.keys import as_key_array
from rowsparse.torch.lookup.batch import check_tensor


def as_keys(keys: Any) -> np.ndarray:
    """Return integers as a vector of int64 on the host. Those from 2**63 on keep their bits."""
    if isinstance(keys, torch.Tensor):
        check_tensor(keys, "keys", None)
        keys = keys.numpy(force=True)
    return as_key_array(keys).ravel()


def as_rows(rows: Any, keys: Any, weight: torch.Tensor) -> torch.Tensor:
    """Return a row for each of `keys`, as a matrix with the type and device of `weight`."""
    if not isinstance(rows, torch.Tensor):
        rows = torch.from_numpy(np.array(rows))
    if rows.layout is not torch.strided or rows.is_complex() or rows.dtype is torch.bool:
        raise TypeError(f"rows must be dense and hold real numbers, not {rows.layout} {rows.dtype}")
    given = keys.shape if hasattr(keys, "shape") else np.array(keys, object).shape
    shape, flat = (*given, weight.shape[1]), (math.prod(given), weight.shape[1])
    if rows.shape not in (shape, flat):
        raise ValueError(f"rows must have shape {shape}, one for each key, not {tuple(rows.shape)}")
    return rows.detach().to(weight.device, weight.dtype).reshape(flat)
