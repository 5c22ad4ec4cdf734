"""The only traffic between the host and a device: small uploads, and waiting for a few numbers.

A wait empties the device's queue, so numbers and checks are collected and read in one go.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import numpy as np
import torch

from rowsparse.backends.gpu.conversions import from_numpy

_MOST_PINNED = 1 << 24  # bytes of one upload; PyTorch keeps pinned memory for later ones


class Promise:
    """The sum of a few integers on the device. Using it as an index waits for the device.

    A promise with `if_true` is a check, which calls that function if the sum is not zero. It is
    read at once, unless it is made inside `deferred_checks`.
    """

    def __init__(self, tensor: torch.Tensor, if_true: Callable[[], None] | None = None):
        self.tensor, self.if_true = tensor if tensor.ndim else tensor[None], if_true
        self.value: int | None = None
        if (waiting := _waiting.get()) is not None:
            waiting.append(self)
        elif if_true:
            _fetch([self])

    def __index__(self) -> int:
        fetch_waiting()
        if self.value is None:
            _fetch([self])
        assert self.value is not None
        return self.value


_waiting: ContextVar[list[Promise] | None] = ContextVar("waiting", default=None)


def _fetch(promises: list[Promise]) -> None:
    """Read the values of `promises` in one transfer, and run their checks in order."""
    tensors = [promise.tensor for promise in promises]
    terms = iter(read(torch.cat(tensors) if len(tensors) > 1 else tensors[0]))
    for promise in promises:
        value = promise.value = sum(islice(terms, promise.tensor.numel()))
        if value and promise.if_true:
            promise.if_true()


def fetch_waiting() -> None:
    """Read the deferred promises. This must precede any read or write through unchecked ids."""
    if waiting := _waiting.get():
        promises = waiting.copy()
        waiting.clear()
        _fetch(promises)


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Put checks off until a number is needed, a kernel runs, or the block ends."""
    token = _waiting.set([])
    try:
        yield
        fetch_waiting()
    finally:
        _waiting.reset(token)


def read(x: torch.Tensor) -> Any:
    """Wait for the device, and return the values of `x` as a Python number or list."""
    refuse_capture(x.device)
    return x.tolist()


def download(x: torch.Tensor) -> np.ndarray:
    """Wait for the device, and return an array of integers. On the CPU it is a view."""
    return x.numpy(force=True)


def refuse_capture(device: torch.device) -> None:
    """Raise if a CUDA graph is being captured, since its replay would skip the host's part."""
    if device.index is not None and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "this call of rowsparse cannot be captured in a CUDA graph, since a replay would skip "
            "its work on the host; keep lookups, clipping and optimizer steps outside the graph, "
            "and call optimizer.sync() before capturing a read of a whole table"
        )


def from_host(x: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload a NumPy array without waiting. On the CPU the tensor is a view, if it can be.

    A copy from memory that is not pinned may wait for the device, even if it is `non_blocking`.
    """
    refuse_capture(device)
    if not x.flags.writeable or min(x.strides, default=0) < 0 or not x.flags.aligned:
        x = x.copy()
    tensor = from_numpy(x)
    if device.type != "cpu" and x.flags.c_contiguous and x.nbytes <= _MOST_PINNED:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
