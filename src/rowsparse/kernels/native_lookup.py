"""A whole lookup on the CPU in one native call, for any number of parameters and any batch.

For each parameter, the call checks and copies the ids, sorts them for the gradient, catches their
rows up, and pools those into their columns of the result. Published tables are read likewise, but
finding the rows' addresses takes the place of the sort and the catch-up.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rowsparse.arrays.types import ROW_SPARSE, ArrayType, array_type
from rowsparse.backends.bags import ANY_KEY
from rowsparse.backends.binding import BoundOperand, placeholders
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.batch import PER_THREAD, KernelLaunch, NativeKernel, tasks_for
from rowsparse.backends.cpu.callable import CallableProgram
from rowsparse.backends.cpu.index import Kernels, kernel_address
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.cpu.records import BAG_ARRAYS, ID_ARRAYS, WORD
from rowsparse.backends.cpu.render import LANES
from rowsparse.backends.cpu.threads import get_num_threads
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.pooling import pool_program
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.rows import move_program
from rowsparse.kernels.segments import segment_sum_program
from rowsparse.kernels.stored_rows import Placed
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.program.program import ADDRESS, EACH, INDEXED, Buffer

MOST_ROWS = 1 << 31  # A key of the sort has 31 bits for the row, and 32 for a place in the result.

_CALL, _SEGMENTS = records.places(records.LookupCall), records.places(records.Segments)
_new = tuple.__new__  # which is quicker than the constructor of a named tuple


class PooledRows(NamedTuple):
    """One parameter of a lookup, or published tables that are pooled alike."""

    height: int
    width: int
    mode: str | None  # None if each bag is a single id
    trains: bool
    tables: list[records.Table]  # in the order of their columns
    form: RowFormat | None = None  # of published rows
    placed: Sequence[Placed] = ()  # for each published table


class Sizes(NamedTuple):
    """What a call needs to know of the size of its batch."""

    n: int  # the number of ids
    examples: int
    memory: tuple[int]  # the shape of the call's own words
    work: int  # in elements
    is_large: bool  # whether the work is worth more than one thread


class NativeRead(NamedTuple):
    """A finished native call, whose memory has the sorted ids of each parameter that trains."""

    memory: np.ndarray
    places: Sequence[tuple[ArrayType, int]]  # each gradient's type, and where its `Segments` are
    size: int  # the number of ids
    start: int  # the address of the memory

    def unsummed(self, head: int, owner: object) -> list[Unsummed]:
        """Return the parameters' gradients, given the address of the result's contiguous one.

        They keep the `owner` of that address alive.
        """
        memory, places, size, start = self
        size, owner, found = size // len(places) + 1, (memory, owner), []
        for kind, place in places:
            found.append(_new(Unsummed, (kind, start + place, head, 1.0, size, owner)))
        return found


class NativeLookup:
    """Looks batches up in contiguous parameters of one type, or in published tables.

    It holds no address of a parameter. Published tables must be kept alive by the caller.

    Args:
        parameters: Their heights must be below `MOST_ROWS`, and their widths suit a
            `CallableProgram`. The mode "max" has no gradient here.
        dtype: The type of the result, and of the parameters' rows.
        batch_tables: The number of tables that a batch has bags for.
        allows_unused: Whether ids may follow the last bag.

    Attributes:
        width: The number of columns in the result.
    """

    _module, _kernels = "lookup_kernels", Kernels("lookup_kernels")

    def __init__(
        self, parameters: Sequence[PooledRows], dtype: DType, batch_tables: int, allows_unused: bool
    ):
        self._parameters, self.dtype, self._count = parameters, dtype, len(parameters)
        self.width = sum(x.width * len(x.tables) for x in parameters)
        self._head = records.LookupPlan(
            self._count, batch_tables, allows_unused, self.width, dtype.itemsize
        )
        self._is_contiguous = self._count == 1  # whether a program's results have no gaps
        self._plans: dict[bool, tuple[int, object]] = {}  # without weights, and with them
        header = struct.Struct(f"{len(_CALL) + 2 * self._count}q")
        self._pack: Callable[..., None] = header.pack_into
        self._places = [
            (array_type(x[:2], dtype, ROW_SPARSE), header.size + k * WORD * len(_SEGMENTS))
            for k, x in enumerate(parameters)
            if x.trains
        ]
        self._words = header.size // WORD + self._count * (len(_SEGMENTS) + ID_ARRAYS + BAG_ARRAYS)
        self._words_per_example = BAG_ARRAYS * batch_tables
        costs = sum(max(x.width, LANES // 2) * len(x.tables) for x in parameters)
        self._cost = -(-costs // batch_tables)  # of an id, in elements

    def _program(self, rows: PooledRows, mode: str | None, is_weighted: bool) -> int:
        """Return the address of the program that pools these rows, or reads single ones."""
        layout = self.dtype, rows.form and rows.form.name, rows.width, self._is_contiguous
        return _program(*layout, mode, is_weighted).address

    def _plan(self, is_weighted: bool) -> tuple[int, object]:
        """Return the address of the `records.LookupPlan`, and the arrays that it needs."""
        words, all_tables, memory = [*self._head], list[records.Table](), []
        for rows in self._parameters:
            height, width, mode, trains, tables, form, placed = rows
            row_bytes = form.row_bytes if form else width * self.dtype.itemsize
            origins, step, headers = [x.origin for x in placed], 1, 0
            if None in origins:
                memory.append(np.array([x.header for x in placed], INT64))
                headers = address(memory[-1])
            elif placed:
                step = row_bytes
                tables = [x._replace(origin=y or 0) for x, y in zip(tables, origins, strict=True)]
            has_padding = any(x.has_padding for x in tables)
            skips = has_padding and (mode is not None or tables[0].height == ANY_KEY)
            program = partial(self._program, rows)
            reading = 0 if is_weighted or skips else program(None, False)
            pooling = (mode is None and reading) or program(mode or "sum", is_weighted)
            words += records.Parameter(
                *(pooling, reading, len(all_tables), len(tables), step, headers),
                *((form and form.scale_at) or 0, (height - 1).bit_length() or 1, row_bytes),
                *(mode is not None, has_padding, skips, mode == "mean", trains),
            )
            all_tables += tables
        plan = np.array([*words, *chain.from_iterable(all_tables)], INT64)
        return self._plans.setdefault(is_weighted, (address(plan), (plan, memory)))

    def sizes(self, n: int, examples: int) -> Sizes | None:
        """Return what follows from the size of a batch, or None if the call cannot take that."""
        if not (0 < n < MOST_ROWS and 0 < examples * self.width < MOST_ROWS):
            return None
        words = self._words + ID_ARRAYS * n + self._words_per_example * examples
        return Sizes(n, examples, (words,), n * self._cost, n * self._cost >= 2 * PER_THREAD)

    def pieces(self, sizes: Sizes, trains: bool, parameters: Sequence[int]) -> int:
        """Return the number of tasks for each parameter, or 0 if threads would be left idle.

        A parameter that is sorted or caught up is one task. The arguments are those of `run`.
        """
        if (tasks := tasks_for(sizes.work)) == 1:
            return 1
        workers = min(get_num_threads(), sizes.work // PER_THREAD)
        if trains or any(parameters[self._count :]):
            return int(sizes.work < 4 * PER_THREAD or 2 * self._count > workers)
        return min(max(workers, -(-tasks // self._count)), sizes.examples)

    def run(
        self,
        sizes: Sizes,
        pieces: int,
        batch: tuple[int, int, int, int, int],
        out: int,
        trains: bool,
        parameters: Sequence[int],
    ) -> NativeRead | None:
        """Write a batch's result to the address `out`.

        The result is None if an id or offset is bad, or if a parameter has no memory.

        Args:
            sizes: The result of `sizes` for the batch.
            pieces: The result of `pieces`. It is 1 if the batch is not large.
            batch: The words of a `records.LookupCall` from `ids` to `weight_size`.
            out: Where the result is to go.
            trains: Whether the gradients may be needed.
            parameters: The address of each or `records.PUBLISHED`, and then that of each one's
                `records.History` or 0.
        """
        n, examples, shape, _, is_large = sizes
        plan = (self._plans.get(batch[3] != 0) or self._plan(batch[3] != 0))[0]
        memory = empty(shape, INT64) if is_large else np.empty(shape, INT64)
        self._pack(
            memory,
            0,
            -1,
            0,
            is_large,
            0,
            pieces,
            plan,
            n,
            examples,
            *batch,
            out,
            trains,
            *parameters,
        )
        return self._launch(memory, sizes, pieces)

    def _launch(self, memory: np.ndarray, sizes: Sizes, pieces: int) -> NativeRead | None:
        if not (start := self._kernels.look_up(memory)):
            return None
        if sizes.is_large:
            block: Any = ctypes.c_char_p(start)
            KernelLaunch(_kernel(self._module), block, sizes.work, self._count * pieces, memory)()
            if memory[_CALL.failed]:
                return None
        return _new(NativeRead, (memory, self._places, sizes.n, start))


@cache
def _kernel(module: str) -> NativeKernel:
    return NativeKernel.at(kernel_address("look_up", module))


@cache
def _program(
    dtype: DType,
    stored_as: str | None,
    width: int,
    is_alone: bool,
    mode: str | None,
    is_weighted: bool,
) -> CallableProgram:
    """Return a program of a `records.Parameter`, which may be alone in its lookup.

    `stored_as` names the format of published rows. Without a `mode`, the program reads single rows.
    """
    array, entries, result, weights, scales = placeholders(5)
    out = Buffer(dtype, EACH if is_alone else ADDRESS)
    operands: list[BoundOperand] = [(array, entries), result if is_alone else (0, result)]
    if stored_as:
        form = RowFormat(stored_as, width)
        program = form.program(mode, is_weighted).with_buffers([out])
        operands = [operands[1], (0, entries), *([(0, scales)] if form.scale_at else [])]
    else:
        rows = Buffer(dtype, INDEXED)
        if is_weighted:
            program = segment_sum_program(rows, dtype, Buffer(FLOAT64, EACH, wide=False))
        else:
            program = pool_program(rows, dtype, mode) if mode else move_program(rows, out, False)
        program = program.with_buffers([rows, out])
    return CallableProgram(program, width, operands + [weights] * is_weighted, mode is not None)
