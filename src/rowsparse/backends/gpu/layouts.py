"""The functions of `Backend` on a GPU that transpose and expand CSR matrices."""

import torch

from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.index import segment_ids, sort_into_segments
from rowsparse.backends.protocol import Compressed


def segment_starts(segments: GpuArray, count: int) -> GpuArray:
    """Search for the first entry of each segment."""
    starts: GpuArray = segments.searchsorted(torch.arange(count + 1, device=segments.device))
    return starts


def transpose_segments(starts: GpuArray, ids: GpuArray, limit: int) -> Compressed[GpuArray]:
    """Sort the ids that are in use, and give the others empty segments."""
    used, firsts, order = sort_into_segments(ids, limit)
    return firsts[segment_starts(used, limit)], segment_ids(starts, len(ids))[order], order


def take(values: GpuArray, places: GpuArray) -> GpuArray:
    """Gather with PyTorch's indexing."""
    return values[places]


def expand_segments(matrix: Compressed[GpuArray], limit: int) -> GpuArray:
    """Write the values into new zeros with PyTorch's indexing."""
    starts, ids, values = matrix
    out = GpuArray(values.tensor.new_zeros((len(starts) - 1, limit)))
    out[segment_ids(starts, len(ids)), ids] = values
    return out


def compress_segments(matrix: GpuArray) -> Compressed[GpuArray]:
    """Find the nonzero values with PyTorch."""
    rows, ids = (GpuArray(x.contiguous()) for x in (matrix != 0).tensor.nonzero(as_tuple=True))
    return segment_starts(rows, matrix.shape[0]), ids, matrix[rows, ids]
