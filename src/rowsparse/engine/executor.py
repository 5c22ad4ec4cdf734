"""Runs a graph's launches, with as many as possible in each native call.

A *stretch* is a run of consecutive launches that have been recorded, the first time that they were
due. A launch that cannot be recorded, such as a dense product, runs in Python between two
stretches. So does the first launch of a stretch that has refused its operands, which is how bad ids
come to raise their error. Other backends than the CPU's run every launch in Python.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from rowsparse.arrays.base import Operand
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.recorded_array import NotRecordableError
from rowsparse.backends.cpu.records import DONE, OTHER_SIZES
from rowsparse.engine.dispatch import plan_for
from rowsparse.engine.graph import Node, nodes_at
from rowsparse.engine.recording import Recorded, Recording, check_recorded
from rowsparse.sizes import Values, Variable, at_values, is_known, variables_within

_MOST_STRETCHES = 8  # that start at one launch, each for other sizes
_MOST_SIZES = 256  # for which a launch is kept in the form that Python runs
# An operator is recorded only while its sparse operands store no more rows or entries than this.
# For more, it has routes that only Python can take, and a pattern remembers how it was sorted.
_MOST_STORED = 1 << 13


class ScheduledCall(NamedTuple):
    """One call of a kernel or an operator, from the values of `leaves` to those of `roots`."""

    roots: Sequence[Node]
    leaves: Sequence[Node]
    run: Callable[[list[Operand]], Sequence[Operand]]
    steps: Collection[Node]  # all the nodes that it computes, stored or not
    passes: int  # the number of passes over the data
    # For a kernel, a function that makes the same call for the nodes that replace these.
    again: "Callable[[Mapping[Node, Node]], ScheduledCall] | None" = None


class _Step:
    """A launch, with the places of its operands in the list of all values."""

    def __init__(self, launch: ScheduledCall, places: Mapping[Node, int], finished: list[int]):
        self.launch, self._places = launch, places
        self.leaves = [places[x] for x in launch.leaves]
        self.roots = slice(places[launch.roots[0]], places[launch.roots[-1]] + 1)
        self.finished = finished  # the leaves that nothing reads afterwards
        self.stretches: list[_Stretch] = []  # those that start here
        self._at_sizes: dict[tuple[int, ...], tuple[Callable[..., Any], list[int]]] = {}

    @cached_property
    def _variables(self) -> list[Variable]:
        parts = [(x.op, x.type, x.types) for x in self.launch.steps]
        return list(variables_within((*parts, *(x.type for x in self.launch.leaves))))

    def run_in_python(self, known: list[Any], sizes: Values) -> None:
        """Run the launch on the current backend."""
        run, leaves = self.launch.run, self.leaves
        if sizes and self._variables:
            key = tuple([sizes[x] for x in self._variables])
            if (found := self._at_sizes.get(key)) is None:
                if len(self._at_sizes) >= _MOST_SIZES:
                    self._at_sizes.clear()
                found = self._at_sizes[key] = self._with_integers(sizes)
            run, leaves = found
        known[self.roots] = run([known[k] for k in leaves])
        for k in self.finished:
            known[k] = 0  # which frees the array

    def _with_integers(self, sizes: Values) -> tuple[Callable[..., Any], list[int]]:
        """Return the launch's function for the present sizes, and the places of its leaves."""
        if self.launch.again is None:
            (node,) = self.launch.roots
            run = plan_for(*at_values((node.op, *node.types), sizes)).run
            return lambda values: (run(*values),), self.leaves
        nodes = nodes_at(self._places, sizes)
        launch = self.launch.again(nodes)
        places = {nodes[x]: place for x, place in self._places.items()}
        return launch.run, [places[x] for x in launch.leaves]

    def record(self, recording: Recording, known: list[Any], made: dict[int, Any]) -> list[Any]:
        """Return stand-ins for the results. `made` has those of the stretch's earlier launches."""
        values = [
            made[k] if k in made else recording.stand_in(k, known[k], node.type)
            for k, node in zip(self.leaves, self.launch.leaves, strict=True)
        ]
        if self.launch.again is None and any(map(_is_large, values)):
            raise NotRecordableError
        results = list(self.launch.run(values))
        for x in results:
            check_recorded(x)
        return results


def _is_large(x: Any) -> bool:
    count = x._pattern.count if isinstance(x, SparseArray) else 0
    return is_known(count) and count > _MOST_STORED


class _Stretch(NamedTuple):
    """The launches up to `stop`. If `recorded` is None, there are none, whatever the sizes are."""

    stop: int
    recorded: Recorded | None
    finished: Sequence[int]  # the places of the earlier values that nothing reads afterwards


class Executor:
    """Runs `launches`, which lead from `inputs` to `outputs`."""

    def __init__(
        self, inputs: Sequence[Node], launches: Sequence[ScheduledCall], outputs: Sequence[Node]
    ):
        # While it runs, the values are in a list: the inputs, and then each launch's results.
        nodes = [*inputs, *(root for launch in launches for root in launch.roots)]
        places = {node: k for k, node in enumerate(nodes)}
        self._unknown = [0] * (len(nodes) - len(inputs))
        self._outputs = [places[node] for node in outputs]
        last = {
            x: k for k, launch in enumerate(launches) for x in launch.leaves if x not in outputs
        }
        self._steps = [
            _Step(launch, places, [places[x] for x in launch.leaves if last.get(x) == k])
            for k, launch in enumerate(launches)
        ]

    def __call__(self, values: Sequence[Operand], sizes: Values) -> list[Operand]:
        """Return the outputs' values, given the inputs' and those of the sizes in their types."""
        known, steps, k = [*values, *self._unknown], self._steps, 0
        can_replay, count = backend() is CPU, len(steps)
        while k < count:
            if can_replay and (stop := self._replay(k, known, sizes)) > k:
                k = stop
            else:
                steps[k].run_in_python(known, sizes)
                k += 1
        return [*map(known.__getitem__, self._outputs)]

    def _replay(self, start: int, known: list[Any], sizes: Values) -> int:
        """Run a stretch from `start` if there is one for these values, and return where it ends."""
        stretches = self._steps[start].stretches
        for k in range(_MOST_STRETCHES):
            if k == len(stretches):
                stretches.append(self._record(start, known, sizes))
            stop, recorded, finished = stretches[k]
            if recorded is None:
                break
            if (status := recorded(known, sizes)) == DONE:
                for place in finished:
                    known[place] = 0
                return stop
            if status != OTHER_SIZES:
                break
        return start

    def _record(self, start: int, known: list[Any], sizes: Values) -> _Stretch:
        """Record as many launches as can be, from `start` on."""
        recording, made, steps = Recording(sizes), dict[int, Any](), []
        for step in self._steps[start:]:
            results = recording.attempt(partial(step.record, recording, known, made))
            if results is None:
                break
            made.update(enumerate(results, step.roots.start))
            steps.append(step)
        finished = {place for step in steps for place in step.finished}
        kept = {place: x for place, x in made.items() if place not in finished}
        pays = len(steps) > 1 or any(step.launch.again for step in steps)
        recorded = recording.attempt(partial(Recorded, recording, kept)) if pays else None
        return _Stretch(start + len(steps), recorded, list(finished.difference(made)))
