"""The collection of PyTorch's own tables that `revert` turns an `EmbeddingCollection` into."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rowsparse.exports import named_in_pickles
from rowsparse.torch import internals
from rowsparse.torch.lookup.by_pytorch import look_up_separately
from rowsparse.torch.modules.container import Container, name_for
from rowsparse.torch.modules.feature_calls import call_for_features
from rowsparse.torch.modules.feature_inputs import OWN_OFFSETS, by_name, is_by_name, resolved


@named_in_pickles
class PlainCollection(Container, nn.Module):
    """Has the call of an `EmbeddingCollection`, and PyTorch's own tables as its children."""

    _pools: Sequence[bool]  # for each table, whether it is an `EmbeddingBag`

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(internals.children_of(self))[: len(self._pools)]

    def __getitem__(self, key: str | int) -> nn.Module:
        """Return one table, by its name or position."""
        tables = internals.children_of(self)
        return tables[name_for(key, list(tables))]

    def forward(
        self,
        input: Any,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> Any:
        """Look up a batch in every table, as `EmbeddingCollection.forward` does."""
        tables = [*internals.children_of(self).values()][: len(self._pools)]
        if not is_by_name(input):
            return call_separately(tables, self._pools, input, offsets, per_sample_weights)
        if offsets is not None or per_sample_weights is not None:
            raise TypeError(OWN_OFFSETS)
        pairs, names = zip(tables, self._pools, strict=True), tuple(input.keys())
        modes = tuple([getattr(x, "mode", "sum") if pools else None for x, pools in pairs])
        features = resolved(self._features, self._names, modes, names)
        have_ends = [getattr(tables[k], "include_last_offset", False) for k, _ in features]
        run = partial(call_for_features, tables, modes, features, (), names)
        return by_name(input, names, [mode for _, mode in features], have_ends, run)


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
