"""The loops of the product of two CSR matrices, which Numba compiles.

Each row of the result is added up in a total for every column (Gustavson's method). A bitmap of
three levels notes which columns were met, so they are read off in order, with no sort. See
`index_kernels.py` for the rules that such loops follow.
"""

import numba
from llvmlite import ir
from numba.core.types import Type
from numba.core.typing import Context

from rowsparse.backends.cpu.csr_product import FLOAT32_SUMS, INTEGER_SUMS, WORDS
from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    Intrinsic,
    _popcount,
    advanced,
    inlined,
    prefetch,
)
from rowsparse.backends.cpu.kernel_parts import address_of, claim, float32_at, float64_at
from rowsparse.backends.cpu.map_kernels import words_at

_AHEAD = 8  # entries of the left matrix, for each step of a prefetch


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _lowest_bit(context: Context, word: Type) -> Intrinsic:
    """Return the position of the lowest bit that is set in `word`, or 64 if none is."""
    return word(word), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(0))


@inlined
def _own_scratch(block: Int64Pointer) -> Int64Pointer:
    """Claim a thread's scratch space, and clear its totals and bitmaps."""
    scratch = advanced(words_at(block[WORDS.scratch]), claim(block) * block[WORDS.scratch_size])
    for k in range(block[WORDS.width] + 3 * block[WORDS.bitmap_size]):
        scratch[k] = 0
    return scratch


@inlined
def _next_rows(block: Int64Pointer) -> tuple[int, int]:
    """Claim a range of rows, which is empty if none is left."""
    first = claim(advanced(block, WORDS.next_chunk)) * block[WORDS.chunk]
    return first, min(first + block[WORDS.chunk], block[WORDS.height])


@inlined
def _prefetch_rows(block: Int64Pointer, k: int, last: int, totals: Int64Pointer) -> None:
    """Start loading what the entries after `k` of the left matrix need, each step from the last."""
    a_columns, b_starts = words_at(block[WORDS.a_indices]), words_at(block[WORDS.b_indptr])
    b_columns = words_at(block[WORDS.b_indices])
    prefetch(b_starts, a_columns[min(k + 3 * _AHEAD, last)])
    entry = b_starts[a_columns[min(k + 2 * _AHEAD, last)]]
    prefetch(b_columns, entry)
    if block[WORDS.b_data]:
        prefetch(words_at(block[WORDS.b_data]), entry >> (block[WORDS.kind] == FLOAT32_SUMS))
    column = a_columns[min(k + _AHEAD, last)]
    prefetch(totals, b_columns[max(b_starts[column + 1] - 1, 0)])


def count_entries(block: Int64Pointer) -> int:
    """Write the number of entries in row `i` of the product to `indptr[i + 1]`."""
    if claim(advanced(block, WORDS.next_thread)) >= block[WORDS.threads]:
        return 0
    a_starts, a_columns = words_at(block[WORDS.a_indptr]), words_at(block[WORDS.a_indices])
    b_starts, b_columns = words_at(block[WORDS.b_indptr]), words_at(block[WORDS.b_indices])
    last_met, indptr = _own_scratch(block), words_at(block[WORDS.indptr])
    last, is_large = a_starts[block[WORDS.height]] - 1, block[WORDS.is_large]
    first, stop = _next_rows(block)
    while first < stop:
        for row in range(first, stop):
            count = 0
            for k in range(a_starts[row], a_starts[row + 1]):
                if is_large:
                    _prefetch_rows(block, k, last, last_met)
                for entry in range(b_starts[a_columns[k]], b_starts[a_columns[k] + 1]):
                    column = b_columns[entry]
                    count += last_met[column] <= row
                    last_met[column] = row + 1
            indptr[row + 1] = count
        first, stop = _next_rows(block)
    return 0


@inlined
def _list_bits(bitmap: Int64Pointer, places: Int64Pointer, n: int, out: Int64Pointer) -> int:
    """List and clear the bits that are set in `n` words of a bitmap, and return their number.

    Up to two words after the list are overwritten, which spares a branch for most words.
    """
    count = 0
    for k in range(n):
        word, base = bitmap[places[k]], places[k] << 6
        bitmap[places[k]] = 0
        stop = count + _popcount(word)
        while True:
            out[count] = base + _lowest_bit(word)
            word &= word - 1
            out[count + 1] = base + _lowest_bit(word)
            word &= word - 1
            count += 2
            if not word:
                break
        count = stop
    return count


def fill_entries(block: Int64Pointer) -> int:
    """Write the product's columns and values, given its `indptr`."""
    if claim(advanced(block, WORDS.next_thread)) >= block[WORDS.threads]:
        return 0
    a_starts, a_columns = words_at(block[WORDS.a_indptr]), words_at(block[WORDS.a_indices])
    b_starts, b_columns = words_at(block[WORDS.b_indptr]), words_at(block[WORDS.b_indices])
    a_integers, b_integers = words_at(block[WORDS.a_data]), words_at(block[WORDS.b_data])
    a_floats, b_floats = float64_at(block[WORDS.a_data]), float64_at(block[WORDS.b_data])
    a_singles, b_singles = float32_at(block[WORDS.a_data]), float32_at(block[WORDS.b_data])
    indptr, indices = words_at(block[WORDS.indptr]), words_at(block[WORDS.indices])
    words, singles = words_at(block[WORDS.data]), float32_at(block[WORDS.data])
    width, size, kind = block[WORDS.width], block[WORDS.bitmap_size], block[WORDS.kind]
    totals = _own_scratch(block)
    float_totals = float64_at(address_of(totals))
    low = advanced(totals, width)
    middle, high, places = advanced(low, size), advanced(low, 2 * size), advanced(low, 3 * size)
    met = advanced(places, size)
    last, is_large = a_starts[block[WORDS.height]] - 1, block[WORDS.is_large]
    first, stop = _next_rows(block)
    while first < stop:
        for row in range(first, stop):
            start = indptr[row]
            if start == indptr[row + 1]:
                continue
            for k in range(a_starts[row], a_starts[row + 1]):
                if is_large:
                    _prefetch_rows(block, k, last, totals)
                for entry in range(b_starts[a_columns[k]], b_starts[a_columns[k] + 1]):
                    column = b_columns[entry]
                    if kind == INTEGER_SUMS:
                        totals[column] += a_integers[k] * b_integers[entry]
                    elif kind == FLOAT32_SUMS:
                        float_totals[column] += numba.float64(a_singles[k]) * b_singles[entry]
                    else:
                        float_totals[column] += a_floats[k] * b_floats[entry]
                    low[column >> 6] |= 1 << (column & 63)
                    middle[column >> 12] |= 1 << (column >> 6 & 63)
                    high[column >> 18] |= 1 << (column >> 12 & 63)
            count = 0
            for k in range((width >> 18) + 1):
                places[count] = k
                count += high[k] != 0
            count = _list_bits(high, places, count, met)
            count = _list_bits(middle, met, count, places)
            for k in range(_list_bits(low, places, count, met)):
                column = indices[start + k] = met[k]
                if kind == FLOAT32_SUMS:
                    singles[start + k] = float_totals[column]
                else:
                    words[start + k] = totals[column]
                totals[column] = 0
        first, stop = _next_rows(block)
    return 0
