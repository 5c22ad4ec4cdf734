"""Nested lists, tuples and dicts of arrays."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A tree without its leaves. A leaf's `kind` is None."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()


LEAF = Structure()
_NOTHING = Structure(type(None))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and the rest. None is a tree with no leaves."""
    leaves: list[Any] = []

    def visit(node: Any) -> Structure:
        if isinstance(node, dict):
            return Structure(dict, tuple(node), tuple(map(visit, node.values())))
        if isinstance(node, list | tuple) and not hasattr(node, "stype"):
            return Structure(type(node), (), tuple(map(visit, node)))
        if node is None:
            return _NOTHING
        leaves.append(node)
        return LEAF

    return leaves, visit(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _rebuild(structure, iter(leaves))


def _rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind, keys, children = structure
    if kind is None:
        return next(leaves)
    items = [_rebuild(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return None if structure == _NOTHING else getattr(kind, "_make", kind)(items)


def leaves_like(structure: Structure, tree: Any, name: str) -> list[Any]:
    """What `tree` has in the place of each leaf of `structure`. Dicts may come in any order."""
    kind, keys, children = structure
    if kind is None:
        return [tree]
    if kind is dict:
        if not isinstance(tree, dict) or tree.keys() != set(keys):
            found = list(tree) if isinstance(tree, dict) else type(tree).__name__
            raise ValueError(f"{name} must be a dict with the keys {list(keys)}, not {found}")
    elif structure != _NOTHING and (
        not isinstance(tree, list | tuple) or len(tree) != len(children)
    ):
        found = f"{len(tree)} items" if isinstance(tree, list | tuple) else type(tree).__name__
        raise ValueError(f"{name} must be a list or tuple of {len(children)} items, not {found}")
    return [
        leaf
        for key, child in zip(keys or range(len(children)), children, strict=True)
        for leaf in leaves_like(child, tree[key], f"{name}[{key!r}]")
    ]


def names(structure: Structure, name: str) -> list[str]:
    """How to call each leaf in a message."""
    kind, keys, children = structure
    if kind is None:
        return [name]
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [leaf for key, child in pairs for leaf in names(child, f"{name}[{key!r}]")]
