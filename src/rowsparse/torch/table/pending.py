"""Keeps the steps that a table's rows have missed, and applies them when those are read."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.gpu import host
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.optim.closed_form import ClosedFormRing, sweep_parts_for
from rowsparse.optim.plans import RuleCall
from rowsparse.optim.replay import Replay, ReplayRing
from rowsparse.optim.step_history import Ring, StepHistory
from rowsparse.optim.transition import Transition
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.aliases import unseen_readers
from rowsparse.torch.diagnosis.causes import WHOLE_READ, Cause, Reporter
from rowsparse.torch.table.forks import renewed_in_children
from rowsparse.torch.table.memory import borrowed_memory, claim_memory, leave_source
from rowsparse.torch.views import current_stream, view_of

_READS_BEFORE_WARNING = 3  # the number of consecutive steps in which a whole table is read

_address = torch.Tensor.data_ptr

Method: TypeAlias = Transition | Replay  # missed steps are applied in closed form, or one by one


class DeferredStep(NamedTuple):
    """One checked step of an optimizer, which is left pending for the rows without a gradient."""

    table: "PendingSteps"
    backend: CurrentBackend
    number: int  # the first step is number 1
    method: Method
    call: RuleCall
    seed: int | None  # for stochastic rounding
    rows: DenseArray | Unsummed  # those that have a gradient, and so take the step at once
    tensors: Sequence[torch.Tensor]  # the weight and then its state


class _Held(NamedTuple):
    """The weight or a table of its state, while steps are pending.

    The reference to the tensor is weak, since the tensor refers to us. The alias keeps its memory
    alive, and tells if that memory has moved away from under the view.
    """

    tensor: weakref.ref[torch.Tensor]
    alias: torch.Tensor
    view: DenseArray

    @classmethod
    def of(cls, x: torch.Tensor, shape: torch.Size) -> "_Held":
        """Hold `x`, which is a weight of the given shape or a table of its optimizer state."""
        alias = torch.Tensor.detach(x)
        # Kernels take matrices. Reshaping the view instead would add a holder of a GPU's memory.
        view = view_of(alias.reshape(len(x), -1) if len(shape) != 2 and x.shape == shape else alias)
        return cls(weakref.ref(x), alias, view)

    def holds(self, x: torch.Tensor | None) -> bool:
        """Return whether `x` is the tensor, and is still on the same memory."""
        return x is not None and x is self.tensor() and x.is_set_to(self.alias)


_HOLDERS_WHILE_HELD = 2  # the alias and the view


class PendingSteps:
    """The pending steps of one table's parameter.

    They outlive any optimizer, since they count as taken. An interrupt between any two lines leaves
    them valid: rows move in the same launch that marks them as current, and a step that has begun
    is completed before the exception goes on.

    Attributes:
        lock: The lock to hold while reading or changing the rows, their gradient or their state.
        history: The recent steps, or None before the first one that could be deferred.
        source: The tensor that our constructor was given, until a step could be deferred.
        has_stepped: Whether an optimizer has stepped. A dynamic table's gradient resets this.
        reporter: What warns the user about steps that touch every row.
        stays_watched: Whether the weight goes through the hook even while no step is pending.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.history: StepHistory | None = None
        self.source: torch.Tensor | None = None
        self.reporter, self.stays_watched, self.has_stepped = Reporter(), False, False
        self._held: list[_Held] = []  # the weight and then its state, or nothing if all is current
        self._aliases: list[torch.Tensor] = []  # those in `_held`
        self._addresses: list[int] = []  # that they had when the history was bound
        self._backend: CurrentBackend = CPU
        self._stream: Any = None  # the CUDA stream on which a read has last caught rows up
        self._last_read, self._reads_in_a_row = 0, 0
        renewed_in_children.add(self)

    def renew_locks(self) -> None:
        """Replace the lock in a forked child, if another thread of the parent held it."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock = threading.RLock()

    def keep_watching(self, weight: torch.Tensor, stays: bool = True) -> None:
        """Set `stays_watched`. It remains false for a class with its own `__torch_function__`."""
        kind = weight.unwatched_class if isinstance(weight, hook.Watched) else type(weight)
        with self.lock:
            self.stays_watched = stays and not internals.has_own_hook(kind)
            if not self._held:
                self._set_class(weight)

    def _set_class(self, weight: torch.Tensor) -> None:
        """Give the weight the class that it has while no step is pending."""
        if self.stays_watched:
            hook.watch(weight, is_behind=False)
        else:
            hook.unwatch(weight)

    @internals.without_subclass_hooks
    def note_new_memory(self, weight: torch.Tensor) -> None:
        """Find out whether the weight's memory is borrowed, while that can still be told."""
        if weight.layout is torch.strided and not internals.has_own_dispatch(weight):
            claim_memory(weight)

    # Reads

    def pending(self) -> StepHistory | None:
        """Return the history of steps if any row may be behind, and otherwise None.

        The caller must hold the lock. Steps that were taken on another backend are flushed first.
        """
        if self._held and self._backend is not backend():
            self.flush()
        history = self.history if self.history and self.history.behind else None
        if self._backend is not CPU:
            self._order_streams(history is not None)
        if history:
            self._follow_memory(history)
        return history

    def native_history(self) -> int | None:
        """Return the address of the `records.History` for a lookup on the CPU, or 0 if none is due.

        The result is None if native code cannot catch the rows up. The caller must hold the lock.
        """
        if not self._held:
            return 0
        history = self.history
        is_in_place = self._backend is CPU and [*map(_address, self._aliases)] == self._addresses
        if not (is_in_place and history and history.behind) and not (history := self.pending()):
            return 0
        return history.address if history.is_callable else None

    def _order_streams(self, writes: bool) -> None:
        """Make this CUDA stream wait for any other that has caught rows up.

        Catching up writes to the table, but users see only a read, and so synchronize nothing.
        """
        stream = current_stream()
        if stream and self._stream and stream != self._stream:
            host.refuse_capture(cast(torch.device, self._backend.device))  # Waiting would spoil it.
            stream.wait_stream(self._stream)
        if writes:
            self._stream = stream

    def _follow_memory(self, history: StepHistory) -> None:
        """Bind the history anew if the memory of the weight or its state has moved."""
        if [*map(_address, self._aliases)] != self._addresses:
            shape = self._held[0].alias.shape
            moved = [_Held.of(x.alias, shape)._replace(tensor=x.tensor) for x in self._held]
            history.bind([x.view for x in moved])
            self._hold(moved)

    def _hold(self, held: list[_Held]) -> None:
        aliases = [x.alias for x in held]
        self._held, self._aliases, self._addresses = held, aliases, [*map(_address, aliases)]

    def catch_up(self, ids: DenseArray) -> None:
        """Bring the rows `ids` up to date. They must be in range, and on a GPU distinct."""
        with self.lock:
            if history := self.pending():
                history.catch_up(ids)

    def catch_up_any(self, ids: torch.Tensor) -> None:
        """Bring the rows `ids` up to date, and ignore ids that are out of range."""
        with self.lock, running_on(self._backend):
            if self.pending():
                height = len(self._held[0].alias)
                ids = ids.long()
                ids = ids[(ids >= -height) & (ids < height)] % max(height, 1)
                self.catch_up(view_of(ids if self._backend is CPU else torch.unique(ids)))

    @internals.without_subclass_hooks
    def flush(self) -> None:
        """Bring every row up to date."""
        with self.lock:
            if not self._held:
                return
            if self.history and self.history.behind:
                with running_on(self._backend):
                    self._order_streams(writes=True)
                    self._follow_memory(self.history)
                    self.history.flush()
            complete(self._release)

    def _release(self) -> None:
        if self.history:
            self.history.release()
        for k, held in enumerate(self._held):
            if (x := held.tensor()) is not None:
                internals.set_trap(x, False)
                if k == 0:
                    self._set_class(x)
                else:
                    hook.unwatch(x)
                    vars(x).pop(hook.ATTRIBUTE, None)
        self._hold([])

    def flush_for_user(self, cause: Cause = WHOLE_READ) -> None:
        """Flush for a read by the user's code, and warn if that happens in consecutive steps."""
        if not self._held:
            return
        step = self.history.ring.step if self.history and self.history.behind else None
        start = time.perf_counter()
        self.flush()
        self.reporter.seconds += time.perf_counter() - start
        if step is not None:
            earlier = self._reads_in_a_row if step == self._last_read + 1 else 0
            self._last_read, self._reads_in_a_row = step, earlier + 1
            if self._reads_in_a_row >= (2 if self.reporter.listeners else _READS_BEFORE_WARNING):
                self.reporter.report(cause)

    # Steps. These methods take `tensors`, the weight and then its state, and need hooks to be off.

    def _watch(self, tensors: Sequence[torch.Tensor]) -> None:
        self._backend = backend()
        self._hold([_Held.of(x, tensors[0].shape) for x in tensors])
        for x in tensors:
            vars(x)[hook.ATTRIBUTE] = self
            hook.watch(x, is_behind=True)
            internals.set_trap(x, True)
        self.reporter.shape = self._held[0].alias.shape

    def continues_with(
        self, method: object, number: int, tensors: Sequence[torch.Tensor | None]
    ) -> bool:
        """Return whether step `number` can join the pending ones."""
        history = self.history
        return (
            history is not None
            and history.behind
            and (method, number) == (history.ring.method, history.ring.step + 1)
            and len(tensors) == len(self._held)
            and all(map(_Held.holds, self._held, tensors))
        )

    def why_not_defer(self, tensors: Sequence[torch.Tensor]) -> Cause | None:
        """Return why the step cannot be left pending, such as a live alias, or None if it can.

        The caller must hold no view of them, and must have flushed unless `continues_with` holds.
        """
        if tensors[0].ndim > 2 and not all(x.is_contiguous() for x in tensors):
            return Cause("its rows are not contiguous", "Make the parameter contiguous")
        if self._held:
            return unseen_readers(tensors, _HOLDERS_WHILE_HELD)
        if not self.has_stepped:
            leave_source(tensors[0], self.source)
        self.source = None
        return unseen_readers(tensors, 0) or borrowed_memory(tensors[0])

    def history_for(self, step: DeferredStep, new_rings: dict[object, Ring]) -> StepHistory:
        """Return the history that `step` is to join, on its backend, which must be the current one.

        The caller must have flushed, unless `continues_with` holds. Tables that begin a history in
        the same step share a ring of `new_rings` if they can.
        """
        history, method = self.history, step.method
        if history and history.behind and step.backend is self._backend:
            self._follow_memory(history)
            return history
        self.flush()
        height = len(step.tensors[0])
        if isinstance(method, Replay):
            ring: Ring = ReplayRing(method, step.number - 1)
        else:
            options = method, step.number - 1, sweep_parts_for(height)
            if (key := (*options, *_what_is_recorded(step))) not in new_rings:
                new_rings[key] = ClosedFormRing(*options)
            ring = new_rings[key]
        history = self.history = StepHistory(ring, height)
        complete(lambda: self._watch(step.tensors))
        history.bind([held.view for held in self._held])
        return history


def _what_is_recorded(step: DeferredStep) -> tuple[object, ...]:
    return step.backend, step.call.variant, step.call.numbers


class Recording(NamedTuple):
    """What it takes to add some steps on one backend to their tables' histories."""

    marking: list[Launch]  # which may run beside the updates
    recording: list[Launch]  # which must run after any native update, since that may catch rows up
    finishing: list[Callable[[], None]]


def prepare_recording(steps: Sequence[DeferredStep], found: Recording) -> None:
    """Add what records steps on the current backend. The tables' locks must be held to the end."""
    new_rings: dict[object, Ring] = {}
    alike: dict[object, list[DeferredStep]] = {}
    for step in steps:
        history = step.table.history_for(step, new_rings)
        found.marking.extend(history.prepare_update(step.rows))
        alike.setdefault((history.ring, *_what_is_recorded(step)), []).append(step)
    for group in alike.values():
        histories: list[Any] = [step.table.history for step in group]
        seeds = [step.seed for step in group]
        launches, finish = histories[0].ring.prepare_step(histories, group[0].call, seeds)
        found.recording.extend(launches)
        found.finishing.append(finish)
