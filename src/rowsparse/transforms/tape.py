"""Reverse-mode differentiation: records calls as they run, and walks them backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import DENSE, NUMBER, SPARSE, TRANSPOSED, ArrayType
from rowsparse.engine.dispatch import apply, operand, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Trace, Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arithmetic import add
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.sums import unbroadcast


class TapeTracer(Tracer):
    """A value that depends on an argument being differentiated."""

    __slots__ = ("local", "number", "value")

    def __init__(self, tape: Tape, value: Array, local: bool):
        self._trace, self._type = tape, type_of(value)
        self.value = value
        self.local = local  # see `Operator.is_local`
        self.number = tape.count
        tape.count += 1

    def _concrete(self, purpose: str) -> Array:
        return self.value


class _Slot(NamedTuple):
    """What the tape keeps of a variable. Keeping the variable would make a cycle of references."""

    number: int
    value: Array
    local: bool


class _Entry(NamedTuple):
    inputs: list[int]
    outputs: list[_Slot]
    backward: Callable[..., Sequence[Array]]  # from the outputs' heads to the inputs' gradients


def is_local(
    op: Operator, types: Sequence[ArrayType], result: ArrayType, local: Mapping[int, bool]
) -> bool:
    return result.stype not in (DENSE, NUMBER) and op.is_local(types, local)


class Tape(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self._entries: list[_Entry] = []

    def split(self, args: Sequence[Array]) -> tuple[list[Array], dict[int, bool]]:
        """The arguments' values, and which of them are variables, with their `local` flags."""
        local = {i: x.local for i, x in enumerate(args) if self.owns(x)}
        return [x.value if i in local else x for i, x in enumerate(args)], local

    def record(
        self,
        inputs: Sequence[TapeTracer],
        outputs: Sequence[TapeTracer],
        backward: Callable[..., Sequence[Array]],
    ) -> None:
        slots = [_Slot(x.number, x.value, x.local) for x in outputs]
        self._entries.append(_Entry([x.number for x in inputs], slots, backward))

    def process(self, op: Operator, args: Sequence[Array]) -> Array:
        values, local = self.split(args)
        value = apply(op, *values)
        if not op.differentiable:
            return value
        types, result = [type_of(x) for x in values], type_of(value)
        call = ForwardCall(values, value, local)

        def backward(head: Array) -> list[Array]:
            gradients = [op.gradient(i, head, call) for i in local]
            return [
                unbroadcast(g, result.shape, types[i].shape)
                if g is not None and op.broadcasts
                else g
                for i, g in zip(local, gradients, strict=True)
            ]

        out = TapeTracer(self, value, is_local(op, types, result, local))
        self.record([args[i] for i in local], [out], backward)
        return out

    def pull_back(
        self, outputs: Sequence[Array], heads: Sequence[Array], inputs: Sequence[TapeTracer]
    ) -> list[Array]:
        """The gradient of each input, or None for zero. Heads and gradients may be broadcast."""
        contributions: dict[int, list[Array]] = {}
        for out, head in zip(outputs, heads, strict=True):
            if self.owns(out) and head is not None:
                contributions.setdefault(out.number, []).append(head)
        with no_fallback_warnings():
            for entry in reversed(self._entries):
                found = [_total(contributions.pop(x.number, []), x) for x in entry.outputs]
                if any(head is not None for head in found):
                    for number, g in zip(entry.inputs, entry.backward(*found), strict=True):
                        if g is not None:
                            contributions.setdefault(number, []).append(g)
            return [_total(contributions.get(x.number, []), x) for x in inputs]


def _total(contributions: list[Array], x: _Slot | TapeTracer) -> Array:
    """Add up the gradients from each use of `x`."""
    if len(contributions) < 2:
        only = contributions[0] if contributions else None
        return only if only is None else operand(only, "g", type_of(x.value).stype == TRANSPOSED)
    contributions = [operand(g, "g") for g in contributions]
    shape, _, stype = type_of(x.value)
    if x.local and stype in SPARSE:  # or a dense or broadcast share would make the sum dense
        contributions = [
            g if (g.shape, type_of(g).stype) == (shape, stype) else apply(RESTRICT, g, x.value)
            for g in contributions
        ]
    if len(contributions) > 2 and all(g.shape == shape for g in contributions) and stype != "csr":
        return add_n(contributions)
    return reduce(add, contributions)
