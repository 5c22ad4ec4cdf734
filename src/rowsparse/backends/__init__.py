"""Backends run row programs and index kernels on raw arrays; they know nothing of storage types.

A backend implements the protocol in `rowsparse.backends.protocol`. This module chooses one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from rowsparse.backends import cpu
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Backend

if TYPE_CHECKING:
    import numpy as np

    _conforms: Backend[np.ndarray] = cpu

# Each backend takes only its own kind of array, and the layers above pass it only what it gave them.
CurrentBackend: TypeAlias = Backend[DenseArray]
CPU = cast(CurrentBackend, cpu)

_NAMES = ("numba", "triton")
_current: ContextVar[CurrentBackend] = ContextVar("backend", default=CPU)
_asked: ContextVar[str | None] = ContextVar("asked", default=None)

backend, asked_for = _current.get, _asked.get


class running_on:
    """Makes a backend the current one inside a `with` block."""

    __slots__ = ("_backend", "_token")

    def __init__(self, backend: CurrentBackend):
        self._backend = backend

    def __enter__(self) -> None:
        self._token = _current.set(self._backend)

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)


@cache
def triton_on(device: Any) -> CurrentBackend:
    try:
        from rowsparse.backends.gpu.backend import on
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"rowsparse needs PyTorch and Triton for CUDA tensors: pip install {error.name}"
        ) from error
    return cast(CurrentBackend, on(device))


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run what is inside the `with` block on "numba" or "triton". By default the device decides.

    On the CPU, Triton needs `TRITON_INTERPRET=1`, and is good only for testing.
    """
    if name not in _NAMES:
        raise ValueError(f"name must be one of {_NAMES}, not {name!r}")
    if name == "triton":
        triton_on("cpu")
    token = _asked.set(name)
    try:
        yield
    finally:
        _asked.reset(token)
