"""Saves the state of a job. docs/checkpoints.md describes the format."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from rowsparse.exports import exported_from
from rowsparse.io.paths import local_path
from rowsparse.torch.modules.table_module import check_model
from rowsparse.torch.persistence import checkpoint_files, values
from rowsparse.torch.persistence.checkpoint_files import Written
from rowsparse.torch.persistence.contents import StateEntry, checked_contents, entries_by_parameter
from rowsparse.torch.persistence.optimizers import (
    OptimizerState,
    check_complete,
    checked_optimizers,
    class_names,
    state_of,
    tensors_in,
)
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.ranks.collectives import (
    device_of,
    from_every_rank,
    on_every_rank,
    rank_and_size,
)
from rowsparse.torch.ranks.dtensors import is_dtensor
from rowsparse.torch.table.store import store_of, stores_of, with_locks

Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


@exported_from("rowsparse.torch")
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> None:
    """Save a job's state, so that it loads under any number of ranks or none.

    This is a collective if there is a process group. Each rank writes its shares of the sharded
    tables and of each `DTensor`, piece by piece, and rank 0 all else. An earlier checkpoint in the
    folder is replaced whole, or not at all. Other files in the folder are left alone.

    Args:
        folder: The checkpoint's folder, which all ranks must share. It is made if need be.
        model: The model, which may be in `DistributedDataParallel`, fully sharded or compiled.
        optimizer: Its optimizer, or a list of several, if their state is to be saved too.
        extra: Plain values, arrays and tensors in any nesting, such as a scheduler's `state_dict`
            and the place in the data. On several ranks, rank 0's is saved.

    Raises:
        TypeError: If an argument has the wrong type, a tensor of the model is not dense and plain,
            or a value could not be loaded without running code.
        ValueError: If `folder` is a URL, the ranks' models differ, a tensor is on the meta device,
            a table is sharded over only some of the ranks, or some state would be left out.
        OSError: If the files cannot be written.

    Example:
        >>> import tempfile, torch, rowsparse.torch as rst
        >>> table, new = rst.DynamicEmbedding(4), rst.DynamicEmbedding(4)
        >>> rows = table(torch.tensor([-7, 2**62]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rst.save_checkpoint(folder, table, extra={"epoch": 3})
        ...     rst.load_checkpoint(folder, new).extra
        {'epoch': 3}
        >>> torch.equal(new(torch.tensor([-7, 2**62])), rows)
        True
    """
    with device_of(model):
        path, optimizers = on_every_rank(lambda: checked_arguments(folder, model, optimizer))
        with_locks(stores_of(model.parameters()), _save, path, model, optimizers, extra)


def checked_arguments(
    folder: Any, model: Any, optimizer: Any
) -> tuple[Path, list[torch.optim.Optimizer]]:
    """Return the folder as a path and the optimizers as a list, or raise if an argument is bad."""
    check_model(model)
    return local_path(folder), checked_optimizers(optimizer)


@torch.no_grad()
def _save(
    folder: Path, model: nn.Module, optimizers: list[torch.optim.Optimizer], extra: Any
) -> None:
    contents = on_every_rank(lambda: _Contents(model, optimizers, extra))
    for rank, theirs in enumerate(from_every_rank(contents.layout)):
        if differing := sorted({name for name, _ in contents.layout.items() ^ theirs.items()}):
            raise ValueError(
                f"this rank and rank {rank} differ in the model or its state: {differing}"
            )
    for name, (x, _) in contents.tensors.items():
        if is_dtensor(x):
            contents.tensors[name] = Written(dtensors.block_to_save(x))
    checkpoint_files.write(folder, contents.tensors, contents.header)


class _Contents:
    """What this rank contributes to a checkpoint.

    Attributes:
        tensors: Its parts of the tensors, by name.
        header: All else, as JSON. Only rank 0 has it.
        layout: What must be the same on all ranks, for their parts to fit together.
    """

    def __init__(self, model: nn.Module, optimizers: list[torch.optim.Optimizer], extra: Any):
        self._rank, self._size = rank_and_size()
        self.tensors: dict[str, Written] = {}
        self.layout: dict[str, object] = {"the number of optimizers": len(optimizers)}
        self._entries, states = checked_contents(model), [*map(state_of, optimizers)]
        check_complete(optimizers, states)
        self._rows = {x.name: x.directory().rows() for x in self._entries if self._writes(x)}
        objects = {x.name: x.value for x in self._entries if not isinstance(x.value, torch.Tensor)}
        tables = {x.name: self._add_entry(x) for x in self._entries}
        saved = [
            {"class": class_names(x)[-1], **self._add_optimizer(f"optimizer{k or ''}", state)}
            for k, (x, state) in enumerate(zip(optimizers, states, strict=True))
        ]
        parts = {
            "names": ("the names", {y: x.name for x in self._entries for y in x.names}),
            "tables": ("the notes of tables", {k: x for k, x in tables.items() if x}),
            "objects": ("model.state_dict()", objects),
            "optimizers": ("the state of the optimizers", saved),
            "extra": ("extra", extra),
        }
        self.header = {
            name: values.encoded(x, title, self._add_value)
            for name, (title, x) in (() if self._rank else parts.items())
        }

    def _writes(self, entry: StateEntry) -> bool:
        return self._rank in self._writers(entry)

    def _writers(self, entry: StateEntry) -> range:
        if not is_dtensor(entry.value):
            return entry.directory().placement.writers(self._size)
        if not entry.value.ndim:
            raise ValueError(f"{entry.title} is a DTensor of no dimensions; give it one")
        return range(self._size)

    def _add(self, name: str, entry: StateEntry, part: Written) -> str:
        while name in self.tensors:
            name += "'"
        self.tensors[name] = part
        x: Any = part.values
        if is_dtensor(x):
            self.layout[name] = x.dtype, x.shape, str(x.placements)
        elif len(self._writers(entry)) > 1:
            self.layout[name] = part.values.dtype, part.values.shape[1:]
        return name

    def _add_value(self, x: torch.Tensor) -> str:
        self.tensors[name := f"value:{len(self.tensors)}"] = Written(x)
        return name

    def _add_entry(self, entry: StateEntry) -> dict[str, Any] | None:
        """Add this rank's part of an entry, and return what the header says of it, if anything."""
        directory = entry.directory()
        self.layout[entry.name] = self._writers(entry)
        if not (isinstance(entry.value, torch.Tensor) and self._writes(entry)):
            return None
        own = Written(entry.own_rows(entry.value), self._rows[entry.name])
        self._add(f"model.{entry.name}", entry, own)
        arrays, notes = directory.listing()
        names = {
            kind: self._add(f"{kind}.{entry.name}", entry, Written(torch.from_numpy(x)))
            for kind, x in arrays.items()
        }
        found = {"arrays": names, "notes": notes, "beside": directory.state_entries}
        return found if any(found.values()) else None

    def _add_optimizer(self, prefix: str, state: OptimizerState) -> dict[str, Any]:
        """Add the state that has a row for each of its parameter's, and return the rest."""
        held, saved = entries_by_parameter(state.parameters(), self._entries), {}
        for p, own in state.states.items():
            by_rows = {k: x.to_dense() for k, x in own.items() if _has_rows(x, p)}
            others = {k: x for k, x in own.items() if k not in by_rows}
            _check_divided_alike(p, by_rows, others, held[p][0].title)
            for entry in filter(self._writes, held[p] if own else ()):
                rows, names = self._rows.get(entry.name), {}
                for k, x in by_rows.items():
                    part = Written(entry.own_rows(x), rows)
                    names[k] = self._add(f"{prefix}.{entry.name}.{k}", entry, part)
                saved[entry.name] = {"rows": names, "others": others}
        _check_unmoved([saved, state.loose, state.rest], held)
        return {
            "groups": [
                {**group, "params": [x.name for p in group["params"] for x in held[p]]}
                for group in state.groups
            ],
            "state": saved,
            "outside": {x.name: tuple(p.shape) for p, (x, *_) in held.items() if not x.keys},
            "loose": state.loose,
            "rest": state.rest,
        }


def _has_rows(x: object, parameter: torch.Tensor) -> bool:
    """Return whether a value in an optimizer's state has a row for each of its parameter's."""
    return isinstance(x, torch.Tensor) and x.ndim > 0 and x.shape[:1] == parameter.shape[:1]


def _check_divided_alike(p: torch.Tensor, by_rows: object, others: object, title: str) -> None:
    """Raise unless a parameter's state is the same on all ranks, or is divided along with it."""
    are_alike = all(is_dtensor(x) == is_dtensor(p) for x in tensors_in(by_rows))
    if not are_alike or any(
        is_dtensor(x) or (is_dtensor(p) and x.ndim) for x in tensors_in(others)
    ):
        raise ValueError(
            f"the optimizer has state for {title} that is not divided as that parameter is, so it "
            "could not be loaded on other ranks; save it with torch.distributed.checkpoint"
        )
    for x in tensors_in(by_rows) if is_dtensor(p) else ():
        dtensors.check_alignment(p, x.shape, f"the optimizer's state for {title}")


def _check_unmoved(state: object, held: dict[torch.Tensor, list[StateEntry]]) -> None:
    """Raise if state that is saved as it is belongs to a table whose rows move on loading."""
    shapes = {x.shape for x in tensors_in(state)}
    for p, (entry, *_) in held.items():
        if (store := store_of(p)) and not store.ids_are_rows and p.shape in shapes:
            raise ValueError(
                f"the optimizer has rows for {entry.title} elsewhere than in state[weight][name], "
                "so they could not follow that table's rows to other places"
            )
