"""Finds the saved state for each of an optimizer's parameters, and reads this rank's rows of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rowsparse.dtypes import as_dtype
from rowsparse.io.stored_tensors import StoredTensor
from rowsparse.torch.modules.directory import Directory
from rowsparse.torch.optim import base
from rowsparse.torch.persistence import checkpoint_files
from rowsparse.torch.persistence.contents import StateEntry, entries_by_parameter
from rowsparse.torch.persistence.optimizers import class_names, state_of, with_wrapped
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.table.memory import zeros_beside
from rowsparse.torch.table.pieces import RowNumbers
from rowsparse.torch.table.store import store_of

_OF_PARAMETERS = "params", "param_names"  # the entries of a group that are no options
_WITHOUT_ZERO_STATE = torch.optim.LBFGS, torch.optim.Rprop  # for which zeros are no fresh start


class Match(NamedTuple):
    """An entry of the model, with what it takes from the checkpoint."""

    entry: StateEntry
    name: str  # under which it was saved
    rows: RowNumbers  # the saved rows that this rank takes
    directory: Directory  # that the entry has once it is loaded

    def fill(self, x: torch.Tensor, stored: StoredTensor) -> None:
        """Fill the entry's rows in its parameter `x`, or in the optimizer's state for that."""
        out, reserved = self.entry.own_rows(x), self.directory.reserved
        checkpoint_files.fill(out[reserved:] if reserved else out, stored, self.rows)


class OptimizerLoad:
    """Loads one optimizer: `take` checks the saved state, `read` reads it, and `apply` gives it."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, entries: list[StateEntry], names: Mapping[str, str]
    ):
        self._optimizer, self._present = optimizer, state_of(optimizer)
        self._held = entries_by_parameter(self._present.parameters(), entries)
        outside = {x.name: x.name for held in self._held.values() for x in held if not x.keys}
        self._names = {**names, **outside}  # under which the entries were saved
        self._groups = [
            {
                self._names[x.name]
                for p in group["params"]
                for x in self._held[p]
                if x.name in self._names
            }
            for group in self._present.groups
        ]

    def suitability(self, saved: Mapping[str, Any]) -> tuple[bool, bool, int]:
        """Return a key by which the saved optimizer that is most like this one is the greatest."""
        shared = len(_names_in(saved) & set().union(*self._groups))
        return shared > 0, saved["class"] in class_names(self._optimizer), shared

    def take(self, saved: Mapping[str, Any], strict: bool) -> None:
        """Choose a saved optimizer, or raise `ValueError` if it does not fit."""
        self._saved, names = saved, class_names(self._optimizer)
        if saved["class"] not in names:
            raise ValueError(f"the optimizer must be {saved['class']}, not {names[-1]}")
        rest = self._present.rest.keys()
        if strict and saved["rest"] is not None and (lone := sorted(saved["rest"].keys() ^ rest)):
            raise ValueError(f"only one of the optimizer and the saved one has the state {lone}")
        ours, theirs = self._groups, [set(group["params"]) for group in saved["groups"]]
        if strict and ours != theirs:
            differing = {x for a, b in zip(ours, theirs, strict=False) for x in a ^ b}
            raise ValueError(
                f"the optimizer's {len(ours)} groups of parameters do not match the checkpoint's "
                f"{len(theirs)}; they differ in {sorted(differing)}"
            )
        for p, (entry, *_) in self._held.items():
            if (shape := tuple(saved["outside"].get(entry.name, p.shape))) != p.shape:
                raise ValueError(f"the optimizer's {entry.name} must have the shape {shape}")
        self._options = []
        for k, own in enumerate(ours):  # A group that draws on several keeps its own options.
            found = [k] if strict else [j for j, x in enumerate(theirs) if own & x]
            options = saved["groups"][found[0]] if len(found) == 1 else {}
            self._options.append({x: y for x, y in options.items() if x not in _OF_PARAMETERS})

    def read(self, tensors: Mapping[str, StoredTensor], matches: Mapping[str, Match]) -> None:
        """Read the state of each parameter that the saved optimizer has too."""
        self._states: dict[torch.Tensor, dict[str, Any]] = {}
        known = _names_in(self._saved)
        for p, held in self._held.items():
            found = [
                matches.get(x.name) or Match(x, x.name, x.directory().rows(), x.directory())
                for x in held
                if self._names.get(x.name) in known
            ]
            if found:
                self._states[p] = self._read_state(p, found, tensors)

    def _read_state(
        self, p: torch.Tensor, found: list[Match], tensors: Mapping[str, StoredTensor]
    ) -> dict[str, Any]:
        """Return the state of a parameter, which has several entries if it is a stack."""
        saved = [self._saved["state"].get(x.name, {"rows": {}, "others": {}}) for x in found]
        kinds = [repr((sorted(map(str, x["rows"])), x["others"])) for x in saved]
        for match, kind in zip(found, kinds, strict=True):
            if kind != kinds[0]:
                raise ValueError(
                    f"the optimizer has taken other steps on {match.entry.title} than on "
                    f"{found[0].entry.title}, so they cannot share a stack; build the collection "
                    "with stack=False"
                )
        # In format 1 a stack's tables share one count of steps, which PyTorch raises in place.
        state = {k: x.clone() if torch.is_tensor(x) else x for k, x in saved[0]["others"].items()}
        directory = found[0].directory
        filled = directory.reserved + sum(len(x.rows) for x in found)
        has_further_rows = directory.height and p.ndim and filled < len(p)
        if has_further_rows and isinstance(self._optimizer, _WITHOUT_ZERO_STATE):
            raise ValueError(
                f"the state of {type(self._optimizer).__name__} cannot be extended to the further "
                f"rows of {found[0].entry.title}; load the model without the optimizer"
            )
        for key, name in saved[0]["rows"].items():
            shape = filled if directory.height is None else len(p), *tensors[name].shape[1:]
            state[key] = x = _zeros_for(p, shape, checkpoint_files.type_of(tensors[name]))
            if filled < len(x):
                self._give_further_rows(p, key, x)
            for match, own in zip(found, saved, strict=True):
                match.fill(x, tensors[own["rows"][key]])
        return state

    def _give_further_rows(self, p: torch.Tensor, key: str, x: torch.Tensor) -> None:
        """Give the rows that the checkpoint lacks their present state, or else the initial one."""
        present = self._present.states.get(p, {}).get(key)
        if isinstance(present, torch.Tensor) and present.shape == x.shape:
            x.copy_(present.to_dense())
            return
        for optimizer in with_wrapped(self._optimizer):
            if isinstance(optimizer, base.Optimizer) and (start := optimizer._initial_state(p)):
                x.fill_(start)

    def apply(self) -> None:
        """Load the optimizer. What the checkpoint lacks stays as it is at this moment."""
        now = state_of(self._optimizer)
        states = {p: dict(x) for p, x in (now.states | self._states).items() if x}
        groups = [x | y for x, y in zip(now.groups, self._options, strict=True)]
        loose, rest = self._saved["loose"], now.rest | (self._saved["rest"] or {})
        now._replace(groups=groups, states=states, loose=loose, rest=rest).load_into(
            self._optimizer
        )


