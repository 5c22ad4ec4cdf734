"""Unwraps the tensor arguments of one public call, and wraps its results as tensors."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.construction import CLASSES, map_parts, on_current_backend
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, TRANSPOSES
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DENSE_ARRAYS, DenseArray
from rowsparse.dtypes import number_type
from rowsparse.engine import tree
from rowsparse.engine.calls import Redispatch, current_call, tensor_arguments
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer, untraced
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.sparse_arrays import (
    TensorArray,
    TensorCSR,
    TensorRows,
    TensorTransposed,
    for_user,
    from_torch,
    to_torch,
    values_of,
    with_values,
)
from rowsparse.torch.autograd.tracer import AutogradTracer
from rowsparse.torch.dense_compat.hook import Watched, row_ids
from rowsparse.torch.table.share import refuse_share
from rowsparse.torch.table.store import Store, store_of
from rowsparse.torch.views import (
    FLOAT_TYPES,
    backend_for,
    can_share_memory,
    mixed_devices,
    tensor_of,
    view_of,
)
from rowsparse.transforms.aliasing import memory_owner
from rowsparse.transforms.compiled_graph import CompiledGraph
from rowsparse.transforms.symbolic import current_graph_trace, trace_again

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_NUMPY_TYPES = {torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}

_Output: TypeAlias = TensorArray | ConcreteArray  # an argument that a call writes to


class TensorArguments:
    """The tensors that one public call was given, each with its view on the call's backend.

    It implements `ArgumentConverter`, where the methods are described. Under Triton's interpreter,
    NumPy's arrays pass through here too, and come back as NumPy's.

    Attributes:
        kind: The layout that sparse results get, or None until a tensor has been met. With
            `torch.strided` they are our own arrays. An argument that is one of PyTorch's sparse
            tensors sets its own layout.
        returned_tracer: Whether the result held a tracer of an enclosing transformation.
        sources: By the `id` of each view, the argument behind it. One of PyTorch's sparse tensors
            is here as one of our arrays.
    """

    def __init__(self) -> None:
        self.kind: torch.layout | None = None
        self.returned_tracer = False
        self.sources: dict[int, TensorArray] = {}
        # By the `id` of each argument: the argument, which keeps the `id` in use, and its view.
        self._views: dict[int, tuple[TensorArray, ConcreteArray]] = {}
        # By the `id` of each output's view: the argument, the view, and its values before the call.
        self._written: dict[int, tuple[_Output, ConcreteArray, DenseArray]] = {}
        self._behind: dict[int, Store] = {}  # by the `id` of each view from `unwrap_behind`

    def unwrap(self, x: Any, name: str) -> Result:
        """Return a view of `x` that autograd does not follow, or `x` itself if it holds no tensor.

        Raises:
            Redispatch: If `x` needs another backend than the current one.
        """
        is_tensor = isinstance(x, torch.Tensor)
        if not (is_tensor or holds_tensors(x)):
            return x
        trace_again()
        if known := self._views.get(id(x)):
            return known[1]
        refuse_share(x, f"the argument {name}")
        values = x if is_tensor else values_of(x)
        if (needed := backend_for(values, name)) is not backend():
            raise Redispatch(needed)
        source: TensorArray = x
        self.kind = self.kind or torch.strided
        if is_tensor and x.layout is not torch.strided:
            self.kind = x.layout if self.kind != torch.sparse_csr else self.kind
            source = from_torch(x)
            values = values_of(source)
        if values.dtype not in _NUMPY_TYPES:
            number_type(values.dtype, f"the type of {name}")
        view: Any = view_of(values)
        if source is not values:
            view = on_current_backend(with_values(source, view), name)
            assert isinstance(view, SparseArray)
            _check_values(view, name)
        self._views[id(x)], self.sources[id(view)] = (x, view), source
        return view

    def unwrap_rows(self, x: Any, ids: Any, name: str) -> None:
        """Catch up only the rows `ids` of a table that has pending steps, and keep its view."""
        if isinstance(x, Watched) and not current_graph_trace():
            assert isinstance(x, torch.Tensor)
            rows, table = row_ids(x, (ids,)), store_of(x)
            if table and rows is not None:
                table.catch_up_any(rows)
                internals.without_subclass_hooks(self.unwrap)(x, name)

    def unwrap_behind(self, x: Any, name: str) -> None:
        """Keep the view of a table that may have pending steps, for `catch_up`."""
        if isinstance(x, Watched) and x.is_behind and (store := store_of(x)):  # type: ignore[arg-type]
            self._behind[id(internals.without_subclass_hooks(self.unwrap)(x, name))] = store

    def catch_up(self, graph: CompiledGraph, values: Sequence[Any]) -> None:
        """Apply the pending steps of those rows that a graph needs of its inputs."""
        if not self._behind:
            return
        values = [untraced(x) for x in values]
        tables = tuple(k for k, x in enumerate(values) if id(x) in self._behind)
        schedule, counts = graph.rows_needed(tables)
        if any(isinstance(x, Tracer) for x in values):
            # An enclosing transform, such as `grad`, may read other rows later.
            counts = [None] * len(tables)
        all_ids = iter(schedule(values) if any(counts) else ())
        for k, count in zip(tables, counts, strict=True):
            store = self._behind[id(values[k])]
            if count is None:
                store.flush_for_user()
            for x in islice(all_ids, count or 0):
                ids: Any = x._pattern.indices if isinstance(x, SparseArray) else x
                store.catch_up_any(tensor_of(ids).long())

    def unwrap_all(self, tensors: Sequence[torch.Tensor]) -> list[DenseArray] | None:
        """Return views of many dense tensors at once, for a call whose result is a new array.

        The result is None if they are on several devices, or if autograd or a trace has to follow.
        """
        if current_graph_trace() or internals.in_forward_mode():
            return None
        device, grad_enabled = tensors[0].device, torch.is_grad_enabled()
        for x in tensors:
            ordinary = type(x) in _ORDINARY and x.layout is torch.strided and x.dtype in FLOAT_TYPES
            if not ordinary or x.device != device or (grad_enabled and x.requires_grad):
                return None
        self.unwrap(tensors[0], "arrays[0]")  # This chooses the backend.
        return list(map(view_of, tensors))

    def as_operand(self, x: TensorArray, name: str) -> Array:
        """Return a view of `x`, inside an `AutogradTracer` if autograd has to follow it."""
        view = self.unwrap(x, name)
        source = self.sources[id(view)]
        values = source if isinstance(source, torch.Tensor) else values_of(source)
        if values.requires_grad and torch.is_grad_enabled():
            return AutogradTracer(view, values)
        return view

    def as_output(self, x: _Output, name: str) -> ConcreteArray:
        """Return a view of `x` to write to. Autograd records no write, as under `torch.no_grad`."""
        if isinstance(x, torch.Tensor) and x.layout != torch.strided:
            raise TypeError(f"{name} cannot be a {x.layout} tensor; use rs.asarray on it first")
        view: ConcreteArray = self.unwrap(x, name)
        values = values_of(x)
        if not isinstance(values, torch.Tensor):  # They are NumPy's, so `view` is still `x`.
            if backend().device.type != "cpu":
                raise mixed_devices(name, "cpu")
            view = on_current_backend(view, name)
        elif not values.is_contiguous() and any(
            n > 1 and not step for n, step in zip(values.shape, values.stride(), strict=True)
        ):
            raise ValueError(f"{name} is an expanded tensor, whose elements share memory")
        elif backend() is not CPU and values.device != backend().device:
            raise mixed_devices(name, values.device)
        self._written[id(view)] = x, view, values_of(view)
        return view

    def return_rowsparse_arrays(self) -> None:
        self.kind = torch.strided

    def wrap_result(self, result: Result) -> Result:
        """Pass the call's writes on to its arguments, and return `result` in the caller's kind."""
        for x, view, before in self._written.values():
            if values_of(view) is not before:  # The write gave a sparse array new parts.
                new = _exported(view, holds_tensors(x))
                assert isinstance(x, SparseArray) and isinstance(new, SparseArray)
                x._data, x._pattern = new._data, new._pattern
            elif isinstance(values := values_of(x), torch.Tensor) and not values.is_inference():
                torch.autograd.graph.increment_version(values)
        if not isinstance(result, (list, tuple, dict)):
            return self._wrap_leaf(result)
        leaves, structure = tree.flatten(result)
        return tree.unflatten(structure, map(self._wrap_leaf, leaves))

    def _wrap_leaf(self, x: Result) -> Result:
        """Return one leaf of the result in the caller's kind. Only arrays are converted."""
        if type(x) is AutogradTracer:
            if x._type.stype == DENSE:
                return x.tensor
        elif isinstance(x, Tracer):
            self.returned_tracer = True
            # An enclosing call returns the value behind the tracer, so it has to return tensors.
            context = current_call()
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
        our_types = self.kind in (None, torch.strided)
        if not our_types and type_of(x).stype in TRANSPOSES:
            x = asarray(x, CSR)
        view, values = (x.value, x.tensor) if isinstance(x, AutogradTracer) else (x, None)
        source = self.sources.get(id(view))
        if values is None:
            if source is not None and not values_of(source).requires_grad:
                values = values_of(source)
            else:
                values = self._result_tensor(values_of(view))
        if not our_types and isinstance(view, SparseArray):
            return to_torch(view, values, self.kind or torch.sparse_coo)
        if source is not None and values_of(source) is values:
            return source
        return for_user(view, values)

    def _result_tensor(self, x: DenseArray) -> torch.Tensor:
        """Return `x` as a tensor, which is PyTorch's own view of an argument if `x` views that.

        Only then do the two share a version counter, by which autograd notices writes.
        """
        tensor = tensor_of(x)
        owner = memory_owner(x) if can_share_memory(x) and tensor.numel() else None
        for _, view in self._views.values() if owner else ():
            if memory_owner(view) == owner:
                return _as_view_of(values_of(self.sources[id(view)]).detach(), tensor)
        return tensor


