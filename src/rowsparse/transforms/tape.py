"""Reverse-mode differentiation, which records calls on a tape and goes through it backward.

See `Operator.gradient` for head gradients, and `Operator.is_local` for local gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from rowsparse.arrays.base import Array, Operand
from rowsparse.arrays.reads import note_reads
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, ArrayType
from rowsparse.engine.dispatch import apply, is_transpose, plan_for, type_of, written_out
from rowsparse.engine.fallback import no_fallback_warnings, warn
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Trace, Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arithmetic import add
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.sums import unbroadcast
from rowsparse.transforms.captures import as_it_is_now

# A function from the head gradient of each output to the gradient of each input. None is zero.
Backward: TypeAlias = Callable[..., Sequence[Array | None]]

_NUMBER = attrgetter("number")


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

    def _is_argument(self) -> bool:
        return self.number < self._trace.argument_count  # type: ignore[attr-defined]

    def _is_from_lookup(self, swapped: bool) -> bool:
        return isinstance(self.value, Tracer) and self.value._is_from_lookup(swapped)


class _Variable(NamedTuple):
    """The tape's record of a variable. Keeping the tracer would make a cycle of references."""

    number: int
    value: Operand
    local: bool


class _Entry(NamedTuple):
    """A recorded call of a fused function."""

    inputs: list[int]  # the numbers of the variables among its arguments
    outputs: list[_Variable]
    backward: Backward


class OperatorCall(NamedTuple):
    """A recorded call of an operator. The backward pass uses it as it does an `_Entry`."""

    op: Operator
    call: ForwardCall
    types: tuple[ArrayType, ...]  # of the arguments
    inputs: tuple[int, ...]
    number: int  # of the result
    local: bool  # whether the result's gradient is local

    @property
    def outputs(self) -> list[_Variable]:
        """The one variable that the call made."""
        return [_Variable(self.number, self.call.out, self.local)]

    def backward(self, head: Any) -> list[Array | None]:
        """Return the gradient of each variable among the arguments."""
        op, call = self.op, self.call
        gradients = [op.gradient(i, head, call) for i in call.local]
        return [
            unbroadcast(g, type_of(call.out).shape, self.types[i].shape)
            if g is not None and op.broadcasts
            else g
            for i, g in zip(call.local, gradients, strict=True)
        ]


@lru_cache(maxsize=4096)
def _is_local(op: Operator, types: tuple[ArrayType, ...], *local: tuple[int, bool]) -> bool:
    return op.is_local(types, dict(local))


class Tape(Trace):
    """A trace that runs each call, and records how to compute its gradients."""

    argument_count = 0  # how many of the first variables stand for a user's arguments

    def __init__(self) -> None:
        super().__init__()
        self.is_nested = False  # whether a call has had the tracers of an enclosing trace
        self.count = 0  # the number of variables so far
        self.entries: list[_Entry | OperatorCall] = []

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
            if type(x) is TapeTracer and x._trace is self:
                values[i], local[i] = x.value, x.local
                variables.append(x)
            elif isinstance(x, np.ndarray | SparseArray):
                values[i] = as_it_is_now(x)
        return values, variables, local

    def record(
        self,
        inputs: Sequence[TapeTracer],
        outputs: Sequence[TapeTracer],
        backward: Backward,
    ) -> None:
        """Add a call to the tape, with the function that computes its inputs' gradients."""
        recorded = [_Variable(x.number, x.value, x.local) for x in outputs]
        self.entries.append(_Entry([x.number for x in inputs], recorded, backward))

    def save(self, operands: list[Operand], read: Callable[[], Iterable[int]]) -> list[Operand]:
        """Return a call's operands for its backward pass, which reads those at `read()`."""
        return operands

    def forward_call(self, op: Operator, call: ForwardCall) -> ForwardCall:
        """Return a call as its backward pass is to see it."""
        return call

    def process(self, op: Operator, args: Sequence[Operand]) -> Operand:
        values, variables, local = self.split(args)
        types = tuple(map(type_of, values))
        if any(map(isinstance, values, repeat(Tracer))):
            self.is_nested, value = True, apply(op, *values)
        else:  # as `apply` would, but from the types that are at hand
            _, run, warning = plan_for(op, *types)
            if warning:
                warn(warning)
            value = run(*values)
            note_reads(values, (value,))
        if not op.differentiable:
            return value
        out = TapeTracer(self, value, False)
        if out._type.stype not in (DENSE, NUMBER):  # A dense result's gradient is never local.
            out.local = _is_local(op, types, *local.items())
        call = self.forward_call(op, ForwardCall(values, value, local))
        inputs = tuple(map(_NUMBER, variables))
        self.entries.append(OperatorCall(op, call, types, inputs, out.number, out.local))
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
        return self.pull_back_to(
            [y.number if self.owns(y) else None for y in outputs], heads, inputs
        )

    def pull_back_to(
        self,
        numbers: Sequence[int | None],
        heads: Sequence[Array | None],
        inputs: Sequence[TapeTracer],
    ) -> list[Array | None]:
        """Do `pull_back` from the variables of these `numbers`, where None is a constant."""
        contributions: dict[int, list[Array]] = {}
        for number, head in zip(numbers, heads, strict=True):
            if number is not None and head is not None:
                contributions.setdefault(number, []).append(head)
        with no_fallback_warnings():
            for entry in reversed(self.entries):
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
    is_mixed = {type_of(g).stype for g in contributions} == {CSR, ROW_SPARSE}
    if (len(contributions) > 2 or is_mixed) and all(g.shape == shape for g in contributions):
        return add_n(contributions)
    return reduce(add, contributions)
