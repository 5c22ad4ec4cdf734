"""Runs a traced graph: as fused kernels, on a tape, or step by step inside another trace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from rowsparse.arrays.base import Array, Operand, Result
from rowsparse.arrays.types import NUMBER, ArrayType
from rowsparse.backends import backend
from rowsparse.dtypes import FLOATS
from rowsparse.engine.demand import rows_needed
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.graph import Node
from rowsparse.engine.operator import Operator
from rowsparse.engine.schedule import Schedule
from rowsparse.engine.tracing import Tracer, innermost
from rowsparse.program.expr import in_order
from rowsparse.transforms.symbolic import GraphTrace, GraphTracer
from rowsparse.transforms.tape import Tape, TapeTracer

D = TypeVar("D", bound="Differentiated")


class CompiledGraph:
    """A graph that can be called, to compute the values of `outputs` from those of `inputs`.

    The nodes of `constants` become further inputs, and their values are kept in `self.constants`.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        constants: Mapping[Node, Operand] | None = None,
    ):
        self.inputs, self.outputs = [*inputs, *(constants or ())], outputs
        self.constants = list((constants or {}).values())
        self._gradients: dict[Hashable, Any] = {}  # each value is of the class in its key
        self._demands: dict[tuple[int, ...], tuple[Schedule, list[int | None]]] = {}

    @cached_property
    def schedule(self) -> Schedule:
        """The launches that run this graph on untraced values."""
        return Schedule(self.inputs, self.outputs)

    @cached_property
    def steps(self) -> list[Node]:
        """The calls that lead from the inputs to the outputs, in their order."""
        seen, stack = set(self.inputs), list(self.outputs)
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                stack.extend(node.args)
        return sorted(seen.difference(self.inputs), key=lambda node: node.number)

    def rows_needed(self, tables: tuple[int, ...]) -> tuple[Schedule, list[int | None]]:
        """Return a schedule that computes which rows the graph reads of the inputs at `tables`.

        The schedule's results name the rows, table after table, as arrays of ids or as sparse
        arrays. The list that comes with it has the number of results for each table, or None if the
        graph may read any of its rows.
        """
        if tables not in self._demands:
            nodes = [self.inputs[k] for k in tables]
            found = [rows_needed(x, self.steps, self.outputs) for x in nodes]
            found = [x if x is None or set(in_order(x)).isdisjoint(nodes) else None for x in found]
            schedule = Schedule(self.inputs, [y for x in found for y in x or ()])
            self._demands[tables] = schedule, [None if x is None else len(x) for x in found]
        return self._demands[tables]

    def __call__(self, values: Sequence[Operand]) -> Sequence[Result]:
        """Return the outputs' values, given the inputs' values followed by `self.constants`."""
        trace = innermost(values)
        if trace is None:
            return self.schedule(values)
        if isinstance(trace, Tape):
            inner, variables, local = trace.split(values)
            if not any(isinstance(x, Tracer) for x in inner):
                return self.differentiated(local, Differentiated).record(trace, variables, inner)
        return trace.process_graph(self, values)

    def replay(self, values: Sequence[Operand]) -> list[Operand]:
        """Compute the outputs by applying each step's operator in turn, so that traces see them."""
        known = dict(zip(self.inputs, values, strict=True))
        with no_fallback_warnings():
            for node in self.steps:
                assert node.op
                known[node] = apply(node.op, *(known[arg] for arg in node.args))
        return [known[node] for node in self.outputs]

    def differentiated(self, local: Mapping[int, bool], kind: type[D]) -> D:
        """Return this graph's forward and backward passes, as a cached instance of `kind`.

        `local` maps the position of each input that needs a gradient to whether that gradient is
        local (see `Operator.is_local`).
        """
        key = kind, backend(), *local.items()
        if (passes := self._gradients.get(key)) is None:
            passes = self._gradients[key] = kind(self, local)
        return passes


@lru_cache(maxsize=4096)
def graph_of_operator(op: Operator, *types: ArrayType) -> CompiledGraph:
    """Return the graph that applies `op` once, to arguments of these types."""
    inputs = tuple(map(Node, types))
    return CompiledGraph(inputs, [Node(op.infer(*types), op, inputs)])


