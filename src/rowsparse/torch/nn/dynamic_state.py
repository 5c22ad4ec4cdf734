"""Puts the keys of a dynamic table into its `state_dict`, and checks and loads them from one.

docs/dynamic.md describes the format.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.torch import internals
from rowsparse.torch.nn.dynamic_rows import DynamicRows
from rowsparse.torch.table import resizing
from rowsparse.torch.table.dynamic import digest_of
from rowsparse.torch.table.state import state_of

VERSION = 1
_VECTORS = ("keys", "last_used", "candidate_keys", "candidate_last_seen", "candidate_counts")


def save(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    """Add the version and the keys to a `state_dict` that holds the weight.

    The weight becomes a copy, since later evictions would give a view's rows to other keys.
    """
    if not isinstance(weight := state[f"{prefix}weight"], torch.nn.Parameter):
        state[f"{prefix}weight"] = weight.clone()
    state[f"{prefix}version"] = torch.tensor(VERSION, device="cpu")
    state.update({prefix + name: torch.from_numpy(x) for name, x in module._rows.arrays().items()})


def load(
    module: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Load the keys and give the weight its height. PyTorch then loads the weight's values."""
    names = ("version", "weight", *_VECTORS)
    given = {name: state.pop(prefix + name) for name in names if prefix + name in state}
    if not given:
        return missing.extend(prefix + name for name in names if name != "weight")
    try:
        if absent := [name for name in names if not isinstance(given.get(name), torch.Tensor)]:
            raise ValueError(f"it lacks the tensors {absent}")
        rows = _checked(module, given)
    except ValueError as error:
        errors.append(f"the state of the dynamic table {prefix[:-1]!r} is refused: {error}")
        state[f"{prefix}weight"] = module.weight  # which loads as a copy onto itself
    else:
        state[f"{prefix}weight"] = given["weight"]
        without_ctrl_c(lambda: _replace_rows(module, rows))


def _checked(module: Any, given: Mapping[str, torch.Tensor]) -> DynamicRows:
    """Return the keys of a saved state, or raise `ValueError` if it does not fit the module."""
    if any(x.layout != torch.strided or x.is_meta for x in given.values()):
        raise ValueError("its tensors must be dense, and have values")
    if given["version"].reshape(-1).tolist() != [VERSION]:
        raise ValueError(f"it has version {given['version']}, and this release reads {VERSION}")
    for name in _VECTORS:
        if given[name].dtype is not torch.int64 or given[name].ndim != 1:
            raise ValueError(f"{name} must be a vector of int64")
    rows = DynamicRows.from_arrays({name: given[name].numpy(force=True) for name in _VECTORS})
    weight, shape = given["weight"], (rows.map.height, module.embedding_dim)
    if weight.shape != shape or not weight.is_floating_point():
        raise ValueError(f"weight must be floating-point of shape {shape}, not {weight.shape}")
    if module.capacity is not None and rows.map.count > module.capacity:
        raise ValueError(f"it has {rows.map.count} keys, but capacity is {module.capacity}")
    return rows


@internals.without_subclass_hooks
def _replace_rows(module: Any, rows: DynamicRows) -> None:
    """Give the module these keys. A row that had another key loses its optimizer state."""
    weight, old, new = module.weight, module._rows, rows.map
    for lookup in old.pending:
        lookup.removed = np.unique(lookup.rows)
    weight.grad, module._rows = None, rows
    if (state := state_of(weight)) is None:  # It is on the meta device.
        weight.data = weight.new_empty((new.height, module.embedding_dim))
        return
    with state.lock:
        state.flush()
        link = state.make_dynamic()
        state_is_for_old_keys = link.awaited is None or link.awaited == digest_of(old.map)
        if state_is_for_old_keys:
            link.awaited = None
            both = min(old.map.height, new.height)
            was_used, is_used = (keys.times[:both] >= 0 for keys in (old.map, new))
            changed = (old.map.keys[:both] != new.keys[:both]) | (was_used != is_used)
            resizing.reset_rows(
                weight, torch.from_numpy(np.flatnonzero(changed)).to(weight.device), 0
            )
        link.keys = new
        if len(weight) != new.height:
            resizing.resize(weight, new.height)
