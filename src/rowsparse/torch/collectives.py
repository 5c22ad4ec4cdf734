"""Calls the collectives of `torch.distributed` in a way that lets a program end safely."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

_small_work: deque[object] = deque(maxlen=64)
_large_work: deque[object] = deque(maxlen=2)


def collective(function: Callable[..., Any], *args: Any) -> None:
    """Call one of the collectives of `torch.distributed`, and wait for it.

    The last few on the CPU are kept alive, so that no thread of gloo is the one to free their
    tensors. That needs the GIL, which PyTorch may hold while it waits for those threads to end.
    """
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if (work := function(*args, async_op=tensors[0].is_cpu)) is not None:
        is_small = sum(x.nbytes for x in tensors) < 1 << 16
        (_small_work if is_small else _large_work).append(work)
        work.wait()
