"""Lets the nodes that use one leaf pool their contributions, so that one of them returns the sum.

PyTorch would add sparse tensors slowly, in their own precision, and on a GPU by concatenating them.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from rowsparse.torch import internals

T = TypeVar("T")

Node: TypeAlias = Any  # the `ctx` of an autograd function, or any other node of autograd's graph


class Users:
    """The live nodes that lead to the same leaves, each of which has to keep this object alive.

    In a backward pass, a node either calls `Uses.pool` for every leaf, or sets its attribute
    `left_in` to the number of that pass. It may do the latter only while it has no `pools`. A node
    that has the attribute `is_hooked` stays out of the pools, as its hooks expect its own result.

    Attributes:
        nodes: A weak reference to each.
        is_unobserved: Whether a check has found no one near the leaves' own nodes, and no one has
            come since.
    """

    def __init__(self) -> None:
        self.nodes: set[weakref.ref[Node]] = set()
        self.is_unobserved = False

    def add(self, node: Node) -> None:
        """Count a node among these for as long as it lives."""
        self.nodes.add(weakref.ref(node, self.nodes.discard))


class Uses:
    """All the live nodes that use one leaf."""

    def __init__(self) -> None:
        # The leaf has a node for each shape that it has had, so each shape is pooled apart.
        self._shapes: dict[weakref.ref[Users], torch.Size] = {}

    def add(self, users: Users, shape: torch.Size) -> None:
        """Expect contributions from nodes that see the leaf with this shape."""
        self._shapes[weakref.ref(users, self._shapes.pop)] = shape

    def add_node(self, node: Node, shape: torch.Size) -> None:
        """Expect a contribution from a single node."""
        node.__dict__.setdefault("users", []).append(users := Users())
        users.add(node)
        self.add(users, shape)

    def note_observer(self) -> None:
        """Tell the nodes that someone may now see what they send to the leaf."""
        for reference in self._shapes.copy():
            if users := reference():
                users.is_unobserved = False

    def pool(self, node: Node, contributions: Sequence[T]) -> Sequence[T]:
        """Add a node's contributions. Return those of all nodes if it is the last, or else none."""
        # The pool is kept on the nodes, so that it is freed with them if the pass fails.
        key = id(self), (number := internals.current_backward_pass())
        if key not in getattr(node, "pools", ()):
            if hasattr(node, "is_hooked"):
                return contributions
            # Under threads, a live node can be missing from the uses, and then stays apart.
            live = {
                use(): shape
                for reference, shape in self._shapes.copy().items()
                for use in getattr(reference(), "nodes", set()).copy()
            }
            own_shape = live.pop(node, None)
            others = [
                x
                for x, shape in live.items()
                if x is not None and shape == own_shape and getattr(x, "left_in", None) != number
                if not hasattr(x, "is_hooked") and internals.will_run(x)
            ]
            if not others:
                return contributions
            pool: tuple[list[None], list[T]] = [None] * (1 + len(others)), []
            for use in (node, *others):
                vars(use).setdefault("pools", {})[key] = pool
        waiting, pooled = node.pools.pop(key)
        waiting.pop()
        pooled += contributions
        return [] if waiting else pooled
