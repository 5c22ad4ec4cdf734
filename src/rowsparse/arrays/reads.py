"""Records the arrays that a traced function reads at once, which fixes their values."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

# While a function is traced for later calls, this collects the NumPy arrays that were read because
# no argument of a call was traced, and the SciPy matrices that were converted.
arrays_read: ContextVar[list[Any] | None] = ContextVar("arrays_read", default=None)


def _stored_values(x: Any) -> Any:
    """Return the values of a sparse array, ours or SciPy's, and anything else as it is."""
    if hasattr(x, "_stored_values"):
        return x._stored_values()
    return getattr(x, "data", None) if hasattr(x, "tocsr") else x


def note_reads(arguments: Iterable[object], results: Sequence[object]) -> None:
    """Record the arguments of a call, but for those of which every result is a view."""
    if (read := arrays_read.get()) is None:
        return
    made = [*map(_stored_values, results)]
    for x in map(_stored_values, arguments):
        if isinstance(x, np.ndarray) and not all(
            isinstance(y, np.ndarray) and np.may_share_memory(x, y) for y in made
        ):
            read.append(x)
