"""Converts between dense tensors and a backend's arrays without a copy, and picks the backend."""

from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad

from rowsparse.backends import CPU, CurrentBackend, backend, requested_backend, triton_on
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.gpu.conversions import from_numpy, to_numpy
from rowsparse.backends.protocol import Source
from rowsparse.dtypes import as_dtype
from rowsparse.torch import internals

FLOAT_TYPES = {
    kind: as_dtype(kind) for kind in (torch.float32, torch.float64, torch.float16, torch.bfloat16)
}


def backend_for(x: torch.Tensor, name: str) -> CurrentBackend:
    """Return the backend that a call has to run on in order to take `x` as the argument `name`.

    A call that is already on a GPU stays there. From another device it takes only scalars that
    need no gradient.

    Raises:
        RuntimeError: If `torch.jit.trace` or forward-mode autograd is following `x`.
        ValueError: If the device of `x` is not supported, or does not fit the call's backend.
    """
    dual = internals.in_forward_mode() and forward_ad.unpack_dual(x)[1] is not None  # type: ignore[no-untyped-call]
    if dual or internals.jit_is_tracing():
        raise RuntimeError(
            "torch.jit.trace and forward-mode autograd cannot follow rowsparse's kernels"
        )
    current = backend()
    if current is not CPU and current.device.type != "cpu":
        if x.device != current.device and (x.ndim or x.requires_grad):
            raise mixed_devices(name, x.device)
        return current
    if x.is_cpu:
        return triton_on("cpu") if requested_backend() == "triton" else current
    if not x.is_cuda:
        raise ValueError(
            f"{name} is on {x.device}, but rowsparse runs on the CPU and on CUDA. Call "
            '.to("cpu"), or if a trainer chose the device, pass accelerator="cpu" to Lightning\'s '
            "Trainer or use_cpu=True to Transformers' TrainingArguments"
        )
    if requested_backend() == "numba":
        raise ValueError(f'{name} is on {x.device}, but the backend "numba" is for the CPU')
    return triton_on(x.device)


def current_device() -> torch.device:
    """Return the device that the running call has its arrays on."""
    return torch.device("cpu") if backend() is CPU else cast(torch.device, backend().device)


def current_stream() -> Any:
    """Return the CUDA stream that the running call queues its kernels on, or None on the CPU."""
    index = None if backend() is CPU else current_device().index
    return None if index is None else torch.cuda.current_stream(index)


# Every backend but the CPU's is a `Gpu`, whose methods for tensors the protocol does not declare.


def mixed_devices(name: str, device: torch.device | str) -> ValueError:
    """Return the error for an argument that is on `device` in a call that runs on a GPU."""
    return backend().mixed_devices(name, device)  # type: ignore[attr-defined]


def view_of(x: torch.Tensor) -> DenseArray:
    """Return the current backend's view of a dense tensor, or a copy if it is on another device."""
    return to_numpy(x) if backend() is CPU else backend().view_of(x)  # type: ignore[attr-defined]


def source_of(x: torch.Tensor) -> Source:
    """Return the address of a dense tensor, or else a view. The caller must keep `x` alive."""
    if backend() is CPU and x.is_contiguous() and not x.is_neg() and (address := x.data_ptr()):
        return address
    if x.numel() and not x.data_ptr():
        raise ValueError("a tensor's memory has been freed, as by resizing its storage to 0")
    return view_of(x)


# Gives a view of a table without applying its pending steps, for code that has caught up its rows.
unhooked_view_of = internals.without_subclass_hooks(view_of)


@internals.without_subclass_hooks
def unhooked_views_of(tensors: list[torch.Tensor]) -> list[DenseArray]:
    """Return `unhooked_view_of` each tensor, at the cost of turning the hooks off only once."""
    return list(map(to_numpy if backend() is CPU else view_of, tensors))


def can_share_memory(x: DenseArray) -> bool:
    """Return whether a tensor can view `x`. Tensors are writable and have no negative strides."""
    return not isinstance(x, np.ndarray) or (x.flags.writeable and min(x.strides, default=0) >= 0)


def tensor_of(x: DenseArray) -> torch.Tensor:
    """Return a tensor that shares the memory of `x`, or a copy if `can_share_memory` is false."""
    if type(x) is np.ndarray and x.itemsize != 2 and x.flags.carray:  # the usual case, quickly
        try:
            return torch.from_numpy(x)
        except ValueError:  # A contiguous array may have a negative stride on an axis of size 1.
            return from_numpy(x.copy())
    if not isinstance(x, np.ndarray):
        return x.tensor.detach()  # type: ignore[attr-defined]
    return from_numpy(x if can_share_memory(x) else x.copy())
