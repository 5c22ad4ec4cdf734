"""Launches the usual updates on the CPU straight from their tensors' addresses.

A plan is found by the types and shapes that the tensors have now, and their addresses are read at
every step, so nothing that is kept can go stale.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch

from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import compute_type
from rowsparse.optim.algorithm import Algorithm
from rowsparse.optim.plans import RuleCall, UpdatePlan, plan_update
from rowsparse.torch import internals
from rowsparse.torch.table.gradient import SparseGradient
from rowsparse.torch.views import FLOAT_TYPES

_MOST_PLANS = 2048

_plans: dict[Hashable, UpdatePlan | None] = {}
_describe = attrgetter("dtype", "shape", "layout", "is_cpu")
_address, _is_contiguous = torch.Tensor.data_ptr, torch.Tensor.is_contiguous


def prepare(
    algorithm: Algorithm,
    call: RuleCall,
    g: torch.Tensor,
    tensors: Sequence[Any],
    every_row: bool,
    seed: int | None,
) -> tuple[Launch, tuple[int, int], torch.Tensor | None] | None:
    """Return the launch of an update, or None if it needs the general way. Hooks must be off.

    `tensors` are the weight and then its state. With the launch come the weight's address and size,
    and the indices of the gradient, if that is sparse.
    """
    try:
        key = call.variant, every_row, type(g), _describe(g), *map(_describe, tensors)
    except AttributeError:  # A table of state does not exist yet.
        return None
    if (plan := _plans.get(key)) is None and key not in _plans:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(algorithm, call, g, tensors, every_row)
    if not plan:
        return None
    values, ids, start, count = g, None, 0, 0
    if plan.sparse:
        values, ids = internals.coo_values(g), internals.coo_indices(g)
        (dimensions, count), start = ids.shape, ids.data_ptr()
        if dimensions != 1 or not ids.is_contiguous():
            return None
        if not kernels.are_rows(start, count, plan.height):
            return None
    operands = values, *tensors
    if not all(map(_is_contiguous, operands)) or values.is_neg():
        return None
    addresses = tuple(map(_address, operands))
    first, size = addresses[1], plan.nbytes
    if (
        0 in addresses
        or first - (values.nbytes if plan.sparse else size) < addresses[0] < first + size
    ):
        return None
    numbers = call.numbers if seed is None else (seed, *call.numbers)
    return plan.prepare(start, count, addresses, numbers, (operands, ids)), (first, size), ids


def _plan(
    algorithm: Algorithm,
    call: RuleCall,
    g: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    every_row: bool,
) -> UpdatePlan | None:
    """Return the plan for tensors of these types and shapes, if they go together and have one."""
    kind, shape = tensors[0].dtype, tuple(tensors[0].shape)
    if type(g) not in (torch.Tensor, SparseGradient) or (dtype := FLOAT_TYPES.get(kind)) is None:
        return None
    shapes = tuple(algorithm.state_shapes(shape).values())
    expected = [
        (kind, shape, torch.sparse_coo if g.is_sparse else torch.strided, True),
        (kind, shape, torch.strided, True),
        *((torch_type(compute_type(dtype)), x, torch.strided, True) for x in shapes),
    ]
    if list(map(_describe, [g, *tensors])) != expected:
        return None
    return plan_update(call.variant, dtype, (shape, *shapes), g.is_sparse, every_row)
