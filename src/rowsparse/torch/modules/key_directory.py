"""The directory of a dynamic table, whose ids are keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from rowsparse.arrays.keys import checked_integer
from rowsparse.backends.interrupts import Launch
from rowsparse.kernels.admission import ranks_of
from rowsparse.kernels.key_map import UNUSED
from rowsparse.kernels.stored_rows import StoredRows
from rowsparse.torch.modules.directory import Directory, Notes, SavedTable, T
from rowsparse.torch.modules.dynamic_state_dict import ENTRIES, EXCEEDED, MOST_SEED, is_overfull
from rowsparse.torch.modules.searched_rows import SearchedRows, rows_of_tensor
from rowsparse.torch.ranks.placement import Placement
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.pieces import RowNumbers
from rowsparse.torch.table.saved_keys import records_of, share_of


class KeyDirectory(Directory):
    """Maps rows to keys by a table's `KeyIndex`. Row 0 is reserved for keys that have no row."""

    kind, reserved = "dynamic", 1
    array_names, state_entries = ("keys", "candidates"), ENTRIES

    def __init__(self, module: Any, placement: Placement, index: KeyIndex):
        super().__init__(module, placement)
        self.height, self._index, self._seed = None, index, module.seed
        if is_overfull(module):
            self.state_entries = (*ENTRIES, EXCEEDED)

    def rows(self) -> RowNumbers:
        return np.flatnonzero(self._index.map.times != UNUSED)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return self._index.map.keys[rows]

    def lost_ids(self, published: StoredRows) -> np.ndarray:
        keys, (rank, size) = published.keys(), self.placement.share
        keys = keys[self._index.map.find(keys) == 0]
        return keys[ranks_of(keys, size) == rank]

    def listing(self) -> tuple[dict[str, np.ndarray], Notes]:
        keys, candidates, lookups = records_of(self._index)[1]
        notes = {"lookups": lookups, "capacity": self.module.capacity, "seed": self._seed}
        return {"keys": keys, "candidates": candidates}, notes

    def with_rows(self, work: Callable[[SearchedRows], T]) -> T:
        def read(index: KeyIndex, weight: torch.Tensor) -> T:
            if self.placement.groups:
                self.module._check_share(weight)
            values, keys, times = self._current_rows(weight), index.map.keys, index.map.times
            count = index.map.count + 1  # Unless keys have left, no later row is in use.
            if (times[count:] != UNUSED).any():
                count = len(times) - int((times[::-1] != UNUSED).argmax())
            return work(rows_of_tensor(values[:count], keys, times, self.module.padding_idx))

        return self.module._change(read)

    def check(self, saved: SavedTable, title: str) -> int:
        count, capacity = super().check(saved, title), self.module.capacity
        assert saved.notes
        # The shares of release 0.3.0 rounded their room up, and so could exceed the capacity.
        if capacity and capacity < min(count, saved.notes["capacity"] or count):
            raise ValueError(f"{title} has capacity={capacity}, too little for {count} keys")
        return count

    def restored(self, saved: SavedTable, placement: Placement) -> tuple[RowNumbers, Directory]:
        assert saved.notes
        records = saved.arrays["keys"], saved.arrays["candidates"], saved.notes["lookups"]
        own, index = share_of(*records, placement.share, self.module.eviction == "lfu")
        new = type(self)(self.module, placement, index)
        new._seed = checked_integer(saved.notes.get("seed", 0), "the saved seed", 0, MOST_SEED)
        return own, new

    def prepare_loading(self, weight: torch.Tensor, new: "KeyDirectory") -> list[Launch]:
        steps = self._index.prepare_loading(weight, new._index)
        return [*steps, partial(self.module._take_seed, new._seed)]

    def seed(self, is_blank: bool) -> int:
        return self._seed

    def fill_blank(self, values: torch.Tensor, seed: int) -> None:
        """Do nothing, since a row gets its first values when its key is admitted."""

    def install(self, module: Any, seed: int) -> None:
        super().install(module, seed)
        vars(module).update(_key_index=self._index, seed=seed)
