"""The Triton backend's implementation of `rowsparse.backends.protocol.Backend`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from rowsparse.backends.dense import DenseArray, Device, cut_into_pieces
from rowsparse.backends.gpu import bags, batch, entries, host, index, launch, layouts, tiling
from rowsparse.backends.gpu.array import GpuArray, ShortSegments
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.protocol import Backend, KernelOperand
from rowsparse.dtypes import DType
from rowsparse.program.program import Program

T = TypeVar("T")


class Gpu:
    """The backend of one device, which is the CPU when Triton's interpreter is used.

    `Backend` specifies the methods, except for `view_of` and `mixed`, which only this backend has.
    A flag is an array of counts on the device, and is set if their sum is not zero.
    """

    def __init__(self, device: torch.device):
        self.device = device
        self.block_rows = tiling.block_rows
        self.collect_bags = bags.collect_bags
        self.sort_into_segments = index.sort_into_segments
        self.queue_sort = index.queue_sort
        self.segment_ids = index.segment_ids
        self.together = batch.together
        self.places_of_rows = index.places_of_rows
        self.compact = index.compact
        self.find = index.find
        self.merge = index.merge
        self.merge_rows = index.merge_rows
        self.filter_segments = entries.filter_segments
        self.find_entries = entries.find_entries
        self.join_segments = entries.join_segments
        self.slice_segments = entries.slice_segments
        self.sort_within_segments = entries.sort_within_segments
        self.compress_segments = layouts.compress_segments
        self.expand_segments = layouts.expand_segments
        self.segment_starts = layouts.segment_starts
        self.take = layouts.take
        self.transpose_segments = layouts.transpose_segments
        self.concatenate = entries.concatenate
        self.outdated = index.outdated
        self.outside = index.outside
        self.descents = index.descents
        self.deferred_checks = host.deferred_checks

    def view_of(self, x: torch.Tensor) -> GpuArray:
        """Return a tensor as an array, copied only if it is on another device or lazily negated."""
        x = torch.Tensor.detach(x)  # A table's own `detach` would apply all its pending steps.
        if x.is_neg() or x.device != self.device:
            x = x.resolve_neg().to(self.device, non_blocking=True)
        return GpuArray(x)

    def from_host(self, x: np.ndarray) -> GpuArray:
        return GpuArray(host.from_host(x, self.device))

    def as_native(self, x: DenseArray, name: str) -> GpuArray:
        """Return `x` as an array on this device, to which only single values are copied."""
        here = x.device == self.device if isinstance(x, GpuArray) else self.device.type == "cpu"
        if not here and x.size > 1:
            raise self.mixed_devices(name, x.device)
        if isinstance(x, GpuArray):
            return x if here else self.view_of(x.tensor)
        return self.from_host(np.asarray(x))

    def mixed_devices(self, name: str, device: Device | str) -> ValueError:
        """Return the error to raise when the operand `name` is on `device` and not on this one."""
        return ValueError(
            f"{name} is on {device}, but another operand is on {self.device}; "
            "move tensors to one device with .to(), and build sparse arrays from such tensors"
        )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        return GpuArray(torch.empty(shape, dtype=torch_type(dtype), device=self.device))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        return GpuArray(torch.zeros(shape, dtype=torch_type(dtype), device=self.device))

    def arange(self, count: int) -> GpuArray:
        return GpuArray(torch.arange(count, device=self.device))

    def run(
        self,
        program: Program,
        operands: Sequence[KernelOperand],
        rows: int,
        width: int,
        groups: int | GpuArray | None = None,
    ) -> None:
        launch.run(self.device, program, operands, rows, width, groups)

    def compiled(self, program: Program, width: int) -> batch.CompiledProgram:
        return batch.compiled(self.device, program, width)

    def address(self, x: GpuArray) -> int:
        return x.tensor.data_ptr()

    def pieces(self, arrays: Sequence[DenseArray]) -> tuple[KernelOperand, GpuArray, GpuArray, int]:
        sources = [self.as_native(x, "an array").contiguous() for x in arrays]
        tensors = [x.tensor for x in sources]
        sizes = [*map(torch.Tensor.numel, tensors)]
        most, addresses = tiling.block_rows(sum(sizes), 1), [*map(torch.Tensor.data_ptr, tensors)]
        parts = cut_into_pieces(addresses, sizes, tensors[0].itemsize, most)
        joined = host.from_host(np.concatenate(parts), self.device)
        places, starts, firsts = joined.split_with_sizes(list(map(len, parts)))
        of_arrays = ShortSegments(firsts, max(sizes) // most + 1)
        return (sources, GpuArray(places)), GpuArray(starts), of_arrays, sum(sizes)

    def refuse_if(self, flag: GpuArray, refuse: Callable[[], None]) -> None:
        host.Promise(flag.tensor, refuse)

    def promise(self, x: GpuArray) -> host.Promise:
        return host.Promise(x.tensor)

    def overlap(self, main: Callable[[], T], serial_work: Callable[[], object]) -> T:
        serial_work()  # first, so that its wait also serves the checks that `main` needs
        return main()


if TYPE_CHECKING:  # mypy verifies that the class implements the protocol
    _conforms: Backend[GpuArray, GpuArray, host.Promise] = Gpu(torch.device("cpu"))


@cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(device)


def on(device: torch.device | str) -> Gpu:
    """Return the one backend of `device`."""
    return _gpu(torch.device(device))
