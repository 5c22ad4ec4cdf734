"""The tensors that one call of a public function has taken, and what it gives back."""

from typing import Any

import numpy as np
import torch

from rowsparse.arrays.boundary import Elsewhere, current_visit, guests, is_foreign
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, TRANSPOSED, Array
from rowsparse.backends import backend
from rowsparse.dtypes import number_type
from rowsparse.engine import tree
from rowsparse.engine.traced import Traced
from rowsparse.ops.storage import asarray
from rowsparse.tensors.autograd import Followed
from rowsparse.tensors.memory import backend_for, tensor_of, view_of
from rowsparse.tensors.sparse import from_torch, to_torch, values_of, with_values
from rowsparse.transforms.symbolic import is_recording


class Guests:
    def __init__(self) -> None:
        self.kind: torch.layout = torch.strided  # else sparse results are PyTorch's, in this layout
        self._views: dict[int, tuple[Any, Array]] = {}  # by the guest's id: it, and its view
        self.sources: dict[int, Any] = {}  # by the view's id: the guest, as one of our arrays
        self._written: list[tuple[Any, Array]] = []

    def plain(self, x: Any, name: str) -> Array:
        """A view of `x` that autograd does not follow."""
        if not is_foreign(x):
            return x
        if id(x) not in self._views:
            ours = x
            if isinstance(x, torch.Tensor) and x.layout != torch.strided:
                self.kind = x.layout if self.kind != torch.sparse_csr else self.kind
                ours = from_torch(x)
            values = values_of(ours)
            if (needed := backend_for(values, name)) is not backend():
                raise Elsewhere(needed)
            if values.dtype is not torch.bool:
                number_type(values.dtype, f"the type of {name}")
            view = with_values(ours, view_of(values))
            self._views[id(x)], self.sources[id(view)] = (x, view), ours
        return self._views[id(x)][1]

    def take(self, x: Any, name: str) -> Array:
        """`x` as an operand. A trace may be used again when autograd is on, so it always counts."""
        view = self.plain(x, name)
        values = values_of(self.sources[id(view)])
        if values.requires_grad and (torch.is_grad_enabled() or is_recording()):
            return Followed(view, values)
        return view

    def target(self, x: Any, name: str) -> Array:
        """A view of `x` to write to, as under `torch.no_grad`."""
        if isinstance(x, torch.Tensor) and x.layout != torch.strided:
            raise TypeError(f"{name} cannot be a {x.layout} tensor; use rs.asarray on it first")
        view = self.plain(x, name)
        values = values_of(x)
        if any(n > 1 and not step for n, step in zip(values.shape, values.stride(), strict=True)):
            raise ValueError(f"{name} is an expanded tensor, whose elements share memory")
        self._written.append((x, view))
        return view

    def give_our_types(self) -> None:
        self.kind = torch.strided

    def give(self, result: Any) -> Any:
        for x, view in self._written:
            if isinstance(x, SparseArray) and x._pattern is not view._pattern:
                x._data, x._pattern = tensor_of(view._data), view._pattern
            elif not values_of(x).is_inference():
                torch.autograd.graph.increment_version(values_of(x))
        if not isinstance(result, list | tuple | dict):
            return self._wrap(result)
        leaves, structure = tree.flatten(result)
        return tree.unflatten(structure, map(self._wrap, leaves))

    def _wrap(self, x: Any) -> Any:
        if isinstance(x, Traced) and not isinstance(x, Followed):
            visit = current_visit()  # what hides behind it comes out of a visit further out
            if any(values_of(guest).requires_grad for guest in self.sources.values()):
                while visit := visit and visit.outer:
                    guests(visit)
            return x
        if not isinstance(x, np.ndarray | SparseArray | Followed) or is_foreign(x):
            return x
        ours = self.kind == torch.strided or any(x is view for _, view in self._written)
        if not ours and not isinstance(x, np.ndarray) and x._type.stype == TRANSPOSED:
            x = asarray(x, CSR)
        view, values = (x.value, x.tensor) if isinstance(x, Followed) else (x, None)
        source = self.sources.get(id(view))
        if values is None:
            untouched = source is not None and not values_of(source).requires_grad
            written = any(view is other for _, other in self._written)
            values = values_of(source) if untouched or written else tensor_of(values_of(view))
        if not ours and isinstance(view, SparseArray):
            return to_torch(view, values, self.kind)
        return (
            source
            if source is not None and values_of(source) is values
            else with_values(view, values)
        )
