"""`fuse`."""

import functools
from collections.abc import Callable
from typing import Any

from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import public
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.compiled_graph import CompiledGraph
from rowsparse.transforms.symbolic import Graph, Signatures, is_recording


class Fused:
    """A traced function for one signature."""

    def __init__(self, graph: Graph):
        self.graph = graph
        self.compiled = CompiledGraph(graph.inputs, graph.outputs, graph.constants)
        self.warnings = [graph.warnings[n] for n in self.compiled.steps if n in graph.warnings]

    @functools.cached_property
    def may_alias(self) -> bool:
        """Whether a result can be an input, a view of one, or another result."""
        outputs = self.graph.outputs
        return len(set(outputs)) < len(outputs) or not all(y.op and y.op.passes for y in outputs)


def fuse(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, traced once for each signature and run as few kernels as possible.

    A signature is the shapes, types and storage of the arrays, and the values of any bools and
    strings. The number of stored rows and the values of Python numbers are not part of it. The
    Python in `f` runs only while it is traced, so pass in whatever changes.

    >>> import rowsparse as rs
    >>> row_norms = fuse(lambda x: rs.sqrt(rs.sum(x * x, axis=1)))
    >>> row_norms(rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2)))
    array([0., 5., 0.])
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    signatures = Signatures(f, Fused)

    @public
    @functools.wraps(f, updated=())
    def fused(*args: Any, **options: Any) -> Any:
        if is_recording():  # the steps join those of the outer function
            return f(*args, **options)
        traced, values = signatures(args, options)
        for message in traced.warnings:
            fallback.warn(message)
        values += traced.compiled.constants
        results = traced.compiled(values)
        if traced.may_alias:
            results = copy_if_aliased(results, values)
        return tree.unflatten(traced.graph.structure, results)

    return fused
