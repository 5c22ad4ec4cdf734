"""Lets any number of threads call a model, and one change it between their calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from rowsparse.torch.table.forks import renewed_in_children


class Gate:
    """A readers-writer lock. Each reading thread holds a lock of its own, and the writer all."""

    def __init__(self) -> None:
        self._inside = threading.local()
        self.renew_locks()
        renewed_in_children.add(self)

    def renew_locks(self) -> None:
        """Start with no reader and no writer, as a forked child must."""
        self._entrance = threading.RLock()  # at which new calls wait for the writer
        self._locks: WeakKeyDictionary[threading.Thread, Any] = WeakKeyDictionary()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper that calls `function` while holding the lock as a reader."""

        @wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if vars(self._inside):  # The function has called itself.
                return function(*args, **options)
            with self._entrance:
                lock = self._locks.setdefault(threading.current_thread(), threading.RLock())
            with lock:
                try:
                    self._inside.is_set = True
                    return function(*args, **options)
                finally:
                    vars(self._inside).clear()

        return call

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Wait for the calls that are under way, and hold new ones back during the block."""
        with self._entrance, ExitStack() as stack:
            for lock in list(self._locks.values()):
                stack.enter_context(lock)
            yield
