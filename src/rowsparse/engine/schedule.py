"""Decides which steps of a graph share a kernel, and runs them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rowsparse.arrays.base import Operand
from rowsparse.engine.dispatch import plan_for
from rowsparse.engine.entry_kernel import entry_kernel
from rowsparse.engine.fused_kernel import FusedKernel
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import domain_of

_MOST_STEPS = 64  # steps in one kernel, limited because compile time grows faster than length
_MOST_STREAMS = 24  # no more results join a kernel once it would touch more arrays than this


class ScheduledCall(NamedTuple):
    """One call of a kernel or an operator, from the values of `leaves` to those of `roots`."""

    roots: Sequence[Node]
    leaves: Sequence[Node]
    run: Callable[[list[Operand]], Sequence[Operand]]
    steps: Collection[Node]  # all the nodes that it computes, stored or not
    passes: int  # the number of passes over the data


def _eager_launch(node: Node) -> ScheduledCall:
    """Return the launch that computes `node` from its arguments, as an eager call would."""
    assert node.op
    run = plan_for(node.op, *node.types).run
    passes = node.op.passes if node.type.shape or any(t.shape for t in node.types) else 0
    return ScheduledCall([node], node.args, lambda values: (run(*values),), [node], passes)


def _fused_launch(roots: Sequence[Node], ready: Collection[Node]) -> ScheduledCall:
    """Return the launch of one kernel for `roots`, which reads the `ready` nodes from memory."""
    domain = domain_of(roots[0], ready)
    kernel = FusedKernel(domain, roots, ready)
    return ScheduledCall(roots, kernel.leaves, kernel, kernel.steps, int(bool(domain.shape)))


def _launch_for(node: Node, ready: Collection[Node]) -> ScheduledCall:
    """Return the launch that computes `node`, fused with those of its arguments that allow it."""
    if kernel := entry_kernel(node, ready):
        return ScheduledCall([node], kernel.leaves, kernel, kernel.steps, 1)
    if node.fuses and not all(arg in ready for arg in node.args):
        return _fused_launch([node], ready)
    return _eager_launch(node)


def _plan_launches(given: Collection[Node], outputs: Sequence[Node]) -> list[ScheduledCall]:
    """Return the launches that compute `outputs` from the `given` nodes, in the order to run them.

    Every step that fuses is computed where it is used, unless it has been stored by then.
    """
    waiting: dict[Node, ScheduledCall] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node not in given and node not in waiting:
            waiting[node] = _launch_for(node, given)
            stack.extend(waiting[node].leaves)
    ready, launches = set(given), []
    while waiting:
        awaited = {leaf for launch in waiting.values() for leaf in launch.leaves}
        runnable = [node for node, launch in waiting.items() if ready.issuperset(launch.leaves)]
        # A kernel that can take in more results waits for as long as something else can run.
        first = min(runnable, key=lambda n: (_can_share(waiting[n]), n not in awaited, n.number))
        roots = [first]
        if _can_share(waiting[first]):
            domain, streams = domain_of(first, ready), {first, *waiting[first].leaves}
            steps = set(waiting[first].steps)
            for node in sorted(runnable, key=lambda n: n.number):
                more = streams | {node, *waiting[node].leaves}
                fits = sum(bool(n.type.shape) for n in more) <= _MOST_STREAMS
                fits &= len(steps.union(waiting[node].steps)) <= 2 * _MOST_STEPS
                alike = _can_share(waiting[node]) and domain_of(node, ready) == domain
                if node is not first and fits and alike:
                    roots.append(node)
                    streams, steps = more, steps.union(waiting[node].steps)
        launch = _fused_launch(roots, ready) if len(roots) > 1 else _launch_for(first, ready)
        missing = [leaf for leaf in launch.leaves if leaf not in ready]
        if missing:  # what has been stored since changed the kernel's domain, and so its reads
            roots, launch = [first], waiting[first]
        launches.append(launch)
        ready.update(roots)
        for root in roots:
            del waiting[root]
    return launches


def _cuts(given: Collection[Node], outputs: Sequence[Node]) -> list[Node]:
    """Return the nodes to store, in order, so that no kernel has far more than `_MOST_STEPS`."""
    steps, stack = set(), list(outputs)
    while stack:
        if (node := stack.pop()) not in steps and node not in given:
            steps.add(node)
            stack.extend(node.args)
    cuts, inlined = [], dict[Node, set[Node]]()
    for node in sorted(steps, key=lambda n: n.number):
        below = {node}.union(*(inlined.get(arg, ()) for arg in node.args))
        if (node.fuses or node.row_ndim) and len(below) >= _MOST_STEPS:
            cuts.append(node)
        elif node.fuses or node.row_ndim:
            inlined[node] = below
    return cuts


def _can_share(launch: ScheduledCall) -> bool:
    """Return whether the launch is a row program that could compute further results as well."""
    return launch.roots[0].fuses and launch.passes > 0


class Schedule:
    """The launches that compute `outputs` from `inputs`, which may be results of earlier steps."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]):
        self.launches: list[ScheduledCall] = []
        ready = set(inputs)
        for wanted in [*([node] for node in _cuts(ready, outputs)), outputs]:
            self.launches += (launches := _plan_launches(ready, wanted))
            ready.update(root for launch in launches for root in launch.roots)
        last_reader = {leaf: k for k, launch in enumerate(self.launches) for leaf in launch.leaves}
        self.reads = {*last_reader, *outputs}  # the nodes whose values are used
        # While it runs, the values are in a list: the inputs, and then each launch's results.
        nodes = [*inputs, *(root for launch in self.launches for root in launch.roots)]
        place = {node: k for k, node in enumerate(nodes)}
        self._outputs = [place[node] for node in outputs]
        # For each launch, the places of its leaves, and of those that it is the last to read.
        self._steps = [
            (
                launch.run,
                [place[leaf] for leaf in launch.leaves],
                [place[x] for x in launch.leaves if last_reader[x] == k and x not in outputs],
            )
            for k, launch in enumerate(self.launches)
        ]

    def __call__(self, values: Sequence[Operand]) -> list[Operand]:
        """Run the launches on the values of the inputs, and return those of the outputs."""
        known = list(values)
        value_at = known.__getitem__
        for run, leaves, finished in self._steps:
            known += run([*map(value_at, leaves)])
            for k in finished:
                known[k] = 0  # which frees the array
        return list(map(value_at, self._outputs))
