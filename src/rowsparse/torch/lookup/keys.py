"""The stage of a lookup that turns the keys of dynamic tables into rows.

A lookup in training counts its keys, and gives rows to those that have occurred often enough. When
an activation checkpoint repeats it during the backward pass, it only checks that it finds the same
rows as before.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import compress
from operator import attrgetter, mul
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rowsparse.backends import backend
from rowsparse.backends.bags import Entries
from rowsparse.backends.interrupts import Launch, complete_in_turn
from rowsparse.kernels.key_map import find_rows, record_uses
from rowsparse.torch import internals
from rowsparse.torch.table.index import Admission, Arrivals, KeyIndex, Pin
from rowsparse.torch.table.shared_capacity import Need
from rowsparse.torch.table.store import Store, own_store, without_rows

_NONE = np.zeros(0, np.int64)
_header, _is_training = attrgetter("map.header"), attrgetter("training")
_needs_gradient, _pins_of = attrgetter("requires_grad"), attrgetter("_pins")

_are_occurrences = ContextVar("are_occurrences", default=True)


@contextmanager
def without_occurrences() -> Iterator[None]:
    """Keep this thread's lookups from counting keys, admitting them or marking them as used.

    This is for keys that do not occur in the data, such as the negatives of a sampled softmax.
    """
    token = _are_occurrences.set(False)
    try:
        yield
    finally:
        _are_occurrences.reset(token)


def _outside_inference_mode() -> AbstractContextManager[object]:
    """Return a context in which new tensors can be trained later."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def counts_keys(module: Any) -> bool:
    """Return whether a lookup in this dynamic table counts its keys and may admit new ones."""
    return module.training and module._table().requires_grad and _are_occurrences.get()


class KeyedModule(Protocol):
    """What this stage needs of a dynamic table's module."""

    training: bool

    @staticmethod
    def _checked_indexes(
        modules: Sequence[Any], weights: Sequence[torch.Tensor], stores: Sequence[Store | None]
    ) -> list[KeyIndex]:
        """Return each table's index, or raise if one cannot be looked up as things are."""

    def _admission(self) -> Admission:
        """Return the module's current options for admission and eviction."""


class Uses(NamedTuple):
    """What the keys that a shard is asked for stand for, in the batches of the ranks that ask."""

    counts: np.ndarray  # how often each key occurs
    times: np.ndarray  # when it occurs last, on the clock that the ranks share


