"""Chooses how a row program's work is divided among thread blocks and threads.

The constants come from the compiler's reports for sm_90. Those for segments and chunks were the
fastest on an H100, in the geometric mean over 19 sums of widths from 1 to 512.
"""

import math
from typing import NamedTuple

from rowsparse.dtypes import FLOAT64
from rowsparse.program.program import PER_STEP, SAME, SCALAR, WITH_INDEX, Program

# What one thread block of a kernel does.
ROWS = "rows"  # a tile of rows
GROUP = "group"  # a group of `size` rows, or a piece, tile by tile
SEGMENTS = "segments"  # a tile of ragged groups side by side, a row of each at a time
CHUNKS = "chunks"  # `size` rows, if one group has them all; `SEGMENTS` then takes them in one step

ALIGNMENT = 16  # bytes; Triton compiles wider loads for a pointer that is a multiple of this
VECTOR = 8  # elements in the widest load of a half type
LARGE = 1 << 16  # elements from which a kernel is worth a variant that takes longer to compile
TALL = 128  # rows from which the columns of a single group are spread over thread blocks

_WARP = 32  # threads
_WARPS = 4
_MOST_COLUMNS = 1024
_MOST_PER_THREAD = 8  # elements
_BYTES_PER_THREAD = 128  # over all of a program's arrays; with more, registers spill
_INDEX_BYTES = 8
_MOST_REGISTERS = 255  # that the hardware allows
_SEGMENT_WARPS = 1  # all the groups of a thread block wait for the longest
_SEGMENT_PER_THREAD = 4
_SEGMENT_UNROLLS = 4, 1  # rows of a group that are loaded at once, to hide the latency of each
_CHUNK_DIVISOR = 4  # see `chunk_rows`
_NARROW_COLUMNS, _NARROW_WARPS = 4, 8  # for the second pass of a reduction, which has one group
_GROUP_ELEMENTS, _MOST_GROUPS = 1 << 14, 2048  # for its first pass


class Tiling(NamedTuple):
    """The part of a kernel's shape that is fixed when it is compiled."""

    mode: str
    height: int  # of a tile
    columns: int  # of a tile
    width: int | None  # of a row, or None if it is read at run time
    warps: int
    unrolls: tuple[int, ...]  # of the loops over a ragged group's rows, from the most to the least
    aligned: bool  # whether the length of what lies together in memory is a multiple of `VECTOR`
    aligned_arrays: bool  # whether every wide buffer's addresses are multiples of `ALIGNMENT`
    batched: bool  # whether a `ROWS` kernel can read the arguments of many calls from memory


def splits_columns(program: Program) -> bool:
    """Return whether each tile of columns can go to a thread block of its own."""
    narrow = any(not program.buffers[slot].wide for slot, _ in program.stores)
    return not narrow and all(step.op not in ("row", "total") for step in program.code)


def _bytes_per_element(program: Program, width: int) -> int:
    """Return what a thread holds in registers for each element of a tile that it has.

    In rows too short for a wide load, each element also needs its row's index and narrow values.
    """
    arrays = [b for b in program.buffers if b.rows not in (SAME, SCALAR, PER_STEP)]
    if width >= VECTOR:
        return sum(b.dtype.itemsize for b in arrays if b.wide)
    return sum(b.dtype.itemsize + _INDEX_BYTES * (b.rows in WITH_INDEX) for b in arrays)


def choose_tiling(
    program: Program,
    mode: str,
    width: int,
    large: bool,
    aligned: bool,
    aligned_arrays: bool,
    is_tall: bool,
    batched: bool,
) -> Tiling:
    """Return the tiling for rows of `width` columns.

    `large` means `LARGE` elements or more. `is_tall` says that all rows make a single group, which
    is taller than `TALL` and than it is wide. The other flags are as in `Tiling`.
    """
    columns = min(1 << max(width - 1, 0).bit_length(), _MOST_COLUMNS)
    fitting = _BYTES_PER_THREAD // max(_bytes_per_element(program, width), 1)
    per_thread, warps = min(1 << max(fitting.bit_length() - 1, 0), _MOST_PER_THREAD), _WARPS
    if mode == SEGMENTS:
        per_thread, warps = min(per_thread, _SEGMENT_PER_THREAD, columns), _SEGMENT_WARPS
    elif is_tall and splits_columns(program):  # only columns can occupy the device
        columns, warps = min(columns, _NARROW_COLUMNS), _NARROW_WARPS
    tile = max(per_thread * warps * _WARP, columns)
    return Tiling(
        mode,
        tile // columns,
        columns,
        width if width <= columns else None,
        tile // (per_thread * _WARP),
        _SEGMENT_UNROLLS if mode == SEGMENTS and large else (1,),
        aligned and (width > columns or (width == 1 and large and mode in (ROWS, GROUP))),
        aligned_arrays,
        batched,
    )


def register_limit(program: Program) -> int | None:
    """Return the registers to offer each thread, or None to leave that to the assembler.

    Left alone, it saves a few by spilling around its subroutines for quotients and roots, if those
    are float64 or lie in a loop.
    """
    on_float64 = any(b.wide and b.dtype == FLOAT64 for b in program.buffers)
    on_float64 |= any(step.op == "row" and step.dtype == FLOAT64 for step in program.code)
    calls = {step.dtype for step in program.code if step.op in ("div", "sqrt")}
    would_spill = (on_float64 and FLOAT64 in calls) or (calls and program.repeats is not None)
    return _MOST_REGISTERS if would_spill else None


def block_rows(rows: int, width: int) -> int:
    """Return the rows per group for a reduction in two passes, whose second pass must be short."""
    fewest = max(_GROUP_ELEMENTS // max(width, 1), 128)
    return fewest * -(-max(rows, 1) // (fewest * _MOST_GROUPS))


def chunk_rows(rows: int) -> int:
    """Return a power of two with which no thread takes over about `sqrt(rows)` steps in a group."""
    return 1 << (max(math.isqrt(rows) // _CHUNK_DIVISOR, 32).bit_length() - 1)
