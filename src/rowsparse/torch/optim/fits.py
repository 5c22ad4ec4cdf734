"""Finds the parameters of a step whose tensors a kernel can take as they are.

The result is kept while the tensors' types, shapes and strides stay the same, which one call into
PyTorch checks for all of them. It holds no tensor and no address, so it cannot go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

from rowsparse.backends import CPU, CurrentBackend, backend, requested_backend
from rowsparse.backends.cpu.callable import CallableProgram
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import RuleVariant, UpdateKind, is_better_dense, plan_fused_update
from rowsparse.program.rounding import needs_seed
from rowsparse.torch import internals
from rowsparse.torch.optim.state import state_types
from rowsparse.torch.optim.update import Update
from rowsparse.torch.table.pending_gradient import Summed
from rowsparse.torch.views import FLOAT_TYPES, backend_for

_STEP_COUNT = torch.float64, (), torch.strided, torch.device("cpu")


class _FusedPrograms(dict[RuleVariant, CallableProgram | None]):
    """The results of `plan_fused_update` for one kind of update."""

    def __init__(self, kind: UpdateKind):
        self._kind = kind

    def __missing__(self, variant: RuleVariant) -> CallableProgram | None:
        return self.setdefault(variant, plan_fused_update(variant, self._kind))


class Fit(NamedTuple):
    """How a kernel can take the tensors of one parameter, whose dense tensors are contiguous.

    Attributes:
        bundle: A number that is equal for the parameters that can be launched as one. Those with
            `Unsummed` gradients may differ in shape, and all others have one `kind`.
        nbytes: The size of the parameter.
        fused: For an `Unsummed` gradient, the program for each variant of the rule.
    """

    bundle: int
    kind: UpdateKind
    backend: CurrentBackend
    nbytes: int
    fused: _FusedPrograms | None


class Fits:
    """The fits of one parameter group's updates.

    Attributes:
        are_steady: Whether the last call of `of` found the same as the one before it.
    """

    def __init__(self) -> None:
        self._fits: list[Fit | None] = []
        self.are_steady = False
        self._made_for: object = None
        self._are_alike: Callable[..., bool] = bool

    def of(self, algorithm: Algorithm, updates: Sequence[Update]) -> list[Fit | None]:
        """Return the fit of each update, or None if it has none. Subclass hooks must be off."""
        tensors: list[Any] = []
        made_for: list[object] = [backend(), requested_backend(), len(updates[0].tensors)]
        made_for.append(algorithm.state_dtype)
        for update in updates:
            tensors += update.tensors
            if (kind := type(g := update.gradient)) is Unsummed:
                tensors.append(update.count)
                made_for.append((g.type, update.every_row))
            elif kind is Summed:
                tensors.append(update.count)
                made_for.append((g.type, g.backend, update.every_row))
            else:
                tensors += update.count, g
                made_for.append(None)
        self.are_steady = made_for == self._made_for and self._are_alike(*tensors)
        if not self.are_steady:
            self._made_for = None
            bundles: dict[Hashable, int] = {}
            self._fits = [_fit(algorithm, update, bundles) for update in updates]
            if all(map(_is_usual, tensors)):
                self._are_alike, self._made_for = internals.guard_for(tensors), made_for
        return self._fits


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


def _fit(algorithm: Algorithm, update: Update, bundles: dict[Hashable, int]) -> Fit | None:
    """Return the fit of an update, or None if its tensors do not go together.

    `bundles` numbers the bundles that have been found so far.
    """
    (p, *state), g = update.tensors, update.gradient
    if _signature(p) is None or p.layout is not torch.strided or p.dtype not in FLOAT_TYPES:
        return None
    dtype, shape, device = FLOAT_TYPES[p.dtype], tuple(p.shape), backend_for(p, "a parameter")
    shapes, is_sparse = tuple(algorithm.state_shapes(shape).values()), type(g) in (Summed, Unsummed)
    dtypes = tuple(state_types(algorithm, dtype).values())
    pairs = zip(dtypes, shapes, strict=True)
    tables = [(torch_type(x), y, torch.strided, p.device) for x, y in pairs]
    if [*map(_signature, (update.count, *state))] != [_STEP_COUNT, *tables]:
        return None
    if is_sparse:
        its_backend = CPU if type(g) is Unsummed else g.backend
        is_alike = (g.type.shape, g.type.dtype, its_backend) == (shape, dtype, device)
    else:
        is_alike = _signature(g) == _signature(p)
    if not is_alike or (update.every_row and is_better_dense(shape)):
        return None
    every_row = update.every_row and type(g) is Summed  # An `Unsummed` one gets the other rows.
    kind = UpdateKind((dtype, *dtypes), (shape, *shapes), dtype, is_sparse, every_row)
    fused = _FusedPrograms(kind) if type(g) is Unsummed else None
    key = (kind, device) if fused is None else needs_seed(kind.dtypes)
    return Fit(bundles.setdefault(key, len(bundles)), kind, device, p.nbytes, fused)
