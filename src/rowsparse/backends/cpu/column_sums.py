"""Sums the entries of a CSR matrix by column without sorting them, by adding each in place.

The matrix's rows are cut into *parts*, and the columns of the factors into *panels*. A thread
adds a part's panel to 64-bit totals of its own, and the parts are then added in order. Their number
depends only on sizes, so the result does not depend on the number of threads.
"""

from functools import cache

import numpy as np

from rowsparse.backends.cpu.assembler import Value, constant
from rowsparse.backends.cpu.batch import PER_THREAD, tasks_for
from rowsparse.backends.cpu.handwritten import Writer, WrittenKernel
from rowsparse.backends.cpu.memory import empty
from rowsparse.dtypes import BOOL, FLOATS, DType, compute_type, sum_type

_WIDEST_PANEL = 8  # totals, which fill a cache line
_MOST_PARTS = 16
_ENTRIES_PER_TOTAL = 4  # in each part; with fewer, clearing and adding its totals costs too much
_COST_OF_ENTRY = 4  # in elements of a row program
_PREFETCHED_FROM = 1 << 17  # totals in a part's panel; fewer stay in the cache
_ENTRIES_AHEAD = 48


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

    `factors` is contiguous, with a number or a row that is not empty for each row of the matrix.
    None stands for ones. The result has a row for each column in `used`, or else for all columns.
    """
    row = () if factors is None else factors.shape[1:]
    width, entries, parts = row[0] if row else 1, len(values), 1
    panels, lanes = _panels(width)
    work = entries * panels * _COST_OF_ENTRY
    if work >= 2 * PER_THREAD:
        most = min(entries // (_ENTRIES_PER_TOTAL * panels * columns + 1), work // PER_THREAD)
        parts = min(1 << max(most.bit_length() - 1, 0), _MOST_PARTS)
    wide, kinds = sum_type(dtype), (values.dtype, None if factors is None else factors.dtype)
    totals = empty((panels * parts * columns * lanes,), wide)
    matrix = len(indptr) - 1, indptr, indices, np.ascontiguousarray(values)
    _adding(*kinds, wide, width, columns * lanes >= _PREFETCHED_FROM).launch(
        work, panels * parts, totals, columns, parts, *matrix, 0 if factors is None else factors
    )
    if panels == parts == 1 and used is None and dtype == wide:
        return totals.reshape(columns, *row)
    out = empty((columns if used is None else len(used), *row), dtype)
    work, picks = 2 * out.size * parts, 0 if used is None else used
    _joining(dtype, width, used is not None, parts).launch(
        work, tasks_for(work), totals, columns, len(out), picks, out
    )
    return out


def used_columns(indices: np.ndarray, columns: int) -> np.ndarray:
    """Return the distinct `indices` in order, by marking each among that many columns."""
    marks = np.zeros(columns, BOOL)
    _marking().launch(len(indices), 1, len(indices), indices, marks)
    return marks.nonzero()[0]


@cache
def _marking() -> WrittenKernel:
    asm = Writer("count", "indices", "marks")
    with asm.tasks(), asm.loop(0, asm.words["count"]) as k:
        place = asm.offset(asm.pointer("marks"), asm.word(asm.pointer("indices"), k), 1)
        asm.do(f"store i8 1, ptr {place}")
    return WrittenKernel(asm)


@cache
def _panels(width: int) -> tuple[int, int]:
    """Return the number of panels, and their width. The last may overlap the one before it."""
    count = -(-width // _WIDEST_PANEL)
    return count, -(-width // count)


@cache
def _adding(
    values: DType, factors: DType | None, wide: DType, width: int, prefetches: bool
) -> WrittenKernel:
    """Compile the kernel that clears the totals of a part's panel, and adds its entries to them."""
    asm = Writer("totals", "columns", "parts", "height", "indptr", "indices", "values", "factors")
    words, indptr, indices = asm.words, asm.pointer("indptr"), asm.pointer("indices")
    lanes, entries = _panels(width)[1], asm.word(indptr, words["height"])
    with asm.tasks() as task:
        panel, part = (asm.let(f"{op} i64 {task}, {words['parts']}") for op in ("udiv", "urem"))
        size = asm.let(f"mul i64 {words['columns']}, {8 * lanes}")
        totals = asm.offset(asm.pointer("totals"), asm.let(f"mul i64 {task}, {size}"), 1)
        asm.intrinsic("memset.p0.i64", "void", f"ptr {totals}", "i8 0", f"i64 {size}", "i1 false")
        last = asm.let(f"sub i64 {entries}, 1")

        def add_entries(first: str, stop: str, factor: Value) -> None:
            with asm.loop(first, stop, is_short=True) as k:
                if prefetches:
                    ahead = asm.smaller(asm.let(f"add i64 {k}, {_ENTRIES_AHEAD}"), last)
                    asm.prefetch(asm.offset(totals, asm.word(indices, ahead), 8 * lanes), 1)
                x = asm.load(asm.offset(asm.pointer("values"), k, values.itemsize), values, 1)
                x = asm.splat(asm.cast(x, wide), lanes)
                place = asm.offset(totals, asm.word(indices, k), 8 * lanes)
                old = asm.load(place, wide, lanes)
                if wide in FLOATS and factors is not None:
                    asm.store(place, wide, asm.apply("fma", x, factor, old))
                else:
                    asm.store(place, wide, asm.apply("add", asm.apply("mul", x, factor), old))

        first, stop = asm.share(entries, part, words["parts"])
        if factors is None:
            add_entries(first, stop, constant(1, wide))
        else:
            left = asm.smaller(asm.let(f"mul i64 {panel}, {lanes}"), width - lanes)
            start = asm.offset(asm.pointer("factors"), left, factors.itemsize)
            top, bottom = asm.rows_of(indptr, words["height"], first, stop)
            with asm.loop(top, bottom) as row:
                factor = asm.load(asm.offset(start, row, factors.itemsize * width), factors, lanes)
                after = asm.let(f"add i64 {row}, 1")
                add_entries(asm.word(indptr, row), asm.word(indptr, after), asm.cast(factor, wide))
    return WrittenKernel(asm)


@cache
def _joining(dtype: DType, width: int, picks: bool, parts: int) -> WrittenKernel:
    """Compile the kernel that adds up the parts of all columns, or with `picks` of those in use."""
    asm, wide = Writer("totals", "columns", "count", "used", "out"), sum_type(dtype)
    (panels, lanes), words = _panels(width), asm.words
    with asm.tasks() as task:
        first, stop = asm.share(words["count"], task, words["tasks"])
        with asm.loop(first, stop) as k:
            column = asm.word(asm.pointer("used"), k) if picks else k
            start = asm.offset(asm.pointer("totals"), column, 8 * lanes)
            out = asm.offset(asm.pointer("out"), k, dtype.itemsize * width)
            for panel in range(panels):
                total = None
                for part in range(panel * parts, (panel + 1) * parts):
                    skipped = asm.let(f"mul i64 {part}, {words['columns']}")
                    term = asm.load(asm.offset(start, skipped, 8 * lanes), wide, lanes)
                    total = asm.apply("add", total, term) if total else term
                assert total
                place = asm.offset(out, min(panel * lanes, width - lanes), dtype.itemsize)
                asm.store(place, dtype, asm.cast(total, compute_type(dtype)))
    return WrittenKernel(asm)