class KeyLookup:
    """Finds the rows of one batch's keys in several distinct tables, and plans their admission.

    No table changes until `admit` is called. The entries must be on the host. Each stands for one
    occurrence of its key, unless the tables are shards, which have `uses`. An error about a table's
    room begins with its entry in `titles`, if there are any.

    Attributes:
        admissions: The steps that admit and count the new keys. For shards, `plan_admissions` adds
            them, once `evictions` is set.
        evictions: For shards, the rows that the ranks have chosen to evict, by table.
    """

    def __init__(
        self,
        modules: Sequence[KeyedModule],
        weights: Sequence[torch.Tensor],
        stores: Sequence[Store | None],
        entries: Entries,
        uses: Uses | None,
        titles: Sequence[str] = (),
    ):
        self._titles = titles
        self._table_modules, self._weights, self._entries, self._uses = (
            modules,
            weights,
            entries,
            uses,
        )
        self._indexes = modules[0]._checked_indexes(modules, weights, stores)
        self._keys = np.asarray(entries.ids)
        self._tables = None if len(modules) == 1 else np.asarray(entries.tables)
        headers = [*map(_header, self._indexes)]
        self._rows = find_rows(headers, self._tables, self._keys)
        self._lacking = self._tables_with_missing_keys()
        self.admissions: list[Launch] = []
        self.evictions: dict[int, np.ndarray] = {}
        self._arrivals: dict[int, tuple[Any, Admission, Arrivals]] = {}
        self._counted: list[KeyIndex] = []
        self._numbers: list[int] = []  # of this lookup, in each table that counts its keys
        training = [*map(all, zip(map(_is_training, modules), map(_needs_gradient, weights)))]  # noqa: B905
        self._noted: list[int] = []  # the tables in which a repetition must find the same rows
        if internals.current_backward_pass() >= 0:  # An activation checkpoint is recomputing.
            self._check_recomputation(training)
            return
        if not torch.is_grad_enabled():
            # This may be the first pass of a reentrant checkpoint, which leaves no pin.
            self._noted = [*compress(range(len(modules)), training)]
        if _are_occurrences.get():
            self._counted = [*compress(self._indexes, training)]
            self._counted_headers = [*map(mul, headers, training)]  # `record_uses` skips a 0.
            self._numbers = [index.lookups.latest + 1 for index in self._counted]
            for k in sorted(self._lacking):
                if training[k]:
                    self._count_arrivals(k)
        if self._arrivals and not uses:
            self.plan_admissions()

    def _tables_with_missing_keys(self) -> set[int]:
        if np.count_nonzero(self._rows) == len(self._rows):
            return set()
        if self._tables is None:
            return {0}
        return set(np.flatnonzero(np.bincount(self._tables[self._rows == 0])).tolist())

    def _of_table(self, k: int) -> Any:
        """Return the NumPy index of the keys that belong to table `k`."""
        return slice(None) if self._tables is None else np.flatnonzero(self._tables == k)

    def _count_arrivals(self, k: int) -> None:
        own, options = self._of_table(k), self._table_modules[k]._admission()
        uses = [x[own] for x in self._uses or ()]
        found = self._indexes[k].arrivals(self._keys[own], self._rows[own], options, *uses)
        self._arrivals[k] = own, options, found

    def need(self, k: int) -> Need:
        """Return the room that this batch needs in table `k`."""
        new = int(self._arrivals[k][2].due.sum()) if k in self._arrivals else 0
        options, rows = self._table_modules[k]._admission(), self._rows[self._of_table(k)]
        return Need(self._indexes[k], self._weights[k], options, new, rows)

    def plan_admissions(self) -> None:
        """Allocate all that the new keys need, or raise if there is no room for them."""
        for k, rows in self.evictions.items():
            if len(rows) and k not in self._arrivals:  # This rank makes room for another's keys.
                self._count_arrivals(k)
        for k, (own, options, arrivals) in self._arrivals.items():
            evicted = self.evictions.get(k, _NONE) if self._uses else None
            try:
                with _outside_inference_mode():
                    self._rows[own], steps = self._indexes[k].prepare_admission(
                        self._weights[k], arrivals, self._rows[own], options, evicted
                    )
            except RuntimeError as error:
                if self._titles:
                    error.args = (f"{self._titles[k]}: {error}",)
                raise
            self.admissions += steps
        self._arrivals.clear()

    def _check_recomputation(self, training: Sequence[bool]) -> None:
        """Raise if a lookup that is being recomputed finds other rows than its first pass did.

        The first pass has already counted and admitted the keys, so this one must do neither.
        """
        for k, module in compress(enumerate(self._table_modules), training):
            index, own = self._indexes[k], self._of_table(k)
            keys, rows = self._keys[own], self._rows[own]
            changed = index.differs_from_noted_read(keys, rows)
            if _are_occurrences.get():
                missing = (pin.missing.get(index, _NONE) for pin in index.pins())
                gained = any(np.isin(x, keys[rows > 0]).any() for x in missing)
                # With `min_count=1` the first pass gave every key a row, so none may lack one.
                changed |= gained or (k in self._lacking and module._admission().min_count == 1)
            if changed:
                raise RuntimeError(
                    "keys have gained or lost their rows since the lookup that is being "
                    "recomputed; move the table out of the activation checkpoint"
                )

    def record_uses(self) -> None:
        """Make the rows the most recently used ones, in the tables that are being trained."""
        if self._counted:
            any(map(KeyIndex.begin_lookup, self._counted, self._numbers))
            record_uses(self._counted_headers, self._tables, self._rows, *self._uses or ())

    def finish(self) -> tuple[Entries, Pin]:
        """Return the entries with rows for keys, and a new pin for those rows."""
        pin = Pin(self._indexes, rows := self._rows, self._tables)
        for k in self._noted if self._noted and internals.is_in_function_forward() else ():
            own = self._of_table(k)
            self._indexes[k].note_read(self._keys[own], rows[own])
        for k in self._lacking and self._tables_with_missing_keys():
            own, weight = self._of_table(k), self._weights[k]
            pin.missing[self._indexes[k]] = self._keys[own][rows[own] == 0]
            own_store(weight).catch_up(backend().arange(1))
            weight.data[0] = 0  # An edit of the whole weight may have written to it.
        return self._entries._replace(ids=rows), pin


