"""The usual lookups on the CPU, planned once and then launched on raw addresses.

They run the row programs of the general lookups, so the results are the same to the bit. No address
is kept from one call to the next. For bad input they do nothing, and leave the error to those.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rowsparse.backends.cpu import index
from rowsparse.backends.cpu.batch import single_task, together
from rowsparse.backends.cpu.launch import compiled
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.pooling import pool_program
from rowsparse.kernels.rows import move_program
from rowsparse.kernels.segments import mean_weights, segment_sum_program
from rowsparse.program.program import INDEXED, Buffer

LIMIT = 1 << 31  # of the rows in a stack and of the bags in a batch, which are sorted as one word
_SORT_COST = 8  # of one id, in elements that a row program goes through in the same time


class StackedTable(NamedTuple):
    """One of the tables whose rows lie one below the other in an array, the stack."""

    place: int  # among the bags of an example
    height: int
    first_row: int  # in the stack
    padding: int  # the id that gets no gradient, or -1


class Entries:
    """The checked ids of one batch, in a scratch array that is theirs alone.

    The array holds two counts, then `capacity` words each for the ids and their bags, then the
    bags' starts. If there is to be a gradient, the arrays of the sort follow.
    """

    __slots__ = ("bags", "base", "capacity", "count", "length", "scratch", "single")

    def __init__(self, scratch: np.ndarray, base: int, capacity: int, bags: int, found: int):
        self.scratch, self.base, self.capacity, self.bags = scratch, base, capacity, bags
        self.count, self.single = found >> 2, found & 1
        self.length = self.count // bags if found & 2 else 0  # of every bag, if it is known

    @property
    def ids(self) -> np.ndarray:
        """The rows of the stack that the lookup reads."""
        return self.scratch[2 : 2 + self.count]

    @property
    def rows(self) -> np.ndarray:
        """The distinct rows that get a gradient, once the entries have been sorted."""
        first = 3 + 2 * self.capacity + self.bags
        return self.scratch[first : first + self.scratch.item(0)]


class LookupPlan:
    """The kernels of a lookup in some tables of a stack, whose bags are pooled by `mode`.

    The mode is "sum", "mean", or None for exactly one id in each bag.
    """

    def __init__(self, dtype: DType, width: int, mode: str | None, *tables: StackedTable):
        self.dtype, self.width, self._mode = dtype, width, mode
        self._tables = np.array(tables, INT64)
        self._table_words = address(self._tables), len(tables), mode is not None
        self._bits = max(max(t.first_row + t.height for t in tables) - 1, 1).bit_length()
        self._collect = index.index_kernel("collect_bags", 12)
        self._sort = index.index_kernel("radix_sort", 12)
        rows = Buffer(dtype, INDEXED)
        self._gather_program = move_program(rows, Buffer(dtype), False)
        self._sum_program = self._pool_program = segment_sum_program(rows, dtype, None)
        if mode == "mean":
            self._pool_program = pool_program(rows, dtype, mode)
            self._mean_program = segment_sum_program(rows, dtype, Buffer(FLOAT64, INDEXED, False))

    def collect(
        self,
        ids: int,
        count: int,
        offsets: int,
        offset_count: int,
        examples: int,
        bags_per_example: int,
        trains: bool,
    ) -> Entries | None:
        """Check and copy a batch, as the index kernel `collect_bags` does; None if it is bad.

        There must be at least one bag, and with offsets there must be one for each bag at least.
        """
        bags = examples * len(self._tables)
        capacity = (count if offset_count else count * len(self._tables) // bags_per_example) + 1
        size = 3 + 2 * capacity + bags + (trains and 4 * capacity + (2 << index.LONGEST_DIGIT))
        scratch = empty((size,), INT64)
        base = address(scratch)
        found = self._collect(
            *(ids, count, offsets, offset_count, examples, bags_per_example, *self._table_words),
            *(base + 16, base + 16 + 8 * capacity, base + 16 + 16 * capacity),
        )
        return None if found < 0 else Entries(scratch, base, capacity, bags, found)

    def forward(
        self, entries: Entries, stack: int, shape: tuple[int, ...], trains: bool
    ) -> np.ndarray:
        """Return a row for each bag, in an array of `shape`. If `trains`, also sort the entries."""
        out, count, step = empty(shape, self.dtype), entries.count, 8 * entries.capacity
        ids = entries.base + 16
        words = stack, ids, address(out)
        if entries.single:
            read = compiled(self._gather_program, self.width).prepare(count, words)
        else:
            kernel = compiled(self._pool_program, self.width, True)
            read = kernel.prepare(count, words, None, entries.bags, ids + 2 * step)
        if not trains:
            read()
            return out
        passes = -(-self._bits // min(count.bit_length() + 1, index.LONGEST_DIGIT))
        distinct = ids + 2 * step + 8 * (entries.bags + 1)
        arguments = (
            *(ids, ids + step, entries.length, count),
            *(self._bits, -(-self._bits // passes), distinct + 4 * step),
            *(distinct + 2 * step, distinct + 3 * step, distinct, distinct + step, entries.base),
        )
        if read.tasks == 1:
            self._sort(*arguments)
            read()
        else:
            sort = single_task(index.kernel_address("radix_sort"), arguments, _SORT_COST * count)
            together([sort, read])()
        return out

    def backward(self, entries: Entries, head: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct rows, in shape `(1, n)`, and the head gradient's sum for each."""
        scratch, capacity = entries.scratch, entries.capacity
        count, kept = scratch.item(0), scratch.item(1)
        distinct, bags = 3 + 2 * capacity + entries.bags, entries.base + 16 + 8 * capacity
        values = empty((count, self.width), self.dtype)
        program, words, weights = self._sum_program, [head, bags, address(values)], None
        if self._mode == "mean" and not entries.single:
            program = self._mean_program
            weights = mean_weights(scratch[2 + 2 * capacity : distinct])
            words += address(np.asarray(weights)), bags
        starts = entries.base + 8 * (distinct + capacity)
        compiled(program, self.width, True).prepare(kept, words, weights, count, starts)()
        return scratch[None, distinct : distinct + count].copy(), values


@lru_cache(maxsize=1024)
def plan_for_table(
    dtype: DType, height: int, width: int, mode: str | None, padding: int | None
) -> LookupPlan:
    """Return the plan for a stack of one table."""
    table = StackedTable(0, height, 0, -1 if padding is None else padding)
    return LookupPlan(dtype, width, mode, table)
