"""Takes a batch through the stages of a lookup, for any mix of tables."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch

from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.bags import ANY_KEY, Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.lookup import Lookup
from rowsparse.torch import internals
from rowsparse.torch.lookup import keys, node
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import parsed
from rowsparse.torch.lookup.max_norm import renorm
from rowsparse.torch.lookup.parts import Part, Weight, check_options, divide, height_of
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.store import Store, flush, with_locks
from rowsparse.torch.views import backend_for, tensor_of, view_of

Results = tuple[list[torch.Tensor], tuple[tuple[int, ...], ...]]  # and the places of their tables

_signature = attrgetter("shape", "dtype", "device", "requires_grad")


class Group:
    """All that follows from a description and from the shapes and types of its parameters.

    It holds no tensor and no address, so it cannot go stale or keep a model alive.
    """

    def __init__(self, text: str, *signatures: tuple[Any, ...]):
        self.description = description = parsed(text)
        weights = [Weight(*signature) for signature in signatures]
        if len(devices := {weight.device for weight in weights}) != 1:
            raise ValueError(f"the tables must be on one device, but are on {devices}")
        self.device = devices.pop()
        self.limits = [table.height or ANY_KEY for table in description.tables]
        for place in description.chosen:
            check_options(table := description.tables[place])
            self.limits[place] = height_of(table, weights[table.source])
        self.parts = [
            Part(description, turn, places, self.limits, weights)
            for turn, places in divide(
                description, [x.kind for x in weights], [x.number for x in weights]
            )
        ]
        self.places = tuple(part.places for part in self.parts)
        self.sharded = [k for k, part in enumerate(self.parts) if part.table.placement != "local"]
        keyed = [k for k, part in enumerate(self.parts) if part.table.index_kind != "identity"]
        self.keyed = [list(turn) for _, turn in groupby(keyed, lambda k: self.parts[k].turn)]
        # A custom operator looks up only some tables, and must change none if another's id is bad.
        self.checks_others = len(description.chosen) < len(description.tables) and any(
            part.table.max_norm is not None for part in self.parts
        )

    def collect(self, input: Any, offsets: Any, weights: Any) -> tuple[Batch, list[Entries]]:
        """Check the arguments, and return them with the entries of each part."""
        batch = Batch(self.description, self.limits, self.device, input, offsets, weights)
        if self.checks_others:
            batch.check_on_host()
        return batch, [batch.collect(part.layout, part.needs_origins) for part in self.parts]


_group_for = lru_cache(maxsize=4096)(Group)


def run(
    description: str,
    modules: Sequence[Any],
    tables: Sequence[torch.Tensor],
    stores: Sequence[Store | None],
    arguments: tuple[Any, Any, Any],
) -> Results:
    """Do a lookup with our kernels, and return the result of each part. Hooks must be off.

    Args:
        description: The text that describes the tables.
        modules: The module of each parameter. Only those of dynamic and sharded tables are used.
        tables: The parameters.
        stores: Their stores, if they have any.
        arguments: The input, the offsets and the per-sample weights.
    """
    with running_on(backend_for(tables[0], "weight")), backend().deferred_checks():
        return with_locks(stores, _run, description, modules, tables, stores, arguments)


def _run(
    description: str,
    modules: Sequence[Any],
    tables: Sequence[torch.Tensor],
    stores: Sequence[Store | None],
    arguments: tuple[Any, Any, Any],
) -> Results:
    if len(tables) == 1:
        group = _group_for(description, _signature(tables[0]))
    else:
        numbers = {id(x): k for k, x in enumerate(tables)}
        signatures = [(*_signature(x), _is_plain(x), numbers[id(x)]) for x in tables]
        group = _group_for(description, *signatures)
    if group.sharded or group.keyed:
        batch, collected = _collect_at_once(group, modules, arguments)
    else:
        batch, collected = group.collect(*arguments)
    reads = [_Read(part, entries, tables, stores) for part, entries in zip(group.parts, collected)]  # noqa: B905
    for k in group.sharded:
        reads[k].fetch(modules)
    for turn in group.keyed:
        lookups = [reads[k].find_keys(modules) for k in turn]
        keys.admit(lookups)
        for k, lookup in zip(turn, lookups, strict=True):
            reads[k].take_rows(lookup)
    return [read.pool(batch) for read in reads], group.places


def _is_plain(x: torch.Tensor) -> bool:
    return x.is_contiguous() and not internals.has_own_dispatch(x)


def _collect_at_once(
    group: Group, modules: Sequence[Any], arguments: tuple[Any, Any, Any]
) -> tuple[Batch, list[Entries]]:
    """Do `Group.collect` and wait for its checks, before keys are admitted or other ranks asked."""
    placements = [modules[group.parts[k].table.source]._placement for k in group.sharded]
    for placement in placements:
        placement.check_wrapper()
    try:
        with backend().deferred_checks():
            return group.collect(*arguments)
    except Exception:
        if placements:  # The other ranks are waiting to hear what this one needs.
            placements[0].announce_failure(group.device)
        raise


class _Read:
    """One part on its way through the stages. In the end, its ids are rows of its `_tables`."""

    __slots__ = ("_entries", "_heights", "_learns", "_part", "_pins", "_stores", "_tables")

    def __init__(
        self,
        part: Part,
        entries: Entries,
        tables: Sequence[torch.Tensor],
        stores: Sequence[Store | None],
    ):
        self._part, self._entries, self._heights = part, entries, part.heights
        if len(tables) > len(part.sources):
            tables, stores = [tables[k] for k in part.sources], [stores[k] for k in part.sources]
        self._tables, self._stores = tables, stores
        self._learns: DenseArray | None = part.not_padding(entries)
        self._pins: Sequence[Pin] = ()

    def fetch(self, modules: Sequence[Any]) -> None:
        """Get each distinct row from the rank that has it, and go on with those as the table."""
        table, entries = self._part.table, self._entries
        rows, places = modules[table.source]._placement.fetch(
            table, self._tables[0], entries.ids[: entries.end]
        )
        self._learns = None if self._learns is None else self._learns[: len(places)]
        self._entries = entries._replace(ids=places, end=None)
        self._tables, self._stores, self._heights = [rows], [None], [len(rows)]

    def find_keys(self, modules: Sequence[Any]) -> keys.KeyLookup:
        """Find the keys' rows, and plan the admission of new keys."""
        return keys.KeyLookup([modules[k] for k in self._part.sources], self._tables, self._entries)

    def take_rows(self, lookup: keys.KeyLookup) -> None:
        """Go on with the rows in place of the keys, once those have been admitted."""
        self._entries, lacks_keys, self._pins = lookup.finish()
        self._learns = self._entries.ids != 0 if lacks_keys else None

    def pool(self, batch: Batch) -> torch.Tensor:
        """Bring the rows up to date, and return the tables' results side by side."""
        table, tables, weights = self._part.table, self._tables, batch.weights
        heights = [pin.index.map.height for pin in self._pins] if self._pins else self._heights
        factors = None
        if weights is not None:
            flush(weights)
            factors = view_of(weights).ravel()
        is_padding = table.mode is not None and not self._pins
        lookup = Lookup(
            self._entries, heights, table.mode or "sum", factors, self._learns, is_padding
        )
        is_recorded = torch.is_grad_enabled()
        trains = is_recorded and tables[0].requires_grad
        behind = [k for k, store in enumerate(self._stores) if store and store.pending()]
        if behind:
            self._catch_up(lookup, behind, trains)
        if table.max_norm is not None and table.placement == "local":
            self._renorm(lookup, table.max_norm)
        if trains:
            out = backend().overlap(lambda: lookup.pool(node.rows_in(lookup, tables)), lookup.sort)
            if table.mode == "max":
                lookup.note_maxima(node.rows_in(lookup, tables), out)
        else:
            out = lookup.pool(node.rows_in(lookup, tables))
        width = out.shape[1]
        result = tensor_of(out.reshape((*batch.shape, len(self._part.places) * width)))
        if not (trains or (is_recorded and weights is not None and weights.requires_grad)):
            return result
        record = node.Record(
            lookup, backend(), heights, width, table.scale_grad_by_freq, self._pins
        )
        return node.attach((record, result), weights, *tables)

    def _catch_up(self, lookup: Lookup, behind: Sequence[int], trains: bool) -> None:
        """Apply the pending steps of the rows that are read, in the stores with these numbers."""
        stores: Sequence[Any] = self._stores
        if len(stores) == 1 and backend() is CPU:  # which can take ids that repeat
            if not trains:
                return stores[0].catch_up(lookup.bags.ids)
            backend().overlap(lambda: stores[0].catch_up(lookup.bags.ids), lookup.sort)
            return stores[0].history.remember(lookup.sort().rows)
        learning = lookup.learning_rows()
        for k in behind:
            stores[k].catch_up(learning[k])
            if len(padding := self._part.padding_rows[k]):
                stores[k].catch_up(backend().from_host(padding))
            stores[k].history.remember(learning[k])

    def _renorm(self, lookup: Lookup, max_norm: float) -> None:
        for weight, store, rows in zip(
            self._tables, self._stores, lookup.named_rows(), strict=True
        ):
            if store:
                store.catch_up(rows)
            renorm(weight, rows, max_norm, self._part.table.norm_type)
