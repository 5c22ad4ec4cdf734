"""Takes a batch through the stages of a lookup, for any mix of tables."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any

import torch

from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.bags import ANY_KEY
from rowsparse.torch import internals
from rowsparse.torch.lookup import bound, keys
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import parsed
from rowsparse.torch.lookup.parts import Part, Weight, check_options, divide, height_of
from rowsparse.torch.lookup.read import Read, Stores, Tables
from rowsparse.torch.lookup.remote import Exchange
from rowsparse.torch.table.store import store_of, with_locks
from rowsparse.torch.views import backend_for

Results = tuple[list[torch.Tensor], tuple[tuple[int, ...], ...]]  # and the places of their tables

_signature = attrgetter("shape", "dtype", "device", "requires_grad")


class Group:
    """All that follows from a description and from the shapes and types of its parameters.

    It holds no tensor and no address, so it cannot go stale or keep a model alive. It is cached by
    its arguments, of which `_choices` are the current backend and the one that the user asked for.

    Attributes:
        limits: The height of each table, against which its ids are checked.
        sharded: For each process group, the numbers of the parts whose rows are spread over it.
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
        sharded = [(k, x.table) for k, x in enumerate(self.parts) if x.table.placement != "local"]
        names = dict.fromkeys(table.group for _, table in sharded)
        self.sharded = [[k for k, table in sharded if table.group == name] for name in names]
        keyed = [k for k, part in enumerate(self.parts) if part.has_keys]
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
        batch = Batch(group.description, group.limits, group.device, *arguments)
        reads = _collect(group, batch, tables, stores)
    results = _pool_all(reads, batch.weights, repeat(batch.shape), bool(group.sharded))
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
    is_plain = x.is_contiguous() and not internals.has_own_dispatch(x)
    return is_plain and (x.data_ptr() != 0 or not x.numel())


def _collect(group: Group, batch: Batch, tables: Tables, stores: Stores) -> list[Read]:
    """Check the ids and offsets, and return each part's share of them."""
    if group.checks_others:
        batch.check_on_host()
    return [
        Read(part, batch.collect(part.layout, part.needs_origins), tables, stores)
        for part in group.parts
    ]


def _with_rows(
    group: Group, modules: Any, tables: Tables, stores: Stores, arguments: Any
) -> tuple[Batch, list[Read]]:
    """Do `_collect` on the host, find the rows of dynamic tables, and fetch those of shards."""
    exchanges = [Exchange(x, group.parts, modules, group.device) for x in group.sharded]
    try:
        for exchange in exchanges:
            exchange.check(tables)
        batch = Batch(group.description, group.limits, group.device, *arguments)
        if group.backend is CPU:
            reads = _collect(group, batch, tables, stores)
        else:
            batch.move_to_host()
            with running_on(CPU):
                reads = _collect(group, batch, tables, stores)
    except Exception:
        if exchanges:  # The other ranks are waiting to hear what this one needs.
            exchanges[0].announce_failure()
        raise
    own = reads.copy()  # the reads of the rows that this rank holds
    for exchange in exchanges:
        all_asked = exchange.ask([reads[k].entries for k in exchange.numbers])
        for k, asked in zip(exchange.numbers, all_asked, strict=True):
            own[k] = reads[k].for_other_ranks(asked, modules)
    for turn in group.keyed:
        plan = partial(_find_keys, [own[k] for k in turn], modules)
        for exchange in exchanges:
            plan = partial(exchange.agreed, plan) if exchange.admits else plan
        keys.admit(lookups := plan())
        for k, lookup in zip(turn, lookups, strict=True):
            own[k].take_rows(lookup)
    for exchange in exchanges:
        answers = [own[k] for k in exchange.numbers]
        rows = _pool_all(answers, None, [x.entries.ids.shape for x in answers], True)
        for k, fetched in zip(exchange.numbers, exchange.answer(rows), strict=True):
            reads[k].take_fetched(*fetched)
    return batch, reads


def _find_keys(reads: Sequence[Read], modules: Any) -> list[keys.KeyLookup]:
    return [read.find_keys(modules) for read in reads]


def _pool_all(
    reads: Sequence[Read], weights: Any, shapes: Iterable[tuple[int, ...]], sorts_on_host: bool
) -> list[torch.Tensor]:
    """Return the result of each read, given its shape without the last dimension."""
    lookups = [read.lookup(weights, sorts_on_host) for read in reads]
    if len(reads) > 1 and backend() is not CPU and not sorts_on_host:  # The sorts share one wait.
        sorted_ones = [x for x, read in zip(lookups, reads, strict=True) if read.needs_sort()]
        for lookup, queued in [(x, x.queue_sort()) for x in sorted_ones]:
            lookup.sort(queued)
    return [*map(Read.pool, reads, lookups, repeat(weights), shapes)]
