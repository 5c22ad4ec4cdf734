"""Catches rows up in one go, by the closed form of the steps that they have missed."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from rowsparse.backends import backend
from rowsparse.backends.binding import BoundOperand, BoundProgram, placeholders
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import FLOAT64, HALVES, INT32, INT64, DType
from rowsparse.optim.plans import RuleCall
from rowsparse.optim.step_history import INTEGER_SCALAR, StepHistory
from rowsparse.optim.transition import Transition
from rowsparse.program.expr import load, position, where
from rowsparse.program.program import INDEXED, SCALAR, Buffer, Program, build
from rowsparse.program.rounding import round_stochastically

_SWEEP_EVERY = 16  # steps


class ClosedFormHistory(StepHistory):
    """A history that keeps, for each recent step, the closed form of all the steps since then.

    Each step extends every entry of the ring, and catches up a share of the table. The ring's size
    is chosen so that both cost about `sqrt(height)` a step.
    """

    _first_in_ring = 1  # A transition can span any number of steps.

    def __init__(self, transition: Transition, height: int):
        super().__init__(transition, height, math.isqrt(height) // 4 + 1, _SWEEP_EVERY)
        self._transition, self._seed = transition, 0
        # The ring has an array for each coefficient, and then one for each factor.
        self._ring = [backend().zeros((self._ring_size,), FLOAT64) for _ in transition.identity * 2]
        for numbers, start in zip(self._ring, transition.identity, strict=False):
            numbers[...] = start
        self._extending: BoundProgram | None = None

    def _bind_catch_up(self, tables: Sequence[DenseArray]) -> BoundProgram:
        rows, slots, seed, now = placeholders(4)
        operands: list[BoundOperand] = [
            *[(x, rows) for x in tables],
            *[(x, slots) for x in self._ring[len(self._transition.identity) :]],
            *(seed, now, (self._slots, rows)),
        ]
        program = _catch_up_program(self._transition, *[x.dtype for x in tables])
        return BoundProgram(program, tables[0].shape[1], operands)

    def _prepare_catch_up(
        self, kernel: BoundProgram, rows: DenseArray, slots: DenseArray
    ) -> Launch:
        return kernel.prepare(len(rows), (rows, slots), (self._seed, self._now))

    def _prepare_record(
        self, call: RuleCall, seed: int | None, slot: int
    ) -> tuple[list[Launch], Callable[[], None]]:
        scalars = self._transition.scalars(call.scalars)
        if self._extending is None:
            program = _extend_program(self._transition, len(scalars))
            operands = [*self._ring, *placeholders(len(scalars) + 1)]
            self._extending = BoundProgram(program, 1, operands)

        def finish() -> None:
            self._seed = seed or 0

        return [self._extending.at_addresses(self._ring_size, (*scalars, slot), self._ring)], finish


@lru_cache(maxsize=256)
def _extend_program(transition: Transition, scalars: int) -> Program:
    """Build the program that adds one step to the ring.

    It extends the transition in every slot, resets the new slot to the identity, and computes the
    factors. Its operands are the ring's arrays, the step's `scalars` numbers and the new slot.
    """
    count = len(transition.identity)
    buffers = [Buffer(FLOAT64)] * 2 * count + [Buffer(FLOAT64, SCALAR, wide=False)] * scalars
    values = [load(slot, FLOAT64) for slot in range(len(buffers))]
    is_new = position(0).equals(load(len(buffers), INT64))
    extended = transition.extend(values[:count], *values[2 * count :])
    new = [where(is_new, start, x) for start, x in zip(transition.identity, extended, strict=True)]
    return build([*buffers, INTEGER_SCALAR], dict(enumerate([*new, *transition.factors(new)])))


@lru_cache(maxsize=256)
def _catch_up_program(transition: Transition, *dtypes: DType) -> Program:
    """Build the program that applies missed steps.

    Its operands are the tables, the factors, a seed, the present slot and the rows' slots.
    """
    buffers = [
        *(Buffer(dtype, INDEXED) for dtype in dtypes),
        *[Buffer(FLOAT64, INDEXED, wide=False)] * len(transition.identity),
        *[INTEGER_SCALAR] * 2,
    ]
    *values, seed, now = (load(slot, buffer.dtype) for slot, buffer in enumerate(buffers))
    weight, *state = transition.apply(values[len(dtypes) :], *values[: len(dtypes)])
    if dtypes[0] in HALVES:
        weight = round_stochastically(weight, dtypes[0], position(0), seed)
    stores = {**dict(enumerate([weight, *state])), len(buffers): now}
    return build([*buffers, Buffer(INT32, INDEXED, wide=False)], stores)
