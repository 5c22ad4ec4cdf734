"""The type of the `ctx` argument of an autograd function, which PyTorch leaves untyped."""

from typing import Protocol

import torch


class FunctionContext(Protocol):
    """The part of PyTorch's `ctx` that we use. Each function extends it with what it keeps."""

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        """Whether each argument of `forward` needs a gradient."""

    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        """The tensors that were saved. Reading them raises if one was changed in place since."""

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        """Keep `tensors` for the backward pass."""

    def set_materialize_grads(self, value: bool) -> None:
        """Set whether `backward` gets zeros, and not None, for an output that was not used."""
