"""Puts a dynamic table into a `state_dict`, and checks and loads it from one.

docs/dynamic.md describes the format.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from rowsparse.backends.interrupts import complete_in_turn
from rowsparse.torch import internals
from rowsparse.torch.table.index import ARRAYS, KeyIndex
from rowsparse.torch.table.store import store_of, with_locks

VERSION = 1


def saved_keys(index: KeyIndex) -> dict[str, torch.Tensor]:
    """Return the version, and copies of all that an index knows."""
    arrays = {name: torch.from_numpy(x) for name, x in index.arrays().items()}
    return {"version": torch.tensor(VERSION, device="cpu"), **arrays}


def loaded_keys(saved: Mapping[str, torch.Tensor]) -> KeyIndex:
    """Undo `saved_keys`, or raise `ValueError` if its result is damaged."""
    if any(x.layout != torch.strided or x.is_meta for x in saved.values()):
        raise ValueError("its tensors must be dense, and have values")
    if saved["version"].reshape(-1).tolist() != [VERSION]:
        raise ValueError(f"it has version {saved['version']}, and this release reads {VERSION}")
    for name in ARRAYS:
        if saved[name].dtype is not torch.int64 or saved[name].ndim != 1:
            raise ValueError(f"{name} must be a vector of int64")
    return KeyIndex({name: saved[name].numpy(force=True) for name in ARRAYS})


def save(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Add the keys to a `state_dict` that holds the weight, both as they are at one moment.

    The weight becomes a copy, since later evictions would give a view's rows to other keys.
    """

    def snapshot() -> None:
        if not isinstance(state[f"{prefix}weight"], nn.Parameter):
            state[f"{prefix}weight"] = module.weight.detach().clone()
        state.update({prefix + name: x for name, x in saved_keys(module._key_index).items()})

    with_locks([store_of(module.weight)], snapshot)


def load(module: Any, loading: internals.Loading) -> None:
    """Load the keys and rows as a whole. What is left for PyTorch is a copy onto itself."""
    state, prefix, names = loading.state, loading.prefix, ("version", "weight", *ARRAYS)
    given = {name: state.pop(prefix + name) for name in names if prefix + name in state}
    if not given:
        return loading.missing.extend(prefix + name for name in names if name != "weight")
    try:
        if absent := [name for name in names if not isinstance(given.get(name), torch.Tensor)]:
            raise ValueError(f"it lacks the tensors {absent}")
        index = _checked(module, given)
    except ValueError as error:
        loading.errors.append(f"the state of the dynamic table {prefix[:-1]!r} is refused: {error}")
    else:
        if module.weight.is_meta and not loading.assigns:  # PyTorch warns that nothing is copied.
            _assign(module, index, given["weight"].to(module.weight))
            return state.update({f"{prefix}weight": given["weight"]})
        replace = _assign if loading.assigns else _copy
        with_locks([store_of(module.weight)], replace, module, index, given["weight"].detach())
    state[f"{prefix}weight"] = module.weight


def _checked(module: Any, given: Mapping[str, torch.Tensor]) -> KeyIndex:
    """Return the keys of a saved state, or raise `ValueError` if it does not fit the module."""
    index = loaded_keys(given)
    weight, shape = given["weight"], (index.map.height, module.embedding_dim)
    if weight.shape != shape or not weight.is_floating_point():
        raise ValueError(f"weight must be floating-point of shape {shape}, not {weight.shape}")
    if module.capacity is not None and index.map.count > module.capacity:
        raise ValueError(f"it has {index.map.count} keys, but capacity is {module.capacity}")
    return index


def _assign(module: Any, index: KeyIndex, values: torch.Tensor) -> None:
    """Give the module a new parameter. Lookups that are under way keep the old one and its keys."""
    weight = nn.Parameter(values, module.weight.requires_grad)
    complete_in_turn(
        [partial(setattr, module, "_key_index", index), partial(setattr, module, "weight", weight)]
    )


@internals.without_subclass_hooks
def _copy(module: Any, index: KeyIndex, values: torch.Tensor) -> None:
    weight = module.weight
    steps = module._key_index.prepare_loading(weight, index)
    complete_in_turn([*steps, lambda: weight.data.copy_(values)])
