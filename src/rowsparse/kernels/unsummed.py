"""The gradient of a lookup on the CPU, before the entries of each row have been added up.

The kernel that needs the sums computes each on the way, so they are never written to memory.
"""

import struct
from collections.abc import Sequence
from ctypes import c_int64
from functools import cache, lru_cache
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from rowsparse.arrays.types import ArrayType
from rowsparse.backends.binding import Placeholder, placeholders
from rowsparse.backends.cpu.batch import PER_THREAD, KernelLaunch, NativeKernel, tasks_for
from rowsparse.backends.cpu.callable import CallableProgram, step_kernels
from rowsparse.backends.cpu.index import kernel_address
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.cpu.records import WORD, SegmentJob, SegmentJobs, Segments, places
from rowsparse.backends.cpu.render import LANES
from rowsparse.dtypes import FLOAT64, INT64, DType
from rowsparse.kernels.rows import move_program
from rowsparse.program.expr import load, reduce, sqrt
from rowsparse.program.program import INDEXED, SUMMED, Buffer, build

_SEGMENTS = places(Segments)
_word_at = c_int64.from_address

# What every program of `over_segments` is given, before the jobs' own arguments.
ROWS, TERMS, OUTPUT = placeholders(3)


class Unsummed(NamedTuple):
    """A row-sparse array in which each stored row is a sum of rows of a head gradient.

    Attributes:
        type: The array's type. It is a matrix whose width suits a `CallableProgram`.
        segments: The address of the `records.Segments` that say what to add up.
        head: The address of the head gradient.
        factor: The number by which each sum is multiplied, once it has been rounded.
        size: About how many entries there are.
        memory: What keeps all those addresses valid.
    """

    type: ArrayType
    segments: int
    head: int
    factor: float
    size: int
    memory: object

    def _word(self, place: int) -> int:
        return _word_at(self.segments + WORD * place).value

    def row_count(self) -> int:
        """Return the number of stored rows."""
        return self._word(_SEGMENTS.length)

    def stored_size(self) -> int:
        """Return the number of elements in the stored rows."""
        return self.row_count() * self.type.shape[1]

    def with_every_row(self) -> "Unsummed":
        """Return an equal array that stores all rows, of which the new ones are empty sums."""
        height = self.type.shape[0]
        out = empty((len(_SEGMENTS) + 2 * height + 1,), INT64)
        segments = step_kernels.spread_segments(self.segments, height, out)
        return Unsummed(self.type, segments, *self[2:4], self.size + height, (out, self.memory))

    def entry_count(self) -> int:
        """Return the exact number of entries."""
        starts = self._word(_SEGMENTS.starts)
        return _word_at(starts + WORD * self.row_count()).value - _word_at(starts).value

    def rows(self) -> np.ndarray:
        """Return a copy of the stored rows' numbers."""
        out = np.empty(self.row_count(), INT64)
        step_kernels.copy_rows(self._word(_SEGMENTS.rows), 1, 0, out.nbytes, out)
        return out


def of_rows(kind: ArrayType, ids: int, n: int, values: int, owner: object) -> Unsummed | None:
    """Return `n` contiguous rows as sums of one term, or None unless their ids rise within range.

    `ids` and `values` are addresses, and `owner` keeps the values alive.
    """
    out, (height, width) = empty((len(_SEGMENTS) + 2 * n + 1,), INT64), kind.shape
    segments = step_kernels.describe_rows(ids, n, height, width * kind.dtype.itemsize, out)
    return Unsummed(kind, segments, values, 1.0, n, (out, owner)) if segments else None


