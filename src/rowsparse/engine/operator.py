"""The base class of all operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rowsparse.arrays.base import Array, Operand, Result
from rowsparse.arrays.types import ArrayType


class ForwardCall(NamedTuple):
    """One application of an operator, as its gradient rule sees it."""

    args: Sequence[Result]  # of the kinds that the operator's `infer` accepts, or tracers of them
    out: Array
    # The positions of the arguments that need a gradient, each with whether that gradient is local.
    # `Operator.is_local` explains the term.
    local: Mapping[int, bool]


class Operator:
    """An operation on arrays, defined by a type and storage rule, a kernel and a gradient rule.

    Instances are hashable and never change, so they can be the keys of caches.
    """

    name: str
    passes = 1  # the number of passes over the data, which is 0 for a view
    differentiable = True  # False if the result is a constant to `grad`
    broadcasts = False  # whether `gradient` leaves it to its caller to sum over broadcast axes
    # If the result is row-sparse: the position of an argument that names every row that the result
    # stores, either as an array of ids or by the columns that it uses as a CSR matrix.
    stored_rows_from: int | None = None
    swaps_last_axes = False  # whether it only transposes each matrix of a batch
    # If set, the result is contiguous int64 from 0 to `ids_below - 1`, and needs no range check.
    ids_below: int | None = None
    takes_transposes = False  # whether it is given lazy transposes as they are; see `on_sources`

    def infer(self, *types: ArrayType) -> ArrayType:
        """Return the result's type, or raise if arguments of these types do not go together."""
        raise NotImplementedError

    def on_sources(self) -> "Operator | None":
        """Return the operator that gives the transposed result from the transposed arguments.

        If there is one, a call on lazy transposes runs it on their sources, and sorts nothing.
        Otherwise they are first written out as CSR matrices.
        """
        return None

    def why_dense(self, *types: ArrayType) -> str | None:
        """Return the reason why sparse arguments fall back to dense storage, or None if none do."""
        return None

    def fuses(self, *types: ArrayType) -> bool:
        """Return whether this call is a row program that can share a kernel. Others need `run`."""
        return False

    def rows_read(self) -> dict[int, int]:
        """Say which arguments are read only at some rows, and which arguments name those rows.

        The result maps the position of each such table to that of its ids. In place of ids there
        may be a CSR matrix, whose columns name the rows.
        """
        return {}

    def runs_alone(self, *types: ArrayType) -> bool:
        """Return whether to use `run` when the call has no neighbour to share a kernel with."""
        return not self.fuses(*types)

    # Computes the result from untraced arguments. A subclass defines it, or `bound`, as a method.
    run: Callable[..., Operand]

    def bound(self, *types: ArrayType) -> Callable[..., Operand]:
        """Return `run`, or a quicker form of it for arguments of these types."""
        return self.run

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        """Return the gradient of argument `i`, computed with operators, or None if it is zero.

        `g` is the head gradient, or *head*: the gradient of the call's result. It may have any
        storage, and size 1 on axes along which it is constant, so that a broadcast head is not
        written out. The same goes for the gradient that is returned.
        """
        raise TypeError(f"{self.name} has no gradient")

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        """Return whether the gradient of this call's sparse result is local.

        The gradient of a sparse value is *local* if the backward pass needs it only at the
        positions that the value stores. It is then computed at those positions alone, even if it
        is not zero elsewhere. Take `y = x * w`, for a sparse constant `x` and a dense variable `w`.
        The gradient of `w` is `x` times that of `y`, so it never needs the gradient of a row that
        `y` lacks, and the gradient of `y` is local.

        `local` maps the position of each argument that needs a gradient to whether that gradient
        is itself local.
        """
        return False
