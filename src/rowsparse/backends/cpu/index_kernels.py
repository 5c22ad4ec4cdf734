"""Loops over index arrays, compiled by Numba. Imported only when one is missing from the cache.

Every argument is an int64 or a pointer. Nothing here checks bounds; `index.py` sizes the
outputs. Choices that depend on the data are arithmetic, since branches on ids cannot be predicted.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir

Ints: TypeAlias = Any
Shorts: TypeAlias = list[int]  # a pointer to int32


def to_llvm(kernel: Callable[..., int]) -> tuple[str, str]:
    """The walk's LLVM IR, and its name there."""
    int64, names = numba.types.int64, kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
    pointer = numba.types.CPointer
    kinds = {int: int64, Ints: pointer(int64), Shorts: pointer(numba.types.int32)}
    types = [kinds[kernel.__annotations__[name]] for name in names]
    compiled = numba.cfunc(int64(*types), error_model="numpy", boundscheck=False)(kernel)
    return compiled.inspect_llvm(), compiled.native_name


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _ones(context: Any, word: Any) -> Any:
    """How many bits of a word are set."""
    return word(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _prefetch(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place, word = builder.gep(args[0], [args[1]]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [place, word(0), word(2), word(1)])

    return numba.types.void(array, index), generate


def bucket(
    ids: Ints,
    labels: Ints,
    labelled: int,
    n: int,
    marks: Ints,
    words: int,
    ranks: Ints,
    distinct: Ints,
    starts: Ints,
    out: Ints,
) -> int:
    """A counting sort by each id's rank among the distinct ones. Returns how many those are.

    `marks`, all zero, has two words for each 64 ids: a bit for each, and the bits set before them.
    """
    for k in range(n):
        marks[ids[k] >> 6 << 1] |= 1 << (ids[k] & 63)
    count = 0
    for word in range(words):
        marks[2 * word + 1] = count
        count += _ones(marks[2 * word])
    for rank in range(count + 2):
        starts[rank] = 0
    for k in range(n):
        row = ids[k]
        word = row >> 6 << 1
        ranks[k] = marks[word + 1] + _ones(marks[word] & ~(-1 << (row & 63)))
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


def unpack(keys: Ints, n: int, shift: int, distinct: Ints, starts: Ints) -> int:
    """Split sorted keys into runs of one id, leaving the labels in `keys`. Returns the runs."""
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


def stamp(stamps: Shorts, ids: Ints, n: int, now: int, rows: Ints, before: Ints) -> int:
    """Give each id the stamp `now`. Lists those that had another, once each, and that stamp."""
    count = 0
    for k in range(n):
        _prefetch(stamps, ids[k + 96 if k + 96 < n else k])
        row = ids[k]
        old = stamps[row]
        stamps[row] = now
        rows[count], before[count] = row, old
        count += old != now
    return count


def segment_ids(starts: Ints, groups: int, out: Ints) -> int:
    for group in range(groups):
        for k in range(starts[group], starts[group + 1]):
            out[k] = group
    return 0


def merge(
    a: Ints,
    a_starts: Ints,
    b: Ints,
    b_starts: Ints,
    groups: int,
    union: int,
    out: Ints,
    starts: Ints,
    in_a: Ints,
    in_b: Ints,
) -> int:
    """The union or intersection of sorted ids within each group, and where each came from."""
    n = 0
    for group in range(groups):
        starts[group] = n
        i, i_stop = a_starts[group], a_starts[group + 1]
        j, j_stop = b_starts[group], b_starts[group + 1]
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
    starts[groups] = n
    return n


def find(ids: Ints, id_starts: Ints, among: Ints, starts: Ints, groups: int, out: Ints) -> int:
    """Each id's position among the sorted ids of its group, or -1.

    The search gallops on from the previous id, so sorted ids cost about one step each.
    """
    for group in range(groups):
        first, stop = starts[group], starts[group + 1]
        low, previous = first, 0
        for k in range(id_starts[group], id_starts[group + 1]):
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
