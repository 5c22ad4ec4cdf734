"""What the readers of both formats of a checkpoint give: tensors as checked runs of bytes."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Chunk(NamedTuple):
    """Consecutive rows of a tensor that lie together in one file. Offsets count from the first.

    Both functions raise `ValueError`, with the file's name, if the bytes fail their checksum.
    """

    first: int
    rows: int
    check: Callable[[int, int], None]  # takes the offsets at which some bytes start and stop
    read: Callable[[int, memoryview], None]  # takes an offset, and the bytes to fill


class StoredTensor(NamedTuple):
    """One tensor of a checkpoint. A tensor of no dimensions counts as a single row."""

    dtype: str  # PyTorch's name for it, such as "float32"
    shape: tuple[int, ...]
    row_bytes: int
    chunks: list[Chunk]  # in order, and without gaps

    @property
    def rows(self) -> int:
        """The number of rows."""
        return math.prod(self.shape[:1])
