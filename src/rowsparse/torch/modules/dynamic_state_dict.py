"""Puts a dynamic table into a `state_dict`, and checks and loads it from one.

docs/dynamic.md describes the format.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from rowsparse.backends.interrupts import complete_in_turn
from rowsparse.torch import internals
from rowsparse.torch.ranks.saved_share import SavedShare, refuse_lightning_checkpoint
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.memory import copy_of, new_rows
from rowsparse.torch.table.pieces import in_one_piece, pieces_of, take_share
from rowsparse.torch.table.saved_keys import ARRAYS, arrays_of, from_arrays, records_of, share_of
from rowsparse.torch.table.store import flush, store_of, with_locks

VERSION = 3
ENTRIES = ("version", *ARRAYS[VERSION], "seed")  # what a `state_dict` has beside the weight
MOST_SEED = 2**63 - 1
EXCEEDED = "exceeded_capacity"  # one more entry, of a table that has more keys than its capacity


class _ShareOfSeveral(SavedShare, torch.Tensor):
    """A tensor that makes `torch.distributed.checkpoint` refuse a sharded dynamic table.

    That would take the ranks' different shares for replicas, and save only one of them.
    """

    __torch_function__: Any = nn.Parameter.__torch_function__  # which gives plain results

    def __create_write_items__(self, *_: Any) -> NoReturn:
        raise ValueError("save a sharded dynamic table with rowsparse.torch.save_checkpoint")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone().as_subclass(type(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._checked().clone().__reduce_ex__(protocol)


def saved_keys(index: KeyIndex) -> dict[str, torch.Tensor]:
    """Return copies of an index's arrays. They are a state of version 2, which has no seed."""
    arrays = {name: torch.from_numpy(x) for name, x in arrays_of(index).items()}
    return {"version": torch.tensor(2, device="cpu"), **arrays}


def saved_entries(index: KeyIndex, seed: int) -> dict[str, torch.Tensor]:
    """Return the `ENTRIES` of a table with this index and seed."""
    version, own_seed = (torch.tensor(n, device="cpu") for n in (VERSION, seed))
    return saved_keys(index) | {"version": version, "seed": own_seed}


def loaded_keys(saved: Mapping[str, torch.Tensor]) -> KeyIndex:
    """Return the index that `saved_keys` saved, or raise `ValueError` if the data is damaged."""
    if any(x.layout != torch.strided or x.is_meta for x in saved.values()):
        raise ValueError("its tensors must be dense, and have values")
    if (version := saved["version"].reshape(-1).tolist()) not in [[n] for n in ARRAYS]:
        raise ValueError(
            f"it has version {saved['version']}, and this release reads up to {VERSION}"
        )
    for name in (names := ARRAYS[version[0]]):
        if name not in saved:
            raise ValueError(f"it lacks the tensor {name!r}")
        if saved[name].dtype is not torch.int64 or saved[name].ndim != 1:
            raise ValueError(f"{name} must be a vector of int64")
    return from_arrays({name: saved[name].numpy(force=True) for name in names})


def _loaded_seed(saved: Mapping[str, torch.Tensor]) -> int:
    """Return the seed of a state that `loaded_keys` has accepted, or raise `ValueError`."""
    if int(saved["version"]) < 3:
        return 0
    if (
        (seed := saved.get("seed")) is None
        or seed.dtype is not torch.int64
        or seed.ndim
        or seed < 0
    ):
        raise ValueError("seed must be one int64 that is not negative")
    return int(seed)


def is_overfull(module: Any) -> bool:
    """Return whether a table has more keys than its capacity, as after that has been lowered."""
    return bool(module.capacity and module._key_index.map.count > module.capacity)


