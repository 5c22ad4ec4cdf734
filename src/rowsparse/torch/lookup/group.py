"""Takes a batch through the stages of a lookup, for any mix of tables."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, TypeAlias

import torch

from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.bags import ANY_KEY, Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.lookup import Lookup, constant
from rowsparse.torch import internals
from rowsparse.torch.lookup import bound, keys, node
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import parsed
from rowsparse.torch.lookup.max_norm import renorm
from rowsparse.torch.lookup.parts import Part, Weight, check_options, divide, height_of
from rowsparse.torch.table import hook
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.store import Store, store_of, with_locks
from rowsparse.torch.views import backend_for, tensor_of, view_of

Tables: TypeAlias = Sequence[torch.Tensor]
Stores: TypeAlias = Sequence[Store | None]
Results = tuple[list[torch.Tensor], tuple[tuple[int, ...], ...]]  # and the places of their tables

_signature = attrgetter("shape", "dtype", "device", "requires_grad")


class Group:
    """All that follows from a description and from the shapes and types of its parameters.

    It holds no tensor and no address, so it cannot go stale or keep a model alive. It is cached by
    its arguments, of which `_choices` are the current backend and the one that the user asked for.

    Attributes:
        limits: The height of each table, against which its ids are checked.
        sharded: The numbers of the parts whose rows are spread over ranks.
        keyed: For each turn, the numbers of the parts that have keys.
        can_bind: Whether its lookups may be repeated by `bound.py`.
    """

    def __init__(self, text: str, _choices: object, *signatures: tuple[Any, ...]):
        self.description = description = parsed(text)
        weights = [Weight(*signature) for signature in signatures]
        if len(devices := {weight.device for weight in weights}) != 1:
            raise ValueError(f"the tables must be on one device, but are on {devices}")
        self.device = devices.pop()
        self.backend = backend_for(torch.empty((1,), device=self.device), "weight")
        self.limits = [table.height or ANY_KEY for table in description.tables]
        for place in description.chosen:
            check_options(table := description.tables[place])
            self.limits[place] = height_of(table, weights[table.source])
        parts = divide(description, [x.kind for x in weights], [x.number for x in weights])
        self.parts = [Part(description, *part, self.limits, weights) for part in parts]
        self.places = tuple(part.places for part in self.parts)
        self.sharded = [k for k, part in enumerate(self.parts) if part.table.placement != "local"]
        keyed = [k for k, part in enumerate(self.parts) if part.table.index_kind != "identity"]
        self.keyed = [list(turn) for _, turn in groupby(keyed, lambda k: self.parts[k].turn)]
        is_whole = len(self.parts) == len(weights) == 1
        self.can_bind = is_whole and self.backend is CPU and bound.can_bind(self.parts[0])
        # A custom operator looks up only some tables, and must change none if another's id is bad.
        self.checks_others = len(description.chosen) < len(description.tables) and any(
            part.table.max_norm is not None for part in self.parts
        )


_group_for = lru_cache(maxsize=4096)(Group)


@internals.without_subclass_hooks
def run(description: str, modules: Any, tables: Tables, arguments: Any) -> Results:
    """Do a lookup with our kernels, and return the result of each part.

    Args:
        description: The text that describes the tables.
        modules: The module of each parameter, which only dynamic and sharded tables need.
        tables: The parameters.
        arguments: The input, the offsets and the per-sample weights.
    """
    stores = [*map(store_of, tables)]
    if None in stores and modules:
        stores = [
            module._store_of_weight(table) for module, table in zip(modules, tables, strict=True)
        ]
    if len(stores) == 1 and stores[0]:
        with stores[0].lock:
            return _run(description, modules, tables, stores, arguments)
    return with_locks(stores, _run, description, modules, tables, stores, arguments)


def _run(description: str, modules: Any, tables: Tables, stores: Stores, arguments: Any) -> Results:
    current: Any = backend()
    signatures = [_signature(tables[0])] if len(tables) == 1 else _signatures(tables)
    group = _group_for(description, (current, requested_backend()), *signatures)
    if group.backend is not current:
        with running_on(group.backend), group.backend.deferred_checks():
            return _run(description, modules, tables, stores, arguments)
    if group.sharded or group.keyed:
        batch, reads = _with_rows(group, modules, tables, stores, arguments)
    else:
        batch, reads = _collect(group, tables, stores, arguments)
    lookups = [read.lookup(batch) for read in reads]
    if len(reads) > 1 and current is not CPU:  # The sorts then share one wait.
        sorted_ones = [x for x, read in zip(lookups, reads, strict=True) if read.needs_sort()]
        for lookup, queued in [(x, x.queue_sort()) for x in sorted_ones]:
            lookup.sort(queued)
    results = [*map(_Read.pool, reads, lookups, repeat(batch))]
    if group.can_bind and stores[0] and batch.weights is None:
        tensors = [x for x in (tables[0], *arguments) if x is not None]
        shape = tuple(results[0].shape)
        bound.bind(description, stores[0], group.parts[0], tensors, reads[0].entries, shape)
    return results, group.places


def _signatures(tables: Tables) -> list[tuple[Any, ...]]:
    """Return the fields of `Weight` for each of several parameters."""
    numbers = {id(x): k for k, x in enumerate(tables)}
    return [(*_signature(x), _has_addresses(x), numbers[id(x)]) for x in tables]


def _has_addresses(x: torch.Tensor) -> bool:
    """Return whether each row is where its number says. The memory may even have been freed."""
    return x.is_contiguous() and not internals.has_own_dispatch(x) and x.data_ptr() != 0


def _collect(
    group: Group, tables: Tables, stores: Stores, arguments: Any
) -> tuple[Batch, list["_Read"]]:
    """Check the arguments, and return them with each part's share of them."""
    batch, reads = Batch(group.description, group.limits, group.device, *arguments), []
    if group.checks_others:
        batch.check_on_host()
    for part in group.parts:
        reads.append(_Read(part, batch.collect(part.layout, part.needs_origins), tables, stores))
    return batch, reads


