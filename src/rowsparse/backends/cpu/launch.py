"""Runs row programs: picks a kernel for the width, packs its arguments and shares out the work."""

import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rowsparse.backends.cpu import builtin
from rowsparse.backends.cpu.batch import (
    PER_THREAD,
    KernelLaunch,
    NativeKernel,
    in_one_loop,
    tasks_for,
)
from rowsparse.backends.cpu.memory import BLOCK, CACHE_LINE, address, empty
from rowsparse.backends.cpu.render import HEADER, LANES, lanes_for, render
from rowsparse.backends.dense import patched_copies, run_on_copies
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64
from rowsparse.program.program import ADDRESS, EACH, INDEXED, PIECE, SCALAR, WITH_INDEX, Program

STREAM_FROM = 24 << 20  # bytes from which a result is written past the cache
WORD_FORMATS = {"f": "d", "i": "q", "u": "Q"}  # of a scalar in a block, by its type's kind

_REPEATED_BLOCK = 1 << 10  # elements in a group that repeats, which has to stay in the L1 cache
_USUAL_REPEATS = 16
_WIDEST_OWN = 256  # the widest row that may have a kernel of its own

_kernels: dict[Hashable, NativeKernel] = {}


def block_rows(rows: int, width: int) -> int:
    """Return the rows that make up about `BLOCK` elements, and at least 128."""
    return max(BLOCK // max(width, 1), 128)


def _compiled_width(width: int) -> int | None:
    """Return the width to compile into the kernel, or None if it is to be read at run time.

    Usual widths get their own kernel, with no column loop and with sums in registers.
    """
    return (
        width if 0 < width <= 2 * LANES or (0 < width <= _WIDEST_OWN and width % 4 == 0) else None
    )


def kernel_for(
    program: Program, width: int | None, ragged: bool, streams: tuple[int, ...] = ()
) -> NativeKernel:
    """Return the machine code for the arguments of `render`, which equal programs share."""
    if (key := (program.key, width, ragged, streams)) not in _kernels:
        _kernels[key] = NativeKernel.compile(render(program, *key[1:]))
    return _kernels[key]


def block_layout(program: Program) -> struct.Struct:
    """Return the types of the words in the block of a program's kernel."""
    words = "".join(
        WORD_FORMATS[b.dtype.kind] if b.rows == SCALAR else "q" * (1 + (b.rows in WITH_INDEX))
        for b in program.buffers
    )
    return struct.Struct("q" * len(HEADER) + words)


class CompiledProgram:
    """A row program's kernel for one width, with all that its launches have in common.

    Callers that hold raw addresses launch it directly, and `run` does so for arrays.
    """

    def __init__(self, program: Program, width: int, ragged: bool, streams: tuple[int, ...]):
        own_width = width if ragged and 0 < width <= _WIDEST_OWN else _compiled_width(width)
        self._kernel = kernel_for(program, own_width, ragged, streams)
        self._width, self._constants = width, program.runtime_constants
        self.kinds = tuple(buffer.rows for buffer in program.buffers)
        layout = block_layout(program)
        self.block_header = 0, self._kernel.address, layout.size
        self._pack = partial(layout.pack, *self.block_header)
        # Each task needs rows of scratch for its column sums, if the width is not compiled in.
        self.scratch_rows = 0 if own_width else sum(step.op == "column" for step in program.code)
        # The cost of a row, in elements. A scattered one misses the cache.
        self.cost = max(width, LANES // 2) if INDEXED in self.kinds else width
        self.group_size = BLOCK // (width or 1) or 1
        if program.repeats is not None:
            self.cost *= _USUAL_REPEATS
            self.group_size = _REPEATED_BLOCK // (width or 1) or 1
        # A small launch that needs only addresses is packed and made by one native call.
        self._run_directly = None
        if (
            not (self.scratch_rows or SCALAR in self.kinds)
            and layout.size <= 8 * builtin.MOST_WORDS
        ):
            wrapped = builtin.wrap(self._kernel.address, takes_block=True)
            self._run_directly = partial(wrapped, *self.block_header, 1)

    def run_if_small(
        self, operands: Sequence[KernelOperand], rows: int, starts: np.ndarray | None
    ) -> int:
        """Run the kernel in one native call if it can be, and return whether it ran.

        That needs contiguous arrays, and so little work that a second thread would not pay.
        """
        if starts is None:
            size, count = self.group_size, -(-rows // self.group_size)
        else:
            size, count = 0, len(starts) - 1
        if self._run_directly is None or (rows + count) * self.cost >= 2 * PER_THREAD:
            return False
        return self._run_directly(
            rows, self._width, size, count, 0 if size else starts, 0, *operands
        )

    def prepare(
        self,
        rows: int,
        words: Sequence[float],
        memory: object = None,
        groups: int = 0,
        starts: int = 0,
    ) -> KernelLaunch:
        """Return a launch over `rows` rows, which keeps `memory` alive.

        `words` has each buffer's number, or its address and then that of its index. If the groups
        are ragged, `starts` is the address of their starts and `groups` is their number. Otherwise
        `groups` is the number of rows in each, or 0 if it does not matter.
        """
        size = 0 if starts else groups or self.group_size
        count = groups if starts else -(-rows // size)
        work, spare = (rows + count) * self.cost, 0
        tasks = min(tasks_for(work), count or 1)
        if self.scratch_rows:
            scratch = empty((tasks * self.scratch_rows, self._width + LANES), FLOAT64)
            spare, memory = address(scratch), (memory, scratch)
        block = self._pack(
            tasks, rows, self._width, size, count, starts, spare, *words, *self._constants
        )
        return KernelLaunch(self._kernel, block, work, tasks, memory)

    def repeated(
        self,
        rows: int,
        words: Sequence[float],
        places: list[int],
        changes: np.ndarray,
        memory: object,
    ) -> KernelLaunch:
        """Return one launch that runs the kernel once for each row of `changes`.

        Each run gets a copy of `words` in which that row's values replace those at `places`.
        """
        one, count = self.prepare(rows, words), len(changes)
        blocks = patched_copies(one.block, len(HEADER), places, changes)
        return in_one_loop([blocks], one.work * count, one.tasks * count, memory)


@lru_cache(maxsize=4096)
def compiled(
    program: Program, width: int, ragged: bool = False, streams: tuple[int, ...] = ()
) -> CompiledProgram:
    """Return the kernel for a call, which is compiled once for all programs with the same key."""
    return CompiledProgram(program, width, ragged, streams)


def _streams(program: Program, operands: Sequence[Any], width: int) -> tuple[int, ...]:
    """Return the slots of the results to write past the cache.

    They are too large for the cache, and all their vectors start on an aligned address.
    """
    loaded = {step.attr for step in program.code if step.op == "load"}
    return tuple(
        slot
        for slot, _ in program.stores
        if (width == 1 or width % max(lanes_for(_compiled_width(width)), LANES // 2) == 0)
        and program.buffers[slot][1:] == (EACH, True)
        and slot not in loaded
        and operands[slot].nbytes >= STREAM_FROM
        and operands[slot].flags.c_contiguous
        and address(operands[slot]) % CACHE_LINE == 0
    )


def run(
    program: Program,
    operands: Sequence[KernelOperand],
    rows: int,
    width: int,
    groups: int | np.ndarray | None = None,
) -> None:
    """Run `program` as `Backend.run` specifies, on as many threads as the work is worth."""
    if rows * width < 2 * PER_THREAD and type(groups) is not int:
        kernel = compiled(program, width, groups is not None, ())
        if kernel.run_if_small(operands, rows, groups):  # type: ignore[arg-type]
            return
    large = type(groups) is not int and 8 * rows * width >= STREAM_FROM
    streams = _streams(program, operands, width) if large else ()
    kernel = compiled(program, width, isinstance(groups, np.ndarray), streams)
    words: list[float] = []
    operand: Any  # its buffer tells which kind it is, so no time is spent on testing that
    for kind, operand in zip(kernel.kinds, operands):  # noqa: B905
        if kind == SCALAR:
            words.append(operand)
        elif kind not in WITH_INDEX and operand.flags.c_contiguous:
            words.append(address(operand))
        elif kind in (ADDRESS, PIECE):
            words += 0, address(operand[1])
        elif kind in WITH_INDEX and type(operand[0]) is int:
            words += operand[0], address(operand[1])
        elif kind in WITH_INDEX and operand[0].flags.c_contiguous:
            words += address(operand[0]), address(operand[1])
        else:
            again = partial(run, program, rows=rows, width=width, groups=groups)
            return run_on_copies(again, np.arange, program, operands, width)
    if isinstance(groups, np.ndarray):
        return kernel.prepare(rows, words, (operands, groups), len(groups) - 1, address(groups))()
    return kernel.prepare(rows, words, operands, groups or 0)()
