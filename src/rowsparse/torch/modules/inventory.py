"""Lists the tables of a model by name, whether they are in stacks, sharded or on their own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.modules.collection import EmbeddingCollection, check_names
from rowsparse.torch.modules.directory import Directory
from rowsparse.torch.modules.table_module import TableModule, check_model
from rowsparse.torch.table.share_uses import plain


class NamedTable(NamedTuple):
    """One table, with all the modules that look its rows up."""

    names: list[str]  # all the names that those modules have in the model
    modules: list[Any]
    weight: torch.Tensor  # the parameter
    rows: slice | None  # the table's rows in the parameter, if that is a stack

    @property
    def name(self) -> str:
        """The table's first name in the model, under which it is saved and published."""
        return self.names[0]

    @property
    def title(self) -> str:
        """What a message calls the table."""
        return f"table {self.name!r}" if self.name else "the table"

    @property
    def module(self) -> Any:
        """The first module that looks the table up."""
        return self.modules[0]

    def directory(self) -> Directory:
        """Return the table's current `Directory`, which says which id each row has."""
        return self.module._directory(self.shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the part of the table that this rank holds."""
        height = self.rows.stop - self.rows.start if self.rows else len(self.weight)
        return height, *self.weight.shape[1:]

    def values(self) -> torch.Tensor:
        """Return a view of the rows that this rank holds, brought up to date."""
        return plain(self.weight.detach())[self.rows or slice(None)]


def plain_name(model: nn.Module, name: str) -> str:
    """Return the name of a part of a model, without the `module.` or the like that wrappers add."""
    parts, module = [], model
    for part in name.split("."):
        if not internals.is_added_by_wrapper(module, part):
            parts.append(part)
        child = internals.children_of(module).get(part)
        module = _NOTHING if child is None else child
    return ".".join(parts)


_NOTHING = nn.Module()


def _named_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each module under all its names, with the stacked tables in place of their stacks."""
    stacks = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in stacks:
            yield plain_name(model, name), module
        if isinstance(module, EmbeddingCollection):
            stacks |= set(module._stack_list())
            for own_name, table in module._stacked.items():
                yield f"{plain_name(model, name)}.{own_name}".lstrip("."), table


def tables_of(model: nn.Module) -> list[NamedTable]:
    """Return our tables, except those whose weights are computed or tied to other modules.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If it is served, or has a tie that a table's kind does not allow.
    """
    check_model(model)
    tables: dict[object, NamedTable] = {}
    tied: set[int] = set()
    for name, module in _named_modules(model):
        is_ours = isinstance(module, TableModule)
        weight, rows = module._parameter_and_rows(name) if is_ours else (None, None)
        if weight is None:
            tied |= set(map(id, module.parameters(recurse=False)))
            continue
        place = id(weight), rows and (rows.start, rows.stop)
        table = tables.setdefault(place, NamedTable([], [], weight, rows))
        table.names.append(name)
        table.modules.extend([module] * (module not in table.modules))
    return [x for x in tables.values() if id(x.weight) not in tied or _needs_its_module(x)]


def _needs_its_module(table: NamedTable) -> bool:
    """Return whether the parameter alone does not say which id each row has."""
    directory = table.directory()
    if directory.array_names and directory.height is not None:  # `serve` would undo the tie.
        raise ValueError(f"{table.title} is {directory.kind}, and cannot be tied to another layer")
    return bool(directory.array_names or directory.placement.groups)


def stacked_weight_names(tables: Sequence[NamedTable]) -> set[str]:
    """Return the `state_dict` names of the stacked tables' weights, without wrappers' additions.

    Only its name tells such a weight from another tensor if it was made in inference mode, where a
    view does not know its base.
    """
    return {f"{name}.weight" for x in tables if x.rows for name in x.names}


def collections_of(model: nn.Module) -> list[EmbeddingCollection]:
    """Return the collections in a model."""
    return [x for x in model.modules() if isinstance(x, EmbeddingCollection)]


def check_unstacking(model: nn.Module, tables: Sequence[NamedTable]) -> None:
    """Raise `ValueError` unless `unstack_all` would leave these tables parameters of their own."""
    stacked = set()
    for collection in collections_of(model):
        check_names(collection._stacked)
        stacked |= set(collection._stacked.values())
    for table in tables:
        if table.rows and table.module not in stacked:
            raise ValueError(
                f"{table.title} is in a stack; shard its collection, or build that with stack=False"
            )


def unstack_all(model: nn.Module) -> None:
    """Give each stacked table of a model's collections a view of its rows as its own parameter."""
    for collection in collections_of(model):
        if collection._stacked:
            collection._unstack(copies=False)
