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
from rowsparse.dtypes import INTEGERS
from rowsparse.engine.graph import Node, nodes_at
from rowsparse.engine.schedule import Schedule
from rowsparse.engine.tracing import Tracer
from rowsparse.sizes import Assumptions, Size, Values, Variable, value_of
from rowsparse.transforms.compiled_graph import CompiledGraph

LEAST_SIZE = 2
_LARGEST_SIZE = 1 << 40  # beyond which a product of sizes might not fit a word
_MOST_SCHEDULES = 64  # of one graph


def varying_axes(type: ArrayType) -> list[int]:
    """Return the axes of an argument whose sizes a trace leaves open."""
    shape, dtype, stype = type
    first = int(stype in TRANSPOSES)
    axes = range(len(shape)) if stype == DENSE and dtype in INTEGERS else range(first, first + 1)
    return [a for a in axes if a < len(shape) and LEAST_SIZE <= shape[a] <= _LARGEST_SIZE]


def with_numbered_sizes(types: Sequence[ArrayType]) -> tuple[list[Any], list[int]]:
    """Return `types` with -1, -2 and so on for the sizes that vary, and those distinct sizes."""
    numbers: dict[int, int] = {}
    general = []
    for type in types:
        shape = list(type[0])
        for a in varying_axes(type):
            shape[a] = numbers.setdefault(shape[a], ~len(numbers))
        general.append((tuple(shape), type[1], type[2]))
    return general, list(numbers)


class _Lowered(NamedTuple):
    """A graph's schedule for the sizes that meet some assumptions about `variables`."""

    variables: Sequence[Variable]
    assumptions: Assumptions
    schedule: Schedule


class VaryingGraph:
    """A graph in whose types the `variables` stand, traced under these `assumptions`."""

    def __init__(self, graph: CompiledGraph, assumptions: Assumptions):
        self.graph, self._assumptions = graph, assumptions
        self.variables, self._fixed = list(assumptions.values), assumptions.fixed()
        self._lowered: list[_Lowered] = []

    def holds_for(self, sizes: Sequence[int]) -> bool:
        """Return whether tracing the function at these sizes would give this graph."""
        return self._assumptions.hold_for(dict(zip(self.variables, sizes, strict=True)))

    def schedule_for(self, sizes: Sequence[int]) -> tuple[Schedule, Values] | None:
        """Return a schedule that holds for these sizes, and its variables' values.

        The result is None if some operator can be lowered only for true integers.
        """
        for variables, assumptions, schedule in self._lowered:
            if assumptions.hold_for(values := dict(zip(variables, sizes, strict=True))):
                return schedule, values
        # The variables are new, since a cache that knew them would hide what it had assumed.
        values = {Variable(n, LEAST_SIZE): n for n in sizes}
        renamed = {**dict(zip(self.variables, map(Size.of, values), strict=True)), **self._fixed}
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

    def __init__(self, varying: VaryingGraph, sizes: Sequence[int]):
        self._varying, self._sizes = varying, sizes
        self._values = values = dict(zip(varying.variables, sizes, strict=True))
        self.constants = [
            float(value_of(x.terms, values)) if isinstance(x, Size) else x
            for x in varying.graph.constants
        ]
        self._gradients, self._demands = {}, {}

    @cached_property
    def _ends(self) -> tuple[list[Node], list[Node]]:
        return _ends_at(self._varying.graph, self._values)

    inputs = property(lambda self: self._ends[0])  # type: ignore[assignment]
    outputs = property(lambda self: self._ends[1])  # type: ignore[assignment]

    @cached_property
    def _shared(self) -> tuple[Schedule, Values]:
        return self._varying.schedule_for(self._sizes) or (self.schedule, {})

    def __call__(self, values: Sequence[Operand]) -> Sequence[Result]:
        for x in values:
            if isinstance(x, Tracer):
                return super().__call__(values)
        schedule, sizes = self._shared
        return schedule(values, sizes)