def _as_view_of(base: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return PyTorch's own view of `base` with the elements of `x`, which lie in its memory."""
    shift = (x.data_ptr() - base.data_ptr()) // x.itemsize
    return base.as_strided(x.shape, x.stride(), base.storage_offset() + shift)


def plain_view(x: Any) -> ConcreteArray | None:
    """Return a view of an ordinary CPU tensor that nothing follows, and None for anything else.

    A sparse array of such a tensor gives a sparse array of the view.
    """
    kind = type(x)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        is_plain = (
            x.is_cpu
            and x.dtype in _NUMPY_TYPES
            and x.layout is torch.strided
            and not (x.requires_grad and torch.is_grad_enabled())
            and not (x.is_neg() or internals.in_forward_mode() or internals.jit_is_tracing())
        )
        return x.numpy() if is_plain else None
    if kind is TensorRows or kind is TensorCSR:
        data: Any = plain_view(x._data)
        shape, dtype, stype = x._type
        stored = (x._pattern.count,) if stype == CSR else (x._pattern.count, *shape[1:])
        if data is None or data.shape != stored or data.dtype != dtype:
            return None
        return CLASSES[stype]._of(data, x._pattern, x._type)
    if kind is TensorTransposed and (source := plain_view(x.source)) is not None:
        return TransposedCSR(source, x._owns_source)  # type: ignore[arg-type]
    return None


def plain_result(x: Result) -> Result:
    """Return an array of the CPU's as a tensor, or as a sparse array of one. None stays None.

    If it shares the memory of a `plain_view`, it shares that tensor's version counter too.
    """
    if type(x) is not np.ndarray:
        return None if x is None else with_values(x, plain_result(values_of(x)))
    tensor = tensor_of(x)
    base: Any = x.base
    if base is None:
        return tensor
    while type(base) is np.ndarray:
        base = base.base
    is_view = type(base) is torch.Tensor and x.size and base.dtype is tensor.dtype
    return _as_view_of(base, tensor) if is_view and can_share_memory(x) else tensor


def _check_values(x: SparseArray, name: str) -> None:
    """Raise if the values no longer fit `x`, since a parameter can change its type or shape."""
    stored = x.source if isinstance(x, TransposedCSR) else x
    shape = (stored._pattern.count, *(() if stored.stype == CSR else stored.shape[1:]))
    if (stored._data.shape, stored._data.dtype) != (shape, x.dtype):
        raise ValueError(
            f"the data of {name} is no longer {x.dtype} of shape {shape}; build it anew"
        )


def _exported(x: ConcreteArray, tensors: bool) -> _Output:
    """Return a backend's array for a user to hold, made of tensors or else of NumPy's arrays."""
    return for_user(x, tensor_of(values_of(x))) if tensors else map_parts(x, np.asarray)
