"""The tensors that one call of a public function has taken, and what it gives back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from rowsparse.arrays.base import Array
from rowsparse.arrays.construction import map_parts, on_current_backend
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, TRANSPOSED
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import number_type
from rowsparse.engine import tree
from rowsparse.engine.calls import Redispatch, current_call, tensor_arguments
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.storage import asarray
from rowsparse.torch.interop.autograd import AutogradTracer
from rowsparse.torch.interop.sparse import for_user, from_torch, to_torch, values_of, with_values
from rowsparse.torch.interop.views import backend_for, can_share_memory, tensor_of, view_of
from rowsparse.transforms.aliasing import memory_owner
from rowsparse.transforms.symbolic import is_recording, trace_again

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class TensorArguments:
    """Under Triton's interpreter, NumPy's arrays are guests too, and go back as they came."""

    def __init__(self) -> None:
        # None until a tensor comes. If a sparse one does, sparse results get its layout.
        self.kind: torch.layout | None = None
        self.returned_tracer = False
        self._views: dict[int, tuple[Any, Array]] = {}  # by the guest's id: it, and its view
        self.sources: dict[int, Any] = {}  # by the view's id: the guest, as one of our arrays
        self._written: dict[int, tuple[Any, Array, Any]] = {}  # likewise, with the view's values

    def unwrap(self, x: Any, name: str) -> Array:
        """A view of `x` that autograd does not follow."""
        if not holds_tensors(x):
            return x
        trace_again()
        if id(x) not in self._views:
            is_tensor = isinstance(x, torch.Tensor)
            if (needed := backend_for(x if is_tensor else values_of(x), name)) is not backend():
                raise Redispatch(needed)
            ours, self.kind = x, self.kind or torch.strided
            if is_tensor and x.layout != torch.strided:
                self.kind = x.layout if self.kind != torch.sparse_csr else self.kind
                ours = from_torch(x)
            values = values_of(ours)
            if values.dtype is not torch.bool:
                number_type(values.dtype, f"the type of {name}")
            view = with_values(ours, view_of(values))
            view = (
                view
                if isinstance(view, DENSE_ARRAYS)
                else _checked(on_current_backend(view, name), name)
            )
            self._views[id(x)], self.sources[id(view)] = (x, view), ours
        return self._views[id(x)][1]

    def unwrap_all(self, tensors: Sequence[Any]) -> list[Array] | None:
        """Return views of many dense tensors at once, for a call whose result is a new array.

        The result is None if they are on several devices, or if autograd or a trace has to follow.
        """
        if is_recording() or forward_ad._current_level >= 0:
            return None
        device, recording = tensors[0].device, torch.is_grad_enabled()
        for x in tensors:
            ordinary = type(x) in _ORDINARY and x.layout is torch.strided and x.dtype in _FLOATS
            if not ordinary or x.device != device or (recording and x.requires_grad):
                return None
        self.unwrap(tensors[0], "arrays[0]")  # which chooses the backend
        return list(map(view_of, tensors))

    def as_operand(self, x: Any, name: str) -> Array:
        """`x` as an operand."""
        view = self.unwrap(x, name)
        values = values_of(self.sources[id(view)])
        if values.requires_grad and torch.is_grad_enabled():
            return AutogradTracer(view, values)
        return view

    def as_output(self, x: Any, name: str) -> Array:
        """A view of `x` to write to, as under `torch.no_grad`."""
        if isinstance(x, torch.Tensor) and x.layout != torch.strided:
            raise TypeError(f"{name} cannot be a {x.layout} tensor; use rs.asarray on it first")
        view, values = self.unwrap(x, name), values_of(x)
        if isinstance(values, np.ndarray):
            if backend().device.type != "cpu":
                raise backend().mixed(name, "cpu")
            view = on_current_backend(x, name)
        elif values.numel() and any(
            n > 1 and not step for n, step in zip(values.shape, values.stride(), strict=True)
        ):
            raise ValueError(f"{name} is an expanded tensor, whose elements share memory")
        elif backend() is not CPU and values.device != backend().device:
            raise backend().mixed(name, values.device)
        self._written[id(view)] = x, view, values_of(view)
        return view

    def return_rowsparse_arrays(self) -> None:
        self.kind = torch.strided

    def wrap_result(self, result: Any) -> Any:
        for x, view, before in self._written.values():
            if values_of(view) is not before:
                new = _exported(view, holds_tensors(x))
                x._data, x._pattern = new._data, new._pattern
            elif holds_tensors(x) and not values_of(x).is_inference():
                torch.autograd.graph.increment_version(values_of(x))
        if not isinstance(result, list | tuple | dict):
            return self._wrap(result)
        leaves, structure = tree.flatten(result)
        return tree.unflatten(structure, map(self._wrap, leaves))

    def _wrap(self, x: Any) -> Any:
        if isinstance(x, Tracer) and not isinstance(x, AutogradTracer):
            self.returned_tracer = True
            context = current_call()  # what hides behind it comes out of a visit further out
            if any(values_of(argument).requires_grad for argument in self.sources.values()):
                while context := context and context.outer:
                    tensor_arguments(context).kind = tensor_arguments(context).kind or torch.strided
            return x
        if id(x) in self._written:
            return self._written[id(x)][0]
        if not isinstance(x, (DENSE_ARRAYS, SparseArray, AutogradTracer)) or holds_tensors(x):
            return x
        if self.kind is None and not isinstance(x, AutogradTracer):
            return _exported(x, tensors=False)
        ours = self.kind in (None, torch.strided)
        if not ours and type_of(x).stype == TRANSPOSED:
            x = asarray(x, CSR)
        view, values = (x.value, x.tensor) if isinstance(x, AutogradTracer) else (x, None)
        source = self.sources.get(id(view))
        if values is None:
            untouched = source is not None and not values_of(source).requires_grad
            values = values_of(source) if untouched else self._tensor(values_of(view))
        if not ours and isinstance(view, SparseArray):
            return to_torch(view, values, self.kind or torch.sparse_coo)
        return (
            source if source is not None and values_of(source) is values else for_user(view, values)
        )

    def _tensor(self, x: Array) -> torch.Tensor:
        """A view of a guest has to be PyTorch's view of it, for autograd to notice writes."""
        tensor = tensor_of(x)
        owner = memory_owner(x) if can_share_memory(x) and tensor.numel() else None
        for _, view in self._views.values() if owner else ():
            if memory_owner(view) == owner:
                base = values_of(self.sources[id(view)]).detach()
                shift = (tensor.data_ptr() - base.data_ptr()) // tensor.itemsize
                return base.as_strided(tensor.shape, tensor.stride(), base.storage_offset() + shift)
        return tensor


def _checked(x: Array, name: str) -> Array:
    """A parameter can change its type or shape behind the array that holds it."""
    rows = x.source if x._type.stype == TRANSPOSED else x
    shape = (rows._pattern.count, *(() if rows.stype == CSR else rows.shape[1:]))
    if (rows._data.shape, rows._data.dtype) != (shape, x.dtype):
        raise ValueError(
            f"the data of {name} is no longer {x.dtype} of shape {shape}; build it anew"
        )
    return x


def _exported(x: Array, tensors: bool) -> Array:
    return for_user(x, tensor_of(values_of(x))) if tensors else map_parts(x, np.asarray)
