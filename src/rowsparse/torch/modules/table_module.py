"""The base classes of our modules, which define how those are pickled and how they look rows up."""

import os
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch
from torch import nn

from rowsparse import old_pickles
from rowsparse.io.paths import local_path
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import accumulator_of_table
from rowsparse.torch.diagnosis import causes
from rowsparse.torch.diagnosis.warning import DenseStepWarning, warn
from rowsparse.torch.lookup import router
from rowsparse.torch.lookup.description import ROWS, Table, describe
from rowsparse.torch.modules.directory import Directory
from rowsparse.torch.modules.members import CALL_ATTRIBUTES, Members
from rowsparse.torch.ranks import fsdp
from rowsparse.torch.ranks.collectives import Group
from rowsparse.torch.ranks.dtensors import is_dtensor
from rowsparse.torch.ranks.placement import UNSHARDED, Placement, ShardedPlacement
from rowsparse.torch.table import share
from rowsparse.torch.table.memory import copy_of, folder_of, use_huge_pages
from rowsparse.torch.table.store import Store, store_for, store_of

Folder: TypeAlias = str | os.PathLike[str] | None

PICKLE_VERSION, VERSION_KEY = 2, "_rowsparse_version"  # A pickle without one has version 1.

_OPTIONS = frozenset(
    ["mode", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "include_last_offset"]
)


