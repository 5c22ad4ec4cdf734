"""Warns when an operator falls back from sparse to dense storage."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rowsparse.arrays.types import ArrayType
from rowsparse.engine.operator import Operator


class StorageFallbackWarning(UserWarning):
    """The warning that an operator had no sparse path, and worked on dense arrays instead.

    Its message gives the reason and the size in bytes. To make a dense result without the warning,
    call `.todense()` on the sparse argument first.

    Example:
        >>> import warnings, rowsparse as rs
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     y = rs.RowSparseArray([4.0], [1], 3) + 1
        >>> y, caught[0].category is rs.StorageFallbackWarning
        (array([1., 5., 1.]), True)
    """


_INTERNAL_MODULES = ("rowsparse.", "torch._dynamo.")  # between the user's call and a warning
_suppressed = ContextVar("quiet", default=False)
fallback_warnings_are_off = _suppressed.get


@contextmanager
def no_fallback_warnings() -> Iterator[None]:
    """Suppress the warning, for results that are dense by nature, such as many gradients."""
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


def describe(op: Operator, types: Sequence[ArrayType], result: ArrayType) -> str | None:
    """Return the text of the warning for a call with these types, or None if it needs none."""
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
    if not fallback_warnings_are_off():
        warn_at_caller(message, StorageFallbackWarning, _INTERNAL_MODULES)


def warn_at_caller(message: str, category: type[Warning], skipped: tuple[str, ...]) -> None:
    """Warn at the nearest line whose module's name starts with none of `skipped`."""
    frame, level = inspect.currentframe(), 1
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(skipped):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)
