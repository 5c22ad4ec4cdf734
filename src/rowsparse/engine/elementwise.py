"""Elementwise operators, whose kernel, storage rule and gradient all follow from a formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    NUMBER,
    ROW_SPARSE,
    SPARSE,
    ArrayType,
    Shape,
    array_type,
)
from rowsparse.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType, as_float, promote
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.operator import ForwardCall
from rowsparse.engine.rowwise import RowFormula, Storage
from rowsparse.program.derivative import pull_back
from rowsparse.program.expr import Expr, in_order, load
from rowsparse.program.zeros import vanishes


def common_type(*types: ArrayType) -> DType:
    """Promote types as NumPy does, where a Python number decides only between integer and float."""
    strong = [t.dtype for t in types if t.stype != NUMBER]
    weak = [t.dtype for t in types if t.stype == NUMBER]
    dtype = promote(*strong or weak)
    if FLOAT64 in weak and dtype not in FLOATS:
        return FLOAT64
    return INT64 if weak and dtype == BOOL else dtype


def float_type(*types: ArrayType) -> DType:
    """Return the floating-point type that a function such as `sqrt` gives for these arguments."""
    return as_float(common_type(*types))


def quotient_type(*types: ArrayType) -> DType:
    """Return the type of a true division: the common type, or float64 if that is not a float."""
    dtype = common_type(*types)
    return dtype if dtype in FLOATS else FLOAT64


def first_type(x: ArrayType, *others: ArrayType) -> DType:
    """Return the first argument's element type, whatever the others are."""
    return x.dtype


# With these type rules, the result is a Python number if all the arguments are.
_PROMOTIONS = (common_type, float_type, quotient_type)


@dataclass(frozen=True, eq=False)
class Elementwise(RowFormula):
    """An operator that applies `formula` to its arguments, broadcast and in the result's type."""

    name: str
    formula: Callable[..., Expr]
    dtype: Callable[..., DType] = common_type  # gives the result's element type
    pattern_of: int | None = None  # an argument whose pattern the result has, if it is sparse
    within: tuple[int, ...] = ()  # arguments outside whose patterns the result is not wanted
    sparse: tuple[str, ...] = SPARSE  # the storage types that the result may have
    additive: bool = False  # if set, a dense result is no fallback when an argument is dense
    keeps_zeros: bool = False
    shape: Shape = ()  # a shape that the result is broadcast to

    broadcasts = True
    allows_bool = False  # whether the result may be bool

    def infer(self, *types: ArrayType) -> ArrayType:
        shape, dtype = self._shape(types), self.dtype(*types)
        if dtype == BOOL and not self.allows_bool:
            raise TypeError(
                f"{self.name} does not compute in bool; convert an argument with astype"
            )
        if self.dtype in _PROMOTIONS and not shape and all(t.stype == NUMBER for t in types):
            return array_type((), dtype, NUMBER)
        return array_type(shape, dtype, self.storage(*types).stype)

    def on_sources(self) -> Elementwise | None:
        return None if self.shape else self

    def _shape(self, types: Sequence[ArrayType]) -> Shape:
        shapes = [self.shape, *(t.shape for t in types)]
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = [s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1]
            if any(n != sizes[0] for n in sizes):
                listed = " and ".join(map(str, shapes[1:]))
                raise ValueError(f"{self.name} cannot broadcast shapes {listed} together")
            result.append(sizes[0] if sizes else 1)
        return tuple(result)

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        return self.formula(*(x.cast(result.dtype) for x in args))

    def storage(self, *types: ArrayType) -> Storage:
        sparse = [i for i, t in enumerate(types) if t.stype in SPARSE]
        if not sparse:
            return Storage(DENSE)
        shape = self._shape(types)
        lined_up = [
            i for i in sparse if types[i].stype in self.sparse and _lines_up(types[i], shape)
        ]
        if self.pattern_of in lined_up:
            return Storage(
                types[self.pattern_of].stype, (self.pattern_of,), False, (self.pattern_of,)
            )
        dense = tuple(i for i in range(len(types)) if i not in sparse)
        factors = tuple(
            i for i in sparse if i in self.within or _vanishes(self, len(types), (i,), dense)
        )
        operands = [i for i in (*self.within, *factors) if i in lined_up and i in factors]
        union = not operands
        if union and lined_up and _vanishes(self, len(types), tuple(lined_up), dense):
            operands = lined_up
        if not union and any(types[i].stype == CSR for i in operands):
            # A row-sparse column beside a CSR factor is small enough to be read as a dense one.
            operands = [i for i in operands if types[i].shape == shape]
        kinds = [types[i].stype for i in operands]
        if not kinds or (len(set(kinds)) > 1 and (union or not self.within)):
            return Storage(DENSE, factors=factors)
        alike = dict.fromkeys(i for i in operands if types[i].stype == kinds[0])
        return Storage(kinds[0], tuple(alike), union, factors)

    def why_dense(self, *types: ArrayType) -> str | None:
        sparse = [t for t in types if t.stype in SPARSE]
        if not sparse or self.storage(*types).stype != DENSE:
            return None
        if self.additive and any(t.stype == DENSE and t.shape for t in types):
            return None
        if len({t.stype for t in sparse}) > 1:
            return "row_sparse and csr arguments are mixed"
        if not all(_lines_up(t, self._shape(types)) for t in sparse):
            return "broadcasting repeats the stored values"
        if sparse[0].stype not in self.sparse:
            return f"its result is never {sparse[0].stype}"
        return "absent entries would not stay zero"

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        types = [type_of(x) for x in call.args]
        backward = derivative(self, len(types), i, call.local[i])
        if backward is None:
            return None
        masked = self.pattern_of is not None and types[self.pattern_of].stype in SPARSE
        if _gradient_is_head(self, len(types), i) and not masked:
            return g
        # An argument that is not read must not cause a broadcast head gradient to be written out.
        args = [
            x if _reads(backward, len(types), k) or not types[k].shape else _stand_in(x.dtype)
            for k, x in enumerate(call.args)
        ]
        return apply(backward, g, *args)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        stored = self.storage(*types)
        head = self.infer(*types)._replace(stype=DENSE)
        backwards = [derivative(self, len(types), i, local[i]) for i in local]
        for needed in (backward.storage(head, *types) for backward in backwards if backward):
            operands = {k - 1 for k in needed.operands}
            if needed.union:
                covered = stored.union and operands <= set(stored.operands)
            else:
                covered = (any if stored.union else all)(k in operands for k in stored.operands)
            if not covered:
                return False
        return True


