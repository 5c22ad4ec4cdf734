"""The argument and the result of `Backend.collect_bags`, which checks and arranges a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from rowsparse.backends.dense import DenseArray, Device

ANY_KEY = -1  # in place of the height of a table that takes every int64


class BagLayout:
    """Says which bags to take from a batch that has one bag for each example and table.

    Args:
        tables: For each table to take: its place among the batch's tables, its height or `ANY_KEY`,
            and the number to add to its ids.
        batch_tables: The number of tables that the batch has bags for.
        pools: Whether a bag may have any length. Otherwise it must hold one id.
        allows_unused: Whether ids may follow the last bag. The batch must then be for one table.

    Attributes:
        on_device: The copies of `tables` that backends keep on their devices.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int, int]],
        batch_tables: int,
        pools: bool,
        allows_unused: bool,
    ):
        self.tables, self.batch_tables = np.array(tables, np.int64), batch_tables
        self.pools, self.allows_unused = pools, allows_unused
        self.on_device: dict[Device, DenseArray] = {}

    def regular_batch(self, examples: int, length: int, by_table: bool) -> tuple[Any, ...]:
        """Return the arguments that tell a CPU kernel where bags of one length lie."""
        steps = (length, examples * length) if by_table else (self.batch_tables * length, length)
        return length, examples, *steps, self.tables, len(self.tables)


class Entries(NamedTuple):
    """The checked ids of some tables, example after example, in arrays that nothing else holds."""

    ids: DenseArray
    starts: DenseArray  # of the bags, followed by the end of the last
    length: int  # of every bag, or 0 if that is not known
    end: SupportsIndex | None  # on a GPU, where the unused ids begin, if there may be any
    tables: DenseArray | None  # the number of each id's table in the layout
    positions: DenseArray | None  # of each id in the batch

    def only(self, kept: np.ndarray) -> "Entries":
        """Return entries on the host without those where `kept` is not set."""
        places = np.flatnonzero(kept)
        return Entries(
            self.ids[places],
            places.searchsorted(np.asarray(self.starts)),
            0,
            None,
            None if self.tables is None else self.tables[places],
            places if self.positions is None else self.positions[places],
        )
