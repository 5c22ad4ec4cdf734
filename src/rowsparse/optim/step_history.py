"""Records the steps that each row of a table has missed, and applies them when it is needed."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np

from rowsparse.backends import CPU, backend
from rowsparse.backends.binding import BoundOperand, BoundProgram, placeholders
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.callable import WIDEST, CallableProgram
from rowsparse.backends.cpu.memory import address
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.dtypes import INT32, INT64
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.optim.plans import RuleCall
from rowsparse.program.expr import load
from rowsparse.program.program import INDEXED, SCALAR, Buffer, Program, build

INTEGER_SCALAR = Buffer(INT64, SCALAR, wide=False)

_ROWS_AT_ONCE = 1 << 17  # A flush goes in chunks, so that it allocates nothing of a table's size.
_SET_SLOTS = build([Buffer(INT32, INDEXED), INTEGER_SCALAR], {0: load(1, INT64)})
_RECORD = records.places(records.History)


class Ring(ABC):
    """The recent steps of one or more tables, each step in a slot that is later used again.

    A sweep goes round each table and catches up one part at a time, so that no slot is used again
    while a row needs it. So memory does not grow with the number of steps.

    All rows start in slot 0. A subclass may keep that slot out of the ring. The sweep then passes
    those rows by, and so writes none that no batch has touched.

    Attributes:
        method: What the steps have in common. A step by another method needs another ring.
        step: The number of steps that the optimizer has taken on the tables.
        now: The slot of the rows that are up to date.
        clock: That slot and the next, for native code.
        histories: The tables that use this ring.
        is_from_the_start: Whether the rows in slot 0 have never had a gradient.
    """

    first_reused = 0  # the lowest slot that is used again
    is_callable = False  # whether native code can run the catch-up, as `records.History` says

    def __init__(self, method: Hashable, step: int, sweep_parts: int, sweep_every: int):
        """Start after `step`. One of the sweep's parts is due every so many steps."""
        self.method, self.sweep_parts, self.sweep_every = method, sweep_parts, sweep_every
        self.size = self.first_reused + sweep_parts * sweep_every + 1
        self.histories: weakref.WeakSet[StepHistory] = weakref.WeakSet()
        self.clock, self.is_from_the_start = np.zeros(2, INT64), step == 0
        self._set_time(step, 0)

    def _set_time(self, step: int, now: int) -> None:
        self.step, self.now, self.next = step, now, (now + 1) % self.size or self.first_reused
        self.clock[0], self.clock[1] = now, self.next

    @abstractmethod
    def catch_up_program(
        self, tables: Sequence[DenseArray], slots: DenseArray
    ) -> tuple[Program, list[BoundOperand]]:
        """Return the program and operands that catch up a weight and its state."""

    @abstractmethod
    def prepare_catch_up(
        self, history: "StepHistory", kernel: BoundProgram, rows: DenseArray, slots: DenseArray
    ) -> Launch:
        """Return a launch that brings the distinct `rows` from `slots` to now, and marks them."""

    @abstractmethod
    def _prepare_record(self, call: RuleCall, seed: int | None) -> tuple[list[Launch], Launch]:
        """Return the launches that record a step in the next slot, and what to call after them."""

    def _ends_runs(self, call: RuleCall) -> bool:
        """Return whether every row that still moves must catch up before the next step."""
        return False

    def copy(self) -> Self:
        """Return a ring with the same steps and no tables. Only a ring that is shared needs it."""
        raise NotImplementedError

    def prepare_step(
        self, histories: Sequence["StepHistory"], call: RuleCall, seeds: Sequence[int | None]
    ) -> tuple[list[Launch], Callable[[], None]]:
        """Prepare to record a step that these of the ring's tables take, each with its seed.

        If the ring has other tables, these move to a copy of it.

        Returns:
            The launches that record the step, which must run after all catching up, and a function
            to call after them. Calling either twice does no harm.
        """
        if len(histories) < len(self.histories):
            ring = self.copy()
            for history in histories:
                history.move_to(ring)
            return ring.prepare_step(histories, call, seeds)
        turn, rest = divmod(self.step, self.sweep_every)
        if self._ends_runs(call):
            for history in histories:
                history.end_runs()
        for history in () if rest else histories:
            history.sweep(turn % self.sweep_parts)
        (launches, recorded), time = (
            self._prepare_record(call, seeds[0]),
            (self.step + 1, self.next),
        )

        def finish() -> None:
            recorded()
            self._set_time(*time)
            for history, seed in zip(histories, seeds, strict=True):
                history.behind = True
                if seed is not None:
                    history.seed = history.record[_RECORD.seed] = seed

        return launches, finish


