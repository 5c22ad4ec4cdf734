"""The Triton backend's dense array, which gives a tensor part of NumPy's interface.

It does index bookkeeping and views with PyTorch's operators. Arithmetic on values is for kernels.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rowsparse.backends.dense import DenseArray, DeviceArray, Flags, Index
from rowsparse.backends.gpu import host
from rowsparse.backends.gpu.conversions import to_numpy, torch_type
from rowsparse.dtypes import DType, from_torch
from rowsparse.exports import named_in_pickles

# PyTorch can do little with unsigned types but convert them, so they are viewed as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _signed(x: torch.Tensor) -> torch.Tensor:
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def _unwrap(x: Any) -> Any:
    """Return the tensor of a `GpuArray`, viewed as signed, and any other argument unchanged."""
    return _signed(x.tensor) if isinstance(x, GpuArray) else x


def _on_tensors(f: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function on tensors into one that takes and returns `GpuArray`s."""

    def function(*args: Any, **options: Any) -> Any:
        result = f(*map(_unwrap, args), **options)
        return (
            GpuArray(result) if isinstance(result, torch.Tensor) else tuple(map(GpuArray, result))
        )

    return function


@named_in_pickles
class GpuArray(DeviceArray):
    """A tensor with the part of NumPy's interface that `DeviceArray` declares."""

    __slots__ = ("dtype", "shape", "tensor")
    __array_ufunc__ = None

    def __init__(self, tensor: torch.Tensor):
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self.dtype: DType = from_torch(tensor.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def flags(self) -> Flags:
        return Flags(*[self.tensor.is_contiguous()] * 2)

    @property
    def owner(self) -> int:
        """The address of the underlying storage, which views of the same memory have in common."""
        return self.tensor.untyped_storage().data_ptr()

    def setflags(self, write: bool) -> None:
        """Do nothing. A tensor cannot be read-only, so users get copies of what must not change."""

    def __len__(self) -> int:
        return self.shape[0]

    # Values that the host waits for

    def tolist(self) -> Any:
        return host.read(self.tensor)

    def item(self) -> float:
        return host.read(
            self.tensor.to(torch.float64) if self.tensor.is_floating_point() else self.tensor
        )

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return to_numpy(self.tensor)

    # Views and copies

    def reshape(self, shape: tuple[int, ...]) -> "GpuArray":
        return GpuArray(self.tensor.reshape(shape))

    def ravel(self) -> "GpuArray":
        flat = self.contiguous()
        return flat if len(self.shape) == 1 else GpuArray(flat.tensor.view(-1))

    def transpose(self, axes: list[int]) -> "GpuArray":
        return GpuArray(self.tensor.permute(axes))

    @property
    def T(self) -> "GpuArray":
        return self.transpose(list(range(self.ndim))[::-1])

    def astype(self, dtype: DType, order: str = "C") -> "GpuArray":
        return GpuArray(
            self.tensor.to(torch_type(dtype), copy=True, memory_format=torch.contiguous_format)
        )

    def copy(self) -> "GpuArray":
        return GpuArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def contiguous(self) -> "GpuArray":
        """Return this array if it is contiguous, and otherwise a copy that is."""
        return self if self.tensor.is_contiguous() else GpuArray(self.tensor.contiguous())

    def _torch_key(self, key: Index) -> tuple[tuple[Any, ...], list[int]]:
        """Return PyTorch's form of `key`, and the axes of the result that must then be flipped.

        PyTorch has no slices with negative steps, so those are taken forwards.
        """
        parts: list[Index | torch.Tensor] = list(key if isinstance(key, tuple) else (key,))
        flipped, axis, result = [], 0, 0
        skipped = self.ndim - sum(k is not None and k is not Ellipsis for k in parts)
        for place, k in enumerate(parts):
            if isinstance(k, slice):
                span = range(self.shape[axis])[k]
                if span.step < 0:
                    span = span[::-1]
                    flipped.append(result)
                parts[place] = slice(span.start, span.stop, span.step) if span else slice(0)
            elif isinstance(k, list):
                parts[place] = host.from_host(np.array(k, np.int64), self.device)
            axis += skipped if k is Ellipsis else k is not None
            result += skipped if k is Ellipsis else not isinstance(k, int)
        return tuple(map(_unwrap, parts)), flipped

    def __getitem__(self, key: Index) -> "GpuArray":
        if type(key) is slice and key.step is None:  # the usual case, quickly
            start, stop, _ = key.indices(self.shape[0])
            return GpuArray(
                self.tensor if stop - start == self.shape[0] else self.tensor[start:stop]
            )
        torch_key, flipped = self._torch_key(key)
        picked = _signed(self.tensor)[torch_key]
        return GpuArray((picked.flip(flipped) if flipped else picked).view(self.tensor.dtype))

    def __setitem__(self, key: Index, value: DenseArray | float) -> None:
        torch_key, flipped = self._torch_key(key)
        if isinstance(value, np.ndarray):
            value = GpuArray(host.from_host(value, self.device))
        source = _unwrap(value)
        _signed(self.tensor)[torch_key] = source.flip(flipped) if flipped else source

    # Index arithmetic

    def any(self, axis: tuple[int, ...] | None = None) -> "GpuArray":
        return self if axis == () else GpuArray(_signed(self.tensor).any(axis))

    all, clip = _on_tensors(torch.all), _on_tensors(torch.clamp)
    argmax = _on_tensors(lambda x: x.byte().argmax())
    searchsorted = _on_tensors(lambda x, values: torch.searchsorted(x, values.contiguous()))
    __add__, __sub__, __mul__ = map(_on_tensors, (operator.add, operator.sub, operator.mul))
    __floordiv__, __mod__ = map(_on_tensors, (operator.floordiv, operator.mod))
    __lt__, __gt__, __ge__ = map(_on_tensors, (operator.lt, operator.gt, operator.ge))
    __ne__, __and__, __or__ = map(_on_tensors, (operator.ne, operator.and_, operator.or_))
    __le__, __eq__ = map(_on_tensors, (operator.le, operator.eq))
    __abs__, __matmul__ = _on_tensors(abs), _on_tensors(lambda a, b: _matmul(a, b))
    __rtruediv__ = _on_tensors(lambda x, number: number / x)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        return _FUNCTIONS[function.__name__](*args, **options)


class ShortSegments(GpuArray):
    """The starts of segments of at most `longest` entries. Knowing that can save a launch."""

    __slots__ = ("longest",)

    def __init__(self, tensor: torch.Tensor, longest: int):
        super().__init__(tensor)
        self.longest = longest


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        with torch.autocast(a.device.type, enabled=False):
            return a @ b
    # A GPU has no matrix product of integers, so this adds up outer products.
    terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
    return sum(terms, (a.sum(-1, True) * b.sum(-2, True) * 0).to(a.dtype))


def _append(x: torch.Tensor, last: torch.Tensor | float) -> torch.Tensor:
    return torch.cat(
        [x, last.reshape(1) if isinstance(last, torch.Tensor) else x.new_full((1,), last)]
    )


def _byte_range(x: torch.Tensor) -> range:
    """Return the addresses from the first byte of `x` to its last."""
    extent = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) + 1
    return range(x.data_ptr(), x.data_ptr() + extent * x.itemsize * bool(x.numel()))


