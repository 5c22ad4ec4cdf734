"""The dot products of two tables' rows at the entries of a CSR pattern.

A row program would need each entry's row in an array. This kernel goes by `indptr`, and keeps the
left table's row in registers for all the entries that share it.
"""

from functools import cache, reduce

import numpy as np

from rowsparse.backends.cpu.assembler import Value, constant
from rowsparse.backends.cpu.batch import tasks_for
from rowsparse.backends.cpu.handwritten import Writer, WrittenKernel
from rowsparse.backends.cpu.memory import CACHE_LINE, empty
from rowsparse.dtypes import FLOAT64, DType, compute_type

WIDEST_ROW = 128

_LANES = 8
_ENTRIES_AHEAD = 48


def sampled_dots(
    indptr: np.ndarray, left: np.ndarray, right: np.ndarray, ids: np.ndarray, dtype: DType
) -> np.ndarray:
    """Return `left[i] @ right[ids[k]]` for each entry `k` of each row `i`, or 0 if the id is -1.

    The tables are contiguous and not empty, and their rows have up to `WIDEST_ROW` elements.
    """
    out, width = empty(ids.shape, dtype), left.size // len(left)
    work = (len(ids) + len(left)) * max(width, _LANES)
    _kernel(left.dtype, right.dtype, dtype, width).launch(
        work, tasks_for(work), len(left), indptr, left, right, ids, out
    )
    return out


@cache
def _kernel(left: DType, right: DType, dtype: DType, width: int) -> WrittenKernel:
    asm = Writer("height", "indptr", "left", "right", "ids", "out")
    words, indptr, ids = asm.words, asm.pointer("indptr"), asm.pointer("ids")
    lanes, entries = min(1 << (width - 1).bit_length(), _LANES), asm.word(indptr, words["height"])
    last, size = asm.let(f"sub i64 {entries}, 1"), width * right.itemsize

    def vectors(row: str, kind: DType) -> list[Value]:
        """Load a row as float64, with zeros after its end."""
        found = []
        for column in range(0, width, lanes):
            count = min(lanes, width - column)
            x = asm.cast(asm.load(asm.offset(row, column, kind.itemsize), kind, count), FLOAT64)
            if count < lanes:
                x = asm.shuffle(
                    asm.splat(x, max(count, 2)), [*range(count), *[0] * (lanes - count)]
                )
                kept = ", ".join(f"i1 {int(k < count)}" for k in range(lanes))
                x = x._replace(text=asm.let(f"select <{lanes} x i1> <{kept}>, {x}, {zeros}"))
            found.append(x)
        return found

    def right_row(k: str) -> str:
        row = asm.intrinsic("smax.i64", "i64", f"i64 {asm.word(ids, k)}", "i64 0")
        return asm.offset(asm.pointer("right"), row, size)

    zeros = constant(0, FLOAT64, lanes)
    with asm.tasks() as task:
        top, bottom = asm.rows_of(
            indptr, words["height"], *asm.share(entries, task, words["tasks"])
        )
        with asm.loop(top, bottom) as row:
            own = vectors(asm.offset(asm.pointer("left"), row, width * left.itemsize), left)
            stop = asm.word(indptr, asm.let(f"add i64 {row}, 1"))
            with asm.loop(asm.word(indptr, row), stop, is_short=True) as k:
                ahead = right_row(asm.smaller(asm.let(f"add i64 {k}, {_ENTRIES_AHEAD}"), last))
                for byte in sorted({*range(0, size, CACHE_LINE), size - right.itemsize}):
                    asm.prefetch(asm.offset(ahead, byte, 1), 2)
                pairs = zip(own, vectors(right_row(k), right), strict=True)
                total = reduce(lambda total, pair: asm.apply("fma", *pair, total), pairs, zeros)
                while (half := total.lanes // 2) > 0:
                    halves = (asm.shuffle(total, range(n, n + half)) for n in (0, half))
                    total = asm.apply("add", *halves)
                is_there = asm.let(f"icmp sge i64 {asm.word(ids, k)}, 0")
                total = Value(asm.let(f"select i1 {is_there}, {total}, double 0.0"), FLOAT64)
                place = asm.offset(asm.pointer("out"), k, dtype.itemsize)
                asm.store(place, dtype, asm.cast(total, compute_type(dtype)))
    return WrittenKernel(asm)
