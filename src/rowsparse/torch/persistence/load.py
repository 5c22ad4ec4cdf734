"""Loads a checkpoint into a model and its optimizer, after all of it has been checked."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rowsparse.backends.interrupts import Launch, complete_in_turn, without_ctrl_c
from rowsparse.dtypes import as_dtype
from rowsparse.exports import exported_from
from rowsparse.torch import internals
from rowsparse.torch.modules.directory import SavedTable
from rowsparse.torch.optim import base
from rowsparse.torch.optim.state import step_tensor
from rowsparse.torch.persistence.checkpoint_files import CheckpointReader
from rowsparse.torch.persistence.contents import StateEntry
from rowsparse.torch.persistence.save import (
    MaybeOptimizer,
    checked_arguments,
    checked_contents,
    names_in,
)
from rowsparse.torch.ranks.collectives import from_every_rank, on_every_rank
from rowsparse.torch.table.memory import zeros_beside
from rowsparse.torch.table.pieces import Pieces, RowNumbers
from rowsparse.torch.table.store import store_of, stores_of, with_locks


@exported_from("rowsparse.torch")
def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: MaybeOptimizer = None
) -> None:
    """Load what `save_checkpoint` has saved into a newly built model and optimizer.

    This is a collective if there is a process group. The number of ranks may differ from that of
    the saved run, and so may which tables are sharded, stacked or in a folder. Like any checkpoint
    of `torch.distributed.checkpoint`, it holds pickles, so load only what you trust.

    Args:
        folder: The checkpoint's folder.
        model: The model, which may be wrapped in `DistributedDataParallel` or compiled.
        optimizer: Its optimizer, of the class and groups that were saved, or None to skip that.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If anything is missing, is damaged or does not fit. Nothing has changed then.
        OSError: If a table's folder lacks the room. Nothing has changed then.

    Example:
        See `save_checkpoint`.
    """
    path = on_every_rank(lambda: checked_arguments(folder, model, optimizer))
    with_locks(stores_of(model.parameters()), _load, path, model, optimizer)


@torch.no_grad()
def _load(folder: Path, model: nn.Module, optimizer: MaybeOptimizer) -> None:
    loading = on_every_rank(partial(_CheckpointLoad, folder, model, optimizer))
    if len(set(from_every_rank((loading.identity, optimizer is None)))) > 1:
        raise ValueError("all ranks must load one checkpoint, and all or none give an optimizer")
    on_every_rank(loading.prepare)
    on_every_rank(partial(without_ctrl_c, loading.apply))


class _CheckpointLoad:
    """Loads a checkpoint in stages: the constructor checks, `prepare` reads, `apply` changes."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: MaybeOptimizer):
        self._reader, self._model, self._optimizer = CheckpointReader(folder), model, optimizer
        self._header, self._entries = self._reader.header, checked_contents(model, optimizer)
        self.identity = self._reader.identity
        self._arrays: dict[str, dict[str, Pieces]] = defaultdict(dict)  # by table, then by name
        for key in self._reader.tensors:
            kind, _, name = key.partition(".")
            if kind not in ("model", "optimizer"):
                self._arrays[name][kind] = partial(self._reader.pieces, key)
        self._saved_names = {x.name: self._checked_name(x) for x in self._entries}
        if others := set(self._header["names"].values()) - set(self._saved_names.values()):
            raise ValueError(f"the checkpoint has {sorted(others)}, which the model lacks")
        if optimizer:
            self._check_optimizer(optimizer)
        self._reader.verify(
            x for x in self._reader.tensors if optimizer or not x.startswith("optimizer.")
        )

    def _saved_table(self, name: str, shape: Sequence[int]) -> SavedTable:
        """Return what the checkpoint has beside the rows of a tensor of this shape."""
        rows = shape[0] if shape else 1
        return SavedTable(rows, self._arrays[name], self._header["dynamic"].get(name))

    def _checked_name(self, entry: StateEntry) -> str:
        """Return the name that an entry was saved under, or raise if it is missing or differs."""
        if not entry.keys:  # The optimizer has this parameter, and the model does not.
            if (saved := self._header["outside"].get(entry.name)) not in (None, entry.value.shape):
                raise ValueError(f"the optimizer's {entry.name} must have the shape {tuple(saved)}")
            return entry.name
        if not (name := next(filter(None, map(self._header["names"].get, entry.names)), "")):
            raise ValueError(f"the checkpoint lacks {entry.title}")
        is_object = name in self._header["objects"] or name.endswith("_extra_state")
        saved = () if is_object else tuple(self._reader.tensors[f"model.{name}"].size)
        height = entry.directory().check(self._saved_table(name, saved), entry.title)
        shape = () if is_object else (height, *entry.value.shape[1:])[: entry.value.ndim]
        if saved != shape:
            raise ValueError(
                f"{entry.title} needs the shape {shape}, but the checkpoint has {saved}"
            )
        return name

    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not (saved := self._header.get("optimizer")):
            raise ValueError("the checkpoint was saved without an optimizer")
        if saved["class"] != type(optimizer).__name__:
            raise ValueError(
                f"the optimizer must be {saved['class']}, not {type(optimizer).__name__}"
            )
        ours = [
            {self._saved_names[x] for x in names_in(g, self._entries)}
            for g in optimizer.param_groups
        ]
        if ours != (theirs := [set(group["params"]) for group in saved["groups"]]):
            differing = sorted({x for a, b in zip(ours, theirs, strict=False) for x in a ^ b})
            raise ValueError(
                f"the optimizer's {len(ours)} groups of parameters do not match the checkpoint's "
                f"{len(theirs)}; they differ in {differing}"
            )

    @internals.without_subclass_hooks
    def prepare(self) -> None:
        """Read the keys and the optimizer's state, and allocate the rows of dynamic tables."""
        self._steps: list[Launch] = []
        self._rows: dict[
            str, RowNumbers
        ] = {}  # for each entry, the saved rows that this rank takes
        self._states: dict[torch.Tensor, dict[str, Any]] = {}
        firsts: dict[int, StateEntry] = {}
        for entry in self._entries:
            name, old = self._saved_names[entry.name], entry.directory()
            stored = self._reader.tensors.get(f"model.{name}")
            shape = stored.size if stored else getattr(entry.value, "shape", ())
            self._rows[entry.name], new = old.restored(
                self._saved_table(name, shape), old.placement
            )
            self._steps += old.prepare_loading(entry.value, new)
            if self._optimizer:
                self._read_state(entry, firsts.setdefault(id(entry.value), entry))

    def _read_state(self, entry: StateEntry, first: StateEntry) -> None:
        """Read an entry's optimizer state. `first` is the first entry that has its parameter."""
        name, p = self._saved_names[entry.name], entry.value
        saved, of_first = (
            self._header["state"].get(self._saved_names[x.name]) for x in (entry, first)
        )
        if entry is not first and repr(saved) != repr(of_first):
            raise ValueError(
                f"the optimizer has taken other steps on {entry.title} than on {first.title}, so "
                "they cannot share a stack; build the collection with stack=False"
            )
        if not saved:
            return
        state, rows = self._states.setdefault(p, dict(saved[1])), self._rows[entry.name]
        for key in saved[0]:
            stored = self._reader.tensors[f"optimizer.{name}.{key}"]
            of_other_tables = len(p) - len(entry.own_rows(p))  # in a stack
            height = of_other_tables + entry.directory().reserved + len(rows)
            shape, dtype = (height, *stored.size[1:]), stored.properties.dtype
            if key not in state:
                state[key] = (
                    zeros_beside(p, shape, as_dtype(dtype))
                    if store_of(p)
                    else p.new_empty(shape, dtype=dtype)
                )
            self._fill(entry, state[key], f"optimizer.{name}.{key}")

    def _fill(self, entry: StateEntry, x: torch.Tensor, name: str) -> None:
        out, reserved = entry.own_rows(x), entry.directory().reserved
        self._reader.fill(out[reserved:] if reserved else out, name, self._rows[entry.name])

    def apply(self) -> None:
        """Fill the parameters in place, and load everything else through `load_state_dict`."""
        internals.without_subclass_hooks(complete_in_turn)(self._steps)
        others: dict[str, Any] = {}
        for entry in self._entries:
            if (name := self._saved_names[entry.name]) in self._header["objects"]:
                others |= dict.fromkeys(entry.keys, self._header["objects"][name])
            elif entry.keys and isinstance(entry.value, nn.Parameter):
                self._fill(entry, entry.value, f"model.{name}")
                others |= dict.fromkeys(() if entry.table else entry.keys, entry.value)
            elif entry.keys:
                others |= dict.fromkeys(entry.keys, self._reader.read(f"model.{name}"))
        self._model.load_state_dict(
            internals.with_module_versions(others, self._model), strict=False
        )
        if self._optimizer:
            self._load_optimizer(self._optimizer)

    def _load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        numbers, groups = iter(range(len(parameters))), []
        for ours, saved in zip(
            optimizer.param_groups, self._header["optimizer"]["groups"], strict=True
        ):
            options = {k: x for k, x in saved.items() if k != "param_names"}
            groups.append({**options, "params": [next(numbers) for _ in ours["params"]]})
        if not isinstance(optimizer, base.Optimizer):
            state = {k: self._states[p] for k, p in enumerate(parameters) if p in self._states}
            return optimizer.load_state_dict({"state": state, "param_groups": groups})
        # The state is assigned directly, since `load_state_dict` would copy it.
        optimizer.load_state_dict({"state": {}, "param_groups": groups})
        for p, own in self._states.items():
            optimizer.state[p] = {**own, "step": step_tensor(int(own.get("step", 1)))}
