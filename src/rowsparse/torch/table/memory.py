"""Allocates a table's weight and optimizer state, in memory or in mapped files."""

import sys
from collections.abc import Callable

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.cpu.mapping import folder_at, is_in_a_file, zeros_in_folder, zeros_on_demand
from rowsparse.backends.cpu.recycling import HUGE_PAGE, advise
from rowsparse.dtypes import DType, as_dtype
from rowsparse.torch import internals
from rowsparse.torch.table.pieces import pieces_of
from rowsparse.torch.views import backend_for, tensor_of

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # Linux's advice to use huge pages, and to move to them now


@internals.without_subclass_hooks
def folder_of(x: torch.Tensor) -> str | None:
    """Return the folder of the file that we have mapped for `x`, or None if there is none."""
    return folder_at(x.data_ptr()) if x.is_cpu and not internals.has_own_dispatch(x) else None


def new_rows(
    shape: Shape, dtype: torch.dtype, device: torch.device, folder: str | None
) -> torch.Tensor:
    """Return zeros for a table's weight, in a file if there is a `folder`."""
    with torch.inference_mode(False):
        if folder is None or device.type == "meta":
            return torch.zeros(shape, dtype=dtype, device=device)
        if device.type != "cpu":
            raise ValueError(f"a table in a folder stays on the CPU, and cannot be on {device}")
        return tensor_of(zeros_in_folder(tuple(shape), as_dtype(dtype), folder))


def copy_of(
    x: torch.Tensor,
    folder: str | None,
    convert: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
) -> torch.Tensor:
    """Return a copy of a table, in a file if there is a `folder`. It is converted in pieces."""
    x = x.detach()
    like = convert(x[:0])
    out = new_rows(x.shape, like.dtype, like.device, folder)
    for piece in () if x.is_meta else pieces_of(x.shape, x.itemsize):
        out[piece] = convert(x[piece])
    return out


def zeros_beside(weight: torch.Tensor, shape: Shape, dtype: DType) -> torch.Tensor:
    """Return zeros on the device of `weight`, and in its folder if it has one.

    If `weight` maps a file that is not ours, the zeros take memory only as they are written.
    """
    with torch.inference_mode(False):
        if folder := folder_of(weight):
            return tensor_of(zeros_in_folder(shape, dtype, folder))
        with running_on(backend_for(weight, "a parameter")):
            is_mapped = backend() is CPU and is_in_a_file(weight.data_ptr(), weight.nbytes)
            return tensor_of((zeros_on_demand if is_mapped else backend().zeros)(shape, dtype))


@internals.without_subclass_hooks
def use_huge_pages(x: torch.Tensor) -> None:
    """Ask Linux to hold a table in huge pages, in place. Random rows then miss the TLB less."""
    if sys.platform == "linux" and x.is_cpu and x.nbytes >= 2 * HUGE_PAGE:
        if is_in_a_file(x.data_ptr(), x.nbytes):  # The advice would read the whole file.
            return
        storage = x.untyped_storage()
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            advise(storage.data_ptr(), storage.nbytes(), advice)