def save(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Add the keys to a `state_dict` that holds the weight, both as they are at one moment.

    The weight becomes a copy, since later evictions would give a view's rows to other keys.
    """

    @internals.without_subclass_hooks
    def snapshot() -> None:
        if not isinstance(state[f"{prefix}weight"], nn.Parameter):
            flush(module.weight)
            state[f"{prefix}weight"] = copy_of(module.weight, module._folder)
        entries = saved_entries(module._key_index, module.seed)
        state.update({prefix + name: x for name, x in entries.items()})
        if is_overfull(module):
            state[prefix + EXCEEDED] = getattr(module, EXCEEDED)
        if module._key_index.share[1] > 1:
            if not isinstance(state[f"{prefix}weight"], nn.Parameter):
                refuse_lightning_checkpoint()
            state[f"{prefix}share"].__class__ = _ShareOfSeveral

    with_locks([store_of(module.weight)], snapshot)


def load(module: Any, loading: internals.ModuleLoading) -> None:
    """Load the keys and rows together, and leave PyTorch only the weight to copy onto itself."""
    state, prefix, names = loading.state, loading.prefix, ("weight", *ENTRIES)
    given = {
        name: state.pop(prefix + name) for name in (*names, EXCEEDED) if prefix + name in state
    }
    if not given:
        return loading.missing.extend(prefix + name for name in names if name != "weight")
    try:
        needed = dict.fromkeys(["version", "weight", *given])
        if absent := [name for name in needed if not isinstance(given.get(name), torch.Tensor)]:
            raise ValueError(f"it lacks the tensors {absent}")
        index, given["weight"] = _checked(module, given)
        seed = _loaded_seed(given)
    except ValueError as error:
        loading.errors.append(f"the state of the dynamic table {prefix[:-1]!r} is refused: {error}")
    else:
        if module.weight.is_meta and not loading.assigns:  # PyTorch warns that nothing is copied.
            _assign(module, index, given["weight"].to(module.weight), seed)
            return state.update({f"{prefix}weight": given["weight"]})
        replace = _assign if loading.assigns else _copy
        values = given["weight"].detach()
        with_locks([store_of(module.weight)], replace, module, index, values, seed)
    state[f"{prefix}weight"] = module.weight


def _checked(module: Any, given: Mapping[str, torch.Tensor]) -> tuple[KeyIndex, torch.Tensor]:
    """Return the module's keys and rows from a state, or raise `ValueError` if it does not fit."""
    index = loaded_keys(given)
    weight, shape = given["weight"], (index.map.height, module.embedding_dim)
    if weight.shape != shape or not weight.is_floating_point():
        raise ValueError(f"weight must be floating-point of shape {shape}, not {weight.shape}")
    needed = index.map.count
    if EXCEEDED in given:  # The state loads into a table that is built like the one it came from.
        if given[EXCEEDED].dtype is not torch.int64 or given[EXCEEDED].ndim:
            raise ValueError(f"{EXCEEDED} must be one int64")
        needed = min(needed, int(given[EXCEEDED]))
    if module.capacity and needed > max(module.capacity, module._key_index.map.count):
        raise ValueError(f"it has {index.map.count} keys, but capacity is {module.capacity}")
    if index.share == (share := module._placement.share):
        return index, weight
    if index.share != (0, 1):
        raise ValueError(
            f"it has only the keys of rank {index.share[0]} of {index.share[1]}; save and load a "
            "sharded table with rowsparse.torch.save_checkpoint and load_checkpoint"
        )
    used, (keys, candidates, lookups) = records_of(index)
    records = in_one_piece(keys), in_one_piece(candidates), lookups
    own, index = share_of(*records, share, index.map.uses is not None)
    rows = new_rows((1 + len(own), shape[1]), weight.dtype, weight.device, module._folder)
    chosen = used[own]
    for piece in pieces_of(shape, weight.itemsize):
        take_share(rows[1:], chosen, weight.detach()[piece], piece.start)
    return index, rows


def _assign(module: Any, index: KeyIndex, values: torch.Tensor, seed: int) -> None:
    """Give the module a new parameter. Lookups that are under way keep the old one and its keys."""
    weight = nn.Parameter(values, module.weight.requires_grad)
    steps = [partial(setattr, module, *x) for x in (("_key_index", index), ("weight", weight))]
    complete_in_turn([*steps, partial(module._take_seed, seed)])


@internals.without_subclass_hooks
def _copy(module: Any, index: KeyIndex, values: torch.Tensor, seed: int) -> None:
    weight = module.weight
    steps = module._key_index.prepare_loading(weight, index)
    complete_in_turn([*steps, lambda: weight.data.copy_(values), partial(module._take_seed, seed)])
