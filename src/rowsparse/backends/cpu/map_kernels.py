"""The loops of the hash map in `kernels/key_map.py`, under the rules of `index_kernels.py`.

The map uses linear probing. A slot is 0 if it is empty. Otherwise it has 31 bits of its key's
hash, the *tag*, above a row number of 32 bits. The key itself is `entries[2 * row]`. The tag alone
gives the slot at which probing starts, so slots can be moved without reading any key.
"""

from collections.abc import Sequence

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu.index_kernels import Int64Pointer, Intrinsic, prefetch


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _tag(context: Context, key: Type) -> Intrinsic:
    """Return 31 bits that depend on every bit of `key`, by the multipliers of SplitMix64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        x, word = args[0], ir.IntType(64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = builder.mul(builder.xor(x, builder.lshr(x, word(shift))), word(factor))
        return builder.lshr(x, word(33))

    return key(key), generate


def find_keys(
    slots: Int64Pointer,
    size: int,
    entries: Int64Pointer,
    keys: Int64Pointer,
    n: int,
    rows: Int64Pointer,
) -> int:
    """Write each key's row to `rows`, or 0 if it has none."""
    for k in range(n):
        prefetch(slots, _tag(keys[min(k + 32, n - 1)]) * size >> 31)
        tag = _tag(keys[k])
        place = tag * size >> 31
        while slots[place] and slots[place] >> 32 != tag:
            place = place + 1 if place + 1 < size else 0
        rows[k] = slots[place] & 0xFFFFFFFF
    for k in range(n):  # A second pass compares the keys, so that they can be prefetched too.
        prefetch(entries, 2 * rows[min(k + 32, n - 1)])
        if rows[k] and entries[2 * rows[k]] != keys[k]:
            place = _tag(keys[k]) * size >> 31
            while slots[place] and entries[2 * (slots[place] & 0xFFFFFFFF)] != keys[k]:
                place = place + 1 if place + 1 < size else 0
            rows[k] = slots[place] & 0xFFFFFFFF
    return 0


def insert_keys(
    slots: Int64Pointer, size: int, keys: Int64Pointer, rows: Int64Pointer, n: int
) -> int:
    """Give each key a slot that holds its row. The keys must be distinct, and new to the map."""
    for k in range(n):
        prefetch(slots, _tag(keys[min(k + 16, n - 1)]) * size >> 31)
        tag = _tag(keys[k])
        place = tag * size >> 31
        while slots[place]:
            place = place + 1 if place + 1 < size else 0
        slots[place] = tag << 32 | rows[k]
    return 0


def erase_rows(
    slots: Int64Pointer, size: int, entries: Int64Pointer, rows: Int64Pointer, n: int
) -> int:
    """Empty the slots of the distinct `rows`, and shift later slots back to close each gap."""
    for k in range(n):
        gap = _tag(entries[2 * rows[k]]) * size >> 31
        while slots[gap] & 0xFFFFFFFF != rows[k]:
            gap = gap + 1 if gap + 1 < size else 0
        place = gap + 1 if gap + 1 < size else 0
        while slots[place]:
            start = (slots[place] >> 32) * size >> 31
            if place - start + size * (place < start) >= place - gap + size * (place < gap):
                slots[gap], gap = slots[place], place
            place = place + 1 if place + 1 < size else 0
        slots[gap] = 0
    return 0


def move_slots(old: Int64Pointer, old_size: int, slots: Int64Pointer, size: int) -> int:
    """Put every slot of `old` into the empty, larger array `slots`."""
    for k in range(old_size):
        if old[k]:
            place = (old[k] >> 32) * size >> 31
            while slots[place]:
                place = place + 1 if place + 1 < size else 0
            slots[place] = old[k]
    return 0


def stamp_rows(entries: Int64Pointer, rows: Int64Pointer, n: int, first: int) -> int:
    """Record the time `first + k` as the last use of `rows[k]`, unless that is row 0."""
    for k in range(n):
        prefetch(entries, 2 * rows[min(k + 32, n - 1)])
        entries[2 * rows[k] + 1] = first + k
    entries[1] = -1
    return 0
