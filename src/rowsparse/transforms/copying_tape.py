"""A tape whose backward pass gives the same result however the arrays are changed meanwhile."""

from collections.abc import Callable, Iterable
from typing import Any

from rowsparse.arrays.base import Operand
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Tracer
from rowsparse.transforms.aliasing import copy_of
from rowsparse.transforms.compiled_graph import Differentiated, graph_of_operator
from rowsparse.transforms.tape import Tape


class CopyingTape(Tape):
    """Copies each array whose values a gradient rule reads, which a lookup's table seldom is."""

    def save(self, operands: list[Operand], read: Callable[[], Iterable[int]]) -> list[Operand]:
        positions = set(read())
        return [copy_of(x) if k in positions else x for k, x in enumerate(operands)]

    def forward_call(self, op: Operator, call: ForwardCall) -> ForwardCall:
        operands: list[Any] = [*call.args, call.out]
        if any(isinstance(x, Tracer) for x in operands):  # An enclosing trace has the values.
            return call
        passes = graph_of_operator(op, *map(type_of, call.args)).differentiated(
            call.local, Differentiated
        )
        saved: list[Any] = self.save(
            operands, lambda: [k for k in passes.read_by_backward if k < len(operands)]
        )
        return ForwardCall(saved[:-1], saved[-1], call.local)
