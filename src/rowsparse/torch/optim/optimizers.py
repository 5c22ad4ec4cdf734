"""The optimizers' signatures, which are PyTorch's with `lazy` and `seed` added.

By default the result is that of dense gradients. `lazy=True` leaves the rows that a sparse gradient
lacks alone, even where that changes the result.

`foreach` and `fused` are accepted and change nothing: every update is one fused pass.
"""

from typing import Any

from rowsparse.optim import methods
from rowsparse.torch.optim.base import Optimizer


def _given(names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`."""
    return {k: v for k, v in names.items() if k not in ("self", "params", "__class__")}


class SGD(Optimizer):
    """`torch.optim.SGD`."""

    _method = methods.SGD()

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Any = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        seed: int = 0,
    ):
        super().__init__(params, _given(locals()))


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

    _method = methods.Adagrad()

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        seed: int = 0,
    ):
        super().__init__(params, _given(locals()))


class RowwiseAdagrad(Adagrad):
    """`Adagrad` with one accumulator for each row, which is fed the row's mean square."""

    _method = methods.RowwiseAdagrad()


class Adam(Optimizer):
    """`torch.optim.Adam`."""

    _method = methods.Adam()

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
        seed: int = 0,
    ):
        super().__init__(params, _given(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        seed: int = 0,
    ):
        super().__init__(params, **_given(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # also after loading the state of an `Adam`
            group["decoupled_weight_decay"] = True


class SparseAdam(Optimizer):
    """`torch.optim.SparseAdam`, which is always lazy. This one also takes dense gradients."""

    _method = methods.SparseAdam()

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        seed: int = 0,
    ):
        super().__init__(params, _given(locals()))

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        return {**super()._options(group), "lazy": True}
