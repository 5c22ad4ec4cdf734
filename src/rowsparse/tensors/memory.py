"""Dense tensors and a backend's arrays, as views of each other."""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from rowsparse.arrays.types import Array
from rowsparse.backends import backend, cpu
from rowsparse.dtypes import DType, bfloat16, is_bfloat16

_HUGE_PAGE = 1 << 21
_COLLAPSE = 25  # MADV_COLLAPSE, which Python has no name for


@cache
def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def backend_for(x: torch.Tensor, name: str) -> Any:
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, but rowsparse runs on the CPU")
    return cpu if backend() is cpu else backend()


def view_of(x: torch.Tensor) -> Array:
    """The current backend's view of a dense tensor."""
    if x.dtype is torch.bfloat16:
        return x.detach().view(torch.int16).numpy().view(bfloat16())
    return x.numpy(force=True)


def tensor_of(x: Array) -> torch.Tensor:
    """A tensor that shares the array's memory, if a tensor can."""
    if not x.flags.carray and (not x.flags.writeable or min(x.strides, default=0) < 0):
        x = x.copy()
    if is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def use_huge_pages(x: torch.Tensor) -> None:
    """Ask Linux to hold a table in huge pages, in place. Random rows then miss the TLB less."""
    if sys.platform != "linux" or not x.is_cpu or x.nbytes < 2 * _HUGE_PAGE:
        return
    storage = x.untyped_storage()
    start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    for advice in (mmap.MADV_HUGEPAGE, _COLLAPSE):  # only advice: a refusal changes nothing
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), advice)
