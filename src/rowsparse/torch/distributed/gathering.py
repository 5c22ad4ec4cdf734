"""Gathers sharded tables and their optimizer state, for frameworks that save from one rank.

The results are the states that a model without shards would have, and load under any number of
ranks.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import StateDict

from rowsparse.kernels.key_map import UNUSED
from rowsparse.torch.modules.directory import SavedTable
from rowsparse.torch.modules.dynamic_state_dict import EXCEEDED, saved_entries
from rowsparse.torch.modules.inventory import NamedTable, tables_of
from rowsparse.torch.modules.table_module import TableModule
from rowsparse.torch.ranks.collectives import collective, from_every_rank, on_every_rank
from rowsparse.torch.ranks.placement import UNSHARDED
from rowsparse.torch.ranks.saved_share import ONLY_A_SHARE, SavedShare
from rowsparse.torch.table import share
from rowsparse.torch.table.pieces import in_one_piece, pieces_of, rows_at
from rowsparse.torch.table.share_uses import plain
from rowsparse.torch.table.store import DIGEST

# The entry of an optimizer's `state_dict` that has, by the number of each gathered dynamic table,
# the keys of its rows from row 1 on.
KEYS = "table_keys"


def sharded_modules(model: nn.Module) -> list[TableModule]:
    """Return the modules of a model's sharded tables."""
    return [x for x in model.modules() if isinstance(x, TableModule) and x._placement.groups]


def _sharded_tables(model: nn.Module) -> list[NamedTable]:
    """Return the sharded tables, or raise if one of them cannot be gathered."""
    if not (modules := sharded_modules(model)):
        return []
    tables = [x for x in tables_of(model) if x.module in modules]
    if set(modules) - {module for x in tables for module in x.modules}:
        raise ValueError(
            "a sharded table whose weight is computed cannot be gathered; remove its "
            "parametrization, and save with this trainer or rowsparse.torch.save_checkpoint"
        )
    if any(x.directory().array_names and not hasattr(x.module, "_key_index") for x in tables):
        raise ValueError("save this kind of sharded table with rowsparse.torch.save_checkpoint")
    return tables


class _Gathering:
    """Joins the shares of one table, on the CPU of each rank for which `keeps` is true."""

    def __init__(self, table: NamedTable, keeps: bool):
        self._keeps, self._device, self._own = keeps, table.weight.device, table.directory()
        (self._group,) = self._own.placement.groups
        self._counts = from_every_rank(len(self._own.rows()), self._group)
        self.index: Any = None  # the keys of the whole table, if it is dynamic
        arrays, notes = self._own.listing()
        pieces = {}
        for name, x in arrays.items():
            counts = from_every_rank(len(x), self._group)
            lines = self._joined(torch.from_numpy(x), range(len(x)), counts, 0)
            pieces[name] = in_one_piece(lines.numpy())
        if pieces and keeps:
            saved = SavedTable(sum(self._counts), pieces, notes)
            whole: Any = self._own.restored(saved, UNSHARDED)[1]
            self.index = whole._index

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        """Return the whole of the weight, or of a table of its state. This is a collective."""
        return self._joined(plain(x.detach()), self._own.rows(), self._counts, self._own.reserved)

    def _joined(self, x: torch.Tensor, rows: Any, counts: list[int], first: int) -> torch.Tensor:
        """Return `first` rows of zeros, and then each rank's `rows` of `x`, sent piece by piece."""
        shape = (first + sum(counts)) * self._keeps, *x.shape[1:]
        out = on_every_rank(partial(x.new_zeros, shape, device="cpu"), self._group)
        for rank, count in enumerate(counts):
            broadcast = partial(dist.broadcast, group=self._group, group_src=rank)
            for span in pieces_of((count, *x.shape[1:]), x.itemsize):
                piece = x.new_empty((span.stop - span.start, *x.shape[1:]), device=self._device)
                if rank == self._own.placement.share[0]:
                    piece.copy_(rows_at(x, rows[span]))
                collective(broadcast, piece.view(-1).view(torch.uint8))
                if self._keeps:
                    out[first + span.start : first + span.stop] = piece
            first += count
        return out


@contextmanager
def whole_tables(model: nn.Module, keeps: bool) -> Iterator[None]:
    """Gather the sharded tables, and put them whole into each `state_dict` taken in this block.

    Entering the block is a collective. Only the ranks for which `keeps` is true get the tables.
    """
    with ExitStack() as hooks:
        for table in _sharded_tables(model):
            gathering = _Gathering(table, keeps)
            entries = {"weight": gathering.rows(table.weight)}
            entries |= saved_entries(gathering.index, table.module.seed) if gathering.index else {}
            if gathering.index and gathering.index.map.count > (table.module.capacity or math.inf):
                entries[EXCEEDED] = getattr(table.module, EXCEEDED)
            for module in table.modules if keeps else ():
                hooks.enter_context(module.register_state_dict_post_hook(partial(_put, entries)))
                hooks.enter_context(module.register_forward_pre_hook(_refuse_lookup))
        yield


