"""Traces a Python function into a graph without using data, once for each signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeGuard, TypeVar

import numpy as np

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.reads import arrays_read
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import DENSE, NUMBER, ArrayType, array_type
from rowsparse.backends import CPU, backend
from rowsparse.dtypes import NUMBERS
from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import CallContext, current_call, tensor_arguments
from rowsparse.engine.composite import Composite
from rowsparse.engine.dispatch import apply, operand, type_of
from rowsparse.engine.graph import Node
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Trace, Tracer
from rowsparse.exports import named_in_pickles
from rowsparse.program.expr import in_order
from rowsparse.sizes import Size, substituted
from rowsparse.transforms.captures import Captures, Conversion, as_it_is_now, state_of

T = TypeVar("T")

# What a traced function may be given: arrays and numbers, or values that count as themselves.
Argument: TypeAlias = tree.ArrayTree | Hashable

MOST_SIGNATURES = 256  # the number of signatures that one function remembers
_FLOAT = type_of(0.0)
_NONE_FIXED: frozenset[int] = frozenset()
_OWN_SPARSE = (RowSparseArray, CSRArray)
_STATIC = (bool, str, np.bool_, np.dtype, range, type(Ellipsis))  # these count by value

_recording: ContextVar[GraphTrace | None] = ContextVar("recording", default=None)
current_graph_trace = _recording.get  # returns the running `GraphTrace`, or None

# The public call that has last handed over to a function of the user's, within a trace.
_caller_of_user: ContextVar[CallContext | None] = ContextVar("caller_of_user", default=None)


def call_user(f: Callable[..., T], args: Sequence[Any], options: Mapping[str, Any]) -> T:
    """Call a user's function on traced arguments, in a way that `user_is_running` can tell."""
    before = _caller_of_user.get()
    try:
        _caller_of_user.set(current_call())
        return f(*args, **options)
    finally:
        _caller_of_user.set(before)


def user_is_running() -> bool:
    """Return whether the user's own code is running, and not a public function that it called."""
    call = current_call()
    return call is None or call is _caller_of_user.get() or call.runs_user_function


def trace_again() -> None:
    """Keep the running trace out of the cache, so that the next call traces the function again.

    This is for a trace that has captured a value that may be different at the next call.
    """
    if trace := current_graph_trace():
        trace.reusable = False


class GraphTracer(Tracer):
    """A tracer that stands for a node of a graph, of which only the type is known."""

    __slots__ = ("node",)
    _trace: GraphTrace

    def __init__(self, trace: GraphTrace, node: Node):
        self._trace, self._type, self.node = trace, node.type, node

    def _is_argument(self) -> bool:
        return self.node in self._trace.arguments

    def _is_from_lookup(self, swapped: bool) -> bool:
        node = _before_swap(self.node) if swapped else self.node
        return node is not None and node.row_ndim == 1

    def _concrete(self, purpose: str) -> NoReturn:
        raise TypeError(
            f"cannot {purpose} {self!r}: the function is traced once, without values. Write the "
            "choice with operators such as where and maximum, or pass it in as a bool"
        )

    def _constant(self, name: str, *others: Tracer) -> NoReturn:
        wanted = [x.node for x in (self, *others) if self._trace.owns(x)]
        sources = set(in_order(wanted)).intersection(self._trace.inputs)
        if sources and all(node.type.stype == NUMBER for node in sources):
            raise _NeedsValues(self._trace, sources)
        super()._constant(name)

    def __index__(self) -> int:
        self._constant("an integer that Python uses")


def _before_swap(node: Node) -> Node | None:
    """Return the node whose last two axes `node` swaps, if it does that and nothing else."""
    is_swap = node.op is not None and node.op.swaps_last_axes
    keeps_storage = is_swap and (node.types[0].stype == DENSE or node.type.stype != DENSE)
    return node.args[0] if keeps_storage else None


class _NeedsValues(BaseException):
    """A request to start `trace` again, with the Python numbers at `nodes` as constants."""

    def __init__(self, trace: GraphTrace, nodes: set[Node]):
        self.trace, self.nodes = trace, nodes


