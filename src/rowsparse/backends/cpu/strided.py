"""Copies the rows of a matrix that is not contiguous, such as one in Fortran order."""

from functools import cache

import numpy as np

from rowsparse.backends.cpu.batch import tasks_for
from rowsparse.backends.cpu.handwritten import Writer, WrittenKernel
from rowsparse.backends.cpu.memory import address, empty

# The copy goes tile by tile. Each column of a tile is a stream of reads, and the streams may all
# fall into one set of the cache.
_TILE_ROWS, _TILE_COLUMNS = 512, 8


def strided_rows(x: np.ndarray, ids: np.ndarray | None) -> np.ndarray:
    """Return a contiguous copy of the rows `ids` of a matrix of any strides, or of all its rows."""
    height, width = len(x) if ids is None else len(ids), x.shape[1]
    out, work = empty((height, width), x.dtype), 2 * height * width
    picks = 0 if ids is None else ids
    _copying(x.itemsize, ids is not None, min(width, _TILE_COLUMNS) or 1).launch(
        work, tasks_for(work), address(x), *x.strides, picks, height, width, out
    )
    return out


@cache
def _copying(size: int, picks: bool, columns: int) -> WrittenKernel:
    """Compile the kernel for elements of `size` bytes, and tiles of that many columns."""
    asm = Writer("source", "row_step", "column_step", "ids", "height", "width", "out")
    words, kind = asm.words, f"i{8 * size}"
    with asm.tasks() as task:
        first, stop = asm.share(words["height"], task, words["tasks"])
        with asm.loop(first, stop, _TILE_ROWS) as top, asm.loop(0, words["width"], columns) as left:
            # The last tile overlaps the one before it, so that it is whole.
            left = asm.smaller(left, asm.let(f"sub i64 {words['width']}, {columns}"))
            with asm.loop(top, asm.smaller(asm.let(f"add i64 {top}, {_TILE_ROWS}"), stop)) as k:
                row = asm.word(asm.pointer("ids"), k) if picks else k
                skipped = asm.let(f"mul i64 {row}, {words['row_step']}")
                source = asm.offset(asm.pointer("source"), skipped, 1)
                out = asm.offset(
                    asm.pointer("out"), asm.let(f"mul i64 {k}, {words['width']}"), size
                )
                for c in range(columns):
                    column = asm.let(f"add i64 {left}, {c}")
                    place = asm.offset(
                        source, asm.let(f"mul i64 {column}, {words['column_step']}"), 1
                    )
                    value = asm.let(f"load {kind}, ptr {place}, align 1")
                    asm.do(f"store {kind} {value}, ptr {asm.offset(out, column, size)}")
    return WrittenKernel(asm)
