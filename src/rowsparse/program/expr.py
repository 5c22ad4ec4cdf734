"""Expressions over the elements of one row.

An expression is *narrow* (one value per row) or *wide* (one per column); narrow values broadcast.
Which it is follows from the buffers that it loads, so one formula serves both.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from rowsparse.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT64,
    DType,
    compute_type,
    sum_type,
)
from rowsparse.sizes import Size


class Expr:
    """A node of an expression graph. Python numbers take the type of the other operand.

    Nodes compare and hash by identity, so elementwise equality is the method `equals`.

    Attributes:
        op: The name of a primitive, a reduction, or a leaf such as "load" or "const".
        dtype: The type of the result.
        args: The operands.
        attr: The static argument of `op`, if it has one: a buffer's slot, a constant's value, the
            half type to round to, or the primitive that a reduction combines with.
    """

    __slots__ = ("args", "attr", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None):
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr

    def __add__(self, other: ExprLike) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: ExprLike) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: ExprLike) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: ExprLike) -> Expr:
        """Divide by `other`. Integers truncate, and give an arbitrary value for a zero divisor."""
        return call("div", self, other)

    def __rtruediv__(self, other: ExprLike) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __and__(self, other: ExprLike) -> Expr:
        return call("and", self, other)

    def __or__(self, other: ExprLike) -> Expr:
        return call("or", self, other)

    def __xor__(self, other: ExprLike) -> Expr:
        return call("xor", self, other)

    def __lshift__(self, other: ExprLike) -> Expr:
        return call("shl", self, other)

    def __rshift__(self, other: ExprLike) -> Expr:
        return call("shr", self, other)

    def __lt__(self, other: ExprLike) -> Expr:
        return Expr("lt", BOOL, _with_common_type(self, other))

    def __le__(self, other: ExprLike) -> Expr:
        return Expr("le", BOOL, _with_common_type(self, other))

    def __gt__(self, other: ExprLike) -> Expr:
        return Expr("lt", BOOL, _with_common_type(other, self))

    def __ge__(self, other: ExprLike) -> Expr:
        return Expr("le", BOOL, _with_common_type(other, self))

    def equals(self, other: ExprLike) -> Expr:
        """Return the boolean expression `self == other`."""
        return Expr("eq", BOOL, _with_common_type(self, other))

    def cast(self, dtype: DType) -> Expr:
        """Convert by value. Half types exist only in memory, so they stand for float32 here."""
        dtype = compute_type(dtype)
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def rounded(self, dtype: DType) -> Expr:
        """Return the value that storing this as `dtype` and loading it again would give.

        Only half types round. For any other `dtype`, the expression is returned unchanged.
        """
        return Expr("round", self.dtype, (self,), dtype) if dtype in HALVES else self

    def view(self, dtype: DType) -> Expr:
        """Reinterpret the bits as another type of the same size."""
        return Expr("view", dtype, (self,))

    __radd__ = __add__
    __rmul__ = __mul__


ExprLike: TypeAlias = Expr | float  # a number becomes a constant of the other operand's type


def _with_common_type(*operands: ExprLike) -> tuple[Expr, ...]:
    """Turn the numbers among `operands` into constants of the type that the others all have."""
    (dtype,) = {x.dtype for x in operands if isinstance(x, Expr)}
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def call(op: str, *operands: ExprLike) -> Expr:
    """Apply the primitive `op` to operands of one type, which is also the result's."""
    args = _with_common_type(*operands)
    return Expr(op, args[0].dtype, args)


def const(value: float, dtype: DType) -> Expr:
    """Return a constant that is compiled into the kernel. Negative zero becomes zero."""
    return Expr("const", dtype, attr=value + 0.0 if dtype in FLOATS else int(value))


