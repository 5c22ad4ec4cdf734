"""The only traffic between the host and a device: small uploads, and waiting for a few numbers.

A wait empties the device's queue, so numbers and checks are collected and read in one go.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import torch

from rowsparse.backends.gpu.conversions import from_numpy


class Promise:
    """The sum of a few integers on the device. Using it as an `int` waits for the device."""

    def __init__(self, tensor: torch.Tensor, if_true: Callable[[], Any] | None = None):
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
    tensors = [promise.tensor for promise in promises]
    terms = iter(read(torch.cat(tensors) if len(tensors) > 1 else tensors[0]))
    for promise in promises:
        value = promise.value = sum(islice(terms, promise.tensor.numel()))
        if value and promise.if_true:
            promise.if_true()


def fetch_waiting() -> None:
    """Fetch what is waiting. Nothing may be read or written by unchecked ids before this."""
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
    return x.tolist()


def from_host(x: Any, device: torch.device) -> torch.Tensor:
    """A NumPy array as a tensor, without waiting. On the CPU it is a view, if it can be."""
    if not x.flags.writeable or min(x.strides, default=0) < 0 or not x.flags.aligned:
        x = x.copy()
    return from_numpy(x).to(device, non_blocking=True)
