"""The loops of the hash map in `kernels/key_map.py`, under the rules of `index_kernels.py`.

The map uses linear probing. A slot is 0 if it is empty. Otherwise it has 31 bits of its key's
hash, the *tag*, above a row number of 32 bits. The key itself is `entries[2 * row]`. The tag alone
gives the slot at which probing starts, so slots can be moved without reading any key.

A map's *header* has five words: the address of its slots, their number, the address of its entries,
the time of the next use, and the address of each row's count of uses, or 0 if it keeps none.
The kernels that serve several maps at once take `headers`, which has the address of each header.
Key `k` belongs to the map `owners[k * step]`, where `step` is 0 or 1.
"""

import math
from collections.abc import Sequence

import numba
import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu.index_kernels import (
    Int32Pointer,
    Int64Pointer,
    Intrinsic,
    advanced,
    inlined,
    prefetch,
)

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # the increment of SplitMix64, as an int64


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _scrambled(context: Context, key: Type) -> Intrinsic:
    """Return SplitMix64's finalizer of `key`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        x, word = args[0], ir.IntType(64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = builder.mul(builder.xor(x, builder.lshr(x, word(shift))), word(factor))
        return x

    return key(key), generate


@inlined
def tag_of(key: int) -> int:
    """Return 31 bits that depend on every bit of `key`."""
    return _scrambled(key) >> 33 & 0x7FFFFFFF


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def words_at(context: Context, address: Type) -> Intrinsic:
    """Return an address as a pointer to int64."""
    return numba.types.CPointer(address)(
        address
    ), lambda context, builder, signature, args: builder.inttoptr(
        args[0], context.get_value_type(signature.return_type)
    )


def find_keys(
    headers: Int64Pointer,
    owners: Int64Pointer,
    step: int,
    keys: Int64Pointer,
    n: int,
    rows: Int64Pointer,
    waiting: Int64Pointer,
    at_once: int,
) -> int:
    """Write each key's row to `rows`, or 0 if it has none.

    The keys are taken `at_once` at a time, for which `waiting` is scratch space. In each round,
    every key that is still waiting looks at one slot, and prefetches what it needs next. So no
    branch depends on a slot, and the cache misses of all those keys overlap.
    """
    first, (slots, size, entries) = 0, _arrays_of(headers[0])
    while first < n:
        count = min(n - first, at_once)
        own, found = advanced(keys, first), advanced(rows, first)
        whose = advanced(owners, first * step)
        for k in range(count):
            if step:
                slots, size, entries = _arrays_of(headers[whose[k]])
            tag = tag_of(own[k])
            place = tag * size >> 31
            prefetch(words_at(slots), place)
            found[k], waiting[k] = place, tag << 32 | k
        left = count
        while left:
            kept = 0
            for j in range(left):
                word = waiting[j]
                k = word & 0xFFFFFFFF
                if step:
                    slots, size, entries = _arrays_of(headers[whose[k]])
                place = found[k]
                slot = words_at(slots)[place]
                goes_on = (-slot & -((slot ^ word) >> 32)) >> 63  # all ones for another tag
                place, row = (place + 1) & (place + 1 - size) >> 63, slot & 0xFFFFFFFF
                prefetch(words_at(_either(goes_on, slots + 8 * place, entries + 16 * row)), 0)
                found[k], waiting[kept] = _either(goes_on, place, row), word
                kept -= goes_on
            left = kept
        for k in range(count):  # Another key may have the same tag.
            if step:
                slots, size, entries = _arrays_of(headers[whose[k]])
            if (words_at(entries)[2 * found[k]] ^ own[k]) & -found[k] >> 63:
                found[k] = _row_by_key(words_at(slots), size, words_at(entries), own[k])
        first += count
    return 0


@inlined
def _arrays_of(header: int) -> tuple[int, int, int]:
    """Return the address of a map's slots, their number, and the address of its entries."""
    return words_at(header)[0], words_at(header)[1], words_at(header)[2]


@inlined
def _either(mask: int, a: int, b: int) -> int:
    """Return `a` if all bits of `mask` are set, and `b` if none is."""
    return b ^ (a ^ b) & mask


@inlined
def _row_by_key(slots: Int64Pointer, size: int, entries: Int64Pointer, key: int) -> int:
    """Return a key's row or 0, by comparing the keys of the slots rather than their tags."""
    place = tag_of(key) * size >> 31
    while slots[place] and entries[2 * (slots[place] & 0xFFFFFFFF)] != key:
        place = place + 1 if place + 1 < size else 0
    return slots[place] & 0xFFFFFFFF


def insert_keys(
    slots: Int64Pointer, size: int, keys: Int64Pointer, rows: Int64Pointer, n: int
) -> int:
    """Give each key a slot that holds its row. The keys are distinct, and have no other row."""
    for k in range(n):
        prefetch(slots, tag_of(keys[min(k + 16, n - 1)]) * size >> 31)
        tag = tag_of(keys[k])
        place = tag * size >> 31
        while slots[place] and slots[place] != tag << 32 | rows[k]:
            place = place + 1 if place + 1 < size else 0
        slots[place] = tag << 32 | rows[k]
    return 0