class GraphTrace(Trace):
    """A trace that records a graph, whose inputs have the given `types`.

    It makes one node for each distinct call, unless one of the `known` nodes is that call.
    """

    has_constants = True
    owner: object = None  # the leaves of the call that it traces, which identify that call
    arguments: Sequence[Node] = ()  # the inputs that the function must not change in place

    def __init__(self, types: Sequence[ArrayType], known: Sequence[Node] = ()):
        super().__init__()
        self.inputs = [Node(t) for t in types]
        self.reusable = True  # see `trace_again`
        self.constants: dict[Node, Operand] = {}
        self.warnings: dict[Node, str] = {}
        self.read: list[Any] = []  # see `arrays_read`
        # Each array that is a constant, with its node, its state and a copy, from when it was used.
        self._arrays: list[tuple[Operand, Node, Hashable, Operand]] = []
        self._nodes: dict[Hashable, Node] = {(node.op, node.args): node for node in known}

    def owns(self, x: Operand) -> TypeGuard[GraphTracer]:
        """Return whether `x` is a tracer of this trace."""
        return isinstance(x, GraphTracer) and x._trace is self

    def node(self, x: Operand) -> Node:
        """Return the node for `x`. Anything but a tracer of this trace becomes a constant."""
        if self.owns(x):
            return x.node
        key: Any = (type(x), repr(x)) if isinstance(x, int | float) else (id(x), state_of(x))
        if key not in self._nodes:
            constant = x
            if isinstance(x, SparseArray) and Size in map(type, x._type.shape):
                constant = x._of(x._data, x._pattern, substituted(x._type, int))
            self._nodes[key] = node = Node(type_of(constant))
            self.constants[node] = constant
            if isinstance(constant, np.ndarray | SparseArray):
                self._arrays.append((x, node, key[1], as_it_is_now(constant)))
        return self._nodes[key]

    def close(self) -> None:
        """End the trace. A constant that was changed after its use keeps the values that it had."""
        self.open = False
        for x, node, state, copy in self._arrays:
            if state_of(x) != state:
                self.constants[node] = copy
        self._arrays = []

    def as_traced(self, x: Operand) -> Operand:
        """Return a tracer for a constant, so that the calls on it are recorded and not run."""
        return x if isinstance(x, Tracer) else GraphTracer(self, self.node(x))

    def as_number(self, size: Size) -> GraphTracer:
        """Return a tracer for a size as a Python float. The size itself is kept as its constant."""
        if size.terms not in self._nodes:
            self._nodes[size.terms] = node = Node(_FLOAT)
            self.constants[node] = size  # type: ignore[assignment]
        return GraphTracer(self, self._nodes[size.terms])

    def process(self, op: Operator, args: Sequence[Operand]) -> GraphTracer:
        key = op, tuple(map(self.node, args))
        if op.swaps_last_axes and (before := _before_swap(key[1][0])):
            return GraphTracer(self, before)
        if isinstance(op, Composite) and key not in self._nodes:
            return op.steps(apply, *args)
        if key not in self._nodes:
            self._nodes[key] = Node(op.infer(*(arg.type for arg in key[1])), *key)
        node = self._nodes[key]
        if not fallback.fallback_warnings_are_off() and (
            warning := fallback.describe(op, node.types, node.type)
        ):
            self.warnings[node] = warning
        return GraphTracer(self, node)


class Graph(NamedTuple):
    """A traced function, from its arguments' arrays and numbers to the leaves of its result."""

    inputs: list[Node]
    names: list[str]  # a name for each input, such as "args[0]"
    constants: dict[Node, Operand]  # the values that the function took from its closure
    outputs: list[Node]
    structure: tree.Structure  # the result's
    warnings: dict[Node, str]  # the text of the warning for each call that falls back to dense


