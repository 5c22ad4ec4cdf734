"""Records the steps that each row of a table has missed, and applies them when it is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from rowsparse.backends import CPU, backend
from rowsparse.backends.binding import BoundProgram, placeholders
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.dtypes import INT32, INT64
from rowsparse.optim.plans import RuleCall
from rowsparse.program.expr import load
from rowsparse.program.program import INDEXED, SCALAR, Buffer, build

INTEGER_SCALAR = Buffer(INT64, SCALAR, wide=False)

_ROWS_AT_ONCE = 1 << 17  # A flush goes in chunks, so that it allocates nothing of a table's size.
_SET_SLOTS = build([Buffer(INT32, INDEXED), INTEGER_SCALAR], {0: load(1, INT64)})


class StepHistory(ABC):
    """The recent steps of one table, from which any row can be caught up.

    Each recent step has a slot in a ring, and each row has the slot of the step at which it was
    last up to date. A sweep goes round the table and catches up one part at a time, so that no slot
    is used again while a row needs it. So memory does not grow with the number of steps.

    All rows start in slot 0. A subclass may keep that slot out of the ring. The sweep then passes
    those rows by, and so writes none that no batch has touched.

    Rows can be behind only while the history is bound to a table's arrays.

    Attributes:
        method: What the steps have in common. A step by another method needs another history.
        step: The number of steps that the optimizer has taken on the table.
        behind: Whether any row may have pending steps. While none has, `step` may be set.
    """

    _first_in_ring = 0  # the lowest slot that is used again

    def __init__(self, method: Hashable, height: int, sweep_parts: int, sweep_every: int):
        """Start with all rows up to date. One of the sweep's parts is due every so many steps."""
        self.method = method
        self.step, self.behind = 0, False
        self._sweep_parts, self._sweep_every = sweep_parts, sweep_every
        self._ring_size = self._first_in_ring + sweep_parts * sweep_every + 1
        self._now = 0  # the slot of the rows that are up to date
        self._current_rows: DenseArray | None = None
        self._slots = backend().zeros((height,), INT32)
        rows, slot = placeholders(2)
        self._marking = BoundProgram(_SET_SLOTS, 1, [(self._slots, rows), slot])
        self._catching_up: BoundProgram | None = None

    def bind(self, tables: Sequence[DenseArray]) -> None:
        """Catch rows up in these matrices, which are the weight and then its state, from now on."""
        self._catching_up = self._bind_catch_up(tables)

    def release(self) -> None:
        """Let go of the arrays, whose rows must all be up to date."""
        self._catching_up = None

    @abstractmethod
    def _bind_catch_up(self, tables: Sequence[DenseArray]) -> BoundProgram:
        """Return the kernel that `_prepare_catch_up` launches."""

    @abstractmethod
    def _prepare_catch_up(
        self, kernel: BoundProgram, rows: DenseArray, slots: DenseArray
    ) -> Launch:
        """Return a launch that brings the distinct `rows` from `slots` to now, and marks them."""

    @abstractmethod
    def _prepare_record(
        self, call: RuleCall, seed: int | None, slot: int
    ) -> tuple[list[Launch], Callable[[], None]]:
        """Return the launches that record a step in `slot`, and a function to call after them."""

    def catch_up(self, ids: DenseArray) -> None:
        """Apply the pending steps of the rows `ids`, which on a GPU must be distinct."""
        if self.behind and not self._are_remembered(ids):
            rows, slots = backend().outdated(self._slots, ids, self._now)
            if len(rows):
                assert self._catching_up
                complete(self._prepare_catch_up(self._catching_up, rows, slots))

    def _are_remembered(self, ids: DenseArray) -> bool:
        """Return whether `ids` are the rows last given to `remember`, and so are up to date.

        On a GPU they must be the same object, since comparing values would wait for the device.
        """
        known = self._current_rows
        if known is None or ids is known or backend() is not CPU:
            return ids is known
        return np.asarray(ids).tobytes() == np.asarray(known).tobytes()

    def remember(self, rows: DenseArray) -> None:
        """Note that `rows` are up to date, so that catching them up again can be skipped.

        A step often updates just the rows that the last lookup read. The array must never change.
        """
        self._current_rows = rows

    def _catch_up_range(self, first: int, stop: int) -> None:
        """Apply the pending steps of the rows from `first` up to `stop`."""
        for start in range(first, stop, _ROWS_AT_ONCE) if self.behind else ():
            self.catch_up(backend().arange(min(stop - start, _ROWS_AT_ONCE)) + start)

    def flush(self) -> None:
        """Apply the pending steps of every row."""
        self._catch_up_range(0, len(self._slots))
        self.behind = False

    def prepare_step(
        self, rows: DenseArray, call: RuleCall, seed: int | None
    ) -> tuple[list[Launch], Callable[[], None]]:
        """Catch `rows` up for a step that updates them, and is pending for all the others.

        Returns:
            The launches that record the step, which are independent of each other and of the
            update, and a function to call after them. Calling either twice does no harm.
        """
        turn, rest = divmod(self.step, self._sweep_every)
        if not rest:
            part = turn % self._sweep_parts
            first, stop = (len(self._slots) * k // self._sweep_parts for k in (part, part + 1))
            if self._first_in_ring and backend() is CPU:  # A GPU would have to wait for the count.
                self.catch_up(np.flatnonzero(np.asarray(self._slots[first:stop])) + first)
            else:
                self._catch_up_range(first, stop)
        self.catch_up(rows)
        step, now = self.step + 1, (self._now + 1) % self._ring_size or self._first_in_ring
        launches, recorded = self._prepare_record(call, seed, now)

        def finish() -> None:
            recorded()
            self.step, self._now, self.behind, self._current_rows = step, now, True, None

        return [*launches, self._marking.prepare(len(rows), [rows], [now])], finish
