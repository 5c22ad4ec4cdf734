"""Compiles kernels for an H100 without one, in a process where Triton's interpreter is off."""

import inspect
import pickle
import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rowsparse.backends.gpu import index_kernels
from rowsparse.backends.gpu.kernel import Kernel

STREAM = 7


def describe(kernel):
    """Return an index kernel's name or a rendered one's source, and its limits."""
    name = kernel.function.fn.__name__
    return (
        inspect.getsource(kernel.function.fn) if name == "kernel" else name,
        (kernel.options["num_warps"], kernel.options["maxnreg"]),
    )


def spilled_bytes(cubin, path):
    """Return the stack memory of each thread, which is where registers spill to."""
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def pretend_to_have_an_h100():
    """Give Triton a driver that compiles for sm_90, and return the list of launches it is given."""
    launches = []
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        load_binary=lambda *args: ("module", "function", 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *args: launches.append(args),
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device, torch.cuda.device = lambda: 0, nullcontext
    return launches


def compile_all(path, must_not_spill):
    """Compile the kernels that are described in the pickle at `path`, and print their number."""
    pretend_to_have_an_h100()
    kernels = pickle.loads(Path(path).read_bytes())
    for text, limits in kernels:
        kernel = getattr(index_kernels, text, None) or Kernel.from_source(text, *limits)
        compiled = kernel.compile()
        if must_not_spill:
            assert not spilled_bytes(compiled.asm["cubin"], Path(path).with_suffix(".cubin")), text
        assert "atomic" not in compiled.asm["ttir"]
        assert set(compiled.src.signature.values()) <= {"i64", "*i64", "*i32"}
        assert not any(compiled.src.attrs.values())  # Nothing is assumed of any argument.
    print(len(kernels))


def compare_launches():
    """Check that our launch of a kernel gives the driver what Triton's own launch does."""
    launches, x = pretend_to_have_an_h100(), torch.zeros(8, dtype=torch.int64)
    kernel = index_kernels.search
    for ids, size in ((x, 2**40), (x[1:], 1), (x, 16)):
        args = 3, ids, x, size, 0, x, x, x, x
        kernel.function[5,](*args, **kernel.options)
        kernel.launch(torch.device("cuda:0"), 5, *args)
    for by_triton, direct in zip(launches[::2], launches[1::2], strict=True):
        assert all(isinstance(by_triton[k], torch.Tensor) for k in (-1, -2))
        words = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in by_triton[9:]]
        assert direct == (*by_triton[:6], None, None, None, *words)
    print(len(launches))
