"""Runs row programs: picks a tile, compiles the rendered kernel and lines up its arguments."""

import hashlib
import linecache
import math
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton

from rowsparse.backends.dense import run_on_copies
from rowsparse.backends.gpu import host, primitives
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.render import CHUNKS, GROUP, ROWS, RUNS, Shape, render, splits_columns
from rowsparse.backends.torch_views import torch_type
from rowsparse.program.program import ADDRESS, GROUP_SUMS, PIECE, SCALAR, WITH_INDEX, Program

_TILE = 1024  # elements: eight for each thread
_MOST_RUNS = 128  # groups side by side, which all wait for the longest
_BLOCK = 1 << 14  # elements in a group that the caller leaves to us
_FORMATS = {"f": struct.Struct("d"), "i": struct.Struct("q"), "u": struct.Struct("Q")}

_kernels: dict[Hashable, Any] = {}


def block_rows(width: int) -> int:
    return max(_BLOCK // max(width, 1), 128)


def compile_text(text: str) -> Any:
    """Triton's kernel for rendered text. Triton reads it back by file name, and caches the code."""
    name = f"rowsparse_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    names = dict(vars(primitives))
    exec(compile(text, name, "exec", dont_inherit=True), names)
    numbers = [arg for arg in names["kernel"].__annotations__ if arg != "width"]
    return triton.jit(names["kernel"], do_not_specialize=numbers)


@lru_cache(maxsize=4096)
def _kernel(program: Program, mode: str, width: int) -> tuple[Any, int, int]:
    """The kernel, the height of its tile, and how many instances share a row."""
    columns = min(triton.next_power_of_2(max(width, 1)), _TILE)
    height = min(_TILE // columns, _TILE if mode in (ROWS, GROUP) else _MOST_RUNS)
    shape = Shape(mode, height, columns, width if width <= _TILE else None)
    key = program.text, shape
    if key not in _kernels:
        _kernels[key] = compile_text(render(program, shape))
    return _kernels[key], height, max(-(-width // columns), 1) if splits_columns(program) else 1


def start(kernel: Any, device: torch.device, instances: int, *args: Any) -> None:
    """Queue a kernel on the device's current stream."""
    if not instances:
        return
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[instances,](*args, enable_fp_fusion=False)
    elif isinstance(kernel, triton.JITFunction):
        raise RuntimeError(
            "Triton runs on the CPU only if TRITON_INTERPRET=1 is set before it is imported; "
            "move the arrays to a GPU, or leave the choice of backend to their device"
        )
    else:
        with np.errstate(all="ignore"):
            kernel[instances,](*args)


def run(
    device: torch.device,
    program: Program,
    operands: Sequence[Any],
    rows: int,
    width: int,
    groups: Any = None,
) -> None:
    """As `backends.cpu.run`. Small constants may be NumPy arrays."""
    host.settle()
    args = _arguments(device, program, operands)
    if args is None:
        return run_on_copies(
            lambda *call: run(device, *call),
            lambda count: GpuArray(torch.arange(count, device=device)),
            program,
            [_resident(x, device) for x in operands],
            *(rows, width, groups),
        )

    def launch(mode: str, count: int, size: int, *arrays: Any) -> None:
        kernel, height, across = _kernel(program, mode, width)
        tasks = -(-(count if mode == RUNS else rows) // (height if mode in (ROWS, RUNS) else size))
        tasks = count if mode == GROUP else tasks
        start(kernel, device, tasks * across, rows, count, size, width, *arrays, *args)

    sums = [step for step in program.code if step.op in GROUP_SUMS]
    if not sums:
        return launch(ROWS, 0, 1, None)
    if not isinstance(groups, GpuArray):
        return launch(GROUP, -(-rows // (groups or 1)), groups or 1, None)
    if any(buffer.rows == PIECE for buffer in program.buffers):
        return launch(GROUP, len(groups) - 1, 1, groups.tensor)
    # With chunks of this size, no thread takes more than about sqrt(rows) steps for a long group.
    size = max(math.isqrt(rows) // 4, 32)
    scratch = [
        torch.empty((rows // size + 1, max(width, 1)), dtype=torch_type(step.dtype), device=device)
        for step in sums
    ]
    if rows >= size:
        launch(CHUNKS, len(groups) - 1, size, groups.tensor, *scratch)
    return launch(RUNS, len(groups) - 1, size, groups.tensor, *scratch)


def _resident(x: Any, device: torch.device) -> Any:
    if isinstance(x, tuple):
        return _resident(x[0], device), x[1]
    return GpuArray(host.upload(x, device)) if isinstance(x, np.ndarray) else x


def _arguments(device: torch.device, program: Program, operands: Sequence[Any]) -> list[Any] | None:
    """None if an array is not contiguous."""
    args: list[Any] = []
    for (dtype, kind, _), x in zip(program.buffers, [*operands, *program.settings], strict=True):
        if kind == SCALAR:
            args.extend(_FORMATS["i"].unpack(_FORMATS[dtype.kind].pack(x)))
            continue
        array, *index = _resident(x, device) if kind in WITH_INDEX else [_resident(x, device)]
        if kind not in (ADDRESS, PIECE):
            if not array.tensor.is_contiguous():
                return None
            args.append(array.tensor)
        args.extend(k.tensor for k in index)
    return args
