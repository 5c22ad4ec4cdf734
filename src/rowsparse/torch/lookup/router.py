"""Chooses how a lookup runs: by our kernels, as a custom operator, or by PyTorch's operators."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import nn
from torch.fx import Proxy

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.lookup import by_pytorch, operator
from rowsparse.torch.lookup.description import ROWS, Table, parsed
from rowsparse.torch.lookup.features import FeatureBatch
from rowsparse.torch.lookup.published import ServedTables
from rowsparse.torch.lookup.run import run_lookup
from rowsparse.torch.table.store import Store, store_of, stores_of


class ParameterHolder(Protocol):
    """A module that holds the parameter of one or more tables."""

    weight: torch.Tensor

    def _table(self) -> torch.Tensor:
        """Return the parameter, in a way that no tracer sees."""

    def _store_of_weight(self, weight: torch.Tensor) -> Store | None:
        """Return the store of that parameter, if it can have one."""

    def _check_plain(self, weight: torch.Tensor) -> None:
        """Raise unless ids are the numbers of rows in `weight`, as PyTorch's operators assume."""


def look_up(
    description: str, sources: Sequence[ParameterHolder], input: Any, offsets: Any, weights: Any
) -> torch.Tensor:
    """Look up a batch in the described tables, whose parameters the modules `sources` hold."""
    tables = [sources[0]._table()] if len(sources) == 1 else [x._table() for x in sources]
    arguments = input, offsets, weights
    if internals.is_eager() and type(input) is torch.Tensor:
        stores = stores_of(tables) if len(tables) > 1 else [store_of(tables[0])]
        if len(stores) == len(tables) and (first := stores[0]):
            binding = first.bindings.get(description)
            out = binding and binding.repeat(tables, stores, input, offsets, weights)
            return _by_kernels(description, sources, tables, arguments) if out is None else out
    is_compiling = torch.compiler.is_dynamo_compiling()
    is_traced = not is_compiling and _is_traced_by_fx(sources[0], input)
    if is_traced or by_pytorch.is_needed(*tables):
        for source, table in zip(sources, tables, strict=True):
            source._check_plain(table)
        if not is_traced:
            return _by_pytorch(description, tables, arguments)
        return _by_operators(description, [source.weight for source in sources], arguments)
    if is_compiling and not input.is_nested and _are_local_rows(description):
        if all(isinstance(table, nn.Parameter) for table in tables):
            return _by_operators(description, tables, arguments)
        return _by_pytorch(description, tables, arguments)  # whose gradient is dense, as it must be
    return _outside_the_compiler(description, sources, tables, arguments)


def look_up_features(
    description: str, sources: Sequence[ParameterHolder], batch: FeatureBatch
) -> Sequence[torch.Tensor] | None:
    """Return a matrix for each feature, or None if a tracer needs a `look_up` for each."""
    tables = [x._table() for x in sources]
    owners = [*map(tables.__getitem__, _sources_of_features(description))] if sources[1:] else []
    if internals.is_eager() and len(stores := stores_of(tables)) == len(tables):
        binding = stores[0].bindings.get(description)
        if binding and (out := binding.repeat(tables, stores, batch, None, None)) is not None:
            return batch.results([out], (), owners)
    elif _is_traced_by_fx(sources[0], batch.inputs[0][0]) or by_pytorch.is_needed(*tables):
        return None
    return batch.results(*run_lookup(description, sources, tables, (batch, None, None)), owners)


@lru_cache(maxsize=1024)
def _sources_of_features(description: str) -> list[int]:
    _, tables, _, features = parsed(description)
    return [tables[x.table].source for x in features]


def _is_traced_by_fx(source: ParameterHolder, input: object) -> bool:
    """Return whether `torch.fx` is tracing the call, whose input may be a constant."""
    return isinstance(input, Proxy) or (
        internals.may_be_traced_by_fx() and isinstance(source.weight, Proxy)
    )


def _by_kernels(
    description: str, sources: Sequence[ParameterHolder], tables: list[torch.Tensor], arguments: Any
) -> torch.Tensor:
    return _joined(*run_lookup(description, sources, tables, arguments))


def _joined(results: list[torch.Tensor], places: tuple[tuple[int, ...], ...]) -> torch.Tensor:
    """Return the results of a lookup's parts as one."""
    return results[0] if len(results) == 1 else _side_by_side(results, _runs(places))


