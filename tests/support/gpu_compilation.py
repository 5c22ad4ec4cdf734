"""Compiles kernels for an H100 without one, in a process where Triton's interpreter is off."""

import inspect
import pickle
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rowsparse.backends.gpu import index_kernels
from rowsparse.backends.gpu.kernel import Kernel


def describe(kernel, args):
    """Return an index kernel's name or a rendered one's source, its warps and dummy arguments."""
    name = kernel.function.fn.__name__
    stand_ins = tuple(x.dtype if isinstance(x, torch.Tensor) else x and 16 for x in args)
    return (
        inspect.getsource(kernel.function.fn) if name == "kernel" else name,
        kernel.options["num_warps"],
        stand_ins,
    )


def spilled_bytes(cubin, path):
    """Return the stack memory of each thread, which is where registers spill to."""
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_all(path):
    """Compile the kernels pickled at `path` with Triton's launcher, and print their number."""
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    kernels = pickle.loads(Path(path).read_bytes())
    for text, warps, args in kernels:
        kernel = getattr(index_kernels, text, None) or Kernel.from_source(text, warps)
        compiled = kernel.function.warmup(*args, grid=(1,), **kernel.options)
        sine = "tl.sin" in text  # whose argument reduction keeps an array on the stack
        assert (
            spilled_bytes(compiled.asm["cubin"], Path(path).with_suffix(".cubin")) == 0 or sine
        ), text
        assert "atomic" not in compiled.asm["ttir"]
        assert "i32" not in compiled.src.signature.values()
    print(len(kernels))
