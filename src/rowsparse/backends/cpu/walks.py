"""Loops over index arrays, compiled by Numba. Imported only when one is missing from the cache.

Every argument is an int64 or a pointer to int64. Nothing here checks bounds; `index.py` sizes the
outputs. Choices that depend on the data are arithmetic, since branches on ids cannot be predicted.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba

Ints: TypeAlias = Any


def to_llvm(walk: Callable[..., int]) -> tuple[str, str]:
    """The walk's LLVM IR, and its name there."""
    int64, names = numba.types.int64, walk.__code__.co_varnames[: walk.__code__.co_argcount]
    types = [
        int64 if walk.__annotations__[n] is int else numba.types.CPointer(int64) for n in names
    ]
    compiled = numba.cfunc(int64(*types), error_model="numpy", boundscheck=False)(walk)
    return compiled.inspect_llvm(), compiled.native_name


def pack(ids: Ints, labels: Ints, labelled: int, n: int, shift: int, keys: Ints) -> int:
    """Put each id above its label, or its position, in one word."""
    for k in range(n):
        keys[k] = ids[k] << shift | (labels[k] if labelled else k)
    return 0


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


def label_addresses(labels: Ints, n: int, cursors: Ints, row_bytes: int) -> int:
    """Replace each label, the number of an array, by the address of that array's next row."""
    for k in range(n):
        label = labels[k]
        labels[k] = cursors[label]
        cursors[label] += row_bytes
    return 0


def owners(starts: Ints, groups: int, out: Ints) -> int:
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
