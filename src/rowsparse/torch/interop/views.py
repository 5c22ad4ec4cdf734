"""Dense tensors and a backend's arrays, as views of each other."""

import mmap
import sys
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from rowsparse.arrays.base import Array
from rowsparse.backends import CPU, asked_for, backend, triton_on
from rowsparse.backends.cpu.recycling import HUGE_PAGE, advise
from rowsparse.backends.gpu.conversions import from_numpy, to_numpy

_COLLAPSE = 25  # MADV_COLLAPSE, which Python has no name for


def backend_for(x: torch.Tensor, name: str) -> Any:
    """Once a call is on a GPU, it takes only single values from elsewhere."""
    dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x)[1] is not None  # type: ignore[no-untyped-call]
    if dual or torch._C._get_tracing_state():
        raise RuntimeError(
            "torch.jit.trace and forward-mode autograd cannot follow rowsparse's kernels"
        )
    current = backend()
    if current is not CPU and current.device.type != "cpu":
        if x.device != current.device and (x.ndim or x.requires_grad):
            raise current.mixed(name, x.device)
        return current
    if x.is_cpu:
        return triton_on("cpu") if asked_for() == "triton" else current
    if not x.is_cuda:
        raise ValueError(f"{name} is on {x.device}, but rowsparse runs on the CPU and on CUDA")
    if asked_for() == "numba":
        raise ValueError(f'{name} is on {x.device}, but the backend "numba" is for the CPU')
    return triton_on(x.device)


def view_of(x: torch.Tensor) -> Array:
    """The current backend's view of a dense tensor."""
    return to_numpy(x) if backend() is CPU else backend().view_of(x)


def can_share_memory(x: Array) -> bool:
    """Whether `tensor_of` needs no copy."""
    flags = x.flags
    return (
        flags.carray
        or not isinstance(x, np.ndarray)
        or (flags.writeable and min(x.strides, default=0) >= 0)
    )


def tensor_of(x: Array) -> torch.Tensor:
    """A tensor that shares the array's memory, if a tensor can."""
    if not isinstance(x, np.ndarray):
        return x.tensor.detach()
    return from_numpy(x if can_share_memory(x) else x.copy())


def use_huge_pages(x: torch.Tensor) -> None:
    """Ask Linux to hold a table in huge pages, in place. Random rows then miss the TLB less."""
    if sys.platform == "linux" and x.is_cpu and x.nbytes >= 2 * HUGE_PAGE:
        storage = x.untyped_storage()
        for advice in (mmap.MADV_HUGEPAGE, _COLLAPSE):
            advise(storage.data_ptr(), storage.nbytes(), advice)
