"""Catches rows up by running the update rule with a zero gradient, once for each missed step.

The arithmetic is that of dense training, but a row is read from memory once for many steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.backends.binding import BoundOperand, BoundProgram, placeholders
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.optim.plans import RuleCall, RuleVariant, UpdateKind
from rowsparse.optim.step_history import INTEGER_SCALAR, Ring, StepHistory
from rowsparse.program.program import EACH, PER_STEP, SCALAR, Buffer, Instruction, Program

_SWEEP_STEPS = 64  # Every row is caught up this often. A longer sweep would save little traffic.
_SMALLEST_EPS = 1e-12  # Added to an `eps` this large, a subnormal float32's root is rounded away.


class Replay(NamedTuple):
    """What the steps of a `ReplayRing` have in common."""

    variant: RuleVariant
    may_flush_subnormals: bool  # Idle rows decay into subnormals, which are slow to compute with.

    @classmethod
    def of(cls, call: RuleCall) -> "Replay":
        """Return how to replay `call`.

        Subnormals are flushed to zero, unless `eps` is so small that they could affect a divisor.
        """
        return cls(call.variant, call.scalars.get("eps", 1.0) >= _SMALLEST_EPS)


class ReplayRing(Ring):
    """A ring of one table, which holds the numbers that the rule was given at each recent step."""

    def __init__(self, replay: Replay, step: int):
        super().__init__(replay, step, _SWEEP_STEPS, 1)
        self._replay = replay
        # A row for the seed, if there is one, and for each number. The last step comes first.
        self._numbers = np.zeros((0, self.size))
        self._on_device = backend().from_host(self._numbers)

    def catch_up_program(
        self, tables: Sequence[DenseArray], slots: DenseArray
    ) -> tuple[Program, list[BoundOperand]]:
        dtypes, shapes = tuple(x.dtype for x in tables), tuple(x.shape for x in tables)
        program, sources, constants = _replay_program(self._replay, dtypes, shapes)
        count = self._replay.variant.inputs_for(dtypes) - 1 - len(tables)
        rows, missed, *numbers = placeholders(2 + count)
        values: list[BoundOperand] = [0, *[(x, rows) for x in tables], *numbers, *constants]
        return program, [*[values[source or 0] for source in sources], missed]

    def prepare_catch_up(
        self, history: StepHistory, kernel: BoundProgram, rows: DenseArray, slots: DenseArray
    ) -> Launch:
        missed = (slots * -1 + (self.now + self.size)) % self.size
        device, numbers = backend(), self._on_device
        first, size = device.address(numbers), self.size * FLOAT64.itemsize
        replay = kernel.prepare(
            len(rows), (rows, missed), range(first, first + len(numbers) * size, size)
        )
        return device.together([replay, history.prepare_marking(rows, self.now)])

    def _prepare_record(self, call: RuleCall, seed: int | None) -> tuple[list[Launch], Launch]:
        newest = call.numbers if seed is None else (seed, *call.numbers)
        numbers = np.zeros((len(newest), self.size), FLOAT64)
        numbers[:, 0] = newest
        if len(self._numbers):
            numbers[:, 1:] = self._numbers[:, :-1]
        on_device = backend().from_host(numbers)

        def finish() -> None:
            self._numbers, self._on_device = numbers, on_device

        return [], finish


@lru_cache(maxsize=256)
def _replay_program(
    replay: Replay, dtypes: tuple[DType, ...], shapes: tuple[Shape, ...]
) -> tuple[Program, list[int | None], list[float]]:
    """Turn the program of a sparse step into one that repeats it with a gradient of zero.

    Returns the program, its buffers' sources as in `RowUpdate._layout`, and the constants. After
    those buffers comes one more, for the number of steps that each row has missed.
    """
    update = UpdateKind(dtypes, shapes, dtypes[0], sparse=True, every_row=False)
    (program, sources, *_), constants = replay.variant.layout(update)
    count, inputs = len(sources), replay.variant.inputs_for(dtypes)
    buffers = list(program.buffers)
    for slot, source in enumerate(sources):
        if source == 0:
            buffers[slot] = INTEGER_SCALAR
        elif source is not None and source < inputs and buffers[slot].rows == SCALAR:
            buffers[slot] = Buffer(FLOAT64, PER_STEP, wide=False)
    buffers.insert(count, Buffer(INT64, EACH, wide=False))

    code: list[Instruction] = []
    moved: list[int] = []  # the new position of each old instruction
    for op, kind, args, attr in program.code:
        step = Instruction(op, kind, tuple(moved[a] for a in args), attr)
        if op in ("load", "present", "position") and attr >= count:
            step = step._replace(attr=attr + 1)
        elif op in ("load", "present") and sources[attr] == 0:
            step = Instruction("const", kind, (), 0 if op == "load" else True)
        elif op == "load" and buffers[attr].rows == PER_STEP and kind != FLOAT64:
            code.append(step._replace(dtype=FLOAT64))
            step = Instruction("cast", kind, (len(code) - 1,), None)
        moved.append(len(code))
        code.append(step)
    repeating = replace(
        program,
        buffers=tuple(buffers),
        code=tuple(code),
        stores=tuple((slot, moved[i]) for slot, i in program.stores),
        repeats=count,
        may_flush_subnormals=replay.may_flush_subnormals,
    )
    return repeating, sources, constants
