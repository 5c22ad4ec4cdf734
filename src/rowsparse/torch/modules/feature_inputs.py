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
from rowsparse.torch.lookup.features import Input, Packed, naming
from rowsparse.torch.lookup.parts import check_options

OWN_OFFSETS = "each feature has its own offsets and weights, as (ids, offsets, weights)"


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


def is_by_name(input: Any) -> bool:
    """Return whether a collection's input is a dict, or is like TorchRec's `KeyedJaggedTensor`."""
    if isinstance(input, torch.Tensor | Proxy):
        return False
    return isinstance(input, Mapping) or (hasattr(input, "keys") and hasattr(input, "offsets"))


def by_name(
    input: Any,
    names: Sequence[str],
    modes: Sequence[str | None],
    have_ends: Sequence[bool],
    look_up: Callable[[Sequence[Input]], Sequence[torch.Tensor]],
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
    inputs: Sequence[Input] = []
    examples: dict[str, torch.Tensor] = {}
    try:
        if isinstance(input, Mapping):
            inputs = [
                (x, None, None, False) if type(x) is torch.Tensor else _unpacked(name, x, mode, end)
                for (name, x), mode, end in zip(input.items(), modes, have_ends, strict=True)
            ]
        elif names:
            inputs = _packed(input, names, modes)
            examples = _inverse_indices(input, names, modes, inputs.firsts)
    except Exception:
        if on_failure is not None:
            on_failure()
        raise
    results = dict(zip(names, look_up(inputs), strict=True))
    for f, mode in enumerate(modes) if None in modes else ():
        if mode is None and isinstance(inputs, Packed):
            rows, offsets = results[names[f]], inputs.own_offsets(f)
            results[names[f]] = torch.nested.nested_tensor_from_jagged(rows, offsets)
        elif mode is None:
            results[names[f]] = _shaped(results[names[f]], input[names[f]], inputs[f][0])
    for name, bags in examples.items():
        results[name] = results[name].index_select(0, bags)
    return results


def _is_jagged(x: Any) -> bool:
    return getattr(x, "layout", None) is torch.jagged


def _is_torchrecs(x: Any) -> bool:
    """Return whether `x` is like TorchRec's `JaggedTensor`."""
    is_usual = isinstance(x, torch.Tensor | Proxy | tuple)
    return not is_usual and hasattr(x, "weights_or_none") and not hasattr(x, "keys")


def _shaped(rows: torch.Tensor, given: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the rows of a feature without a mode, as an `Embedding` would for the input."""
    if not isinstance(rows, Proxy) and rows.ndim != ids.ndim + 1:
        rows = rows.view(*ids.shape, rows.shape[-1])
    if _is_jagged(given):
        return torch.nested.nested_tensor_from_jagged(rows, given.offsets(), given.lengths())
    if _is_torchrecs(given):
        return torch.nested.nested_tensor_from_jagged(rows, given.offsets().long())
    return rows


def _unpacked(name: str, given: Any, mode: str | None, has_end: bool) -> Input:
    """Return the `Input` for any form of one. The lookup checks its tensors."""
    if _is_torchrecs(given):
        weights = given.weights_or_none()
        if mode is None and weights is not None:
            raise NotImplementedError(f"feature {name!r} has no mode, and so takes no weights")
        return given.values(), given.offsets() if mode else None, weights, True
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


def _packed(keyed: Any, names: Sequence[str], modes: Sequence[str | None]) -> Packed:
    """Return the inputs in a `KeyedJaggedTensor`. The lookup checks the bags within each."""
    if len(set(names)) < len(names):
        raise ValueError(f"feature {max(names, key=names.count)!r} is given twice")
    ids, offsets, weights = keyed.values(), keyed.offsets(), _optional(keyed, "weights_or_none")
    check_tensor(offsets, "offsets", None)
    if ids.ndim != 1 or (weights is not None and weights.shape != ids.shape):
        raise ValueError(f"the features {names} need a vector of ids, and any weights in its shape")
    counts = [(offsets.numel() - 1) // len(names)] * len(names)
    if _optional(keyed, "variable_stride_per_key"):
        counts = list(keyed.stride_per_key())
    firsts = [0, *accumulate(counts)]
    if offsets.shape != (firsts[-1] + 1,) or len(counts) != len(names) or min(counts) < 0:
        raise ValueError(f"{offsets.numel()} offsets do not fit the features {names}")
    is_even = min(counts) == max(counts) > 0
    bounds, n = (offsets[:: counts[0]] if is_even else offsets[firsts]).tolist(), ids.numel()
    if bounds[0] or bounds != sorted(bounds) or bounds[-1] > n:
        at = next((f for f, (a, b) in enumerate(pairwise(bounds)) if not a <= b <= n), 0)
        raise ValueError(f"feature {names[at]!r}: its offsets do not fit the {n} ids")
    packed = Packed(ids, offsets, weights, firsts, bounds, modes)
    for f in [f for f, mode in enumerate(modes) if mode is None]:
        if weights is not None:
            raise NotImplementedError(f"feature {names[f]!r} has no mode, and so takes no weights")
        if (packed.own_offsets(f).diff() < 0).any():
            raise ValueError(f"feature {names[f]!r}: offsets must not decrease")
    return packed


def _inverse_indices(
    keyed: Any, names: Sequence[str], modes: Sequence[str | None], firsts: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Return each example's bag by feature, if a `KeyedJaggedTensor` holds repeated bags once."""
    if (inverse := _optional(keyed, "inverse_indices_or_none")) is None:
        return {}
    examples = dict(zip(inverse[0], inverse[1].unbind(), strict=True))
    for name, mode, (first, stop) in zip(names, modes, pairwise(firsts), strict=True):
        if mode is None:
            raise NotImplementedError(f"feature {name!r} has no mode, as inverse indices need")
        if (bags := examples.get(name)) is None or ((bags < 0) | (bags >= stop - first)).any():
            raise IndexError(
                f"feature {name!r} needs inverse indices among its {stop - first} bags"
            )
    return {name: examples[name] for name in names}
