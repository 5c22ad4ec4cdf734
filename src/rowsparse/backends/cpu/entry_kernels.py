"""Loops that pick, join and sort the entries of CSR matrices, under `index_kernels.py`'s rules.

Values are only moved, so an array of them is given as its address and the `size` of one in bytes.
A kernel that begins with `first` and `stop` works on that range of rows, beside other threads.
"""

from collections.abc import Sequence

import numba
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    Intrinsic,
    advanced,
    inlined,
    is_marked,
    lower_bound,
    prefetch,
    rank_of,
)
from rowsparse.backends.cpu.kernel_parts import address_of, copy_bytes, on_stack
from rowsparse.backends.cpu.map_kernels import words_at

_AHEAD = 16  # how many rows ahead scattered ones are prefetched
_LANES = 8
_RANK_BITS = 7  # A row of up to 2**7 entries is sorted by comparing every pair.
_LARGEST = 2**63 - 1


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _count_below(context: Context, keys: Type, key: Type) -> Intrinsic:
    """Count how many of the first `_LANES` keys are below `key`, in one comparison of vectors."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        word, lane = ir.IntType(64), ir.IntType(32)
        vector = ir.VectorType(word, _LANES)
        loaded = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=8)
        one = builder.insert_element(vector(ir.Undefined), args[1], lane(0))
        repeated = builder.shuffle_vector(one, one, ir.VectorType(lane, _LANES)(None))
        below = builder.bitcast(builder.icmp_signed("<", loaded, repeated), ir.IntType(_LANES))
        return builder.ctpop(builder.zext(below, word))

    return numba.types.int64(keys, numba.types.int64), generate


@inlined
def _move(values: int, k: int, size: int, out: int, place: int) -> None:
    """Do `out[place] = values[k]`. Each copy has a constant size, and so is one instruction."""
    if size == 4:
        copy_bytes(values + 4 * k, 4, out + 4 * place)
    elif size == 8:
        copy_bytes(values + 8 * k, 8, out + 8 * place)
    elif size == 2:
        copy_bytes(values + 2 * k, 2, out + 2 * place)
    else:
        copy_bytes(values + k, 1, out + place)


def running_total(starts: Int64Pointer, rows: int) -> int:
    """Turn the lengths of rows, from `starts[1]` on, into their starts. Return their sum."""
    starts[0] = total = 0
    for row in range(1, rows + 1):
        total += starts[row]
        starts[row] = total
    return total


def locate_rows(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    rows: Int64Pointer,
    low: int,
    high: int,
    sources: Int64Pointer,
    out_starts: Int64Pointer,
) -> int:
    """Find where the ids from `low` up to `high` begin in each of `rows`, and how many they are.

    If `rows` is null, all are taken. A negative `high` is no bound. The counts are written for
    `running_total`.
    """
    for k in range(first, stop):
        row = k
        if address_of(rows):
            row = rows[k]
            prefetch(starts, rows[min(k + 2 * _AHEAD, stop - 1)])
        if low or high >= 0:
            later = min(k + _AHEAD, stop - 1)
            prefetch(ids, starts[rows[later] if address_of(rows) else later])
        begin, end = starts[row], starts[row + 1]
        left = lower_bound(ids, begin, end, low) if low else begin
        right = lower_bound(ids, begin, end, high) if high >= 0 else end
        sources[k], out_starts[k + 1] = left, right - left
    return 0


def copy_rows(
    first: int,
    stop: int,
    sources: Int64Pointer,
    targets: Int64Pointer,
    starts: Int64Pointer,
    ids: Int64Pointer,
    shift: int,
    values: int,
    size: int,
    out_ids: Int64Pointer,
    out_values: int,
) -> int:
    """Copy the entries of each row from its source to its target, adding `shift` to the ids.

    A row's length is the distance between its `starts`.
    """
    for row in range(first, stop):
        source, target, n = sources[row], targets[row], starts[row + 1] - starts[row]
        later = sources[min(row + _AHEAD, stop - 1)]
        prefetch(ids, later)
        prefetch(ids, later + _LANES)
        prefetch(words_at(values + later * size), 0)
        if n == 1:
            out_ids[target] = ids[source] + shift
            _move(values, source, size, out_values, target)
        elif n:
            copy_bytes(values + source * size, n * size, out_values + target * size)
            if shift:
                for k in range(n):
                    out_ids[target + k] = ids[source + k] + shift
            else:
                copy_bytes(address_of(ids) + 8 * source, 8 * n, address_of(out_ids) + 8 * target)
    return 0


def join_blocks(first: int, stop: int, parts: Int64Pointer, count: int, size: int, out: int) -> int:
    """Write the elements from `first` up to `stop` of a matrix that joins others side by side.

    `parts` has three words for each of the `count` contiguous matrices: its address, its width, and
    a shift to add to its elements, which are int64 unless that is 0.
    """
    width = 0
    for k in range(count):
        width += parts[3 * k + 1]
    row, k = first // width, 0
    column = first - row * width
    while first < stop:
        own, shift = parts[3 * k + 1], parts[3 * k + 2]
        n = min(own - column, stop - first)
        if n > 0:
            source = row * own + column
            if shift:
                for i in range(n):
                    words_at(out)[first + i] = words_at(parts[3 * k])[source + i] + shift
            elif n == 1:
                _move(parts[3 * k], source, size, out, first)
            else:
                copy_bytes(parts[3 * k] + source * size, n * size, out + first * size)
            first += n
        column, k = max(column - own, 0), k + 1
        if k == count:
            row, k = row + 1, 0
    return 0


def count_marked(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    marks: Int64Pointer,
    out_starts: Int64Pointer,
) -> int:
    """Count the ids of each row that `mark_ids` has marked, for `running_total`."""
    for row in range(first, stop):
        count = 0
        for k in range(starts[row], starts[row + 1]):
            count += is_marked(marks, ids[k])
        out_starts[row + 1] = count
    return 0


def copy_marked(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    marks: Int64Pointer,
    values: int,
    size: int,
    out_starts: Int64Pointer,
    out_ids: Int64Pointer,
    out_values: int,
) -> int:
    """Copy the entries that `count_marked` has counted, with each id's rank in its place."""
    for row in range(first, stop):
        k, place, end = starts[row], out_starts[row], out_starts[row + 1]
        while place < end:  # The next entry overwrites one that is not marked.
            out_ids[place] = k
            place, k = place + is_marked(marks, ids[k]), k + 1
    for place in range(out_starts[first], out_starts[stop]):
        k = out_ids[place]
        out_ids[place] = rank_of(marks, ids[k])
        _move(values, k, size, out_values, place)
    return 0


