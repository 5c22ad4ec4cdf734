"""Tracks the optimizer steps that a table's rows have yet to take, and which modules read it.

An optimizer updates only the rows that a gradient stores. For the other rows the step is *pending*:
momentum and weight decay reach them when they are next read. That is safe only for a table that
nothing but our own modules reads.

The link between a module and an optimizer is kept here, by parameter, so that neither is copied
or pickled with it.
"""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from functools import cache
from typing import Final, Literal, TypeAlias

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.backends import backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.optim.step_history import StepHistory
from rowsparse.optim.transition import Scalars, Transition
from rowsparse.torch.interop.views import view_of

_READS_BEFORE_WARNING = 3  # reads of a whole table, in consecutive steps

# Which modules hold a weight among their parameters.
Readers: TypeAlias = Literal["no module of ours", "only our modules", "ours and others"]
NO_MODULE_OF_OURS: Final = "no module of ours"
ONLY_OUR_MODULES: Final = "only our modules"
SHARED: Final = "ours and others"

table_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # every live `TableModule`
_pending_steps: MutableMapping[torch.Tensor, "PendingSteps"] = WeakIdKeyDictionary()
_readers: MutableMapping[torch.Tensor, Readers] = WeakIdKeyDictionary()


class PendingSteps:
    """The step history of one weight, with the optimizer state that its steps also change.

    Making one registers it for the weight. It outlives its optimizer, since the steps count as
    taken. It does not hold the weight, so that the weight can be freed.
    """

    def __init__(self, weight: torch.Tensor, history: StepHistory, state: Sequence[torch.Tensor]):
        self.history, self.state = history, state
        self.made_for, self.backend = _shape_type_and_device(weight), backend()
        self._state_views, self._lock = list(map(view_of, state)), threading.Lock()
        self._last_read_step, self._consecutive_reads = 0, 0
        _pending_steps[weight] = self

    def continues_with(
        self, transition: Transition | None, step: int, state: Sequence[torch.Tensor | None]
    ) -> bool:
        """Return whether `step` is the next one, with the same transition and state tensors."""
        same = (transition, step) == (self.history.transition, self.history.step + 1)
        return same and list(map(id, state)) == list(map(id, self.state))

    def catch_up(self, weight: DenseArray, rows: DenseArray) -> None:
        """Apply the pending steps of `rows`, which must be distinct on a GPU."""
        with self._lock:
            self.history.catch_up([weight, *self._state_views], rows)

    def advance(
        self, weight: DenseArray, rows: DenseArray, rule: Scalars, update: Callable[[], None]
    ) -> None:
        """Take a step that `update` makes on `rows`, and leave it pending for every other row."""
        with self._lock:
            self.history.advance([weight, *self._state_views], rows, rule, update)

    def sync(self, weight: torch.Tensor) -> None:
        """Apply the pending steps of every row."""
        with self._lock, running_on(self.backend):
            self.history.sync([view_of(weight), *self._state_views])

    def count_read(self) -> None:
        """Note that the whole table is read, and warn once if that happens at step after step."""
        step = self.history.step
        if self.history.behind and self._consecutive_reads < _READS_BEFORE_WARNING:
            earlier = self._consecutive_reads if step == self._last_read_step + 1 else 0
            self._last_read_step, self._consecutive_reads = step, earlier + 1
            if self._consecutive_reads == _READS_BEFORE_WARNING:
                warnings.warn(
                    "reading .weight brings every row of the table up to date, which is slow at "
                    "every step; look rows up through the module, or read it less often",
                    stacklevel=5,
                )


def _shape_type_and_device(weight: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return weight.shape, weight.dtype, weight.device


def of(weight: torch.Tensor | None) -> PendingSteps | None:
    """Return the pending steps of `weight`, or None if it has no step history.

    The history is dropped if the weight's `.data` now has another shape, type or device.
    """
    pending = None if weight is None else _pending_steps.get(weight)
    if pending and weight is not None and pending.made_for != _shape_type_and_device(weight):
        del _pending_steps[weight]
        return None
    return pending


def on_this_backend(weight: torch.Tensor) -> PendingSteps | None:
    """Return the pending steps of `weight`, unless they are another backend's: then flush them."""
    pending = of(weight)
    if pending and pending.backend is not backend():
        flush(weight)
        return None
    return pending


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sync(weight: torch.Tensor | None) -> None:
    """Bring every row of `weight` and of its optimizer state up to date, and keep the history."""
    if weight is not None and (pending := of(weight)):
        pending.sync(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read_whole(weight: torch.Tensor | None) -> None:
    """Bring `weight` up to date for a user who reads it, and warn one who does so at every step."""
    if pending := of(weight):
        pending.count_read()
        sync(weight)


def flush(weight: torch.Tensor | None) -> None:
    """Apply the pending steps and drop the history, before other code changes weight or state."""
    sync(weight)
    if weight is not None:
        _pending_steps.pop(weight, None)


def release(weight: torch.Tensor | None) -> None:
    """Flush `weight` and drop our weak references to it, which keep PyTorch from swapping it."""
    flush(weight)
    if weight is not None:
        _readers.pop(weight, None)


def readers_of(weight: torch.Tensor) -> Readers:
    """Return which modules hold `weight`.

    A module that is not ours, such as a tied output layer, reads rows without catching them up.
    """
    if weight not in _readers:
        frozen = gc.get_freeze_count()  # `gc.get_referrers` does not see frozen objects
        gc.unfreeze()
        _find_readers()
        if frozen:
            gc.freeze()
    return _readers.get(weight, NO_MODULE_OF_OURS)


def _find_readers() -> None:
    """Record the readers of every weight of our modules for which they are not known yet.

    A parameter does not know its modules, but the garbage collector does. The search goes from the
    weights to the dicts that hold them, and on to objects that have such a dict as `_parameters`.
    """
    _watch_new_ties()
    ours = {id(m._parameters): m._parameters.get("weight") for m in table_modules}
    new = {id(w): w for w in ours.values() if w is not None and w not in _readers}
    referrers = gc.get_referrers(*new.values()) if new else ()
    other_dicts = {id(x): x for x in referrers if isinstance(x, dict) and id(x) not in ours}
    attributes = (
        x if isinstance(x, dict) else getattr(x, "__dict__", {})
        for x in gc.get_referrers(*other_dicts.values())
    )
    held = [other_dicts.get(id(found.get("_parameters")), {}) for found in attributes]
    shared = {id(p) for parameters in held for p in parameters.values()}
    for key, weight in new.items():
        _readers[weight] = SHARED if key in shared else ONLY_OUR_MODULES


@cache
def _watch_new_ties() -> None:
    """Install, once, a hook that flushes a weight and marks it shared when it is tied later."""

    def on_registration(module: nn.Module, name: str, p: nn.Parameter | None) -> None:
        if p is not None and p in _readers and not (module in table_modules and name == "weight"):
            flush(p)
            _readers[p] = SHARED

    nn.modules.module.register_module_parameter_registration_hook(on_registration)
