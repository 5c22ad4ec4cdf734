"""The checks and counts of `Backend`. On the CPU they are known at once, so none is deferred."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeAlias

import numpy as np

from rowsparse.backends.cpu.index import kernels

Flag: TypeAlias = bool | np.bool_

deferred_checks = nullcontext
promise = int


def outside(ids: np.ndarray, limit: int) -> Flag:
    """Test the range of `ids` in one native pass."""
    return bool(kernels.any_outside(ids, ids.size, min(limit, 2**63 - 1)))


def descents(ids: np.ndarray, strict: bool) -> Flag:
    """Test the order of `ids` by comparing each with the next."""
    return (ids[:-1] >= ids[1:] if strict else ids[:-1] > ids[1:]).any()


def refuse_if(flag: np.ndarray | Flag, refuse: Callable[[], None]) -> None:
    """Call `refuse` at once if `flag` is set."""
    if flag:
        refuse()
