"""Loads a checkpoint into a model and its optimizers, after all of it has been checked."""

import os
import pickle
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rowsparse.backends.interrupts import Launch, complete_in_turn, without_ctrl_c
from rowsparse.exports import exported_from
from rowsparse.io.checkpoint_folder import StoredCheckpoint
from rowsparse.torch import internals
from rowsparse.torch.modules.directory import SavedTable
from rowsparse.torch.persistence import checkpoint_files
from rowsparse.torch.persistence.contents import StateEntry, checked_contents
from rowsparse.torch.persistence.header import header_of
from rowsparse.torch.persistence.load_optimizers import Match, OptimizerLoad, paired
from rowsparse.torch.persistence.optimizers import loading_into
from rowsparse.torch.persistence.save import Optimizers, checked_arguments
from rowsparse.torch.ranks.collectives import device_of, from_every_rank, on_every_rank
from rowsparse.torch.ranks.dtensors import is_dtensor
from rowsparse.torch.table.pieces import span_within
from rowsparse.torch.table.store import store_of, stores_of, with_locks

_TORCH_TABLES = nn.Embedding, nn.EmbeddingBag
_ADVICE = "; pass strict=False to load what both have"


@exported_from("rowsparse.torch")
class LoadedCheckpoint(NamedTuple):
    """The result of `load_checkpoint`.

    Attributes:
        extra: What was given to `save_checkpoint` as `extra`, with its tensors on the CPU.
        missing_keys: The names in the model's `state_dict` that the checkpoint lacks.
        unexpected_keys: The names in the saved model's `state_dict` that this model lacks.

    Example:
        See `save_checkpoint`.
    """

    extra: Any
    missing_keys: list[str]
    unexpected_keys: list[str]


@exported_from("rowsparse.torch")
def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> LoadedCheckpoint:
    """Load what `save_checkpoint` has saved. No code from the folder is run.

    This is a collective if there is a process group. The number of ranks may differ from that of
    the saved run, and so may which tables are sharded, stacked or in a folder. If another process
    is saving to the folder, this loads the old checkpoint or the new one, whole.

    Args:
        folder: The checkpoint's folder.
        model: The model, which may be in `DistributedDataParallel`, fully sharded or compiled.
        optimizer: Its optimizer or a list of several, as they were saved, or None to skip those.
        strict: Whether both sides must have the same parts. Otherwise what they both have is
            loaded, with its optimizer state, and a fixed table that is taller than the saved one
            keeps its further rows.

    Returns:
        A named tuple `(extra, missing_keys, unexpected_keys)`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If anything is missing, is damaged or does not fit, or if the model or an
            optimizer refuses its state. Nothing has changed then.
        OSError: If a table's folder lacks the room. Nothing has changed then.

    Example:
        See `save_checkpoint`.
    """
    with device_of(model):
        path, optimizers = on_every_rank(lambda: checked_arguments(folder, model, optimizer))
        return with_locks(stores_of(model.parameters()), _load, path, model, optimizers, strict)


@torch.no_grad()
def _load(
    folder: Path, model: nn.Module, optimizers: list[torch.optim.Optimizer], strict: bool
) -> LoadedCheckpoint:
    if len(set(from_every_rank((len(optimizers), bool(strict))))) > 1:
        raise ValueError("the ranks must agree on strict, and all or none give each optimizer")
    with ExitStack() as stack:
        stored = checkpoint_files.open_on_every_rank(folder, stack)
        loading = on_every_rank(partial(_CheckpointLoad, stored, model, optimizers, strict))
        on_every_rank(loading.read)
        on_every_rank(partial(without_ctrl_c, loading.rehearse))
        on_every_rank(loading.allocate)
        on_every_rank(partial(without_ctrl_c, loading.apply))
        return loading.result


