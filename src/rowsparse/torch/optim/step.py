"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

Parameters that are in a `Bundle` are updated straight from their addresses, which are read at every
step. Any other is checked and converted first, and is then launched by the same plan.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Container, MutableMapping, Sequence
from functools import lru_cache, partial
from itertools import chain, compress, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.binding import BoundProgram
from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.dtypes import HALVES
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.plans import is_better_dense, plan_update
from rowsparse.optim.replay import Replay
from rowsparse.optim.transition import REPLAY, UNCHANGED, Transition
from rowsparse.program.rounding import rounding_seed
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import assert_unchanged, known_pattern
from rowsparse.torch.dense_compat.gradient import SparseGradient, is_plain_rows, settle
from rowsparse.torch.dense_compat.hook import CURRENT_CLASSES, Watched
from rowsparse.torch.diagnosis.causes import NOT_CONVERTED, SMALL, Cause, Reporter
from rowsparse.torch.optim.bundles import Bundle, Division
from rowsparse.torch.optim.checks import checked_step
from rowsparse.torch.optim.state import step_tensor
from rowsparse.torch.table.pending import DeferredStep, Method
from rowsparse.torch.table.store import Store, flush, own_store, store_of
from rowsparse.torch.views import backend_for

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = SMALL, 2 * SMALL
_FEWEST_TO_REPEAT = 4  # fewer launches are packed faster one by one
_SHORT_ROW_FACTOR = 32  # for rows that are too short to fill the vectors of a replay

_BE_LAZY = "Pass lazy=True, which leaves alone the rows that a gradient lacks, for another result"

_counter_at = ctypes.c_double.from_address  # which sets a step count faster than its tensor does
_address = torch.Tensor.data_ptr


class GroupRule(NamedTuple):
    """The algorithm of a parameter group, and the facts about it that every step needs."""

    algorithm: Algorithm
    names: tuple[str, ...]  # the names of its tables of state
    moves_others: bool  # whether a step moves the rows that a sparse gradient lacks
    is_scaled: bool  # whether the update needs norms of the whole tensor, which bundles cannot give

    @classmethod
    def of(cls, algorithm: Algorithm, lazy: bool) -> "GroupRule":
        """Return the rule of a group that has this algorithm."""
        is_scaled = isinstance(algorithm, ScaledByNorms)
        moves_others = not lazy and (is_scaled or algorithm.zero_gradient() is not UNCHANGED)
        return cls(algorithm, tuple(algorithm.state_shapes(())), moves_others, is_scaled)


class _DenseUpdates(NamedTuple):
    """The updates of a bundle with dense gradients, which differ only in their first arguments."""

    backend: CurrentBackend
    kernel: BoundProgram
    rows: int
    columns: list[Sequence[int]]  # one list for each argument that differs between parameters
    numbers: Sequence[float]  # the arguments that all parameters share
    memory: object  # keeps the tensors behind the addresses alive


