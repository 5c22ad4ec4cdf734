"""Lists what a model's `state_dict` holds, without copying any table."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.modules.directory import Directory
from rowsparse.torch.modules.inventory import NamedTable, plain_name, tables_of
from rowsparse.torch.persistence.values import is_plain
from rowsparse.torch.ranks import fsdp
from rowsparse.torch.ranks.collectives import rank_and_size
from rowsparse.torch.ranks.dtensors import local
from rowsparse.torch.table.forks import no_fork
from rowsparse.torch.table.share_uses import plain
from rowsparse.torch.table.store import flush, store_of


class StateEntry(NamedTuple):
    """One value of a `state_dict`. The keys of a dynamic table go with its weight."""

    keys: list[str]  # all the keys under which the `state_dict` has the value
    names: list[str]  # those keys, without what wrappers have added to them
    value: Any  # For a table in a stack, this is the whole stack.
    table: NamedTable | None

    @property
    def name(self) -> str:
        """The name under which the entry is saved and published."""
        return self.names[0]

    @property
    def title(self) -> str:
        """What a message calls the entry."""
        return self.table.title if self.table else repr(self.name)

    def directory(self) -> Directory:
        """Return the table's directory. Any other value is treated as an unsharded fixed table."""
        if self.table:
            return self.table.directory()
        return Directory(own_height=len(self.value) if getattr(self.value, "ndim", 0) else 1)

    def own_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Return a view of the entry's rows in its tensor, or in the optimizer's state for that."""
        x = plain(x.detach())
        return x[self.table.rows] if self.table and self.table.rows else x


@torch.no_grad()
def contents_of(model: nn.Module) -> list[StateEntry]:
    """Return the distinct entries of a model, with every row brought up to date.

    Raises:
        TypeError: If `model` is not a module, or has tensors that are not dense and plain.
    """
    state = model.state_dict(keep_vars=True) if fsdp.is_in(model) else None  # which reshards it
    tables = {(id(x.weight), x.rows and (x.rows.start, x.rows.stop)): x for x in tables_of(model)}
    for p in model.parameters():
        flush(p)
    entries: dict[object, StateEntry] = {}
    state = state or model.state_dict(keep_vars=True)
    place: Any
    for key in list(state):
        if key not in state:
            continue
        value, place = state[key], None
        if isinstance(value, torch.Tensor):
            if not is_plain(local(value)):
                raise TypeError(
                    f"{key!r} must be a plain dense tensor, but is {type(value)}, {value.layout}"
                )
            place = id(value), None
            if isinstance(whole := internals.base_of(value), nn.Parameter) and value.ndim == 2:
                first = (value.storage_offset() - whole.storage_offset()) // max(whole.stride(0), 1)
                if (in_stack := (id(whole), (first, first + len(value)))) in tables:
                    value, place = whole, in_stack
        table = tables.get(place)
        entry = entries.setdefault(place or key, StateEntry([], [], value, table))
        entry.keys.append(key)
        entry.names.append(plain_name(model, key))
        for name in table.directory().state_entries if table else ():
            del state[key.removesuffix("weight") + name]
    return list(entries.values())


def checked_contents(model: nn.Module) -> list[StateEntry]:
    """Return `contents_of(model)`, or raise `ValueError` if a checkpoint could not hold that."""
    with no_fork:  # Rows are caught up here, and no child may inherit half of that.
        entries = contents_of(model)
    for entry in entries:
        if getattr(entry.value, "is_meta", False):
            raise ValueError(f"{entry.title} is on the meta device; call shard or to_empty first")
        if any(rank_and_size(x) != rank_and_size() for x in entry.directory().placement.groups):
            raise ValueError(f"{entry.title} is sharded over only some of the ranks")
    found = {id(x.value) for x in entries}
    own = {id(x) for x in (*model.parameters(), *model.buffers())}
    has_copies = any(torch.is_tensor(x.value) and id(x.value) not in own for x in entries)
    for table in tables_of(model) if has_copies else ():
        if id(table.weight) not in found and _has_moving_rows(table.weight):
            raise ValueError(
                f"the model's state_dict lacks the parameter of {table.title}, whose rows mean "
                "nothing without its module; keep the hooks on state_dict from copying it"
            )
    return entries


def _has_moving_rows(p: torch.Tensor) -> bool:
    return bool((store := store_of(p)) and not store.ids_are_rows)


def entries_by_parameter(
    parameters: list[torch.Tensor], entries: list[StateEntry]
) -> dict[torch.Tensor, list[StateEntry]]:
    """Return the entries in each of an optimizer's parameters, of which a stack has several.

    A parameter that the model lacks gets an entry without keys.
    """
    known = defaultdict(list)
    for entry in entries:
        known[id(entry.value)].append(entry)
    outside = [p for p in dict.fromkeys(parameters) if id(p) not in known]
    for k, p in enumerate(outside):
        if _has_moving_rows(p):
            raise ValueError("the optimizer has a table that the model lacks")
        known[id(p)].append(StateEntry([], [name_outside(k, len(outside))], p, None))
    return {p: known[id(p)] for p in parameters}


def name_outside(number: int, count: int) -> str:
    """Name one of the parameters that only an optimizer has. If their count changes, none fits."""
    return f"parameter {number + 1} of {count} outside the model"
