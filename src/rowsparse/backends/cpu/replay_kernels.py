"""The native call that replays a recording, under the rules of `index_kernels.py`.

It does only what Python does between kernels: it works out sizes, hands out memory, fills in blocks
and wakes threads. `records.py` describes its frame and its instructions.
"""

from collections.abc import Sequence

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.batch import BLOCK_HEADER, MOST_ARGUMENTS, PER_THREAD, TASKS_PER_THREAD
from rowsparse.backends.cpu.index import _LONGEST_DIGIT
from rowsparse.backends.cpu.index_kernels import Int64Pointer, Intrinsic, advanced, inlined
from rowsparse.backends.cpu.kernel_parts import address_of, copy_bytes, float64_at, on_stack
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import WORD, places
from rowsparse.sizes import IS_NOT_ZERO, IS_ZERO

FRAME, ENTRY = places(records.Frame), places(records.Entry)

_HEADER = len(BLOCK_HEADER)
_LARGEST_PRODUCT = 2.0**61  # beyond which sizes might overflow
_SPARE_BYTES = 256  # that a result may leave unused, besides half of its memory


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _call(context: Context, words: Type) -> Intrinsic:
    """Call the function at `words[0]` with the `MOST_ARGUMENTS` words after it, or with fewer."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        word = ir.IntType(64)
        kind = ir.FunctionType(word, [word] * MOST_ARGUMENTS).as_pointer()
        first, *rest = (
            builder.load(cgutils.gep(builder, args[0], k)) for k in range(1 + MOST_ARGUMENTS)
        )
        return builder.call(builder.inttoptr(first, kind), rest)

    return numba.types.int64(words), generate


@inlined
def _bits(n: int) -> int:
    count = 0
    while n >> count > 0:
        count += 1
    return count


@inlined
def _launch(frame: Int64Pointer, call: Int64Pointer, shared: Int64Pointer) -> bool:
    """Run the queued blocks as a `KernelLaunch` would, unless that takes Python's thread pool."""
    for k in range(_HEADER):
        words_at(frame[FRAME.blocks])[frame[FRAME.queued] + k] = 0
    workers = min(frame[FRAME.threads], frame[FRAME.work] // PER_THREAD, frame[FRAME.tasks])
    call[0], call[1] = frame[FRAME.block_loop], frame[FRAME.blocks]
    if workers > 1 and frame[FRAME.work] >= frame[FRAME.fewest_shared]:
        if not frame[FRAME.team]:
            return False
        shared[0], shared[_HEADER], shared[_HEADER + 1] = 1 - workers, call[0], call[1]
        call[0], call[1] = frame[FRAME.start_team], frame[FRAME.caller]
        call[2], call[3], call[4] = address_of(shared), frame[FRAME.team], 0
    _call(call)
    frame[FRAME.shareable] += frame[FRAME.work] * (frame[FRAME.work] >= 2 * PER_THREAD)
    frame[FRAME.queued] = frame[FRAME.work] = frame[FRAME.tasks] = 0
    return True


@inlined
def _run(frame: Int64Pointer) -> int:
    """Run instructions until one has to return, and return the status."""
    call, shared = on_stack(1 + MOST_ARGUMENTS), on_stack(_HEADER + 1 + MOST_ARGUMENTS)
    while True:
        code = advanced(words_at(frame[FRAME.code]), frame[FRAME.position])
        kind, length, at, result = code[0], code[1], advanced(code, 3), 0
        a, b = frame[at[0]], frame[at[1]]
        if kind == records.END:
            return records.DONE
        work = a if kind == records.TASKS else frame[FRAME.work] * (kind == records.LAUNCH)
        if work >= 2 * PER_THREAD and not frame[FRAME.threads]:
            return records.NEEDS_COUNTS
        if kind == records.ADD:
            result = a + b
        elif kind == records.MULTIPLY:
            if abs(float(a) * float(b)) > _LARGEST_PRODUCT:
                return records.REFUSED
            result = a * b
        elif kind == records.DIVIDE:
            result = a // (b if b else 1)
        elif kind == records.TO_FLOAT:
            float64_at(address_of(call))[0] = a
            result = call[0]
        elif kind == records.LOAD:
            result = words_at(a)[0]
        elif kind == records.STORE:
            words_at(a)[0] = b
        elif kind == records.COPY:
            copy_bytes(a, b, frame[at[2]])
        elif kind == records.CLEAR:
            for k in range(b):
                words_at(a)[k] = 0
        elif kind == records.REPEAT:
            words, count, step = words_at(a), frame[at[2]], frame[at[3]]
            for copy in range(1, count):
                for k in range(b):
                    words[copy * b + k] = words[k] + copy * step
        elif kind == records.EXPECT:
            if not (a == 0 if b == IS_ZERO else a != 0 if b == IS_NOT_ZERO else a >= 0):
                return frame[at[2]]
        elif kind == records.ALLOCATE:
            result, size = a, frame[at[3]]
            if size > b or (frame[at[4]] and b > 2 * size + _SPARE_BYTES):
                frame[FRAME.slot], frame[FRAME.size] = frame[at[2]], size
                return records.NEEDS_MEMORY
        elif kind == records.BITS:
            result = max(_bits(a), 1)
        elif kind == records.DIGIT:
            passes = -(-a // min(_bits(b) + 1, _LONGEST_DIGIT))
            result = -(-a // passes)
        elif kind == records.CALL:
            for k in range(length - 3):
                call[k] = frame[at[k]]
            result = _call(call)
        elif kind == records.TASKS:
            workers = min(frame[FRAME.threads], a // PER_THREAD)
            result = max(min(workers * TASKS_PER_THREAD if workers > 1 else 1, b), 1)
        elif kind == records.QUEUE:
            block = words_at(frame[FRAME.blocks] + WORD * frame[FRAME.queued])
            for k in range(length - 5):
                block[k] = frame[at[2 + k]]
            frame[FRAME.queued] += length - 5
            frame[FRAME.work] += a
            frame[FRAME.tasks] += b
        elif not _launch(frame, call, shared):
            return records.NEEDS_THREADS
        frame[code[2]] = result
        frame[FRAME.position] += length


def replay(entry: Int64Pointer) -> int:
    """Put the words of an `Entry` in its frame, and if it says so, go on with the instructions."""
    frame = words_at(entry[ENTRY.frame])
    for k in range(entry[ENTRY.length]):
        frame[entry[ENTRY.first] + k] = entry[len(ENTRY) + k]
    if entry[ENTRY.runs]:
        frame[FRAME.status] = _run(frame)
    return 0
