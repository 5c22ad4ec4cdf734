"""Makes changes in place all or nothing, although Ctrl-C can arrive between any two lines."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TypeAlias

# A change that is ready to be made. Calling it again does only what the first call left undone.
Launch: TypeAlias = Callable[[], None]


def complete(change: Launch) -> None:
    """Make `change`, and if it is interrupted, finish it before the exception goes on."""
    try:
        change()
    except BaseException:
        change()
        raise


def without_ctrl_c(change: Callable[[], None]) -> None:
    """Make `change`, and put off a Ctrl-C that arrives meanwhile until it is done."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return change()
    arrived: list[FrameType | None] = []
    try:
        signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
        change()
    finally:
        signal.signal(signal.SIGINT, handler)
    if arrived:
        handler(signal.SIGINT, arrived.pop())


def complete_in_turn(steps: Sequence[Launch]) -> None:
    """Run the steps in order, holding off Ctrl-C so that it cannot leave only some of them done.

    If a step raises, it is run once more, followed by the rest, before the exception goes on. Steps
    that have finished are not repeated.
    """
    waiting = deque(steps)

    def take_the_rest() -> None:
        while waiting:
            waiting[0]()
            waiting.popleft()

    without_ctrl_c(lambda: complete(take_the_rest))


def once(change: Callable[[], None]) -> Launch:
    """Turn a change that could not be resumed halfway into a `Launch`, by holding off Ctrl-C."""
    waiting, failures = [change], []

    def make() -> None:
        try:
            if waiting:
                waiting.pop()()
        except Exception as error:
            failures.append(error)
        if failures:  # A retry raises too, so that the caller does not go on as if it had worked.
            raise failures[0]

    return lambda: without_ctrl_c(make)


def in_turn(launches: Sequence[Launch]) -> Launch:
    """Return a launch that calls these one after another."""

    def call_all() -> None:
        for launch in launches:
            launch()

    return call_all
