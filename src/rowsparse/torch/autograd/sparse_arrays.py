"""Our sparse arrays with a tensor for their values, and conversion of PyTorch's sparse tensors."""

from typing import Any, TypeAlias, overload

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from rowsparse.arrays.base import Array, ArrayLike, Operand, Result
from rowsparse.arrays.construction import CLASSES, map_parts
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, ShapeLike
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.engine.calls import public, tensor_arguments
from rowsparse.engine.tensor_support import HoldsTensors
from rowsparse.ops.shape import transpose
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.views import tensor_of, view_of


class SparseOnTensors(HoldsTensors, SparseArray):
    """A sparse array whose values are a tensor, which autograd follows.

    Only users hold such arrays: the operators work on views of them. The pattern is still made of
    a backend's arrays, and the public properties present it as tensors.
    """

    __slots__ = ()

    def __init__(
        self, data: ArrayLike, *parts: ArrayLike | ShapeLike, **named: ArrayLike | ShapeLike
    ):
        kind = CSRArray if isinstance(self, CSRArray) else RowSparseArray
        built = _build(kind, data, *parts, **named)
        self._data, self._pattern, self._type = built._data, built._pattern, built._type

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """The element type, as PyTorch names it."""
        return torch_type(self._type.dtype)

    @property
    def indices(self) -> torch.Tensor:
        """A copy of the ids, since a tensor cannot be read-only and kernels trust the original."""
        return tensor_of(self._pattern.indices.copy())

    @property
    def T(self) -> Result:
        """The transpose. That of a matrix is CSR, and costs nothing to make."""
        return TensorTransposed(self) if self.ndim == 2 else transpose(self)

    def to_scipy(self) -> Any:
        """Return a SciPy sparse array that holds a copy of the values, in the host's memory."""
        with running_on(CPU):
            view = with_values(self, view_of(values_of(self)))
            assert isinstance(view, RowSparseArray | CSRArray)
            return map_parts(view, np.asarray).to_scipy()


class TensorRows(SparseOnTensors, RowSparseArray):
    """A `RowSparseArray` whose values are a tensor."""

    __slots__ = ()


class TensorCSR(SparseOnTensors, CSRArray):
    """A `CSRArray` whose values are a tensor."""

    __slots__ = ()

    @property
    def indptr(self) -> torch.Tensor:
        """A copy of the position where each row's values start, followed by their number."""
        indptr = self._pattern.indptr
        assert indptr is not None
        return tensor_of(indptr.copy())


