"""Finds which rows of a table a graph reads, so that only those need to be caught up first."""

from collections.abc import Collection, Sequence

from rowsparse.arrays.types import DENSE, ROW_SPARSE
from rowsparse.engine.graph import Node, sorted_terms
from rowsparse.engine.rowwise import RowFormula, RowReduction


def rows_needed(table: Node, steps: Sequence[Node], outputs: Collection[Node]) -> list[Node] | None:
    """Return nodes whose ids include all rows of `table` that matter, or None if any row may.

    A sparse node stands for its `indices`. `steps` are the graph's, in their order.
    """
    same_rows = {table}  # the dense nodes whose row `i` depends on no other row of the table
    found: dict[Node, None] = {}
    for node in steps:
        assert node.op
        for k in (k for k, x in enumerate(node.args) if x in same_rows):
            if (ids := node.op.rows_read().get(k)) is not None:
                found[node.args[ids]] = None
            elif not _keeps_rows(node, node.args[k]):
                return None
            elif node.type.stype == DENSE:
                same_rows.add(node)
            elif node.type.stype == ROW_SPARSE and node.support:
                found |= dict.fromkeys(_stored_rows(term[0]) for term in sorted_terms(node.support))
            else:
                return None
    return list(found) if same_rows.isdisjoint(outputs) else None


def _keeps_rows(node: Node, x: Node) -> bool:
    """Return whether each row of `node` depends only on the same row of its argument `x`."""
    op, shape = node.op, node.type.shape
    if isinstance(op, RowReduction):
        return 0 not in op.axes
    is_formula = isinstance(op, RowFormula) and op.fuses(*node.types)
    return is_formula and op.sources(x.type.shape, shape)[:1] == [0]  # type: ignore[union-attr]


def _stored_rows(x: Node) -> Node:
    """Return a node whose ids include the rows that the row-sparse `x` stores.

    If an argument of `x` names those rows, that argument is returned, so `x` need not be computed.
    """
    return x if x.op is None or x.op.stored_rows_from is None else x.args[x.op.stored_rows_from]
