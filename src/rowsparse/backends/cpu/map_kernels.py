"""The loops of the hash map in `kernels/key_map.py`, under the rules of `index_kernels.py`.

The map uses linear probing. A slot is 0 if it is empty. Otherwise it has 31 bits of its key's
hash, the *tag*, above a row number of 32 bits. The key itself is `entries[2 * row]`. The tag alone
gives the slot at which probing starts, so slots can be moved without reading any key.

A map's *header* has five words: the address of its slots, their number, the address of its entries,
the time of the next use, and the address of each row's count of uses, or 0 if it keeps none.
The kernels that serve several maps at once take `headers`, which has the address of each header.
Key `k` belongs to the map `owners[k * step]`.
"""

from collections.abc import Sequence

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu.index_kernels import Int64Pointer, Intrinsic, prefetch


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def tag_of(context: Context, key: Type) -> Intrinsic:
    """Return 31 bits that depend on every bit of `key`, by the multipliers of SplitMix64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        x, word = args[0], ir.IntType(64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = builder.mul(builder.xor(x, builder.lshr(x, word(shift))), word(factor))
        return builder.lshr(x, word(33))

    return key(key), generate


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
) -> int:
    """Write each key's row to `rows`, or 0 if it has none."""
    for k in range(n):
        ahead = min(k + 32, n - 1)
        header = words_at(headers[owners[ahead * step]])
        prefetch(words_at(header[0]), tag_of(keys[ahead]) * header[1] >> 31)
        header = words_at(headers[owners[k * step]])
        slots, size, tag = words_at(header[0]), header[1], tag_of(keys[k])
        place = tag * size >> 31
        while slots[place] and slots[place] >> 32 != tag:
            place = place + 1 if place + 1 < size else 0
        rows[k] = slots[place] & 0xFFFFFFFF
    for k in range(n):  # A second pass compares the keys, so that they can be prefetched too.
        ahead = min(k + 32, n - 1)
        prefetch(words_at(words_at(headers[owners[ahead * step]])[2]), 2 * rows[ahead])
        header = words_at(headers[owners[k * step]])
        slots, size, entries = words_at(header[0]), header[1], words_at(header[2])
        if rows[k] and entries[2 * rows[k]] != keys[k]:
            place = tag_of(keys[k]) * size >> 31
            while slots[place] and entries[2 * (slots[place] & 0xFFFFFFFF)] != keys[k]:
                place = place + 1 if place + 1 < size else 0
            rows[k] = slots[place] & 0xFFFFFFFF
    return 0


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
