"""Reads a collection's named features: their declaration, and every form of their input."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Proxy

from rowsparse.torch.lookup.batch import check_tensor, jagged_values
from rowsparse.torch.lookup.description import Table
from rowsparse.torch.lookup.features import Input, naming
from rowsparse.torch.lookup.parts import check_options


def declared(features: Any, tables: Mapping[str, Any]) -> str:
    """Check the option `features`, and return it as `Container._features`."""
    if not isinstance(features, Mapping | None):
        raise TypeError(f"features must be a dict or None, not {type(features).__name__}")
    found = {}
    for name, given in (features or {}).items():
        table, *mode = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
        if not (isinstance(name, str) and isinstance(table, str | int)):
            raise TypeError(
                "features must map a name to a table's name or to (table, mode), not "
                f"{name!r} to {given!r}"
            )
        with naming(name):
            if (table := str(table)) not in tables:
                raise ValueError(f"there is no table {table!r} among {', '.join(tables)}")
            by_frequency = getattr(tables[table], "scale_grad_by_freq", False)
            check_options(
                Table(mode[0] if mode else None, scale_grad_by_freq=by_frequency, name=table)
            )
        found[name] = [table, *mode]
    return json.dumps(found)


@lru_cache(maxsize=1024)
def _resolved(
    features: str, tables: tuple[str, ...], modes: tuple[str | None, ...], names: tuple[str, ...]
) -> tuple[tuple[int, str | None], ...]:
    known, places = json.loads(features), {name: k for k, name in enumerate(tables)}
    used = {table for table, *_ in known.values()}
    known = {name: [name] for name in tables if name not in used} | known
    found = []
    for name in names:
        if name not in known:
            raise KeyError(f"there is no feature {name!r} among {', '.join(known)}")
        table, *mode = known[name]
        found.append((places[table], mode[0] if mode else modes[places[table]]))
    return tuple(found)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def resolved(
    features: str, tables: tuple[str, ...], modes: tuple[str | None, ...], names: tuple[str, ...]
) -> tuple[tuple[int, str | None], ...]:
    """Return the table's position and the mode for each of `names`, given those of the tables."""
    return _resolved(features, tables, modes, names)


def is_by_name(input: Any, offsets: Any, weights: Any) -> bool:
    """Return whether a collection's input is a dict, or is like TorchRec's `KeyedJaggedTensor`."""
    if isinstance(input, torch.Tensor | Proxy):
        return False
    if not (isinstance(input, Mapping) or (hasattr(input, "keys") and hasattr(input, "offsets"))):
        return False
    if offsets is not None or weights is not None:
        raise TypeError("each feature has its own offsets and weights, as (ids, offsets, weights)")
    return True


def by_name(
    input: Any,
    names: Sequence[str],
    modes: Sequence[str | None],
    have_ends: Sequence[bool],
    look_up: Callable[[list[Input]], Sequence[torch.Tensor]],
    on_failure: Callable[[], None] | None = None,
) -> dict[str, torch.Tensor]:
    """Return the features' results, in the shapes and layouts that their inputs call for.

    Args:
        input: A dict or a `KeyedJaggedTensor`.
        names: Its keys.
        modes: The mode of each feature.
        have_ends: The `include_last_offset` of each one's table.
        look_up: Returns a row for each bag of each input, or for each id if there is no mode.
        on_failure: Is called if this function raises in place of calling `look_up`.
    """
    try:
        given, examples = (
            ([input[x] for x in names], None)
            if isinstance(input, Mapping)
            else _from_keyed(input, names, modes)
        )
        inputs = [
            (x, None, None, False)
            if type(x) is torch.Tensor
            else _unpacked(name, x, mode, has_end and examples is None)
            for name, x, mode, has_end in zip(names, given, modes, have_ends, strict=True)
        ]
    except Exception:
        if on_failure is not None:
            on_failure()
        raise
    results = dict(zip(names, look_up(inputs), strict=True))
    if None in modes:
        for name, mode, x, (ids, *_) in zip(names, modes, given, inputs, strict=True):
            if mode is None:
                results[name] = _shaped(results[name], x, ids)
    for name in examples or ():
        results[name] = results[name].index_select(0, examples[name])  # type: ignore[index]
    return results


def _is_jagged(x: Any) -> bool:
    return getattr(x, "layout", None) is torch.jagged


