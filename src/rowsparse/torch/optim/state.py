"""Makes the tensors of an optimizer's state."""

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.dtypes import as_dtype, compute_type
from rowsparse.optim.algorithm import Algorithm
from rowsparse.torch.table.memory import zeros_beside


def step_tensor(step: int) -> torch.Tensor:
    """Return a step count as the floating-point tensor that PyTorch's optimizers need.

    It is float64, because their float32 stops counting at 2**24.
    """
    return torch.scalar_tensor(step, dtype=torch.float64, device="cpu")


def as_real(x: torch.Tensor) -> torch.Tensor:
    """View complex numbers as pairs of real ones, as PyTorch's optimizers do."""
    return torch.view_as_real(x.detach()) if x.is_complex() else x


def state_table(
    p: torch.Tensor,
    x: torch.Tensor | None,
    name: str,
    shape: Shape,
    algorithm: Algorithm,
    copy: bool = False,
) -> torch.Tensor:
    """Return the table of state `name` for `p`, in the type and on the device that `p` needs.

    It is `x` itself if that fits and `copy` is false, and otherwise a converted copy. If `x` is
    None, it is a new table of the algorithm's initial value.
    """
    if x is not None and x.shape != shape:
        raise ValueError(f"the state's {name!r} must have shape {shape}, not {tuple(x.shape)}")
    if p.is_complex():
        pairs = None if x is None else as_real(x.to(p.dtype))
        table = state_table(as_real(p), pairs, name, (*shape, 2), algorithm, copy)
        if x is not None and table is pairs and x.dtype == p.dtype:
            return x
        return torch.view_as_complex(table)
    dtype = compute_type(as_dtype(p.dtype))
    if x is not None and not copy and (x.dtype, x.device) == (torch_type(dtype), p.device):
        return x
    with torch.inference_mode(False):
        table = zeros_beside(p, shape, dtype)
        if x is not None:
            return table.copy_(x.detach().to_dense())
        start = algorithm.initial_state
        return table.fill_(start) if start else table
