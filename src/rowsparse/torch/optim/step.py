"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

A parameter on the CPU whose tensors are as its plan expects is launched from their addresses. Any
other takes the general way, which also creates its state and has the error messages.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, CurrentBackend, backend, requested_backend, running_on
from rowsparse.backends.cpu.index import index_kernel
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.interrupts import Launch, complete, in_turn
from rowsparse.dtypes import HALVES, compute_type
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.plans import RuleVariant, UpdatePlan, plan_update
from rowsparse.optim.replay import Replay
from rowsparse.optim.transition import REPLAY, UNCHANGED, Transition
from rowsparse.program.rounding import rounding_seed
from rowsparse.torch import internals, shards
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.optim.state import state_table, step_tensor
from rowsparse.torch.table.hook import Watched
from rowsparse.torch.table.state import DeferredStep, Method, TableState, flush, state_of, warn
from rowsparse.torch.views import FLOAT_TYPES, backend_for, view_of
from rowsparse.transforms.writable import WritableArray

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = 1 << 17, 1 << 18

_counter_at = ctypes.c_double.from_address


class _Expected(NamedTuple):
    """What the tensors of a parameter have to be like for a planned update."""

    plan: UpdatePlan
    types: list[tuple[torch.dtype, tuple[int, ...]]]  # of the weight and of each table of state
    seeded: bool


@lru_cache(maxsize=2048)
def _expectations(
    variant: RuleVariant,
    dtype: torch.dtype,
    shapes: tuple[Shape, ...],
    sparse: bool,
    every_row: bool,
) -> _Expected | None:
    """Return what `plan_update` with these arguments expects, or None if there is no plan."""
    ours = FLOAT_TYPES[dtype]
    plan = plan_update(variant, ours, tuple(map(tuple, shapes)), sparse, every_row)
    types = [(torch_type(compute_type(ours)) if k else dtype, x) for k, x in enumerate(shapes)]
    return plan and _Expected(plan, types, ours in HALVES)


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
        self._parameters: list[torch.Tensor] = []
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
        names = tuple(algorithm.state_shapes(()))
        can_plan = self._can_plan and not isinstance(algorithm, ScaledByNorms)
        moves_others = not lazy and (
            isinstance(algorithm, ScaledByNorms) or algorithm.zero_gradient() is not UNCHANGED
        )
        for number, p in enumerate(parameters, first):
            if (g := p.grad) is None:
                continue
            self._parameters.append(p)
            state = self._states.get(p) or {}
            count, tensors = state.get("step", 0), [p, *map(state.get, names)]
            counter = None
            if type(count) is torch.Tensor and count.dtype is torch.float64 and count.is_cpu:
                counter = _counter_at(count.data_ptr()) if count.numel() == 1 else None
            step = int(count if counter is None else counter.value) + 1
            method, every_row = None, False
            if moves_others and g.layout is not torch.strided:
                method = self._method(tensors, number, algorithm, step)
                every_row = method is None
            else:
                _flush_all(tensors)
            if (
                can_plan
                and counter is not None
                and self._add_planned(g, tensors, number, algorithm, step, method, every_row)
            ):
                self._counts.append((counter, step))
            else:
                with running_on(backend_for(p, "a parameter")):
                    self._add_general(g, p, number, algorithm, step, method, every_row)

    def _method(
        self, tensors: list[Any], number: int, algorithm: Algorithm, step: int
    ) -> Method | None:
        """Return how the rows without a gradient will be caught up, or None if they move now.

        Pending steps are flushed, unless this one can be added to their history.
        """
        p, method, reason = tensors[0], None, None
        table = state_of(p)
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

    def _add_planned(
        self,
        g: torch.Tensor,
        tensors: list[Any],
        number: int,
        algorithm: Algorithm,
        step: int,
        method: Method | None,
        every_row: bool,
    ) -> bool:
        """Add a step by its plan and return True, if the tensors are just as that expects."""
        p, sparse, call = tensors[0], g.is_sparse, algorithm.call_at(step)
        dtype, shape = p.dtype, p.shape
        if type(g) is not torch.Tensor or dtype not in FLOAT_TYPES or not p.is_cpu:
            return False
        shapes = (shape, *algorithm.state_shapes(shape).values())
        expected = _expectations(call.variant, dtype, shapes, sparse, every_row)
        if not expected or g.shape != shape or g.dtype is not dtype or not g.is_cpu:
            return False
        values, ids, rows = g, None, (0, 0)
        if sparse:
            values, ids = internals.coo_values(g), internals.coo_indices(g)
            (dimensions, count), start = ids.shape, ids.data_ptr()
            rows = start, count
            if dimensions != 1 or not ids.is_contiguous():
                return False
            if not index_kernel("are_rows", 3)(start, count, shape[0]):
                return False
        if values.layout is not torch.strided or values.is_neg() or not values.is_contiguous():
            return False
        addresses = [values.data_ptr()]
        for x, (kind, wanted) in zip(tensors, expected.types, strict=True):
            if x is None or x.dtype is not kind or x.shape != wanted or not x.is_cpu:
                return False
            if x.layout is not torch.strided or not x.is_contiguous():
                return False
            addresses.append(x.data_ptr())
        first, size = addresses[1], p.nbytes
        if 0 in addresses or first - values.nbytes < addresses[0] < first + size:
            return False
        seed = rounding_seed(algorithm.seed, step, number) if expected.seeded else None
        numbers = call.numbers if seed is None else (seed, *call.numbers)
        launch = expected.plan.prepare(*rows, addresses, numbers, (values, ids, tensors))
        self._launches[CPU].append(launch)
        self._spans.append((first, size))
        if method and ids is not None and (table := state_of(p)):
            deferred = DeferredStep(step, method, call, seed, ids.numpy()[0], tensors)
            self._deferred.append((table, CPU, deferred))
        return True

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
        if p.layout != torch.strided or not p.is_floating_point():
            raise TypeError(f"parameter {number} must be dense and real, not {p.layout} {p.dtype}")
        g = gradient_view(gradient)
        if g.shape != p.shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old, table = self._states.get(p) or {}, state_of(p)
        if any(old.get(name) is None for name in algorithm.optional_state):
            algorithm = algorithm.for_new_state()
        state = {
            name: state_table(p, old.get(name), name, shape, algorithm)
            for name, shape in algorithm.state_shapes(g.shape).items()
        }
        arrays = [
            WritableArray(view_of(x), name) for name, x in (("a parameter", p), *state.items())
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
        ]
        torch.autograd.graph.increment_version(self._parameters)
        complete(partial(self._change, updates))

    def _change(self, updates: list[Launch]) -> None:
        for update in updates:
            update()
        for counter, step in self._counts:
            counter.value = step
        for finish in self._afterwards:
            finish()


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
    dist.all_reduce(total := torch.tensor(values, dtype=torch.float64, device=device), group=group)
    return total.tolist()
