"""The `fuse` transformation, which compiles a function into as few kernels as possible."""

import functools
from collections.abc import Callable

from rowsparse.arrays.base import Result
from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import current_call, public
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.compiled_graph import CompiledGraph
from rowsparse.transforms.symbolic import Argument, Graph, Signatures, current_graph_trace


class Fused:
    """A function that has been traced for one signature, with its compiled graph and warnings."""

    def __init__(self, graph: Graph):
        self.graph = graph
        self.compiled = CompiledGraph(graph.inputs, graph.outputs, graph.constants)
        self.warnings = [graph.warnings[n] for n in self.compiled.steps if n in graph.warnings]

    @functools.cached_property
    def may_alias(self) -> bool:
        """Whether a result can be an input, a view of one, or another result."""
        outputs = self.graph.outputs
        return len(set(outputs)) < len(outputs) or not all(y.op and y.op.passes for y in outputs)


def fuse(f: Callable[..., Result]) -> Callable[..., Result]:
    """Return a version of `f` that is traced once for each signature and runs as fused kernels.

    A signature is the shapes, types and storage of the arrays, and the values of any bools and
    strings. The number of stored rows and the values of Python numbers are not part of it. The
    Python in `f` runs only while it is traced. It is traced again when a variable, attribute or
    item that it reads has changed, so it is quicker to pass in whatever changes.

    Args:
        f: A function written with rowsparse's operators. Its arguments and its result may be
            nested lists, tuples and dicts.

    Returns:
        A function that takes and returns what `f` does, in as few kernels as possible. It raises
        a `TypeError` if `f` needs an array's values while it is traced, as a branch does.

    Raises:
        TypeError: If `f` is not callable.

    Example:
        >>> import rowsparse as rs
        >>> row_norms = rs.fuse(lambda x: rs.sqrt(rs.sum(x * x, axis=1)))
        >>> row_norms(rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2)))
        array([0., 5., 0.])
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    signatures = Signatures(f, Fused, defers_reads=True, watches_captures=True)

    @public
    @functools.wraps(f, updated=())
    def fused(*args: Argument, **options: Argument) -> Result:
        if current_graph_trace():  # the steps join those of the outer function
            return f(*args, **options)
        traced, values = signatures(args, options)
        for message in traced.warnings:
            fallback.warn(message)
        values += traced.compiled.constants
        if (context := current_call()) and context.tensor_arguments:
            context.tensor_arguments.catch_up(traced.compiled, values)
        results = traced.compiled(values)
        if traced.may_alias:
            results = copy_if_aliased(results, values)
        return tree.unflatten(traced.graph.structure, results)

    return fused