@named_in_pickles
class Signatures(Generic[T]):
    """A cache that traces `f` for each new signature, and keeps what `prepare` makes of the graph.

    In a signature, arrays count by type. So do Python numbers, unless an operator has needed one as
    a constant. Anything else, such as a bool or a string, counts by value. If `abstract` is set, an
    `ArrayType` may stand for an array. With `defers_reads`, tables are unwrapped without their
    deferred optimizer steps, so the caller must call `ArgumentConverter.catch_up` before it runs.
    With `watches_captures`, all traces are dropped when a value in the closure of `f` changes.
    """

    _count = 0  # of the traces that are kept

    def __init__(
        self,
        f: Callable[..., Result],
        prepare: Callable[[Graph], T],
        abstract: bool = False,
        defers_reads: bool = False,
        watches_captures: bool = False,
    ):
        self._f, self._prepare, self._abstract = f, prepare, abstract
        self._defers_reads = defers_reads
        self._captures = Captures() if watches_captures else None
        self._functions: list[object] = []  # what the known traces depend on, besides `f`
        # For each structure of arguments, the leaves that are numbers and must count by value.
        self._fixed: dict[tree.Structure, frozenset[int]] = {}
        self._known: dict[Hashable, T] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle keeps, which is no trace."""
        return {k: vars(self)[k] for k in ("_f", "_prepare", "_abstract", "_defers_reads")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["_abstract"], state.get("_defers_reads", False)
        Signatures.__init__(self, state["_f"], state["_prepare"], *options, watches_captures=True)
        self._forget()

    def __call__(
        self, args: tuple[Argument, ...], options: Mapping[str, Argument]
    ) -> tuple[T, list[Operand]]:
        """Return what was prepared for these arguments, and the values of its graph's inputs."""
        leaves, structure = tree.flatten((args, options))
        if self._captures and self._captures.have_changed():
            self._forget()
        device = backend()
        while True:
            fixed = self._fixed.get(structure, _NONE_FIXED) if self._fixed else _NONE_FIXED
            # The key has two entries, and then one for each leaf.
            values, key = {}, [(fallback.fallback_warnings_are_off(), device), structure]
            for k, x in enumerate(leaves):
                if k in fixed and isinstance(x, GraphTracer) and x._type.stype == NUMBER:
                    x._constant("an argument")
                kind = type(x)
                if kind is float and k not in fixed:  # first, as an optimizer passes many
                    values[k] = x
                    key.append(_FLOAT)
                elif kind is np.ndarray and x.dtype in NUMBERS and device is CPU:
                    values[k] = x
                    key.append((x.shape, x.dtype, DENSE))  # which is equal to its `ArrayType`
                elif kind in _OWN_SPARSE and device is CPU:
                    values[k] = x
                    key.append(x._type)
                elif isinstance(x, _STATIC) or callable(x) or (k in fixed and kind in (int, float)):
                    key.append((kind, x))
                elif kind is ArrayType and self._abstract:
                    values[k] = x
                    key.append(x)
                else:
                    if self._defers_reads and holds_tensors(x):
                        tensor_arguments().unwrap_behind(x, "an argument")
                    values[k] = x = operand(x, "an argument")
                    key.append(type_of(x))
            prepared = self._known.get(tuple(key))
            if prepared is not None:
                return prepared, list(values.values())
            try:
                prepared = self._new(key, list(values), leaves, structure)
            except _NeedsValues as need:
                if need.trace.owner is not leaves:
                    raise
                pairs = zip(values, need.trace.inputs, strict=True)
                needed = {k for k, node in pairs if node in need.nodes}
                if needed <= fixed:
                    raise TypeError("a constant of the trace cannot be differentiated") from None
                self._fixed[structure] = fixed | needed
                continue
            return prepared, list(values.values())

    def _new(
        self, key: list[Any], places: list[int], leaves: list[Argument], structure: tree.Structure
    ) -> T:
        """Trace and prepare for a new signature, whose traced leaves are at `places`."""
        trace = GraphTrace([array_type(*key[k + 2]) for k in places])
        prepared = self._prepare(self._trace(trace, places, leaves, structure))
        if self._keeps(trace, leaves):
            self._known[tuple(key)] = prepared
        return prepared

    def _keeps(self, trace: GraphTrace, leaves: list[Argument]) -> bool:
        """Return whether a finished trace can be used again, and if so make room for it."""
        if not trace.reusable or any(isinstance(x, Tracer) for x in trace.constants.values()):
            return False
        if self._count >= MOST_SIGNATURES:
            self._forget()
        if self._captures:
            read, trace.read = trace.read, []
            watched = [*self._functions, *filter(callable, leaves)]
            watched += {id(x): Conversion(x) for x in read if Conversion.can_watch(x)}.values()
            captures = Captures([self._f, *watched])
            if captures.misses_changes_to(read):
                return False
            self._functions, self._captures = watched, captures
        self._count += 1
        return True

    def _forget(self) -> None:
        self._known, self._functions, self._count = {}, [], 0

    def _trace(
        self,
        trace: GraphTrace,
        places: list[int],
        leaves: list[Argument],
        structure: tree.Structure,
    ) -> Graph:
        """Call `f` with tracers for the leaves at `places`, and return the graph."""
        trace.owner, nodes = leaves, dict(zip(places, trace.inputs, strict=True))
        traced = [GraphTracer(trace, nodes[k]) if k in nodes else x for k, x in enumerate(leaves)]
        args, options = tree.unflatten(structure, traced)
        outer = _recording.get(), arrays_read.get()
        try:
            _recording.set(trace)
            arrays_read.set(trace.read)
            results, out_structure = tree.flatten(call_user(self._f, args, options))
            outputs = [trace.node(operand(y, "the result")) for y in results]
        finally:
            try:
                _recording.set(outer[0])
            finally:  # Ctrl-C may come between the two.
                arrays_read.set(outer[1])
            trace.close()
        trace.owner = None
        names = [
            name
            for child, label in zip(structure.children, ("args", "kwargs"), strict=True)
            for name in tree.names(child, label)
        ]
        return Graph(
            trace.inputs,
            [names[k] for k in nodes],
            trace.constants,
            outputs,
            out_structure,
            trace.warnings,
        )
