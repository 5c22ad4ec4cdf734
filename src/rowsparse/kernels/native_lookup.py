"""A whole lookup on the CPU in one native call, for any number of parameters and any batch.

For each parameter, the call checks and copies the ids, sorts them for the gradient, catches their
rows up, and pools those into their columns of the result.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from rowsparse.arrays.types import ROW_SPARSE, ArrayType, array_type
from rowsparse.backends.binding import BoundOperand, placeholders
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.batch import PER_THREAD, KernelLaunch, NativeKernel
from rowsparse.backends.cpu.callable import CallableProgram, step_kernels
from rowsparse.backends.cpu.index import kernel_address
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.cpu.records import BAG_ARRAYS, ID_ARRAYS, WORD
from rowsparse.backends.cpu.render import LANES
from rowsparse.backends.cpu.threads import get_num_threads
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.pooling import pool_program
from rowsparse.kernels.rows import move_program
from rowsparse.kernels.segments import segment_sum_program
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.program.program import ADDRESS, EACH, INDEXED, Buffer

MOST_ROWS = 1 << 31  # A key of the sort has 31 bits for the row, and 32 for a place in the result.

_CALL, _SEGMENTS = records.places(records.LookupCall), records.places(records.Segments)
_new = tuple.__new__  # which is quicker than the constructor of a named tuple


class PooledRows(NamedTuple):
    """One parameter of a lookup. `mode` is None if each of its bags is a single id."""

    height: int
    width: int
    mode: str | None
    trains: bool
    tables: list[records.Table]


class Sizes(NamedTuple):
    """What a call needs to know of the size of its batch."""

    n: int  # the number of ids
    examples: int
    memory: tuple[int]  # the shape of the call's own words
    work: int  # in elements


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
    """Looks batches up in contiguous parameters of one type. It holds no address of theirs.

    Args:
        parameters: Their heights must be below `MOST_ROWS`, and their widths suit a
            `CallableProgram`. The mode "max" has no gradient here.
        dtype: The type of their rows.
        batch_tables: The number of tables that a batch has bags for.
        allows_unused: Whether ids may follow the last bag.

    Attributes:
        width: The number of columns in the result.
    """

    def __init__(
        self, parameters: Sequence[PooledRows], dtype: DType, batch_tables: int, allows_unused: bool
    ):
        self._parameters, self.dtype, self._count = parameters, dtype, len(parameters)
        self.width = sum(x.width * len(x.tables) for x in parameters)
        self._head = records.LookupPlan(
            self._count, batch_tables, allows_unused, self.width, dtype.itemsize
        )
        self._plans: dict[bool, tuple[int, np.ndarray]] = {}  # without weights, and with them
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

    def _plan(self, is_weighted: bool) -> tuple[int, np.ndarray]:
        words, first, dtype = [*self._head], 0, self.dtype
        for height, width, mode, trains, tables in self._parameters:
            words += records.Parameter(
                _pooling(dtype, width, mode, is_weighted).address,
                *(first, len(tables), (height - 1).bit_length() or 1, width * dtype.itemsize),
                *(mode is not None, mode == "mean", trains),
            )
            first += len(tables)
        words += chain.from_iterable(table for x in self._parameters for table in x.tables)
        plan = np.array(words, INT64)
        return self._plans.setdefault(is_weighted, (address(plan), plan))

    def sizes(self, n: int, examples: int) -> Sizes | None:
        """Return what follows from the size of a batch, or None if the call cannot take that."""
        if not (0 < n < MOST_ROWS and 0 < examples * self.width < MOST_ROWS):
            return None
        words = self._words + ID_ARRAYS * n + self._words_per_example * examples
        return Sizes(n, examples, (words,), n * self._cost)

    def run(
        self,
        sizes: Sizes,
        batch: tuple[int, int, int, int, int],
        out: int,
        trains: bool,
        parameters: Iterable[int],
    ) -> NativeRead | None:
        """Write a batch's result to the address `out`.

        The result is None if an id or offset is bad, or if a parameter has no memory. It is also
        None if the batch is large and the parameters are too few, since a thread takes a whole one.

        Args:
            sizes: The result of `sizes` for the batch.
            batch: The words of a `records.LookupCall` from `ids` to `weight_size`.
            out: Where the result is to go.
            trains: Whether the gradients may be needed.
            parameters: The address of each, and then that of each one's `records.History` or 0.
        """
        n, examples, shape, work = sizes
        is_shared, is_weighted = work >= 2 * PER_THREAD, batch[3] != 0
        if work >= 4 * PER_THREAD and 2 * self._count <= min(get_num_threads(), work // PER_THREAD):
            return None
        plan = (self._plans.get(is_weighted) or self._plan(is_weighted))[0]
        memory = empty(shape, INT64) if is_shared else np.empty(shape, INT64)
        self._pack(memory, 0, -1, 0, is_shared, plan, n, examples, *batch, out, trains, *parameters)
        if not (start := step_kernels.look_up(memory)):
            return None
        if is_shared:
            KernelLaunch(_kernel(), ctypes.c_char_p(start), work, self._count, memory)()  # type: ignore[arg-type]
            if memory[_CALL.failed]:
                return None
        return _new(NativeRead, (memory, self._places, n, start))


@cache
def _kernel() -> NativeKernel:
    return NativeKernel.at(kernel_address("look_up", "step_kernels"))


@cache
def _pooling(dtype: DType, width: int, mode: str | None, is_weighted: bool) -> CallableProgram:
    """Return the program of a `records.Parameter`."""
    array, ids, targets, weights = placeholders(4)
    operands: list[BoundOperand] = [(array, ids), (0, targets)]
    rows, out = Buffer(dtype, INDEXED), Buffer(dtype, ADDRESS)
    if is_weighted:
        program = segment_sum_program(rows, dtype, Buffer(FLOAT64, EACH, wide=False))
        operands.append(weights)
    elif mode is None:
        return CallableProgram(move_program(rows, out, False), width, operands)
    else:
        program = pool_program(rows, dtype, mode)
    return CallableProgram(program.with_buffers([rows, out]), width, operands, ragged=True)
