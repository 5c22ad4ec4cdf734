"""Takes a collection's named features to one lookup, or to what a tracer or a hook needs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from rowsparse.backends import running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.lookup import router
from rowsparse.torch.lookup.description import BAGS, FEATURES, ROWS, Feature, describe, parsed
from rowsparse.torch.lookup.features import FeatureBatch, Input
from rowsparse.torch.lookup.published import ServedTables
from rowsparse.torch.modules.feature_calls import call_for_features
from rowsparse.torch.modules.feature_inputs import by_name, resolved
from rowsparse.torch.ranks.exchange import announce
from rowsparse.torch.views import backend_for


class _Selection(NamedTuple):
    """Some features of a collection, in the order of a call."""

    description: str  # It has only their tables, in the collection's order, which all ranks share.
    places: tuple[int, ...]  # of those tables in the collection
    sources: tuple[int, ...]  # the numbers of their parameters in the collection
    features: tuple[tuple[int, str | None], ...]  # the result of `resolved`
    modes: tuple[str | None, ...]
    have_ends: tuple[bool, ...]
    sharded: tuple[str, ...]  # the names of the sharded tables among them


@lru_cache(maxsize=4096)
def _select(description: str, declared: str, names: tuple[str, ...]) -> _Selection:
    tables = parsed(description).tables
    features = resolved(
        declared, tuple(x.name for x in tables), tuple(x.mode for x in tables), names
    )
    places = {k: number for number, k in enumerate(sorted({k for k, _ in features}))}
    sources = {k: number for number, k in enumerate(sorted({tables[k].source for k in places}))}
    own = [tables[k]._replace(mode=None, source=sources[tables[k].source]) for k in places]
    listed = [Feature(name, places[k], mode) for name, (k, mode) in zip(names, features)]  # noqa: B905
    return _Selection(
        describe(FEATURES, own, features=listed),
        tuple(places),
        tuple(sources),
        features,
        tuple(mode for _, mode in features),
        tuple(bool(tables[k].include_last_offset) for k, _ in features),
        tuple(x.name for x in own if x.placement != "local"),
    )


@lru_cache(maxsize=1024)
def _one_of_each_group(description: str) -> tuple[int, ...]:
    """Return the parameter's number of a sharded table for each of a collection's groups."""
    tables = parsed(description).tables
    return tuple({x.group: x.source for x in tables if x.placement != "local"}.values())


def _announce(subject: str | None, modules: Sequence[Any]) -> None:
    """Raise on all ranks of these tables' groups, unless all have the same subject."""
    for module in modules:
        device = module._table().device
        with running_on(backend_for(torch.empty((1,), device=device), "weight")):
            announce(subject, module._placement.group_for_lookup(), device)


def announce_failure(collection: Any, description: str, sources: Sequence[Any]) -> None:
    """Make the other ranks raise, which may be waiting for this one's call of a collection."""
    if not collection._served:
        _announce(None, [sources[k] for k in _one_of_each_group(description)[:1]])


def look_up_features(
    collection: Any, description: str, sources: Sequence[Any], is_joint: bool, input: Any
) -> dict[str, torch.Tensor]:
    """Return a collection's results for a dict or a `KeyedJaggedTensor`, given its `_survey`."""
    arguments = collection, description, sources, is_joint, input
    if not torch.compiler.is_dynamo_compiling():
        return _look_up(*arguments)
    if collection._served or not isinstance(input, Mapping):
        return _outside_the_compiler(*arguments)
    names = tuple(input)
    may_break = not (internals.is_exporting() or internals.in_func_transform())
    if may_break and not _can_be_compiled(description, collection._features, names):
        return _outside_the_compiler(*arguments)
    features, modes, have_ends = _as_constants(description, collection._features, names)
    if is_joint:
        run = partial(_one_by_one, description, sources, names, features)
    else:
        run = partial(_by_calls, collection, description, names, features)
    return by_name(input, names, modes, have_ends, run)


def _look_up(
    collection: Any, description: str, sources: Sequence[Any], is_joint: bool, input: Any
) -> dict[str, torch.Tensor]:
    served, names = collection._served, tuple(input.keys())
    shards = [] if served else [sources[k] for k in _one_of_each_group(description)]
    fail = partial(announce_failure, collection, description, sources)
    try:
        chosen = _select(description, collection._features, names)
    except KeyError:
        fail()
        raise

    def run(inputs: Sequence[Input]) -> Sequence[torch.Tensor]:
        # With one group, the lookup's own first message shows whether the ranks' tables differ.
        if len(shards) > 1 or (shards and not chosen.sharded):
            _announce(f"features of the sharded tables {list(chosen.sharded)}", shards)
        if not inputs:
            return []
        batch = FeatureBatch(inputs)
        if not is_joint:
            collection._check_features(chosen.description, chosen.places, batch)
            return _by_calls(collection, description, names, chosen.features, inputs)
        if isinstance(served, ServedTables):
            if not internals.is_eager():
                router.refuse_tracing(inputs[0][0])
            done = served.run(chosen.description, (batch, None, None), chosen.places)
            return batch.results(*done)
        own = (
            sources if len(sources) == len(chosen.sources) else [sources[k] for k in chosen.sources]
        )
        results = router.look_up_features(chosen.description, own, batch)
        return results or _one_by_one(description, sources, names, chosen.features, inputs)

    return by_name(input, names, chosen.modes, chosen.have_ends, run, fail)


_outside_the_compiler = uncompiled(_look_up)


def _one_by_one(
    description: str,
    sources: Sequence[Any],
    names: Sequence[str],
    features: Sequence[tuple[int, str | None]],
    inputs: Sequence[Input],
) -> list[torch.Tensor]:
    """Look each feature up alone, as an operator of a graph."""
    results = []
    for name, (place, mode), (ids, offsets, weights, has_end) in zip(names, features, inputs):  # noqa: B905
        source, text = _alone(description, name, place, mode, has_end)
        results.append(router.look_up(text, (sources[source],), ids, offsets, weights))
    return results


def _by_calls(
    collection: Any,
    description: str,
    names: Sequence[str],
    features: Sequence[tuple[int, str | None]],
    inputs: Sequence[Input],
) -> list[torch.Tensor]:
    modes, keyed = _modes_and_keyed(description)
    tables = [collection[name] for name in collection._names]
    return call_for_features(tables, modes, features, keyed, names, inputs)


# The compiler runs these functions while it traces, and keeps their results as constants.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_be_compiled(description: str, declared: str, names: tuple[str, ...]) -> bool:
    try:
        tables = parsed(_select(description, declared, names).description).tables
    except KeyError:  # The eager call raises it again.
        return False
    return all(x.index_kind == "identity" for x in tables) and not _one_of_each_group(description)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_constants(description: str, declared: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    chosen = _select(description, declared, names)
    return chosen.features, chosen.modes, chosen.have_ends


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _alone(
    description: str, name: str, place: int, mode: str | None, has_end: bool
) -> tuple[int, str]:
    """Return the parameter's number and the description for a lookup of one feature."""
    table = parsed(description).tables[place]
    own = table._replace(mode=mode, include_last_offset=has_end, source=0, name=name)
    return table.source, describe(BAGS if mode else ROWS, [own])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _modes_and_keyed(description: str) -> tuple[tuple[str | None, ...], tuple[int, ...]]:
    tables = parsed(description).tables
    keyed = tuple(k for k, x in enumerate(tables) if x.index_kind != "identity")
    return tuple(x.mode for x in tables), keyed
