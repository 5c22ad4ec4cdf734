"""Loops over index arrays, which Numba compiles.

This module is imported only when a kernel is missing from the disk cache. Every argument is an
int64 or a pointer, and `to_llvm` reads which from its annotation. Nothing here checks bounds;
`index.py` sizes the outputs. Choices that depend on the data are made by arithmetic, since branches
on ids cannot be predicted. A kernel must have no way to raise, as a `range` with a variable step
has, since its code is loaded without Numba's runtime.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

# What a Numba intrinsic returns: its signature, and the function that emits its instructions.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]


class _Pointer(Protocol):
    """What a kernel can do with a C pointer to integers."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Int64Pointer(_Pointer, Protocol):
    """The annotation of a kernel's argument that points to int64."""


class Int32Pointer(_Pointer, Protocol):
    """The annotation of a kernel's argument that points to int32."""


def to_llvm(kernel: Callable[..., int]) -> tuple[str, str]:
    """Compile an index kernel with Numba, and return its LLVM IR and its name in that IR."""
    int64, names = numba.types.int64, kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
    pointer = numba.types.CPointer
    kinds = {int: int64, Int64Pointer: pointer(int64), Int32Pointer: pointer(numba.types.int32)}
    types = [kinds[kernel.__annotations__[name]] for name in names]
    # `NUMBA_DISABLE_JIT` is for debugging a user's code. These loops cannot run in Python.
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        compiled = numba.cfunc(int64(*types), error_model="numpy", boundscheck=False)(kernel)
    finally:
        numba.config.DISABLE_JIT = disabled
    return compiled.inspect_llvm(), compiled.native_name


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _popcount(context: Context, word: Type) -> Intrinsic:
    """Count the bits that are set in `word`."""
    return word(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch(context: Context, array: Type, index: Type) -> Intrinsic:
    """Start loading `array[index]` into the cache."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        place, word = builder.gep(args[0], [args[1]]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [place, word(0), word(2), word(1)])

    return numba.types.void(array, index), generate


def counting_sort(
    ids: Int64Pointer,
    labels: Int64Pointer,
    labelled: int,
    n: int,
    marks: Int64Pointer,
    words: int,
    ranks: Int64Pointer,
    distinct: Int64Pointer,
    starts: Int64Pointer,
    out: Int64Pointer,
) -> int:
    """Sort by each id's rank among the distinct ids, and return the number of distinct ids.

    `out` gets the labels in sorted order, which are the positions unless `labelled` is set. `marks`
    must be all zero. It is scratch space with two words for each 64 ids: a bit for each id, and the
    number of bits that are set in earlier words.
    """
    for k in range(n):
        marks[ids[k] >> 6 << 1] |= 1 << (ids[k] & 63)
    count = 0
    for word in range(words):
        marks[2 * word + 1] = count
        count += _popcount(marks[2 * word])
    for rank in range(count + 2):
        starts[rank] = 0
    for k in range(n):
        row = ids[k]
        word = row >> 6 << 1
        ranks[k] = marks[word + 1] + _popcount(marks[word] & ~(-1 << (row & 63)))
    for k in range(n):
        distinct[ranks[k]] = ids[k]
        starts[ranks[k] + 2] += 1
    for rank in range(2, count + 1):
        starts[rank] += starts[rank - 1]
    for k in range(n):
        place = starts[ranks[k] + 1]
        starts[ranks[k] + 1] = place + 1
        out[place] = labels[k] if labelled else k
    return count


def radix_sort(
    ids: Int64Pointer,
    labels: Int64Pointer,
    length: int,
    n: int,
    bits: int,
    digit: int,
    counts: Int64Pointer,
    keys: Int64Pointer,
    spare: Int64Pointer,
    distinct: Int64Pointer,
    starts: Int64Pointer,
    found: Int64Pointer,
) -> int:
    """Sort `labels` stably by their ids of `bits` bits, `digit` bits at a time, into segments.

    Ids and labels must be below 2**31, and entries with a negative label are left out. Unless
    `length` is 0, the labels are not read, and entry `k` has `k // length`. `counts` has
    `2 * 2**digit` words, and the others `n + 1`. `found` gets the counts of segments and entries.
    """
    kept, mask, size = 0, (1 << digit) - 1, 1 << digit
    for value in range(size):
        counts[size + value] = 0
    bag, left = 0, length
    for k in range(n):
        label = bag if length else labels[k]
        keys[kept] = ids[k] << 32 | label
        counts[size + (ids[k] & mask)] += label >= 0
        kept, left = kept + (label >= 0), left - 1
        bag, left = bag + (left == 0), left if left else length
    for turn in range((bits + digit - 1) // digit):
        shift, total = 32 + turn * digit, 0
        for value in range(size):
            counts[value], total, counts[size + value] = total, total + counts[size + value], 0
        is_last = (turn + 1) * digit >= bits
        for k in range(kept):
            key = keys[k]
            place = counts[key >> shift & mask]
            counts[key >> shift & mask] = place + 1
            spare[place] = key
            if not is_last:  # The next digit is counted on the way.
                counts[size + (key >> shift + digit & mask)] += 1
        keys, spare = spare, keys
    count, previous = 0, -1
    for k in range(kept):
        row = keys[k] >> 32
        labels[k], distinct[count], starts[count] = keys[k] & 0xFFFFFFFF, row, k
        count += row != previous
        previous = row
    starts[count], found[0], found[1] = kept, count, kept
    return 0


def collect_bags(
    given: Int64Pointer,
    n: int,
    offsets: Int64Pointer,
    offset_count: int,
    examples: int,
    bags_per_example: int,
    tables: Int64Pointer,
    table_count: int,
    pools: int,
    ids: Int64Pointer,
    labels: Int64Pointer,
    starts: Int64Pointer,
) -> int:
    """Check the bags of some tables that are stacked, and copy them out, example after example.

    With offsets, the given bags lie table after table, and the end of the last may be left out.
    Without, they have one length and lie example after example. `tables` has four words for each
    table: its place in an example, its height, its first row in the stack and its padding id.

    `labels` gets each id's bag. Padding is dropped if `pools` is set, and otherwise labelled -1.
    The result is -1 for bad input. Otherwise it is 4 times the number of ids, plus 1 if each bag
    has one, plus 2 if all have one length and no labels were written.
    """
    bags = examples * bags_per_example
    length, bad = n // bags, False
    regular = length * bags == n  # whether every bag has that length, and keeps all its ids
    if offset_count:
        bad = offsets[0] != 0 or offsets[offset_count - 1] > n
        for k in range(1, offset_count):
            bad |= offsets[k] < offsets[k - 1]
            regular &= offsets[k] - offsets[k - 1] == length
        if bad or (offset_count > bags and offsets[bags] != n):
            return -1
    for t in range(table_count):
        regular &= tables[4 * t + 3] < 0
    if regular:
        for bag in range(examples * table_count + 1 if length != 1 else 0):
            starts[bag] = bag * length
        if bags_per_example == 1:
            height, first_row = tables[1], tables[2]
            for k in range(n):
                bad |= (given[k] < 0) | (given[k] >= height)
                ids[k] = first_row + given[k]
        else:  # in blocks of examples, since both sides of a transposition cannot be in order
            for block in range((examples + 255) // 256):
                for t in range(table_count):
                    place, height, first_row = tables[4 * t], tables[4 * t + 1], tables[4 * t + 2]
                    origin, stride = (
                        (place * examples, 1) if offset_count else (place, bags_per_example)
                    )
                    for example in range(256 * block, min(256 * block + 256, examples)):
                        source, bag = origin + example * stride, example * table_count + t
                        if length == 1:
                            bad |= (given[source] < 0) | (given[source] >= height)
                            ids[bag] = first_row + given[source]
                            continue
                        for k in range(length):
                            row = given[source * length + k]
                            bad |= (row < 0) | (row >= height)
                            ids[bag * length + k] = first_row + row
        count = examples * table_count * length
        return -1 if bad or not (pools or length == 1) else 4 * count + 2 + (length == 1)
    count, bag, single = 0, 0, True
    for example in range(examples):
        for t in range(0, 4 * table_count, 4):
            place, height, first_row, padding = (
                tables[t],
                tables[t + 1],
                tables[t + 2],
                tables[t + 3],
            )
            if offset_count:
                source = place * examples + example
                first, stop = offsets[source], offsets[source + 1] if source + 1 < bags else n
            else:
                first = (example * bags_per_example + place) * length
                stop = first + length
            starts[bag] = before = count
            for k in range(first, stop):
                row = given[k]
                if row < 0 or row >= height:
                    return -1
                ids[count], labels[count] = first_row + row, bag if row != padding else -1
                count += row != padding or not pools
            single &= count == before + 1
            bag += 1
    starts[bag] = count
    return 4 * count + single if single or pools else -1


def are_rows(ids: Int64Pointer, n: int, height: int) -> int:
    """Return whether `ids` are sorted, distinct and from 0 to `height - 1`."""
    good = n == 0 or (ids[0] >= 0 and ids[n - 1] < height)
    for k in range(1, n):
        good &= ids[k - 1] < ids[k]
    return good


def places_of_rows(ids: Int64Pointer, n: int, height: int, out: Int64Pointer) -> int:
    """Write each row's position among the distinct `ids` to `out`, or -1 if it is not there."""
    for row in range(height):
        out[row] = -1
    for k in range(n):
        out[ids[k]] = k
    return 0


def unpack(
    keys: Int64Pointer, n: int, shift: int, distinct: Int64Pointer, starts: Int64Pointer
) -> int:
    """Split sorted keys into a segment for each id, and return the number of segments.

    A key is `id << shift | label`, and only the labels are left in `keys`.
    """
    count, previous = 0, -1
    for k in range(n):
        row = keys[k] >> shift
        keys[k] &= (1 << shift) - 1
        distinct[count] = row
        starts[count] = k
        count += row != previous
        previous = row
    starts[count] = n
    return count


def outdated(
    stamps: Int32Pointer,
    ids: Int64Pointer,
    n: int,
    now: int,
    rows: Int64Pointer,
    found: Int64Pointer,
) -> int:
    """Write the ids whose stamp is not `now` to `rows`, once each, and return their number.

    Their stamps go to `found`. Each is changed for a moment, so that a repeat is recognized.
    """
    count = 0
    for k in range(n):
        prefetch(stamps, ids[k + 96 if k + 96 < n else k])
        row = ids[k]
        old = stamps[row]
        stamps[row] = now
        rows[count], found[count] = row, old
        count += old != now
    for k in range(count):
        stamps[rows[k]] = found[k]
    return count


def segment_ids(starts: Int64Pointer, segments: int, out: Int64Pointer) -> int:
    """Write the number of each entry's segment to `out`."""
    for segment in range(segments):
        for k in range(starts[segment], starts[segment + 1]):
            out[k] = segment
    return 0


def merge(
    a: Int64Pointer,
    a_starts: Int64Pointer,
    b: Int64Pointer,
    b_starts: Int64Pointer,
    segments: int,
    union: int,
    out: Int64Pointer,
    starts: Int64Pointer,
    in_a: Int64Pointer,
    in_b: Int64Pointer,
) -> int:
    """Write the union or intersection of sorted ids within each segment, and return its size.

    `in_a` and `in_b` get each id's position in `a` and in `b`, or -1.
    """
    n = 0
    for segment in range(segments):
        starts[segment] = n
        i, i_stop = a_starts[segment], a_starts[segment + 1]
        j, j_stop = b_starts[segment], b_starts[segment + 1]
        while i < i_stop and j < j_stop:
            x, y = a[i], b[j]
            from_a, from_b = int(x <= y), int(y <= x)
            out[n] = y + ((x - y) & -from_a)
            in_a[n] = i | (from_a - 1)
            in_b[n] = j | (from_b - 1)
            i += from_a
            j += from_b
            n += union | (from_a & from_b)
        while union and i < i_stop:
            out[n], in_a[n], in_b[n] = a[i], i, -1
            i, n = i + 1, n + 1
        while union and j < j_stop:
            out[n], in_a[n], in_b[n] = b[j], -1, j
            j, n = j + 1, n + 1
    starts[segments] = n
    return n


def find(
    ids: Int64Pointer,
    id_starts: Int64Pointer,
    among: Int64Pointer,
    starts: Int64Pointer,
    segments: int,
    out: Int64Pointer,
) -> int:
    """Write each id's position among the sorted ids of its segment, or -1, to `out`.

    The search gallops on from the previous id, so sorted ids cost about one step each.
    """
    for segment in range(segments):
        first, stop = starts[segment], starts[segment + 1]
        low, previous = first, 0
        for k in range(id_starts[segment], id_starts[segment + 1]):
            row, step = ids[k], 1
            if row < previous:
                low, step = first, stop - first
            while low + step < stop and among[low + step] <= row:
                low += step
                step += step
            size = stop - low if low + step > stop else step
            while size > 1:
                half = size >> 1
                low += half & -int(among[low + half] <= row)
                size -= half
            out[k] = low if low < stop and among[low] == row else -1
            previous = row
    return 0
