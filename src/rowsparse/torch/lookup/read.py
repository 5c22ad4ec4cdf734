"""Carries one part of a lookup through the stages, and then pools its rows."""

import copy
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.bags import Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.lookup import Lookup, constant
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.lookup import keys, node
from rowsparse.torch.lookup.max_norm import renorm
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.remote import Asked
from rowsparse.torch.lookup.targets import Targets
from rowsparse.torch.table.index import Pin
from rowsparse.torch.table.store import Store
from rowsparse.torch.views import tensor_of, view_of

Tables: TypeAlias = Sequence[torch.Tensor]
Stores: TypeAlias = Sequence[Store | None]


class PartRead:
    """The ids of one `Part` in one batch, and the tensors from which their rows are read.

    The stages replace keys by rows, and shards by the rows that were fetched. By the time of
    `pool`, every id is a row number in one of `_tables`.
    """

    _learns: DenseArray | None = None  # whether each id gets a gradient; None if all do
    _uses: keys.Uses | None = None  # for a shard, the occurrences that its keys stand for
    _pins: Sequence[Pin] = ()  # one for dynamic tables, and none for others

    def __init__(self, part: Part, entries: Entries, tables: Tables, stores: Stores):
        """Take the part's entries. `tables` and `stores` may be the whole lookup's, or its own."""
        if len(tables) > len(part.sources):
            tables, stores = [tables[k] for k in part.sources], [stores[k] for k in part.sources]
        self._part, self.entries, self._heights = part, entries, part.heights
        self._tables, self._stores, self._padding_rows = tables, stores, part.padding_rows
        if part.has_padding:
            self._learns = part.not_padding(entries)
        elif part.has_keys:
            self.entries = part.without_padding_keys(entries)

    def for_other_ranks(self, asked: Asked, modules: Any) -> "PartRead":
        """Return a read of the rows that the ranks have requested from this rank's shards."""
        read = PartRead(self._part.on_owner, asked.entries, self._tables, self._stores)
        read._uses = asked.uses
        if self._part.has_padding:
            shares = [modules[k] for k in self._part.sources]
            rows = [x._placement.local_row(x.padding_idx) for x in shares]
            read._padding_rows = [() if row is None else (row,) for row in rows]
            padding = np.array([-1 if row is None else row for row in rows])
            read._learns = asked.entries.ids != padding[np.asarray(asked.entries.tables)]
        return read

    def without_padding(self) -> Entries:
        """Return the entries, which must be on the host, without the ids that bags leave out."""
        if self._learns is None or not self._part.pooling.is_padded:
            return self.entries
        return self.entries.only(np.asarray(self._learns))

    def take_fetched(self, rows: torch.Tensor, places: np.ndarray) -> None:
        """Use rows from other ranks or from published files as the table, with `places` as ids."""
        self.entries = self.entries._replace(ids=places)
        self._tables, self._stores, self._heights = [rows], [None], [len(rows)]

    def find_keys(self, modules: Any) -> keys.KeyLookup:
        """Find the keys' rows, and plan the admission of new keys."""
        sources = [*map(modules.__getitem__, self._part.sources)]
        batch = self.entries, self._uses, self._part.titles
        return keys.KeyLookup(sources, self._tables, self._stores, *batch)

    def take_rows(self, lookup: keys.KeyLookup) -> None:
        """Replace the keys by their rows, after `keys.admit` has run."""
        self.entries, pin = lookup.finish()
        self._pins, self._learns = [pin], self.entries.ids != 0 if pin.missing else None

    def of_bags(self, part: Part, ranges: Sequence[tuple[int, int]]) -> "PartRead":
        """Return the read of some ranges of the bags, for `part` to pool. Keys have their rows."""
        read, entries = copy.copy(self), self.entries
        starts = np.asarray(entries.starts)
        if sum(stop - first for first, stop in ranges) < len(starts) - 1:
            spans = [slice(starts[first], starts[stop]) for first, stop in ranges]
            ids, tables, positions, read._learns = (
                x if x is None else np.concatenate([np.asarray(x)[span] for span in spans])
                for x in (entries.ids, entries.tables, entries.positions, self._learns)
            )
            lengths = [starts[first + 1 : stop + 1] - starts[first:stop] for first, stop in ranges]
            starts = np.concatenate([np.zeros(1, np.int64), *lengths]).cumsum()
            entries = Entries(ids, starts, 0, None, tables, positions)  # type: ignore[arg-type]
        if self._pins:  # Each node of autograd releases its own.
            read._pins = [pin := Pin(self._pins[0].indexes, entries.ids, entries.tables)]  # type: ignore[arg-type]
            pin.missing.update(self._pins[0].missing)
        is_single = part.table.mode is None and len(entries.ids) == len(starts) - 1
        read._part, read.entries = part, entries._replace(length=int(is_single))
        return read

    def all_rows(self) -> np.ndarray | None:
        """Return the keys' rows, or None if any key has none."""
        return np.asarray(self.entries.ids) if self._learns is None else None

    def rows_as_input(self, input: torch.Tensor, is_by_table: bool) -> torch.Tensor | None:
        """Return `input` with rows in place of keys, or None unless each is ours and has a row.

        `is_by_table` tells whether the batch has offsets, and so lists one table after another.
        """
        rows, places = self.all_rows(), self.entries.positions
        if rows is None or len(rows) != input.numel():
            return None
        if is_by_table and places is not None:
            rows = np.empty_like(rows)
            rows[np.asarray(places)] = self.entries.ids
        return torch.from_numpy(rows.reshape(input.shape))

    def hand_pin_to(self, out: torch.Tensor) -> None:
        """Give the pin to the node of a result that was pooled from `rows_as_input`."""
        if (own_node := out.grad_fn) is not None:
            own_node.pins = self._pins  # type: ignore[attr-defined]
            self._pins[0].node = weakref.ref(own_node)

    def lookup(self, weights: torch.Tensor | None, sorts_on_host: bool) -> Lookup:
        """Return the kernels' `Lookup` for these ids on the current backend. No row is read yet."""
        if self._pins:  # A later turn may have grown these tables again.
            self._pins[0].note_heights()
            self._heights = self._pins[0].heights
        factors = None if weights is None else view_of(hook.flush(weights)).ravel()
        pooling, entries, learns = self._part.pooling, self.entries, self._learns
        if backend() is CPU or not isinstance(entries.ids, np.ndarray):
            return Lookup(pooling, entries, self._heights, factors, learns)
        if learns is not None and pooling.is_padded and self._part.max_norm is None:
            entries, learns = entries.only(np.asarray(learns)), None
        *fields, mask = [
            backend().from_host(x) if isinstance(x, np.ndarray) else x for x in (*entries, learns)
        ]
        lookup = Lookup(pooling, Entries._make(fields), self._heights, factors, mask)  # type: ignore[arg-type]
        if sorts_on_host and self.needs_sort():
            with running_on(CPU):
                twin = Lookup(pooling, entries, self._heights, None, learns)
                twin.sort(twin.queue_sort(with_order=weights is not None))
            lookup.take_sort(twin)
        return lookup

    def needs_sort(self) -> bool:
        """Return whether the distinct rows are needed, for a gradient or to catch them up."""
        trains = torch.is_grad_enabled() and self._tables[0].requires_grad
        return trains or any(store and store.pending() for store in self._stores)

    def pool(
        self, lookup: Lookup, weights: torch.Tensor | None, shape: tuple[int, ...]
    ) -> torch.Tensor:
        """Bring the rows up to date, and return the tables' results side by side."""
        part, tables = self._part, self._tables
        is_recorded = torch.is_grad_enabled()
        trains = is_recorded and tables[0].requires_grad
        for store in self._stores:
            if store and store.pending():
                self._catch_up(lookup, trains)
                break
        if part.max_norm is not None:
            self._renorm(lookup, part.max_norm)
        out = lookup.forward(node.storage_of(tables), trains, (*shape, part.result_width))
        weights_learn = is_recorded and weights is not None and weights.requires_grad
        if weights_learn and part.table.mode is None:  # As for a product, the table may change now.
            lookup.keep_rows(node.storage_of(tables))
        if trains or weights_learn:
            finished = lookup, tables, Targets.of(tables, self._stores), self._pins, tensor_of(out)
            return node.attach(finished, weights, *tables)
        return tensor_of(out)

    def _catch_up(self, lookup: Lookup, trains: bool) -> None:
        """Apply the pending steps of the rows that the lookup reads."""
        for k, store in enumerate(self._stores):
            if store is None or not (history := store.pending()):
                continue
            if len(self._stores) > 1 or backend() is not CPU:  # A GPU needs distinct rows.
                store.catch_up(lookup.learning_rows()[k])
                if padding := self._padding_rows[k]:
                    store.catch_up(constant(padding, backend()))
            elif trains:
                backend().overlap(partial(store.catch_up, lookup.ids), lookup.sort)
            else:
                store.catch_up(lookup.ids)
            if trains and backend() is not CPU:
                history.remember(lookup.learning_rows()[k])

    def _renorm(self, lookup: Lookup, max_norm: float) -> None:
        for weight, store, rows in zip(
            self._tables, self._stores, lookup.named_rows(), strict=True
        ):
            if store:
                store.catch_up(rows)
            renorm(weight, rows, max_norm, self._part.table.norm_type)
