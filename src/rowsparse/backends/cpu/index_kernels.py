"""Loops over index arrays, which Numba compiles.

This module is imported only when a kernel is missing from the disk cache. Every argument is an
int64 or a pointer, and `to_llvm` reads which from its annotation. Nothing here checks bounds;
`index.py` sizes the outputs. Choices that depend on the data are made by arithmetic, since branches
on ids cannot be predicted. A kernel must have no way to raise, as a `range` with a variable step
has, since its code is loaded without Numba's runtime.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

# What a Numba intrinsic returns: its signature, and the function that emits its instructions.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]

F = TypeVar("F", bound=Callable[..., object])


class _Pointer(Protocol):
    """What a kernel can do with a C pointer to integers."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Int64Pointer(_Pointer, Protocol):
    """The annotation of a kernel's argument that points to int64."""


class Int32Pointer(_Pointer, Protocol):
    """The annotation of a kernel's argument that points to int32."""


def inlined(function: F) -> F:
    """Let kernels call `function`, whose code becomes part of theirs."""
    options = {"error_model": "numpy", "forceinline": True, "_nrt": False}
    return numba.extending.register_jitable(**options)(function)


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


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def advanced(context: Context, array: Type, count: Type) -> Intrinsic:
    """Return a pointer to `array[count]`."""
    return array(array, count), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@inlined
def lower_bound(ids: Int64Pointer, first: int, stop: int, wanted: int) -> int:
    """Return the position of the first id that is not below `wanted`, in a sorted range of ids."""
    size = stop - first
    while size > 1:
        half = size >> 1
        first += half & -int(ids[first + half - 1] < wanted)
        size -= half
    return first + (ids[first] < wanted) if size else first


def mark_ids(ids: Int64Pointer, n: int, marks: Int64Pointer, words: int) -> int:
    """Make a bitmap of `ids` for `is_marked` and `rank_of`, and return how many are distinct.

    `marks` has two words for each 64 ids: a bit for each id, and the number of bits that are set in
    earlier words. Bits that are already set stay so.
    """
    for k in range(n):
        marks[ids[k] >> 6 << 1] |= 1 << (ids[k] & 63)
    count = 0
    for word in range(words):
        marks[2 * word + 1] = count
        count += _popcount(marks[2 * word])
    return count


@inlined
def is_marked(marks: Int64Pointer, row: int) -> int:
    """Return 1 if the id `row` is in the bitmap, and otherwise 0."""
    return marks[row >> 6 << 1] >> (row & 63) & 1


@inlined
def rank_of(marks: Int64Pointer, row: int) -> int:
    """Return how many ids of the bitmap are below `row`."""
    word = row >> 6 << 1
    return marks[word + 1] + _popcount(marks[word] & ~(-1 << (row & 63)))


def find_marked(
    first: int, stop: int, ids: Int64Pointer, marks: Int64Pointer, last: int, out: Int64Pointer
) -> int:
    """Write each id's rank in a bitmap to `out`, or else -1. The bitmap's last id is unmarked."""
    for k in range(first, stop):
        row = min(ids[k], last)
        out[k] = rank_of(marks, row) | (is_marked(marks, row) - 1)
    return 0


