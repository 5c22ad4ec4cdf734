"""`mx.autograd`. The gradients are those of `rs.vjp`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rowsparse.mxnet.arrays import backward, recording
from rowsparse.mxnet.overloads import not_covered

__all__ = ["backward", "is_recording", "pause", "record"]

is_recording = recording.get


@contextmanager
def _set(on: bool) -> Iterator[None]:
    token = recording.set(on)
    try:
        yield
    finally:
        recording.reset(token)


def record(train_mode: bool = True) -> AbstractContextManager[None]:
    return _set(True)


def pause(train_mode: bool = False) -> AbstractContextManager[None]:
    return _set(False)


def __getattr__(name: str) -> Any:
    raise not_covered("mx.autograd", name)
