"""Saves a model and its optimizer. docs/distributed.md describes the format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rowsparse.exports import exported_from
from rowsparse.torch.modules.table_module import check_model
from rowsparse.torch.persistence import checkpoint_files
from rowsparse.torch.persistence.checkpoint_files import Written
from rowsparse.torch.persistence.contents import StateEntry, contents_of
from rowsparse.torch.ranks.collectives import from_every_rank, on_every_rank, rank_and_size
from rowsparse.torch.table.store import store_of, stores_of, with_locks

MaybeOptimizer = torch.optim.Optimizer | None


@exported_from("rowsparse.torch")
def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: MaybeOptimizer = None
) -> None:
    """Save a model and its optimizer, so that they load under any number of ranks or none.

    This is a collective if there is a process group. Each rank writes its shares of the sharded
    tables, piece by piece, and rank 0 all else. An earlier checkpoint in the folder is replaced
    whole, or not at all.

    Args:
        folder: The checkpoint's folder, which all ranks must share. It is made if need be.
        model: The model, which may be wrapped in `DistributedDataParallel` or compiled.
        optimizer: Its optimizer, if the state of that is to be saved too.

    Raises:
        TypeError: If an argument has the wrong type, or a tensor is not dense and plain.
        ValueError: If the ranks' models differ, a tensor is on the meta device, or a table is
            sharded over only some of the ranks.
        OSError: If the files cannot be written.

    Example:
        >>> import tempfile, torch, rowsparse.torch as rst
        >>> table, new = rst.DynamicEmbedding(4), rst.DynamicEmbedding(4)
        >>> rows = table(torch.tensor([-7, 2**62]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rst.save_checkpoint(folder, table)
        ...     rst.load_checkpoint(folder, new)
        >>> torch.equal(new(torch.tensor([-7, 2**62])), rows)
        True
    """
    path = on_every_rank(lambda: checked_arguments(folder, model, optimizer))
    with_locks(stores_of(model.parameters()), _save, path, model, optimizer)


def checked_arguments(folder: Any, model: Any, optimizer: Any) -> Path:
    """Return the folder as a path, or raise if an argument has the wrong type."""
    check_model(model)
    if not isinstance(optimizer, MaybeOptimizer):
        raise TypeError(f"optimizer must be an Optimizer or None, not {type(optimizer).__name__}")
    return Path(folder)


def checked_contents(model: nn.Module, optimizer: MaybeOptimizer) -> list[StateEntry]:
    """Return a model's entries, plus a keyless one for each parameter only the optimizer has."""
    entries = contents_of(model)
    known = {id(x.value) for x in entries}
    given = [p for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]]
    entries += [
        StateEntry([], [f"parameter {k}"], p, None)
        for k, p in enumerate(given)
        if id(p) not in known
    ]
    for entry in entries:
        if not entry.keys and (store := store_of(entry.value)) and not store.ids_are_rows:
            raise ValueError(f"the optimizer's {entry.name} is a table that the model lacks")
        if getattr(entry.value, "is_meta", False):
            raise ValueError(f"{entry.title} is on the meta device; call shard or to_empty first")
        if any(rank_and_size(x) != rank_and_size() for x in entry.directory().placement.groups):
            raise ValueError(f"{entry.title} is sharded over only some of the ranks")
    return entries


def _has_rows(x: object, parameter: torch.Tensor) -> bool:
    """Return whether a value in an optimizer's state has a row for each of its parameter's."""
    return isinstance(x, torch.Tensor) and x.ndim > 0 and x.shape[:1] == parameter.shape[:1]


def _save(folder: Path, model: nn.Module, optimizer: MaybeOptimizer) -> None:
    entries = on_every_rank(lambda: checked_contents(model, optimizer))
    (rank, size), known = rank_and_size(), optimizer.state if optimizer else {}
    states: list[dict[str, Any]] = [
        known.get(x.value, {}) if torch.is_tensor(x.value) else {} for x in entries
    ]
    writers = [x.directory().placement.writers(size) for x in entries]
    # Where several ranks write parts of an entry, they must have the same kinds of state for it.
    layout = [
        (x.name, ranks, sorted(state) if len(ranks) > 1 else ())
        for x, state, ranks in zip(entries, states, writers, strict=True)
    ]
    for other, theirs in enumerate(from_every_rank(layout)):
        if theirs != layout:
            names = sorted({x[0] for x in (*layout, *theirs) if x not in layout or x not in theirs})
            raise ValueError(
                f"this rank and rank {other} differ in the model or its state: {names}"
            )
    tensors: dict[str, Written] = {}
    header: dict[str, Any] = {x: {} for x in ("names", "objects", "dynamic", "state", "outside")}
    for entry, state, ranks in zip(entries, states, writers, strict=True):
        if rank in ranks:
            _add(entry, state, tensors, header)
    if optimizer:
        groups = [{**group, "params": names_in(group, entries)} for group in optimizer.param_groups]
        header["optimizer"] = {"class": type(optimizer).__name__, "groups": groups}
    checkpoint_files.write(folder, tensors, header)


def names_in(group: dict[str, Any], entries: list[StateEntry]) -> list[str]:
    """Return the names of the entries that an optimizer's group of parameters holds."""
    held = set(map(id, group["params"]))
    return [x.name for x in entries if id(x.value) in held]


def _add(
    entry: StateEntry, state: dict[str, Any], tensors: dict[str, Written], header: dict[str, Any]
) -> None:
    """Add this rank's part of an entry and of its optimizer state to what will be written."""
    name, directory = entry.name, entry.directory()
    header["names"] |= dict.fromkeys(entry.names[: len(entry.keys)], name)
    if not isinstance(entry.value, torch.Tensor):
        header["objects"][name] = entry.value
        return
    arrays, notes = directory.listing()
    for kind, lines in arrays.items():
        tensors[f"{kind}.{name}"] = Written(torch.from_numpy(lines), range(len(lines)))
    if notes is not None:
        header["dynamic"][name] = notes
    own = Written(entry.own_rows(entry.value), directory.rows())
    if entry.keys:
        tensors[f"model.{name}"] = own
    else:
        header["outside"][name] = entry.value.shape
    if state:
        by_rows = [k for k, x in state.items() if _has_rows(x, entry.value)]
        header["state"][name] = by_rows, {k: x for k, x in state.items() if k not in by_rows}
        for k in by_rows:
            tensors[f"optimizer.{name}.{k}"] = own._replace(
                values=entry.own_rows(state[k].to_dense())
            )
