"""Allocates a table's weight and optimizer state, in memory or in mapped files.

A table may also start out on memory that is not its own, where pending steps would show.
"""

import sys
from collections.abc import Callable

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.cpu.mapping import (
    folder_at,
    is_in_a_file,
    is_in_a_shared_file,
    release_pages,
    zeros_in_folder,
    zeros_on_demand,
)
from rowsparse.backends.cpu.recycling import HUGE_PAGE, advise
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType, as_dtype
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.aliases import unseen_readers
from rowsparse.torch.diagnosis.causes import Cause
from rowsparse.torch.table.pieces import pieces_of
from rowsparse.torch.views import backend_for, tensor_of

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # Linux's advice to use huge pages, and to move to them now
_OURS = "_rowsparse_made"  # the attribute of a storage whose memory only PyTorch can reach


def _ours(array: DenseArray) -> torch.Tensor:
    """Return a tensor on a new array, which nothing else will refer to."""
    x = tensor_of(array)
    vars(x.untyped_storage())[_OURS] = True
    return x


def claim_memory(x: torch.Tensor) -> bool:
    """Return whether the memory of `x` is its own, and not that of an array or a file.

    Only memory that PyTorch has allocated can be resized. `numpy()` ends that, so the answer is
    remembered, and has to be asked for as soon as a table gets new memory. Hooks must be off.
    """
    storage = x.untyped_storage()
    if storage.resizable():
        vars(storage)[_OURS] = True
    return _OURS in vars(storage)


def leave_source(weight: torch.Tensor, source: torch.Tensor | None) -> None:
    """Move a weight that has taken no step to a copy, if only its source shares its memory.

    That is the tensor `source`, if it is known, or the owner of borrowed memory. A file that writes
    would reach is not left, since it may be there to be trained, or too large to copy.
    """
    holders = 0
    if source is not None and source.untyped_storage() is weight.untyped_storage():
        holders = 1 if internals.base_of(source) is None else 2  # A view keeps its base alive.
    if (claim_memory(weight) and not holders) or _writes_to_a_file(weight):
        return
    if not unseen_readers([weight], holders):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().clone()
        use_huge_pages(weight)


def _writes_to_a_file(x: torch.Tensor) -> bool:
    return x.is_cpu and is_in_a_shared_file(x.data_ptr())


def borrowed_memory(weight: torch.Tensor) -> Cause | None:
    """Return a cause if the weight's memory has an owner, through which it can be read."""
    if claim_memory(weight):
        return None
    if _writes_to_a_file(weight):
        return Cause(
            "it maps a file, which can be read at any time",
            "Pass folder= to from_pretrained, which copies the rows to files of the table's own",
        )
    return Cause(
        "its memory belongs to an array or a loaded file, which can be read at any time",
        "Give it a copy: weight.data = weight.data.clone()",
    )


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
        return _ours(zeros_in_folder(tuple(shape), as_dtype(dtype), folder))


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


def fill_file(out: torch.Tensor, x: torch.Tensor) -> None:
    """Copy `x` into the new file of `out`, of which at most one piece is resident at a time."""
    x, mapped = x.detach(), out.view(-1).view(torch.uint8).numpy()
    for piece in pieces_of(x.shape, x.itemsize):
        out[piece] = x[piece]
        release_pages(mapped)


def zeros_beside(weight: torch.Tensor, shape: Shape, dtype: DType) -> torch.Tensor:
    """Return zeros on the device of `weight`, and in its folder if it has one.

    If `weight` maps a file that is not ours, the zeros take memory only as they are written.
    """
    with torch.inference_mode(False):
        if folder := folder_of(weight):
            return _ours(zeros_in_folder(shape, dtype, folder))
        with running_on(backend_for(weight, "a parameter")):
            is_mapped = backend() is CPU and is_in_a_file(weight.data_ptr(), weight.nbytes)
            return _ours((zeros_on_demand if is_mapped else backend().zeros)(shape, dtype))


@internals.without_subclass_hooks
def use_huge_pages(x: torch.Tensor) -> None:
    """Ask Linux to hold a table in huge pages, in place. Random rows then miss the TLB less."""
    if sys.platform == "linux" and x.is_cpu and x.nbytes >= 2 * HUGE_PAGE:
        if is_in_a_file(x.data_ptr(), x.nbytes):  # The advice would read the whole file.
            return
        storage = x.untyped_storage()
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            advise(storage.data_ptr(), storage.nbytes(), advice)
