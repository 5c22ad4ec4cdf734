"""A backend that runs nothing, and writes down what the CPU's would do, for `replay.py`.

Addresses and sizes are polynomials of the words that a replay is given or computes. So the Python
that is run on this backend cannot depend on any data. Where it tries to, or uses what this backend
lacks, it raises, and is then left to run on the CPU's backend at every call.
"""

import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rowsparse.backends.cpu import launch, memory, records
from rowsparse.backends.cpu.index import kernel_address
from rowsparse.backends.cpu.recorded_array import NotRecordableError, RecordedArray, RecordedFloat
from rowsparse.backends.cpu.records import WORD
from rowsparse.backends.cpu.render import LANES
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.program.program import EACH, INDEXED, OPTIONAL, SCALAR, WITH_INDEX, Program
from rowsparse.sizes import IS_NOT_NEGATIVE, IS_ZERO, Size, Variable, is_known

_MOST_COUNTERS = 1 << 12  # of a radix sort, for two of its longest digits
_MOST_SORTED = (1 << 31) - 1  # ids, and the limit on their values


class Instruction(NamedTuple):
    """One step of a replay. `records.py` lists the kinds."""

    kind: int
    result: Variable
    args: Sequence[Size | int]


def _bits(number: float, code: str) -> int:
    """Return the signed word that has the bits of a number in `struct`'s format `code`."""
    return struct.unpack("q", struct.pack(code, number))[0]


