"""A traced graph as something to call: fused, differentiated, or step by step in another trace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from rowsparse.arrays.types import Array, ArrayType
from rowsparse.backends import backend
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.fallback import quietly
from rowsparse.engine.graph import Node
from rowsparse.engine.schedule import Schedule
from rowsparse.engine.traced import Traced, innermost
from rowsparse.transforms.symbolic import Recorder, Symbol
from rowsparse.transforms.tape import Tape, Variable

D = TypeVar("D", bound="Differentiated")


class Routine:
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
            if not any(isinstance(x, Traced) for x in inner):
                return self.differentiated(local, Differentiated).record(trace, values, inner)
        return trace.process_routine(self, values)

    def replay(self, values: Sequence[Array]) -> list[Array]:
        known = dict(zip(self.inputs, values, strict=True))
        with quietly():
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

    def __init__(self, routine: Routine, local: Mapping[int, bool]):
        self._routine, self.local = routine, dict(local)
        stored = [root for launch in routine.schedule.launches for root in launch.roots]
        kept = [node for node in stored if node not in routine.outputs]
        self.forward = Routine(routine.inputs, [*routine.outputs, *kept])
        _, tape, _, outputs = self._trace()
        # For each output, its `local` flag, or None if it is a constant.
        self.flags = [y.local if tape.owns(y) else None for y in outputs]
        self._backward: dict[Hashable, tuple[Routine, list[bool]]] = {}

    def _trace(self) -> tuple[Recorder, Tape, list[Variable], list[Array]]:
        recorder = Recorder([], known=self._routine.steps)
        tape = Tape()
        values: list[Array] = [Symbol(recorder, node) for node in self._routine.inputs]
        for i, local in self.local.items():
            values[i] = Variable(tape, values[i], local)
        return recorder, tape, [values[i] for i in self.local], self._routine.replay(values)

    def routine_for(self, heads: tuple[ArrayType | None, ...]) -> tuple[Routine, list[bool]]:
        """The backward pass for heads of these types, and which inputs get a gradient from it.

        It takes the forward pass's inputs, then its results, then the heads that are not None.
        """
        if heads not in self._backward:
            recorder, tape, variables, outputs = self._trace()
            given = [t and Symbol(recorder, Node(t)) for t in heads]
            gradients = self.finish(tape.pull_back(outputs, given, variables), variables)
            results = [recorder.node(g) for g in gradients if g is not None]
            nodes = [g.node for g in given if isinstance(g, Symbol)]
            inputs = [*self.forward.inputs, *self.forward.outputs, *nodes]
            found = [g is not None for g in gradients]
            self._backward[heads] = Routine(inputs, results, recorder.constants), found
        return self._backward[heads]

    def finish(self, gradients: list[Array], variables: list[Variable]) -> list[Array]:
        """Further steps for the gradients, to be fused with them."""
        return gradients

    def backward(self, saved: Sequence[Array], heads: Sequence[Array]) -> list[Array]:
        routine, found = self.routine_for(tuple(None if g is None else type_of(g) for g in heads))
        results = iter(routine([*saved, *(g for g in heads if g is not None), *routine.constants]))
        return [next(results) if exists else None for exists in found]

    def record(self, tape: Tape, args: Sequence[Array], values: list[Array]) -> list[Array]:
        """Run the forward pass, and enter both on the tape as one step."""
        results = self.forward(values)
        outputs = [
            y if local is None else Variable(tape, y, local)
            for y, local in zip(results, self.flags, strict=False)
        ]

        def backward(*found: Array) -> list[Array]:
            heads = iter(found)
            return self.backward(
                [*values, *results], [None if flag is None else next(heads) for flag in self.flags]
            )

        tape.record([args[i] for i in self.local], list(filter(tape.owns, outputs)), backward)
        return outputs
