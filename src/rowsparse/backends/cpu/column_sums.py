"""Sums the entries of a CSR matrix by column without sorting them, by adding each in place.

The matrix's rows are cut into *parts*, each of which one thread adds to 64-bit totals of its own.
The parts are then added in order. Their number depends only on sizes, so the result does not depend
on the number of threads.
"""

import struct
from functools import cache

import numpy as np

from rowsparse.backends.cpu.assembler import Assembler, Value, Word, constant
from rowsparse.backends.cpu.batch import (
    BLOCK_HEADER,
    PER_THREAD,
    KernelLaunch,
    NativeKernel,
    tasks_for,
)
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.dtypes import FLOATS, DType, compute_type, sum_type

WIDEST_ROW = 16  # elements in a row of factors, which is one vector

_MOST_PARTS = 16
_ENTRIES_PER_TOTAL = 4  # in each part; with fewer, clearing and adding its totals costs too much

_ADDING = ("parts", "totals", "columns", "height", "indptr", "indices", "values", "factors")
_JOINING = ("tasks", "totals", "columns", "parts", "count", "used", "out")


def column_sums(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray | None,
    columns: int,
    used: np.ndarray | None,
    dtype: DType,
) -> np.ndarray:
    """Return, for each column of a CSR matrix, the sum of its values times their rows' `factors`.

    `factors` has a row of 1 to `WIDEST_ROW` elements for each of the matrix's, and None stands for
    ones. The result has a row for each column in `used`, or for all columns if that is None.
    """
    values, row = np.ascontiguousarray(values), () if factors is None else factors.shape[1:]
    width, wide, entries = row[0] if row else 1, sum_type(dtype), len(values)
    most = min(entries // (_ENTRIES_PER_TOTAL * columns + 1), entries * width // PER_THREAD)
    parts = min(1 << max(most.bit_length() - 1, 0), _MOST_PARTS)
    totals = empty((parts, columns, *row), wide)
    matrix = len(indptr) - 1, address(indptr), address(indices), address(values)
    if factors is None:
        kernel, last = _adding(values.dtype, None, wide, width), 0
    else:
        factors = np.ascontiguousarray(factors)
        kernel, last = _adding(values.dtype, factors.dtype, wide, width), address(factors)
    _launch(kernel, entries * width, parts, address(totals), columns, *matrix, last)
    if parts == 1 and used is None and dtype == wide:
        return totals[0]
    out = empty((columns if used is None else len(used), *row), dtype)
    work, picks = out.size * parts, 0 if used is None else address(used)
    words = address(totals), columns, parts, len(out), picks, address(out)
    _launch(_joining(dtype, width, used is not None), work, tasks_for(work), *words)
    return out


def _launch(kernel: NativeKernel, work: int, tasks: int, *words: int) -> None:
    count = len(BLOCK_HEADER) + 1 + len(words)
    block = struct.pack(f"{count}q", 0, kernel.address, 8 * count, tasks, *words)
    KernelLaunch(kernel, block, work, tasks, None)()


class _Writer(Assembler):
    """An assembler for a kernel whose block holds the words `names`, the first being its tasks."""

    def __init__(self, names: tuple[str, ...]):
        super().__init__()
        self.words = {n: self.word("%block", k) for k, n in enumerate(names, len(BLOCK_HEADER))}
        self.tasks = self.words[names[0]]

    def word(self, pointer: str, k: Word) -> str:
        return self.let(f"load i64, ptr {self.offset(pointer, k, 8)}")

    def pointer(self, name: str) -> str:
        return self.let(f"inttoptr i64 {self.words[name]} to ptr")

    def claim(self, label: str) -> str:
        """Return the number of an unclaimed task, or leave the loop `label` if there is none."""
        task = self.let("atomicrmw add ptr %block, i64 1 monotonic")
        self.leave_unless(label, self.let(f"icmp slt i64 {task}, {self.tasks}"))
        return task

    def share(self, total: str, task: str) -> list[str]:
        """Return the start and the stop of a task's equal share of `total` items."""
        ends = (self.let(f"mul i64 {total}, {k}") for k in (task, self.let(f"add i64 {task}, 1")))
        return [self.let(f"udiv i64 {end}, {self.tasks}") for end in ends]


@cache
def _adding(values: DType, factors: DType | None, wide: DType, width: int) -> NativeKernel:
    """Compile the kernel that clears each part's totals, and adds its entries to them."""
    asm = _Writer(_ADDING)
    indptr, indices = asm.pointer("indptr"), asm.pointer("indices")
    height, columns = asm.words["height"], asm.words["columns"]
    with asm.forever() as label:
        part = asm.claim(label)
        totals = asm.offset(asm.pointer("totals"), asm.let(f"mul i64 {part}, {columns}"), 8 * width)
        size = asm.let(f"mul i64 {columns}, {8 * width}")
        asm.intrinsic("memset.p0.i64", "void", f"ptr {totals}", "i8 0", f"i64 {size}", "i1 false")

        def add_entries(first: str, stop: str, factor: Value) -> None:
            with asm.loop(first, stop, is_short=True) as k:
                x = asm.load(asm.offset(asm.pointer("values"), k, values.itemsize), values, 1)
                x = asm.splat(asm.cast(x, wide), width)
                place = asm.offset(totals, asm.word(indices, k), 8 * width)
                old = asm.load(place, wide, width)
                if wide in FLOATS and factors is not None:
                    asm.store(place, wide, asm.apply("fma", x, factor, old))
                else:
                    asm.store(place, wide, asm.apply("add", asm.apply("mul", x, factor), old))

        first, stop = asm.share(asm.word(indptr, height), part)
        if factors is None:
            add_entries(first, stop, constant(1, wide))
        else:
            rows = [
                asm.lower_bound(height, lambda r: asm.word(indptr, r), k) for k in (first, stop)
            ]
            with asm.loop(rows[0], rows[1]) as row:
                place = asm.offset(asm.pointer("factors"), row, factors.itemsize * width)
                factor = asm.cast(asm.load(place, factors, width), wide)
                after = asm.let(f"add i64 {row}, 1")
                add_entries(asm.word(indptr, row), asm.word(indptr, after), factor)
    return NativeKernel.compile(asm.finish())


@cache
def _joining(dtype: DType, width: int, picks: bool) -> NativeKernel:
    """Compile the kernel that adds up the parts of all columns, or with `picks` of those in use."""
    asm, wide = _Writer(_JOINING), sum_type(dtype)
    total = asm.variable(constant(0, wide, width).type)
    with asm.forever() as label:
        first, stop = asm.share(asm.words["count"], asm.claim(label))
        with asm.loop(first, stop) as k:
            column = asm.word(asm.pointer("used"), k) if picks else k
            start = asm.offset(asm.pointer("totals"), column, 8 * width)
            asm.store(total, wide, asm.load(start, wide, width))
            with asm.loop(1, asm.words["parts"], is_short=True) as part:
                skipped = asm.let(f"mul i64 {part}, {asm.words['columns']}")
                term = asm.load(asm.offset(start, skipped, 8 * width), wide, width)
                asm.store(total, wide, asm.apply("add", asm.load(total, wide, width), term))
            rounded = asm.cast(asm.load(total, wide, width), compute_type(dtype))
            asm.store(asm.offset(asm.pointer("out"), k, dtype.itemsize * width), dtype, rounded)
    return NativeKernel.compile(asm.finish())