def _shaped(rows: torch.Tensor, given: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the rows of a feature without a mode, as an `Embedding` would for the input."""
    if not isinstance(rows, Proxy) and rows.ndim != ids.ndim + 1:
        rows = rows.view(*ids.shape, rows.shape[-1])
    if _is_jagged(given):
        return torch.nested.nested_tensor_from_jagged(rows, given.offsets(), given.lengths())
    return rows


def _unpacked(name: str, given: Any, mode: str | None, has_end: bool) -> Input:
    """Return the `Input` for any form of one. The lookup checks its tensors."""
    if not isinstance(given, tuple | list):
        ids, offsets, weights = given, None, None
    elif mode is not None and len(given) in (2, 3):
        ids, offsets, weights = (*given, None)[:3]
    else:
        forms = "ids, (ids, offsets) or (ids, offsets, weights)" if mode else "a tensor of ids"
        raise TypeError(
            f"feature {name!r} has the mode {mode!r}, and so takes {forms}, not a "
            f"{type(given).__name__} of {len(given)}"
        )
    if not _is_jagged(ids):
        return ids, offsets, weights, has_end
    if mode is not None and (ids.ndim != 2 or offsets is not None or ids.lengths() is not None):
        raise ValueError(f"feature {name!r}: jagged bags are a contiguous matrix, without offsets")
    if weights is not None:
        with naming(name):
            weights = jagged_values(weights, ids)
    return ids.values(), None if mode is None else ids.offsets(), weights, True


def _optional(keyed: Any, method: str) -> Any:
    return getattr(keyed, method)() if hasattr(keyed, method) else None


def _from_keyed(
    keyed: Any, names: Sequence[str], modes: Sequence[str | None]
) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """Return the inputs in a `KeyedJaggedTensor`, and its bag of each example if it has those."""
    if len(set(names)) < len(names):
        raise ValueError(f"feature {max(names, key=names.count)!r} is given twice")
    if not names:
        return [], {}
    ids, offsets, weights = keyed.values(), keyed.offsets(), _optional(keyed, "weights_or_none")
    check_tensor(offsets, "offsets", None)
    offsets = offsets.long().contiguous()
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"the features {', '.join(names)} need one weight for each of their ids")
    counts = [(offsets.numel() - 1) // len(names)] * len(names)
    if _optional(keyed, "variable_stride_per_key"):
        counts = list(keyed.stride_per_key())
    firsts = [0, *accumulate(counts)]
    if offsets.shape != (firsts[-1] + 1,) or len(counts) != len(names):
        raise ValueError(f"{offsets.numel()} offsets do not fit the features {', '.join(names)}")
    if min(counts) == max(counts) > 0:
        origins = offsets[:: counts[0]]
        starts = (offsets[:-1].view(len(names), -1) - origins[:-1, None]).unbind()
    else:
        origins = offsets[firsts]
        starts = [x - y for x, y in zip(offsets[:-1].split(counts), origins, strict=False)]
    bounds = origins.tolist()
    sizes = [stop - first for first, stop in pairwise(bounds)]
    if bounds[0] or min(sizes) < 0 or bounds[-1] > len(ids):
        at = next((k for k, n in enumerate(sizes) if n < 0 or bounds[k + 1] > len(ids)), 0)
        raise ValueError(f"feature {names[at]!r}: its offsets do not fit the {len(ids)} ids")
    all_ids = ids[: bounds[-1]].split_with_sizes(sizes)
    factors = [None] * len(names) if weights is None else weights[: bounds[-1]].split(sizes)
    given: list[Any] = [*zip(all_ids, starts, factors, strict=True)]
    inverse = _optional(keyed, "inverse_indices_or_none")
    for k in [k for k, mode in enumerate(modes) if mode is None]:
        if weights is not None or inverse is not None:
            raise NotImplementedError(
                f"feature {names[k]!r} has no mode, and so takes no weights or inverse indices"
            )
        own = offsets[firsts[k] : firsts[k + 1] + 1] - bounds[k]
        if bool((own.diff() < 0).any()):
            raise ValueError(f"feature {names[k]!r}: offsets must not fall")
        given[k] = torch.nested.nested_tensor_from_jagged(all_ids[k], own)
    examples = {} if inverse is None else dict(zip(inverse[0], inverse[1].unbind(), strict=True))
    for name, count in zip(names, counts, strict=True) if examples else ():
        if name not in examples or bool(((examples[name] < 0) | (examples[name] >= count)).any()):
            raise IndexError(f"feature {name!r} needs inverse indices among its {count} bags")
    return given, {name: examples[name] for name in names if examples}