class _CheckpointLoad:
    """Loads a checkpoint in stages, of which only the last one changes anything for good.

    The model's own parameters and buffers are filled in place, since a copy could be too large.
    That cannot be undone, so all that can fail comes first: checksums, allocation, and a rehearsal
    of the code that the model and the optimizers run when they are loaded.
    """

    def __init__(
        self,
        stored: StoredCheckpoint,
        model: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        strict: bool,
    ):
        self._tensors, self._header = stored.tensors, header_of(stored)
        self._model, self._optimizers, self._strict = model, optimizers, strict
        self._entries, names = checked_contents(model), self._header["names"]
        self._own = {id(x) for x in (*model.parameters(), *model.buffers())}
        tables = (x for x in model.modules() if isinstance(x, _TORCH_TABLES))
        self._table_weights = {id(internals.own_weight(x)) for x in tables}  # converted or not
        self._pairs: list[tuple[StateEntry, str]] = []  # with the name that each was saved under
        missing = []
        for entry in self._entries:
            if name := next(filter(None, map(names.get, entry.names)), None):
                self._check_entry(entry, name)
                self._pairs.append((entry, name))
            elif strict:
                raise ValueError(f"the checkpoint lacks {entry.title}{_ADVICE}")
            else:
                missing += _with_siblings(entry.keys, entry.directory().state_entries)
        used, unexpected = {name for _, name in self._pairs}, []
        for alias, name in names.items():
            if name not in used:
                siblings = self._header["tables"].get(name, {}).get("beside", ())
                unexpected += _with_siblings([alias], siblings)
        if strict and unexpected:
            others = sorted(set(names.values()) - used)
            raise ValueError(f"the checkpoint has {others}, which the model lacks{_ADVICE}")
        self.result = LoadedCheckpoint(self._header["extra"], missing, unexpected)
        saved_names = {entry.name: name for entry, name in self._pairs}
        saved = self._header["optimizers"]
        self._loads: list[OptimizerLoad] = paired(
            optimizers, saved, self._entries, saved_names, strict
        )

    def _saved_table(self, name: str) -> SavedTable:
        described = self._header["tables"].get(name, {})
        arrays = {
            kind: partial(checkpoint_files.pieces, self._tensors[x])
            for kind, x in described.get("arrays", {}).items()
        }
        return SavedTable(self._tensors[f"model.{name}"].rows, arrays, described.get("notes"))

    def _is_filled_in_place(self, entry: StateEntry, name: str) -> bool:
        """Return False for what `load_state_dict` must take, as a buffer that changes its shape."""
        x, saved = entry.value, self._tensors.get(f"model.{name}")
        if (isinstance(x, nn.Parameter) or is_dtensor(x)) and id(x) in self._own:
            return True
        return id(x) in self._own and x.is_contiguous() and bool(saved and saved.shape == x.shape)

    def _check_entry(self, entry: StateEntry, name: str) -> None:
        """Raise `ValueError` unless an entry can take what was saved under `name`."""
        x, directory, is_object = entry.value, entry.directory(), name in self._header["objects"]
        if not self._is_filled_in_place(entry, name):
            return
        if is_object:
            raise ValueError(f"{entry.title} is a tensor here, but not in the checkpoint")
        if x.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{entry.title} was made in inference mode, so load it in that mode")
        saved = self._tensors[f"model.{name}"].shape
        shape = (directory.check(self._saved_table(name), entry.title), *x.shape[1:])[: x.ndim]
        is_table = (store_of(x) or id(x) in self._table_weights) and not directory.array_names
        has_grown = is_table and saved and saved[1:] == shape[1:] and saved[0] < shape[0]
        if saved != shape and (self._strict or not has_grown):
            raise ValueError(
                f"{entry.title} needs the shape {shape}, but the checkpoint has {saved}"
                + _ADVICE * bool(has_grown)
            )

    @internals.without_subclass_hooks
    def read(self) -> None:
        """Check the bytes that will be filled in place, and read all others."""
        self._matches: dict[str, Match] = {}  # by the names of the entries that are filled in place
        self._other_values: dict[str, Any] = {}  # of the others, by their keys in the `state_dict`
        for entry, name in self._pairs:
            if name in self._header["objects"]:
                self._other_values |= dict.fromkeys(entry.keys, self._header["objects"][name])
            elif self._is_filled_in_place(entry, name):
                old, saved = entry.directory(), self._saved_table(name)
                rows, new = old.restored(saved, old.placement)
                rows = rows[span_within(rows, 0, saved.rows)]  # in case the table has grown
                read = checkpoint_files.rows_read(entry.value, rows)
                checkpoint_files.check(self._tensors[f"model.{name}"], read)
                self._matches[entry.name] = Match(entry, name, rows, new)
            else:
                value = checkpoint_files.read(self._tensors[f"model.{name}"])
                self._other_values |= dict.fromkeys(entry.keys, value)
        for load in self._loads:
            load.read(self._tensors, self._matches)

    def rehearse(self) -> None:
        """Load all but the tensors that are filled in place, and then put the old state back."""
        old = {
            k: _copy_of(x.value) for x, _ in self._pairs for k in x.keys if k in self._other_values
        }
        try:
            with loading_into(self._optimizers, undo=True):
                self._load_by_state_dicts({k: _copy_of(x) for k, x in self._other_values.items()})
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(
                f"the model or an optimizer refuses the checkpoint: {cause}"
            ) from error
        finally:
            with suppress(Exception):  # A module may refuse a state that it had before any load.
                self._load_model(old)

    @internals.without_subclass_hooks
    def allocate(self) -> None:
        """Allocate what the tables need, such as the rows for a dynamic table's keys."""
        self._steps: list[Launch] = []
        for entry, _, _, new in self._matches.values():
            self._steps += entry.directory().prepare_loading(entry.value, new)

    def apply(self) -> None:
        """Change the model and the optimizers."""
        internals.without_subclass_hooks(complete_in_turn)(self._steps)
        for match in self._matches.values():
            match.fill(match.entry.value, self._tensors[f"model.{match.name}"])
        with loading_into(self._optimizers, undo=False):
            self._load_by_state_dicts(self._other_values)

    def _load_by_state_dicts(self, values: dict[str, Any]) -> None:
        self._load_model(values)
        for load in self._loads:
            load.apply()

    def _load_model(self, values: dict[str, Any]) -> None:
        """Call `load_state_dict`, in which what is filled in place stands for itself."""
        entries = (x.entry for x in self._matches.values() if not x.entry.table)
        state = {key: x.value for x in entries for key in x.keys} | values
        self._model.load_state_dict(internals.with_module_versions(state, self._model), False)


def _copy_of(x: Any) -> Any:
    """Copy a value of a `state_dict`. `deepcopy` would take ten times as long on a vocabulary."""
    return x.detach().clone() if isinstance(x, torch.Tensor) else pickle.loads(pickle.dumps(x))


def _with_siblings(keys: Sequence[str], siblings: Sequence[str]) -> list[str]:
    """Return the keys of a weight, each followed by those that its table has beside it."""
    return [y for x in keys for y in (x, *(x.removesuffix("weight") + z for z in siblings))]
