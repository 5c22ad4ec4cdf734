"""Compiles Triton kernels and queues them on a device's current stream."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

from rowsparse.backends.gpu import functions


class Kernel:
    """A Triton function whose arguments are all annotated, as `tl.int64` or as pointers.

    Triton's own launcher works out at every call which compiled variant the arguments need, which
    takes longer than most of our kernels run. Here no argument selects a variant, so a kernel is
    compiled once for each device, and nothing about one call's arrays is assumed of the next's.
    """

    def __init__(self, function: Callable[..., None], warps: int = 4, registers: int | None = None):
        self.function = triton.jit(function, do_not_specialize=list(function.__annotations__))
        # Without fused multiply-adds, a formula rounds as it does on the CPU.
        self.options: dict[str, Any] = {"num_warps": warps, "enable_fp_fusion": False}
        if not torch.version.hip:  # Triton's backend for ROCm refuses this option.
            self.options["maxnreg"] = registers
        self._loaded: dict[int, tuple[Any, ...]] = {}  # what `load` returns, by the device's index

    @classmethod
    def from_source(cls, source: str, warps: int, registers: int | None) -> "Kernel":
        """Return the kernel for the text of a function that is called `kernel`."""
        name = f"rowsparse_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        # Triton reads a function's source back by its file name.
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        names = dict(vars(functions))
        exec(compile(source, name, "exec", dont_inherit=True), names)
        return cls(names["kernel"], warps, registers)

    def compile(self) -> Any:
        """Return Triton's compiled kernel for the current device."""
        zeros = [0] * len(self.function.arg_names)
        return self.function.warmup(*zeros, grid=(1,), **self.options)

    def load(self, index: int) -> tuple[Any, ...]:
        """Compile the kernel for the device with this index, and load it there.

        Returns:
            Triton's launcher, the function that gives a device's current stream, and the handle and
            the metadata that the launcher takes.
        """
        if index not in self._loaded:
            with torch.cuda.device(index):
                compiled = self.compile()
                run, stream_of = compiled.run, triton.runtime.driver.active.get_current_stream
                self._loaded[index] = run, stream_of, compiled.function, compiled.packed_metadata
        return self._loaded[index]

    def launch(self, device: torch.device, blocks: int, *args: torch.Tensor | int) -> None:
        """Queue `blocks` thread blocks of the kernel, without waiting for them."""
        if not blocks:
            return
        index = device.index
        if index is None:
            return self._interpret(blocks, args)
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self.launch(device, blocks, *args)
        run, stream_of, handle, metadata = self._loaded.get(index) or self.load(index)
        words = [x if isinstance(x, int) else x.data_ptr() for x in args]
        run(blocks, 1, 1, stream_of(index), handle, metadata, None, None, None, *words)

    def _interpret(self, blocks: int, args: tuple[torch.Tensor | int, ...]) -> None:
        if isinstance(self.function, triton.JITFunction):
            raise RuntimeError(
                "Triton runs on the CPU only if TRITON_INTERPRET=1 is set before it is imported; "
                "move the arrays to a GPU, or leave the choice of backend to their device"
            )
        with np.errstate(all="ignore"):
            self.function[blocks,](*args)
