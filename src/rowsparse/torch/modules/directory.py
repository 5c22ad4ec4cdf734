"""The interface through which checkpoints, `shard`, `publish`, `serve` and `top_k` see a table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from rowsparse.backends.interrupts import Launch
from rowsparse.kernels.stored_rows import StoredRows
from rowsparse.torch import internals
from rowsparse.torch.modules.searched_rows import SearchedRows, check_searchable, rows_of_tensor
from rowsparse.torch.ranks.placement import UNSHARDED, Placement
from rowsparse.torch.table.pieces import Pieces, RowNumbers
from rowsparse.torch.table.store import flush, store_of, with_locks

T = TypeVar("T")
Notes = dict[str, Any] | None  # plain values that a table is saved with


class SavedTable(NamedTuple):
    """A table's results of `Directory.listing` from all ranks, concatenated in rank order."""

    rows: int  # the number of rows that were in use
    arrays: Mapping[str, Pieces]
    notes: Notes  # those of rank 0


class Directory:
    """Says which ids the rows of one table have on this rank, and rebuilds that on other ranks.

    The callers move the rows themselves, and their optimizer state, piece by piece. This base class
    is for a table whose ids are the numbers of its rows, and for any other tensor. A kind of table
    that knows more returns a subclass from `TableModule._directory`.

    Args:
        module: The table, or None for a tensor that is no table.
        placement: How the table is spread over the ranks.
        own_height: The number of rows that its parameter has for it on this rank.

    Attributes:
        height: The number of rows in the whole table, or None if its ids are keys.
    """

    kind = "not dynamic"  # what error messages call this kind of table
    reserved = 0  # the rows at the start of the parameter that belong to no id
    array_names: tuple[str, ...] = ()  # the names of the arrays that `listing` returns
    state_entries: tuple[str, ...] = ()  # the keys that stand for those arrays in a `state_dict`

    def __init__(self, module: Any = None, placement: Placement = UNSHARDED, own_height: int = 0):
        self.module, self.placement, self._own_height = module, placement, own_height
        block, height = placement.block(own_height)
        self.height: int | None = height
        self._first_id = block.start

    # Reading

    def rows(self) -> RowNumbers:
        """Return the rows that are in use, in rising order."""
        return range(self._own_height)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the id or key of each of these rows."""
        return rows + self._first_id

    def lost_ids(self, published: StoredRows) -> np.ndarray:
        """Return the ids of a published version that belong on this rank and have no row now."""
        return np.zeros(0, np.int64)

    def listing(self) -> tuple[dict[str, np.ndarray], Notes]:
        """Return the arrays and notes to save for `restored`, free of row and rank numbers."""
        return {}, None

    def with_rows(self, work: Callable[[SearchedRows], T]) -> T:
        """Return `work` of this rank's rows, which are up to date and do not change meanwhile."""
        find = getattr(self.module, "_parameter_and_rows", None)  # PyTorch's modules lack it.
        weight, own = find("") if find else (None, None)
        weight = self.module.weight if weight is None else weight

        def read() -> T:
            values, padding = (
                self._current_rows(weight)[own or slice(None)],
                self.module.padding_idx,
            )
            if padding is not None and padding < 0:
                padding += self.placement.block(len(values))[1]
            return work(rows_of_tensor(values, self._first_id, None, padding))

        return with_locks([store_of(weight)], read)

    @staticmethod
    @internals.without_subclass_hooks
    def _current_rows(weight: torch.Tensor) -> torch.Tensor:
        """Return a plain view of a parameter, with all its pending steps applied."""
        check_searchable(weight)
        flush(weight)
        return weight.detach()

    # Loading

    def check(self, saved: SavedTable, title: str) -> int:
        """Return how many rows a saved table must have, or raise `ValueError` if it cannot fit."""
        if saved.arrays.keys() != set(self.array_names):
            raise ValueError(
                f"{title} is {self.kind} here, but of another kind in the checkpoint, which has "
                f"{' and '.join(saved.arrays) or 'nothing'} beside its rows"
            )
        return saved.rows if self.height is None else self.height

    def restored(self, saved: SavedTable, placement: Placement) -> tuple[RowNumbers, "Directory"]:
        """Return which saved rows this rank takes under `placement`, and a directory for those.

        The rows keep their order, and follow the reserved rows. Nothing changes yet.
        """
        own = placement.block(saved.rows)[0]
        return own, type(self)(self.module, placement, len(own))

    def prepare_loading(self, weight: torch.Tensor, new: Any) -> list[Launch]:
        """Return the steps that switch the table to `new`, a directory from `restored`."""
        return []

    # Sharding

    def seed(self, is_blank: bool) -> int:
        """Return the seed for rows that have no values yet. All ranks then use rank 0's."""
        return int(torch.randint(2**31, (), device="cpu")) if is_blank else 0

    def fill_blank(self, values: torch.Tensor, seed: int) -> None:
        """Give this rank's rows their first values, if the table was on the meta device."""
        self.module._fill_share(values, self.placement, seed)

    def install(self, module: Any, seed: int) -> None:
        """Give `module` this directory from `restored`, just before it gets its new parameter."""
        module._placement = self.placement
