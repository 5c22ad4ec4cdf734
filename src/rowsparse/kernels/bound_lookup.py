"""A fast path for short lookups on the CPU, which is prepared once for each shape of batch.

A `Lookup` spends most of a short call on making small arrays in Python. Here the same kernels work
in one block of memory, at offsets that are computed in advance.
"""

from collections.abc import Callable

import numpy as np

from rowsparse.backends.bags import BagLayout
from rowsparse.backends.cpu.index import kernels, radix_digits
from rowsparse.backends.cpu.launch import compiled
from rowsparse.backends.cpu.memory import address
from rowsparse.dtypes import INT64
from rowsparse.kernels.lookup import Head, Pooling

_WORD = INT64.itemsize


class BoundLookup:
    """Sums bags of `length` ids each, from one contiguous array of `height` rows.

    A call's block of words holds the `n` ids, the bag of each in sorted order, the `n + 1` starts
    of the segments, as many places for the distinct ids, and then scratch space.

    Args:
        pooling: The lookup's options, which must describe a plain sum.
        layout: Which bags of a batch to take.
        examples: The number of examples in the batch.
        length: The number of ids in every bag.
        by_table: Whether the bags lie table after table, as with offsets.
        height: The number of rows.

    Attributes:
        is_usable: Whether the lookup is short enough for one thread, and its width has a kernel.
    """

    def __init__(
        self,
        pooling: Pooling,
        layout: BagLayout,
        examples: int,
        length: int,
        by_table: bool,
        height: int,
    ):
        self.pooling, self.heights, bags = pooling, [height], examples * len(layout.tables)
        self.n = n = bags * length
        self._batch = layout.regular_batch(examples, length, by_table)
        bits, digit = radix_digits(n, height)
        self._sorting, self._words = (n, length, bits, digit), 5 * n + 2 + (2 << digit)
        self._bags = () if length == 1 else (bags, np.arange(bags + 1) * length, 0)
        program, ragged = pooling.pool if self._bags else pooling.gather, bool(self._bags)
        pool = compiled(program, pooling.width, ragged, ()).for_small(n, ragged)
        sum_heads = compiled(pooling.sum_heads, pooling.width, True, ()).for_small(n, True)
        self.is_usable = bool(pool and sum_heads and n) and height < 1 << 31
        self._pool: Callable[..., int] = pool or int
        self.sum_heads: Callable[..., int] = sum_heads or int

    def collect(self, ids: int) -> np.ndarray | None:
        """Return a new block with the ids at that address, or None if one is out of range."""
        start = address(block := np.empty(self._words, INT64))
        outputs = start, start + 2 * self.n * _WORD, False, 0, 0
        return None if kernels.collect_regular_bags(ids, *self._batch, *outputs) else block

    def sort(self, block: np.ndarray) -> "SortedBatch":
        """Sort a block's ids into a segment for each row."""
        n, ids = self.n, address(block)
        starts = ids + 2 * n * _WORD
        rows = starts + (n + 1) * _WORD
        places = rows + (n + 1) * _WORD, rows, starts, ids + n * _WORD
        count = kernels.radix_sort(ids, *self._sorting, *places)
        return SortedBatch(self, block, starts, block[3 * n + 1 : 3 * n + 1 + count])

    def pool(self, block: np.ndarray, table: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return the sum of each bag, in an array of `shape`, from the rows at that address."""
        self._pool(*self._bags, table, block, out := np.empty(shape, self.pooling.dtype))
        return out


class SortedBatch:
    """One call of a `BoundLookup`, which stands in for a `Lookup` in the backward pass.

    Attributes:
        rows: The distinct ids, which must not be changed.
    """

    __slots__ = ("_block", "_bound", "_starts", "heights", "pooling", "rows")

    def __init__(self, bound: BoundLookup, block: np.ndarray, starts: int, rows: np.ndarray):
        self._bound, self._block, self._starts, self.rows = bound, block, starts, rows
        self.pooling, self.heights = bound.pooling, bound.heights

    def gradient(self, head: Head) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the table's gradient as a list of one pair: the distinct ids and their rows.

        `head` is the gradient of the lookup's result.
        """
        (source, step), n, count = head, self._bound.n, len(self.rows)
        bags = self._starts - n * _WORD if step == 1 else self._block[n : 2 * n] * step
        values = np.empty((count, self.pooling.width), self.pooling.dtype)
        self._bound.sum_heads(count, self._starts, 0, source, bags, values)
        return [(self.rows.copy(), values)]
