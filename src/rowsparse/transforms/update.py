"""Compiles an update rule into one in-place pass over the rows that a gradient stores."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Operand, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, ROW_SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.dtypes import FLOATS, HALVES, INT64, compute_type, is_number, promote
from rowsparse.engine import tree
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.graph import Node
from rowsparse.engine.loop_plan import BoundKernel, Layout, LoopPlan
from rowsparse.engine.lower import VALUES, Domain, Lowering
from rowsparse.engine.tracing import Tracer, untraced
from rowsparse.exports import named_in_pickles
from rowsparse.ops.constants import constant_number
from rowsparse.ops.storage import asarray, with_type
from rowsparse.program.rounding import rounded_for_table
from rowsparse.transforms.symbolic import Argument, Graph, Signatures
from rowsparse.transforms.writable import WritableArray, check_no_overlap


@named_in_pickles
class RowUpdate:
    """An in-place update of tables by a rule, as `row_update` returns it.

    If `widen` is set, the rule sees its gradient in a type of at least float32's precision. If
    `every_row` is set, the rows that a sparse gradient lacks are updated too, with a zero gradient.
    """

    def __init__(self, rule: Callable[..., Result], widen: bool = False, every_row: bool = False):
        if not callable(rule):
            raise TypeError(f"rule must be a function, not {rule!r}")
        functools.update_wrapper(self, rule, updated=())
        lower = functools.partial(_UpdateKernel, every_row=every_row)
        self._signatures = Signatures(
            functools.partial(_new_rows, rule, widen), lower, abstract=True, watches_captures=True
        )

    @public
    def __call__(self, gradient: ArrayLike, /, *tables: ArrayLike, **scalars: Argument) -> None:
        """Apply the rule to the rows that the gradient stores, changing the tables in place.

        Args:
            gradient: A dense or sparse array. A CSR one is converted to row-sparse.
            *tables: Dense arrays, each with the gradient's shape or one value for each row.
            **scalars: The rule's keyword arguments, such as a learning rate.

        Raises:
            TypeError: If there is no table, a table is not a dense array of numbers, the rule gives
                floats for an integer table, or `grad`, `vjp` or `fuse` is tracing the gradient.
            ValueError: If a table is read-only, overlaps another or has the wrong shape, or if the
                rule's results do not match the tables or mix different rows.
        """
        if not tables:
            raise TypeError("a row update takes the gradient and then at least one table")
        checked = [WritableArray(x, f"table {k}") for k, x in enumerate(tables)]
        check_no_overlap(checked)
        for name, x in scalars.items():
            if isinstance(x, np.generic | np.ndarray) and not x.shape and is_number(x.dtype):
                scalars[name] = constant_number(x, name)
        g = untraced(array_operand(gradient, "the gradient"))
        if isinstance(g, Tracer):
            raise TypeError("a row update changes arrays in place, so it cannot be traced")
        if type_of(g).stype == CSR:
            g = asarray(g, ROW_SPARSE)
        arrays = [table.array for table in checked]
        kernel, values = self._signatures((g, arrays, None), scalars)
        program, operands, _, rows, width = kernel.bind(values, arrays)
        update = functools.partial(backend().run, program, operands, rows, width)
        # Strided tables are written one after another, and the others by a single launch.
        if all(x.flags.c_contiguous for x in arrays):
            return update()
        return without_ctrl_c(update)

    def _layout(
        self,
        gradient: ArrayType,
        tables: Sequence[ArrayType],
        scalars: Mapping[str, Argument],
        seeded: bool,
    ) -> tuple[Layout, list[float]] | None:
        """Trace the rule for arguments of these types, and return its layout and its constants.

        The layout's sources are positions in this sequence: the gradient, the tables, the seed if
        `seeded`, the scalars that are numbers, and the constants. With a seed, half precision is
        rounded stochastically. The result is None if the kernel cannot be bound in advance, as when
        the rule captures an array.
        """
        kernel, values = self._signatures((gradient, list(tables), 0 if seeded else None), scalars)
        numbers = sum(type(x) in (int, float) for x in scalars.values())
        return kernel.layout() if len(values) == 1 + len(tables) + seeded + numbers else None


def row_update(rule: Callable[..., tree.ArrayTree]) -> RowUpdate:
    """Turn `rule(g, *tables, **scalars)`, which returns the new tables, into an in-place update.

    The update makes one pass over the rows that the gradient stores (all, if it is dense), and
    leaves the others bit for bit. A table has the gradient's shape, or one value for each row.

    Args:
        rule: A function that may use elementwise operators and reductions along a row. It is traced
            once for each signature, as in `fuse`.

    Returns:
        A function that takes the rule's arguments, writes to the tables and returns None.

    Raises:
        TypeError: If `rule` is not callable.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> @rs.row_update
        ... def sgd(g, w, *, lr):
        ...     return w - lr * g
        >>> weight = np.ones((3, 1))
        >>> sgd(rs.RowSparseArray([[4.0]], [1], (3, 1)), weight, lr=0.5)
        >>> weight.ravel()
        array([ 1., -1.,  1.])
    """
    return RowUpdate(rule)


@named_in_pickles
def _new_rows(
    rule: Callable[..., tree.ArrayTree],
    widen: bool,
    g: Array,
    tables: list[Tracer],
    seed: Tracer | None,
    /,
    **scalars: Argument,
) -> tuple[list[Array], Tracer | None]:
    """Call the rule on tracers, and check its new tables. This is the function that is traced.

    The seed is returned with the tables, so that its node can be found among the graph's outputs.
    """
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
    """Return whether `shape` can be broadcast to the shape `to`."""
    return len(shape) <= len(to) and all(
        n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False)
    )


@named_in_pickles
class _UpdateKernel:
    """A traced rule, lowered to one loop over the gradient's stored rows, or over every row."""

    def __init__(self, graph: Graph, every_row: bool = False):
        results, seed = tree.unflatten(graph.structure, graph.outputs)
        g, *tables = graph.inputs[: 1 + len(results)]
        domain = Domain(g.type.shape, min(g.type.ndim, 1), None if every_row else g.support)
        lowering, stores = Lowering(domain), {}
        for k, (table, new) in enumerate(zip(tables, results, strict=True)):
            if new is table:
                continue
            axes, dtype = domain.axes(table.type.shape), table.type.dtype
            pairs = zip(axes[::-1], table.type.shape[::-1], new.type.shape[::-1], strict=False)
            value = lowering.value(new, tuple(a if n == m else None for a, m, n in pairs)[::-1])
            slot = lowering.slot(table, axes, VALUES)
            if seed and dtype in HALVES:
                bits = lowering.value(seed, ()).cast(INT64)
                value = rounded_for_table(value, dtype, slot, bits, k)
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

    def layout(self) -> tuple[Layout, list[float]] | None:
        """Return the loop's layout, whose sources are the graph's inputs, and the constants."""
        layout = self._loop_plan.layout()
        numbers = [x for x in self._constants if isinstance(x, int | float)]
        if layout is None or len(numbers) < len(self._constants):
            return None
        sources = [None if leaf is None else self._order[leaf] for leaf in layout.sources]
        return layout._replace(sources=sources), numbers

    def bind(self, values: list[Operand], tables: list[DenseArray]) -> BoundKernel:
        """Bind the kernel to the values of the graph's inputs, which include the `tables`.

        The other operands are copied if writing to the tables could change them.
        """
        values = values + self._constants
        operands = [
            values[k] if 0 < k <= len(tables) else _copy_if_overlapping(values[k], tables)
            for k in self._order
        ]
        return self._loop_plan.bind(operands)


def _copy_if_overlapping(x: Operand, tables: list[DenseArray]) -> Operand:
    """Return `x` untraced, and as a copy if it may share memory with any of the tables."""
    if type(x) is float or type(x) is int:
        return x
    array = untraced(x)
    data = array._data if isinstance(array, SparseArray) else array
    return array.copy() if any(np.may_share_memory(data, table) for table in tables) else array
