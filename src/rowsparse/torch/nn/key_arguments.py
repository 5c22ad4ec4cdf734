"""Checks the keys, rows and numbers that are given to a dynamic table."""

import math
from typing import Any

import numpy as np
import torch

from rowsparse.torch.lookup.batch import check_tensor


def checked_integer(value: Any, name: str, least: int, most: int) -> int:
    """Return an option as an `int`, or raise unless it is one from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def as_key(value: Any, name: str) -> int:
    """Return a signed or unsigned key as the int64 that has the same bits."""
    return (checked_integer(value, name, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def as_keys(keys: Any) -> np.ndarray:
    """Return integers as a vector of int64 on the host. Those from 2**63 on keep their bits."""
    if isinstance(keys, torch.Tensor):
        check_tensor(keys, "keys", keys.device)
        keys = keys.numpy(force=True)
    elif not isinstance(keys, np.ndarray):  # NumPy would take a list of both signs for floats.
        keys = np.array(keys, object)
    if keys.dtype == object:
        numbers = [x.item() if hasattr(x, "item") else x for x in keys.flat]
        keys = np.array([as_key(x, "a key") for x in numbers], np.int64)
    if keys.size and keys.dtype.kind not in "iu":
        raise TypeError(f"keys must hold integers, not {keys.dtype}")
    return keys.ravel().astype(np.int64)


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
