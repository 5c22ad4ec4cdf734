"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

The usual parameter on the CPU goes through `planned_update`. Any other takes the general way, which
also creates its state and has the error messages.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.backends import CPU, CurrentBackend, backend, requested_backend, running_on
from rowsparse.backends.interrupts import Launch, complete, in_turn
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.replay import Replay
from rowsparse.optim.transition import REPLAY, UNCHANGED, Transition
from rowsparse.program.rounding import rounding_seed
from rowsparse.torch import internals
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.optim import planned_update
from rowsparse.torch.optim.state import as_real, state_table, step_tensor
from rowsparse.torch.table.causes import NOT_CONVERTED, SMALL, Cause, Reporter
from rowsparse.torch.table.gradient import SparseGradient, settle
from rowsparse.torch.table.hook import CURRENT_CLASSES, Watched
from rowsparse.torch.table.pending import DeferredStep, Method
from rowsparse.torch.table.store import Store, flush, store_of
from rowsparse.torch.views import backend_for, view_of
from rowsparse.transforms.writable import WritableArray

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = SMALL, 2 * SMALL

_BE_LAZY = "Pass lazy=True, which leaves alone the rows that a gradient lacks, for another result"

_counter_at = ctypes.c_double.from_address
_HALVES = frozenset([torch.float16, torch.bfloat16])


class GroupRule(NamedTuple):
    """What follows from the options of a parameter group."""

    algorithm: Algorithm
    names: tuple[str, ...]  # of the tables of state
    moves_others: bool  # whether a step moves the rows that a sparse gradient lacks
    is_scaled: bool  # by norms, so that no plan can take the step

    @classmethod
    def of(cls, algorithm: Algorithm, lazy: bool) -> "GroupRule":
        """Return the rule of a group that has this algorithm."""
        is_scaled = isinstance(algorithm, ScaledByNorms)
        moves_others = not lazy and (is_scaled or algorithm.zero_gradient() is not UNCHANGED)
        return cls(algorithm, tuple(algorithm.state_shapes(())), moves_others, is_scaled)


