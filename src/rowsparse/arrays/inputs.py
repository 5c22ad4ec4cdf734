"""Checks on the values, ids and offsets that users pass. Kernels trust what leaves here."""

from typing import Any

import numpy as np

from rowsparse.arrays.boundary import guests, is_foreign
from rowsparse.arrays.types import Array
from rowsparse.dtypes import BOOL, FLOATS, INT64, UINT64, is_number, number_type


def as_dense(x: Any, name: str, masks: bool = False) -> Array:
    """`x` as a plain NumPy array of a supported type, which may be bool if `masks` is set."""
    if type(x) is not np.ndarray:
        x = guests().plain(x, name) if is_foreign(x) else x
        if isinstance(x, np.ndarray) and hasattr(x, "mask"):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(0)")
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
    if not is_number(x.dtype) and not (masks and x.dtype == BOOL):
        x = x.astype(number_type(x.dtype.newbyteorder("="), f"the type of {name}"))
    return x


def as_ids(ids: Any, limit: int, name: str) -> Array:
    """`ids` as contiguous int64, each from 0 to `limit - 1`. Whole floats are accepted."""
    if isinstance(ids, list | tuple) and (given := np.asarray(ids)).dtype == object:
        huge = [n for n in given.flat if isinstance(n, int) and not 0 <= n < limit]
        if huge:
            raise IndexError(f"{name} holds {huge[0]}, which is out of range for size {limit}")
    given = ids = as_dense(ids, name)
    if ids.dtype in FLOATS:
        ids = ids.astype(np.float64)
        fractional = ~np.isfinite(ids) | (ids != np.floor(ids))
        if fractional.any():
            raise ValueError(f"{name} must hold whole numbers, but holds {given[fractional][0]}")
        ids = np.where(abs(ids) < 2.0**63, ids, -1)
    if ids.dtype != INT64 or not ids.flags.carray:
        ids = ids.astype(INT64, order="C")
    unsigned = ids.view(UINT64)  # negative ids become huge ones
    if ids.size and np.maximum.reduce(unsigned, None) >= limit:
        bad = given[unsigned >= limit][0]
        raise IndexError(f"{name} holds {bad}, which is out of range for size {limit}")
    return ids


def as_id_vector(ids: Any, limit: int, name: str) -> Array:
    ids = as_ids(ids, limit, name)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {ids.shape}")
    return ids


def as_starts(offsets: Any, count: int, name: str) -> Array:
    """Where each group of `count` entries starts: from 0, never falling, never past the end."""
    try:
        starts = as_id_vector(offsets, count + 1, name)
    except IndexError as error:
        value = str(error).partition(",")[0]
        raise ValueError(f"{value}, but must lie between 0 and the {count} entries") from None
    if len(starts) and starts[0] != 0:
        raise ValueError(f"{name} must start at 0, not at {starts[0]}")
    falls = starts[1:] < starts[:-1]
    if falls.any():
        k = falls.argmax()
        raise ValueError(f"{name} must not decrease, but {starts[k + 1]} follows {starts[k]}")
    return starts
