"""Reads an optimizer's `params`, which is a tree of arrays or a list of parameter groups."""

from collections.abc import Collection, Iterator, ValuesView
from numbers import Number
from typing import Any, NamedTuple

from rowsparse.engine import tree


class Group(NamedTuple):
    """Parameters that share their options."""

    name: str  # such as `params[1]`, or empty if `params` is not a list of groups
    params: tuple[Any, ...]
    param_names: list[str]
    options: dict[str, Any]  # the entries that the group has beside "params"


def read_groups(
    params: tree.ArrayTree, option_names: Collection[str]
) -> tuple[list[Group], tree.Structure]:
    """Return the groups that `params` describes, and the structure that gradients must have.

    A tree of arrays is one group, and its gradients have its structure. The gradients of a list of
    groups are one flat list.
    """
    if not isinstance(params, list | tuple | dict):
        raise TypeError(f"params must be a list or dict of arrays, not {type(params).__name__}")
    if isinstance(params, dict) or not any(map(_is_meant_as_group, params)):
        arrays, structure = tree.flatten(params)
        return [Group("", tuple(arrays), tree.names(structure, "params"), {})], structure
    groups = [_read_group(item, f"params[{k}]", option_names) for k, item in enumerate(params)]
    count = sum(len(group.params) for group in groups)
    return groups, tree.Structure(list, (), (tree.LEAF,) * count)


def _is_meant_as_group(item: object) -> bool:
    """Return whether `item` is a dict with "params", or with a number, which no parameter is."""
    return isinstance(item, dict) and (
        "params" in item or any(isinstance(value, Number) for value in item.values())
    )


def _read_group(item: object, name: str, option_names: Collection[str]) -> Group:
    if not isinstance(item, dict):
        raise TypeError(f"{name} must be a dict like the other groups, not {type(item).__name__}")
    if item.get("params") is None:
        raise ValueError(f"{name} is a parameter group, so it needs arrays under the key 'params'")
    options = dict(item)
    params = options.pop("params")
    for key in options:
        if key != "name" and key not in option_names:
            raise ValueError(f"{name} has {key!r}, but the options are {', '.join(option_names)}")
    arrays, structure = tree.flatten(
        list(params) if isinstance(params, Iterator | ValuesView) else params
    )
    return Group(name, tuple(arrays), tree.names(structure, f"{name}['params']"), options)