class Recorder:
    """The part of `Backend` that can be replayed.

    Attributes:
        instructions: All that has been recorded.
        constants: The NumPy arrays that they read, by the variables for their addresses.
    """

    device = memory.device
    deferred_checks = nullcontext

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[Variable, np.ndarray] = {}
        self._waits = False  # whether launches are only queued

    def emit(self, kind: int, *args: Any, least: int = -(2**63)) -> Size:
        """Add an instruction, and return its result, which is never below `least`."""
        if not all(isinstance(x, Size | int) for x in args):
            raise NotRecordableError
        self.instructions.append(Instruction(kind, result := Variable(least=least), args))
        return Size.of(result)

    def _address(self, x: Any) -> Size:
        if isinstance(x, RecordedArray):
            return x.address
        raise NotRecordableError

    def _call(self, name: str, *args: Any) -> Size:
        words = (x if isinstance(x, Size | int) else self._address(x) for x in args)
        return self.emit(records.CALL, kernel_address(name), *words, least=0)

    # Memory

    def empty(self, shape: Sequence[int], dtype: DType) -> RecordedArray:
        """Allocate an array, with a spare word after it."""
        self.emit(records.ALLOCATE, math.prod(shape) * dtype.itemsize + WORD)
        return RecordedArray(self, self.instructions[-1].result, shape, dtype)

    def zeros(self, shape: Sequence[int], dtype: DType) -> RecordedArray:
        """Allocate an array and clear it. A large one is left to NumPy, which needs no pass."""
        if math.prod(shape) >= memory.ALIGNED_FROM:
            raise NotRecordableError
        out = self.empty(shape, dtype)
        self.emit(records.CLEAR, out.address, out.nbytes // WORD + 1)
        return out

    def from_host(self, x: np.ndarray) -> RecordedArray:
        """Keep a copy of an array, which every replay reads."""
        self.constants[address := Variable()] = np.array(x, order="C")
        return RecordedArray(self, address, x.shape, x.dtype).copy()

    def as_native(self, x: Any, name: str) -> RecordedArray:
        """Return `x`, which must be a recorded array. Any other might change between replays."""
        self._address(x)
        return x

    # Checks

    def refuse_if(self, flag: Size | int, refuse: Callable[[], None] | None = None) -> None:
        """End the replay if `flag` is set. The error is then raised by running the Python."""
        self.emit(records.EXPECT, flag, IS_ZERO, records.REFUSED)

    def promise(self, flag: Size | int) -> int:
        """Record the case in which `flag` is not set, and leave the other to Python."""
        self.refuse_if(flag)
        return 0

    def outside(self, ids: RecordedArray, limit: int) -> Size:
        """Test the range of `ids`."""
        return self._call("any_outside", ids, ids.size, limit)

    def descents(self, ids: RecordedArray, strict: bool) -> Size:
        """Test the order of `ids`, by the range of the steps from each to the next."""
        return self.outside(ids[1:] - ids[:-1] - int(strict), 2**63 - 1)

    # Index kernels

    def offsets(self, shape: Sequence[int], strides: Sequence[int]) -> RecordedArray:
        """Return the offset of each element of an array that has these strides, in one vector."""
        out, done = self.empty((math.prod(shape),), INT64), 1
        self.emit(records.STORE, out.address, 0)
        for count, stride in zip(shape[::-1], strides[::-1], strict=True) if out.size else ():
            self.emit(records.REPEAT, out.address, done, count, stride)
            done *= count
        return out

    def arange(self, count: int) -> RecordedArray:
        """Count from 0 to `count - 1`."""
        out = self.empty((count,), INT64)
        self.emit(records.STORE, out.address, 0)
        self.emit(records.REPEAT, out.address, 1, count, 1)
        return out

    def segment_ids(self, starts: RecordedArray, count: int) -> RecordedArray:
        """Number the entries by their segment. Those after the last segment get 0."""
        out, end = self.empty((count,), INT64), starts.address + WORD * (starts.size - 1)
        used = self.emit(records.LOAD, end)
        self.emit(records.CLEAR, out.address + WORD * used, count - used)
        self._call("segment_ids", starts, starts.size - 1, out)
        return out

    def sort_into_segments(
        self, ids: RecordedArray, limit: int, labels: Any = 1, end: None = None
    ) -> tuple[RecordedArray, RecordedArray, RecordedArray]:
        """Sort by radix, which takes ids and a number of them that fit 31 bits."""
        n, is_given = ids.size, isinstance(labels, RecordedArray)
        if end is not None or limit > _MOST_SORTED:
            raise NotRecordableError
        self.emit(records.EXPECT, _MOST_SORTED - n, IS_NOT_NEGATIVE, records.REFUSED)
        bits = self.emit(records.BITS, limit - 1)
        digit = self.emit(records.DIGIT, bits, n)
        scratch, distinct, starts, order = (
            self.empty((n + more,), INT64) for more in (_MOST_COUNTERS, 1, 1, 0)
        )
        run = 1 if is_given else labels
        count = self._call("radix_sort", ids, n, run, bits, digit, scratch, distinct, starts, order)
        distinct.shape, starts.shape = (count,), (count + 1,)
        return distinct.copy(), starts, labels.at(order) if is_given else order

    def take(self, values: RecordedArray, places: RecordedArray) -> RecordedArray:
        """Gather the rows of `values` at `places`, which must be in range."""
        return values.at(places)

    def queue_sort(self, *args: Any) -> Callable[[], tuple[RecordedArray, ...]]:
        """Return a function that records the sort."""
        return partial(self.sort_into_segments, *args)

    def _starts(self, ids: RecordedArray, starts: RecordedArray | None) -> RecordedArray:
        return self.offsets((2,), (ids.size,)) if starts is None else starts

    def merge(
        self, a: RecordedArray, a_starts: Any, b: RecordedArray, b_starts: Any, union: bool
    ) -> tuple[RecordedArray, ...]:
        """Merge in one linear pass."""
        a_starts, b_starts = self._starts(a, a_starts), self._starts(b, b_starts)
        out, in_a, in_b = (self.empty((a.size + b.size + 1,), INT64) for _ in range(3))
        starts = self.empty(a_starts.shape, INT64)
        merged = a, a_starts, b, b_starts, starts.size - 1, int(union)
        n = self._call("merge", *merged, out, starts, in_a, in_b)
        out.shape = in_a.shape = in_b.shape = (n,)
        return out.copy(), starts, in_a, in_b

    def find(
        self, ids: RecordedArray, id_starts: Any, among: RecordedArray, starts: Any
    ) -> RecordedArray:
        """Search for each id."""
        id_starts, starts = self._starts(ids, id_starts), self._starts(among, starts)
        out = self.empty(ids.shape, INT64)
        self._call("find", 0, starts.size - 1, ids, id_starts, among, starts, out)
        return out

    # Row programs

    def block_rows(self, rows: int, width: int) -> int:
        """Return the CPU's size of a group, so that sums have the same order."""
        return launch.block_rows(rows, operator.index(width))

    def _number(self, x: Any, dtype: DType) -> Size | int:
        """Return the word for the operand of a scalar buffer."""
        if dtype.kind == "f" and isinstance(x, RecordedFloat | Size):
            return x.word if isinstance(x, RecordedFloat) else self.emit(records.TO_FLOAT, x)
        return x if isinstance(x, Size) else _bits(x, launch.WORD_FORMATS[dtype.kind])

    def run(
        self, program: Program, operands: Sequence[Any], rows: int, width: int, groups: Any = None
    ) -> None:
        """Record a launch, with the block that `CompiledProgram.prepare` would make."""
        width, is_ragged = operator.index(width), isinstance(groups, RecordedArray)
        stored = groups.size if is_ragged else 0 if groups else rows
        if _may_stream(program, stored * width):
            raise NotRecordableError
        kernel, words = launch.compiled(program, width, is_ragged), list[Size | int]()
        given: list[Any] = [*operands, *program.runtime_constants]
        for buffer, x in zip(program.buffers, given, strict=True):
            if buffer.rows == SCALAR:
                words.append(self._number(x, buffer.dtype))
            elif buffer.rows in (INDEXED, OPTIONAL):
                words += map(self._address, x)
            else:
                words.append(self._address(None if buffer.rows in WITH_INDEX else x))
        size = 0 if is_ragged else groups or kernel.group_size
        count = groups.size - 1 if is_ragged else -(-rows // size)
        work = (rows + count) * kernel.cost
        tasks = self.emit(records.TASKS, work, count)
        scratch: Size | int = 0
        if kernel.scratch_rows:
            scratch = self.empty((tasks * kernel.scratch_rows, width + LANES), FLOAT64).address
        starts = groups.address if is_ragged else 0
        header = *kernel.block_header, tasks, rows, width, size, count, starts, scratch
        self.emit(records.QUEUE, work, tasks, *header, *words)
        if not self._waits:
            self.emit(records.LAUNCH)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Join the independent launches of a `with` block, so that threads are woken only once."""
        self._waits = True
        yield
        self._waits = False
        self.emit(records.LAUNCH)


def _may_stream(program: Program, elements: int) -> bool:
    """Return whether a result may be so large that `launch.run` writes it past the cache."""
    loaded = {step.attr for step in program.code if step.op == "load"}
    stored = (program.buffers[slot] for slot, _ in program.stores if slot not in loaded)
    size = max((x.dtype.itemsize for x in stored if x[1:] == (EACH, True)), default=0)
    return is_known(elements) and size * elements >= launch.STREAM_FROM