def find_entries(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    rows: Int64Pointer,
    wanted: Int64Pointer,
    out: Int64Pointer,
) -> int:
    """Write the position of the id `wanted[k]` in the row `rows[k]` to `out[k]`, or else -1."""
    for k in range(first, stop):
        prefetch(starts, rows[min(k + 2 * _AHEAD, stop - 1)])
        later = rows[min(k + _AHEAD, stop - 1)]
        prefetch(ids, starts[later])
        prefetch(ids, (starts[later] + starts[later + 1]) >> 1)
        prefetch(ids, starts[later + 1] - 1)
        end = starts[rows[k] + 1]
        place = lower_bound(ids, starts[rows[k]], end, wanted[k])
        out[k] = place if place < end and ids[place] == wanted[k] else -1
    return 0


@inlined
def _order_by_rank(ids: Int64Pointer, n: int, keys: Int64Pointer, order: Int64Pointer) -> None:
    """Write the stable order of a few ids, by counting for each the keys that are below its own."""
    for k in range(_LANES):
        keys[n + k] = _LARGEST
    for k in range(n):
        keys[k] = ids[k] << _RANK_BITS | k
    for k in range(n):
        rank, block = 0, 0
        while block < n:
            rank += _count_below(advanced(keys, block), keys[k])
            block += _LANES
        order[rank] = k


@inlined
def _order_by_radix(
    ids: Int64Pointer,
    n: int,
    bits: int,
    places: Int64Pointer,
    spare: Int64Pointer,
    order: Int64Pointer,
) -> None:
    """Write the stable order of ids of `bits` bits, sorting them by up to 8 bits at a time."""
    turns = (bits + 7) >> 3
    digit = (bits + turns - 1) // turns
    mask = (1 << digit) - 1
    if turns & 1:  # The last turn has to write to `order`.
        order, spare = spare, order
    for k in range(n):
        order[k] = k
    for turn in range(turns):
        shift, total = turn * digit, 0
        for value in range(mask + 1):
            places[value] = 0
        for k in range(n):
            places[ids[k] >> shift & mask] += 1
        for value in range(mask + 1):
            places[value], total = total, total + places[value]
        for k in range(n):
            value = ids[order[k]] >> shift & mask
            spare[places[value]] = order[k]
            places[value] += 1
        order, spare = spare, order


def sort_rows(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    bits: int,
    values: int,
    size: int,
    spare: Int64Pointer,
    out_starts: Int64Pointer,
    out_ids: Int64Pointer,
    out_values: int,
) -> int:
    """Sort each row stably by its ids of `bits` bits. Count the distinct ones for `running_total`.

    `spare` has a word for each entry.
    """
    scratch = on_stack(256)
    for row in range(first, stop):
        begin, n = starts[row], starts[row + 1] - starts[row]
        own, order, descents = advanced(ids, begin), advanced(out_ids, begin), 0
        for k in range(1, n):
            descents += own[k] < own[k - 1]
        if not descents:
            for k in range(n):
                order[k] = k
        elif n <= 1 << _RANK_BITS and bits + _RANK_BITS < 63:
            _order_by_rank(own, n, scratch, order)
        else:
            _order_by_radix(own, n, bits, scratch, advanced(spare, begin), order)
        count, previous = 0, -1
        for k in range(begin, begin + n):
            source = begin + out_ids[k]
            out_ids[k] = column = ids[source]
            _move(values, source, size, out_values, k)
            count, previous = count + (column != previous), column
        out_starts[row + 1] = count
    return 0


def list_runs(
    first: int,
    stop: int,
    starts: Int64Pointer,
    ids: Int64Pointer,
    out_starts: Int64Pointer,
    distinct: Int64Pointer,
    runs: Int64Pointer,
) -> int:
    """Write the distinct ids that `sort_rows` has counted, and the first entry that has each."""
    for row in range(first, stop):
        k, place, end, previous = starts[row], out_starts[row], out_starts[row + 1], -1
        while place < end:  # The next entry overwrites a repeat.
            column = ids[k]
            distinct[place], runs[place] = column, k
            place, k, previous = place + (column != previous), k + 1, column
    return 0