def erase_rows(
    slots: Int64Pointer, size: int, entries: Int64Pointer, rows: Int64Pointer, n: int
) -> int:
    """Empty the slots of the distinct `rows`, and shift later slots back to close each gap."""
    for k in range(n):
        prefetch(slots, tag_of(entries[2 * rows[min(k + 16, n - 1)]]) * size >> 31)
        gap = tag_of(entries[2 * rows[k]]) * size >> 31
        while slots[gap] and slots[gap] & 0xFFFFFFFF != rows[k]:
            gap = gap + 1 if gap + 1 < size else 0
        if not slots[gap]:  # It has been erased already.
            continue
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


def stamp_rows(
    headers: Int64Pointer,
    owners: Int64Pointer,
    step: int,
    rows: Int64Pointer,
    n: int,
    uses: Int64Pointer,
    uses_step: int,
    times: Int64Pointer,
    has_times: int,
) -> int:
    """Give each row its map's next time of use, and add `uses[k * uses_step]` to its count.

    With `has_times`, the map's clock is first set to `times[k]`. Rows of a map whose entry in
    `headers` is 0 are skipped.
    """
    if headers[0] and not (step or has_times or words_at(headers[0])[4]):
        # One map without counts of uses can keep its header in registers.
        header = words_at(headers[0])
        entries, time = words_at(header[2]), header[3]
        for k in range(n):
            prefetch(entries, 2 * rows[min(k + 64, n - 1)])
            entries[2 * rows[k] + 1] = time + k
        entries[1], header[3] = -1, time + n
        return 0
    for k in range(n):
        ahead = min(k + 32, n - 1)
        if headers[owners[ahead * step]]:
            prefetch(words_at(words_at(headers[owners[ahead * step]])[2]), 2 * rows[ahead])
        if headers[owners[k * step]]:
            header = words_at(headers[owners[k * step]])
            if has_times:
                header[3] = times[k]
            words_at(header[2])[2 * rows[k] + 1] = header[3] if rows[k] else -1
            header[3] += 1
            if header[4] and rows[k]:
                words_at(header[4])[rows[k]] += uses[k * uses_step]
    return 0


def number_keys(
    keys: Int64Pointer,
    owners: Int64Pointer,
    step: int,
    n: int,
    slots: Int64Pointer,
    size: int,
    numbers: Int64Pointer,
    lasts: Int64Pointer,
) -> int:
    """Number the distinct pairs of owner and key from the end backwards, and return their count.

    `slots` is empty, and longer than `n`. `lasts` gets the last position of each pair.
    """
    count = 0
    for k in range(n - 1, -1, -1):
        ahead = max(k - 16, 0)
        prefetch(slots, tag_of(keys[ahead] ^ owners[ahead * step] << 40) * size >> 31)
        key, owner = keys[k], owners[k * step]
        place = tag_of(key ^ owner << 40) * size >> 31
        while slots[place] and (
            keys[slots[place] - 1] != key or owners[(slots[place] - 1) * step] != owner
        ):
            place = place + 1 if place + 1 < size else 0
        if slots[place]:
            numbers[k] = numbers[slots[place] - 1]
        else:
            slots[place], numbers[k], lasts[count] = k + 1, count, k
            count += 1
    return count


def drop_members(
    rows: Int64Pointer, n: int, others: Int64Pointer, m: int, slots: Int64Pointer, size: int
) -> int:
    """Set those of the distinct `rows` that are among `others` to -1.

    `slots` is scratch space for a hash set. It must be all zero, and longer than `n`.
    """
    for k in range(n):
        place = tag_of(rows[k]) * size >> 31
        while slots[place]:
            place = place + 1 if place + 1 < size else 0
        slots[place] = k + 1
    for k in range(m):
        place = tag_of(others[k]) * size >> 31
        while slots[place]:
            if rows[slots[place] - 1] == others[k]:
                rows[slots[place] - 1] = -1
            place = place + 1 if place + 1 < size else 0
    return 0


def hash_keys(keys: Int64Pointer, n: int, out: Int64Pointer) -> int:
    """Write the first number that SplitMix64 gives with each key as its seed."""
    for k in range(n):
        out[k] = _scrambled(keys[k] + _GOLDEN)
    return 0


def draw_pairs(
    keys: Int64Pointer, n: int, salt: int, pairs: int, uniforms: Int32Pointer, angles: Int32Pointer
) -> int:
    """Write `pairs` random float32 in (0, 1] for each key, and as many angles, as their bits."""
    half, unit, turn = np.float32(0.5), np.float32(2.0**-32), np.float32(2 * math.pi / 2**32)
    for k in range(n):
        start = _scrambled(keys[k] ^ _scrambled(salt))
        for j in range(pairs):
            bits = _scrambled(start + (j + 1) * _GOLDEN)
            uniform = np.float32((np.float32(bits >> 32 & 0xFFFFFFFF) + half) * unit)
            angle = np.float32(np.float32(bits & 0xFFFFFFFF) * turn)
            uniforms[k * pairs + j] = int(uniform.view(np.int32))
            angles[k * pairs + j] = int(angle.view(np.int32))
    return 0
