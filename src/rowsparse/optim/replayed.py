"""Takes a step of all of an optimizer's NumPy parameters by replaying one recording."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import DENSE, ROW_SPARSE
from rowsparse.backends.cpu.records import DONE
from rowsparse.backends.interrupts import complete
from rowsparse.dtypes import HALVES, NUMBERS
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.recording import Recorded, Recording
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.plans import RuleVariant, UpdateKind, operands_for
from rowsparse.program.rounding import rounding_seed
from rowsparse.transforms.aliasing import memory_owner

_MOST_RECORDINGS = 64  # Each set of parameters that have a gradient needs its own.


class ReplayedSteps:
    """The recorded steps of `params`, one for each combination of rules and types of gradient."""

    def __init__(self, params: Sequence[Any]):
        self._params = params
        self._is_plain = all(type(x) is np.ndarray for x in params)
        self._owners = set(map(memory_owner, params)) if self._is_plain else set()
        self._recorded: dict[Hashable, Recorded | None] = {}

    def take(
        self,
        gradients: Sequence[Any],
        algorithms: Sequence[Algorithm],
        state: Sequence[Sequence[Any]],
        counts: list[int],
    ) -> bool:
        """Take a step and add it to `counts`, or do nothing and return False.

        Each argument has an item for each parameter. Whatever needs a conversion, a copy or an
        error is left to the caller.
        """
        if not self._is_plain:
            return False
        # For each update: its ids, their number, the gradient's values, the tables and the numbers.
        operands: list[Any] = []
        key, new_counts = [], counts.copy()
        for k, weight in enumerate(self._params):
            if not weight.flags.writeable:
                return False
            if type(g := gradients[k]) is RowSparseArray:
                values, given = g._data, g._type
                operands += g._pattern.indices, g._pattern.count
            elif type(g) is np.ndarray:
                values, given = g, (g.shape, g.dtype, DENSE)  # type: ignore[assignment]
                operands += 0, 0
            elif g is None:
                continue
            else:
                return False
            if memory_owner(values) in self._owners or np.may_share_memory(values, weight):
                return False
            algorithm, dtype, step = algorithms[k], weight.dtype, counts[k] + 1
            if isinstance(algorithm, ScaledByNorms):
                return False
            variant, _, numbers = algorithm.call_at(step)
            seed = (rounding_seed(algorithm.seed, step, k),) if dtype in HALVES else ()
            operands += values, weight, *state[k], *seed, *numbers
            key.append((k, variant, given, weight.shape, dtype))
            new_counts[k] = step
        if (recorded := self._recorded.get(found := tuple(key), False)) is False:
            if len(self._recorded) >= _MOST_RECORDINGS:
                self._recorded.clear()
            recorded = self._recorded[found] = self._record(key, operands, state)
        return recorded is not None and _replay(recorded, operands, counts, new_counts)  # type: ignore[arg-type]

    def _record(
        self, key: Sequence[Any], operands: Sequence[Any], state: Sequence[Sequence[Any]]
    ) -> Recorded | None:
        """Record the updates that `key` describes, or return None if a gradient does not fit."""
        recording, launches, first = Recording({}), [], 0
        variant: RuleVariant
        for k, variant, (shape, gradient_dtype, stype), weight_shape, _ in key:
            tables = [self._params[k], *state[k]]
            is_plain = all(type(x) is np.ndarray for x in tables)
            if shape != weight_shape or gradient_dtype not in NUMBERS or not is_plain:
                return None
            shapes, is_sparse = tuple(x.shape for x in tables), stype == ROW_SPARSE
            dtypes = tuple(x.dtype for x in tables)
            kind = UpdateKind(dtypes, shapes, gradient_dtype, is_sparse, False)
            places = range(first, first := first + 2 + variant.inputs_for(dtypes))
            # Only addresses are taken from these stand-ins, so their shapes do not matter.
            ids, count, *inputs = (
                recording.stand_in(place, operands[place], type_of(operands[place]))
                for place in places
            )
            layout, constants = variant.layout(kind)
            rows = (count if is_sparse else shape[0] if shape else 1) * layout.rows_per_row
            words = operands_for(layout, ids, [*inputs, *constants])
            launches.append((layout.program, words, rows, layout.width))
        return recording.attempt(partial(_finish, recording, launches))


def _finish(recording: Recording, launches: Sequence[Any]) -> Recorded:
    with recording.recorder.at_once():
        for launch in launches:
            recording.recorder.run(*launch)
    return Recorded(recording, {})


def _replay(
    recorded: Recorded, operands: Sequence[Any], counts: list[int], new_counts: list[int]
) -> bool:
    """Run the updates and set the counts, all or nothing, and return whether they were run."""
    frame = recorded.replay.borrow()

    def update_and_count() -> None:
        if recorded.run(frame, operands, {}) == DONE:
            counts[:] = new_counts

    complete(update_and_count)
    recorded.replay.give_back(frame)
    return counts == new_counts
