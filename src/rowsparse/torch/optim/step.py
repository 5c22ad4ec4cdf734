"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

A parameter that fits a bundle (`bundles.py`) is updated straight from its addresses, which are read
at every step. Any other is checked and converted first (`checks.py`).
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Container, MutableMapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE, array_type
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.dtypes import HALVES
from rowsparse.kernels.unsummed import Unsummed, over_segments
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import RuleCall, is_better_dense, plan_update
from rowsparse.program.rounding import rounding_seed
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.gradient import SparseGradient, is_plain_rows, settle
from rowsparse.torch.dense_compat.hook import CURRENT_CLASSES
from rowsparse.torch.diagnosis.causes import Reporter
from rowsparse.torch.optim.bundles import Division, Fit
from rowsparse.torch.optim.checks import checked_step
from rowsparse.torch.optim.state import step_tensor
from rowsparse.torch.optim.update import GroupRule, Update
from rowsparse.torch.table.coo import assert_unchanged, known_pattern
from rowsparse.torch.table.pending import DeferredStep, prepare_recording
from rowsparse.torch.table.pending_gradient import Summed, summed
from rowsparse.torch.table.store import Store, store_of
from rowsparse.torch.views import FLOAT_TYPES, backend_for, tensor_of

_FEWEST_TO_REPEAT = 4  # fewer launches are packed faster one by one
_NO_STATE: dict[str, Any] = {}

_counter_at = ctypes.c_double.from_address  # which sets a step count faster than its tensor does
_address = torch.Tensor.data_ptr