class OptimizerStep:
    """Gathers the updates of one step. Subclass hooks must be off, and the tables' locks held.

    Args:
        states: The optimizer's state of each parameter.
        reporters: The `Reporter` of each parameter that is not a table, by the parameter's number.
        put_off: The `id` of each parameter that is left for a later step.
    """

    def __init__(
        self,
        states: MutableMapping[torch.Tensor, Any],
        reporters: dict[int, Reporter],
        put_off: Container[int] = (),
    ):
        self._states, self._reporters, self._put_off = states, reporters, put_off
        self._updated: dict[int, torch.Tensor] = {}
        self._launches: dict[CurrentBackend, list[Launch]] = defaultdict(list)
        self._dense: list[_DenseUpdates] = []
        self._general: dict[CurrentBackend, list[driver.ParameterStep]] = defaultdict(list)
        self._deferred: list[tuple[Store, CurrentBackend, DeferredStep]] = []
        self._spans: list[tuple[int, int]] = []  # the first address and the bytes of each weight
        self._counts: list[tuple[Sequence[torch.Tensor], int]] = []  # step counts, and new value
        self._own_ids: list[tuple[torch.Tensor, Any]] = []  # GPU ids, and their expected patterns
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, rule: GroupRule, division: Division
    ) -> list[tuple[int, torch.Tensor, GroupRule]]:
        """Check and add the steps of those parameters that have a gradient.

        The parameters are numbered from `first`. Any that is put off or was listed before needs a
        later step, and is returned with its number and rule.
        """
        repeats, updated, numbers, weights, gradients = [], self._updated, [], [], []
        for number, p in enumerate(parameters, first):
            if id(p) in updated or id(p) in self._put_off:
                repeats.append((number, p, rule))
            elif (g := p.grad) is not None:
                updated[id(p)] = p
                numbers.append(number)
                weights.append(p)
                gradients.append(settle(g) if type(g) is SparseGradient else g)
        if weights:
            self._add(rule, division, numbers, weights, gradients)
        return repeats

    def _add(
        self,
        rule: GroupRule,
        division: Division,
        numbers: list[int],
        weights: list[Any],
        gradients: list[Any],
    ) -> None:
        """Decide what becomes of the rows that the gradients lack, and add the steps."""
        algorithm, names, moves_others, is_scaled = rule
        states: list[Any] = [*map(self._states.get, weights, repeat({}))]
        counts = [*map(dict.get, states, repeat("step"), repeat(0))]
        tables = [weights, *[[*map(dict.get, states, repeat(name))] for name in names]]
        steps = [int(count) + 1 for count in counts]
        methods: list[Method | None] = [None] * len(weights)
        every_row = [False] * len(weights)
        all_current = CURRENT_CLASSES.issuperset(map(type, chain(*tables)))
        for k, g in enumerate(gradients) if moves_others or not all_current else ():
            if moves_others and g.layout is not torch.strided and not _stores_every_row(g):
                methods[k] = self._method([x[k] for x in tables], numbers[k], algorithm, steps[k])
                every_row[k] = methods[k] is None
                if every_row[k] and not is_scaled and (dense := _dense_if_better(g)) is not None:
                    gradients[k], every_row[k] = dense, False
            elif not all_current:
                _flush_all([x[k] for x in tables])
        if is_scaled or internals.is_transformed():
            others = [*range(len(weights))]
        else:
            division.update(algorithm, [counts, gradients, *tables], every_row)
            columns: list[Sequence[Any]] = [numbers, steps, methods, counts, gradients, *tables]
            others = [*division.others]
            for bundle in division.bundles:
                if not self._add_bundle(algorithm, bundle, *map(bundle.pick, columns)):
                    for k in bundle.members:
                        if not self._add_bundle(algorithm, bundle, *([x[k]] for x in columns)):
                            others.append(k)
        for k in sorted(others):
            with running_on(backend_for(p := weights[k], "a parameter")):
                step = algorithm, numbers[k], steps[k], p, gradients[k], states[k], every_row[k]
                self._add_checked(*checked_step(*step), p, methods[k])

    def _add_bundle(self, algorithm: Algorithm, bundle: Bundle, *members: Sequence[Any]) -> bool:
        """Add the steps of some members of a bundle, or return False and add nothing.

        It fails if their step counts differ, or if a kernel cannot safely use their memory or ids.
        The caller then tries each member alone, and finally `checked_step`. `members` are parallel
        lists of numbers, steps, methods of catch-up, step counts, gradients, weights and state.
        """
        kind, device, size, *_ = bundle
        numbers, steps, methods, counts, gradients, *tables = members
        step = steps[0]
        values = [*map(internals.coo_values, gradients)] if kind.sparse else gradients
        columns: list[Sequence[int]] = [[*map(_address, x)] for x in (values, *tables)]
        if steps.count(step) < len(steps) or 0 in chain(*columns):
            return False
        for x, start, first in zip(values, columns[0], columns[1], strict=True):
            if first - (x.nbytes if kind.sparse else size) < start < first + size:
                return False
            if kind.sparse and (x.is_neg() or not x.is_contiguous()):
                return False
        call = algorithm.call_at(step)
        kernel, height, rows_per_row = plan_update(call.variant, kind, device)
        seeds: Sequence[Any] = [None] * len(steps)
        if kind.dtype in HALVES:
            columns.append(seeds := [rounding_seed(algorithm.seed, step, k) for k in numbers])
        if not kind.sparse:
            arguments = [columns[0], *columns]  # The index is not read.
            rows = height * rows_per_row
            self._dense.append(
                _DenseUpdates(device, kernel, rows, arguments, call.numbers, members)
            )
        else:
            all_ids = [self._checked_ids(g, height, device) for g in gradients]
            if any(ids is None for ids in all_ids):
                return False
            launches = self._launches[device]
            for ids, x, words in zip(all_ids, values, zip(*columns, strict=True), strict=True):
                index = device.places_of_rows(ids, len(ids), height) if kind.every_row else ids
                words = device.address(index), *words, *call.numbers
                memory = index, x, members
                launches.append(kernel.at_addresses(len(index) * rows_per_row, words, memory))
            for method, seed, ids, *tensors in zip(methods, seeds, all_ids, *tables, strict=True):
                if method:
                    self._defer(DeferredStep(step, method, call, seed, ids, tensors), device)
        self._spans += zip(columns[1], repeat(size))
        self._counts.append((counts, step))
        return True

    def _defer(self, step: DeferredStep, device: CurrentBackend) -> None:
        self._deferred.append((own_store(step.tensors[0]), device, step))

    def _checked_ids(self, g: torch.Tensor, height: int, device: CurrentBackend) -> Any:
        """Return a COO gradient's ids, if they are sure to be rows that are distinct and sorted."""
        ids = internals.coo_indices(g)
        if device is CPU:
            array = ids.numpy()
            rows = array[0] if len(array) == 1 and array.flags.c_contiguous else None
            return rows if rows is not None and kernels.are_rows(rows, len(rows), height) else None
        if (pattern := known_pattern(ids, height)) is None:
            return None
        self._own_ids.append((ids, pattern))
        return pattern.indices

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
            small = SMALL_FOR_REPLAY * (_SHORT_ROW_FACTOR if is_better_dense(p.shape) else 1)
            method = Replay.of(algorithm.call_at(step)) if p.numel() > small else None
        elif isinstance(answer, Transition):
            method = answer if p.numel() > SMALL_FOR_CLOSED_FORM else None
        else:
            raise TypeError(
                f"zero_gradient must return UNCHANGED, REPLAY or a Transition: {answer}"
            )
        if store and method:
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

    def _add_checked(
        self,
        checked: driver.ParameterStep,
        state: dict[str, torch.Tensor],
        p: torch.Tensor,
        method: Method | None,
    ) -> None:
        """Add the step of a parameter that is in no bundle, to run on the current backend."""
        algorithm, step, _, g, *_ = checked
        self._general[backend()].append(checked)
        self._spans.append(_span_of(p))
        states = self._states  # A function that referred to `self` would make a cycle.
        self._afterwards.append(lambda: states[p].update(state, step=step_tensor(step)))
        if method and isinstance(g, RowSparseArray) and (store := store_of(p)):
            call, tensors = algorithm.call_at(step), [p, *state.values()]
            if not store.continues_with(method, step, tensors):  # The state may be a new one.
                store.flush()
            deferred = DeferredStep(step, method, call, checked.seed(), g._pattern.indices, tensors)
            self._defer(deferred, backend())

    def overlapping(self) -> set[int]:
        """Return the `id` of each parameter that shares memory with an earlier one.

        If there are any, this step must not be taken: its updates would run side by side.
        """
        if len(self._spans) < 2 or not _any_overlap(tuple(self._spans)):
            return set()
        firsts, sizes = np.array([*map(_span_of, self._updated.values())]).T
        overlaps = (firsts[:, None] < firsts + sizes) & (firsts < (firsts + sizes)[:, None])
        return set(compress(self._updated, np.tril(overlaps, -1).any(1)))

    def take(self, stores: Sequence[Store]) -> None:
        """Update the parameters. An interrupted update is finished before the exception goes on."""
        if self._own_ids:
            assert_unchanged(self._own_ids)
        for device, steps in self._general.items():
            with running_on(device):
                self._launches[device] += driver.prepare(steps)
        for store, device, deferred in self._deferred:
            launches, finish = store.prepare(deferred, device)
            self._launches[device] += launches
            self._afterwards.append(finish)
        for device, kernel, rows, columns, numbers, memory in self._dense:
            self._launches[device] += (
                [
                    kernel.at_addresses(rows, (*x, *numbers), memory)
                    for x in zip(*columns, strict=True)
                ]
                if len(columns[0]) < _FEWEST_TO_REPEAT
                else [kernel.repeated(rows, columns, numbers, memory)]
            )
        updates = [device.together(launches) for device, launches in self._launches.items()]
        torch.autograd.graph.increment_version(self._updated.values())
        complete(partial(self._change, updates, stores))

    def _change(self, updates: list[Launch], stores: Sequence[Store]) -> None:
        for update in updates:
            update()
        for counts, step in self._counts:
            for counter in map(_counter_at, map(_address, counts)):
                counter.value = step
        for finish in self._afterwards:
            finish()
        for store in stores:
            store.has_stepped = True


