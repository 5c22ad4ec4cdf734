"""Checks the tensors of one parameter's step, and converts those that a kernel cannot take."""

from functools import partial

import torch

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.backends.dense import DenseArray
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm
from rowsparse.torch.autograd.gradient_views import gradient_view
from rowsparse.torch.optim.state import as_real, state_table
from rowsparse.torch.optim.update import Update
from rowsparse.torch.table.pending_gradient import summed
from rowsparse.torch.table.store import is_special
from rowsparse.torch.views import view_of
from rowsparse.transforms.writable import WritableArray


def checked_step(
    algorithm: Algorithm, update: Update
) -> tuple[driver.ParameterStep, dict[str, torch.Tensor]]:
    """Check one parameter's step, and return it for the current backend, with its state.

    This is the general route, for parameters that are in no bundle. The tables of state are the
    present ones, unless they were missing or had to be converted.
    """
    p, gradient, old, store = update.tensors[0], update.gradient, update.state, update.store
    number, step, every_row = update.number, update.step, update.every_row
    if p.layout != torch.strided or not (p.is_floating_point() or p.is_complex()):
        raise TypeError(
            f"parameter {number} must be dense and floating-point, not {p.layout} {p.dtype}"
        )
    for x in filter(torch.is_tensor, (p, gradient, *old.values())):
        if (
            x.layout is torch.strided
            and x.numel()
            and not (is_special(x) or x.untyped_storage().nbytes())
        ):
            raise ValueError(
                f"the memory of parameter {number}, its gradient or its state has been freed"
            )
    if p.is_complex():
        is_sparse = not torch.is_tensor(gradient) or gradient.is_sparse
        if is_sparse or set(algorithm.state_shapes((2, 3)).values()) - {(2, 3)}:
            raise TypeError(
                f"parameter {number} is complex, and so needs a dense gradient and an "
                "optimizer whose state has a value for each element"
            )
        gradient = as_real(gradient.resolve_conj())
    g: DenseArray | RowSparseArray
    if torch.is_tensor(gradient):
        g = gradient_view(store.at_present_height(p, gradient) if store else gradient)
    else:
        g = summed([gradient])[0].array()
    if g.shape != as_real(p).shape:
        raise ValueError(
            f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
        )
    if any(old.get(name) is None for name in algorithm.optional_state):
        algorithm = algorithm.for_new_state()
    state = {
        name: state_table(p, old.get(name), name, shape, algorithm)
        for name, shape in algorithm.state_shapes(tuple(p.shape)).items()
    }
    arrays = [
        WritableArray(view_of(as_real(x)), name).array
        for name, x in (("a parameter", p), *state.items())
    ]
    placement = store.placement if store else None
    checked = driver.ParameterStep(
        *(algorithm, step, number, g, arrays, every_row),
        sections=store.sections if store else (),
        sum_over_ranks=partial(placement.sum, device=p.device) if placement else None,
    )
    return checked, state
