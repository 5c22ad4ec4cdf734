"""Backends run row programs and index kernels on raw arrays; they know nothing of storage types.

A backend implements the protocol in `rowsparse.backends.protocol`. This module chooses one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, SupportsIndex, TypeAlias, cast

from rowsparse.backends import cpu
from rowsparse.backends.dense import DenseArray, Device
from rowsparse.backends.protocol import Backend

if TYPE_CHECKING:
    import numpy as np

    _conforms: Backend[np.ndarray, cpu.checks.Flag, int] = cpu  # which mypy verifies

# Each backend takes only its own kinds of array, flag and count. The casts to this type are safe
# because the layers above pass a backend only what it gave them.
CurrentBackend: TypeAlias = Backend[DenseArray, DenseArray | bool, SupportsIndex]
CPU = cast(CurrentBackend, cpu)

_NAMES = ("numba", "triton")
_current: ContextVar[CurrentBackend] = ContextVar("backend", default=CPU)
_asked: ContextVar[str | None] = ContextVar("asked", default=None)

backend = _current.get  # returns the current backend
# Ctrl-C can arrive just inside a `running_on` block or just before its exit, and so leave its
# backend current. The functions by which users enter then put the earlier one back with this.
make_current = _current.set
requested_backend = _asked.get  # returns the name given to the innermost `use_backend`, or None


class running_on:
    """A context manager that makes a backend the current one inside a `with` block."""

    __slots__ = ("_backend", "_token")

    def __init__(self, backend: CurrentBackend):
        self._backend = backend

    def __enter__(self) -> None:
        self._token = _current.set(self._backend)

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)


@cache
def triton_on(device: Device | str) -> CurrentBackend:
    """Return the Triton backend of `device`, importing PyTorch and Triton on first use."""
    try:
        from rowsparse.backends.gpu.backend import on
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"rowsparse needs PyTorch and Triton for CUDA tensors: pip install {error.name}"
        ) from error
    return cast(CurrentBackend, on(str(device)))


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the operators inside a `with` block on the named backend.

    By default the device of the arguments decides. On the CPU, Triton needs `TRITON_INTERPRET=1` in
    the environment, and is good only for testing.

    Args:
        name: Either "numba", the CPU backend, or "triton", the GPU backend.

    Returns:
        A context manager, which restores the previous choice on exit.

    Raises:
        ValueError: On entry, if `name` is not one of the two.
        ModuleNotFoundError: On entry, if `name` is "triton" and PyTorch or Triton is missing.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> with rs.use_backend("numba"):
        ...     rs.RowSparseArray([4.0], [1], 3).todense()
        array([0., 4., 0.])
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
