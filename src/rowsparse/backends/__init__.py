"""Backends run row programs and index walks on raw arrays; they know nothing of storage types.

A backend is a module with the functions that `rowsparse.backends.cpu` exports.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rowsparse.backends import cpu

_BACKENDS = {"numba": cpu}
_chosen: ContextVar[Any] = ContextVar("backend", default=cpu)

backend = _chosen.get


class running_on:
    """Makes a backend the current one inside a `with` block."""

    __slots__ = ("_backend", "_token")

    def __init__(self, backend: Any):
        self._backend = backend

    def __enter__(self) -> None:
        self._token = _chosen.set(self._backend)

    def __exit__(self, *error: object) -> None:
        _chosen.reset(self._token)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the operators inside the `with` block on the named backend. The CPU's is "numba"."""
    if name not in _BACKENDS:
        raise ValueError(f"name must be one of {list(_BACKENDS)}, not {name!r}")
    with running_on(_BACKENDS[name]):
        yield