class _Bundle(NamedTuple):
    """Updates that one call of the rule serves, and that differ only in their first arguments."""

    call: RuleCall
    updates: list[Update]
    fits: list[Fit]
    arguments: list[list[int]]  # of each update: the addresses of its tensors, and then any seed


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
        self._bundles: list[_Bundle] = []
        self._general: dict[CurrentBackend, list[driver.ParameterStep]] = defaultdict(list)
        self._deferred: dict[CurrentBackend, list[DeferredStep]] = defaultdict(list)
        self._spans: list[tuple[int, int]] = []  # the first address and the bytes of each weight
        self._own_ids: list[tuple[torch.Tensor, Pattern]] = []  # GPU ids, and what they must equal
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, rule: GroupRule, division: Division
    ) -> list[tuple[int, torch.Tensor, GroupRule]]:
        """Check and add the steps of those parameters that have a gradient.

        The parameters are numbered from `first`. Any that is put off or was listed before needs a
        later step, and is returned with its number and rule.
        """
        repeats, updates, updated, state_of = [], [], self._updated, self._states.get
        for number, p in enumerate(parameters, first):
            if id(p) in updated or id(p) in self._put_off:
                repeats.append((number, p, rule))
                continue
            store = store_of(p)
            g: Any = store and store.pending_gradient(p)
            if g is None and (g := p.grad) is None:
                continue
            if type(g) is SparseGradient:
                settle(g)
            updated[id(p)] = p
            update = Update(number, p, store, g, state_of(p, _NO_STATE), rule.names)
            if rule.moves_others:
                update.plan_other_rows(rule, self._reporters)
            elif not CURRENT_CLASSES.issuperset(map(type, update.tensors)):
                update.flush()
            updates.append(update)
        if rule.is_scaled or internals.is_transformed():
            others = updates
        else:
            others = updates and self._add_bundles(rule.algorithm, updates, division)
        for update in others:
            with running_on(backend_for(update.tensors[0], "a parameter")):
                self._add_checked(rule.algorithm, update)
        return repeats

    def _add_bundles(
        self, algorithm: Algorithm, updates: list[Update], division: Division
    ) -> list[Update]:
        """Add the updates that a kernel can take as they are, and return the others."""
        for update in updates:
            g = update.gradient
            if update.every_row or (isinstance(g, torch.Tensor) and g.is_sparse):
                update.gradient = self._as_kernels_take_it(update)
        bundles: dict[tuple[int, int], _Bundle] = {}
        others = []
        for update, fit in zip(updates, division.fits(algorithm, updates), strict=True):
            if fit is None or (arguments := _addresses(update, fit)) is None:
                others.append(update)
                continue
            bundle = bundles.get(key := (fit.bundle, update.step))
            call = bundle.call if bundle else algorithm.call_at(update.step)
            if fit.fused is not None and fit.fused[call.variant] is None:
                others.append(update)
                continue
            if bundle is None:
                bundle = bundles[key] = _Bundle(call, [], [], [])
            seed = None
            if fit.kind.dtype in HALVES:
                arguments.append(seed := rounding_seed(algorithm.seed, update.step, update.number))
            if update.method:
                g = update.gradient
                rows = g if type(g) is Unsummed else g.pattern.indices
                self._defer(update, fit.backend, call, seed, rows, update.tensors)
            bundle.updates.append(update)
            bundle.fits.append(fit)
            bundle.arguments.append(arguments)
            self._spans.append((arguments[0], fit.nbytes))
        self._bundles += bundles.values()
        return others

    def _as_kernels_take_it(self, update: Update) -> Any:
        """Return a sparse gradient as `Summed` if its ids are sure to be valid, or else as it is.

        If every row takes the step, and the rows are so short that this is faster, it is dense.
        """
        g = update.gradient
        if type(g) is Unsummed:
            g = summed([g])[0]
        elif type(g) is not Summed and (g := self._checked_rows(g)) is None:
            return update.gradient
        if not (update.every_row and g.backend is CPU and is_better_dense(g.type.shape)):
            return g
        update.every_row = False
        ids = tensor_of(g.pattern.indices)
        return g.values.new_zeros(g.type.shape).index_copy_(0, ids, g.values)

    def _checked_rows(self, g: torch.Tensor) -> Summed | None:
        """View a COO gradient whose ids are sure to be rows that are distinct and sorted."""
        if not is_plain_rows(g) or g.dtype not in FLOAT_TYPES or internals.has_own_dispatch(g):
            return None
        ids, values, shape = internals.coo_indices(g), internals.coo_values(g), tuple(g.shape)
        if values.is_neg() or not values.is_contiguous():
            return None
        if (device := backend_for(g, "a gradient")) is CPU:
            rows = ids.numpy()[0]
            if not (rows.flags.c_contiguous and kernels.are_rows(rows, len(rows), shape[0])):
                return None
            pattern = Pattern(rows)
        elif known := known_pattern(ids, shape[0]):
            self._own_ids.append((ids, pattern := known))
        else:
            return None
        return Summed(array_type(shape, FLOAT_TYPES[g.dtype], ROW_SPARSE), device, pattern, values)

    def _defer(self, update: Update, device: CurrentBackend, *rest: Any) -> None:
        """Note that an update stays pending for other rows. `rest` is as in `DeferredStep`."""
        fields = update.store, device, update.step, update.method, *rest
        self._deferred[device].append(tuple.__new__(DeferredStep, fields))

    def _add_checked(self, algorithm: Algorithm, update: Update) -> None:
        """Add the step of a parameter that is in no bundle, to run on the current backend."""
        checked, state = checked_step(algorithm, update)
        p, step, g = update.tensors[0], update.step, checked.gradient
        self._general[backend()].append(checked)
        self._spans.append(_span_of(p))
        states = self._states  # A function that referred to `self` would make a cycle.
        self._afterwards.append(lambda: states[p].update(state, step=step_tensor(step)))
        if update.method and update.store and isinstance(g, RowSparseArray):
            call, tensors = checked.algorithm.call_at(step), [p, *state.values()]
            if not update.store.continues_with(update.method, step, tensors):  # as for a new state
                update.store.flush()
            self._defer(update, backend(), call, checked.seed(), g._pattern.indices, tensors)

    def overlapping(self) -> set[int]:
        """Return the `id` of each parameter that shares memory with an earlier one.

        If there are any, this step must not be taken: its updates would run side by side.
        """
        if len(self._spans) < 2 or not any(_overlaps(self._spans)):
            return set()
        spans = [*map(_span_of, self._updated.values())]
        shared = list(compress(range(len(spans)), _overlaps(spans)))
        later = {
            k for k in shared for j in shared if j < k and any(_overlaps([spans[j], spans[k]]))
        }
        return {key for k, key in enumerate(self._updated) if k in later}

    def take(self, stores: Sequence[Store]) -> None:
        """Update the parameters. An interrupted update is finished before the exception goes on."""
        if self._own_ids:
            assert_unchanged(self._own_ids)
        launches: dict[CurrentBackend, list[Launch]] = defaultdict(list)
        for device, steps in self._general.items():
            with running_on(device):
                launches[device] += driver.prepare(steps)
        last: list[Launch] = []
        for device, deferred in self._deferred.items():
            with running_on(device):
                marking, recording, finishing = prepare_recording(deferred)
            launches[device] += marking
            (last if device is CPU else launches[device]).extend(recording)
            self._afterwards += finishing
        for bundle in self._bundles:
            launches[bundle.fits[0].backend] += _launches(bundle)
        changes = [device.together(some) for device, some in launches.items()]
        changes += [CPU.together(last)] if last else []
        torch.autograd.graph.increment_version(self._updated.values())
        complete(partial(self._change, changes, stores))

    def _change(self, changes: list[Launch], stores: Sequence[Store]) -> None:
        for change in changes:
            change()
        for bundle in self._bundles:
            for update in bundle.updates:
                _counter_at(_address(update.count)).value = update.step
        for finish in self._afterwards:
            finish()
        for store in stores:
            store.has_stepped = True


