"""The checks and counts of `Backend`. On the CPU they are known at once, so none is deferred."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeAlias

import numpy as np

Flag: TypeAlias = bool | np.bool_

deferred_checks = nullcontext
promise = int


def outside(ids: np.ndarray, limit: int) -> Flag:
    """Test the range of `ids` in one pass: read as unsigned, a negative id exceeds any limit."""
    return ids.size > 0 and np.maximum.reduce(ids.view(np.uint64), None) >= limit


def descents(ids: np.ndarray, strict: bool) -> Flag:
    """Test the order of `ids` by comparing each with the next."""
    return (ids[:-1] >= ids[1:] if strict else ids[:-1] > ids[1:]).any()


def refuse_if(flag: np.ndarray | Flag, refuse: Callable[[], None]) -> None:
    """Call `refuse` at once if `flag` is set."""
    if flag:
        refuse()