class OptimizerStep:
    """Gathers the updates of one step. Subclass hooks must be off, and the tables' locks held.

    Args:
        states: The optimizer's state of each parameter.
        reporters: For each parameter that is no table, by its number, what reports its dense steps.
    """

    def __init__(self, states: MutableMapping[torch.Tensor, Any], reporters: dict[int, Reporter]):
        self._states, self._reporters = states, reporters
        self._can_plan = (
            backend() is CPU and requested_backend() != "triton" and not internals.is_transformed()
        )
        self._updated: dict[int, torch.Tensor] = {}
        self._launches: dict[CurrentBackend, list[Launch]] = defaultdict(list)
        self._planned = self._launches[CPU]
        self._general: dict[CurrentBackend, list[driver.ParameterStep]] = defaultdict(list)
        self._deferred: list[tuple[Store, CurrentBackend, DeferredStep]] = []
        self._spans: list[tuple[int, int]] = []  # the first address and the bytes of each weight
        self._counts: list[tuple[ctypes.c_double, int]] = []  # each step count, and its new value
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, rule: GroupRule
    ) -> list[tuple[int, torch.Tensor, GroupRule]]:
        """Check the steps of those parameters that have a gradient. They count from `first`.

        A parameter that is listed again needs a later step, and is returned with number and rule.
        """
        repeats, updated = [], self._updated
        for number, p in enumerate(parameters, first):
            if id(p) in updated:
                repeats.append((number, p, rule))
            elif (g := p.grad) is not None:
                self._add(rule, number, p, settle(g) if type(g) is SparseGradient else g)
                updated[id(p)] = p
        return repeats

    def _add(self, rule: GroupRule, number: int, p: torch.Tensor, g: torch.Tensor) -> None:
        """Decide what becomes of the rows that the gradient lacks, and add the step."""
        algorithm, names, moves_others, is_scaled = rule
        state = self._states.get(p) or {}
        tensors: list[Any] = [p, *map(state.get, names)]
        counter = _counter_of(count := state.get("step", 0))
        step, method, every_row = int(count if counter is None else counter.value) + 1, None, False
        if moves_others and g.layout is not torch.strided and not _stores_every_row(g):
            method = self._method(tensors, number, algorithm, step)
            every_row = method is None
        elif not CURRENT_CLASSES.issuperset(map(type, tensors)):
            _flush_all(tensors)
        update = algorithm, number, step, g, tensors, method, every_row
        if self._can_plan and not is_scaled and counter is not None and self._add_planned(*update):
            self._counts.append((counter, step))
        else:
            with running_on(backend_for(p, "a parameter")):
                self._add_general(*update)

    def _add_planned(
        self,
        algorithm: Algorithm,
        number: int,
        step: int,
        g: torch.Tensor,
        tensors: list[Any],
        method: Method | None,
        every_row: bool,
    ) -> bool:
        """Add the step of a usual parameter on the CPU, or return False if this is not one."""
        call, p = algorithm.call_at(step), tensors[0]
        seed = rounding_seed(algorithm.seed, step, number) if p.dtype in _HALVES else None
        if not (planned := planned_update.prepare(algorithm, call, g, tensors, every_row, seed)):
            return False
        launch, span, ids = planned
        self._planned.append(launch)
        self._spans.append(span)
        if method and ids is not None and (store := store_of(p)):
            deferred = DeferredStep(step, method, call, seed, ids.numpy()[0], tensors)
            self._deferred.append((store, CPU, deferred))
        return True

    def _method(
        self, tensors: list[Any], number: int, algorithm: Algorithm, step: int
    ) -> Method | None:
        """Return how the rows without a gradient will be caught up, or None if they move now.

        Pending steps are flushed, unless this one can be added to their history.
        """
        p, store, cause = tensors[0], store_of(tensors[0]), None
        method: Method | None = None
        if isinstance(algorithm, ScaledByNorms):
            cause = Cause(f"{type(algorithm).__name__} needs the norm of the whole table", _BE_LAZY)
        elif store is None:
            cause = NOT_CONVERTED
        elif (answer := algorithm.zero_gradient()) is REPLAY:
            method = Replay.of(algorithm.call_at(step)) if p.numel() > SMALL_FOR_REPLAY else None
        elif isinstance(answer, Transition):
            method = answer if p.numel() > SMALL_FOR_CLOSED_FORM else None
        else:
            raise TypeError(
                f"zero_gradient must return UNCHANGED, REPLAY or a Transition: {answer}"
            )
        if store and method:
            with running_on(backend_for(p, "a parameter")):
                if not store.continues_with(method, step, tensors):
                    _flush_all(tensors)
            if not (cause := store.why_not_defer([x for x in tensors if x is not None])):
                return method
        _flush_all(tensors)
        if cause:
            reporter = store.reporter if store else self._reporters.setdefault(number, Reporter())
            reporter.shape = p.shape
            reporter.report(cause)
        return None

    def _add_general(
        self,
        algorithm: Algorithm,
        number: int,
        step: int,
        gradient: torch.Tensor,
        tensors: list[Any],
        method: Method | None,
        every_row: bool,
    ) -> None:
        """Add the step of any parameter, on the current backend, or raise if it cannot be taken."""
        p = tensors[0]
        if p.layout != torch.strided or not (p.is_floating_point() or p.is_complex()):
            raise TypeError(
                f"parameter {number} must be dense and floating-point, not {p.layout} {p.dtype}"
            )
        if p.is_complex():
            if gradient.is_sparse or set(algorithm.state_shapes((2, 3)).values()) - {(2, 3)}:
                raise TypeError(
                    f"parameter {number} is complex, and so needs a dense gradient and an "
                    "optimizer whose state has a value for each element"
                )
            gradient = as_real(gradient.resolve_conj())
        store = store_of(p)
        g = gradient_view(store.at_present_height(p, gradient) if store else gradient)
        if g.shape != as_real(p).shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old = self._states.get(p) or {}
        if any(old.get(name) is None for name in algorithm.optional_state):
            algorithm = algorithm.for_new_state()
        state = {
            name: state_table(p, old.get(name), name, shape, algorithm)
            for name, shape in algorithm.state_shapes(tuple(p.shape)).items()
        }
        arrays = [
            WritableArray(view_of(as_real(x)), name)
            for name, x in (("a parameter", p), *state.items())
        ]
        placement = store.placement if store else None
        checked = driver.ParameterStep(
            *(algorithm, step, number, g, arrays, every_row),
            sections=store.sections if store else (),
            sum_over_ranks=partial(placement.sum, device=p.device) if placement else None,
        )
        self._general[backend()].append(checked)
        storage = p.untyped_storage()
        self._spans.append(
            (p.data_ptr(), p.nbytes) if p.is_contiguous() else (storage.data_ptr(), len(storage))
        )
        states = self._states  # A function that referred to `self` would make a cycle.
        self._afterwards.append(lambda: states[p].update(state, step=step_tensor(step)))
        if method and store and isinstance(g, RowSparseArray):
            call, tensors = algorithm.call_at(step), [p, *state.values()]
            deferred = DeferredStep(step, method, call, checked.seed(), g._pattern.indices, tensors)
            self._deferred.append((store, backend(), deferred))

    def take(self, stores: Sequence[Store]) -> None:
        """Change the parameters, and tell their stores. Once begun, that outlasts an exception."""
        for device, steps in self._general.items():
            with running_on(device):
                self._launches[device] += driver.prepare(steps)
        for store, device, deferred in self._deferred:
            with running_on(device):
                launches, finish = store.prepare(deferred)
            self._launches[device] += launches
            self._afterwards.append(finish)
        in_order = len(self._spans) > 1 and _any_overlap(tuple(self._spans))
        updates = [
            in_turn(launches) if in_order else device.together(launches)
            for device, launches in self._launches.items()
            if launches
        ]
        torch.autograd.graph.increment_version(self._updated.values())
        complete(partial(self._change, updates, stores))

    def _change(self, updates: list[Launch], stores: Sequence[Store]) -> None:
        for update in updates:
            update()
        for counter, step in self._counts:
            counter.value = step
        for finish in self._afterwards:
            finish()
        for store in stores:
            store.has_stepped = True


def _counter_of(count: object) -> ctypes.c_double | None:
    """Return the memory of a step count of ours, which is quicker to read and set than a tensor."""
    is_ours = type(count) is torch.Tensor and count.dtype is torch.float64
    return _counter_at(count.data_ptr()) if is_ours and count.is_cpu and not count.ndim else None  # type: ignore[attr-defined]


def _stores_every_row(g: torch.Tensor) -> bool:
    """Return whether a sparse gradient leaves no row whose step could be deferred."""
    is_full = g.is_sparse and g.sparse_dim() == 1 and internals.coo_count(g) == len(g)
    return is_full and g.is_coalesced()


def _flush_all(tensors: Sequence[object]) -> None:
    """Bring a weight and its state up to date."""
    for x in tensors:
        if isinstance(x, Watched):
            flush(x)


@lru_cache(maxsize=16)
def _any_overlap(spans: tuple[tuple[int, int], ...]) -> bool:
    """Return whether any two weights share memory, and so cannot be updated side by side."""
    return any(a + size > b for (a, size), (b, _) in pairwise(sorted(spans)))
