"""The graphs of operator calls that a symbol holds and that autograd records."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import DENSE, ArrayType
from rowsparse.dtypes import FLOATS
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.exports import named_in_pickles
from rowsparse.mxnet import updates
from rowsparse.mxnet.losses import OUTPUT_LAYERS
from rowsparse.mxnet.operators import OperatorSpec, Option
from rowsparse.ops.storage import with_type
from rowsparse.program.expr import in_order

S = TypeVar("S", covariant=True)
K = TypeVar("K")


@named_in_pickles
class Call(Generic[S]):
    """A node of a graph, which is either a call of an operator or an input.

    Attributes:
        source: What the graph's owner keeps with the node. A symbol keeps a label, and autograd
            keeps the array that an input stands for.
        op: The operator, or None for an input.
        args: The nodes that give the operator's arrays.
        options: The operator's other arguments, by name.
    """

    __slots__ = ("args", "op", "options", "source")

    def __init__(
        self,
        source: S,
        op: OperatorSpec | None = None,
        args: Sequence["Call[S]"] = (),
        options: Mapping[str, Option] | None = None,
    ):
        self.source, self.op, self.args = source, op, args
        self.options: Mapping[str, Any] = options or {}  # each operator's have their own types

    def result_type(self, types: Sequence[ArrayType]) -> ArrayType:
        """Return the type of this call's result for inputs of `types`, without running it."""
        op, options = self.op, self.options
        assert op
        if op.name in updates.TABLE:
            return types[0]
        return rs.explain(lambda *xs: op.function(*xs, **options), *types).result


def run(op: OperatorSpec, values: Sequence[Array], options: Mapping[str, Option]) -> Array:
    """Return the result of `op` on `values`. An optimizer update acts on a copy of its weight."""
    if op.name in updates.TABLE:
        values = [rs.identity(values[0]), *values[1:]]
    return op.function(*values, **options)


def evaluate(roots: Sequence[Call[S]], value_of: Callable[[Call[S]], Array]) -> list[Array]:
    """Run a graph and return the values of `roots`. `value_of` gives the value of each input."""
    known: dict[Call[S], Array] = {}
    for call in in_order(roots):
        args = [known[arg] for arg in call.args]
        known[call] = run(call.op, args, call.options) if call.op else value_of(call)
    return [known[root] for root in roots]


def differentiate(
    roots: Sequence[Call[S]],
    value_of: Callable[[Call[S], Mapping[K, Array]], Array],
    variables: Mapping[K, Array],
) -> tuple[list[Array], Callable[[Sequence[Array | float]], dict[K, Array]]]:
    """Return the values of `roots`, and a function from their head gradients to the variables'.

    `value_of` gives the value of each input, given stand-ins for `variables`.
    """
    # An output layer passes back its loss's gradient even if no gradient reaches it.
    losses = [call for call in in_order(roots) if call.op and call.op.name in OUTPUT_LAYERS]
    hidden = [call for call in losses if call not in roots]
    values, pullback = rs.vjp(
        lambda traced: evaluate([*roots, *hidden], lambda call: value_of(call, traced)), variables
    )
    return values[: len(roots)], lambda heads: pullback([*heads, *[0.0] * len(hidden)])[0]


def check_request(request: str) -> str:
    """Return `request` if it is a valid `grad_req`, and raise `ValueError` otherwise."""
    if request not in ("write", "add", "null"):
        raise ValueError(f"grad_req must be 'write', 'add' or 'null', not {request!r}")
    return request


def write(target: Array, value: Array, add: bool = False) -> None:
    """Write `value` into `target`, or add it, converting to the target's storage type and dtype."""
    stype = type_of(target).stype
    value = value if stype == DENSE else rs.asarray(value, stype)
    with no_fallback_warnings():
        value = value if target.dtype in FLOATS else with_type(value, target.dtype)
        rs.identity(value, out=target, accumulate=add)
