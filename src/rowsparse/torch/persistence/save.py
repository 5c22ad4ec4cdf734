"""Saves a model and its optimizer. docs/distributed.md describes the format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rowsparse.exports import exported_from
from rowsparse.torch.persistence import checkpoint_files
from rowsparse.torch.persistence.checkpoint_files import Written
from rowsparse.torch.persistence.contents import StateEntry, contents_of
from rowsparse.torch.ranks.collectives import from_every_rank, on_every_rank, rank_and_size
from rowsparse.torch.table.saved_keys import records_of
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
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(optimizer, MaybeOptimizer):
        raise TypeError(f"optimizer must be an Optimizer or None, not {type(optimizer).__name__}")
    return Path(folder)


def checked_contents(model: nn.Module, optimizer: MaybeOptimizer = None) -> list[StateEntry]:
    """Return a model's entries, and one with no keys for each other parameter of the optimizer."""
    entries = contents_of(model)
    known = {id(x.value) for x in entries}
    given = [p for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]]
    entries += [
        StateEntry([], [f"parameter {k}"], p, None)
        for k, p in enumerate(given)
        if id(p) not in known
    ]
    for entry in entries:
        if not entry.keys and (store := store_of(entry.value)) and (store.index or store.placement):
            raise ValueError(f"the optimizer's {entry.name} is a table that the model lacks")
        if getattr(entry.value, "is_meta", False):
            raise ValueError(f"{entry.title} is on the meta device; call shard or to_empty first")
        if (placement := placement_of(entry)) and placement.share != rank_and_size():
            raise ValueError(f"{entry.title} is sharded over only some of the ranks")
    return entries


def placement_of(entry: StateEntry) -> Any:
    """Return the placement of an entry that is a sharded table, or else None."""
    return entry.table.module._placement if entry.table else None


def has_rows(x: object, parameter: torch.Tensor) -> bool:
    """Return whether a value in an optimizer's state has a row for each of its parameter's."""
    return isinstance(x, torch.Tensor) and x.ndim > 0 and x.shape[:1] == parameter.shape[:1]


def _save(folder: Path, model: nn.Module, optimizer: MaybeOptimizer) -> None:
    entries = on_every_rank(lambda: checked_contents(model, optimizer))
    states = optimizer.state if optimizer else {}
    layout = [
        (x.name, bool(placement_of(x)), sorted(states.get(x.value, ())) if placement_of(x) else ())
        for x in entries
    ]
    for rank, theirs in enumerate(from_every_rank(layout)):
        if theirs != layout:
            names = sorted({x[0] for x in (*layout, *theirs) if x not in layout or x not in theirs})
            raise ValueError(f"this rank and rank {rank} differ in the model or its state: {names}")
    tensors: dict[str, Written] = {}
    header: dict[str, Any] = {x: {} for x in ("names", "objects", "dynamic", "state", "outside")}
    for entry in entries:
        if placement_of(entry) or not rank_and_size()[0]:
            _add(
                entry,
                states.get(entry.value, {}) if torch.is_tensor(entry.value) else {},
                tensors,
                header,
            )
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
    name, placement = entry.name, placement_of(entry)
    header["names"] |= dict.fromkeys(entry.names[: len(entry.keys)], name)
    if not isinstance(entry.value, torch.Tensor):
        header["objects"][name] = entry.value
        return
    own = Written.whole(entry.own_rows(entry.value))
    if entry.table and entry.table.is_dynamic:
        used, records = records_of(entry.table.module._key_index)
        counts = len(records.keys), len(records.candidates)
        all_counts, rank = (
            (from_every_rank(counts), placement.share[0]) if placement else ([counts], 0)
        )
        for kind, lines, sizes in zip(
            ("keys", "candidates"), records[:2], zip(*all_counts, strict=True), strict=True
        ):
            tensors[f"{kind}.{name}"] = Written(
                torch.from_numpy(lines), range(len(lines)), sum(sizes[:rank]), sum(sizes)
            )
        own = tensors[f"keys.{name}"]._replace(values=own.values, rows=used)
        header["dynamic"][name] = {
            "lookups": records.lookups,
            "capacity": entry.table.module.capacity,
        }
    elif placement:
        own = own._replace(first=placement.rows.start, height=placement.height)
    if entry.keys:
        tensors[f"model.{name}"] = own
    else:
        header["outside"][name] = entry.value.shape
    if state:
        by_rows = [k for k, x in state.items() if has_rows(x, entry.value)]
        header["state"][name] = by_rows, {k: x for k, x in state.items() if k not in by_rows}
        for k in by_rows:
            tensors[f"optimizer.{name}.{k}"] = own._replace(
                values=entry.own_rows(state[k].to_dense())
            )
