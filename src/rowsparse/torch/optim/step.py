"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

The usual parameter on the CPU goes through `planned_update`. Any other takes the general way, which
also creates its state and has the error messages.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.backends import CPU, CurrentBackend, backend, requested_backend, running_on
from rowsparse.backends.interrupts import Launch, complete, in_turn
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.replay import Replay
from rowsparse.optim.transition import REPLAY, UNCHANGED, Transition
from rowsparse.program.rounding import rounding_seed
from rowsparse.torch import internals, shards
from rowsparse.torch.collectives import collective
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.optim import planned_update
from rowsparse.torch.optim.state import as_real, state_table, step_tensor
from rowsparse.torch.table.hook import Watched
from rowsparse.torch.table.state import DeferredStep, Method, TableState, flush, state_of
from rowsparse.torch.views import backend_for, view_of
from rowsparse.torch.warning import warn
from rowsparse.transforms.writable import WritableArray

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = 1 << 17, 1 << 18

_counter_at = ctypes.c_double.from_address
_describe = attrgetter("dtype", "ndim", "is_cpu")
_HALVES = frozenset([torch.float16, torch.bfloat16])
_UNWATCHED = frozenset([torch.Tensor, torch.nn.Parameter])


class OptimizerStep:
    """Gathers the updates of one step. Subclass hooks must be off while it is used.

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
        self._deferred: list[tuple[TableState, CurrentBackend, DeferredStep]] = []
        self._spans: list[tuple[int, int]] = []  # the first address and the bytes of each weight
        self._counts: list[tuple[ctypes.c_double, int]] = []  # each step count, and its new value
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, algorithm: Algorithm, lazy: bool
    ) -> None:
        """Check the steps of those parameters that have a gradient. They count from `first`."""
        names, launches = tuple(algorithm.state_shapes(())), self._launches[CPU]
        can_plan = self._can_plan and not isinstance(algorithm, ScaledByNorms)
        moves_others = not lazy and (
            isinstance(algorithm, ScaledByNorms) or algorithm.zero_gradient() is not UNCHANGED
        )
        for number, p in enumerate(parameters, first):
            if (g := p.grad) is None:
                continue
            self._updated.append(p)
            state = self._states.get(p) or {}
            tensors: list[Any] = [p, *map(state.get, names)]
            count, counter = state.get("step", 0), None
            if type(count) is torch.Tensor and _describe(count) == (torch.float64, 0, True):
                counter = _counter_at(count.data_ptr())
            step = int(count if counter is None else counter.value) + 1
            method, every_row = None, False
            if moves_others and g.is_sparse and _stores_every_row(g):
                _flush_all(tensors)
            elif moves_others and g.layout is not torch.strided:
                method = self._method(tensors, number, algorithm, step)
                every_row = method is None
            elif not _UNWATCHED.issuperset(map(type, tensors)):
                _flush_all(tensors)
            if can_plan and counter is not None:
                call = algorithm.call_at(step)
                seed = rounding_seed(algorithm.seed, step, number) if p.dtype in _HALVES else None
                if planned := planned_update.prepare(algorithm, call, g, tensors, every_row, seed):
                    launch, first, ids = planned
                    launches.append(launch)
                    self._spans.append((first, p.nbytes))
                    self._counts.append((counter, step))
                    if method and ids is not None and (table := state_of(p)):
                        deferred = DeferredStep(step, method, call, seed, ids.numpy()[0], tensors)
                        self._deferred.append((table, CPU, deferred))
                    continue
            with running_on(backend_for(p, "a parameter")):
                self._add_general(g, p, number, algorithm, step, method, every_row)

    def _method(
        self, tensors: list[Any], number: int, algorithm: Algorithm, step: int
    ) -> Method | None:
        """Return how the rows without a gradient will be caught up, or None if they move now.

        Pending steps are flushed, unless this one can be added to their history.
        """
        p, table, reason = tensors[0], state_of(tensors[0]), None
        method: Method | None = None
        if isinstance(algorithm, ScaledByNorms):
            reason = f"{type(algorithm).__name__} needs the norm of the whole table"
        elif table is None or p.ndim != 2:
            reason = "it belongs to no rowsparse module; call rowsparse.torch.convert(model)"
        elif (answer := algorithm.zero_gradient()) is REPLAY:
            method = Replay.of(algorithm.call_at(step)) if p.numel() > SMALL_FOR_REPLAY else None
        elif isinstance(answer, Transition):
            method = answer if p.numel() > SMALL_FOR_CLOSED_FORM else None
        else:
            raise TypeError(
                f"zero_gradient must return UNCHANGED, REPLAY or a Transition: {answer}"
            )
        if table and method:
            with running_on(backend_for(p, "a parameter")):
                if not table.continues_with(method, step, tensors):
                    _flush_all(tensors)
            if not (reason := table.why_not_defer([x for x in tensors if x is not None])):
                return method
        _flush_all(tensors)
        is_cheap = table is not None and p.numel() <= SMALL_FOR_CLOSED_FORM
        if reason and not is_cheap and number not in self._warned:
            self._warned.add(number)
            warn(
                f"every row of parameter {number} takes each step at once, which costs about as "
                f"much as a dense step, because {reason}. Or pass lazy=True, which leaves alone "
                "the rows that a gradient lacks, and so gives another result"
            )
        return None

    def _add_general(
        self,
        gradient: torch.Tensor,
        p: torch.Tensor,
        number: int,
        algorithm: Algorithm,
        step: int,
        method: Method | None,
        every_row: bool,
    ) -> None:
        """Add the step of any parameter, on the current backend, or raise if it cannot be taken."""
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
        old, table = self._states.get(p) or {}, state_of(p)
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
        shard = shards.of(p)
        checked = driver.ParameterStep(
            *(algorithm, step, number, g, arrays, every_row),
            sections=table.sections if table else (),
            sum_over_ranks=shard and partial(_sum_over_ranks, shard.group, p.device),
        )
        self._general[backend()].append(checked)
        storage = p.untyped_storage()
        self._spans.append(
            (p.data_ptr(), p.nbytes) if p.is_contiguous() else (storage.data_ptr(), len(storage))
        )
        states = self._states  # A function that referred to `self` would make a cycle.
        self._afterwards.append(lambda: states[p].update(state, step=step_tensor(step)))
        if method and table and isinstance(g, RowSparseArray):
            call, tensors = algorithm.call_at(step), [p, *state.values()]
            deferred = DeferredStep(step, method, call, checked.seed(), g._pattern.indices, tensors)
            self._deferred.append((table, backend(), deferred))

    def take(self) -> None:
        """Change the parameters. Once that has begun, an exception waits until it is done."""
        for device, steps in self._general.items():
            with running_on(device):
                self._launches[device] += driver.prepare(steps)
        if not self._deferred:
            return self._launch()
        with ExitStack() as locks:
            # In a fixed order, so that two optimizers in two threads cannot wait for each other.
            for table, device, deferred in sorted(self._deferred, key=lambda entry: id(entry[0])):
                locks.enter_context(table.lock)
                with running_on(device):
                    launches, finish = table.prepare(deferred)
                self._launches[device] += launches
                self._afterwards.append(finish)
            self._launch()

    def _launch(self) -> None:
        in_order = len(self._spans) > 1 and _any_overlap(tuple(self._spans))
        updates = [
            in_turn(launches) if in_order else device.together(launches)
            for device, launches in self._launches.items()
            if launches
        ]
        torch.autograd.graph.increment_version(self._updated)
        complete(partial(self._change, updates))

    def _change(self, updates: list[Launch]) -> None:
        for update in updates:
            update()
        for counter, step in self._counts:
            counter.value = step
        for finish in self._afterwards:
            finish()


def _stores_every_row(g: torch.Tensor) -> bool:
    """Return whether a COO gradient leaves no row whose step could be deferred."""
    return g.sparse_dim() == 1 and internals.coo_count(g) == len(g) and g.is_coalesced()


def _flush_all(tensors: Sequence[object]) -> None:
    """Bring a weight and its state up to date."""
    for x in tensors:
        if isinstance(x, Watched):
            flush(x)


@lru_cache(maxsize=16)
def _any_overlap(spans: tuple[tuple[int, int], ...]) -> bool:
    """Return whether any two weights share memory, and so cannot be updated side by side."""
    return any(a + size > b for (a, size), (b, _) in pairwise(sorted(spans)))


def _sum_over_ranks(group: shards.Group, device: torch.device, values: list[float]) -> list[float]:
    """Return the sum of each of `values` over the ranks of `group`. This is a collective."""
    total = torch.tensor(values, dtype=torch.float64, device=device)
    collective(dist.all_reduce, total, dist.ReduceOp.SUM, group)
    return total.tolist()
