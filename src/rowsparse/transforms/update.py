"""`row_update`: an update rule as one in-place pass over the rows that a gradient stores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, ROW_SPARSE, Array
from rowsparse.backends import backend
from rowsparse.dtypes import FLOATS, NUMBERS
from rowsparse.engine import tree
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.fallback import quietly
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import VALUES, Domain, Lowering
from rowsparse.engine.traced import Traced
from rowsparse.engine.walk import Bound, Walk
from rowsparse.ops.constants import constant_number
from rowsparse.ops.storage import asarray
from rowsparse.transforms.symbolic import Graph, Signatures


class RowUpdate:
    """See `row_update`."""

    def __init__(self, rule: Callable[..., Any]):
        if not callable(rule):
            raise TypeError(f"rule must be a function, not {rule!r}")
        functools.update_wrapper(self, rule, updated=())
        self._signatures = Signatures(functools.partial(_new_rows, rule), _Kernel)

    def __call__(self, gradient: Any, /, *tables: Any, **scalars: Any) -> None:
        run(self._bind(gradient, tables, scalars))

    def _bind(self, gradient: Any, tables: Sequence[Any], scalars: dict[str, Any]) -> Bound:
        """Check everything and compile, so that `run` cannot fail."""
        g = array_operand(gradient, "the gradient")
        if isinstance(g, Traced):
            raise TypeError("a row update changes arrays in place, so it cannot be traced")
        if type_of(g).stype == CSR:
            g = asarray(g, ROW_SPARSE)
        if _check_tables(g, tables):
            g = g.copy()
        for name, x in scalars.items():
            if isinstance(x, np.generic | np.ndarray) and not x.shape and x.dtype in NUMBERS:
                scalars = {**scalars, name: constant_number(x, name)}
        kernel, values = self._signatures((g, *tables), scalars)
        return kernel.bind(values)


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


def run(update: Bound) -> None:
    backend().run(update.program, update.operands, update.rows, update.width)


def _check_tables(g: Array, tables: Sequence[Any]) -> bool:
    """Raise unless the tables can be updated. Returns whether the gradient overlaps one."""
    if not tables:
        raise TypeError("a row update takes the gradient and then at least one table")
    for k, table in enumerate(tables):
        if type(table) is not np.ndarray or table.dtype not in NUMBERS:
            found = table.dtype if type(table) is np.ndarray else type(table).__name__
            raise TypeError(f"table {k} must be a dense NumPy array of numbers, not {found}")
        if not table.flags.writeable:
            raise ValueError(f"table {k} is read-only")
        for j in range(k):
            if np.may_share_memory(table, tables[j]) and np.shares_memory(table, tables[j]):
                raise ValueError(f"tables {j} and {k} share memory")
    data = g._data if isinstance(g, SparseArray) else g
    return any(np.may_share_memory(data, table) for table in tables)


def _new_rows(rule: Callable[..., Any], g: Array, *tables: Array, **scalars: Any) -> list[Array]:
    domain = Domain(g.shape, min(g.ndim, 1), None)
    for k, table in enumerate(tables):
        if not domain.fits(table.shape):
            raise ValueError(
                f"table {k} has shape {table.shape}, but needs the gradient's shape {g.shape} or "
                "one value for each of its rows"
            )
    with quietly():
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
    return results


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(
        n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False)
    )


class _Kernel:
    """A traced rule, lowered to one walk along the gradient's rows."""

    def __init__(self, graph: Graph):
        g, *tables = graph.inputs[: 1 + len(graph.outputs)]
        domain = Domain(g.type.shape, min(g.type.ndim, 1), g.support)
        lowering, stores = Lowering(domain), {}
        own_rows = {table: domain.axes(table.type.shape) for table in tables}
        for (table, axes), new in zip(own_rows.items(), graph.outputs, strict=True):
            if new is not table:
                pairs = zip(axes[::-1], table.type.shape[::-1], new.type.shape[::-1], strict=False)
                new_axes = tuple(a if n == m else None for a, m, n in pairs)[::-1]
                stores[lowering.slot(table, axes, VALUES)] = lowering.value(new, new_axes)
        for read in lowering.reads:
            across_rows = read.node in (g, *tables) and read.view[:1] not in ((), domain.shape[:1])
            if read.node.op or across_rows:
                step = read.node.op.name if read.node.op else "a broadcast"
                raise ValueError(f"a rule must treat each row on its own, but {step} here does not")
        self._walk = Walk(lowering, stores, [])
        self._graph = graph

    def bind(self, values: Sequence[Array]) -> Bound:
        known: dict[Node, Array] = dict(zip(self._graph.inputs, values, strict=True))
        known.update(self._graph.constants)
        return self._walk.bind([known[leaf] for leaf in self._walk.leaves])
