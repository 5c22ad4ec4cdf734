"""Makes going dense visible."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rowsparse.arrays.types import ArrayType
from rowsparse.engine.operator import Operator


class StorageFallbackWarning(UserWarning):
    """An operator had no sparse path for its inputs, and worked on dense arrays instead."""


_PASSING = ("rowsparse.", "torch._dynamo.")  # modules between the user's call and a warning
_quiet = ContextVar("quiet", default=False)
fallback_warnings_are_off = _quiet.get


@contextmanager
def no_fallback_warnings() -> Iterator[None]:
    """Suppress the warning, for results that are dense by nature, such as many gradients."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def describe(op: Operator, types: Sequence[ArrayType], result: ArrayType) -> str | None:
    """The warning that this call deserves, if any."""
    reason = op.why_dense(*types)
    if reason is None:
        return None
    size = max(t.size * t.dtype.itemsize for t in (result, *types))
    return (
        f"{op.name}({', '.join(t.stype for t in types)}) falls back to dense storage, "
        f"{size} bytes: {reason}. Call .todense() first if that is intended."
    )


def warn(message: str) -> None:
    """Warn at the line of the user's code that made the call."""
    if fallback_warnings_are_off():
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_PASSING):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StorageFallbackWarning, level)
