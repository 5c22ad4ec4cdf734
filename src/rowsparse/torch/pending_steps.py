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

from rowsparse.arrays.base import Array
from rowsparse.backends import backend, running_on
from rowsparse.optim.step_history import StepHistory
from rowsparse.torch.interop.views import view_of

_READS_BEFORE_WARNING = 3  # in consecutive steps

table_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # our modules
_pending_steps: Any = WeakIdKeyDictionary()
_readers: Any = WeakIdKeyDictionary()

NO_MODULE_OF_OURS, ONLY_OUR_MODULES, SHARED = (
    "no module of ours",
    "only our modules",
    "ours and others",
)


class PendingSteps:
    """A ledger with the state that it moves. It outlives its optimizer, as the steps were taken."""

    def __init__(self, weight: torch.Tensor, history: StepHistory, state: Sequence[torch.Tensor]):
        self.history, self.state = history, state
        self.layout, self.backend = _layout(weight), backend()
        self._views, self._lock = list(map(view_of, state)), threading.Lock()
        self._last_read, self._streak = 0, 0
        _pending_steps[weight] = self

    def continues_with(self, transition: Any, step: int, state: Sequence[Any]) -> bool:
        """Whether this is the next step of the same kind, on the same state."""
        same = (transition, step) == (self.history.transition, self.history.step + 1)
        return same and list(map(id, state)) == list(map(id, self.state))

    def catch_up(self, weight: Array, rows: Array) -> None:
        with self._lock:
            self.history.catch_up([weight, *self._views], rows)

    def advance(self, weight: Array, rows: Array, rule: Mapping[str, Any], update: Any) -> None:
        with self._lock:
            self.history.advance([weight, *self._views], rows, rule, update)

    def sync(self, weight: torch.Tensor) -> None:
        with self._lock, running_on(self.backend):
            self.history.sync([view_of(weight), *self._views])

    def count_read(self) -> None:
        step = self.history.step
        if self.history.behind and self._streak < _READS_BEFORE_WARNING:
            self._last_read, self._streak = step, self._streak * (step == self._last_read + 1) + 1
            if self._streak == _READS_BEFORE_WARNING:
                warnings.warn(
                    "reading .weight brings every row of the table up to date, which is slow at "
                    "every step; look rows up through the module, or read it less often",
                    stacklevel=5,
                )


def _layout(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device


def of(weight: torch.Tensor | None) -> PendingSteps | None:
    pending = None if weight is None else _pending_steps.get(weight)
    if pending and weight is not None and pending.layout != _layout(weight):
        del _pending_steps[weight]  # its `.data` has been replaced
        return None
    return pending


def on_this_backend(weight: torch.Tensor) -> PendingSteps | None:
    """Those of another backend are settled first."""
    pending = of(weight)
    if pending and pending.backend is not backend():
        flush(weight)
        return None
    return pending


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sync(weight: torch.Tensor | None) -> None:
    """Bring all rows up to date."""
    if weight is not None and (pending := of(weight)):
        pending.sync(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read_whole(weight: torch.Tensor | None) -> None:
    """`sync`, for a user who may not know what it costs."""
    if pending := of(weight):
        pending.count_read()
        sync(weight)


def flush(weight: torch.Tensor | None) -> None:
    """`sync`, before the weight or its state is changed by other means."""
    sync(weight)
    if weight is not None:
        _pending_steps.pop(weight, None)


def release(weight: torch.Tensor | None) -> None:
    """`flush`, and drop every weak reference, which keeps PyTorch from swapping it."""
    flush(weight)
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
    return _readers.get(weight, NO_MODULE_OF_OURS)


def _survey() -> None:
    """A parameter does not know its modules, but the garbage collector does."""
    _watch_new_ties()
    ours = {id(m._parameters): m._parameters.get("weight") for m in table_modules}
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
        _readers[weight] = SHARED if key in shared else ONLY_OUR_MODULES


@cache
def _watch_new_ties() -> None:
    def registered(module: nn.Module, name: str, p: Any) -> None:
        if p is not None and p in _readers and not (module in table_modules and name == "weight"):
            flush(p)
            _readers[p] = SHARED

    nn.modules.module.register_module_parameter_registration_hook(registered)
