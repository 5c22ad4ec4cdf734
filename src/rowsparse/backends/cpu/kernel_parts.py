"""What the kernels that call row programs have in common: pointers, tasks, calls and catch-up."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    Intrinsic,
    advanced,
    inlined,
    outdated,
)
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import WORD, places

LOOP, SEGMENTS, HISTORY = places(records.Loop), places(records.Segments), places(records.History)

_CAUGHT_UP_AT_ONCE = 2048  # ids; their rows stay in the cache until they are needed
_INT64 = ir.IntType(64)


def _pointer_to(element: Type) -> Callable[[int], Any]:
    """Return an intrinsic that turns an address into a pointer to that type."""

    def cast(context: Context, address: Type) -> Intrinsic:
        return numba.types.CPointer(element)(
            address
        ), lambda context, builder, signature, args: builder.inttoptr(
            args[0], context.get_value_type(signature.return_type)
        )

    return numba.extending.intrinsic(cast)


int32_at, float32_at, float64_at = map(
    _pointer_to, (numba.types.int32, numba.types.float32, numba.types.float64)
)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def address_of(context: Context, pointer: Type) -> Intrinsic:
    """Return a pointer as an integer."""
    return numba.types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(
        args[0], _INT64
    )


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def on_stack(context: Context, count: Type) -> Intrinsic:
    """Return space for `count` words, which lasts until the calling function returns."""
    signature = numba.types.CPointer(numba.types.int64)(numba.types.int64)
    return signature, lambda _, builder, __, args: builder.alloca(_INT64, args[0])


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def claim(context: Context, counter: Type) -> Intrinsic:
    """Add 1 to `counter[0]` atomically, and return its former value."""
    return numba.types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw(
        "add", args[0], _INT64(1), "monotonic"
    )


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _run_block(context: Context, block: Type) -> Intrinsic:
    """Call the kernel whose address is the second word of its `block`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[0].type]).as_pointer()
        address = builder.load(cgutils.gep(builder, args[0], 1))
        builder.call(builder.inttoptr(address, kind), args)

    return numba.types.void(block), generate


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(context: Context, source: Type, size: Type, out: Type) -> Intrinsic:
    """Copy `size` bytes from one address to another."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        source, out = (builder.inttoptr(args[k], cgutils.voidptr_t) for k in (0, 2))
        cgutils.raw_memcpy(builder, out, source, args[1], 1)

    return numba.types.void(source, size, out), generate


@inlined
def call_program(program: int, arguments: Int64Pointer) -> None:
    """Run a row program on this thread. `records.Loop` describes it and its arguments."""
    size = words_at(program)[0]
    words, picks = words_at(program + WORD), words_at(program + WORD * (1 + size))
    block = on_stack(size)
    for k in range(size):
        block[k] = words[k] if picks[k] < 0 else arguments[picks[k]]
    _run_block(block)


@inlined
def catch_up(history: Int64Pointer, ids: Int64Pointer, n: int) -> None:
    """Apply the pending steps of the rows `ids`, which may repeat."""
    slots, now = int32_at(history[HISTORY.slots]), words_at(history[HISTORY.clock])[0]
    rows, found = on_stack(_CAUGHT_UP_AT_ONCE), on_stack(_CAUGHT_UP_AT_ONCE)
    arguments = on_stack(len(LOOP) + 4)
    own = advanced(arguments, len(LOOP))
    own[0], own[1], own[2], own[3] = address_of(rows), address_of(found), history[HISTORY.seed], now
    first = 0
    while first < n:
        count = min(n - first, _CAUGHT_UP_AT_ONCE)
        arguments[LOOP.rows] = outdated(slots, advanced(ids, first), count, now, rows, found)
        if arguments[LOOP.rows]:
            call_program(history[HISTORY.program], arguments)
        first += count