def _with_rows(
    group: Group, modules: Any, tables: Tables, stores: Stores, arguments: Any
) -> tuple[Batch, list["_Read"]]:
    """Do `_collect`, fetch the rows of sharded tables, and find those of dynamic ones."""
    placements = [modules[group.parts[k].table.source]._placement for k in group.sharded]
    for placement in placements:
        placement.check_wrapper()
    try:
        with backend().deferred_checks():  # which are read as the block ends
            batch, reads = _collect(group, tables, stores, arguments)
    except Exception:
        if placements:  # The other ranks are waiting to hear what this one needs.
            placements[0].announce_failure(group.device)
        raise
    for k, placement in zip(group.sharded, placements, strict=True):
        reads[k].fetch(placement)
    for turn in group.keyed:
        lookups = [reads[k].find_keys(modules) for k in turn]
        keys.admit(lookups)
        for k, lookup in zip(turn, lookups, strict=True):
            reads[k].take_rows(lookup)
    return batch, reads


class _Read:
    """One part on its way through the stages. In the end, its ids are rows of its `_tables`."""

    _learns: DenseArray | None = None  # whether each id gets a gradient, unless all do
    _pins: Sequence[Pin] = ()

    def __init__(self, part: Part, entries: Entries, tables: Tables, stores: Stores):
        if len(tables) > len(part.sources):
            tables, stores = [tables[k] for k in part.sources], [stores[k] for k in part.sources]
        self._part, self.entries, self._heights = part, entries, part.heights
        self._tables, self._stores = tables, stores
        if part.has_padding:
            self._learns = part.not_padding(entries)

    def fetch(self, placement: Any) -> None:
        """Get each distinct row from the rank that has it, and go on with those as the table."""
        entries = self.entries.trimmed()
        rows, places = placement.fetch(self._part.table, self._tables[0], entries.ids)
        self._learns = None if self._learns is None else self._learns[: len(places)]
        self.entries = entries._replace(ids=places)
        self._tables, self._stores, self._heights = [rows], [None], [len(rows)]

    def find_keys(self, modules: Any) -> keys.KeyLookup:
        """Find the keys' rows, and plan the admission of new keys."""
        return keys.KeyLookup(
            [modules[k] for k in self._part.sources], self._tables, self.entries.trimmed()
        )

    def take_rows(self, lookup: keys.KeyLookup) -> None:
        """Go on with the rows in place of the keys, once those have been admitted."""
        self.entries, lacks_keys, self._pins = lookup.finish()
        self._learns = self.entries.ids != 0 if lacks_keys else None

    def lookup(self, batch: Batch) -> Lookup:
        """Return the lookup of the rows, which has read none yet."""
        if self._pins:  # A later turn may have grown these tables again.
            self._heights = [pin.note_height() for pin in self._pins]
        factors = None if batch.weights is None else view_of(hook.flush(batch.weights)).ravel()
        return Lookup(self._part.pooling, self.entries, self._heights, factors, self._learns)

    def needs_sort(self) -> bool:
        """Return whether the distinct rows are needed, for a gradient or to catch them up."""
        trains = torch.is_grad_enabled() and self._tables[0].requires_grad
        return trains or any(store and store.pending() for store in self._stores)

    def pool(self, lookup: Lookup, batch: Batch) -> torch.Tensor:
        """Bring the rows up to date, and return the tables' results side by side."""
        part, tables, weights = self._part, self._tables, batch.weights
        is_recorded = torch.is_grad_enabled()
        trains = is_recorded and tables[0].requires_grad
        for store in self._stores:
            if store and store.pending():
                self._catch_up(lookup, trains)
                break
        if part.max_norm is not None:
            self._renorm(lookup, part.max_norm)
        out = lookup.forward(node.storage_of(tables), trains, (*batch.shape, part.result_width))
        weights_learn = is_recorded and weights is not None and weights.requires_grad
        if weights_learn and part.table.mode is None:  # As for a product, the table may change now.
            lookup.keep_rows(node.storage_of(tables))
        if trains or weights_learn:
            return node.attach((lookup, self._pins, tensor_of(out)), weights, *tables)
        return tensor_of(out)

    def _catch_up(self, lookup: Lookup, trains: bool) -> None:
        """Apply the pending steps of the rows that the lookup reads."""
        for k, store in enumerate(self._stores):
            if store is None or not (history := store.pending()):
                continue
            if len(self._stores) > 1 or backend() is not CPU:  # A GPU needs distinct rows.
                store.catch_up(lookup.learning_rows()[k])
                if padding := self._part.padding_rows[k]:
                    store.catch_up(constant(padding, backend()))
            elif trains:
                backend().overlap(partial(store.catch_up, lookup.ids), lookup.sort)
            else:
                store.catch_up(lookup.ids)
            if trains:
                history.remember(lookup.learning_rows()[k])

    def _renorm(self, lookup: Lookup, max_norm: float) -> None:
        for weight, store, rows in zip(
            self._tables, self._stores, lookup.named_rows(), strict=True
        ):
            if store:
                store.catch_up(rows)
            renorm(weight, rows, max_norm, self._part.table.norm_type)
