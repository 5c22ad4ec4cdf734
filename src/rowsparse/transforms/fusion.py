"""The `fuse` transformation, which compiles a function into as few kernels as possible."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import array_type
from rowsparse.backends import CPU, backend
from rowsparse.dtypes import NUMBERS
from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import current_call, public
from rowsparse.sizes import Assumptions, Size, Values, Variable, variables_within
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.compiled_graph import CompiledGraph
from rowsparse.transforms.symbolic import (
    Argument,
    Graph,
    GraphTrace,
    Signatures,
    call_user,
    current_graph_trace,
    user_is_running,
)
from rowsparse.transforms.varying import (
    LEAST_SIZE,
    GraphAtSizes,
    VaryingGraph,
    without_sizes,
)

_MOST_SIZES = 1024  # the signatures that are remembered for a quick look-up


class Fused:
    """A function that has been traced for one signature, with its compiled graph and warnings."""

    is_kept = False  # whether later calls may use it

    def __init__(self, graph: Graph):
        self.graph = graph
        self.compiled = CompiledGraph(graph.inputs, graph.outputs, graph.constants)
        self.warnings = [graph.warnings[n] for n in self.compiled.steps if n in graph.warnings]
        outputs = graph.outputs
        # Whether a result can be an input, a view of one, or another result.
        self.may_alias = len(set(outputs)) < len(outputs) or not all(
            y.op and y.op.passes for y in outputs
        )

    def at(self, varying: VaryingGraph, sizes: Values) -> "Fused":
        """Return this function for some sizes, if `varying` is its graph."""
        other = object.__new__(Fused)
        vars(other).update(vars(self), compiled=GraphAtSizes(varying, sizes))
        return other


class _VaryingSignatures(Signatures[Fused]):
    """The signatures of a fused function, which share a trace if they differ only in sizes."""

    def __init__(self, f: Callable[..., Result]):
        super().__init__(f, Fused, defers_reads=True, watches_captures=True)
        self._forget()

    def __call__(
        self, args: tuple[Argument, ...], options: Mapping[str, Argument]
    ) -> tuple[Fused, list[Operand]]:
        """Look plain arrays and floats up by a key that is quicker to make than their signature."""
        key: list[Any] = [fallback.fallback_warnings_are_off()]
        values: list[Operand] = []
        if options or self._fixed or backend() is not CPU or not _describe(args, key, values):
            return super().__call__(args, options)
        fused = self._plain.get(plain := tuple(key))
        if fused is None or (self._captures and self._captures.have_changed()):
            fused, values = super().__call__(args, options)
            if fused.is_kept:
                _remember(self._plain, plain, fused)
        return fused, values

    def _forget(self) -> None:
        super()._forget()
        self._plain: dict[Hashable, Fused] = {}
        # The traces for each signature without its sizes, or None if it needs true integers.
        self._varying: dict[Hashable, list[tuple[Fused, VaryingGraph]] | None] = {}

    def _new(
        self, key: list[Any], places: list[int], leaves: list[Argument], structure: tree.Structure
    ) -> Fused:
        general, sizes = list(key), list[int]()
        for k in places:
            general[k + 2] = without_sizes(key[k + 2], sizes)
        traces = self._varying.get(tuple(general), [])
        if traces is None or not sizes:
            return self._with_integers(key, places, leaves, structure)
        for shared, varying in traces:
            if values := varying.values_for(sizes):
                return _remember(self._known, tuple(key), shared.at(varying, values))
        # If this fails, a trace with integers either works or gives the plainest error.
        with suppress(Exception):
            types = [general[k + 2] for k in places]
            trace, shared, varying = self._trace_varying(types, sizes, places, leaves, structure)
            shared.is_kept = self._keeps(trace, leaves)
            fused = shared.at(varying, varying.values_for(sizes) or {})
            if not shared.is_kept:
                return fused
            others = self._varying.get(tuple(general)) or ()
            self._varying[tuple(general)] = [(shared, varying), *others]
            return _remember(self._known, tuple(key), fused)
        fused = self._with_integers(key, places, leaves, structure)
        self._varying[tuple(general)] = None
        return fused

    def _trace(self, trace: GraphTrace, *call: Any) -> Graph:
        trace.arguments = trace.inputs
        return super()._trace(trace, *call)

    def _with_integers(self, key: list[Any], *call: Any) -> Fused:
        fused = super()._new(key, *call)
        fused.is_kept = tuple(key) in self._known
        return fused

    def _trace_varying(
        self, types: list[Any], sizes: list[int], *call: Any
    ) -> tuple[GraphTrace, Fused, VaryingGraph]:
        """Trace with a `Size` for each None in the shapes of `types`. `call` is for `_trace`."""
        variables = {n: Variable(n, LEAST_SIZE) for n in sizes}
        stand_for = [variables[n] for n in sizes]
        symbols = map(Size.of, stand_for)
        shapes: Any = [tuple([next(symbols) if n is None else n for n in t[0]]) for t in types]
        trace = GraphTrace([array_type(s, *t[1:]) for s, t in zip(shapes, types, strict=True)])
        values = {variable: n for n, variable in variables.items()}
        with Assumptions(values, user_is_running, trace.as_number, trace.as_traced) as assumptions:
            fused = Fused(self._trace(trace, *call))
            variables_within(tuple(x.op for x in fused.compiled.steps))  # fixes any that are hidden
        return trace, fused, VaryingGraph(fused.compiled, assumptions, stand_for)


def _remember(known: dict[Hashable, Fused], key: Hashable, fused: Fused) -> Fused:
    if len(known) >= _MOST_SIZES:
        known.clear()
    known[key] = fused
    return fused


def _describe(items: Iterable[Any], key: list[Any], values: list[Operand]) -> bool:
    """Add a tree's structure and types to `key`, and its leaves to `values`, if all are plain."""
    for x in items:
        if (kind := type(x)) is np.ndarray and x.dtype in NUMBERS:
            key += x.shape, x.dtype
        elif kind is CSRArray or kind is RowSparseArray:
            key.append(x._type)
        elif kind is float:
            key.append(kind)
        elif kind is list or kind is tuple or kind is dict:
            key += kind, tuple(x) if kind is dict else len(x)
            if not _describe(x.values() if kind is dict else x, key, values):
                return False
            continue
        else:
            return False
        values.append(x)
    return True


def fuse(f: Callable[..., Result]) -> Callable[..., Result]:
    """Return a version of `f` that is traced once for each signature and runs as fused kernels.

    A signature is the shapes, types and storage of the arrays, and the values of any bools and
    strings. The number of stored rows and the values of Python numbers are not part of it. Nor is
    a batch size or a number of ids, unless `f` reads it. The Python in `f` runs only while it is
    traced. It is traced again when a variable, attribute or item that it reads has changed, so it
    is quicker to pass in whatever changes.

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
    signatures = _VaryingSignatures(f)

    @public
    @functools.wraps(f, updated=())
    def fused(*args: Argument, **options: Argument) -> Result:
        if current_graph_trace():  # the steps join those of the outer function
            return call_user(f, args, options)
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
