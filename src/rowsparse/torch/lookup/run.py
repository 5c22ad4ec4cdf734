"""Takes a batch through the stages of a lookup, for any mix of tables."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from rowsparse.backends import CPU, backend, running_on
from rowsparse.torch import internals
from rowsparse.torch.lookup import keys
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.features import FeatureBatch
from rowsparse.torch.lookup.native import Binding
from rowsparse.torch.lookup.plan import LookupPlan, plan_for
from rowsparse.torch.lookup.read import PartRead, Stores, Tables
from rowsparse.torch.lookup.remote import Exchange, FindKeys
from rowsparse.torch.table.store import store_of, with_locks

# The result of each part of a lookup, or one for all, and the positions of each part's tables.
Results = tuple[list[torch.Tensor], tuple[tuple[int, ...], ...]]

_MOST_BINDINGS = 8  # that one store keeps


@internals.without_subclass_hooks
def run_lookup(description: str, modules: Any, tables: Tables, arguments: Any) -> Results:
    """Run a lookup with our kernels, and bind its plan to the parameters for the next one.

    `tables` are the parameters, and `modules` their modules, which only dynamic and sharded tables
    need. `arguments` are the input, the offsets and the per-sample weights.
    """
    stores = [*map(store_of, tables)]
    if None in stores and modules:
        stores = [
            module._store_of_weight(table) for module, table in zip(modules, tables, strict=True)
        ]
    return with_locks(stores, _run, description, modules, tables, stores, arguments)


def _run(description: str, modules: Any, tables: Tables, stores: Any, arguments: Any) -> Results:
    if None in stores:
        return _by_stages(plan_for(description, tables), modules, tables, stores, arguments)
    binding = _binding_for(description, tables, stores)
    if (out := binding.repeat(tables, stores, *arguments)) is not None:
        return [out], ()
    # Several parameters are read by their addresses, and no guard sees one lose its memory.
    has_memory = len(tables) == 1 or all(map(torch.Tensor.data_ptr, tables))
    plan = binding.plan if has_memory else plan_for(description, tables)
    return _by_stages(plan, modules, tables, stores, arguments)


def _binding_for(description: str, tables: Tables, stores: Any) -> Binding:
    binding = (bindings := stores[0].bindings).get(description)
    if binding is None or not binding.holds(tables, stores):
        if len(bindings) >= _MOST_BINDINGS:
            bindings.clear()
        binding = bindings[description] = Binding(plan_for(description, tables), tables, stores)
    return binding


def _by_stages(
    plan: LookupPlan, modules: Any, tables: Tables, stores: Stores, arguments: Any
) -> Results:
    if plan.backend is not backend():
        with running_on(plan.backend), plan.backend.deferred_checks():
            return _by_stages(plan, modules, tables, stores, arguments)
    if plan.sharded or plan.keyed or plan.description.features:
        batch, reads = _with_rows(plan, modules, tables, stores, arguments)
        if (out := _as_fixed_tables(plan, reads[0], tables, stores, arguments)) is not None:
            return [out], ()
    else:
        batch = Batch(plan.description, plan.limits, plan.device, *arguments)
        reads = _collect(plan, batch, tables, stores)
    if isinstance(batch, FeatureBatch):
        places, _, pooled, weights, shapes = zip(*batch.groups(reads), strict=True)
        return _pool_all(pooled, weights, shapes, True), places
    shared = [batch.weights] * len(reads), repeat(batch.shape)
    return _pool_all(reads, *shared, bool(plan.sharded)), plan.places


def checked_batch(plan: LookupPlan, arguments: Any) -> Batch | FeatureBatch:
    """Check the types and shapes of a lookup's arguments, and have its ids on the host."""
    batch: Batch | FeatureBatch
    if plan.description.features:
        batch = arguments[0].check(plan)
    else:
        batch = Batch(plan.description, plan.limits, plan.device, *arguments)
    if plan.backend is not CPU:
        batch.move_to_host()
    return batch


