"""Gives PyTorch the kernels for COO tensors that its own gradient clipping lacks.

Each fills in a call that would raise, and is left out if PyTorch has a kernel of its own.
"""

import math
from collections.abc import Callable, Sequence

import torch

from rowsparse.torch import internals

_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def _coalesced(x: torch.Tensor) -> torch.Tensor:
    """Return `x` if it has no repeated entries, and otherwise a copy in which they are summed."""
    if not x.is_coalesced() and x.sparse_dim() == 1 and x.is_cpu:
        ids = internals.coo_indices(x)[0]
        if (ids[1:] > ids[:-1]).all():  # Scaling a gradient has only cleared its flag.
            return x
    return x.coalesce()


def _vector_norm(
    x: torch.Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return the norm of all elements of `x`, as `torch.linalg.vector_norm` does."""
    if dim and sorted(a + x.ndim * (a < 0) for a in dim) != list(range(x.ndim)):
        raise NotImplementedError("the norm of a sparse tensor must be over all its dimensions")
    values = internals.coo_values(_coalesced(x)).reshape(-1)
    if len(values) < math.prod(x.shape) and (ord < 0 or not len(values)):
        values = torch.cat([values, values.new_zeros(1)])  # One zero stands for the absent ones.
    norm = torch.linalg.vector_norm(values, ord, dtype=dtype)
    return norm.reshape([1] * x.ndim) if keepdim else norm


def _clamp_(x: torch.Tensor, min: float | None = None, max: float | None = None) -> torch.Tensor:
    """Clamp the elements of `x` in place, to a range that has to hold zero."""
    if not ((min is None or min <= 0) and (max is None or max >= 0)):
        raise NotImplementedError(
            f"clamping to the range from {min} to {max} would change the zeros of a sparse tensor"
        )
    ids, values, summed = internals.coo_indices(x).detach(), internals.coo_values(x), x.coalesce()
    clamped = internals.coo_values(summed).clamp(min, max)
    if x.is_coalesced() and values.is_contiguous():
        values.copy_(clamped)
        return x
    if not internals.COUNTS_HOLDERS:
        raise NotImplementedError(
            f"under PyTorch {torch.__version__}, a sparse tensor must be coalesced to be clamped"
        )
    # PyTorch's own gradients can share their values, so those are replaced and not written to.
    distinct = internals.coo_indices(summed).clone()
    holders = internals.other_holders(ids)
    x.copy_(internals.coo_tensor(distinct, clamped, x.shape))
    if internals.other_holders(ids) == holders and values.is_contiguous():
        # The old parts are still in use, so `x` was an alias such as `grad.data`. There, one of the
        # entries with each index takes the result, and the others become zero.
        which = ids.unique(dim=1, return_inverse=True)[1]  # type: ignore[no-untyped-call]
        chosen = which.new_empty(len(clamped))
        chosen[which] = torch.arange(len(which), device=which.device)
        values.zero_()[chosen] = clamped
    return x


_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "linalg_vector_norm": _vector_norm,
    "clamp_": _clamp_,
    "clamp_min_": _clamp_,
    "clamp_max_": lambda x, max: _clamp_(x, None, max),
}


def register() -> None:
    """Register each kernel for each device on which PyTorch has none."""
    for name, kernel in _KERNELS.items():
        for key in ("SparseCPU", "SparseCUDA"):
            if not internals.has_kernel(f"aten::{name}", key):
                _library.impl(name, kernel, key)  # type: ignore[no-untyped-call]
