"""Allocates the arrays that have a row for each of a table's: its weight and optimizer state."""

import sys

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.cpu.mapping import is_in_a_file, zeros_on_demand
from rowsparse.backends.cpu.recycling import HUGE_PAGE, advise
from rowsparse.dtypes import DType
from rowsparse.torch import internals
from rowsparse.torch.views import backend_for, tensor_of

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # Linux's advice to use huge pages, and to move to them now


def zeros_beside(weight: torch.Tensor, shape: Shape, dtype: DType) -> torch.Tensor:
    """Return zeros on the device of `weight`. If that maps a file, they take memory on demand."""
    with running_on(backend_for(weight, "a parameter")), torch.inference_mode(False):
        is_mapped = backend() is CPU and is_in_a_file(weight.data_ptr(), weight.nbytes)
        return tensor_of((zeros_on_demand if is_mapped else backend().zeros)(shape, dtype))


@internals.without_subclass_hooks
def use_huge_pages(x: torch.Tensor) -> None:
    """Ask Linux to hold a table in huge pages, in place. Random rows then miss the TLB less."""
    if sys.platform == "linux" and x.is_cpu and x.nbytes >= 2 * HUGE_PAGE:
        if is_in_a_file(x.data_ptr(), x.nbytes):  # which this would read whole
            return
        storage = x.untyped_storage()
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            advise(storage.data_ptr(), storage.nbytes(), advice)