def _as_fixed_tables(
    plan: LookupPlan, read: PartRead, tables: Tables, stores: Any, arguments: Any
) -> torch.Tensor | None:
    """Pool the rows that dynamic tables have found by the native call, or return None."""
    input, offsets, weights = arguments
    rows: Any = None
    if plan.of_rows is None:
        return None
    if type(input) is torch.Tensor:
        rows = read.rows_as_input(input, offsets is not None)
    elif type(input) is FeatureBatch and (found := read.all_rows()) is not None:
        rows = input.with_ids(found)
    if rows is None:
        return None
    out = _binding_for(plan.of_rows, tables, stores).repeat(tables, stores, rows, offsets, weights)
    if out is not None:
        read.hand_pin_to(out)
    return out


def _collect(plan: LookupPlan, batch: Any, tables: Tables, stores: Stores) -> list[PartRead]:
    """Check the ids and offsets, and return each part's share of them."""
    if plan.checks_others:
        batch.check_on_host()
    return [PartRead(part, batch.entries(part), tables, stores) for part in plan.parts]


def _with_rows(
    plan: LookupPlan, modules: Any, tables: Tables, stores: Stores, arguments: Any
) -> tuple[Batch | FeatureBatch, list[PartRead]]:
    """Check a batch on the host, find the rows of its keys, and fetch rows from other ranks."""
    exchanges = [Exchange(x, plan.parts, modules, plan.device) for x in plan.sharded]
    try:
        for exchange in exchanges:
            exchange.check(tables)
        batch = checked_batch(plan, arguments)
        if plan.backend is CPU:
            reads = _collect(plan, batch, tables, stores)
        else:
            with running_on(CPU):
                reads = _collect(plan, batch, tables, stores)
    except Exception:
        if exchanges:  # The other ranks are waiting to hear what this one needs.
            exchanges[0].announce_failure()
        raise
    own = reads.copy()  # the reads of the rows that this rank holds
    for exchange in exchanges:
        all_asked = exchange.ask([reads[k].entries for k in exchange.numbers])
        for k, asked in zip(exchange.numbers, all_asked, strict=True):
            own[k] = reads[k].for_other_ranks(asked, modules)
    for turn in plan.keyed:
        find = partial(_find_keys, [own[k] for k in turn], modules)
        keys.admit(lookups := _planned_together(find, turn, exchanges) if exchanges else find())
        for k, lookup in zip(turn, lookups, strict=True):
            own[k].take_rows(lookup)
    for exchange in exchanges:
        answers = [own[k] for k in exchange.numbers]
        rows = _pool_all(
            answers, [None] * len(answers), [x.entries.ids.shape for x in answers], True
        )
        for k, fetched in zip(exchange.numbers, exchange.answer(rows), strict=True):
            reads[k].take_fetched(*fetched)
    return batch, reads


def _find_keys(reads: Sequence[PartRead], modules: Any) -> list[keys.KeyLookup]:
    return [read.find_keys(modules) for read in reads]


def _planned(find: FindKeys) -> list[keys.KeyLookup]:
    for lookup in (lookups := find()):
        lookup.plan_admissions()
    return lookups


def _planned_together(
    find: FindKeys, turn: Sequence[int], exchanges: Sequence[Exchange]
) -> list[keys.KeyLookup]:
    """Plan the admissions of the parts `turn`. If any step raises on one rank, all ranks raise."""
    admitting = [exchange for exchange in exchanges if exchange.admits]
    for exchange in admitting:
        find = partial(exchange.make_room, turn, find)
    find = partial(_planned, find)
    for exchange in admitting:
        find = partial(exchange.agreed, find)
    return find()


def _pool_all(
    reads: Sequence[PartRead],
    weights: Sequence[Any],
    shapes: Iterable[tuple[int, ...]],
    sorts_on_host: bool,
) -> list[torch.Tensor]:
    """Return each read's result, given its weights and its shape without the last dimension."""
    lookups = [*map(PartRead.lookup, reads, weights, repeat(sorts_on_host))]
    if len(reads) > 1 and backend() is not CPU and not sorts_on_host:  # The sorts share one wait.
        sorted_ones = [x for x, read in zip(lookups, reads, strict=True) if read.needs_sort()]
        for lookup, queued in [(x, x.queue_sort()) for x in sorted_ones]:
            lookup.sort(queued)
    return [*map(PartRead.pool, reads, lookups, weights, shapes)]
