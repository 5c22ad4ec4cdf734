"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

The usual parameter on the CPU goes through `planned_update`. Any other takes the general way, which
also creates its state and has the error messages.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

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
from rowsparse.torch.table.hook import Watched
from rowsparse.torch.table.pending import DeferredStep, Method
from rowsparse.torch.table.store import Store, flush, store_of
from rowsparse.torch.views import backend_for, view_of
from rowsparse.torch.warning import warn
from rowsparse.transforms.writable import WritableArray

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = 1 << 17, 1 << 18

_counter_at = ctypes.c_double.from_address
_describe = attrgetter("dtype", "ndim", "is_cpu")
_HALVES = frozenset([torch.float16, torch.bfloat16])
_UNWATCHED = frozenset([torch.Tensor, torch.nn.Parameter])


class _Update:
    """One parameter's share of a step.

    Attributes:
        number: That of the parameter, in its optimizer.
        tensors: The parameter, and then its tables of state, or None for those that it lacks.
        step: The number of this step, from 1.
        counter: The memory of the saved step count, if that can be set directly.
        method: How the rows without a gradient will be caught up, if their step is deferred.
        every_row: Whether those rows take the step now.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        number: int,
        gradient: torch.Tensor,
        p: torch.Tensor,
        state: MutableMapping[str, Any],
        names: Sequence[str],
    ):
        self.algorithm, self.number, self.gradient = algorithm, number, gradient
        self.tensors: list[Any] = [p, *map(state.get, names)]
        count, self.counter = state.get("step", 0), None
        if type(count) is torch.Tensor and _describe(count) == (torch.float64, 0, True):
            self.counter = _counter_at(count.data_ptr())
            count = self.counter.value
        self.step, self.every_row = int(count) + 1, False
        self.method: Method | None = None


class OptimizerStep:
    """Gathers the updates of one step. Subclass hooks must be off, and the tables' locks held.

    Args:
        states: The optimizer's state of each parameter.
        warned: The numbers of the parameters that have had their warning, which this adds to.
    """

    def __init__(self, states: MutableMapping[torch.Tensor, Any], warned: set[int]):
        self._states, self._warned = states, warned
        self._can_plan = (
            backend() is CPU and requested_backend() != "triton" and not internals.is_transformed()
        )
        self._updated: list[torch.Tensor] = []
        self._launches: dict[CurrentBackend, list[Launch]] = defaultdict(list)
        self._general: dict[CurrentBackend, list[driver.ParameterStep]] = defaultdict(list)
        self._deferred: list[tuple[Store, CurrentBackend, DeferredStep]] = []
        self._spans: list[tuple[int, int]] = []  # the first address and the bytes of each weight
        self._counts: list[tuple[ctypes.c_double, int]] = []  # each step count, and its new value
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, algorithm: Algorithm, lazy: bool
    ) -> None:
        """Check the steps of those parameters that have a gradient. They count from `first`."""
        names, is_scaled = tuple(algorithm.state_shapes(())), isinstance(algorithm, ScaledByNorms)
        moves_others = not lazy and (is_scaled or algorithm.zero_gradient() is not UNCHANGED)
        can_plan = self._can_plan and not is_scaled
        for number, p in enumerate(parameters, first):
            if (g := p.grad) is None:
                continue
            self._updated.append(p)
            update = _Update(algorithm, number, g, p, self._states.get(p) or {}, names)
            if moves_others and g.layout is not torch.strided and not _stores_every_row(g):
                update.method = self._method(update.tensors, number, algorithm, update.step)
                update.every_row = update.method is None
            elif not _UNWATCHED.issuperset(map(type, update.tensors)):
                _flush_all(update.tensors)
            if not (can_plan and self._add_planned(update)):
                with running_on(backend_for(p, "a parameter")):
                    self._add_general(update)

    def _add_planned(self, update: _Update) -> bool:
        """Add the step of a usual parameter on the CPU, or return False if this is not one."""
        if update.counter is None:
            return False
        algorithm, step, tensors, seed = update.algorithm, update.step, update.tensors, None
        if (p := tensors[0]).dtype in _HALVES:
            seed = rounding_seed(algorithm.seed, step, update.number)
        call = algorithm.call_at(step)
        planned = planned_update.prepare(
            algorithm, call, update.gradient, tensors, update.every_row, seed
        )
        if planned is None:
            return False
        launch, first, ids = planned
        self._launches[CPU].append(launch)
        self._spans.append((first, p.nbytes))
        self._counts.append((update.counter, step))
        if update.method and ids is not None and (store := store_of(p)):
            deferred = DeferredStep(step, update.method, call, seed, ids.numpy()[0], tensors)
            self._deferred.append((store, CPU, deferred))
        return True

    def _method(
        self, tensors: list[Any], number: int, algorithm: Algorithm, step: int
    ) -> Method | None:
        """Return how the rows without a gradient will be caught up, or None if they move now.

        Pending steps are flushed, unless this one can be added to their history.
        """
        p, store, reason = tensors[0], store_of(tensors[0]), None
        method: Method | None = None
        if isinstance(algorithm, ScaledByNorms):
            reason = f"{type(algorithm).__name__} needs the norm of the whole table"
        elif store is None or p.ndim != 2:
            reason = "it belongs to no rowsparse module; call rowsparse.torch.convert(model)"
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
            if not (reason := store.why_not_defer([x for x in tensors if x is not None])):
                return method
        _flush_all(tensors)
        is_cheap = store is not None and p.numel() <= SMALL_FOR_CLOSED_FORM
        if reason and not is_cheap and number not in self._warned:
            self._warned.add(number)
            warn(
                f"every row of parameter {number} takes each step at once, which costs about as "
                f"much as a dense step, because {reason}. Or pass lazy=True, which leaves alone "
                "the rows that a gradient lacks, and so gives another result"
            )
        return None

    def _add_general(self, update: _Update) -> None:
        """Add the step of any parameter, on the current backend, or raise if it cannot be taken."""
        algorithm, number, step, p = update.algorithm, update.number, update.step, update.tensors[0]
        gradient = update.gradient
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
        g = gradient_view(gradient)
        if g.shape != as_real(p).shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old, store = self._states.get(p) or {}, store_of(p)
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
            *(algorithm, step, number, g, arrays, update.every_row),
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
        if (method := update.method) and store and isinstance(g, RowSparseArray):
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
        torch.autograd.graph.increment_version(self._updated)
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
