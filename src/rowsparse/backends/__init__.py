"""Backends run row programs and index walks on raw arrays; they know nothing of storage types.

A backend is a module with the functions that `rowsparse.backends.cpu` exports.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from rowsparse.backends import cpu

_BACKENDS = {"numba": cpu}
_chosen: ContextVar[ModuleType] = ContextVar("backend", default=cpu)

backend = _chosen.get


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the operators inside the `with` block on the named backend. The CPU's is "numba"."""
    if name not in _BACKENDS:
        raise ValueError(f"name must be one of {list(_BACKENDS)}, not {name!r}")
    token = _chosen.set(_BACKENDS[name])
    try:
        yield
    finally:
        _chosen.reset(token)
