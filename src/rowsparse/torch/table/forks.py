"""Keeps tables and served models usable in a child that is forked while other threads use them.

The child has none of those threads, so the locks that they held would stay held for ever.
"""

import os
import sys
import threading
from typing import Protocol
from weakref import WeakSet


class HasLocks(Protocol):
    """An object with locks that a thread may hold for long."""

    def renew_locks(self) -> None:
        """Replace the locks that other threads hold. This is called in a child, as it starts."""


renewed_in_children: WeakSet[HasLocks] = WeakSet()
# A fork waits for this lock, so hold it during a change of which no child may inherit half.
no_fork = threading.RLock()


def _start_child() -> None:
    no_fork.release()
    for x in list(renewed_in_children):
        x.renew_locks()


if sys.platform != "win32":
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_start_child
    )
