"""The collection of PyTorch's own tables that `revert` turns an `EmbeddingCollection` into."""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rowsparse.exports import named_in_pickles
from rowsparse.torch import internals
from rowsparse.torch.lookup.by_pytorch import look_up_separately


def name_for(key: str | int, names: Sequence[str]) -> str:
    """Return the name of the table that `collection[key]` means, or raise if there is none."""
    if isinstance(key, str):
        if key not in names:
            raise KeyError(f"there is no table {key!r} among {', '.join(names)}")
        return key
    if not -len(names) <= (place := operator.index(key)) < len(names):
        raise IndexError(f"there is no table {place} among {len(names)}")
    return names[place]


@named_in_pickles
class PlainCollection(nn.Module):
    """Has the call of an `EmbeddingCollection`, and PyTorch's own tables as its children."""

    _pools: Sequence[bool]  # for each table, whether it is an `EmbeddingBag`
    __iter__ = None  # Python would otherwise iterate, and test `in`, by `__getitem__`.

    def __getitem__(self, key: str | int) -> nn.Module:
        """Return one table, by its name or position."""
        tables = internals.children_of(self)
        return tables[name_for(key, list(tables))]

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up a batch in every table, as `EmbeddingCollection.forward` does."""
        tables = [*internals.children_of(self).values()][: len(self._pools)]
        return call_separately(tables, self._pools, input, offsets, per_sample_weights)


def call_separately(
    tables: Iterable[nn.Module], pools: Sequence[bool], *arguments: Any
) -> torch.Tensor:
    """Look up a collection's batch by calling each table. `pools` says which ones are bags."""
    calls = [
        partial(_with_last_offset, x) if is_bag and getattr(x, "include_last_offset", False) else x
        for x, is_bag in zip(tables, pools, strict=True)
    ]
    return look_up_separately(calls, pools, *arguments)


def _with_last_offset(
    table: nn.Module, ids: torch.Tensor, starts: torch.Tensor | None, weights: torch.Tensor | None
) -> torch.Tensor:
    return table(ids, None if starts is None else F.pad(starts, (0, 1), value=len(ids)), weights)
