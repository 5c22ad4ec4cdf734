"""Operators that consist of others, and that run as one kernel even outside `fuse`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.types import ArrayType
from rowsparse.engine.dispatch import apply
from rowsparse.engine.eager_kernel import kernel_of
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import direction
from rowsparse.engine.operator import Operator
from rowsparse.engine.rowwise import RowFormula
from rowsparse.engine.tracing import Tracer
from rowsparse.program.expr import in_order

# A function that takes an operator and its arguments, which are operands or the nodes of a graph.
Call: TypeAlias = Callable[..., Any]

_SMALL = 1 << 12  # elements up to which transposed copies cost less than separate launches


class Composite(Operator):
    """An operator on dense arrays, made of elementwise steps and reductions over one set of axes.

    If those are the last axes, a single kernel takes each row through all steps while it is in
    cache. `fuse` records the steps and not the whole, so that they join their neighbours.
    """

    def steps(self, call: Call, *args: Any) -> Any:
        """Return the result, by passing each step's operator and arguments to `call`."""
        raise NotImplementedError

    def _graph(self, types: Sequence[ArrayType]) -> tuple[list[Node], Node]:
        def node(op: Operator, *args: Node) -> Node:
            return Node(op.infer(*(x.type for x in args)), op, args)

        inputs = [Node(t) for t in types]
        return inputs, self.steps(node, *inputs)

    def infer(self, *types: ArrayType) -> ArrayType:
        return self._graph(types)[1].type

    def bound(self, *types: ArrayType) -> Callable[..., Operand]:
        if kernel := self._kernel(types):
            return kernel
        flipped = self.on_sources()
        if flipped and types[0].size <= _SMALL and all(t.ndim == 2 for t in types):
            assert isinstance(flipped, Composite)
            if kernel := flipped._kernel([t._replace(shape=t.shape[::-1]) for t in types]):
                return lambda *args: kernel(*[x.T.copy() for x in args]).T.copy()
        return partial(self.steps, apply)

    def _kernel(self, types: Sequence[ArrayType]) -> Callable[..., Result] | None:
        """Return the one kernel for all steps, or None if a reduction is not along the rows."""
        inputs, root = self._graph(types)
        others = [x for x in in_order([root]) if x.op and not isinstance(x.op, RowFormula)]
        if all(direction(x) == "row" and x.types[0].shape == types[0].shape for x in others):
            return kernel_of(inputs, root)
        return None


def compose(op: Composite, *args: Operand) -> Result:
    """Apply a composite that has no gradient rule. A trace gets its steps, which have theirs."""
    return op.steps(apply, *args) if any(isinstance(x, Tracer) for x in args) else apply(op, *args)
