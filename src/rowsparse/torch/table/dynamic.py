"""What a dynamic table and its optimizers know of each other."""

import weakref
import zlib
from typing import Any

import numpy as np

from rowsparse.kernels.key_map import KeyMap


def digest_of(keys: KeyMap) -> list[int]:
    """Return a map's height and a checksum of its keys, which a saved optimizer state carries."""
    return [keys.height, zlib.crc32(np.ascontiguousarray(keys.keys).data)]


class DynamicLink:
    """The part of a table's state that ties its rows to those of its optimizers' state.

    Attributes:
        optimizers: Those whose state has to follow the rows.
        keys: The table's keys.
        awaited: The digest in an optimizer state that was loaded, until it has been confirmed.
        is_applied: Whether one of the optimizers has stepped since the last backward pass.
    """

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.keys = KeyMap()
        self.awaited: list[int] | None = None
        self.is_applied = False

    def confirm(self) -> None:
        """Raise if an optimizer has loaded a state for other keys than the table has now."""
        if self.awaited is not None and self.awaited != digest_of(self.keys):
            raise ValueError(
                "the optimizer has loaded the state of a dynamic table with other keys than this "
                "one has; load the table and the optimizer from one checkpoint"
            )
        self.awaited = None