def runtime_constant(value: float | Size, dtype: DType) -> Expr:
    """Return a constant that storage rules can see, but that reaches the kernel at run time.

    Programs that differ only in such values share one compiled kernel.
    """
    if not isinstance(value, Size):
        value = float(value) if dtype in FLOATS else int(value)
    return Expr("runtime_constant", dtype, attr=value)


def load(slot: int, dtype: DType) -> Expr:
    """Return the current row of buffer `slot`, which holds `dtype`. Half types load as float32."""
    return Expr("load", compute_type(dtype), attr=slot)


def present(slot: int) -> Expr:
    """Return whether buffer `slot` has the current row. Only an `OPTIONAL` buffer can lack it."""
    return Expr("present", BOOL, attr=slot)


def position(slot: int) -> Expr:
    """Return the number of elements of buffer `slot` that come before the current one."""
    return Expr("position", INT64, attr=slot)


def where(condition: Expr, a: ExprLike, b: ExprLike) -> Expr:
    """Return `a` where `condition` holds and `b` elsewhere. At least one must be an `Expr`."""
    args = _with_common_type(a, b)
    return Expr("where", args[0].dtype, (condition, *args))


def sqrt(x: Expr) -> Expr:
    """Return the square root of `x`."""
    return call("sqrt", x)


def sign(x: Expr) -> Expr:
    """Return -1, 0 or 1 according to the sign of `x`, or NaN if `x` is NaN."""
    if x.dtype.kind == "u":
        return (x > 0).cast(x.dtype)
    zero_or_nan = x if x.dtype.kind == "i" else call("trunc", x)  # trunc has no derivative
    return where(x > 0, 1, where(x < 0, -1, zero_or_nan))


def maximum(x: Expr, y: ExprLike) -> Expr:
    """Return the larger operand, or NaN if either is NaN."""
    return where(x.equals(x), where(x >= y, x, y), x)


def minimum(x: Expr, y: ExprLike) -> Expr:
    """Return the smaller operand, or NaN if either is NaN."""
    return where(x.equals(x), where(x <= y, x, y), x)


def attains(x: Expr, extreme: Expr) -> Expr:
    """Return whether `x` equals `extreme`, a maximum or minimum. A NaN always does, as it wins."""
    return where(x.equals(x), x.equals(extreme), const(1, BOOL))


def reduce(over: str, x: Expr, combine: str = "add") -> Expr:
    """Reduce `x` in 64 bits, combining its values by "add" or "max".

    `over` is "row" (along each row), "column" (down each column of a group of rows), "total" (both
    at once) or "down" (down a group's narrow values). The result is narrow for all but "column".
    For all but "row" it is known only at the group's end, and is stored once per group.
    """
    dtype = sum_type(x.dtype)
    if combine == "max" and (single := _unwidened(x)).dtype == FLOAT32:  # which is exact
        return Expr(over, FLOAT32, (single,), combine).cast(dtype)
    return Expr(over, dtype, (x.cast(dtype),), combine)


def _unwidened(x: Expr) -> Expr:
    """Return `x` in float32 if it is such a value that was widened, and may have changed sign."""
    if x.op in ("neg", "abs"):
        return call(x.op, _unwidened(x.args[0]))
    is_widened = x.op == "cast" and (x.args[0].dtype, x.dtype) == (FLOAT32, FLOAT64)
    return x.args[0] if is_widened else x


def skip_unless(condition: Expr, total: Expr) -> Expr:
    """Return the "row" reduction `total`, marked so that it may skip rows that fail `condition`.

    The caller guarantees that those rows are zero.
    """
    if total.op == "cast":
        return skip_unless(condition, total.args[0]).cast(total.dtype)
    return Expr(total.op, total.dtype, (*total.args, condition), total.attr)


class _GraphNode(Protocol):
    """A node of any acyclic graph, which lists the nodes that it depends on."""

    @property
    def args(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=_GraphNode)


def in_order(roots: Iterable[N]) -> list[N]:
    """Return every node that `roots` reach through `.args`, each after its own arguments."""
    done: dict[N, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)
