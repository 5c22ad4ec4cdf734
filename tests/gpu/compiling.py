"""Compiles kernels for an H100 without one. The process must not be one that interprets."""

import inspect
import pickle
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rowsparse.backends.gpu import launch, walks


def describe(kernel, args):
    """The name of a walk or the text of a rendered kernel, and stand-ins for its arguments."""
    name = kernel.fn.__name__
    stand_ins = tuple(x.dtype if isinstance(x, torch.Tensor) else x and 16 for x in args)
    return inspect.getsource(kernel.fn) if name == "kernel" else name, stand_ins


def compile_all(path):
    """Through Triton's own launcher, up to the launch itself. Prints how many there were."""
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    kernels = pickle.loads(Path(path).read_bytes())
    for text, args in kernels:
        kernel = getattr(walks, text, None) or launch.compile_text(text)
        compiled = kernel.warmup(*args, grid=(1,), enable_fp_fusion=False)
        assert compiled.asm["cubin"]
        assert "atomic" not in compiled.asm["ttir"]
        assert "i32" not in compiled.src.signature.values()
    print(len(kernels))
