"""Checks on the values, ids and offsets that users pass. Kernels trust what these return.

Each function takes the `name` of the user's argument, for its error messages.
"""

from typing import NoReturn, overload

import numpy as np

from rowsparse.arrays.base import ArrayLike
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray, DeviceArray
from rowsparse.dtypes import BOOL, FLOAT64, FLOATS, INT64, is_number, number_type


def as_dense(x: ArrayLike, name: str, masks: bool = False) -> DenseArray:
    """Return `x` as the backend's array of a supported type. `masks` also allows bool."""
    if isinstance(x, DeviceArray):
        x = backend().as_native(x, name)
    elif type(x) is not np.ndarray or backend() is not CPU:
        if isinstance(x, np.ndarray) and hasattr(x, "mask"):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(0)")
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        array = _with_supported_dtype(array, name, masks)
        return backend().as_native(array, name) if array is x else backend().from_host(array)
    return _with_supported_dtype(x, name, masks)


@overload
def _with_supported_dtype(x: np.ndarray, name: str, masks: bool) -> np.ndarray: ...
@overload
def _with_supported_dtype(x: DeviceArray, name: str, masks: bool) -> DeviceArray: ...
def _with_supported_dtype(x: DenseArray, name: str, masks: bool) -> DenseArray:
    """Return `x` in native byte order, or raise `TypeError` if no kernel handles its type."""
    if is_number(x.dtype) or (masks and x.dtype == BOOL):
        return x
    return x.astype(number_type(x.dtype.newbyteorder("="), f"the type of {name}"))


def as_ids(ids: ArrayLike, limit: int, name: str, offsets: bool = False) -> DenseArray:
    """Return `ids` as contiguous int64, after checking that each is from 0 to `limit - 1`.

    Floats are accepted if they are whole. An id out of range raises `IndexError`, or `ValueError`
    if `offsets` says that the values are offsets. A GPU may defer that error, but no row program
    runs before it.
    """

    def refuse(bad: DenseArray | int) -> NoReturn:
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
        ids = ids.astype(FLOAT64)
        with np.errstate(invalid="ignore"):
            fractional = ids % 1 != 0
        if fractional.any():
            raise ValueError(f"{name} must hold whole numbers, but holds {given[fractional][0]}")
        ids = np.where(abs(ids) < 2.0**63, ids, -1)  # type: ignore[operator]
    if ids.dtype != INT64 or not ids.flags.carray:
        ids = ids.astype(INT64, order="C")
    device = backend()
    device.refuse_if(
        device.outside(ids, limit), lambda: refuse(given[(ids < 0) | (ids > limit - 1)][0])
    )
    return ids


def as_id_vector(ids: ArrayLike, limit: int, name: str, offsets: bool = False) -> DenseArray:
    """Check and convert `ids` as `as_ids` does, and require that they have one dimension."""
    ids = as_ids(ids, limit, name, offsets)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {ids.shape}")
    return ids


def as_starts(offsets: ArrayLike, count: int, name: str) -> DenseArray:
    """Return `offsets` as the int64 starts of segments among `count` entries.

    Raises `ValueError` unless they begin at 0, never decrease and never exceed `count`.
    """
    starts = as_id_vector(offsets, count + 1, name, offsets=True)

    def refuse() -> NoReturn:
        if starts[0] != 0:
            raise ValueError(f"{name} must start at 0, not at {starts[0]}")
        k = int((starts[1:] < starts[:-1]).argmax())
        raise ValueError(f"{name} must not decrease, but {starts[k + 1]} follows {starts[k]}")

    if starts.shape[0]:
        backend().refuse_if(starts[0], refuse)
        backend().refuse_if(backend().descents(starts, False), refuse)
    return starts
