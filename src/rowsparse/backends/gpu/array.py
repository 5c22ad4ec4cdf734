"""A tensor behind the part of NumPy's interface that the layers above the backends use.

It does index bookkeeping and views with PyTorch's operators. Arithmetic on values is for kernels.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rowsparse.backends.dense import DeviceArray, Flags
from rowsparse.backends.gpu import host
from rowsparse.backends.gpu.conversions import to_numpy, torch_type
from rowsparse.dtypes import DType, from_torch

# PyTorch can do little with these but convert them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _signed(x: torch.Tensor) -> torch.Tensor:
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def _bare(x: Any) -> Any:
    return _signed(x.tensor) if isinstance(x, GpuArray) else x


def _lifted(f: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **options: Any) -> Any:
        result = f(*map(_bare, args), **options)
        return (
            GpuArray(result) if isinstance(result, torch.Tensor) else tuple(map(GpuArray, result))
        )

    return function


class GpuArray(DeviceArray):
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
        """What views of the same memory have in common."""
        return self.tensor.untyped_storage().data_ptr()

    def setflags(self, write: bool) -> None:
        """A tensor cannot be read-only, so users get copies of what must not change."""

    def __len__(self) -> int:
        return self.shape[0]

    # Values that the host waits for

    def item(self) -> Any:
        return host.read(
            self.tensor.to(torch.float64) if self.tensor.is_floating_point() else self.tensor
        )

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return to_numpy(self.tensor)

    # Views and copies

    def reshape(self, shape: tuple[int, ...]) -> "GpuArray":
        return GpuArray(self.tensor.reshape(shape))

    def ravel(self) -> "GpuArray":
        return GpuArray(self.tensor.contiguous().view(-1))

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
        return self.astype(self.dtype)

    def _key(self, key: Any) -> tuple[tuple[Any, ...], list[int]]:
        """PyTorch's form of `key`, and the axes of the result that it has the wrong way round."""
        parts = list(key if isinstance(key, tuple) else (key,))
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
        return tuple(map(_bare, parts)), flipped

    def __getitem__(self, key: Any) -> "GpuArray":
        key, flipped = self._key(key)
        picked = _signed(self.tensor)[key]
        return GpuArray((picked.flip(flipped) if flipped else picked).view(self.tensor.dtype))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, flipped = self._key(key)
        if isinstance(value, np.ndarray):
            value = GpuArray(host.from_host(value, self.device))
        value = _bare(value)
        _signed(self.tensor)[key] = value.flip(flipped) if flipped else value

    # Index arithmetic

    def any(self, axis: tuple[int, ...] | None = None) -> "GpuArray":
        return self if axis == () else GpuArray(_signed(self.tensor).any(axis))

    all, clip = _lifted(torch.all), _lifted(torch.clamp)
    argmax = _lifted(lambda x: x.byte().argmax())
    searchsorted = _lifted(lambda x, values: torch.searchsorted(x, values.contiguous()))
    __add__, __sub__, __mul__ = map(_lifted, (operator.add, operator.sub, operator.mul))
    __floordiv__, __mod__ = map(_lifted, (operator.floordiv, operator.mod))
    __lt__, __gt__, __ge__ = map(_lifted, (operator.lt, operator.gt, operator.ge))
    __ne__, __and__, __or__ = map(_lifted, (operator.ne, operator.and_, operator.or_))
    __le__, __eq__ = map(_lifted, (operator.le, operator.eq))
    __abs__, __matmul__ = _lifted(abs), _lifted(lambda a, b: _product(a, b))
    __rtruediv__ = _lifted(lambda x, number: number / x)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _FUNCTIONS[function.__name__](*args, **options)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        with torch.autocast(a.device.type, enabled=False):
            return a @ b
    terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
    return sum(terms, (a.sum(-1, True) * b.sum(-2, True) * 0).to(a.dtype))  # a GPU has no other


def _append(x: torch.Tensor, last: Any) -> torch.Tensor:
    return torch.cat(
        [x, last.reshape(1) if isinstance(last, torch.Tensor) else x.new_full((1,), last)]
    )


def _span(x: torch.Tensor) -> range:
    extent = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) + 1
    return range(x.data_ptr(), x.data_ptr() + extent * x.itemsize * bool(x.numel()))


def _overlap(a: Any, b: Any) -> bool:
    if not (isinstance(a, GpuArray) and isinstance(b, GpuArray)):
        return False
    first, second = _span(a.tensor), _span(b.tensor)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _share(a: GpuArray, b: GpuArray) -> bool:
    """NumPy's exact answer, from stand-ins with the same addresses that are never read."""

    class StandIn:
        def __init__(self, x: torch.Tensor):
            self.__array_interface__ = {
                "shape": tuple(x.shape),
                "strides": tuple(step * x.itemsize for step in x.stride()),
                "typestr": f"|V{x.itemsize}",
                "data": (x.data_ptr(), True),
            }

    return np.shares_memory(np.asarray(StandIn(a.tensor)), np.asarray(StandIn(b.tensor)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "append": _lifted(_append),
    "broadcast_to": lambda x, shape: GpuArray(x.tensor.expand(shape)),
    "flatnonzero": _lifted(lambda x: x.reshape(-1).nonzero()[:, 0].contiguous()),
    "may_share_memory": _overlap,
    "nonzero": _lifted(lambda x: [axis.contiguous() for axis in x.nonzero(as_tuple=True)]),
    "shape": lambda x: x.shape,
    "shares_memory": _share,
    "unique": _lifted(torch.unique),
    "unravel_index": _lifted(torch.unravel_index),
    "where": _lifted(torch.where),
}
