"""Checks raw keys, which may be any integers of 64 bits, and the options that go with them."""

from typing import Any

import numpy as np


def checked_integer(value: Any, name: str, least: int, most: int) -> int:
    """Return the option `name` as an `int`, after checking that it is from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def as_key(value: Any, name: str) -> int:
    """Return a signed or unsigned key as the int64 that has the same bits."""
    return (checked_integer(value, name, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def as_key_array(keys: Any) -> np.ndarray:
    """Return keys as a new int64 array of the same shape. Those from 2**63 on wrap to negative."""
    # NumPy would convert a list that mixes negative keys with keys of 2**63 or more to floats.
    keys = np.asarray(keys) if hasattr(keys, "shape") else np.array(keys, object)
    if keys.dtype == object:
        numbers = [x.item() if hasattr(x, "item") else x for x in keys.flat]
        keys = np.array([as_key(x, "a key") for x in numbers], np.int64).reshape(keys.shape)
    if keys.size and keys.dtype.kind not in "iu":
        raise TypeError(f"keys must hold integers, not {keys.dtype}")
    return keys.astype(np.int64, order="C")
