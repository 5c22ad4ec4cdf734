"""Which tables owe their rows some steps, and who may read a table unseen.

The link between a module and an optimizer is kept here, by parameter, so that neither is copied
or pickled with it.
"""

import gc
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.types import Array
from rowsparse.backends import backend, running_on
from rowsparse.optim.ledger import Ledger
from rowsparse.tensors.memory import view_of

_READS_BEFORE_WARNING = 3  # in consecutive steps

watchers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # our modules
_arrears: Any = WeakIdKeyDictionary()
_readers: Any = WeakIdKeyDictionary()

UNWATCHED, WATCHED, SHARED = "no module of ours", "only our modules", "ours and others"


class Arrears:
    """A ledger with the state that it moves. It outlives its optimizer, as the steps were taken."""

    def __init__(self, weight: torch.Tensor, ledger: Ledger, state: Sequence[torch.Tensor]):
        self.ledger, self.state = ledger, state
        self.layout, self.backend = _layout(weight), backend()
        self._views, self._lock = list(map(view_of, state)), threading.Lock()
        self._last_read, self._streak = 0, 0
        _arrears[weight] = self

    def goes_on(self, motion: Any, step: int, state: Sequence[Any]) -> bool:
        """Whether this is the next step of the same kind, on the same state."""
        same = (motion, step) == (self.ledger.motion, self.ledger.step + 1)
        return same and list(map(id, state)) == list(map(id, self.state))

    def catch_up(self, weight: Array, rows: Array) -> None:
        with self._lock:
            self.ledger.catch_up([weight, *self._views], rows)

    def advance(self, weight: Array, rows: Array, rule: Mapping[str, Any], update: Any) -> None:
        with self._lock:
            self.ledger.advance([weight, *self._views], rows, rule, update)

    def sync(self, weight: torch.Tensor) -> None:
        with self._lock, running_on(self.backend):
            self.ledger.sync([view_of(weight), *self._views])

    def count_read(self) -> None:
        step = self.ledger.step
        if self.ledger.behind and self._streak < _READS_BEFORE_WARNING:
            self._last_read, self._streak = step, self._streak * (step == self._last_read + 1) + 1
            if self._streak == _READS_BEFORE_WARNING:
                warnings.warn(
                    "reading .weight brings every row of the table up to date, which is slow at "
                    "every step; look rows up through the module, or read it less often",
                    stacklevel=5,
                )


def _layout(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device


def arrears_of(weight: torch.Tensor | None) -> Arrears | None:
    arrears = None if weight is None else _arrears.get(weight)
    if arrears and weight is not None and arrears.layout != _layout(weight):
        del _arrears[weight]  # its `.data` has been replaced
        return None
    return arrears


def arrears_here(weight: torch.Tensor) -> Arrears | None:
    """Those of another backend are settled first."""
    arrears = arrears_of(weight)
    if arrears and arrears.backend is not backend():
        settle(weight)
        return None
    return arrears


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sync(weight: torch.Tensor | None) -> None:
    """Bring all rows up to date."""
    if weight is not None and (arrears := arrears_of(weight)):
        arrears.sync(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read_whole(weight: torch.Tensor | None) -> None:
    """`sync`, for a user who may not know what it costs."""
    if arrears := arrears_of(weight):
        arrears.count_read()
        sync(weight)


def settle(weight: torch.Tensor | None) -> None:
    """`sync`, before the weight or its state is changed by other means."""
    sync(weight)
    if weight is not None:
        _arrears.pop(weight, None)


def release(weight: torch.Tensor | None) -> None:
    """`settle`, and drop every weak reference, which keeps PyTorch from swapping it."""
    settle(weight)
    if weight is not None:
        _readers.pop(weight, None)


def readers_of(weight: torch.Tensor) -> str:
    """Which modules hold `weight`. Others, such as a tied output layer, read it behind our back."""
    if weight not in _readers:
        frozen = gc.get_freeze_count()  # such objects are hidden from the survey
        gc.unfreeze()
        _survey()
        if frozen:
            gc.freeze()
    return _readers.get(weight, UNWATCHED)


def _survey() -> None:
    """A parameter does not know its modules, but the garbage collector does."""
    _watch_new_ties()
    ours = {id(m._parameters): m._parameters.get("weight") for m in watchers}
    new = {id(w): w for w in ours.values() if w is not None and w not in _readers}
    referrers = gc.get_referrers(*new.values()) if new else ()
    tables = {id(x): x for x in referrers if isinstance(x, dict) and id(x) not in ours}
    owners = (
        x if isinstance(x, dict) else getattr(x, "__dict__", {})
        for x in gc.get_referrers(*tables.values())
    )
    held = [tables.get(id(owner.get("_parameters")), {}) for owner in owners]
    shared = {id(p) for parameters in held for p in parameters.values()}
    for key, weight in new.items():
        _readers[weight] = SHARED if key in shared else WATCHED


@cache
def _watch_new_ties() -> None:
    def registered(module: nn.Module, name: str, p: Any) -> None:
        if p is not None and p in _readers and not (module in watchers and name == "weight"):
            settle(p)
            _readers[p] = SHARED

    nn.modules.module.register_module_parameter_registration_hook(registered)
