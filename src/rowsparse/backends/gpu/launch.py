"""Runs row programs on a GPU: finds the kernel for a call, and lines up its arguments."""

import math
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from rowsparse.backends.dense import DenseArray, run_on_copies
from rowsparse.backends.gpu import host, tiling
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.gpu.kernel import Kernel
from rowsparse.backends.gpu.render import render
from rowsparse.backends.gpu.tiling import CHUNKS, GROUP, ROWS, SEGMENTS
from rowsparse.backends.protocol import KernelOperand
from rowsparse.program.program import ADDRESS, PIECE, SCALAR, Program

_FORMATS = {"f": struct.Struct("d"), "i": struct.Struct("q"), "u": struct.Struct("Q")}

_kernels: dict[Hashable, Kernel] = {}


def kernel_for(program: Program, tile: tiling.Tiling, width: int) -> tuple[Kernel, int, int]:
    """Return the kernel, the height of its tile, and how many thread blocks share a row."""
    key = program.key, tile
    if key not in _kernels:
        registers = tiling.register_limit(program)
        _kernels[key] = Kernel.from_source(render(program, tile), tile.warps, registers)
    across = max(-(-width // tile.columns), 1) if tiling.splits_columns(program) else 1
    return _kernels[key], tile.height, across


@lru_cache(maxsize=4096)
def _kernel(program: Program, mode: str, width: int, *flags: bool) -> tuple[Kernel, int, int]:
    return kernel_for(program, tiling.choose_tiling(program, mode, width, *flags), width)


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
    args = _arguments(device, program, operands)
    if args is None:
        return run_on_copies(
            partial(run, device, program, rows=rows, width=width, groups=groups),
            lambda count: GpuArray(torch.arange(count, device=device)),
            program,
            [_on_device(x, device) for x in operands],
            width,
        )

    def launch(mode: str, count: int, size: int, *arrays: torch.Tensor | None) -> None:
        """Launch over `count` groups. `size` is the rows of each group or chunk, or of all."""
        # Rows of width 1 lie together in memory up to the end of their group.
        aligned = (math.gcd(rows, size) if width == 1 else width) % tiling.VECTOR == 0
        large = rows * width >= tiling.LARGE
        one_group = mode == GROUP and count == 1 and rows > width
        kernel, height, across = _kernel(program, mode, width, large, aligned, one_group)
        work = rows if mode in (ROWS, CHUNKS) else count
        per_block = 1 if mode == GROUP else size if mode == CHUNKS else height
        blocks = -(-work // per_block) * across
        kernel.launch(device, blocks, rows, count, size, width, *arrays, *args)

    if not program.group_sums:
        return launch(ROWS, 0, rows, None)
    if groups is None or isinstance(groups, int):
        return launch(GROUP, -(-rows // (groups or 1)), groups or 1, None)
    count, starts = len(groups) - 1, _to_tensor(groups, device)
    if any(buffer.rows == PIECE for buffer in program.buffers):
        return launch(GROUP, count, 1, starts)
    size = tiling.chunk_rows(rows)
    shape = rows // size + 1, max(width, 1)
    chunk_sums = [
        torch.empty(shape, dtype=torch_type(program.code[i].dtype), device=device)
        for i in program.group_sums
    ]
    if rows >= size:
        launch(CHUNKS, count, size, starts, *chunk_sums)
    return launch(SEGMENTS, count, size, starts, *chunk_sums)


def _to_tensor(x: KernelOperand | Sequence[DenseArray], device: torch.device) -> torch.Tensor:
    """Return the tensor behind an array, which is copied to the device if it is NumPy's."""
    if type(x) is GpuArray:
        return x.tensor
    assert isinstance(x, np.ndarray)
    return host.from_host(x, device)


def _on_device(x: KernelOperand, device: torch.device) -> KernelOperand:
    """Return the operand with any NumPy array in it copied to the device."""
    if isinstance(x, tuple) and isinstance(x[0], np.ndarray):
        return GpuArray(_to_tensor(x[0], device)), x[1]
    return GpuArray(_to_tensor(x, device)) if isinstance(x, np.ndarray) else x


def _arguments(
    device: torch.device, program: Program, operands: Sequence[KernelOperand]
) -> list[torch.Tensor | int] | None:
    """Return the kernel's arguments for the buffers, or None if an array is not contiguous."""
    args: list[torch.Tensor | int] = []
    values: list[KernelOperand] = [*operands, *program.runtime_constants]
    for (dtype, kind, _), x in zip(program.buffers, values, strict=True):
        if kind == SCALAR:  # passed by its bits, so that every number is an int64
            args.extend(_FORMATS["i"].unpack(_FORMATS[dtype.kind].pack(x)))
            continue
        if kind not in (ADDRESS, PIECE):
            args.append(tensor := _to_tensor(x[0] if isinstance(x, tuple) else x, device))
            if not tensor.is_contiguous():
                return None
        if isinstance(x, tuple):
            args.append(_to_tensor(x[1], device))
    return args
