"""Checks on the values, ids and offsets that users pass. Kernels trust what leaves here."""

from typing import Any, NoReturn

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DeviceArray
from rowsparse.dtypes import BOOL, FLOATS, INT64, is_number, number_type


def as_dense(x: Any, name: str, masks: bool = False) -> Array:
    """`x` as the backend's array of a supported type, which may be bool if `masks` is set."""
    if isinstance(x, DeviceArray):
        x = backend().as_native(x, name)
    elif type(x) is not np.ndarray or backend() is not CPU:
        if isinstance(x, np.ndarray) and hasattr(x, "mask"):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(0)")
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        array = _supported(array, name, masks)
        return backend().as_native(array, name) if array is x else backend().from_host(array)
    return _supported(x, name, masks)


def _supported(x: Array, name: str, masks: bool) -> Array:
    if is_number(x.dtype) or (masks and x.dtype == BOOL):
        return x
    return x.astype(number_type(x.dtype.newbyteorder("="), f"the type of {name}"))


def as_ids(ids: Any, limit: int, name: str, offsets: bool = False) -> Array:
    """`ids` as contiguous int64, each from 0 to `limit - 1`. Whole floats are accepted."""

    def refuse(bad: Any) -> NoReturn:
        if offsets:
            raise ValueError(
                f"{name} holds {bad}, but must lie between 0 and the {limit - 1} entries"
            )
        raise IndexError(f"{name} holds {bad}, which is out of range for size {limit}")

    if isinstance(ids, list | tuple) and (listed := np.asarray(ids)).dtype == object:
        for n in listed.flat:
            if isinstance(n, int) and not 0 <= n < limit:
                refuse(n)
    given = ids = as_dense(ids, name)
    if ids.dtype in FLOATS:
        ids = ids.astype(np.float64)
        with np.errstate(invalid="ignore"):
            fractional = ids % 1 != 0
        if fractional.any():
            raise ValueError(f"{name} must hold whole numbers, but holds {given[fractional][0]}")
        ids = np.where(abs(ids) < 2.0**63, ids, -1)
    if ids.dtype != INT64 or not ids.flags.carray:
        ids = ids.astype(INT64, order="C")
    device = backend()
    device.refuse_if(
        device.outside(ids, limit), lambda: refuse(given[(ids < 0) | (ids > limit - 1)][0])
    )
    return ids


def as_id_vector(ids: Any, limit: int, name: str, offsets: bool = False) -> Array:
    ids = as_ids(ids, limit, name, offsets)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {ids.shape}")
    return ids


def as_starts(offsets: Any, count: int, name: str) -> Array:
    """Where each group of `count` entries starts: from 0, never falling, never past the end."""
    starts = as_id_vector(offsets, count + 1, name, offsets=True)

    def refuse() -> NoReturn:
        if starts[0] != 0:
            raise ValueError(f"{name} must start at 0, not at {starts[0]}")
        k = int((starts[1:] < starts[:-1]).argmax())
        raise ValueError(f"{name} must not decrease, but {starts[k + 1]} follows {starts[k]}")

    if len(starts):
        backend().refuse_if(starts[0], refuse)
        backend().refuse_if(backend().descents(starts, False), refuse)
    return starts
