"""Calls that have been written down: a symbol, or what autograd has recorded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import DENSE, ArrayType
from rowsparse.dtypes import FLOATS
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.mxnet import updates
from rowsparse.mxnet.operators import OperatorSpec
from rowsparse.ops.storage import with_type
from rowsparse.program.expr import in_order


class Call:
    """With no `op`, it is an input."""

    __slots__ = ("args", "op", "options", "source")

    def __init__(
        self,
        source: Any,
        op: OperatorSpec | None = None,
        args: Sequence["Call"] = (),
        options: Any = None,
    ):
        self.source, self.op, self.args, self.options = source, op, args, options

    def result_type(self, types: Sequence[ArrayType]) -> ArrayType:
        op, options = self.op, self.options
        assert op
        if op.name in updates.TABLE:
            return types[0]
        return rs.explain(lambda *xs: op.function(*xs, **options), *types).result


def run(op: OperatorSpec, values: Sequence[Array], options: Mapping[str, Any]) -> Array:
    """An update gives a new weight."""
    if op.name in updates.TABLE:
        values = [rs.identity(values[0]), *values[1:]]
    return op.function(*values, **options)


def evaluate(roots: Sequence[Call], value_of: Callable[[Call], Array]) -> list[Array]:
    known: dict[Call, Array] = {}
    for call in in_order(roots):
        args = [known[arg] for arg in call.args]
        known[call] = run(call.op, args, call.options) if call.op else value_of(call)
    return [known[root] for root in roots]


def check_request(request: Any) -> str:
    if request not in ("write", "add", "null"):
        raise ValueError(f"grad_req must be 'write', 'add' or 'null', not {request!r}")
    return request


def write(target: Array, value: Array, add: bool = False) -> None:
    """Into an array of any storage and type."""
    stype = type_of(target).stype
    value = value if stype == DENSE else rs.asarray(value, stype)
    with no_fallback_warnings():
        value = value if target.dtype in FLOATS else with_type(value, target.dtype)
        rs.identity(value, out=target, accumulate=add)
