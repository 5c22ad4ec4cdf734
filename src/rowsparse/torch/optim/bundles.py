"""Sorts the parameters of a step into bundles whose tensors a kernel can take as they are.

The result is kept while the tensors' types, shapes and strides stay the same, which one call into
PyTorch checks for all of them. It holds no tensor and no address, so it cannot go stale.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeGuard

import torch

from rowsparse.backends import CurrentBackend, backend, requested_backend
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.dtypes import compute_type
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import UpdateKind, is_better_dense
from rowsparse.torch import internals
from rowsparse.torch.views import FLOAT_TYPES, backend_for

_STEP_COUNT = torch.float64, (), torch.strided, torch.device("cpu")


class Bundle(NamedTuple):
    """Parameters that have one kind of update, and whose dense tensors are contiguous."""

    kind: UpdateKind
    backend: CurrentBackend
    nbytes: int  # of each weight
    members: list[int]  # the positions of the parameters in the lists given to `Division.update`
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # selects the members' entries from such a list


class Division:
    """The bundles of one parameter group.

    Attributes:
        others: The positions of the parameters that are in no bundle.
    """

    def __init__(self) -> None:
        self.bundles: list[Bundle] = []
        self.others: list[int] = []
        self._made_for: object = None
        self._are_alike: Callable[..., bool] = bool

    def update(
        self, algorithm: Algorithm, columns: Sequence[Sequence[Any]], every_row: list[bool]
    ) -> None:
        """Divide the parameters anew, if anything has changed. Subclass hooks must be off.

        Args:
            algorithm: The algorithm that updates the parameters.
            columns: Parallel lists of step counts, gradients, parameters, and each kind of state.
            every_row: For each parameter, whether the rows without a gradient take the step now.
        """
        made_for = backend(), requested_backend(), len(columns), every_row
        if made_for == self._made_for and self._are_alike(*chain(*columns)):
            return
        members, self._made_for = defaultdict(list), None
        self.bundles, self.others = [], []
        for k, tensors in enumerate(zip(*columns, strict=True)):
            members[every_row[k], *map(_signature, tensors)].append(k)
        for (flag, *signatures), places in members.items():
            if not (kind := _kind_of(algorithm, signatures, bool(flag))):
                self.others += places
                continue
            p, first = columns[2][places[0]], slice(places[0], places[0] + 1)
            pick = itemgetter(*places) if len(places) > 1 else itemgetter(first)
            self.bundles.append(Bundle(kind, backend_for(p, "a parameter"), p.nbytes, places, pick))
        if all(map(_is_usual, every := [*chain(*columns)])):
            self._are_alike, self._made_for = internals.guard_for(every), made_for


def _is_usual(x: object) -> TypeGuard[torch.Tensor]:
    """Return whether `x` is a dense or COO tensor that holds its own values."""
    return (
        isinstance(x, torch.Tensor)
        and x.layout in (torch.strided, torch.sparse_coo)
        and not (x.is_nested or internals.has_own_dispatch(x))
    )


def _signature(x: object) -> Hashable:
    """Return a tensor's type, shape, layout and device, or None if no kernel can take it."""
    if _is_usual(x) and (x.is_sparse or x.is_contiguous()) and not x.is_neg():
        return x.dtype, tuple(x.shape), x.layout, x.device
    return None


def _kind_of(algorithm: Algorithm, signatures: list[Any], every_row: bool) -> UpdateKind | None:
    """Return the kind of one parameter's update, or None if its tensors do not go together."""
    if None in signatures or signatures[2][0] not in FLOAT_TYPES:
        return None
    (*_, layout, _), (kind, shape, _, device) = signatures[1:3]
    dtype, shapes = FLOAT_TYPES[kind], tuple(algorithm.state_shapes(shape).values())
    expected = [
        _STEP_COUNT,
        (kind, shape, layout, device),
        (kind, shape, torch.strided, device),
        *((torch_type(compute_type(dtype)), x, torch.strided, device) for x in shapes),
    ]
    if signatures != expected or (every_row and is_better_dense(shape)):
        return None
    return UpdateKind(dtype, (shape, *shapes), dtype, layout is torch.sparse_coo, every_row)