def _names_in(saved: Mapping[str, Any]) -> set[str]:
    return {name for group in saved["groups"] for name in group["params"]}


def _zeros_for(p: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtensors.is_dtensor(p):
        return dtensors.zeros_like(p, shape, dtype)
    if store_of(p):
        return zeros_beside(p, shape, as_dtype(dtype))
    return torch.zeros(shape, dtype=dtype, device=p.device)


def _with_its_like(chosen: Mapping[str, Any], saved: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Add to a saved optimizer the further parameters of the others of its class."""
    joined = dict(chosen)
    for other in saved:
        if other["class"] == chosen["class"] and not _names_in(other) & _names_in(joined):
            joined["groups"] = [*joined["groups"], *other["groups"]]
            joined |= {key: joined[key] | other[key] for key in ("state", "outside")}
    return joined


def paired(
    optimizers: Sequence[torch.optim.Optimizer],
    saved: Sequence[Mapping[str, Any]],
    entries: list[StateEntry],
    names: Mapping[str, str],
    strict: bool,
) -> list[OptimizerLoad]:
    """Pair the optimizers with saved ones: in order if `strict`, and else by their parameters.

    Args:
        optimizers: Those to load.
        saved: What the checkpoint's header has for each of its own.
        entries: Those of the model.
        names: The name under which each entry was saved, if it was.
        strict: The argument of `load_checkpoint`.

    Raises:
        ValueError: If they do not fit.
    """
    if strict and optimizers and len(optimizers) != len(saved):
        had = f"with {len(saved)}, and not {len(optimizers)}" if saved else "without an optimizer"
        raise ValueError(f"the optimizers do not fit: the checkpoint was saved {had}")
    loads = []
    for k, optimizer in enumerate(optimizers if saved else ()):
        load = OptimizerLoad(optimizer, entries, names)
        chosen = saved[k] if strict else max([*saved[k : k + 1], *saved], key=load.suitability)
        if strict or load.suitability(chosen)[0]:
            load.take(chosen if strict else _with_its_like(chosen, saved), strict)
            loads.append(load)
    return loads
