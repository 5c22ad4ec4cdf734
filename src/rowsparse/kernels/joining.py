"""Joins and adds up sparse arrays of one storage and element type."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Compressed
from rowsparse.kernels.entries import compressed, csr_of, run_of_rows, summed_entries
from rowsparse.kernels.rows import IndexedRows
from rowsparse.kernels.segments import segment_sum
from rowsparse.program.program import ADDRESS

_BLOCK = 1 << 18  # entries of CSR matrices that are summed at a time
_BLOCK_PER_MATRIX = 1 << 14  # entries that outweigh the Python work on one matrix's share


def _before(sizes: Sequence[int]) -> list[int]:
    """Return the sum of the sizes that come before each."""
    return [0, *accumulate(sizes[:-1])]


def join_csr(matrices: Sequence[CSRArray], axis: int) -> CSRArray:
    """Return CSR matrices one below the other, or side by side if `axis` is 1."""
    parts, join = list(map(compressed, matrices)), backend().concatenate
    if axis:
        widths = [x.shape[1] for x in matrices]
        return csr_of(backend().join_segments(parts, _before(widths)), sum(widths))
    starts, ids, values = zip(*parts, strict=True)
    ends = join([starts[0], *(x[1:] for x in starts[1:])], 0, _before(list(map(len, ids))))
    return csr_of((ends, join(ids), join(values)), matrices[0].shape[1])


def join_row_sparse(arrays: Sequence[RowSparseArray], axis: int, shape: Shape) -> RowSparseArray:
    """Return row-sparse arrays joined along `axis`, which gives an array of `shape`."""
    data, indices = [x._data for x in arrays], [x._pattern.indices for x in arrays]
    device = backend()
    join = device.concatenate
    if not axis:
        pattern = Pattern(join(indices, 0, _before([x.shape[0] for x in arrays])))
        return row_sparse(join(data), pattern, shape[0])
    if have_one_pattern(arrays):
        return row_sparse(join(data, axis), arrays[0]._pattern, shape[0])
    union = device.sort_into_segments(join(indices), shape[0])[0]
    out, first = device.zeros((len(union), *shape[1:]), data[0].dtype), 0
    for ids, rows in zip(indices, data, strict=True):
        columns = slice(first, first := first + rows.shape[axis])
        out[(device.find(ids, None, union, None), *[slice(None)] * (axis - 1), columns)] = rows
    return row_sparse(out, Pattern(union), shape[0])


def have_one_pattern(arrays: Sequence[SparseArray]) -> bool:
    """Return whether sparse arrays of one storage all store the same rows or entries."""
    return all(arrays[0]._pattern.equals(x._pattern) for x in arrays[1:])


def _in_blocks(matrices: list[Compressed[DenseArray]]) -> Iterator[list[Compressed[DenseArray]]]:
    """Yield the same rows of all matrices, in blocks that the CPU sorts with little memory."""
    count = sum(len(ids) for _, ids, _ in matrices)
    size = max(_BLOCK, _BLOCK_PER_MATRIX * len(matrices))
    if count < 2 * size or backend() is not CPU:
        yield matrices
        return
    starts: Any = reduce(operator.add, (matrix[0] for matrix in matrices))
    bounds = {0, *starts.searchsorted(range(size, count, size)).tolist(), len(starts) - 1}
    for first, stop in pairwise(sorted(bounds)):
        yield [run_of_rows(matrix, first, stop) for matrix in matrices]


def sparse_sum(arrays: Sequence[SparseArray]) -> RowSparseArray | CSRArray:
    """Return the sum of sparse arrays of one type, on the union of their patterns."""
    device, (shape, dtype, _) = backend(), arrays[0]._type
    if isinstance(arrays[0], CSRArray):
        blocks = [
            summed_entries(device.join_segments(parts, [0] * len(parts)), shape[1])
            for parts in _in_blocks(list(map(compressed, arrays)))  # type: ignore[arg-type]
        ]
        return join_csr(blocks, 0) if len(blocks) > 1 else blocks[0]
    indices, data = [x._pattern.indices for x in arrays], [x._data for x in arrays]
    ids, starts, (source, addresses) = device.merge_rows(indices, data, shape[0])
    rows = IndexedRows(source, addresses, ADDRESS, shape[1:], dtype)
    return row_sparse(segment_sum(rows, starts, dtype), Pattern(ids), shape[0])
