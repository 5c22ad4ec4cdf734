"""Catches rows up in one go, by the closed form of the steps that they have missed."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Self

from rowsparse.backends import backend
from rowsparse.backends.binding import BoundOperand, BoundProgram, placeholders
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import FLOAT64, INT32, INT64
from rowsparse.optim.plans import RuleCall
from rowsparse.optim.step_history import INTEGER_SCALAR, Ring, StepHistory
from rowsparse.optim.transition import Transition, Trend
from rowsparse.program.expr import load, position, where
from rowsparse.program.program import INDEXED, SCALAR, Buffer, Program, build
from rowsparse.program.rounding import rounded_for_table

_SWEEP_EVERY = 16  # steps


def sweep_parts_for(height: int) -> int:
    """Return the number of parts in which to sweep a table.

    Each step extends every entry of the ring, and catches up a share of the table. With this many
    parts both cost about `sqrt(height)`. It is a power of two, so that tables of similar heights
    can share a ring.
    """
    return 1 << (math.isqrt(height) // 6).bit_length()


class ClosedFormRing(Ring):
    """A ring that keeps, for each recent step, the closed form of all the steps since then."""

    first_reused = 1  # A transition can span any number of steps.
    is_callable = True

    def __init__(self, transition: Transition, step: int, sweep_parts: int):
        super().__init__(transition, step, sweep_parts, _SWEEP_EVERY)
        self._transition = transition
        # There is an array for each coefficient, and then one for each factor.
        self._arrays = [backend().zeros((self.size,), FLOAT64) for _ in transition.identity * 2]
        for numbers, start in zip(self._arrays, transition.identity, strict=False):
            numbers[...] = start
        self._extending: BoundProgram | None = None
        self._trend: Trend = ()

    def _ends_runs(self, call: RuleCall) -> bool:
        return self._transition.follow(self._trend, call.scalars) is None

    def copy(self) -> Self:
        ring = type(self)(self._transition, self.step, self.sweep_parts)
        ring._arrays = [x.copy() for x in self._arrays]
        ring._trend, ring.is_from_the_start = self._trend, self.is_from_the_start
        ring._set_time(self.step, self.now)
        return ring

    def catch_up_program(
        self, tables: Sequence[DenseArray], slots: DenseArray
    ) -> tuple[Program, list[BoundOperand]]:
        rows, their_slots, seed, now = placeholders(4)
        operands: list[BoundOperand] = [
            *[(x, rows) for x in tables],
            *[(x, their_slots) for x in self._arrays[len(self._transition.identity) :]],
            *(seed, now, (slots, rows)),
        ]
        buffers = [Buffer(x.dtype, INDEXED, wide=x.ndim > 1) for x in tables]
        return _catch_up_program(self._transition, *buffers), operands

    def prepare_catch_up(
        self, history: StepHistory, kernel: BoundProgram, rows: DenseArray, slots: DenseArray
    ) -> Launch:
        return kernel.prepare(len(rows), (rows, slots), (history.seed, self.now))

    def _prepare_record(self, call: RuleCall, seed: int | None) -> tuple[list[Launch], Launch]:
        scalars = self._transition.scalars(call.scalars)
        if self._extending is None:
            program = _extend_program(self._transition, len(scalars))
            operands = [*self._arrays, *placeholders(len(scalars) + 1)]
            self._extending = BoundProgram(program, 1, operands)
        launch = self._extending.at_addresses(self.size, (*scalars, self.next), self._arrays)
        follow = self._transition.follow
        trend = follow(self._trend, call.scalars) or follow((), call.scalars)
        return [launch], partial(setattr, self, "_trend", trend)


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
def _catch_up_program(transition: Transition, *of_tables: Buffer) -> Program:
    """Build the program that applies missed steps.

    Its operands are the tables, the factors, a seed, the present slot and the rows' slots.
    """
    buffers = [
        *of_tables,
        *[Buffer(FLOAT64, INDEXED, wide=False)] * len(transition.identity),
        *[INTEGER_SCALAR] * 2,
    ]
    *values, seed, now = (load(slot, buffer.dtype) for slot, buffer in enumerate(buffers))
    tables = transition.apply(values[len(of_tables) :], *values[: len(of_tables)])
    stores = {k: rounded_for_table(x, buffers[k].dtype, k, seed, k) for k, x in enumerate(tables)}
    stores[len(buffers)] = now
    return build([*buffers, Buffer(INT32, INDEXED, wide=False)], stores)
