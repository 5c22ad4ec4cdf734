"""Runs row programs: picks a kernel for the width, packs its arguments and shares out the work."""

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from rowsparse.backends.cpu import native, threads
from rowsparse.backends.cpu.memory import BLOCK, CACHE_LINE, address, empty
from rowsparse.backends.cpu.render import HEADER, LANES, render
from rowsparse.backends.dense import run_on_copies
from rowsparse.backends.interrupts import Launch, once
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT64
from rowsparse.program.program import ADDRESS, EACH, INDEXED, PIECE, SCALAR, WITH_INDEX, Program

_PER_THREAD = 1 << 16  # elements below which waking another thread does not pay
_STREAM_FROM = 24 << 20  # bytes from which a result is written past the cache
_TASKS_PER_THREAD = 4  # evens out threads, yet keeps them from faulting in the same huge page
_Signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class _CompiledKernel(NamedTuple):
    """A row program's machine code, with what is needed to call it."""

    call: Callable[[bytes], None]
    pack: Callable[..., bytes]  # makes the block of arguments, with the bounds of one task
    kinds: tuple[str, ...]  # each buffer's `rows`
    scratch_rows: int  # for each task's column sums, if the width is not compiled in


_kernels: dict[Hashable, _CompiledKernel] = {}


def block_rows(rows: int, width: int) -> int:
    """Return the rows that make up about `BLOCK` elements, and at least 128."""
    return max(BLOCK // max(width, 1), 128)


def _compiled_width(width: int) -> int | None:
    """Return the width to compile into the kernel, or None if it is to be read at run time.

    Usual widths get their own kernel, with no column loop and with sums in registers.
    """
    return width if 0 < width <= 2 * LANES or (0 < width <= 256 and width % 4 == 0) else None


@lru_cache(maxsize=4096)
def _kernel(
    program: Program, width: int, ragged: bool, streams: tuple[int, ...]
) -> _CompiledKernel:
    """Return the kernel for a call, which is compiled once for all programs with the same key."""
    key = program.key, _compiled_width(width), ragged, streams
    if key not in _kernels:
        _kernels[key] = _compile(program, *key[1:])
    return _kernels[key]


def _compile(
    program: Program, width: int | None, ragged: bool, streams: tuple[int, ...]
) -> _CompiledKernel:
    text = render(program, width, ragged, streams)
    if "-f16c" in native.host()[2] and "half" in text:
        raise TypeError("float16 needs a processor with F16C instructions; convert to float32")
    call = _Signature(native.function_address(text, lambda: (text, "kernel")))
    words = "".join(
        {"f": "d", "i": "q", "u": "Q"}[b.dtype.kind]
        if b.rows == SCALAR
        else "q" * (1 + (b.rows in WITH_INDEX))
        for b in program.buffers
    )
    pack = struct.Struct("q" * len(HEADER) + words + "qq").pack
    columns = 0 if width else sum(step.op == "column" for step in program.code)
    return _CompiledKernel(call, pack, tuple(b.rows for b in program.buffers), columns)


def _streams(program: Program, operands: Sequence[Any], width: int) -> tuple[int, ...]:
    """Return the slots of the results to write past the cache.

    They are too large for the cache, and all their vectors start on an aligned address.
    """
    loaded = {step.attr for step in program.code if step.op == "load"}
    return tuple(
        slot
        for slot, _ in program.stores
        if (width == 1 or width % LANES == 0)
        and program.buffers[slot][1:] == (EACH, True)
        and slot not in loaded
        and operands[slot].nbytes >= _STREAM_FROM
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
    prepare(program, operands, rows, width, groups)()


def prepare(
    program: Program,
    operands: Sequence[KernelOperand],
    rows: int,
    width: int,
    groups: int | np.ndarray | None = None,
) -> Launch:
    """Pack the kernel's arguments. A second launch finds that all its tasks have been claimed."""
    if isinstance(groups, np.ndarray):
        ragged, size, starts, count = True, 0, address(groups), len(groups) - 1
    else:
        size = groups or BLOCK // (width or 1) or 1
        ragged, starts, count = False, 0, -(-rows // size)
    large = groups is None and 8 * rows * width >= _STREAM_FROM
    streams = _streams(program, operands, width) if large else ()
    call, pack, kinds, scratch_rows = _kernel(program, width, ragged, streams)
    words: list[float] = []
    operand: Any  # its buffer tells which kind it is, so no time is spent on testing that
    for slot, operand in enumerate(operands):
        kind, index = kinds[slot], None
        if kind == SCALAR:
            words.append(operand)
            continue
        if kind in WITH_INDEX:
            operand, index = operand
        if kind in (ADDRESS, PIECE):
            words.append(0)
        elif operand.flags.c_contiguous:
            words.append(address(operand))
        else:
            return once(
                partial(run_on_copies, run, np.arange, program, operands, rows, width, groups)
            )
        if index is not None:
            words.append(address(index))
    workers = tasks = 1
    cost = max(width, LANES // 2) if INDEXED in kinds else width  # a scattered row misses the cache
    if (worthwhile := (rows + count) * cost // _PER_THREAD) > 1:
        workers = min(threads.get_num_threads(), worthwhile, count)
        tasks = min(workers * _TASKS_PER_THREAD, count) if workers > 1 else 1
    scratch = empty((tasks * scratch_rows, width + LANES), FLOAT64) if scratch_rows else None
    spare = 0 if scratch is None else address(scratch)
    block = pack(
        0, tasks, rows, width, size, starts, spare, *words, *program.runtime_constants, 0, count
    )
    if tasks == 1:
        return partial(_launch, call, block, 1, operands, scratch)
    if isinstance(groups, np.ndarray):  # balance by rows, however they fall into groups
        bounds = groups.searchsorted([rows * k // tasks for k in range(1, tasks)]).tolist()
    else:
        bounds = [count * k // tasks for k in range(1, tasks)]
    block = block[:-8] + struct.pack(f"{tasks}q", *bounds, count)
    return partial(_launch, call, block, workers, operands, scratch)


def _launch(call: Callable[[bytes], None], block: bytes, workers: int, *memory: object) -> None:
    """Call a kernel. The arrays in `memory` are passed only so that they stay alive until then."""
    if workers == 1:
        call(block)
    else:
        threads.in_parallel(call, block, workers)