def _put(entries: dict[str, Any], _: nn.Module, state: Any, prefix: str, __: Any) -> None:
    state.update({prefix + name: x for name, x in entries.items()})


def _refuse_lookup(*_: Any) -> NoReturn:
    # The other ranks would never join it. sentence-transformers tries one for its model card.
    raise RuntimeError("a sharded table cannot be looked up while one rank saves the model")


def _numbered(optimizer: torch.optim.Optimizer, state: StateDict) -> dict[torch.Tensor, int]:
    """Return the number that each of an optimizer's parameters has in its `state_dict`."""
    groups = zip(optimizer.param_groups, state["param_groups"], strict=False)
    return {p: k for a, b in groups for p, k in zip(a["params"], b["params"], strict=False)}


def _is_array(name: str, x: object) -> bool:
    """Return whether a value in a parameter's optimizer state has to follow the rows."""
    return name != DIGEST and isinstance(x, torch.Tensor) and x.ndim > 0


def whole_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, state: StateDict, keeps: bool
) -> StateDict:
    """Return an optimizer's `state` with all rows of the sharded tables. This is a collective.

    A rank for which `keeps` is false gets `state` itself.
    """
    numbers, whole = _numbered(optimizer, state), {**state, "state": dict(state["state"])}
    tables = [x for x in _sharded_tables(model) if x.weight in numbers]
    if sum(share.of(p) is not None for p in numbers) > len(tables):
        raise ValueError(f"the optimizer has a table that the model lacks, so {ONLY_A_SHARE}")
    for table in tables:
        entry = dict(state["state"].get(number := numbers[table.weight], {}))
        arrays = {
            k: x.to_local() if hasattr(x, "to_local") else x.to_dense()
            for k, x in sorted(entry.items())
            if _is_array(k, x)
        }
        have_rows = {k: len(x) == len(table.weight) for k, x in arrays.items()}
        everyone = from_every_rank(have_rows, *table.module._placement.groups)
        if any(x != dict.fromkeys(arrays, True) for x in everyone):
            raise ValueError(
                f"the optimizer's state for {table.title} cannot be gathered, since it differs "
                "between the ranks in its names or is not kept by rows"
            )
        if not entry:
            continue
        gathering = _Gathering(table, keeps)
        whole["state"][number] = entry | {k: gathering.rows(x) for k, x in arrays.items()}
        if index := gathering.index:
            whole.setdefault(KEYS, {})[number] = torch.from_numpy(index.map.keys[1:].copy())
            if DIGEST in entry:
                whole["state"][number][DIGEST] = torch.tensor(index.digest(), device="cpu")
    return whole if keeps else state


def own_state(model: nn.Module, optimizer: torch.optim.Optimizer, state: StateDict) -> StateDict:
    """Return this rank's part of a result of `whole_state`, once the model has been loaded."""
    numbers, own = _numbered(optimizer, state), dict(state["state"])
    for table in _sharded_tables(model):
        if not (entry := own.get(number := numbers.get(table.weight))):
            continue
        if (keys := state.get(KEYS, {}).get(number)) is None:
            if DIGEST in entry and entry[DIGEST].tolist() != table.module._key_index.digest():
                raise ValueError(
                    f"the optimizer's state was saved when {table.title} was not sharded; move it "
                    "to shards with rowsparse.torch.save_checkpoint and load_checkpoint"
                )
            own[number] = {k: _own_block(table, x) for k, x in entry.items()}
            continue
        index, keys = table.module._key_index, keys.numpy(force=True)
        rows = index.map.find(keys)
        if np.count_nonzero(rows) != np.count_nonzero(index.map.times != UNUSED):
            raise ValueError(f"the optimizer's state was saved for other keys of {table.title}")
        source = np.zeros(index.map.height, np.int64)
        source[rows[rows > 0]] = 1 + np.flatnonzero(rows)
        own[number] = {
            k: x[torch.from_numpy(source)] if _is_array(k, x) else x for k, x in entry.items()
        }
        if DIGEST in entry:
            own[number][DIGEST] = torch.tensor(index.digest(), device="cpu")
    return {**state, "state": own}


def _own_block(table: NamedTable, x: Any) -> Any:
    """Return this rank's rows of `x`, as a copy so that the others' are freed."""
    part = table.module._placement.part(x)
    return x if part is x else part.clone()


def refuse_shares(value: object) -> None:
    """Raise `ValueError` if nested containers hold one rank's share of a table."""
    if isinstance(value, SavedShare):
        raise ValueError(f"a callback or hook has added a table to the checkpoint; {ONLY_A_SHARE}")
    if isinstance(value, Mapping | list | tuple):
        for x in value.values() if isinstance(value, Mapping) else value:
            refuse_shares(x)
