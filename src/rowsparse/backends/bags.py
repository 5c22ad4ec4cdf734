"""The argument and the result of `Backend.collect_bags`, which checks and arranges a batch."""

from collections.abc import Sequence
from typing import NamedTuple, SupportsIndex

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


class Entries(NamedTuple):
    """The ids that were collected from a batch, checked and ordered example by example.

    The arrays are copies, so the caller may change its batch afterwards.
    """

    ids: DenseArray
    starts: DenseArray  # where each bag starts in `ids`, followed by the end of the last
    length: int  # the length that all bags have, or 0 if it varies or is not known
    end: SupportsIndex | None  # on a GPU, where the unused ids begin, if there may be any
    tables: DenseArray | None  # the number of each id's table in the layout
    positions: DenseArray | None  # each id's position in the caller's batch

    def only(self, kept: np.ndarray) -> "Entries":
        """Return these entries without the ids where `kept` is false. All must be NumPy arrays."""
        places = np.flatnonzero(kept)
        return Entries(
            self.ids[places],
            places.searchsorted(np.asarray(self.starts)),
            0,
            None,
            None if self.tables is None else self.tables[places],
            places if self.positions is None else self.positions[places],
        )
