"""Records the steps that each row of a table has missed, and applies them when it is needed."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64, HALVES, INT32, INT64, DType
from rowsparse.optim.transition import Scalars, Transition
from rowsparse.program.expr import load, position, where
from rowsparse.program.program import INDEXED, SCALAR, Buffer, Program, build
from rowsparse.program.rounding import round_stochastically, rounding_seed

_SWEEP_EVERY = 16  # steps
_ROWS_AT_ONCE = 1 << 17  # in a flush, which so allocates nothing the size of a large table
_INTEGER_SCALAR = Buffer(INT64, SCALAR, wide=False)


class StepHistory:
    """The recent steps of one table, from which any row can be caught up in one go.

    A ring buffer holds the zero-gradient transition from each recent step to now, and each row has
    the slot of the step at which it was last up to date. A sweep goes round the table and catches
    up one part at a time, so that no slot is used again while a row needs it. Ring and sweep both
    cost about `sqrt(height)` a step, however many steps there have been.

    The methods take `tables`, which are the weight followed by its state.

    Attributes:
        transition: What steps with a zero gradient do to a row.
        made_for: The transition, the table's height and the backend.
        step: The number of steps that the optimizer has taken on the table.
        seed: What is mixed with `step` to round half-precision weights stochastically.
        behind: Whether any row may have pending steps. While none has, `step` may be set.
    """

    def __init__(self, transition: Transition, height: int):
        """Start the history of a table of `height` rows that are all up to date."""
        self.transition, self.made_for = transition, (transition, height, backend())
        self.step, self.behind = 0, False
        self.seed: Sequence[int] = ()
        self._sweep_parts = math.isqrt(height) // 4 + 1
        self._ring_size = self._sweep_parts * _SWEEP_EVERY + 1
        self._now = 0  # the slot of the rows that are up to date
        self._current_rows: DenseArray | None = None
        self._slots = backend().zeros((height,), INT32)
        # The ring has an array for each coefficient, and then one for each factor.
        self._ring = [backend().zeros((self._ring_size,), FLOAT64) for _ in transition.identity * 2]
        for numbers, start in zip(self._ring, transition.identity, strict=False):
            numbers[...] = start

    def catch_up(self, tables: Sequence[DenseArray], ids: DenseArray) -> None:
        """Apply the pending steps of the rows `ids`, which on a GPU must be distinct.

        One kernel moves a row and marks it as up to date, so an interrupt loses nothing.
        """
        if not self.behind or self._known_current(ids):
            return
        (rows, slots), weight = backend().outdated(self._slots, ids, self._now), tables[0]
        operands: list[KernelOperand] = [
            *((x, rows) for x in tables),
            *((x, slots) for x in self._ring[len(self.transition.identity) :]),
            rounding_seed(*self.seed, self.step) if weight.dtype in HALVES else 0,
            self._now,
            (self._slots, rows),
        ]
        program = _catch_up_program(self.transition, *(x.dtype for x in tables))
        backend().prepare(program, operands, len(rows), weight.shape[1])()

    def remember(self, rows: DenseArray) -> None:
        """Note that `rows` are up to date, so that catching them up again can be skipped.

        A step often updates just the rows that the last lookup read. The array must never change.
        """
        self._current_rows = rows

    def _known_current(self, rows: DenseArray) -> bool:
        """Return whether `rows` are those given to `remember` since the last step."""
        last = self._current_rows
        return rows is last or (
            last is not None and backend() is CPU and np.array_equal(rows, last)
        )

    def _catch_up_range(self, tables: Sequence[DenseArray], first: int, stop: int) -> None:
        """Apply the pending steps of the rows from `first` up to `stop`."""
        for start in range(first, stop, _ROWS_AT_ONCE) if self.behind else ():
            self.catch_up(tables, backend().arange(min(stop - start, _ROWS_AT_ONCE)) + start)

    def flush(self, tables: Sequence[DenseArray]) -> None:
        """Apply the pending steps of every row."""
        self._catch_up_range(tables, 0, len(self._slots))
        self.behind = False

    def prepare_step(
        self, tables: Sequence[DenseArray], rows: DenseArray, arguments: Scalars, update: Launch
    ) -> Launch:
        """Catch `rows` up, and return a launch that takes a step, which is pending for the others.

        `update` changes those rows, and `arguments` are the keyword arguments of its rule.
        """
        turn, rest = divmod(self.step, _SWEEP_EVERY)
        if not rest:
            part = turn % self._sweep_parts
            first, stop = (len(self._slots) * k // self._sweep_parts for k in (part, part + 1))
            self._catch_up_range(tables, first, stop)
        self.catch_up(tables, rows)
        step, now, device = self.step + 1, (self._now + 1) % self._ring_size, backend()
        scalars = [float(x) for x in self.transition.scalars(arguments)]
        program = _extend_program(self.transition, len(scalars))
        extend = device.prepare(program, [*self._ring, *scalars, now], self._ring_size, 1)
        set_slots = device.prepare(_SET_SLOTS, [(self._slots, rows), now], len(rows), 1)

        def record_step() -> None:
            extend()
            set_slots()
            self.step, self._now, self.behind, self._current_rows = step, now, True, None

        return lambda: device.overlap(update, record_step)


# Writes a slot number to the given rows.
_SET_SLOTS = build([Buffer(INT32, INDEXED), _INTEGER_SCALAR], {0: load(1, INT64)})


@cache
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
    return build([*buffers, _INTEGER_SCALAR], dict(enumerate([*new, *transition.factors(new)])))


@cache
def _catch_up_program(transition: Transition, *dtypes: DType) -> Program:
    """Build the program that applies missed steps.

    Its operands are the tables, the factors, a seed, the present slot and the rows' slots.
    """
    buffers = [
        *(Buffer(dtype, INDEXED) for dtype in dtypes),
        *[Buffer(FLOAT64, INDEXED, wide=False)] * len(transition.identity),
        *[_INTEGER_SCALAR] * 2,
    ]
    *values, seed, now = (load(slot, buffer.dtype) for slot, buffer in enumerate(buffers))
    weight, *state = transition.apply(values[len(dtypes) :], *values[: len(dtypes)])
    if dtypes[0] in HALVES:
        weight = round_stochastically(weight, dtypes[0], position(0), seed)
    stores = {**dict(enumerate([weight, *state])), len(buffers): now}
    return build([*buffers, Buffer(INT32, INDEXED, wide=False)], stores)
