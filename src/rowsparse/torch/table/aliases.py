"""Finds out whether a table's memory can be read in a way that the hook would not see."""

from collections.abc import Sequence

import torch

from rowsparse.torch import internals
from rowsparse.torch.table.hook import Watched


class Aliases:
    """Counts the holders of one table's memory, apart from the tensor that it was built from."""

    def __init__(self) -> None:
        self.source: torch.Tensor | None = None  # that the table was built from, if it is known
        self._unknown_sources = 0  # holders that count as such a tensor

    def take_for_sources(self, weight: torch.Tensor) -> bool:
        """Stop counting the present holders of the memory, and return whether there are any."""
        self._unknown_sources = internals.other_holders(weight)
        return self._unknown_sources > 0

    def count_views(self, weight: torch.Tensor, ours: int) -> int:
        """Return how many hold the weight's memory, apart from `ours` and from its sources."""
        source = self.source
        if source is not None and source.untyped_storage() is not weight.untyped_storage():
            source = self.source = None
        known = 0 if source is None else 1 + (internals.base_of(source) is not None)
        others = internals.other_holders(weight) - ours - known
        self._unknown_sources = max(min(self._unknown_sources, others), 0)
        return others - self._unknown_sources

    def unseen_readers(self, tensors: Sequence[torch.Tensor], ours: int) -> str | None:
        """Return why some reads of the weight or its state cannot be seen, or None if all can.

        `tensors` are the weight and then its state, and we ourselves have `ours` views of each.
        """
        for k, x in enumerate(tensors):
            what = "its optimizer state" if k else "it"
            kind = x.unwatched_class if isinstance(x, Watched) else type(x)
            if kind is not torch.Tensor and internals.has_own_hook(kind):
                return f"{what} is a {kind.__name__}, which has its own __torch_function__"
            storage = x.untyped_storage
            if x.is_cpu and storage().is_shared() and not storage().filename:
                return f"{what} is in shared memory, which other processes can read"
            if (internals.other_holders(x) - ours if k else self.count_views(x, ours)) > 0:
                return (
                    f"{what} shares its memory with a tensor or array that is still alive, such "
                    "as a kept .data, detach() or state_dict(); drop that one, or keep a clone"
                )
        return None
