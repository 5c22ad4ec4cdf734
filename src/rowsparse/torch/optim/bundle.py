"""Updates that one call of a rule serves, and that can be repeated at the next step."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import numpy as np
import torch

from rowsparse.backends import backend, requested_backend
from rowsparse.backends.cpu.callable import step_kernels
from rowsparse.backends.interrupts import Launch
from rowsparse.kernels.unsummed import Unsummed, dense_values, over_segments
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import RuleCall, plan_update
from rowsparse.optim.step_history import Ring, StepHistory
from rowsparse.program.rounding import needs_seed, rounding_seed
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.hook import stored_gradient
from rowsparse.torch.optim.fits import Fit
from rowsparse.torch.optim.gradients import as_unsummed, gradient_of
from rowsparse.torch.optim.update import GroupRule, Update
from rowsparse.torch.table.pending import Recording
from rowsparse.torch.views import tensor_of

_FEWEST_TO_REPEAT = 4  # fewer launches are packed faster one by one
_NONES = repeat(None)

_address = torch.Tensor.data_ptr
_first, _history, _ring = itemgetter(0), attrgetter("history"), attrgetter("ring")


class Bundle:
    """Updates of the same step that fit one kernel, or that all have `Unsummed` gradients.

    A bundle is built from updates that have passed every check. If it is then kept, `renew` makes
    it that of the next step, by finding that nothing has changed which those checks depend on. Its
    loops run in C, which takes a fraction of the time. Between steps it holds no gradient or
    state.

    Attributes:
        weights: The parameters, by their `id`.
        spans: The first address and the bytes of each.
        defers: Whether any table's step stays pending for the rows without a gradient.
        can_be_kept: Whether its gradients are of a kind that `renew` takes, and what becomes of the
            rows that they lack depends only on what `renew` checks.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        updates: Sequence[Update],
        fits: Sequence[Fit],
        addresses: Sequence[Sequence[int]],
    ):
        """`addresses` has those of each update's `tensors`."""
        self._fits, (_, self._kind, self.backend, _, fused) = fits, fits[0]
        self._is_fused, self._numbers = fused is not None, [x.number for x in updates]
        self._is_seeded = needs_seed(self._kind.dtypes)
        self._weights = [x.tensors[0] for x in updates]
        self.weights = {id(p): p for p in self._weights}
        self.spans = [(x[0], fit.nbytes) for x, fit in zip(addresses, fits, strict=True)]
        self._columns = [*zip(*addresses, strict=True)]
        self._counts = np.array([_address(x.count) for x in updates])
        self._stores: list[Any] = [x.store for x in updates]
        self._tables = [k for k, store in enumerate(self._stores) if store]
        self._is_deferred = [x.method is not None for x in updates]
        self._made_dense = {  # the type of each pending gradient that was made dense
            k: x.store.gradient_parts[0].type
            for k, x in enumerate(updates)
            if not self._kind.sparse and x.store and x.store.gradient_parts
        }
        self._every_row = [k for k, x in enumerate(updates) if x.every_row]
        self.defers = True in self._is_deferred
        self.can_be_kept = (self._is_fused or not self._kind.sparse) and all(
            x.is_settled for x in updates
        )
        self._programs: tuple[object, list[Any]] = None, []  # a variant, and its fused programs
        self._begin(algorithm, updates[0].step, [x.gradient for x in updates], updates)

    def _begin(self, algorithm: Algorithm, step: int, gradients: list[Any], memory: object) -> None:
        self.step, self.call = step, algorithm.call_at(step)
        self._gradients, self._memory = gradients, memory
        self.seeds: list[int] = []
        if self._is_seeded:
            self.seeds = [rounding_seed(algorithm.seed, step, k) for k in self._numbers]

    def launches(self) -> list[Launch]:
        """Return the launches of the updates. The tables' histories must be ready for them."""
        call, gradients, memory = self.call, self._gradients, (self._gradients, self._memory)
        columns = [*self._columns, self.seeds] if self.seeds else self._columns
        if self._is_fused:
            for k in self._every_row:
                gradients[k] = gradients[k].with_every_row()
            histories = self._history_addresses() if self.defers else ()
            programs = self._fused_programs(call)
            return [
                over_segments(programs, gradients, (), histories, columns, call.numbers, memory)
            ]
        kind, device = self._kind, self.backend
        kernel, height, rows_per_row = plan_update(call.variant, kind, device)
        values = [*map(_address, [g.values for g in gradients] if kind.sparse else gradients)]
        if not kind.sparse and len(values) >= _FEWEST_TO_REPEAT:  # It does not read its index.
            rows = height * rows_per_row
            return [kernel.repeated(rows, [values, values, *columns], call.numbers, memory)]
        launches = []
        for g, *arguments in zip(gradients, values, *columns, strict=True):
            index, rows = None, height
            if kind.sparse:
                ids = g.pattern.indices
                index = device.places_of_rows(ids, len(ids), height) if kind.every_row else ids
                rows = len(index)
            words = 0 if index is None else device.address(index), *arguments, *call.numbers
            launches.append(kernel.at_addresses(rows * rows_per_row, words, (index, memory)))
        return launches

    def _history_addresses(self) -> list[int]:
        pairs = zip(self._stores, self._is_deferred)  # noqa: B905
        return [store.history.address if is_deferred else 0 for store, is_deferred in pairs]

    def _fused_programs(self, call: RuleCall) -> list[Any]:
        if self._programs[0] is not call.variant:
            self._programs = call.variant, [x.fused[call.variant] for x in self._fits]  # type: ignore[index]
        return self._programs[1]

    def count_step(self) -> None:
        """Set the step counts in the optimizer's state. Calling this twice does no harm."""
        step_kernels.set_counts(self._counts, len(self._counts), self.step)

    def release(self) -> None:
        """Let go of the gradients and the state."""
        self._gradients, self._memory = [], None

    # The next step

    def _tensors(self, states: Mapping[torch.Tensor, Any], names: Sequence[str]) -> list[Any]:
        """Return the parameters, each kind of their state, and then their step counts."""
        own, tensors = [*map(states.get, self._weights, repeat({}))], self._weights.copy()
        for name in (*names, "step"):
            tensors += map(dict.get, own, repeat(name))
        return tensors

    def keep(self, rule: GroupRule, states: Mapping[torch.Tensor, Any]) -> None:
        """Note all that `renew` has to find unchanged. The step must just have been taken."""
        tensors = self._tensors(states, rule.names)
        self._facts = rule[1:], backend(), requested_backend()
        self._are_alike, self._addresses = internals.guard_for(tensors), [*map(_address, tensors)]
        if self._is_fused:
            self._parts: list[Any] = [
                store.gradient_parts if store else [] for store in self._stores
            ]
            self._ones = [1] * len(self._parts)  # how many parts each must have
            self._types = [g.type for g in self._gradients]
        else:
            self._gradients_are_alike = internals.guard_for(self._gradients)
        self._stores_behind = [
            x for x, yes in zip(self._stores, self._is_deferred, strict=True) if yes
        ]
        self._histories: list[StepHistory] = [*map(_history, self._stores_behind)]
        self._rings: list[Ring] = [*map(_ring, self._histories)]
        self._by_ring: dict[Ring, list[StepHistory]] = {}
        for ring, history in zip(self._rings, self._histories, strict=True):
            self._by_ring.setdefault(ring, []).append(history)
        # Where the deferred ones are among `tensors`, which lists one column after another.
        self._places = [k for k, yes in enumerate(self._is_deferred * len(self._columns)) if yes]
        self._holders = self._holders_of(tensors)
        self.can_be_kept = all(history.is_callable for history in self._histories)

    def _holders_of(self, tensors: list[Any]) -> object:
        """Return what changes if a deferred tensor is replaced, or its memory gets a new holder."""
        deferred = [*map(tensors.__getitem__, self._places)]
        return [*map(id, deferred)], internals.holders_of_each(deferred)

    def renew(self, rule: GroupRule, states: Mapping[torch.Tensor, Any]) -> bool:
        """Become the bundle of the next step and return True, if that needs no other check."""
        if self._facts != (rule[1:], backend(), requested_backend()):
            return False
        tensors = self._tensors(states, rule.names)
        if not self._are_alike(*tensors) or [*map(_address, tensors)] != self._addresses:
            return False
        if not step_kernels.counts_are(self._counts, len(self._counts), self.step):
            return False
        if self._histories and not (
            [*map(_history, self._stores_behind)] == self._histories
            and [*map(_ring, self._histories)] == self._rings
            and all([ring.step == self.step for ring in self._by_ring])
            and self._holders_of(tensors) == self._holders
        ):
            return False
        gradients = self._sparse_gradients() if self._is_fused else self._dense_gradients()
        if gradients is None:
            return False
        self._begin(rule.algorithm, self.step + 1, gradients, tensors)
        return not self._is_fused or None not in self._fused_programs(self.call)

    def _sparse_gradients(self) -> list[Any] | None:
        """Return the gradients as `Unsummed`, if each is like that of the last step."""
        parts, weights = self._parts, self._weights
        is_usual = [*map(len, parts)] == self._ones and not any(
            map(is_not, map(stored_gradient, weights), _NONES)
        )
        gradients = [*map(_first, parts)] if is_usual else []
        if {*map(type, gradients)} != {Unsummed}:
            gradients = [*map(as_unsummed, map(gradient_of, weights, self._stores), weights)]
        return gradients if all(gradients) and [*map(_first, gradients)] == self._types else None

    def _dense_gradients(self) -> list[Any] | None:
        """Return the gradients if each is like that of the last step, in memory of its own."""
        gradients: list[Any] = [*map(stored_gradient, self._weights)]
        for k in self._tables:
            g, kind = self._stores[k].pending_gradient(self._weights[k]), self._made_dense.get(k)
            if type(g) is Unsummed and g.type == kind:
                gradients[k] = tensor_of(dense_values(g))
            elif self._stores[k].gradient_parts:
                return None
        if not self._gradients_are_alike(*gradients):
            return None
        for start, (first, size) in zip(map(_address, gradients), self.spans):  # noqa: B905
            if not start or first - size < start < first + size:
                return None
        return gradients

    def prepare_recording(self, recording: Recording) -> None:
        """Add what records a renewed step in the histories of the tables that defer it."""
        pairs = zip(self._stores, self.seeds, strict=False)
        seed_of = {store.history: seed for store, seed in pairs if store}
        for ring, histories in self._by_ring.items():
            seeds = [*map(seed_of.get, histories)]
            launches, finish = ring.prepare_step(histories, self.call, seeds)
            recording.recording.extend(launches)
            recording.finishing.append(finish)
