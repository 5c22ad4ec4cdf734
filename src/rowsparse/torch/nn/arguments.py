"""Checks the arguments of a module's lookup."""

from typing import Any

import torch

from rowsparse.arrays.validation import as_id_vector
from rowsparse.backends import backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, as_dtype
from rowsparse.kernels.pooling import Bags
from rowsparse.ops.embedding import MODES
from rowsparse.torch.views import backend_for, view_of


def on_backend_of(table: torch.Tensor) -> running_on:
    """Check that `table` is a matrix, and return a context that makes its backend current."""
    if table.ndim != 2:
        raise ValueError(f"weight must have two dimensions, but has shape {tuple(table.shape)}")
    if table.is_complex():
        raise TypeError(f"weight must hold real numbers, not {table.dtype}")
    return running_on(backend_for(table, "weight"))


def check_argument(x: torch.Tensor, name: str, device: torch.device, integers: bool = True) -> None:
    """Raise unless an argument is a dense tensor on the table's `device`."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {x!r}")
    if x.dtype is torch.bool or x.is_complex() or (as_dtype(x.dtype) in FLOATS) == integers:
        kind = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{name} must hold {kind}, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but weight is on {device}; move it there")


def checked_view(
    x: torch.Tensor, name: str, table: torch.Tensor, integers: bool = True
) -> DenseArray:
    """Return a view of an argument, after `check_argument`."""
    check_argument(x, name, table.device, integers)
    return view_of(x)


def checked_bags(
    ids: DenseArray, offsets: torch.Tensor | None, has_end: bool, table: torch.Tensor, height: int
) -> Bags:
    """Check `ids` and divide them into bags. With `has_end`, the last offset ends the last bag."""
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input has two dimensions")
        starts = backend().arange(len(ids) + 1) * ids.shape[1]
        return Bags(as_id_vector(ids.reshape((-1,)), height, "input"), starts, height)
    if ids.ndim != 1:
        raise ValueError(f"input must have one or two dimensions, but has shape {ids.shape}")
    if offsets is None:
        raise ValueError("offsets is needed when input has one dimension")
    bags = Bags.checked(ids, checked_view(offsets, "offsets", table), height)
    if not has_end:
        return bags
    if len(bags.starts) < 2:
        raise ValueError("with include_last_offset, offsets needs at least one entry")
    return bags.without_last()


def check_mode(mode: str, by_frequency: bool, input: Any, weights: torch.Tensor | None) -> None:
    """Raise unless the mode, the other options and the per-sample weights go together."""
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    if mode == "max" and by_frequency:
        raise ValueError('mode="max" does not go with scale_grad_by_freq')
    if weights is not None and weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of input, {tuple(input.shape)}, "
            f"not {tuple(weights.shape)}"
        )
    if weights is not None and mode != "sum":  # PyTorch raises this type
        raise NotImplementedError(f'per_sample_weights need mode="sum", not {mode!r}')


def unjagged(input: Any, offsets: Any, weights: Any, has_end: bool) -> tuple[Any, Any, Any, bool]:
    """Return a bag module's arguments, with a jagged matrix turned into a vector and offsets."""
    if getattr(input, "layout", None) != torch.jagged or input.ndim != 2:
        return input, offsets, weights, has_end
    return input.values(), input.offsets(), None if weights is None else weights.values(), True