class Differentiated:
    """The forward and backward passes of a compiled graph.

    The forward pass returns the graph's outputs, and then the intermediate values that it had to
    store anyway. The backward pass reads those, and recomputes the others.
    """

    def __init__(self, graph: CompiledGraph, local: Mapping[int, bool]):
        self._graph, self.local = graph, dict(local)
        stored = [root for launch in graph.schedule.launches for root in launch.roots]
        kept = [node for node in stored if node not in graph.outputs]
        self.forward = CompiledGraph(graph.inputs, [*graph.outputs, *kept])
        _, tape, _, outputs = self._trace()
        # For each output, whether its gradient is local, or None if it is a constant.
        self.flags = [y.local if tape.owns(y) else None for y in outputs]
        self._backward: dict[Hashable, tuple[CompiledGraph, list[bool]]] = {}

    @cached_property
    def differentiable_results(self) -> list[int]:
        """The positions of the results that have a gradient, which are the outputs of a node."""
        pairs = enumerate(zip(self.flags, self.forward.outputs, strict=False))
        return [
            k
            for k, (flag, y) in pairs
            if flag is not None and y.type.dtype in FLOATS and y.type.stype != NUMBER
        ]

    @cached_property
    def _full_backward(self) -> tuple[CompiledGraph, list[bool]] | None:
        """The backward pass for a head gradient on every output, as `backward_graph` returns it.

        It is None if an operator has no gradient. The error is then left for `backward` to raise.
        """
        outputs = enumerate(self.forward.outputs[: len(self.flags)])
        try:
            return self.backward_graph(
                tuple(y.type if k in self.differentiable_results else None for k, y in outputs)
            )
        except TypeError:
            return None

    @cached_property
    def read_by_backward(self) -> list[int]:
        """The positions, among the inputs and then the results, that the backward pass reads.

        The others are not saved, so they may be changed in place.
        """
        reads = self._full_backward[0].schedule.reads if self._full_backward else ()
        return [
            k for k, x in enumerate([*self.forward.inputs, *self.forward.outputs]) if x in reads
        ]

    def _trace(self) -> tuple[GraphTrace, Tape, list[TapeTracer], list[Operand]]:
        """Replay the graph on a new tape, and return both traces, the variables and the outputs."""
        recorder = GraphTrace([], known=self._graph.steps)
        tape = Tape()
        values: list[Operand] = [GraphTracer(recorder, node) for node in self._graph.inputs]
        variables = []
        for i, local in self.local.items():
            values[i] = variable = TapeTracer(tape, values[i], local)
            variables.append(variable)
        return recorder, tape, variables, self._graph.replay(values)

    def backward_graph(
        self, heads: tuple[ArrayType | None, ...]
    ) -> tuple[CompiledGraph, list[bool]]:
        """Return the backward pass for head gradients of these types, where None stands for zero.

        The graph takes the forward pass's inputs, then its results, then the heads that are not
        None. It comes with a flag for each input in `local`, which says whether it gets a gradient.
        """
        if (known := self._backward.get(heads)) is None:
            recorder, tape, variables, outputs = self._trace()
            given = [t and GraphTracer(recorder, Node(t)) for t in heads]
            gradients = self.finish(tape.pull_back(outputs, given, variables), variables)
            results = [recorder.node(g) for g in gradients if g is not None]
            nodes = [g.node for g in given if isinstance(g, GraphTracer)]
            inputs = [*self.forward.inputs, *self.forward.outputs, *nodes]
            found = [g is not None for g in gradients]
            known = CompiledGraph(inputs, results, recorder.constants), found
            self._backward[heads] = known
        return known

    def finish(
        self, gradients: list[Array | None], variables: list[TapeTracer]
    ) -> list[Array | None]:
        """Return the gradients as they are. A subclass may add steps, to be fused with theirs."""
        return gradients

    def backward(
        self, saved: Sequence[Operand], heads: Sequence[Array | None]
    ) -> list[Array | None]:
        """Run the backward pass, and return a gradient or None for each input in `local`.

        `saved` holds the forward pass's inputs and then its results.
        """
        graph, found = self.backward_graph(
            tuple([None if g is None else type_of(g) for g in heads])
        )
        results = iter(graph([*saved, *[g for g in heads if g is not None], *graph.constants]))
        return [next(results) if exists else None for exists in found]

    def record(
        self, tape: Tape, variables: Sequence[TapeTracer], values: list[Operand]
    ) -> list[Operand]:
        """Run the forward pass on `values`, and record it on the tape as one call."""
        results = self.forward(values)
        saved = tape.save([*values, *results], lambda: self.read_by_backward)
        outputs = [
            y if local is None else TapeTracer(tape, y, local)
            for y, local in zip(results, self.flags, strict=False)
        ]

        def backward(*found: Array | None) -> list[Array | None]:
            heads = iter(found)
            return self.backward(
                saved, [None if flag is None else next(heads) for flag in self.flags]
            )

        tape.record(variables, [y for y in outputs if tape.owns(y)], backward)
        return outputs
