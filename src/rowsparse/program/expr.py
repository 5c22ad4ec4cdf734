"""Expressions over the elements of one row.

An expression is *narrow* (one value per row) or *wide* (one per column); narrow values broadcast.
Which it is follows from the buffers that it loads, so one formula serves both.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from rowsparse.dtypes import BOOL, FLOATS, HALVES, INT64, DType, compute_type, sum_type

Operand: TypeAlias = "Expr | float"


class Expr:
    """One operation and its arguments. Python numbers take the type of the other operand."""

    __slots__ = ("args", "attr", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None):
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        """On integers this truncates, and a zero divisor gives an arbitrary value."""
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return call("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return call("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return call("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return Expr("lt", BOOL, _alike(self, other))

    def __le__(self, other: Operand) -> Expr:
        return Expr("le", BOOL, _alike(self, other))

    def __gt__(self, other: Operand) -> Expr:
        return Expr("lt", BOOL, _alike(other, self))

    def __ge__(self, other: Operand) -> Expr:
        return Expr("le", BOOL, _alike(other, self))

    def equals(self, other: Operand) -> Expr:
        return Expr("eq", BOOL, _alike(self, other))

    def cast(self, dtype: DType) -> Expr:
        """Convert by value. Half types exist only in memory, so they stand for float32 here."""
        dtype = compute_type(dtype)
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def rounded(self, dtype: DType) -> Expr:
        """The value that storing this as `dtype` and loading it again would give."""
        return Expr("round", self.dtype, (self,), dtype) if dtype in HALVES else self

    def view(self, dtype: DType) -> Expr:
        """The same bits, read as another type of the same size."""
        return Expr("view", dtype, (self,))

    __radd__ = __add__
    __rmul__ = __mul__


def _alike(*operands: Operand) -> tuple[Expr, ...]:
    (dtype,) = {x.dtype for x in operands if isinstance(x, Expr)}
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def call(op: str, *operands: Operand) -> Expr:
    """Apply the primitive `op` to operands of one type, which is also the result's."""
    args = _alike(*operands)
    return Expr(op, args[0].dtype, args)


def const(value: float, dtype: DType) -> Expr:
    """A number that is compiled into the kernel. Negative zero becomes zero."""
    return Expr("const", dtype, attr=value + 0.0 if dtype in FLOATS else int(value))


def runtime_constant(value: float, dtype: DType) -> Expr:
    """A number that storage rules can see, but which reaches the kernel at run time."""
    return Expr("runtime_constant", dtype, attr=float(value) if dtype in FLOATS else int(value))


def load(slot: int, dtype: DType) -> Expr:
    """The current row of buffer `slot`, which holds `dtype`."""
    return Expr("load", compute_type(dtype), attr=slot)


def present(slot: int) -> Expr:
    """Whether buffer `slot` has the current row. Only an `OPTIONAL` buffer can lack it."""
    return Expr("present", BOOL, attr=slot)


def position(slot: int) -> Expr:
    """How many elements of buffer `slot` come before the current one."""
    return Expr("position", INT64, attr=slot)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    args = _alike(a, b)
    return Expr("where", args[0].dtype, (condition, *args))


def sqrt(x: Expr) -> Expr:
    return call("sqrt", x)


def sign(x: Expr) -> Expr:
    if x.dtype.kind == "u":
        return (x > 0).cast(x.dtype)
    zero_or_nan = x if x.dtype.kind == "i" else call("trunc", x)  # which has no derivative
    return where(x > 0, 1, where(x < 0, -1, zero_or_nan))


def maximum(x: Expr, y: Operand) -> Expr:
    """The larger operand, or NaN if either is."""
    return where(x.equals(x), where(x >= y, x, y), x)


def minimum(x: Expr, y: Operand) -> Expr:
    """The smaller operand, or NaN if either is."""
    return where(x.equals(x), where(x <= y, x, y), x)


def reduce(over: str, x: Expr, combine: str = "add") -> Expr:
    """Combine `x` by "add" or "max", in 64 bits.

    `over` is "row" (along each row), "column" (down each column of a group of rows), "total" (both
    at once) or "down" (down a group's narrow values). All but "column" are narrow. All but "row"
    are known only at the group's end, and are stored once per group.
    """
    dtype = sum_type(x.dtype)
    return Expr(over, dtype, (x.cast(dtype),), combine)


def skip_unless(condition: Expr, total: Expr) -> Expr:
    """A "row" reduction that need not read the rows where `condition` fails, as they are zero."""
    return Expr(total.op, total.dtype, (*total.args, condition), total.attr)


def in_order(roots: Iterable[Any]) -> list[Any]:
    """Every node that `roots` reach through `.args`, each after its own arguments."""
    done: dict[Any, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)
