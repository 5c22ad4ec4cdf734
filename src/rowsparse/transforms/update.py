"""`row_update`: an update rule as one in-place pass over the rows that a gradient stores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, ROW_SPARSE
from rowsparse.backends import backend
from rowsparse.dtypes import FLOATS, HALVES, INT64, compute_type, is_number, promote
from rowsparse.engine import tree
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.graph import Node
from rowsparse.engine.loop_plan import BoundKernel, LoopPlan
from rowsparse.engine.lower import VALUES, Domain, Lowering
from rowsparse.engine.tracing import Tracer, untraced
from rowsparse.ops.constants import constant_number
from rowsparse.ops.storage import asarray, with_type
from rowsparse.program.expr import position
from rowsparse.program.rounding import round_stochastically
from rowsparse.transforms.symbolic import Graph, Signatures
from rowsparse.transforms.writable import WritableArray, check_no_overlap

PreparedUpdate: TypeAlias = Callable[
    [], None
]  # an update that has been checked, and only has to run


class RowUpdate:
    """See `row_update`. With `widen`, the rule sees its gradient as at least float32."""

    def __init__(self, rule: Callable[..., Any], widen: bool = False):
        if not callable(rule):
            raise TypeError(f"rule must be a function, not {rule!r}")
        functools.update_wrapper(self, rule, updated=())
        self._signatures = Signatures(functools.partial(_new_rows, rule, widen), _UpdateKernel)

    @public
    def __call__(self, gradient: Any, /, *tables: Any, **scalars: Any) -> None:
        if not tables:
            raise TypeError("a row update takes the gradient and then at least one table")
        checked = [WritableArray(x, f"table {k}") for k, x in enumerate(tables)]
        check_no_overlap(checked)
        for name, x in scalars.items():
            if isinstance(x, np.generic | np.ndarray) and not x.shape and is_number(x.dtype):
                scalars[name] = constant_number(x, name)
        self._prepare(gradient, checked, scalars)()

    def _prepare(
        self,
        gradient: Any,
        tables: Sequence[WritableArray],
        scalars: dict[str, Any],
        seed: int | None = None,
    ) -> PreparedUpdate:
        """Given a `seed`, half tables are rounded stochastically."""
        g = untraced(array_operand(gradient, "the gradient"))
        if isinstance(g, Tracer):
            raise TypeError("a row update changes arrays in place, so it cannot be traced")
        if type_of(g).stype == CSR:
            g = asarray(g, ROW_SPARSE)
        arrays = [table.array for table in tables]
        kernel, values = self._signatures((g, arrays, seed), scalars)
        bound = kernel.bind(values, arrays)
        return functools.partial(backend().run, bound.program, bound.operands, *bound[3:])


def row_update(rule: Callable[..., Any]) -> RowUpdate:
    """Turn `rule(g, *tables, **scalars)`, which returns the new tables, into an in-place update.

    The update makes one pass over the rows that the gradient stores (all, if it is dense), and
    leaves the others bit for bit. A table has the gradient's shape, or one value for each row.
    The rule may use elementwise operators and reductions along a row.

    >>> @row_update
    ... def sgd(g, w, *, lr):
    ...     return w - lr * g
    >>> weight = np.ones((3, 1))
    >>> sgd(asarray([[0.0], [4.0], [0.0]], "row_sparse"), weight, lr=0.5)
    >>> weight.ravel()
    array([ 1., -1.,  1.])
    """
    return RowUpdate(rule)


def _new_rows(
    rule: Callable[..., Any],
    widen: bool,
    g: Array,
    tables: list[Array],
    seed: Array,
    /,
    **scalars: Any,
) -> tuple[list[Array], Array]:
    domain = Domain(g.shape, min(g.ndim, 1), None)
    for k, table in enumerate(tables):
        if not domain.fits(table.shape):
            raise ValueError(
                f"table {k} has shape {table.shape}, but needs the gradient's shape {g.shape} or "
                "one value for each of its rows"
            )
    if widen:
        dtype = compute_type(tables[0].dtype)
        g = with_type(g, promote(g.dtype, dtype) if g.dtype in FLOATS else dtype)
    with no_fallback_warnings():
        results = tree.flatten(rule(g, *tables, **scalars))[0]
        if len(results) != len(tables):
            raise ValueError(f"the rule must return {len(tables)} new tables, not {len(results)}")
        for k, table in enumerate(tables):
            new = array_operand(results[k], "the rule's result")
            if not _broadcasts(new.shape, table.shape):
                raise ValueError(
                    f"the rule gives shape {new.shape} for table {k}, of shape {table.shape}"
                )
            if table.dtype not in FLOATS and new.dtype in FLOATS:
                raise TypeError(f"the rule gives {new.dtype} for table {k}, of type {table.dtype}")
            results[k] = new
    return results, seed


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(
        n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False)
    )


class _UpdateKernel:
    """A traced rule, lowered to one walk along the gradient's rows."""

    def __init__(self, graph: Graph):
        results, seed = tree.unflatten(graph.structure, graph.outputs)
        g, *tables = graph.inputs[: 1 + len(results)]
        domain = Domain(g.type.shape, min(g.type.ndim, 1), g.support)
        lowering, stores = Lowering(domain), {}
        for table, new in zip(tables, results, strict=True):
            if new is table:
                continue
            axes, dtype = domain.axes(table.type.shape), table.type.dtype
            pairs = zip(axes[::-1], table.type.shape[::-1], new.type.shape[::-1], strict=False)
            value = lowering.value(new, tuple(a if n == m else None for a, m, n in pairs)[::-1])
            slot = lowering.slot(table, axes, VALUES)
            if seed and dtype in HALVES:
                bits = lowering.value(seed, ()).cast(INT64)
                value = round_stochastically(value, dtype, position(slot), bits)
            stores[slot] = value
        for read in lowering.reads:
            across_rows = read.node in (g, *tables) and read.view[:1] not in ((), domain.shape[:1])
            if read.node.op or across_rows:
                step = read.node.op.name if read.node.op else "a broadcast"
                raise ValueError(f"a rule must treat each row on its own, but {step} here does not")
        self._loop_plan = LoopPlan(lowering, stores, [])
        self._constants = list(graph.constants.values())
        nodes: list[Node] = [*graph.inputs, *graph.constants]
        self._order = [nodes.index(leaf) for leaf in self._loop_plan.leaves]

    def bind(self, values: list[Array], tables: list[Array]) -> BoundKernel:
        """Other operands are copied if writing to the tables could change them."""
        values = values + self._constants
        operands = [
            values[k] if 0 < k <= len(tables) else _copy_if_overlapping(values[k], tables)
            for k in self._order
        ]
        return self._loop_plan.bind(operands)


def _copy_if_overlapping(x: Array, tables: list[Array]) -> Array:
    if type(x) is float or type(x) is int:
        return x
    x = untraced(x)
    data = x._data if isinstance(x, SparseArray) else x
    return x.copy() if any(np.may_share_memory(data, table) for table in tables) else x
