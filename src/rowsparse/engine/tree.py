"""Takes nested lists, tuples and dicts apart into their leaves, and puts them together again."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rowsparse.arrays.base import ForeignArray, Operand
from rowsparse.exports import named_in_pickles

T = TypeVar("T")

# What a user may pass for a tree of arrays. The functions below take trees of anything. The alias
# does not name itself, since `typing.get_type_hints` could not find that name in other modules.
ArrayTree: TypeAlias = Operand | ForeignArray | Sequence[Any] | Mapping[Any, Any] | None


@named_in_pickles
class Structure(NamedTuple):
    """A tree without its leaves."""

    kind: type | None = None  # the container's class, or None for a leaf
    keys: tuple[Hashable, ...] = ()  # empty unless the container is a dict
    children: tuple["Structure", ...] = ()


LEAF = Structure()
_NONE = Structure(type(None))
_SEQUENCES = list, tuple


def flatten(tree: object) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` in order, and its structure. None is a tree with no leaves."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def _take_apart(node: object, leaves: list[Any]) -> Structure:
    if isinstance(node, dict):
        kind, keys, items = dict, tuple(node), node.values()
    # An `ArrayType` is a tuple, but stands for an array and so is a leaf.
    elif isinstance(node, _SEQUENCES) and not hasattr(node, "stype"):
        kind, keys, items = type(node), (), node  # type: ignore[assignment]
    elif node is None:
        return _NONE
    else:
        leaves.append(node)
        return LEAF
    return tuple.__new__(Structure, (kind, keys, tuple(map(_take_apart, items, repeat(leaves)))))


def unflatten(structure: Structure, leaves: Iterable[T]) -> Any:
    """Return the tree that has this structure and these leaves. This undoes `flatten`."""
    kind, _, children = structure
    if (kind is list or kind is tuple) and children.count(LEAF) == len(children):
        return kind(islice(leaves, len(children)))
    return _rebuild(structure, iter(leaves))


def _rebuild(structure: Structure, leaves: Iterator[T]) -> Any:
    kind, keys, children = structure
    if kind is None:
        return next(leaves)
    items = [next(leaves) if child is LEAF else _rebuild(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return None if structure == _NONE else getattr(kind, "_make", kind)(items)


def leaves_like(structure: Structure, tree: Any, name: str) -> list[Any]:
    """Return what `tree` has in the place of each leaf of `structure`.

    A dict's keys may come in any order. A tree that does not match raises a `ValueError`, in which
    it is called `name`.
    """
    kind, keys, children = structure
    if kind is None:
        return [tree]
    if type(tree) in _SEQUENCES and kind in _SEQUENCES and children == (LEAF,) * len(tree):
        return list(tree)
    if kind is dict:
        if not isinstance(tree, dict) or tree.keys() != set(keys):
            found = list(tree) if isinstance(tree, dict) else type(tree).__name__
            raise ValueError(f"{name} must be a dict with the keys {list(keys)}, not {found}")
    elif structure != _NONE and (not isinstance(tree, list | tuple) or len(tree) != len(children)):
        found = f"{len(tree)} items" if isinstance(tree, list | tuple) else type(tree).__name__
        raise ValueError(f"{name} must be a list or tuple of {len(children)} items, not {found}")
    return [
        leaf
        for key, child in zip(keys or range(len(children)), children, strict=True)
        for leaf in leaves_like(child, tree[key], f"{name}[{key!r}]")
    ]


def names(structure: Structure, name: str) -> list[str]:
    """Return a name for each leaf of the tree called `name`, such as `params['w']`."""
    kind, keys, children = structure
    if kind is None:
        return [name]
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [leaf for key, child in pairs for leaf in names(child, f"{name}[{key!r}]")]
