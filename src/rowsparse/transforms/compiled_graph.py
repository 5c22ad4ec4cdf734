"""A traced graph as something to call: fused, differentiated, or step by step in another trace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import ArrayType
from rowsparse.backends import backend
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.graph import Node
from rowsparse.engine.schedule import Schedule
from rowsparse.engine.tracing import Tracer, innermost
from rowsparse.transforms.symbolic import GraphTrace, GraphTracer
from rowsparse.transforms.tape import Tape, TapeTracer

D = TypeVar("D", bound="Differentiated")


class CompiledGraph:
    """From the values of `inputs` to those of `outputs`. `constants` are further inputs."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        constants: Mapping[Node, Array] | None = None,
    ):
        self.inputs, self.outputs = [*inputs, *(constants or ())], outputs
        self.constants = list((constants or {}).values())
        self._gradients: dict[Hashable, Any] = {}

    @cached_property
    def schedule(self) -> Schedule:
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

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        """`values` includes those of the constants."""
        trace = innermost(values)
        if trace is None:
            return self.schedule(values)
        if isinstance(trace, Tape):
            inner, local = trace.split(values)
            if not any(isinstance(x, Tracer) for x in inner):
                return self.differentiated(local, Differentiated).record(trace, values, inner)
        return trace.process_graph(self, values)

    def replay(self, values: Sequence[Array]) -> list[Array]:
        known = dict(zip(self.inputs, values, strict=True))
        with no_fallback_warnings():
            for node in self.steps:
                assert node.op
                known[node] = apply(node.op, *(known[arg] for arg in node.args))
        return [known[node] for node in self.outputs]

    def differentiated(self, local: Mapping[int, bool], kind: type[D]) -> D:
        """For gradients by the inputs in `local`; see `Operator.is_local` for its flags."""
        key: Any = kind, backend(), *local.items()
        if key not in self._gradients:
            self._gradients[key] = kind(self, local)
        return self._gradients[key]


class Differentiated:
    """A routine's two passes. The backward one reads what the forward one had to store anyway."""

    def __init__(self, graph: CompiledGraph, local: Mapping[int, bool]):
        self._graph, self.local = graph, dict(local)
        stored = [root for launch in graph.schedule.launches for root in launch.roots]
        kept = [node for node in stored if node not in graph.outputs]
        self.forward = CompiledGraph(graph.inputs, [*graph.outputs, *kept])
        _, tape, _, outputs = self._trace()
        # For each output, its `local` flag, or None if it is a constant.
        self.flags = [y.local if tape.owns(y) else None for y in outputs]
        self._backward: dict[Hashable, tuple[CompiledGraph, list[bool]]] = {}

    def _trace(self) -> tuple[GraphTrace, Tape, list[TapeTracer], list[Array]]:
        recorder = GraphTrace([], known=self._graph.steps)
        tape = Tape()
        values: list[Array] = [GraphTracer(recorder, node) for node in self._graph.inputs]
        for i, local in self.local.items():
            values[i] = TapeTracer(tape, values[i], local)
        return recorder, tape, [values[i] for i in self.local], self._graph.replay(values)

    def backward_graph(
        self, heads: tuple[ArrayType | None, ...]
    ) -> tuple[CompiledGraph, list[bool]]:
        """The backward pass for heads of these types, and which inputs get a gradient from it.

        It takes the forward pass's inputs, then its results, then the heads that are not None.
        """
        if heads not in self._backward:
            recorder, tape, variables, outputs = self._trace()
            given = [t and GraphTracer(recorder, Node(t)) for t in heads]
            gradients = self.finish(tape.pull_back(outputs, given, variables), variables)
            results = [recorder.node(g) for g in gradients if g is not None]
            nodes = [g.node for g in given if isinstance(g, GraphTracer)]
            inputs = [*self.forward.inputs, *self.forward.outputs, *nodes]
            found = [g is not None for g in gradients]
            self._backward[heads] = CompiledGraph(inputs, results, recorder.constants), found
        return self._backward[heads]

    def finish(self, gradients: list[Array], variables: list[TapeTracer]) -> list[Array]:
        """Further steps for the gradients, to be fused with them."""
        return gradients

    def backward(self, saved: Sequence[Array], heads: Sequence[Array]) -> list[Array]:
        graph, found = self.backward_graph(tuple(None if g is None else type_of(g) for g in heads))
        results = iter(graph([*saved, *(g for g in heads if g is not None), *graph.constants]))
        return [next(results) if exists else None for exists in found]

    def record(self, tape: Tape, args: Sequence[Array], values: list[Array]) -> list[Array]:
        """Run the forward pass, and enter both on the tape as one step."""
        results = self.forward(values)
        outputs = [
            y if local is None else TapeTracer(tape, y, local)
            for y, local in zip(results, self.flags, strict=False)
        ]

        def backward(*found: Array) -> list[Array]:
            heads = iter(found)
            return self.backward(
                [*values, *results], [None if flag is None else next(heads) for flag in self.flags]
            )

        tape.record([args[i] for i in self.local], list(filter(tape.owns, outputs)), backward)
        return outputs