def over_segments(
    programs: Sequence[CallableProgram],
    arrays: Sequence[Unsummed],
    outputs: Sequence[np.ndarray] = (),
    histories: Sequence[int] = (),
    own: Sequence[Sequence[int]] = (),
    shared: Sequence[float] = (),
    memory: object = None,
) -> KernelLaunch:
    """Return one launch that runs a program over the stored rows of each array.

    Args:
        programs: One for each array. They take `ROWS`, `TERMS`, `OUTPUT`, `own` and `shared`.
        arrays: What the programs read through `TERMS`.
        outputs: For each array, a contiguous one with a row for each of its stored rows.
        histories: For each array, the address of its table's `records.History`, or 0.
        own: Further arguments, each as a list with an integer for every array.
        shared: The last arguments, which are the same for all arrays.
        memory: What else the launch has to keep alive.
    """
    types, segments, heads, factors, sizes, _ = zip(*arrays, strict=True)
    none = [0] * (jobs := len(arrays))
    work = sum(sizes) * max(types[0].shape[1], LANES // 2) * (1 + len(own))  # the arrays read
    layout, tasks = _layout(jobs, len(own), *map(type, shared)), tasks_for(work)
    block = layout.pack(
        *(0, _kernel().address, layout.size, tasks, jobs, len(own), len(shared)),
        *[x.address for x in programs],
        *segments,
        *heads,
        *factors,
        *(histories or none),
        *(map(address, outputs) if outputs else none),
        *([x.strides[0] for x in outputs] if outputs else none),
        *chain(*own),
        *shared,
    )
    return KernelLaunch(_kernel(), block, work, tasks, (programs, arrays, outputs, memory))


@cache
def _kernel() -> NativeKernel:
    return NativeKernel.at(kernel_address("run_on_segments", "step_kernels"))


@lru_cache(maxsize=256)
def _layout(jobs: int, own: int, *shared: type) -> struct.Struct:
    """Return the types of the words in a `records.SegmentJobs`."""
    columns = [*SegmentJob.__annotations__.values(), *[int] * own]
    counts = [
        (len(SegmentJobs._fields), int),
        *((jobs, x) for x in columns),
        *((1, x) for x in shared),
    ]
    return struct.Struct("".join(f"{n}{'d' if kind is float else 'q'}" for n, kind in counts))


@cache
def _summing(dtype: DType, width: int) -> CallableProgram:
    program = move_program(Buffer(dtype, SUMMED), Buffer(dtype), False)
    return CallableProgram(program, width, [TERMS, OUTPUT])


@cache
def _scattering(dtype: DType, width: int) -> CallableProgram:
    program = move_program(Buffer(dtype, SUMMED), Buffer(dtype, INDEXED), False)
    return CallableProgram(program, width, [TERMS, (Placeholder(OUTPUT.position + 1), ROWS)])


@cache
def _measuring(dtype: DType, width: int) -> CallableProgram:
    x = load(0, dtype).cast(FLOAT64)
    buffers = [Buffer(dtype, SUMMED), Buffer(FLOAT64, wide=False)]
    return CallableProgram(build(buffers, {1: sqrt(reduce("row", x * x))}), width, [TERMS, OUTPUT])


def stored_rows(arrays: Sequence[Unsummed]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the numbers and the values of each array's stored rows, in memory of their own."""
    found, large = [], []
    for x in arrays:
        (_, width), dtype, _ = x.type
        values, program = empty((count := x.row_count(), width), dtype), _summing(dtype, width)
        if x.factor == 1 and x.size * width < PER_THREAD:
            rows = np.empty(count, INT64)
            step_kernels.sum_segments(program.address, x.segments, x.head, rows, values)
        else:
            rows = x.rows()
            large.append((program, x, values))
        found.append((rows, values))
    if large:
        over_segments(*zip(*large, strict=True))()
    return found


def dense_values(array: Unsummed) -> np.ndarray:
    """Return an array with all its rows, as a dense one."""
    (out := empty(array.type.shape, array.type.dtype)).view(np.uint8).fill(0)
    over_segments([_scattering(out.dtype, out.shape[1])], [array], shared=[address(out)])()
    return out


def row_norms(arrays: Sequence[Unsummed]) -> np.ndarray:
    """Return the float64 2-norms of the stored rows of all arrays, one array after another."""
    bounds = [0, *accumulate(map(Unsummed.row_count, arrays))]
    out = empty((bounds[-1],), FLOAT64)
    programs = [_measuring(x.type.dtype, x.type.shape[1]) for x in arrays]
    over_segments(programs, arrays, outputs=[out[a:b] for a, b in pairwise(bounds)])()
    return out


def joined(arrays: Sequence[Unsummed]) -> Unsummed:
    """Return the sum of arrays of one type whose factors are 1. No row is read."""
    if len(arrays) == 1:
        return arrays[0]
    a, b = joined(arrays[: len(arrays) // 2]), joined(arrays[len(arrays) // 2 :])
    count = a.entry_count() + b.entry_count()
    out = empty((len(_SEGMENTS) + 4 * (count + 1),), INT64)
    step_kernels.join_segments(a.segments, a.head, b.segments, b.head, count, out)
    return Unsummed(a.type, address(out), 0, 1.0, count, (out, [x.memory for x in arrays]))
