"""Decides which steps of a graph share a kernel, and runs them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rowsparse.arrays.base import Array
from rowsparse.engine.dispatch import plan_for
from rowsparse.engine.fused_kernel import FusedKernel
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import domain_of

_MOST_STREAMS = 24  # arrays that a kernel may read and write before unrelated results stay out


class Launch(NamedTuple):
    """One call that turns the values of `leaves` into those of `roots`."""

    roots: Sequence[Node]
    leaves: Sequence[Node]
    run: Callable[[list[Array]], Sequence[Array]]
    steps: Collection[Node]  # all that it computes, stored or not
    passes: int  # over the data


def _alone(node: Node) -> Launch:
    assert node.op
    run = plan_for(node.op, *node.types).run
    passes = node.op.passes if node.type.shape or any(t.shape for t in node.types) else 0
    return Launch([node], node.args, lambda values: [run(*values)], [node], passes)


def _together(roots: Sequence[Node], ready: Collection[Node]) -> Launch:
    domain = domain_of(roots[0], ready)
    kernel = FusedKernel(domain, roots, ready)
    return Launch(roots, kernel.leaves, kernel, kernel.steps, int(bool(domain.shape)))


def _launch(node: Node, ready: Collection[Node]) -> Launch:
    if node.fuses and not all(arg in ready for arg in node.args):
        return _together([node], ready)
    return _alone(node)


def _launches(given: Collection[Node], outputs: Sequence[Node]) -> list[Launch]:
    """Every step that fuses is computed where it is used, unless it has been stored by then."""
    waiting: dict[Node, Launch] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node not in given and node not in waiting:
            waiting[node] = _launch(node, given)
            stack.extend(waiting[node].leaves)
    ready, launches = set(given), []
    while waiting:
        awaited = {leaf for launch in waiting.values() for leaf in launch.leaves}
        able = [node for node, launch in waiting.items() if ready.issuperset(launch.leaves)]
        # A kernel that can take in more results waits for as long as something else can run.
        first = min(able, key=lambda n: (_shares(waiting[n]), n not in awaited, n.number))
        roots = [first]
        if _shares(waiting[first]):
            domain, streams = domain_of(first, ready), {first, *waiting[first].leaves}
            for node in sorted(able, key=lambda n: n.number):
                more = streams | {node, *waiting[node].leaves}
                fits = sum(bool(n.type.shape) for n in more) <= _MOST_STREAMS
                alike = _shares(waiting[node]) and domain_of(node, ready) == domain
                if node is not first and fits and alike:
                    roots.append(node)
                    streams = more
        launch = _together(roots, ready) if len(roots) > 1 else _launch(first, ready)
        missing = [leaf for leaf in launch.leaves if leaf not in ready]
        if missing:  # what has been stored since changed the kernel's domain, and so its reads
            roots, launch = [first], waiting[first]
        launches.append(launch)
        ready.update(roots)
        for root in roots:
            del waiting[root]
    return launches


def _shares(launch: Launch) -> bool:
    return launch.roots[0].fuses and launch.passes > 0


class Schedule:
    """Computes `outputs` from the values of `inputs`, which may be results of earlier steps."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]):
        self.launches = _launches(set(inputs), outputs)
        self._inputs, self._outputs = inputs, outputs
        last = {leaf: k for k, launch in enumerate(self.launches) for leaf in launch.leaves}
        self.reads = {*last, *outputs}
        self._spent: list[list[Node]] = [[] for _ in self.launches]
        for node, k in last.items():
            if node not in outputs:
                self._spent[k].append(node)

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        known = dict(zip(self._inputs, values, strict=True))
        for launch, spent in zip(self.launches, self._spent, strict=True):
            results = launch.run([known[leaf] for leaf in launch.leaves])
            known.update(zip(launch.roots, results, strict=True))
            for node in spent:
                del known[node]
        return [known[node] for node in self._outputs]
