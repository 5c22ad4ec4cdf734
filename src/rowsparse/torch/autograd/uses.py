"""Lets the nodes that use one leaf pool their contributions, so that one of them returns the sum.

PyTorch would add sparse tensors slowly, in their own precision, and on a GPU by concatenating them.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from rowsparse.torch import internals

T = TypeVar("T")

Node: TypeAlias = Any  # of autograd's graph; the `ctx` of an autograd function is one

_FEWEST_TO_PRUNE = 16


class Uses:
    """The live nodes that use one leaf.

    A node is added in its forward pass. In each backward pass it either calls `pool`, or sets its
    attribute `left_in` to the number of that pass, which it may do only while it has no `metadata`.
    """

    def __init__(self) -> None:
        # The leaf has a node for each shape that it has had, so each shape is pooled apart.
        self._nodes: list[tuple[weakref.ref[Node], torch.Size]] = []
        self._most = _FEWEST_TO_PRUNE

    def add(self, node: weakref.ref[Node], shape: torch.Size) -> None:
        """Expect a contribution from a node that has seen the leaf with this shape."""
        self._nodes.append((node, shape))
        if len(self._nodes) > self._most:
            self._nodes = [use for use in self._nodes if use[0]() is not None]
            self._most = 2 * len(self._nodes) + _FEWEST_TO_PRUNE

    def pool(self, node: Node, contributions: Sequence[T]) -> Sequence[T]:
        """Add a node's contributions. Return those of all nodes if it is the last, or else none."""
        # The pool is kept on the nodes, so that it is freed with them if the pass fails.
        key = id(self), (number := internals.current_backward_pass())
        if key not in node.metadata:
            # Under threads, a live node can be missing from the uses, and then stays apart.
            live = {x: shape for use, shape in self._nodes.copy() if (x := use()) is not None}
            own_shape = live.pop(node, None)
            others = [
                x
                for x, shape in live.items()
                if shape == own_shape
                and getattr(x, "left_in", None) != number
                and internals.will_run(x)
            ]
            if not others:
                return contributions
            pool: tuple[list[None], list[T]] = [None] * (1 + len(others)), []
            for use in (node, *others):
                use.metadata[key] = pool
        waiting, pooled = node.metadata.pop(key)
        waiting.pop()
        pooled += contributions
        return [] if waiting else pooled
