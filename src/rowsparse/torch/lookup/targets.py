"""What a lookup's node knows of the tables that it leads to. It is kept from call to call."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from rowsparse.backends import backend
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import GradientAccumulator, accumulator_of
from rowsparse.torch.autograd.uses import Users
from rowsparse.torch.dense_compat.hook import Watched, stored_gradient
from rowsparse.torch.internals import gradient_hooks
from rowsparse.torch.table.store import Store, references_to, store_of

signature_of = attrgetter("shape", "dtype", "device", "requires_grad", "__class__")
_has_ranks = dist.is_initialized if dist.is_available() else bool


def takes_sparse_indexing(store: Store | None) -> bool:
    """Return whether our optimizer has a table, and no DDP of PyTorch's needs a dense gradient."""
    if store is None or not (store.stays_watched and store.followers and store.ids_are_rows):
        return False
    return store.is_replicated or not _has_ranks()


class Targets(Users):
    """Some tables, all or none of which need a gradient, and the nodes that lead to them.

    It holds neither the tables nor their stores. Its methods need subclass hooks to be off.

    Attributes:
        accumulators: That of each table, or None for one that is no leaf. There are none at all if
            the tables need no gradient.
        backend: Where the tables are looked up.
        are_watched: Whether the hook sees every use by which someone could find the tables' nodes.
        is_stale: Whether a table has been found with another accumulator, as after `swap_tensors`.
    """

    def __init__(self, tables: Sequence[torch.Tensor], stores: Sequence[Store | None]):
        super().__init__()
        self.backend, self._signatures = backend(), [*map(signature_of, tables)]
        self.accumulators: list[GradientAccumulator | None] = [
            accumulator_of(x) if x.is_leaf else None for x in tables if x.requires_grad
        ]
        self.is_stale = False
        for accumulator, table, store in zip(self.accumulators, tables, stores, strict=False):
            if accumulator:
                accumulator.uses.add(self, table.shape)
                internals.connect_hooks_after_accumulation(table)
                if store:
                    store.note_accumulator(accumulator)
        self._can_leave = all(stores) and all(
            hasattr(x, "shows_gradient") and x.ndim == 2 for x in tables
        )
        self.are_watched = not self._can_leave or all(isinstance(x, Watched) for x in tables)
        self._references = references_to(stores) if all(stores) else None
        self._are_alike: Callable[..., bool] = lambda *_: False
        if self._can_leave:
            self._are_alike = internals.guard_for(tables)
        self._left = [x.left for x in self.accumulators if x]

    @classmethod
    def of(cls, tables: Sequence[torch.Tensor], stores: Sequence[Any]) -> "Targets":
        """Return the targets for these tables, which the first one's store may have kept."""
        if not all(stores):
            return cls(tables, stores)
        known = stores[0].targets
        is_same = known and not known.is_stale and known._references == references_to(stores)
        if not (is_same and known.backend is backend() and known._are_unchanged(tables)):
            known = stores[0].targets = cls(tables, stores)
        return known

    def _are_unchanged(self, tables: Sequence[torch.Tensor]) -> bool:
        # The guard is quicker, but also tells apart the modes of a thread, such as autocast.
        return self._are_alike(*tables) or [*map(signature_of, tables)] == self._signatures

    def can_leave(self, tables: Sequence[torch.Tensor]) -> bool:
        """Return whether a gradient can stay pending, as all who could see it must read `.grad`.

        That is not so for hooks that are given it, or for whoever holds the present `.grad`.
        """
        if not (self._can_leave and (self._are_alike(*tables) or self._are_unchanged(tables))):
            return False
        for table in tables:
            if stored_gradient(table) is not None or gradient_hooks(table):
                return False
            if getattr(table, "grad_dtype", dtype := table.dtype) is not dtype:
                return False
        return self.is_unobserved or self._check_observers(tables)

    def _check_observers(self, tables: Sequence[torch.Tensor]) -> bool:
        """Return whether our optimizers have the tables, and no one else hooks their nodes."""
        accumulators: list[Any] = self.accumulators
        for table, accumulator in zip(tables, accumulators, strict=True):
            if accumulator not in internals.hooks_after_accumulation(table):
                self.is_stale = True
                return False
            if not ((store := store_of(table)) and store.followers) or accumulator.is_observed():
                return False
        if not internals.calls_hooks_without_gradient():
            return False
        self.is_unobserved = not any(x.has_hooked_node() for x in accumulators)
        return True

    def leave(self, parts: Sequence[Any], node: Any) -> None:
        """Leave a part for each table, which becomes pending when this pass reaches the table."""
        node.left_in = number = internals.current_backward_pass()
        reference = weakref.ref(node)
        for left, part in zip(self._left, parts):  # noqa: B905
            if part is not None:
                left.append((number, reference, part))