@dataclass(frozen=True, eq=False)
class Unconverted(Elementwise):
    """An operator without a gradient, whose formula takes each argument in its own type."""

    differentiable, allows_bool = False, True

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        return self.formula(*args).cast(result.dtype)


def _lines_up(x: ArrayType, shape: Shape) -> bool:
    """Return whether broadcasting to `shape` leaves the pattern of `x` as it is."""
    if x.stype == CSR:
        return x.shape == shape
    return x.stype == ROW_SPARSE and x.ndim == len(shape) and x.shape[0] == shape[0]


def _unknowns(count: int) -> list[Expr]:
    """Return symbolic arguments on which to analyse a formula."""
    return [load(slot, FLOAT64) for slot in range(count)]


@lru_cache(maxsize=4096)
def _vanishes(op: Elementwise, count: int, zeros: tuple[int, ...], dense: tuple[int, ...]) -> bool:
    """Return whether `op` of `count` arguments is zero wherever all those in `zeros` are absent."""
    args = _unknowns(count)
    return vanishes(op.formula(*args), [args[i] for i in zeros], [args[i] for i in dense])


@lru_cache(maxsize=4096)
def _reads(backward: Elementwise, count: int, k: int) -> bool:
    """Return whether a derivative needs the values or the pattern of the forward argument `k`."""
    args = _unknowns(count + 1)
    return k + 1 in backward.within or args[k + 1] in in_order([backward.formula(*args)])


@cache
def _stand_in(dtype: DType) -> np.ndarray:
    """Return a scalar to pass in place of an argument of which only the element type matters."""
    return np.zeros((), dtype)


@lru_cache(maxsize=4096)
def _gradient_is_head(op: Elementwise, count: int, i: int) -> bool:
    """Return whether the gradient of argument `i` is the head gradient itself, as in a sum."""
    head, *args = _unknowns(count + 1)
    return pull_back(op.formula(*args), args[i], head) is head


@lru_cache(maxsize=4096)
def derivative(op: Elementwise, count: int, i: int, local: bool = False) -> Elementwise | None:
    """Return the operator for the gradient of argument `i` of `op`, or None if it is always zero.

    It takes the head gradient and then the `count` arguments of `op`, and does not sum over
    broadcast axes. If `local` is set, it computes only the positions that argument `i` stores (see
    `Operator.is_local`).
    """

    def formula(head: Expr, *args: Expr) -> Expr:
        args = tuple(Expr("cast", x.dtype, (x,)) for x in args)  # the same value may come twice
        return pull_back(op.formula(*args), args[i], head)  # type: ignore[return-value]

    def dtype(head: ArrayType, *types: ArrayType) -> DType:
        return quotient_type(array_type((), op.dtype(*types)))

    if formula(*_unknowns(count + 1)) is None:
        return None
    # The result is needed only where the head gradient is stored. If `op` is itself a derivative,
    # its own head (argument 0) does not bound the gradient with respect to that head.
    bounds = [op.pattern_of, i if local else None, *(k for k in op.within if k or i)]
    within = (*(k + 1 for k in bounds if k is not None), 0)
    name = f"{op.name.removesuffix('_gradient')}_gradient"
    return Elementwise(name, formula, dtype, within=within, shape=op.shape)
