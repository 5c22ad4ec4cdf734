"""Compiles Triton kernels and queues them on a device's current stream."""

import hashlib
import linecache
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton

from rowsparse.backends.gpu import functions
from rowsparse.backends.gpu.tiling import ALIGNMENT


def _current_stream(device_index: int) -> int:
    """Return the handle of the stream that PyTorch is using on a device."""
    return triton.runtime.driver.active.get_current_stream(device_index)


class Kernel:
    """A Triton function whose arguments are tensors, None, and integers annotated `tl.int64`.

    Triton's own launcher works out at every call which compiled variant the arguments need, which
    takes longer than most of our kernels run. Here integers never select a variant, so the types
    and alignment of the tensors are enough to find it.
    """

    def __init__(self, function: Callable[..., None], warps: int = 4, registers: int | None = None):
        self.function = triton.jit(function, do_not_specialize=list(function.__annotations__))
        # Without fused multiply-adds, a formula rounds as it does on the CPU.
        self.options: dict[str, Any] = {"num_warps": warps, "enable_fp_fusion": False}
        if not torch.version.hip:  # Triton's backend for ROCm refuses this option.
            self.options["maxnreg"] = registers
        self._variants: dict[Hashable, Any] = {}

    @classmethod
    def from_source(cls, source: str, warps: int, registers: int | None) -> "Kernel":
        """Return the kernel for the text of a function that is called `kernel`."""
        name = f"rowsparse_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        # Triton reads a function's source back by its file name.
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        names = dict(vars(functions))
        exec(compile(source, name, "exec", dont_inherit=True), names)
        return cls(names["kernel"], warps, registers)

    def launch(self, device: torch.device, blocks: int, *args: torch.Tensor | int | None) -> None:
        """Queue `blocks` thread blocks of the kernel, without waiting for them."""
        if not blocks:
            return
        index = device.index
        if index is None:
            return self._interpret(blocks, args)
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self.launch(device, blocks, *args)
        words: list[int | None] = []
        signature: list[Hashable] = [index]
        for x in args:
            if x is None or isinstance(x, int):
                words.append(x)
                signature.append(x is None)
            else:
                words.append(address := x.data_ptr())
                signature.append((x.dtype, x.get_device(), address % ALIGNMENT == 0))
        compiled = self._variants.get(key := tuple(signature))
        if compiled is None:
            self._variants[key] = self.function[blocks,](*args, **self.options)
        else:
            stream, hooks = _current_stream(index), (None, None, None)
            compiled.run(
                blocks, 1, 1, stream, compiled.function, compiled.packed_metadata, *hooks, *words
            )

    def _interpret(self, blocks: int, args: tuple[torch.Tensor | int | None, ...]) -> None:
        if isinstance(self.function, triton.JITFunction):
            raise RuntimeError(
                "Triton runs on the CPU only if TRITON_INTERPRET=1 is set before it is imported; "
                "move the arrays to a GPU, or leave the choice of backend to their device"
            )
        with np.errstate(all="ignore"):
            self.function[blocks,](*args)
