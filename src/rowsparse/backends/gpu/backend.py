"""The functions of `backends.cpu`, for one device."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from rowsparse.backends.dense import cut
from rowsparse.backends.gpu import host, index, launch, tiling
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.dtypes import DType


class Gpu:
    def __init__(self, device: torch.device):
        self.device = device
        self.run, self.block_rows = partial(launch.run, device), tiling.block_rows
        self.find, self.sort_into_segments, self.compact = (
            index.find,
            index.sort_into_segments,
            index.compact,
        )
        self.merge, self.merge_rows, self.segment_ids = (
            index.merge,
            index.merge_rows,
            index.segment_ids,
        )
        self.stamp, self.deferred_checks = index.stamp, host.deferred_checks
        self.outside, self.descents = index.outside, index.descents

    def view_of(self, x: torch.Tensor) -> GpuArray:
        if x.is_neg() or x.device != self.device:
            x = x.detach().resolve_neg().to(self.device, non_blocking=True)
        return GpuArray(x.detach())

    def from_host(self, x: Any) -> GpuArray:
        return GpuArray(host.from_host(x, self.device))

    def as_native(self, x: Any, name: str) -> GpuArray:
        """A NumPy array or one of ours as an array here. Only single values are copied."""
        here = x.device == self.device if isinstance(x, GpuArray) else self.device.type == "cpu"
        if not here and x.size > 1:
            raise self.mixed(name, x.device)
        return (
            self.from_host(x)
            if not isinstance(x, GpuArray)
            else x
            if here
            else self.view_of(x.tensor)
        )

    def mixed(self, name: str, device: Any) -> ValueError:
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

    def pieces(self, arrays: Sequence[Any]) -> Any:
        tensors = [self.as_native(x, "an array").tensor.contiguous() for x in arrays]
        sizes = [x.numel() for x in tensors]
        most = tiling.block_rows(sum(sizes), 1)
        parts = cut([x.data_ptr() for x in tensors], sizes, tensors[0].itemsize, most)
        joined = self.from_host(np.concatenate(parts)).tensor
        places, starts, firsts = map(GpuArray, joined.split_with_sizes(list(map(len, parts))))
        return (tensors, places), starts, firsts, sum(sizes)

    def refuse_if(self, flag: GpuArray, refuse: Callable[[], Any]) -> None:
        host.Promise(flag.tensor, refuse)

    def promise(self, x: GpuArray) -> host.Promise:
        return host.Promise(x.tensor)

    def overlap(self, main: Callable[[], Any], serial_work: Callable[[], None]) -> Any:
        serial_work()  # first, so that its wait also serves the checks that `main` needs
        return main()


@cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(device)


def on(device: torch.device | str) -> Gpu:
    """Return the one backend of `device`."""
    return _gpu(torch.device(device))