def check_model(model: object) -> None:
    """Raise `TypeError` unless the argument `model` of a public function is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def checked_folder(folder: Any) -> str | None:
    """Return the option `folder` as an absolute path, so that `os.chdir` does not affect it."""
    if folder is not None and not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path or None, not {folder!r}")
    return None if folder is None else os.path.abspath(local_path(folder))


class VersionedModule(internals.ModuleWithState):
    """A module whose pickle has a version, and holds only plain values, tensors and modules."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**self._pickled(dict(state)), VERSION_KEY: PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop(VERSION_KEY, 1)) > PICKLE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was pickled by a later release of rowsparse, in "
                f"version {version}; this release reads up to version {PICKLE_VERSION}"
            )
        if version == 1:  # or the state is from a subclass that has its own `__getstate__`
            state = self._upgraded(internals.without_state_hooks(state, [old_pickles.hook]))
        super().__setstate__(self._unpickled(state))  # type: ignore[no-untyped-call]
        self._register()

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes with a plain description in place of each object of ours."""
        return attributes

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes to restore, given the state that `_pickled` returned."""
        return state

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return what `_pickled` would give today, for the attributes in a pickle of version 1."""
        return state

    def _register(self) -> None:
        """Set up a module that has just been built, converted or unpickled."""


class TableModule(VersionedModule):
    """The base class of the modules that look rows up in one table.

    It needs no attributes beyond those of `nn.Embedding` and `nn.EmbeddingBag`, so `convert` can
    turn those modules into its subclasses by changing only their class. A subclass says in
    `_table_kind` how lookups treat it, adds its parts to the store in `_equip`, and tells in
    `_directory` how it is saved, sharded and published.
    """

    weight: torch.Tensor
    max_norm: float | None
    _input_form = ROWS  # whether a call gives single ids or bags of them
    _lookup_description: str | None = None  # cached, unless an option can change unseen
    _placement: Placement = UNSHARDED
    _folder: str | None = None  # the folder whose files hold the rows, if any

    def _register(self) -> None:
        internals.check_modules()
        if isinstance(self._placement, dict):  # as it is pickled
            self._placement = self._new_placement(self._placement["group"])
        self._remember_description()
        self._after_conversion()
        if (weight := internals.own_weight(self)) is not None and store_of(weight):
            use_huge_pages(weight)

    @internals.without_subclass_hooks
    def _after_conversion(self) -> None:
        weight = internals.own_weight(self)
        if (
            "_lookup_description" in vars(self)
            and weight is not None
            and not hasattr(weight, fsdp.GATHERED)
            and (store := store_for(weight))
        ):
            self._equip(weight, store)
            store.note_new_memory(weight)
            accumulator_of_table(weight)
            store.is_indexed_only = False
            if store.stays_watched or (weight.requires_grad and weight.numel() > causes.SMALL):
                store.watch_uses(weight)  # so that the warning can name the line of a dense use

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter as PyTorch does. A new weight becomes this table's."""
        if name == "weight" and param is not None and fsdp.is_calling():
            self._yield_to_fsdp(param)
        super().register_parameter(name, param)
        self._after_conversion()

    def _yield_to_fsdp(self, new: torch.Tensor) -> None:
        """Let PyTorch look up a weight that FSDP divides and gathers, or raise if it cannot."""
        old = internals.own_weight(self)
        if not is_dtensor(new):
            vars(new)[fsdp.GATHERED] = True
        elif old is not None and not fsdp.has_taken(old):
            directory = self._directory(len(old))
            is_usual = not (directory.array_names or self._placement.groups or self._folder)
            is_stack = bool(getattr(self, "_sections", None))
            if not is_usual or is_stack or self.max_norm is not None:
                raise ValueError(
                    "fully_shard cannot take over a table that is sharded, dynamic, stacked, in a "
                    f"folder or limited by max_norm; {fsdp.TWO_STEPS}"
                )
            if new.requires_grad and new.numel() > causes.SMALL:
                message = (
                    f"fully_shard has taken over a table of shape {tuple(new.shape)}, so its steps "
                    f"are dense. Unless it is tied to another layer, {fsdp.TWO_STEPS}"
                )
                warn(message, DenseStepWarning)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS and "_lookup_description" in vars(self):
            self._remember_description()
        elif name in CALL_ATTRIBUTES:
            Members.epoch = object()

    def _remember_description(self) -> None:
        """Cache the description, unless an option is a tensor or property and can change unseen."""
        attributes = vars(self)
        is_fixed = all(
            name in attributes and not isinstance(attributes[name], torch.Tensor)
            for name in _OPTIONS
            if hasattr(self, name)
        )
        attributes["_lookup_description"] = self._describe() if is_fixed else None
        Members.epoch = object()

    def _describe(self) -> str:
        options = {name: getattr(self, name) for name in _OPTIONS if hasattr(self, name)}
        if self._input_form == ROWS:  # A user's subclass may mean something else by these.
            options |= {"mode": None, "include_last_offset": False}
        else:
            options["mode"] = str(options.get("mode"))
        return describe(self._input_form, [Table(**options, **self._table_kind())])

    def _table_kind(self) -> dict[str, Any]:
        """Return those fields of the table's description that are not options."""
        return self._placement.described()

    def _new_placement(self, group: Group) -> ShardedPlacement:
        """Return the placement that this kind of table has when it is spread over `group`."""
        raise NotImplementedError

    def _directory(self, own_height: int) -> Directory:
        """Return the table's directory, given the number of rows that it has on this rank."""
        return Directory(self, self._placement, own_height)

    def _parameter_and_rows(self, name: str) -> tuple[torch.Tensor | None, slice | None]:
        """Return the parameter (None if computed), and the table's slice of it (None if all)."""
        return internals.own_weight(self), None

    def _device_when_served(self) -> torch.device:
        """Return the device on which `serve` is to give the table its rows."""
        device = self.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        """Attach to the weight's store what this kind of table needs, such as its placement."""
        if isinstance(self._placement, ShardedPlacement):
            share.mark(weight, self._placement)
        if self._folder and weight.numel() and folder_of(weight) != self._folder:
            store.flush()  # This is a copy of a table, or a weight that was assigned.
            weight.data = copy_of(weight, self._folder)

    def _converter(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        if not self._folder or (weight := internals.own_weight(self)) is None:
            return convert
        converted = convert(probe := torch.zeros(1, dtype=weight.dtype, device=weight.device))
        if converted.device.type not in ("cpu", "meta") or converted.is_shared():  # type: ignore[no-untyped-call]
            raise ValueError("a table in a folder stays on the CPU, and in its own files")
        if converted is probe:
            return convert
        return lambda x: copy_of(x, self._folder, convert) if x is weight else convert(x)

    def _look_up(self, input: Any, offsets: Any = None, weights: Any = None) -> torch.Tensor:
        description = self._lookup_description or self._describe()
        return router.look_up(description, (self,), input, offsets, weights)

    # The methods of `router.ParameterHolder`

    def _table(self) -> torch.Tensor:
        """Return the weight, which under a parametrization is computed."""
        table = internals.own_weight(self)
        return self.weight if table is None else table

    def _store_of_weight(self, weight: torch.Tensor) -> Store | None:
        if (store := store_of(weight)) is None and (store := store_for(weight)):
            self._equip(weight, store)
        return store

    def _check_plain(self, weight: torch.Tensor) -> None:
        pass

    def train(self, mode: bool = True) -> Self:
        """Set the training mode as PyTorch does. Eval mode brings rows in memory up to date."""
        if (
            not mode
            and (weight := internals.own_weight(self)) is not None
            and (store := store_of(weight))
        ):
            if not self._folder:  # There a flush would write the whole file.
                store.flush_for_user(causes.EVAL)
            if not (store.followers or store.rules):  # Then the weight needs no hook.
                store.keep_watching(weight, False)
        return super().train(mode)

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        attributes.pop("_lookup_description", None)
        for group in self._placement.groups:
            attributes["_placement"] = {"group": group}
            attributes.pop("local_rows", None)
        return attributes
