"""Runs row programs on a GPU: finds the kernel for a call, and lines up its arguments."""

import math
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rowsparse.backends.dense import run_on_copies
from rowsparse.backends.gpu import host, tiling
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.gpu.kernel import Kernel
from rowsparse.backends.gpu.render import render
from rowsparse.backends.gpu.tiling import CHUNKS, GROUP, ROWS, SEGMENTS
from rowsparse.program.program import ADDRESS, PIECE, SCALAR, WITH_INDEX, Program

_FORMATS = {"f": struct.Struct("d"), "i": struct.Struct("q"), "u": struct.Struct("Q")}

_kernels: dict[Hashable, Kernel] = {}


@lru_cache(maxsize=4096)
def _kernel(program: Program, mode: str, width: int, *flags: bool) -> tuple[Kernel, int, int]:
    """Return the kernel, the height of its tile, and how many thread blocks share a row."""
    tile = tiling.choose_tiling(program, mode, width, *flags)
    key = program.text, tile
    if key not in _kernels:
        _kernels[key] = Kernel.from_source(render(program, tile), tile.warps)
    across = max(-(-width // tile.columns), 1) if tiling.splits_columns(program) else 1
    return _kernels[key], tile.height, across


def run(
    device: torch.device,
    program: Program,
    operands: Sequence[Any],
    rows: int,
    width: int,
    groups: Any = None,
) -> None:
    """As `backends.cpu.run`. Small constants may be NumPy arrays."""
    host.fetch_waiting()
    args = _arguments(device, program, operands)
    if args is None:
        return run_on_copies(
            lambda *call: run(device, *call),
            lambda count: GpuArray(torch.arange(count, device=device)),
            program,
            [_resident(x, device) for x in operands],
            *(rows, width, groups),
        )

    def launch(mode: str, count: int, size: int, starts: Any, *scratch: torch.Tensor) -> None:
        # Rows of width 1 lie together up to the end of their group.
        aligned = (math.gcd(rows, size) if width == 1 else width) % tiling.VECTOR == 0
        large, one_group = rows * width >= tiling.LARGE, mode == GROUP and count == 1
        kernel, height, across = _kernel(program, mode, width, large, aligned, one_group)
        if mode == GROUP:
            tasks = count
        else:
            tasks = -(
                -(count if mode == SEGMENTS else rows) // (size if mode == CHUNKS else height)
            )
        kernel.launch(device, tasks * across, rows, count, size, width, starts, *scratch, *args)

    if not program.group_sums:
        return launch(ROWS, 0, rows, None)
    if not isinstance(groups, GpuArray):
        return launch(GROUP, -(-rows // (groups or 1)), groups or 1, None)
    if any(buffer.rows == PIECE for buffer in program.buffers):
        return launch(GROUP, len(groups) - 1, 1, groups.tensor)
    size = tiling.chunk_rows(rows)
    shape = rows // size + 1, max(width, 1)
    scratch = [
        torch.empty(shape, dtype=torch_type(program.code[i].dtype), device=device)
        for i in program.group_sums
    ]
    if rows >= size:
        launch(CHUNKS, len(groups) - 1, size, groups.tensor, *scratch)
    return launch(SEGMENTS, len(groups) - 1, size, groups.tensor, *scratch)


def _resident(x: Any, device: torch.device) -> Any:
    if isinstance(x, tuple):
        return _resident(x[0], device), x[1]
    return GpuArray(host.from_host(x, device)) if isinstance(x, np.ndarray) else x


def _arguments(device: torch.device, program: Program, operands: Sequence[Any]) -> list[Any] | None:
    """None if an array is not contiguous."""
    args: list[Any] = []
    values: list[Any] = [*operands, *program.runtime_constants]
    for (dtype, kind, _), x in zip(program.buffers, values, strict=True):
        if kind == SCALAR:
            args.extend(_FORMATS["i"].unpack(_FORMATS[dtype.kind].pack(x)))
            continue
        x, index = x if kind in WITH_INDEX else (x, None)
        if kind not in (ADDRESS, PIECE):
            tensor = x.tensor if type(x) is GpuArray else host.from_host(x, device)
            if not tensor.is_contiguous():
                return None
            args.append(tensor)
        if index is not None:
            args.append(index.tensor)
    return args