@uncompiled
def _outside_the_compiler(
    description: str, sources: Sequence[ParameterHolder], tables: list[torch.Tensor], arguments: Any
) -> torch.Tensor:
    """Run our kernels on a plain or jagged input. Under `torch.compile` this breaks the graph."""
    run = partial(_by_kernels, description, sources, tables)
    return _for_any_layout(description, run, arguments)


def _for_any_layout(
    description: str, run: Callable[[Any], torch.Tensor], arguments: Any
) -> torch.Tensor:
    """Return `run(arguments)`. The rows for a jagged input are jagged too."""
    input = arguments[0]
    if getattr(input, "layout", None) is not torch.jagged or parsed(description).form != ROWS:
        return run(arguments)
    values = run((input.values(), None, None))
    return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths())


def look_up_served(
    describe: Callable[[], str], served: ServedTables, input: Any, offsets: Any, weights: Any
) -> torch.Tensor:
    """Look up a batch in served tables. Under `torch.compile` this breaks the graph."""
    if internals.is_eager() and type(input) is torch.Tensor:
        return _from_files(describe(), served, (input, offsets, weights))
    refuse_tracing(input)
    return _served_outside_the_compiler(describe, served, (input, offsets, weights))


def refuse_tracing(input: object) -> None:
    """Raise if a lookup in served tables is being exported, traced or transformed."""
    if isinstance(input, Proxy) or by_pytorch.is_needed():
        raise NotImplementedError(
            "a served table cannot be exported, traced or transformed, since its rows are not a "
            "tensor; do that to the model that was trained"
        )


def _from_files(description: str, served: ServedTables, arguments: Any) -> torch.Tensor:
    return _joined(*served.run(description, arguments))


@uncompiled
def _served_outside_the_compiler(
    describe: Callable[[], str], served: ServedTables, arguments: Any
) -> torch.Tensor:
    return _for_any_layout(text := describe(), partial(_from_files, text, served), arguments)


def _by_operators(description: str, tables: Sequence[torch.Tensor], arguments: Any) -> torch.Tensor:
    calls, runs = _operator_calls(description)
    results = [operator.lookup(tables[source], *arguments, text) for source, text in calls]
    return results[0] if len(results) == 1 else _side_by_side(results, runs)


def _by_pytorch(description: str, tables: Sequence[torch.Tensor], arguments: Any) -> torch.Tensor:
    form, fields = _as_constants(description)
    return by_pytorch.look_up(form, [Table(*values) for values in fields], tables, *arguments)


# The compiler runs these three functions while it traces, and keeps their results as constants.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _are_local_rows(description: str) -> bool:
    return all(
        (x.index_kind, x.placement) == ("identity", "local") for x in parsed(description).tables
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_constants(description: str) -> tuple[str, tuple[tuple[Any, ...], ...]]:
    return parsed(description).form, tuple(map(tuple, parsed(description).tables))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_calls(description: str) -> tuple[tuple[tuple[int, str], ...], "_Runs"]:
    """Return the parameter's number and the description for each call, and the results' runs."""
    calls = operator.calls_for(parsed(description))
    return tuple((source, text) for source, text, _ in calls), _runs(tuple(x for *_, x in calls))


# Says how to interleave results that each hold some of the tables. A run is a stretch of
# neighbouring tables that are in the same result. The first item has, for each result, the lengths
# of its runs. The second lists all runs in the order of the tables, as (result, run within it).
_Runs = tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, int], ...]]


@lru_cache(maxsize=1024)
def _runs(places: tuple[tuple[int, ...], ...]) -> _Runs:
    """Return how to interleave results, given the positions of the tables that each holds."""
    result_of = {place: k for k, held in enumerate(places) for place in held}
    counts: list[list[int]] = [[] for _ in places]
    order = []
    for k, run in groupby(result_of[place] for place in range(len(result_of))):
        order.append((k, len(counts[k])))
        counts[k].append(len(list(run)))
    return tuple(map(tuple, counts)), tuple(order)


def _side_by_side(results: Sequence[torch.Tensor], runs: _Runs) -> torch.Tensor:
    """Join results that each hold some of the tables, in the order of the tables."""
    counts, order = runs
    pieces = [
        x.split_with_sizes([x.shape[1] // sum(ns) * n for n in ns], 1) if len(ns) > 1 else [x]
        for x, ns in zip(results, counts, strict=True)
    ]
    return torch.cat([pieces[k][run] for k, run in order], 1)
