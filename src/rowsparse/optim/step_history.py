"""The steps that each row of a table has missed, and applying them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.backends import CPU, backend
from rowsparse.dtypes import FLOAT64, HALVES, INT32, INT64, DType
from rowsparse.optim.transition import Transition
from rowsparse.program.expr import load, position, where
from rowsparse.program.program import INDEXED, SCALAR, Buffer, Program, build
from rowsparse.program.rounding import round_stochastically, rounding_seed

_SWEEP_EVERY = 16  # steps
_NUMBER = Buffer(INT64, SCALAR, wide=False)


class StepHistory:
    """A ring holds the transition from each recent step to now, and each row has a slot in it.

    A sweep goes round the table, so that no row's slot is used again while the row needs it. Ring
    and sweep both cost about `sqrt(height)` a step, however many steps there have been.
    """

    def __init__(self, transition: Transition, height: int, step: int, seed: Sequence[int]):
        self.transition, self.step, self.behind = transition, step, False
        self._seed, self._parts = seed, math.isqrt(height) // 4 + 1
        self._size = self._parts * _SWEEP_EVERY + 1
        self._now = 0
        self._last: Array = None
        self._slots = backend().zeros((height,), INT32)
        self._ring = [backend().zeros((self._size,), FLOAT64) for _ in transition.identity * 2]
        for numbers, start in zip(self._ring, transition.identity, strict=False):
            numbers[...] = start

    def catch_up(self, tables: Sequence[Array], ids: Array) -> None:
        """Bring those rows of the tables up to date. On a GPU the ids must be distinct."""
        if not self.behind or self._just_done(ids):
            return
        (rows, slots), weight = backend().stamp(self._slots, ids, self._now), tables[0]
        operands = [
            *((x, rows) for x in tables),
            *((x, slots) for x in self._ring[len(self.transition.identity) :]),
            rounding_seed(*self._seed, self.step) if weight.dtype in HALVES else 0,
        ]
        program = _catch_up_program(self.transition, *(x.dtype for x in tables))
        backend().run(program, operands, len(rows), weight.shape[1])

    def remember(self, rows: Array) -> None:
        """Note that `rows`, which never change, are up to date. The next step's are often those."""
        self._last = rows

    def _just_done(self, rows: Array) -> bool:
        return rows is self._last or (backend() is CPU and np.array_equal(rows, self._last))

    def sync(self, tables: Sequence[Array]) -> None:
        if self.behind:
            self.catch_up(tables, backend().arange(len(self._slots)))
        self.behind = False

    def advance(
        self,
        tables: Sequence[Array],
        rows: Array,
        rule: Mapping[str, Any],
        update: Callable[[], None],
    ) -> None:
        """Take a step that `update` makes on `rows` alone, and whose rule has these scalars."""

        def enter() -> None:
            self.step, self._now = self.step + 1, (self._now + 1) % self._size
            self.behind, self._last = True, None
            scalars = [float(x) for x in self.transition.scalars(rule)]
            program = _extend(self.transition, len(scalars))
            backend().run(program, [*self._ring, *scalars, self._now], self._size, 1)
            backend().run(_MARK, [(self._slots, rows), self._now], len(rows), 1)

        self.catch_up(tables, rows)
        backend().overlap(update, enter)
        turn, rest = divmod(self.step, _SWEEP_EVERY)
        if not rest:
            part = turn % self._parts
            first, stop = (len(self._slots) * k // self._parts for k in (part, part + 1))
            self.catch_up(tables, backend().arange(stop - first) + first)


_MARK = build([Buffer(INT32, INDEXED), _NUMBER], {0: load(1, INT64)})


@cache
def _extend(transition: Transition, scalars: int) -> Program:
    """Extends every transition by a step, puts the new slot at rest, and works out the factors."""
    count = len(transition.identity)
    buffers = [Buffer(FLOAT64)] * 2 * count + [Buffer(FLOAT64, SCALAR, wide=False)] * scalars
    values = [load(slot, FLOAT64) for slot in range(len(buffers))]
    is_new = position(0).equals(load(len(buffers), INT64))
    extended = transition.extend(values[:count], *values[2 * count :])
    new = [where(is_new, start, x) for start, x in zip(transition.identity, extended, strict=True)]
    return build([*buffers, _NUMBER], dict(enumerate([*new, *transition.factors(new)])))


@cache
def _catch_up_program(transition: Transition, *dtypes: DType) -> Program:
    """Of the tables, the factors and a seed."""
    buffers = [
        *(Buffer(dtype, INDEXED) for dtype in dtypes),
        *[Buffer(FLOAT64, INDEXED, wide=False)] * len(transition.identity),
        _NUMBER,
    ]
    *values, seed = (load(slot, buffer.dtype) for slot, buffer in enumerate(buffers))
    weight, *state = transition.apply(values[len(dtypes) :], *values[: len(dtypes)])
    if dtypes[0] in HALVES:
        weight = round_stochastically(weight, dtypes[0], position(0), seed)
    return build(buffers, dict(enumerate([weight, *state])))