def _addresses(update: Update, fit: Fit) -> list[int] | None:
    """Return the addresses of an update's tensors, or None if a kernel cannot safely use them.

    That is so if any has no memory, or if the gradient lies in the parameter's.
    """
    addresses, g = [*map(_address, update.tensors)], update.gradient
    if fit.fused is None:
        values = g.values if fit.kind.sparse else g
        start, first = _address(values), addresses[0]
        if not start or first - values.nbytes < start < first + fit.nbytes:
            return None
    return None if 0 in addresses else addresses


def _launches(bundle: _Bundle) -> list[Launch]:
    """Return the launches of a bundle's updates. The tables' histories must be ready for them."""
    call, updates, fits, arguments = bundle
    _, kind, device, _, fused = fits[0]
    gradients = [update.gradient for update in updates]
    if fused is not None:
        programs: list[Any] = [fit.fused[call.variant] for fit in fits]  # type: ignore[index]
        histories = [x.store.history.address if x.method else 0 for x in updates]  # type: ignore[union-attr]
        own, shared = [*zip(*arguments, strict=True)], call.numbers
        return [
            over_segments(
                programs, gradients, histories=histories, own=own, shared=shared, memory=updates
            )
        ]
    kernel, height, rows_per_row = plan_update(call.variant, kind, device)
    if not kind.sparse and len(updates) >= _FEWEST_TO_REPEAT:
        values = [*map(_address, gradients)]  # A dense update does not read its index.
        columns = [values, values, *zip(*arguments, strict=True)]
        return [kernel.repeated(height * rows_per_row, columns, call.numbers, updates)]
    launches = []
    for g, own_words in zip(gradients, arguments, strict=True):
        index, rows, first = None, height, (0, _address(g.values if kind.sparse else g))
        if kind.sparse:
            ids = g.pattern.indices
            index = device.places_of_rows(ids, len(ids), height) if kind.every_row else ids
            rows, first = len(index), (device.address(index), first[1])
        words = *first, *own_words, *call.numbers
        launches.append(kernel.at_addresses(rows * rows_per_row, words, (index, updates)))
    return launches


def _span_of(p: torch.Tensor) -> tuple[int, int]:
    """Return the first address and the size of memory that holds all of a tensor."""
    if p.is_contiguous():
        return p.data_ptr(), p.nbytes
    return (storage := p.untyped_storage()).data_ptr(), len(storage)


def _overlaps(spans: Sequence[tuple[int, int]]) -> list[bool]:
    """Return, for each span of memory, whether it shares any with another."""
    found, end, last = [False] * len(spans), 0, 0
    for k in sorted(range(len(spans)), key=spans.__getitem__):
        first, size = spans[k]
        if first < end and size:
            found[k] = found[last] = True
        if first + size > end:
            end, last = first + size, k
    return found