def _stores_every_row(g: torch.Tensor) -> bool:
    """Return whether a sparse gradient leaves no row whose step could be deferred."""
    is_full = g.is_sparse and g.sparse_dim() == 1 and internals.coo_count(g) == len(g)
    return is_full and g.is_coalesced()


def _dense_if_better(g: torch.Tensor) -> torch.Tensor | None:
    """Return a gradient in dense form if its rows are so short that this is faster, or None.

    This is done only on the CPU, where `index_copy_` checks the ids.
    """
    if not (is_better_dense(g.shape) and g.is_cpu and is_plain_rows(g) and g.is_coalesced()):
        return None
    values = internals.coo_values(g).detach()
    return values.new_zeros(g.shape).index_copy_(0, internals.coo_indices(g)[0], values)


def _span_of(p: torch.Tensor) -> tuple[int, int]:
    """Return the first address and the size of memory that holds all of a tensor."""
    if p.is_contiguous():
        return p.data_ptr(), p.nbytes
    return (storage := p.untyped_storage()).data_ptr(), len(storage)


def _flush_all(tensors: Sequence[object]) -> None:
    """Bring a weight and its state up to date."""
    for x in tensors:
        if isinstance(x, Watched):
            flush(x)


@lru_cache(maxsize=16)
def _any_overlap(spans: tuple[tuple[int, int], ...]) -> bool:
    """Return whether any two weights share memory, and so cannot be updated side by side."""
    return any(a + size > b for (a, size), (b, _) in pairwise(sorted(spans)))
