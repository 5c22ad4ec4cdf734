"""Lets one trace of a function serve every batch size and number of ids.

The function is traced with a `Size` for the first axis of each array, and for every axis of an
array of integers. The graph then holds for all sizes that meet the trace's assumptions. Sizes 0
and 1 broadcast differently, and so do not vary.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.types import DENSE, TRANSPOSES, ArrayType
from rowsparse.engine.graph import Node, nodes_at
from rowsparse.engine.schedule import Schedule
from rowsparse.engine.tracing import Tracer
from rowsparse.sizes import Assumptions, Size, Values, Variable, value_of
from rowsparse.transforms.compiled_graph import CompiledGraph

LEAST_SIZE = 2
_LARGEST_SIZE = 1 << 40  # beyond which a product of sizes might not fit a word
_MOST_SCHEDULES = 64  # of one graph


def without_sizes(type: ArrayType, sizes: list[int]) -> tuple[Any, ...]:
    """Return an argument's type with None for each size that may vary, and add those to `sizes`."""
    shape, dtype, stype = type
    open_shape: list[int | None] = list(shape)
    for a in range(len(shape)) if dtype.kind in "iu" and stype == DENSE else [stype in TRANSPOSES]:
        if shape and LEAST_SIZE <= shape[a] <= _LARGEST_SIZE:
            sizes.append(shape[a])
            open_shape[a] = None
    return tuple(open_shape), dtype, stype


class _Lowered(NamedTuple):
    """A graph's schedule for the sizes that meet some assumptions about `variables`."""

    variables: Sequence[Variable]
    assumptions: Assumptions
    schedule: Schedule


class VaryingGraph:
    """A graph that was traced under `assumptions`, with the variable `stand_for[k]` for size `k`.

    Sizes that were equal have the same variable.
    """

    def __init__(self, graph: CompiledGraph, assumptions: Assumptions, stand_for: list[Variable]):
        self.graph, self._assumptions, self._stand_for = graph, assumptions, stand_for
        self._fixed = assumptions.fixed()
        self._lowered: list[_Lowered] = []

    def values_for(self, sizes: Sequence[int]) -> Values | None:
        """Return the variables' values, or None if a trace at these sizes might differ."""
        values: dict[Variable, int] = {}
        for variable, n in zip(self._stand_for, sizes, strict=True):
            if values.setdefault(variable, n) != n:
                return None
        return values if self._assumptions.hold_for(values) else None

    def schedule_for(self, sizes: Values) -> tuple[Schedule, Values] | None:
        """Return a schedule that holds for these sizes, and its variables' values.

        The result is None if some operator can be lowered only for true integers.
        """
        for variables, assumptions, schedule in self._lowered:
            if assumptions.hold_for(values := dict(zip(variables, sizes.values(), strict=True))):
                return schedule, values
        # The variables are new, since a cache that knew them would hide what it had assumed.
        values = {Variable(n, LEAST_SIZE): n for n in sizes.values()}
        renamed = {**dict(zip(sizes, map(Size.of, values), strict=True)), **self._fixed}
        try:
            with Assumptions(values) as assumptions:
                schedule = Schedule(*_ends_at(self.graph, renamed))
        except (TypeError, AttributeError):
            return None
        lowered = _Lowered(list(values), assumptions, schedule)
        self._lowered = [*self._lowered[1 - _MOST_SCHEDULES :], lowered]
        return schedule, values


def _ends_at(graph: CompiledGraph, values: Any) -> tuple[list[Node], list[Node]]:
    """Return the inputs and the outputs of a copy of `graph`, with `values` for its variables."""
    nodes = nodes_at([*graph.inputs, *graph.outputs], values)
    return [nodes[x] for x in graph.inputs], [nodes[y] for y in graph.outputs]


class GraphAtSizes(CompiledGraph):
    """A `VaryingGraph` at some sizes. Its own nodes are made only if a transformation asks."""

    def __init__(self, varying: VaryingGraph, values: Values):
        self._varying, self._values = varying, values
        self._shared: tuple[Schedule, Values] | None = None
        self.constants = [
            float(value_of(x.terms, values)) if isinstance(x, Size) else x
            for x in varying.graph.constants
        ]
        self._gradients, self._demands = {}, {}

    @cached_property
    def _ends(self) -> tuple[list[Node], list[Node]]:
        return _ends_at(self._varying.graph, self._values)

    inputs = property(lambda self: self._ends[0])
    outputs = property(lambda self: self._ends[1])

    def __call__(self, values: Sequence[Operand]) -> Sequence[Result]:
        for x in values:
            if isinstance(x, Tracer):
                return super().__call__(values)
        if self._shared is None:
            self._shared = self._varying.schedule_for(self._values) or (self.schedule, {})
        schedule, sizes = self._shared
        return schedule(values, sizes)
