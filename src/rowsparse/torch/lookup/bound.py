"""A fast route for a lookup whose arguments are like those of one that passed every check.

To *bind* a lookup is to prepare its kernels for one shape of input, and keep them in the table's
store. Any call that does not fit, or has a bad id, takes the whole route through `run.py`, which
has the error messages.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.bags import BagLayout, Entries
from rowsparse.backends.cpu.index import kernels
from rowsparse.kernels.bound_lookup import BoundLookup
from rowsparse.torch import internals
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.table.store import Store
from rowsparse.torch.views import tensor_of

_MOST_SHAPES = 8  # the number of input shapes that one table remembers


class _Bound(NamedTuple):
    are_alike: Callable[..., bool]  # takes the weight, the input, and the offsets if there are any
    lookup: BoundLookup
    shape: tuple[int, ...]  # of the result
    offsets: tuple[int, ...]  # the sizes that `is_regular` checks the offsets against, if any


def can_bind(part: Part) -> bool:
    """Return whether a part is a plain sum of the rows that its ids name in one parameter."""
    table = part.table
    return (
        (table.index_kind, table.placement, table.max_norm) == ("identity", "local", None)
        and (part.pooling.mode, part.pooling.by_frequency) == ("sum", False)
        and not part.needs_origins
    )


def bind(
    description: str,
    store: Store,
    part: Part,
    tensors: Sequence[Any],
    entries: Entries,
    shape: tuple[int, ...],
) -> None:
    """Bind a lookup of one part that has just passed its checks, if its shape came before.

    `tensors` are the weight, the input, and the offsets if there are any. `entries` are the bags
    that were collected from them, and `shape` is the shape of the result.
    """
    weight, input, *offsets = tensors
    if type(input) is not torch.Tensor:
        return
    if (key := (description, input.shape)) not in store.bound_lookups:
        if len(store.bound_lookups) >= _MOST_SHAPES:
            store.bound_lookups.clear()
        store.bound_lookups[key] = None
        return
    if not (regular := regular_bags(part.layout, entries, tensors[1:])) or not _is_plain(weight):
        return
    lookup = BoundLookup(part.pooling, part.layout, *regular[:2], bool(offsets), len(weight))
    if lookup.is_usable:
        store.bound_lookups[key] = _Bound(internals.guard_for(tensors), lookup, shape, regular[2])


def _is_plain(x: torch.Tensor) -> bool:
    return not x.is_neg() and x.is_contiguous() and not internals.has_own_dispatch(x)


def regular_bags(
    layout: BagLayout, entries: Entries, given: Sequence[torch.Tensor]
) -> tuple[int, int, tuple[int, ...]] | None:
    """Describe a checked input and its offsets, if kernels can read those as bags of one length.

    Returns the number of examples, that length, and the arguments of `is_regular` if it is needed.
    """
    (input, *offsets), length = given, entries.length
    examples = (len(entries.starts) - 1) // len(layout.tables)
    if not 0 < examples * layout.batch_tables * length == input.numel():
        return None
    if not all(x.dtype is torch.int64 and _is_plain(x) for x in given):
        return None
    sizes = examples * layout.batch_tables, input.numel(), layout.allows_unused, length
    return examples, length, (len(offsets[0]), *sizes) if offsets else ()


@internals.without_subclass_hooks
def repeat(
    description: str, store: Store, weight: torch.Tensor, input: torch.Tensor, offsets: Any
) -> torch.Tensor | None:
    """Return the result of a lookup if one like it has been bound, or else None."""
    if input.is_nested or not (bound := store.bound_lookups.get((description, input.shape))):
        return None
    are_alike, lookup, shape, regular = bound
    with store.lock:
        if backend() is not CPU or requested_backend() == "triton":
            return None
        if not (are_alike(weight, input) if offsets is None else are_alike(weight, input, offsets)):
            return None
        if not (table := weight.data_ptr()) or not (ids := input.data_ptr()):
            return None
        if regular and not is_regular(offsets.data_ptr(), *regular):
            return None
        if (block := lookup.collect(ids)) is None:
            return None
        history = store.history and store.pending()
        if not (weight.requires_grad and torch.is_grad_enabled()):
            if history:
                history.catch_up(block[: lookup.n])
            return tensor_of(lookup.pool(block, table, shape))
        batch = lookup.sort(block)
        if history:
            history.catch_up(batch.rows)
            history.remember(batch.rows)
        return node.attach((batch, (), tensor_of(lookup.pool(block, table, shape))), None, weight)


def is_regular(offsets: int, count: int, bags: int, n: int, unused: int, length: int) -> bool:
    """Return whether the offsets at an address give bags of `length` ids each."""
    return bool(offsets) and kernels.bag_length(offsets, count, bags, n, unused) == length
