"""`mx.autograd`, which records calls on arrays and differentiates them with `rs.vjp`.

`is_recording()` returns whether calls are being recorded in the current thread or task.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rowsparse.mxnet.arrays import backward, recording

__all__ = ["backward", "is_recording", "pause", "record"]

is_recording = recording.get


@contextmanager
def _recording_set_to(on: bool) -> Iterator[None]:
    token = recording.set(on)
    try:
        yield
    finally:
        recording.reset(token)


def record(train_mode: bool = True) -> AbstractContextManager[None]:
    """Return a context manager inside which calls on arrays are recorded for `backward`.

    A call is recorded if one of its inputs has had `attach_grad`, or came from a recorded call.

    Args:
        train_mode: Ignored, since no operator here behaves differently in training.

    Returns:
        A context manager, which restores the previous state when it exits.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.nd.array([1, 2])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     y = x * x
        >>> y.backward()
        >>> x.grad.asnumpy().tolist()
        [2.0, 4.0]
    """
    return _recording_set_to(True)


def pause(train_mode: bool = False) -> AbstractContextManager[None]:
    """Return a context manager inside which calls are not recorded.

    Args:
        train_mode: Ignored, since no operator here behaves differently in training.

    Returns:
        A context manager, which restores the previous state when it exits.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> with mx.autograd.record(), mx.autograd.pause():
        ...     mx.autograd.is_recording()
        False
    """
    return _recording_set_to(False)