class TensorTransposed(TransposedCSR, TensorCSR):
    """The transpose of a matrix of tensors. An operator writes it out, so autograd follows it."""

    __slots__ = ()

    def written_out(self) -> CSRArray:
        return asarray(self, CSR)

    def settle(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            super().settle()

    @property
    def _data(self) -> DenseArray:  # type: ignore[override]
        return self.written_out()._data

    @property
    def _pattern(self) -> Pattern:  # type: ignore[override]
        return self.written_out()._pattern


TENSOR_CLASSES: dict[type[SparseArray], type[SparseArray]] = {
    RowSparseArray: TensorRows,
    CSRArray: TensorCSR,
}
TensorArray: TypeAlias = torch.Tensor | SparseOnTensors  # an array whose values are a tensor


@overload
def values_of(x: TensorArray) -> torch.Tensor: ...  # type: ignore[overload-overlap]
@overload
def values_of(x: Operand) -> DenseArray: ...
def values_of(x: Operand | torch.Tensor) -> Operand | torch.Tensor:
    """Return the stored values of a sparse array, or a dense array itself.

    The values of a transposed CSR matrix are those of its source, in the source's order.
    """
    x = x.source if isinstance(x, TransposedCSR) else x
    return x._data if isinstance(x, SparseArray) else x


_Template: TypeAlias = Operand | torch.Tensor | None  # anything but a sparse array means dense


@overload
def with_values(like: _Template, values: torch.Tensor) -> TensorArray: ...
@overload
def with_values(like: _Template, values: DenseArray) -> ConcreteArray: ...
@overload
def with_values(like: _Template, values: None) -> SparseArray | None: ...
def with_values(like: _Template, values: Any) -> ConcreteArray | torch.Tensor | None:
    """Return an array with the storage and pattern of `like` that stores `values`, unchecked.

    This undoes `values_of`. A sparse result is a `SparseOnTensors` if `values` is a tensor.
    """
    tensors = isinstance(values, torch.Tensor)
    if not isinstance(like, SparseArray):
        return values
    if isinstance(like, TransposedCSR):
        source = with_values(like.source, values)
        return (TensorTransposed if tensors else TransposedCSR)(source, like._owns_source)
    kind = CLASSES[like.stype]
    return (TENSOR_CLASSES[kind] if tensors else kind)._of(values, like._pattern, like._type)


def for_user(like: Array, values: torch.Tensor) -> TensorArray:
    """Return an array with the pattern of `like` and the given values, for a user to hold.

    On the CPU the pattern is made of NumPy's arrays, whichever backend computed it.
    """
    if values.is_cpu and backend() is not CPU and isinstance(like, SparseArray):
        like = map_parts(like, np.asarray)
    return with_values(like, values)


class _SortedAndSummed(torch.autograd.Function):
    """Links the values that a constructor was given to those that it sorted and summed from them.

    `places` holds the position in `summed` that each given entry went to. The entry's gradient is
    the head gradient at that position.
    """

    @staticmethod
    def forward(
        ctx: FunctionContext, given: torch.Tensor, summed: DenseArray, places: DenseArray
    ) -> torch.Tensor:
        # `given` is saved only so that autograd notices if it is changed in place.
        ctx.save_for_backward(given, tensor_of(places))
        return tensor_of(summed)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionContext, head: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return head[ctx.saved_tensors[1]], None, None


@public
def _build(kind: type[SparseArray], data: Any, indices: Any, *rest: Any, **named: Any) -> Result:
    """Call the constructor of `kind` on views of the tensors, keeping `data` in autograd."""
    unwrap = tensor_arguments().unwrap
    values, indices = unwrap(data, "data"), unwrap(indices, "indices")
    rest = tuple(unwrap(x, "indptr") for x in rest)
    named = {name: unwrap(x, name) for name, x in named.items()}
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
    return for_user(x, _SortedAndSummed.apply(data, x._data, places))  # type: ignore[no-untyped-call]


def from_torch(x: torch.Tensor) -> TensorArray:
    """Return one of PyTorch's sparse tensors as one of our arrays, in the same autograd graph.

    A matrix with two sparse dimensions becomes CSR, a tensor with none becomes dense, and every
    other becomes row-sparse.
    """
    if x.layout != torch.sparse_coo:
        if x.ndim != 2 or x.dense_dim():
            return from_torch(x.to_sparse())
        x = x if x.layout == torch.sparse_csr else x.to_sparse().to_sparse_csr()
        return TensorCSR(x.values(), x.col_indices(), x.crow_indices(), x.shape)
    if not x.sparse_dim():
        return x.to_dense()
    if x.sparse_dim() == 1 and not (x.requires_grad and torch.is_grad_enabled()):
        return TensorRows(internals.coo_values(x), internals.coo_indices(x)[0], x.shape)
    x = x.coalesce()
    (rows, *others), values = x.indices(), x.values()
    if not others:
        return TensorRows(values, rows, x.shape)
    if x.ndim == 2:
        row_ids = as_ids(tensor_arguments().unwrap(rows, "indices"), x.shape[0], "indices")
        return TensorCSR(values, others[0], backend().segment_starts(row_ids, x.shape[0]), x.shape)
    ids, rows = rows.unique(return_inverse=True)
    data = values.new_zeros((len(ids), *x.shape[1:])).index_put((rows, *others), values)
    return TensorRows(data, ids, x.shape)


def to_torch(
    x: SparseArray, values: torch.Tensor, layout: torch.layout = torch.sparse_coo
) -> torch.Tensor:
    """Return one of PyTorch's sparse tensors with the pattern of `x` and the given values.

    It is COO, unless `x` is CSR and `layout` is not COO. It has a copy of the ids, since PyTorch
    may change them.
    """
    pattern = x._pattern
    ids = tensor_of(pattern.indices.copy())
    if pattern.indptr is None:
        ids = ids[None]
    elif layout == torch.sparse_coo:
        ids = torch.stack([tensor_of(pattern.entry_rows), ids])
    else:
        starts = tensor_of(pattern.indptr.copy())
        return torch.sparse_csr_tensor(
            starts, ids, values, x.shape, device=values.device, check_invariants=False
        )
    return internals.coo_tensor(ids, values, x.shape)
