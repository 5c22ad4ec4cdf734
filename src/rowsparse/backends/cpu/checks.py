"""Checks and counts. A GPU puts them off to read them together; here they are there at once."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from rowsparse.backends.cpu.memory import Array

deferred_checks = nullcontext
promise = int


def outside(ids: Array, limit: int) -> Any:
    """Whether any of the int64 `ids` is negative, or `limit` or more."""
    return ids.size and np.maximum.reduce(ids.view(np.uint64), None) >= limit


def descents(ids: Array, strict: bool) -> Any:
    """Return whether any id is above the next one, or with `strict` also equal to it."""
    return (ids[:-1] >= ids[1:] if strict else ids[:-1] > ids[1:]).any()


def refuse_if(flag: Any, refuse: Callable[[], Any]) -> None:
    if flag:
        refuse()
