"""What an operator is."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import ArrayType


class ForwardCall(NamedTuple):
    """One application of an operator, as its gradient rule sees it."""

    args: Sequence[Array]
    out: Array
    local: Mapping[int, bool]  # for each argument that needs a gradient; see `is_local`


class Operator:
    """A type and storage rule, a kernel and a gradient. Instances are hashable and never change."""

    name: str
    passes = 1  # over the data; 0 for a view
    differentiable = True  # False if the result is a constant to `grad`
    broadcasts = False  # whether `gradient` leaves it to its caller to sum over broadcast axes

    def infer(self, *types: ArrayType) -> ArrayType:
        """The result's type. Raises if the arguments do not go together."""
        raise NotImplementedError

    def why_dense(self, *types: ArrayType) -> str | None:
        """Why there is no sparse path for these arguments, if they are sparse and there is none."""
        return None

    def fuses(self, *types: ArrayType) -> bool:
        """Whether this call is a row program that can share a kernel. Others need `run`."""
        return False

    def runs_alone(self, *types: ArrayType) -> bool:
        """Whether to use `run` when the call has no neighbour to share a kernel with."""
        return not self.fuses(*types)

    run: Callable[..., Array]

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        """The gradient of argument `i` for the head `g`, written with operators; None for zero.

        `g` may have any storage, and size 1 on axes along which it is constant: a broadcast head
        is not written out. The same goes for the result.
        """
        raise TypeError(f"{self.name} has no gradient")

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        """Whether the gradients of the arguments in `local` need the head only where it stores.

        "It" is this call's sparse result. The gradient of such a *local* value is computed at its
        stored rows alone, even if it is not zero elsewhere. `local` says the same of the arguments.
        """
        return False
