"""Gives a collection the methods of the `ModuleDict` or `ModuleList` that it replaces."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch


def name_for(key: str | int, names: Sequence[str]) -> str:
    """Return the name of the table that `collection[key]` means, or raise if there is none."""
    if isinstance(key, str):
        if key not in names:
            raise KeyError(f"there is no table {key!r} among {', '.join(names)}")
        return key
    if not -len(names) <= (place := operator.index(key)) < len(names):
        raise IndexError(f"there is no table {place} among {len(names)}")
    return names[place]


class _TableOrMethod:
    """Stands for a table that has the name of a method. A call with no argument is the method's."""

    def __init__(self, table: Any, method: Callable[[], Any]):
        self._own_table, self._own_method = table, method

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own_table, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._own_table(*args, **options) if args or options else self._own_method()


class _LikeTheTable(_TableOrMethod):
    """Also passes for the table in `isinstance` and assignments, which Dynamo cannot trace.

    PyTorch follows a path such as "items.weight" by attributes, in export and `get_parameter`.
    """

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_own_"):
            return object.__getattribute__(self, name)
        return getattr(self._own_table, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_own_"):
            return object.__setattr__(self, name, value)
        setattr(self._own_table, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self._own_table == other)

    def __hash__(self) -> int:
        return hash(self._own_table)

    def __repr__(self) -> str:
        return repr(self._own_table)


def table_itself(x: Any) -> Any:
    """Return the table that an attribute such as `collection.items` stands for, or else `x`."""
    return x._own_table if type(x) is _LikeTheTable else x


def _also_a_name(method: Callable[[Any], Any]) -> Any:
    """Decorate a method without arguments, whose name a table may have too."""
    name = method.__name__

    def get(self: Any) -> Any:
        if name not in self._names:
            return partial(method, self)
        kind = _TableOrMethod if torch.compiler.is_dynamo_compiling() else _LikeTheTable
        return kind(self[name], partial(method, self))

    return property(get, doc=method.__doc__)


class Container:
    """The mixin for a module that has `_names`, and gives a table for each by `__getitem__`."""

    _names: Any
    __getitem__: Any
    _is_list: bool | None = None  # A pickle from before 0.4.0 does not say.
    _features = "{}"  # JSON with each feature's table, followed by its mode if that was given

    def _lists_modules(self) -> bool:
        is_numbered = list(self._names) == [str(k) for k in range(len(self._names))]
        return is_numbered if self._is_list is None else self._is_list

    def __len__(self) -> int:
        """Return the number of tables."""
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the names, or over the tables if those were given as a list."""
        return iter([self[x] for x in self._names] if self._lists_modules() else self._names)

    @_also_a_name
    def keys(self) -> Any:
        """Return the names of the tables."""
        return dict.fromkeys(self._names).keys()

    @_also_a_name
    def values(self) -> Any:
        """Return the tables."""
        return {name: self[name] for name in self._names}.values()

    @_also_a_name
    def items(self) -> Any:
        """Return each table after its name."""
        return {name: self[name] for name in self._names}.items()
