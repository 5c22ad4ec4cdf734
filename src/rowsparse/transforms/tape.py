"""Reverse-mode differentiation, which records calls on a tape and goes through it backward.

See `Operator.gradient` for head gradients, and `Operator.is_local` for local gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from rowsparse.arrays.base import Array, Operand
from rowsparse.arrays.types import DENSE, NUMBER, ROW_SPARSE, ArrayType
from rowsparse.engine.dispatch import apply, is_transpose, type_of, written_out
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Trace, Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arithmetic import add
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.sums import unbroadcast

# A function from the head gradient of each output to the gradient of each input. None is zero.
Backward: TypeAlias = Callable[..., Sequence[Array | None]]

_MOST_COPIED = 1 << 16  # bytes of a constant array that every tape copies


class TapeTracer(Tracer):
    """A variable of a tape, which is a value that depends on an argument being differentiated."""

    __slots__ = ("local", "number", "value")

    def __init__(self, tape: Tape, value: Operand, local: bool):
        self._trace, self._type = tape, type_of(value)
        self.value = value
        self.local = local  # whether its gradient is local
        self.number = tape.count
        tape.count += 1

    def _concrete(self, purpose: str) -> Operand:
        return self.value

    def _is_from_lookup(self, swapped: bool) -> bool:
        return isinstance(self.value, Tracer) and self.value._is_from_lookup(swapped)


class _Variable(NamedTuple):
    """The tape's record of a variable. Keeping the tracer would make a cycle of references."""

    number: int
    value: Operand
    local: bool


class _Entry(NamedTuple):
    """One recorded call."""

    inputs: list[int]  # the numbers of the variables among its arguments
    outputs: list[_Variable]
    backward: Backward


def is_local(
    op: Operator, types: Sequence[ArrayType], result: ArrayType, local: Mapping[int, bool]
) -> bool:
    """Return whether the gradient of a call's result is local. A dense result's never is."""
    return result.stype not in (DENSE, NUMBER) and op.is_local(types, local)


class Tape(Trace):
    """A trace that runs each call, and records how to compute its gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0  # the number of variables so far
        self._entries: list[_Entry] = []

    def owns(self, x: Operand) -> TypeGuard[TapeTracer]:
        """Return whether `x` is a tracer of this tape."""
        return isinstance(x, TapeTracer) and x._trace is self

    def split(
        self, args: Sequence[Operand]
    ) -> tuple[list[Operand], list[TapeTracer], dict[int, bool]]:
        """Separate the arguments' values from this tape's variables.

        Returns the value of every argument, the variables among the arguments, and a map from each
        variable's position to whether its gradient is local.
        """
        values, variables, local = list(args), [], {}
        for i, x in enumerate(args):
            if self.owns(x):
                values[i], local[i] = x.value, x.local
                variables.append(x)
            elif type(x) is np.ndarray and x.nbytes <= _MOST_COPIED:
                values[i] = x.copy("K")  # The function may refill it before the backward pass.
        return values, variables, local

    def record(
        self,
        inputs: Sequence[TapeTracer],
        outputs: Sequence[TapeTracer],
        backward: Backward,
    ) -> None:
        """Add a call to the tape, with the function that computes its inputs' gradients."""
        recorded = [_Variable(x.number, x.value, x.local) for x in outputs]
        self._entries.append(_Entry([x.number for x in inputs], recorded, backward))

    def save(self, operands: list[Operand], read: Callable[[], Iterable[int]]) -> list[Operand]:
        """Return a call's operands for its backward pass, which reads those at `read()`."""
        return operands

    def forward_call(self, op: Operator, call: ForwardCall) -> ForwardCall:
        """Return a call as its backward pass is to see it."""
        return call

    def process(self, op: Operator, args: Sequence[Operand]) -> Operand:
        values, variables, local = self.split(args)
        value = apply(op, *values)
        if not op.differentiable:
            return value
        types, result = [type_of(x) for x in values], type_of(value)
        call = self.forward_call(op, ForwardCall(values, value, local))

        def backward(head: Array) -> list[Array | None]:
            gradients = [op.gradient(i, head, call) for i in local]
            return [
                unbroadcast(g, result.shape, types[i].shape)
                if g is not None and op.broadcasts
                else g
                for i, g in zip(local, gradients, strict=True)
            ]

        out = TapeTracer(self, value, is_local(op, types, result, local))
        self.record(variables, [out], backward)
        return out

    def pull_back(
        self,
        outputs: Sequence[Operand],
        heads: Sequence[Array | None],
        inputs: Sequence[TapeTracer],
    ) -> list[Array | None]:
        """Return the gradient of each input, given the head gradient of each output.

        In both, None stands for zero, and an axis of size 1 may stand for a broadcast.
        """
        contributions: dict[int, list[Array]] = {}
        for out, head in zip(outputs, heads, strict=True):
            if self.owns(out) and head is not None:
                contributions.setdefault(out.number, []).append(head)
        with no_fallback_warnings():
            for entry in reversed(self._entries):
                found = [_accumulate(contributions.pop(x.number, []), x) for x in entry.outputs]
                if any(head is not None for head in found):
                    for number, g in zip(entry.inputs, entry.backward(*found), strict=True):
                        if g is not None:
                            contributions.setdefault(number, []).append(g)
            return [_accumulate(contributions.get(x.number, []), x) for x in inputs]


def _accumulate(contributions: list[Array], x: _Variable | TapeTracer) -> Array | None:
    """Add up the gradients from each use of `x`. The result is None if there are none."""
    if not is_transpose(x.value):
        contributions = [written_out(g) for g in contributions]
    if len(contributions) < 2:
        return contributions[0] if contributions else None
    shape, _, stype = type_of(x.value)
    if x.local:
        # A dense or broadcast contribution would otherwise make the sum dense.
        contributions = [
            g if (g.shape, type_of(g).stype) == (shape, stype) else apply(RESTRICT, g, x.value)
            for g in contributions
        ]
    if (
        len(contributions) > 2
        and all(g.shape == shape for g in contributions)
        and stype in (DENSE, ROW_SPARSE)
    ):
        return add_n(contributions)
    return reduce(add, contributions)