def _may_share_memory(a: DenseArray, b: DenseArray) -> bool:
    if not (isinstance(a, GpuArray) and isinstance(b, GpuArray)):
        return False
    first, second = _byte_range(a.tensor), _byte_range(b.tensor)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _shares_memory(a: GpuArray, b: GpuArray) -> bool:
    """Ask NumPy whether two arrays share an element, using stand-ins that are never read."""

    class StandIn:
        """An object that NumPy takes for an array with the addresses of a tensor."""

        def __init__(self, x: torch.Tensor):
            self.__array_interface__ = {
                "shape": tuple(x.shape),
                "strides": tuple(step * x.itemsize for step in x.stride()),
                "typestr": f"<u{x.itemsize}",
                "data": (x.data_ptr(), True),
                "version": 3,
            }

    return np.shares_memory(np.asarray(StandIn(a.tensor)), np.asarray(StandIn(b.tensor)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "append": _on_tensors(_append),
    "broadcast_to": lambda x, shape: GpuArray(x.tensor.expand(shape)),
    "cumsum": _on_tensors(lambda x: x.cumsum(0)),
    "flatnonzero": _on_tensors(lambda x: x.reshape(-1).nonzero()[:, 0].contiguous()),
    "may_share_memory": _may_share_memory,
    "nonzero": _on_tensors(lambda x: [axis.contiguous() for axis in x.nonzero(as_tuple=True)]),
    "shape": lambda x: x.shape,
    "shares_memory": _shares_memory,
    "unique": _on_tensors(torch.unique),
    "unravel_index": _on_tensors(torch.unravel_index),
    "where": _on_tensors(torch.where),
}
