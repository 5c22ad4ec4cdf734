"""Decides which steps of a graph share a kernel."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from rowsparse.arrays.base import Operand
from rowsparse.engine.dispatch import plan_for
from rowsparse.engine.entry_kernel import entry_kernel
from rowsparse.engine.executor import Executor, ScheduledCall
from rowsparse.engine.fused_kernel import FusedKernel
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import domain_of
from rowsparse.sizes import Values

_MOST_STEPS = 64  # steps in one kernel, limited because compile time grows faster than length
_MOST_STREAMS = 24  # no more results join a kernel once it would touch more arrays than this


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
    stored = list(ready)

    def again(nodes: Mapping[Node, Node]) -> ScheduledCall:
        return _fused_launch([nodes[x] for x in roots], {nodes[x] for x in stored})

    return ScheduledCall(roots, kernel.leaves, kernel, kernel.steps, int(bool(domain.shape)), again)


def _launch_for(node: Node, ready: Collection[Node]) -> ScheduledCall:
    """Return the launch that computes `node`, fused with those of its arguments that allow it."""
    if kernel := entry_kernel(node, ready):
        stored = list(ready)

        def again(nodes: Mapping[Node, Node]) -> ScheduledCall:
            return _launch_for(nodes[node], {nodes[x] for x in stored})

        return ScheduledCall([node], kernel.leaves, kernel, kernel.steps, 1, again)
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
        # The nodes whose values are used.
        self.reads = {*(x for launch in self.launches for x in launch.leaves), *outputs}
        self._executor = Executor(inputs, self.launches, outputs)

    def __call__(
        self, values: Sequence[Operand], sizes: Values = MappingProxyType({})
    ) -> list[Operand]:
        """Return the outputs' values, given the inputs' and those of any sizes that vary."""
        return self._executor(values, sizes)
