"""Our sparse arrays with tensors for values, and PyTorch's own sparse tensors."""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from rowsparse.arrays.base import Array
from rowsparse.arrays.construction import CLASSES, map_parts
from rowsparse.arrays.csr import CSRArray, TransposedCSR, starts_of
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, TRANSPOSED
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.engine.calls import public, tensor_arguments
from rowsparse.engine.tensor_support import HoldsTensors
from rowsparse.torch.interop.views import tensor_of, view_of


class _OnTensors(HoldsTensors):
    """`_data` is a tensor, and autograd follows it. The pattern stays the backend's."""

    __slots__ = ()

    def __init__(self: Any, data: Any, *parts: Any, **named: Any):
        built = _build(
            CSRArray if isinstance(self, CSRArray) else RowSparseArray, data, *parts, **named
        )
        self._data, self._pattern, self._type = built._data, built._pattern, built._type

    @property
    def dtype(self: Any) -> Any:
        return torch_type(self._type.dtype)

    @property
    def indices(self: Any) -> torch.Tensor:
        """A copy: a tensor cannot be read-only, and kernels trust the original."""
        return tensor_of(self._pattern.indices.copy())

    def to_scipy(self) -> Any:
        with running_on(CPU):
            return map_parts(with_values(self, view_of(values_of(self))), np.asarray).to_scipy()


class TensorRows(_OnTensors, RowSparseArray):
    __slots__ = ()


class TensorCSR(_OnTensors, CSRArray):
    __slots__ = ()

    @property
    def indptr(self) -> torch.Tensor:
        return tensor_of(self._pattern.indptr.copy())


class TensorTransposed(TransposedCSR, TensorCSR):
    __slots__ = ()

    @property
    def _data(self) -> Array:
        return self.copy()._data

    @property
    def _pattern(self) -> Any:  # type: ignore[override]
        return self.copy()._pattern


ON_TENSORS: dict[Any, Any] = {RowSparseArray: TensorRows, CSRArray: TensorCSR}


def values_of(x: Array) -> Array:
    """What a dense or sparse array stores."""
    x = x.source if isinstance(x, TransposedCSR) else x
    return x._data if isinstance(x, SparseArray) else x


def with_values(like: Array, values: Array) -> Array:
    """An array with the storage and pattern of `like`, whose values are a tensor or not."""
    tensors = isinstance(values, torch.Tensor)
    if not isinstance(like, SparseArray):
        return values
    if like._type.stype == TRANSPOSED:
        source = with_values(like.source, values)  # type: ignore[attr-defined]
        return (TensorTransposed if tensors else TransposedCSR)(source)
    kind = CLASSES[like.stype]
    return (ON_TENSORS[kind] if tensors else kind)._of(values, like._pattern, like._type)


def for_user(like: Array, values: torch.Tensor) -> Array:
    """`with_values`, for a user to hold. On the CPU its pattern is NumPy's, for either backend."""
    moves = values.is_cpu and backend() is not CPU and isinstance(like, SparseArray)
    return with_values(map_parts(like, np.asarray) if moves else like, values)


class _Canonical(torch.autograd.Function):
    """Values that were sorted and summed. Each entry's gradient is that of its place."""

    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, summed: Array, places: Array) -> torch.Tensor:
        ctx.save_for_backward(given, tensor_of(places))  # the first, to notice that it changed
        return tensor_of(summed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, head: torch.Tensor) -> tuple[Any, ...]:
        return head[ctx.saved_tensors[1]], None, None


@public
def _build(kind: Any, data: Any, indices: Any, *rest: Any, **named: Any) -> Array:
    plain = tensor_arguments().unwrap
    values, indices = plain(data, "data"), plain(indices, "indices")
    rest = tuple(plain(x, "indptr") for x in rest)
    named = {name: plain(x, name) for name, x in named.items()}
    x = kind(values, indices, *rest, **named)
    tensor_arguments().return_rowsparse_arrays()
    if x._data is values and isinstance(data, torch.Tensor):
        return for_user(x, data)
    if not (getattr(data, "requires_grad", False) and len(x._data)):
        return x
    starts = None if kind is RowSparseArray else named["indptr"] if not rest else rest[0]
    places = backend().find(
        as_ids(indices, max(x.shape), "indices"),
        None if starts is None else as_ids(starts, len(values) + 1, "indptr"),
        x._pattern.indices,
        x._pattern.indptr,
    )
    return for_user(x, _Canonical.apply(data, x._data, places))  # type: ignore[no-untyped-call]


def from_torch(x: torch.Tensor) -> Array:
    """One of PyTorch's sparse tensors as one of our arrays, in the same autograd graph."""
    if x.layout != torch.sparse_coo:
        if x.ndim != 2 or x.dense_dim():
            return from_torch(x.to_sparse())
        x = x if x.layout == torch.sparse_csr else x.to_sparse().to_sparse_csr()
        return TensorCSR(x.values(), x.col_indices(), x.crow_indices(), x.shape)
    if not x.sparse_dim():
        return x.to_dense()
    if x.sparse_dim() == 1 and not (x.requires_grad and torch.is_grad_enabled()):
        return TensorRows(x._values(), x._indices()[0], x.shape)
    x = x.coalesce()
    (rows, *others), values = x.indices(), x.values()
    if not others:
        return TensorRows(values, rows, x.shape)
    if x.ndim == 2:
        starts = starts_of(
            as_ids(tensor_arguments().unwrap(rows, "indices"), x.shape[0], "indices"), x.shape[0]
        )
        return TensorCSR(values, others[0], starts, x.shape)
    ids, rows = rows.unique(return_inverse=True)
    data = values.new_zeros((len(ids), *x.shape[1:])).index_put((rows, *others), values)
    return TensorRows(data, ids, x.shape)


def to_torch(x: Any, values: torch.Tensor, layout: torch.layout = torch.sparse_coo) -> torch.Tensor:
    """A sparse tensor with the pattern of `x`. It has a copy of the ids, which it may change."""
    pattern = x._pattern
    ids = tensor_of(pattern.indices.copy())
    if x.stype == CSR and layout != torch.sparse_coo:
        starts = tensor_of(pattern.indptr.copy())
        return torch.sparse_csr_tensor(starts, ids, values, x.shape, check_invariants=False)
    ids = torch.stack([tensor_of(pattern.entry_rows), ids]) if x.stype == CSR else ids[None]
    return torch.sparse_coo_tensor(ids, values, x.shape, is_coalesced=True, check_invariants=False)