def admit(lookups: Sequence[KeyLookup]) -> None:
    """Count, admit and record the keys of all the lookups, or of none if that is interrupted."""
    steps = [step for lookup in lookups for step in lookup.admissions]
    if steps:
        with _outside_inference_mode():
            return complete_in_turn([*steps, *(lookup.record_uses for lookup in lookups)])
    for lookup in lookups:
        lookup.record_uses()


@internals.without_subclass_hooks
def for_present_keys(
    gradients: list[torch.Tensor], pins: Sequence[Pin], weights: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the tables' gradients without the rows that have lost their keys since the lookup.

    This is called in the backward pass, at whose end the lookup's one pin is released.
    """
    indexes = pins[0].indexes
    if not internals.accumulates_gradients():
        for index in indexes:
            index.check_heights()
    removed = release_after_pass(pins, weights)
    return [
        without_rows(g, removed[index]) if index in removed else g
        for g, index in zip(gradients, indexes, strict=True)
    ]


def release_after_pass(
    pins: Sequence[Pin], weights: Sequence[torch.Tensor]
) -> dict[KeyIndex, np.ndarray]:
    """Have a lookup's one pin released at the end of the backward pass. Return its `removed`."""
    (pin,) = pins
    if max(map(len, map(_pins_of, pin.indexes))) > 1:
        check_hooks(pin, weights)
    removed = pin.removed
    internals.after_backward_pass(
        partial(_after_pass, pin, removed, weights, internals.keeps_graph())
    )
    return removed


@internals.without_subclass_hooks
def check_hooks(pin: Pin, weights: Sequence[torch.Tensor]) -> None:
    """Raise if a hook would get a gradient in parts, one for each height that its table has had."""
    for index, weight in zip(pin.indexes, weights, strict=True):
        has_own = not all(map(is_ours, internals.hooks_after_accumulation(weight)))
        if (has_own or internals.gradient_hooks(weight)) and index.is_second_height(pin):
            raise RuntimeError(
                "the table has grown between two lookups, so the hooks of its weight would each "
                "run twice; look all keys up in one call, or read weight.grad after backward()"
            )


def is_ours(hook: object) -> bool:
    """Return whether a hook is this library's, all of which may run twice."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("rowsparse.")


def _after_pass(
    pin: Pin, known: dict[KeyIndex, np.ndarray], weights: Sequence[torch.Tensor], keeps_graph: bool
) -> None:
    """Release the pin, and drop the gradient of any row that was removed during the pass."""
    if pin.removed is not known:  # Another thread removed keys while the gradient was under way.
        for index, rows in pin.removed.items():
            _forget(weights[pin.indexes.index(index)], np.setdiff1d(rows, known.get(index, _NONE)))
    if not keeps_graph:
        pin.release()


@internals.without_subclass_hooks
def _forget(weight: torch.Tensor, rows: np.ndarray) -> None:
    with (store := own_store(weight)).lock:
        complete_in_turn(store.prepare_forgetting(weight, rows))
