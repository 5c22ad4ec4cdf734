"""The product of two CSR matrices on the CPU, by the loops in `product_kernels.py`."""

import struct
from functools import cache
from typing import NamedTuple

import numpy as np

from rowsparse.backends.cpu import threads
from rowsparse.backends.cpu.batch import PER_THREAD, KernelLaunch, NativeKernel
from rowsparse.backends.cpu.index import kernel_address
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType

FLOAT32_SUMS, FLOAT64_SUMS, INTEGER_SUMS = range(3)  # the type of the values; totals are 64-bit

_COST_OF_TERM = 16  # in elements of a row program
_CHUNKS_PER_THREAD = 64
_PREFETCHED_FROM = 1 << 15  # entries of the right matrix


class _Block(NamedTuple):
    """The arguments of the kernels. Threads count up the three words whose names say `next`."""

    next_scratch: int
    function: int
    size: int
    next_thread: int
    threads: int
    next_chunk: int
    chunk: int  # the number of rows that a thread claims at once
    height: int
    width: int
    scratch: int  # for each thread: the totals, three bitmaps, and two lists of their bits
    scratch_size: int
    bitmap_size: int
    is_large: int  # whether the right matrix is too large for the cache, and is prefetched
    a_indptr: int
    a_indices: int
    b_indptr: int
    b_indices: int
    indptr: int
    a_data: int = 0
    b_data: int = 0
    indices: int = 0
    data: int = 0
    kind: int = 0


WORDS = _Block(*range(len(_Block._fields)))  # the position of each argument
_LAYOUT = struct.Struct(f"{len(WORDS)}q")

_Matrix = tuple[np.ndarray, np.ndarray, np.ndarray]  # the values, their columns, and `indptr`


@cache
def _kernel(name: str) -> NativeKernel:
    return NativeKernel.at(kernel_address(name, "product_kernels"))


def csr_product(a: _Matrix, b: _Matrix, width: int, dtype: DType) -> _Matrix:
    """Return the product of two matrices, with sorted columns. `b` has `width` columns.

    The values of the result are int64 if `dtype` is an integer type, and otherwise float32 if it is
    that and float64 if not. Every pair of entries that meet gives an entry, even if that is zero.
    """
    stored = dtype if dtype == FLOAT32 else FLOAT64 if dtype in FLOATS else INT64
    (a_data, a_indices, a_indptr), (b_data, b_indices, b_indptr) = a, b
    height, bitmap_size = len(a_indptr) - 1, width // 64 + 3
    terms = len(a_indices) * (len(b_indices) // len(b_indptr) + 1)

    def run(name: str, work: int, longest_row: int, *words: int) -> None:
        scratch_size = width + 4 * bitmap_size + longest_row + 16
        count = max(min(threads.get_num_threads(), work // max(PER_THREAD, width // 2)), 1)
        scratch, kernel = empty((count, scratch_size), INT64), _kernel(name)
        chunk = height // (count * _CHUNKS_PER_THREAD) + 1 if count > 1 else height
        header = 0, kernel.address, _LAYOUT.size, 0, count, 0, chunk, height, width
        space = address(scratch), scratch_size, bitmap_size
        block = _Block(*header, *space, len(b_indices) >= _PREFETCHED_FROM, *patterns, *words)
        KernelLaunch(kernel, _LAYOUT.pack(*block), work, count, None)()

    indptr = empty((height + 1,), INT64)
    indptr[0] = 0
    patterns = [address(x) for x in (a_indptr, a_indices, b_indptr, b_indices, indptr)]
    run("count_entries", height + _COST_OF_TERM * terms // 2, 0)
    longest_row = int(indptr.max())
    count = np.add.accumulate(indptr, out=indptr).item(-1)
    indices, data = empty((count,), INT64), empty((count,), stored)
    values = np.ascontiguousarray(a_data, stored), np.ascontiguousarray(b_data, stored)
    kind = INTEGER_SUMS if stored == INT64 else FLOAT32_SUMS if stored == FLOAT32 else FLOAT64_SUMS
    addresses = map(address, (*values, indices, data))
    run("fill_entries", height + _COST_OF_TERM * max(terms, count), longest_row, *addresses, kind)
    return data, indices, indptr
