"""One step of a PyTorch optimizer: every parameter is checked, and then all change in one launch.

A parameter that a kernel can take as it is (`fits.py`) joins a bundle, which is launched straight
from its addresses, and may be kept for the next step (`bundle.py`). Any other parameter is checked
and converted first (`checks.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import compress
from operator import is_
from typing import Any

import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.kernels.unsummed import Unsummed, dense_values
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import is_better_dense
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.hook import CURRENT_CLASSES
from rowsparse.torch.diagnosis.causes import Reporter
from rowsparse.torch.optim.bundle import Bundle
from rowsparse.torch.optim.checks import checked_step
from rowsparse.torch.optim.fits import Fit, Fits
from rowsparse.torch.optim.gradients import as_summed, as_unsummed, gradient_of
from rowsparse.torch.optim.state import step_tensor
from rowsparse.torch.optim.update import GroupRule, Update
from rowsparse.torch.table.coo import assert_unchanged
from rowsparse.torch.table.pending import DeferredStep, Recording, prepare_recording
from rowsparse.torch.table.pending_gradient import Summed
from rowsparse.torch.table.store import Store, store_of
from rowsparse.torch.views import backend_for, tensor_of

_NO_STATE: dict[str, Any] = {}

_address = torch.Tensor.data_ptr


class KeptGroup:
    """What the last step has found out about one parameter group.

    Attributes:
        parameters: Its parameters then, of which the first had the number `first`.
        bundles: The bundles that were kept.
        rest: The numbered parameters that are in none of those.
    """

    def __init__(self) -> None:
        self.fits, self.first = Fits(), 0
        self.parameters: list[torch.Tensor] = []
        self.bundles: list[Bundle] = []
        self.rest: list[tuple[int, torch.Tensor]] = []

    def set_bundles(self, bundles: list[Bundle]) -> None:
        """Keep these bundles, and no others."""
        kept = {key for bundle in bundles for key in bundle.weights}
        numbered = enumerate(self.parameters, self.first)
        rest = []
        for number, p in numbered:
            if id(p) in kept:
                kept.remove(id(p))  # so that a repeat of it is among the rest
            else:
                rest.append((number, p))
        self.bundles, self.rest = bundles, rest

    def follow(self, parameters: Sequence[torch.Tensor], first: int) -> None:
        """Drop the bundles unless these are the parameters that they were made for."""
        is_same = (first, len(parameters)) == (self.first, len(self.parameters))
        if not (is_same and all(map(is_, parameters, self.parameters))):
            rest = [*enumerate(parameters, first)]
            self.parameters, self.first, self.bundles, self.rest = [*parameters], first, [], rest


class OptimizerStep:
    """Gathers the updates of one step. Subclass hooks must be off, and the tables' locks held.

    Args:
        states: The optimizer's state of each parameter.
        reporters: The `Reporter` of each parameter that is not a table, by the parameter's number.
        put_off: The `id` of each parameter that is left for a later step.
        sums: For each parameter that is one rank's part of a `DTensor`, by its `id`, the function
            that adds squared norms over all the parts.
    """

    def __init__(
        self,
        states: MutableMapping[torch.Tensor, Any],
        reporters: dict[int, Reporter],
        put_off: Container[int] = (),
        sums: Mapping[int, Callable[[list[float]], list[float]]] | None = None,
    ):
        self._states, self._reporters, self._put_off = states, reporters, put_off
        self._sums = sums
        self._updated: dict[int, torch.Tensor] = {}
        self._bundles: list[Bundle] = []
        self._renewed: list[Bundle] = []  # further ones, which were kept from the last step
        self._to_keep: list[tuple[KeptGroup, GroupRule, list[Bundle]]] = []
        self._general: dict[CurrentBackend, list[driver.ParameterStep]] = {}
        self._deferred: dict[CurrentBackend, list[DeferredStep]] = {}
        self._spans: list[tuple[int, int]] = []  # of the weights that are not in `_renewed`
        self._own_ids: list[tuple[torch.Tensor, Pattern]] = []  # GPU ids, and what they must equal
        self._afterwards: list[Callable[[], None]] = []

    def add_group(
        self, parameters: Sequence[torch.Tensor], first: int, rule: GroupRule, kept: KeptGroup
    ) -> list[tuple[int, torch.Tensor, GroupRule]]:
        """Check and add the steps of those parameters that have a gradient.

        The parameters are numbered from `first`. Any that is put off or was listed before needs a
        later step, and is returned with its number and rule.
        """
        kept.follow(parameters, first)
        is_transformed, updated, renewed = internals.is_transformed(), self._updated, []
        for bundle in () if is_transformed or self._put_off else kept.bundles:
            if updated.keys().isdisjoint(bundle.weights) and bundle.renew(rule, self._states):
                updated.update(bundle.weights)
                renewed.append(bundle)
        if len(renewed) < len(kept.bundles):
            kept.set_bundles(renewed)
        self._renewed += renewed
        repeats, updates, state_of = [], [], self._states.get
        for number, p in kept.rest:
            if id(p) in updated or id(p) in self._put_off:
                repeats.append((number, p, rule))
                continue
            store = store_of(p)
            if (g := gradient_of(p, store)) is None:
                continue
            updated[id(p)] = p
            update = Update(number, p, store, g, state_of(p, _NO_STATE), rule.names)
            if rule.moves_others:
                update.plan_other_rows(rule, self._reporters)
            elif not CURRENT_CLASSES.issuperset(map(type, update.tensors)):
                update.flush()
            for name in rule.algorithm.dropped_state:
                if name in update.state:
                    self._afterwards.append(partial(self._states[p].pop, name, None))
            updates.append(update)
        if rule.is_scaled or is_transformed:
            others = updates
        else:
            others = updates and self._add_bundles(rule, updates, kept)
        for update in others:
            with running_on(backend_for(update.tensors[0], "a parameter")):
                self._add_checked(rule.algorithm, update)
        return repeats

    def _add_bundles(self, rule: GroupRule, updates: list[Update], kept: KeptGroup) -> list[Update]:
        """Add the updates that a kernel can take as they are, and return the others."""
        for update in updates:
            g = update.gradient
            if not isinstance(g, torch.Tensor) or g.is_sparse:
                update.gradient = self._as_kernels_take_it(update)
        algorithm, others = rule.algorithm, []
        alike: dict[tuple[int, int], list[tuple[Update, Fit, list[int]]]] = defaultdict(list)
        for update, fit in zip(updates, kept.fits.of(algorithm, updates), strict=True):
            if fit and (addresses := _addresses(algorithm, update, fit)):
                alike[fit.bundle, update.step].append((update, fit, addresses))
            else:
                others.append(update)
        bundles = [Bundle(algorithm, *zip(*members, strict=True)) for members in alike.values()]
        for bundle, members in zip(bundles, alike.values(), strict=True):
            self._spans += bundle.spans
            for k, (update, *_) in enumerate(members):
                if update.method:
                    g, seed = update.gradient, bundle.seeds[k] if bundle.seeds else None
                    rows = g if type(g) is Unsummed else g.pattern.indices
                    self._defer(update, bundle.backend, bundle.call, seed, rows, update.tensors)
        self._bundles += bundles
        if kept.fits.are_steady and not self._put_off:
            self._to_keep.append((kept, rule, [x for x in bundles if x.can_be_kept]))
        return others

    def _as_kernels_take_it(self, update: Update) -> Any:
        """Return a sparse gradient as `Unsummed` or `Summed`, or as it is if neither will do.

        If every row takes the step, and the rows are so short that this is faster, it is dense.
        """
        g, p = update.gradient, update.tensors[0]
        g = as_unsummed(g, p) or (g if type(g) is Summed else as_summed(g, p, self._own_ids))
        if g is None:
            return update.gradient
        if not (update.every_row and is_better_dense(g.type.shape)):
            return g
        if type(g) is Unsummed:
            update.every_row, update.is_settled = False, update.is_settled and g is update.gradient
            return tensor_of(dense_values(g))
        if type(g) is not Summed or g.backend is not CPU:
            return g
        update.every_row = update.is_settled = False
        ids = tensor_of(g.pattern.indices)
        return g.values.new_zeros(g.type.shape).index_copy_(0, ids, g.values)

    def _defer(self, update: Update, device: CurrentBackend, *rest: Any) -> None:
        """Note that an update stays pending for other rows. `rest` is as in `DeferredStep`."""
        fields = update.store, device, update.step, update.method, *rest
        self._deferred.setdefault(device, []).append(tuple.__new__(DeferredStep, fields))

    def _add_checked(self, algorithm: Algorithm, update: Update) -> None:
        """Add the step of a parameter that is in no bundle, to run on the current backend."""
        checked, state = checked_step(algorithm, update)
        p, step, g = update.tensors[0], update.step, checked.gradient
        if self._sums and id(p) in self._sums:
            checked = checked._replace(sum_over_ranks=self._sums[id(p)])
        self._general.setdefault(backend(), []).append(checked)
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
        if not self._spans:  # The renewed bundles have been checked together before.
            return set()
        if not any(_overlaps([*self._spans, *(y for x in self._renewed for y in x.spans)])):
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
        on_cpu = Recording(launches[CPU], [], self._afterwards)
        for device, deferred in self._deferred.items():
            with running_on(device):
                of_gpu = Recording(launches[device], launches[device], self._afterwards)
                prepare_recording(deferred, on_cpu if device is CPU else of_gpu)
        for bundle in self._renewed:
            if bundle.defers:
                bundle.prepare_recording(on_cpu)
        bundles = self._renewed + self._bundles
        for bundle in bundles:
            launches[bundle.backend] += bundle.launches()
            self._afterwards.append(bundle.count_step)
        changes = [device.together(some) for device, some in launches.items() if some]
        if on_cpu.recording:
            changes.append(CPU.together(on_cpu.recording))
        torch.autograd.graph.increment_version(self._updated.values())
        complete(partial(_change, changes + self._afterwards, stores))
        for kept, rule, new in self._to_keep:
            for bundle in new:
                bundle.keep(rule, self._states)
            kept.set_bundles(kept.bundles + [x for x in new if x.can_be_kept])
        for bundle in bundles:
            bundle.release()


def _change(changes: list[Launch], stores: Sequence[Store]) -> None:
    for change in changes:
        change()
    for store in stores:
        store.has_stepped = True


def _addresses(algorithm: Algorithm, update: Update, fit: Fit) -> list[int] | None:
    """Return the addresses of an update's tensors, or None if a kernel cannot safely use them.

    That is so if any has no memory, if the gradient lies in the parameter's, or if the rule cannot
    be fused with the gradient's sum.
    """
    addresses, g = [*map(_address, update.tensors)], update.gradient
    if fit.fused is None:
        values = g.values if fit.kind.sparse else g
        start, first = _address(values), addresses[0]
        if not start or first - values.nbytes < start < first + fit.nbytes:
            return None
    elif fit.fused[algorithm.call_at(update.step).variant] is None:
        return None
    return None if 0 in addresses else addresses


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
