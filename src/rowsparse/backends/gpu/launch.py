"""Runs row programs on a GPU: finds the kernel for a call, and lines up its arguments."""

import math
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from rowsparse.backends.dense import DenseArray, run_on_copies
from rowsparse.backends.gpu import host, tiling
from rowsparse.backends.gpu.array import GpuArray, ShortSegments
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.gpu.kernel import Kernel
from rowsparse.backends.gpu.render import render
from rowsparse.backends.gpu.tiling import CHUNKS, GROUP, ROWS, SEGMENTS
from rowsparse.backends.protocol import KernelOperand
from rowsparse.program.program import ADDRESS, PIECE, SCALAR, Program

_FORMATS = {"f": struct.Struct("d"), "i": struct.Struct("q"), "u": struct.Struct("Q")}

_kernels: dict[Hashable, Kernel] = {}


@lru_cache(maxsize=4096)
def kernel_for(program: Program, mode: str, width: int, *flags: bool) -> tuple[Kernel, int, int]:
    """Return the kernel, the height of its tile, and how many thread blocks share a row.

    The arguments are those of `tiling.choose_tiling`.
    """
    tile = tiling.choose_tiling(program, mode, width, *flags)
    key = program.key, tile
    if key not in _kernels:
        registers = tiling.register_limit(program)
        _kernels[key] = Kernel.from_source(render(program, tile), tile.warps, registers)
    across = max(-(-width // tile.columns), 1) if tiling.splits_columns(program) else 1
    return _kernels[key], tile.height, across


def run(
    device: torch.device,
    program: Program,
    operands: Sequence[KernelOperand],
    rows: int,
    width: int,
    groups: int | DenseArray | None = None,
) -> None:
    """Queue `program` on `device`, as `Backend.run` describes. Small operands may be NumPy's."""
    host.fetch_waiting()
    uploads: list[torch.Tensor] = []  # which must stay alive until the launch
    found = _words(device, program, operands, width, uploads)
    if found is None:
        return run_on_copies(
            partial(run, device, program, rows=rows, width=width, groups=groups),
            lambda count: GpuArray(torch.arange(count, device=device)),
            program,
            [_on_device(x, device) for x in operands],
            width,
        )
    words, aligned_arrays = found

    def launch(mode: str, count: int, size: int, *addresses: int) -> None:
        """Launch over `count` groups. `size` is the rows of each group or chunk, or of all."""
        # Rows of width 1 lie together in memory up to the end of their group.
        aligned = (math.gcd(rows, size) if width == 1 else width) % tiling.VECTOR == 0
        large = rows * width >= tiling.LARGE
        is_tall = mode == GROUP and count == 1 and rows > max(width, tiling.TALL)
        flags = large, aligned, aligned_arrays, is_tall, False
        kernel, height, across = kernel_for(program, mode, width, *flags)
        work = rows if mode in (ROWS, CHUNKS) else count
        per_block = 1 if mode == GROUP else size if mode == CHUNKS else height
        size = size.bit_length() - 1 if mode in (CHUNKS, SEGMENTS) else size
        blocks = -(-work // per_block) * across
        kernel.launch(device, blocks, rows, count, size, width, *addresses, *words)

    if not program.group_sums:
        return launch(ROWS, 0, rows, 0)
    if groups is None or isinstance(groups, int):
        return launch(GROUP, -(-rows // (groups or 1)), groups or 1, 0)
    count, starts = len(groups) - 1, _tensor_for(groups, device, uploads).data_ptr()
    if any(buffer.rows == PIECE for buffer in program.buffers):
        return launch(GROUP, count, 1, starts)
    size = tiling.chunk_rows(rows)
    if not count or (groups.longest if isinstance(groups, ShortSegments) else rows) < size:
        return launch(SEGMENTS, count, size, starts, *[0] * len(program.group_sums))
    shape = rows // size + 1, max(width, 1)
    chunk_sums = [
        torch.empty(shape, dtype=torch_type(program.code[i].dtype), device=device)
        for i in program.group_sums
    ]
    for mode in (CHUNKS, SEGMENTS):
        launch(mode, count, size, starts, *map(torch.Tensor.data_ptr, chunk_sums))


def _tensor_for(x: Any, device: torch.device, uploads: list[torch.Tensor]) -> torch.Tensor:
    """Return the tensor behind an array. One of NumPy's is uploaded, and added to `uploads`."""
    if isinstance(x, GpuArray):
        return x.tensor
    uploads.append(host.from_host(x, device))
    return uploads[-1]


def _on_device(x: KernelOperand, device: torch.device) -> KernelOperand:
    """Return the operand with any NumPy array in it copied to the device."""
    if isinstance(x, tuple) and isinstance(x[0], np.ndarray):
        return GpuArray(host.from_host(x[0], device)), x[1]
    return GpuArray(host.from_host(x, device)) if isinstance(x, np.ndarray) else x


def _words(
    device: torch.device,
    program: Program,
    operands: Sequence[Any],
    width: int,
    uploads: list[torch.Tensor],
) -> tuple[list[int], bool] | None:
    """Return the kernel's arguments for the buffers, and `Tiling.aligned_arrays` for those.

    The result is None if an array is not contiguous.
    """
    words: list[int] = []
    address_bits = 0  # those that are set in the address of any wide array
    values = [*operands, *program.runtime_constants]
    for (dtype, kind, wide), x in zip(program.buffers, values, strict=True):
        if kind == SCALAR:  # passed by its bits, so that every number is an int64
            words += _FORMATS["i"].unpack(_FORMATS[dtype.kind].pack(x))
            continue
        array, index = x if type(x) is tuple else (x, None)
        if kind == ADDRESS and wide:
            address_bits |= width * dtype.itemsize if array else 1
            for source in array:
                address_bits |= source if type(source) is int else source.tensor.data_ptr()
        elif kind not in (ADDRESS, PIECE):
            if not (tensor := _tensor_for(array, device, uploads)).is_contiguous():
                return None
            words.append(tensor.data_ptr())
            address_bits |= words[-1] * wide
        if index is not None:
            words.append(_tensor_for(index, device, uploads).data_ptr())
    return words, address_bits % tiling.ALIGNMENT == 0
