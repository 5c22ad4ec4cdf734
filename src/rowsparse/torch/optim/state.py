"""Makes the tensors of an optimizer's state."""

from collections.abc import Mapping
from copy import copy as shallow_copy
from typing import Any

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.dtypes import DType, as_dtype, compute_type
from rowsparse.optim.algorithm import Algorithm
from rowsparse.torch.table.memory import zeros_beside
from rowsparse.torch.table.store import flush

STATE_DTYPE_DOC = (
    "The type of the state that has a value for each weight. By default it is float32, or float64 "
    "for float64 parameters. `torch.bfloat16` takes half the memory, and is rounded "
    "stochastically, so that small changes still add up. State with one number for each row, "
    "that of complex parameters, and the two averages of a centered `RMSprop` keep the default."
)


def with_state_dtype(algorithm: Algorithm, state_dtype: object) -> Algorithm:
    """Return `algorithm` under the option `state_dtype`, after checking that."""
    if state_dtype is None:
        return algorithm
    if not isinstance(state_dtype, torch.dtype):
        raise TypeError(f"state_dtype must be a torch.dtype or None, not {state_dtype!r}")
    if state_dtype not in (torch.bfloat16, torch.float32):  # In float16, squares would underflow.
        raise ValueError(
            f"state_dtype must be None, torch.bfloat16 or torch.float32, not {state_dtype}"
        )
    algorithm = shallow_copy(algorithm)
    vars(algorithm)["state_dtype"] = as_dtype(state_dtype)
    return algorithm


def loaded_options(present: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's saved options, but with its present `state_dtype` if it has chosen one."""
    chosen = present.get("state_dtype")
    return {**saved} if chosen is None else {**saved, "state_dtype": chosen}


def state_types(algorithm: Algorithm, dtype: DType) -> dict[str, DType]:
    """Return the type of each table of state, for real parameters of the type `dtype`."""
    usual, chosen = compute_type(dtype), algorithm.state_dtype
    return {
        name: usual if chosen is None or len(x) < 2 or name in algorithm.precise_state else chosen
        for name, x in algorithm.state_shapes((2, 3)).items()
    }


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
        usual = compute_type(as_dtype(p.dtype.to_real()))
        pairs = None if x is None else as_real(x.to(p.dtype))
        table = _table(as_real(p), pairs, (*shape, 2), usual, algorithm, copy)
        if x is not None and table is pairs and x.dtype == p.dtype:
            return x
        return torch.view_as_complex(table)
    return _table(p, x, shape, state_types(algorithm, as_dtype(p.dtype))[name], algorithm, copy)


def _table(
    p: torch.Tensor,
    x: torch.Tensor | None,
    shape: Shape,
    dtype: DType,
    algorithm: Algorithm,
    copy: bool,
) -> torch.Tensor:
    """Do the work of `state_table` for a real parameter, given the table's type."""
    if x is not None and not copy and (x.dtype, x.device) == (torch_type(dtype), p.device):
        return x
    flush(x)
    with torch.inference_mode(False):
        table = zeros_beside(p, shape, dtype)
        if x is not None:
            return table.copy_(x.detach().to_dense())
        start = algorithm.initial_state
        return table.fill_(start) if start else table