class StepHistory:
    """For each row of one table, the slot of a `Ring` at which it was last up to date.

    Rows can be behind only while the history is bound to a table's arrays.

    Attributes:
        behind: Whether any row may have pending steps.
        seed: The seed of the last step, if the table rounds stochastically.
        record: The `records.History`, which is valid on the CPU while the history is bound.
        address: Where that is.
        is_callable: Whether native code can catch the rows up by itself.
    """

    def __init__(self, ring: Ring, height: int):
        self.ring, self.behind, self.seed, self.is_callable = ring, False, 0, False
        self.record = np.zeros(len(_RECORD), INT64)
        self.address = address(self.record)
        self._slots = backend().zeros((height,), INT32)
        rows, slot = placeholders(2)
        self._marking = BoundProgram(_SET_SLOTS, 1, [(self._slots, rows), slot])
        self._tables: Sequence[DenseArray] = ()
        self._catching_up: BoundProgram | None = None
        self._callable: CallableProgram | None = None
        self._remembered: tuple[DenseArray | None, int] = None, 0
        ring.histories.add(self)

    def bind(self, tables: Sequence[DenseArray], ring: Ring | None = None) -> None:
        """Catch rows up in the weight, which is a matrix, and then its state, from now on."""
        ring, width, native = ring or self.ring, tables[0].shape[1], None
        program, operands = ring.catch_up_program(tables, self._slots)
        kernel = BoundProgram(program, width, operands)
        is_plain = backend() is CPU and all(x.flags.c_contiguous for x in tables)
        if ring.is_callable and is_plain and 0 < width <= WIDEST:
            native = CallableProgram(program, width, operands)
        slots, clock = backend().address(self._slots), address(ring.clock)
        record = records.History(slots, clock, self.seed, native.address if native else 0)
        # No call is made from here on, so Ctrl-C cannot come in between.
        self.record[:], self.ring, self._tables = record, ring, tables
        self._catching_up, self._callable, self.is_callable = kernel, native, native is not None

    def move_to(self, ring: Ring) -> None:
        """Go on in a copy of the present ring."""
        old = self.ring
        ring.histories.add(self)
        self.bind(self._tables, ring)
        old.histories.discard(self)

    def release(self) -> None:
        """Let go of the arrays, whose rows must all be up to date."""
        self._tables, self._catching_up, self._callable, self.is_callable = (), None, None, False
        self.ring.histories.discard(self)

    def catch_up(self, ids: DenseArray) -> None:
        """Apply the pending steps of the rows `ids`, which on a GPU must be distinct."""
        known, step = self._remembered
        if self.behind and not (ids is known and step == self.ring.step):
            rows, slots = backend().outdated(self._slots, ids, self.ring.now)
            if len(rows):
                assert self._catching_up
                complete(self.ring.prepare_catch_up(self, self._catching_up, rows, slots))

    def remember(self, rows: DenseArray) -> None:
        """Note that `rows` are up to date, so that a step on that very array need not check them.

        A GPU could not tell without waiting for the device. The array must never change.
        """
        self._remembered = rows, self.ring.step

    def _catch_up_range(self, first: int, stop: int, skips_first_slot: bool = False) -> None:
        """Apply the pending steps of the rows from `first` up to `stop`.

        A GPU skips no row, since it would have to wait for their count.
        """
        for start in range(first, stop, _ROWS_AT_ONCE) if self.behind else ():
            count = min(stop - start, _ROWS_AT_ONCE)
            if skips_first_slot and backend() is CPU:
                self.catch_up(np.asarray(self._slots[start : start + count]).nonzero()[0] + start)
            else:
                self.catch_up(backend().arange(count) + start)

    def flush(self) -> None:
        """Apply the pending steps of every row."""
        self._catch_up_range(0, len(self._slots))
        self.behind = False

    def sweep(self, part: int) -> None:
        """Catch up one of the sweep's parts."""
        first, stop = (len(self._slots) * k // self.ring.sweep_parts for k in (part, part + 1))
        self._catch_up_range(first, stop, skips_first_slot=self.ring.first_reused > 0)

    def end_runs(self) -> None:
        """Catch up every row that has ever had a gradient."""
        self._catch_up_range(0, len(self._slots), self.ring.is_from_the_start)

    def prepare_marking(self, rows: DenseArray, slot: int) -> Launch:
        """Return a launch that puts `rows` in that slot."""
        return self._marking.prepare(len(rows), [rows], [slot])

    def prepare_update(self, rows: DenseArray | Unsummed) -> list[Launch]:
        """Catch up the rows that the next step updates, and return the launches that mark them.

        An update by an `Unsummed` gradient marks its rows, and if it can, catches them up too.
        """
        if type(rows) is not Unsummed:
            self.catch_up(rows)  # type: ignore[arg-type]
            return [self.prepare_marking(rows, self.ring.next)]  # type: ignore[arg-type]
        if not self.is_callable:
            self.catch_up(rows.rows())
        return []