@inlined
def sort_keys(
    labels: Int64Pointer,
    n: int,
    bits: int,
    digit: int,
    spare: Int64Pointer,
    counters: Int64Pointer,
    distinct: Int64Pointer,
    starts: Int64Pointer,
) -> int:
    """Sort keys of the form `id << 32 | label` for `radix_sort`, and leave only their labels."""
    mask, size = (1 << digit) - 1, 1 << digit
    keys, places, counts = labels, counters, advanced(counters, size)  # for this digit and the next
    for value in range(size):
        counts[value] = 0
    for k in range(n):
        counts[keys[k] >> 32 & mask] += 1
    for turn in range((bits + digit - 1) // digit):
        shift, total = 32 + turn * digit, 0
        for value in range(size):
            places[value], total = total, total + counts[value]
            counts[value] = 0
        is_last = (turn + 1) * digit >= bits
        for k in range(n):
            key = keys[k]
            place = places[key >> shift & mask]
            places[key >> shift & mask] = place + 1
            spare[place] = key
            if not is_last:  # The next digit is counted on the way.
                counts[key >> shift + digit & mask] += 1
        keys, spare = spare, keys
    count, previous = 0, -1
    for k in range(n):
        row = keys[k] >> 32
        labels[k], distinct[count], starts[count] = keys[k] & 0xFFFFFFFF, row, k
        count += row != previous
        previous = row
    starts[count] = n
    return count


def radix_sort(
    ids: Int64Pointer,
    n: int,
    run: int,
    bits: int,
    digit: int,
    scratch: Int64Pointer,
    distinct: Int64Pointer,
    starts: Int64Pointer,
    labels: Int64Pointer,
) -> int:
    """Sort ids of `bits` bits stably into segments, `digit` bits at a time, and count those.

    `labels` gets `k // run` for each entry `k`, in sorted order. Ids and `n` must be below 2**31.
    `scratch` has `n + 2 * 2**digit` words, and `distinct` and `starts` have `n + 1`.
    """
    label, left = 0, run
    for k in range(n):
        labels[k] = ids[k] << 32 | label
        left -= 1
        label, left = label + (left == 0), left if left else run
    return sort_keys(labels, n, bits, digit, scratch, advanced(scratch, n), distinct, starts)


def any_outside(ids: Int64Pointer, n: int, limit: int) -> int:
    """Return whether any id is negative, or `limit` or more."""
    bad = False
    for k in range(n):
        bad |= (ids[k] < 0) | (ids[k] >= limit)
    return bad


@inlined
def bag_length(offsets: Int64Pointer, count: int, bags: int, n: int, allows_unused: int) -> int:
    """Return the length of every bag, 0 if they differ, or -1 if the `count` offsets are bad."""
    length = n // bags if bags else 0
    bad = offsets[0] != 0 or offsets[count - 1] > n
    bad |= count > bags and offsets[bags] != n and not allows_unused
    regular = length * bags == n
    for k in range(1, count):
        bad |= offsets[k] < offsets[k - 1]
        regular &= offsets[k] - offsets[k - 1] == length
    return -1 if bad else length * regular


def collect_regular_bags(
    given: Int64Pointer,
    length: int,
    examples: int,
    example_step: int,
    table_step: int,
    layout: Int64Pointer,
    count: int,
    ids: Int64Pointer,
    starts: Int64Pointer,
    with_origins: int,
    tables: Int64Pointer,
    positions: Int64Pointer,
) -> int:
    """Fill in `Entries` from bags of one length, and return whether any id is out of range.

    `layout` is `BagLayout.tables`, for `count` tables. The steps are the distances in `given`
    between the bags of neighbouring examples and tables.
    """
    for bag in range(examples * count + 1):
        starts[bag] = bag * length
    bad = False
    if count == 1 and example_step == length and not with_origins:
        origin, height, shift = layout[0] * table_step, layout[1], layout[2]
        for k in range(examples * length):
            row = given[origin + k]
            bad |= (row < 0) | (row >= height)
            ids[k] = shift + row
        return bad and height >= 0
    # The copy may be a transposition, so it takes 64 examples at a time to stay in cache.
    for block in range((examples + 63) // 64):
        for t in range(count):
            place, height, shift, outside = (
                layout[3 * t],
                layout[3 * t + 1],
                layout[3 * t + 2],
                False,
            )
            for k in range(length):
                for example in range(64 * block, min(64 * block + 64, examples)):
                    source = example * example_step + place * table_step + k
                    row, target = given[source], (example * count + t) * length + k
                    outside |= (row < 0) | (row >= height)
                    ids[target] = shift + row
                    if with_origins:
                        tables[target], positions[target] = t, source
            bad |= outside and height >= 0
    return bad


def collect_ragged_bags(
    given: Int64Pointer,
    n: int,
    offsets: Int64Pointer,
    offset_count: int,
    examples: int,
    layout: Int64Pointer,
    count: int,
    pools: int,
    ids: Int64Pointer,
    starts: Int64Pointer,
    with_origins: int,
    tables: Int64Pointer,
    positions: Int64Pointer,
) -> int:
    """Copy the ids of bags of any lengths into `Entries`, and return whether the batch is invalid.

    `bag_length` must have accepted the offsets. `layout` is `BagLayout.tables`, for `count` tables.
    The batch is invalid if an id is out of range or, unless `pools` is set, if a bag does not hold
    exactly one id.
    """
    target, bad = 0, False
    for example in range(examples):
        for t in range(count):
            bag, height, shift = (
                layout[3 * t] * examples + example,
                layout[3 * t + 1],
                layout[3 * t + 2],
            )
            first, stop = offsets[bag], offsets[bag + 1] if bag + 1 < offset_count else n
            starts[example * count + t] = target
            bad |= stop - first != 1 and not pools
            for source in range(first, stop):
                row = given[source]
                bad |= (height >= 0) & ((row < 0) | (row >= height))
                ids[target] = shift + row
                if with_origins:
                    tables[target], positions[target] = t, source
                target += 1
    starts[examples * count] = target
    return bad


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


@inlined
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


@inlined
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
    first_segment: int,
    stop_segment: int,
    ids: Int64Pointer,
    id_starts: Int64Pointer,
    among: Int64Pointer,
    starts: Int64Pointer,
    out: Int64Pointer,
) -> int:
    """Write each id's position among the sorted ids of its segment, or -1, to `out`.

    The search gallops on from the previous id, so sorted ids cost about one step each.
    """
    for segment in range(first_segment, stop_segment):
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
