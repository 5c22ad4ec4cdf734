"""Binds an update rule's kernel once for each type of parameter, and launches it at every step.

A plan holds no array and no address, so it cannot go stale, and keeps no model alive.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import DENSE, ROW_SPARSE, Shape, array_type
from rowsparse.backends import CurrentBackend, backend, running_on
from rowsparse.backends.binding import BoundOperand, BoundProgram, placeholders
from rowsparse.backends.cpu.callable import CallableProgram
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import DType
from rowsparse.engine.loop_plan import Layout
from rowsparse.kernels.storage import to_dense
from rowsparse.kernels.unsummed import OUTPUT, ROWS, TERMS
from rowsparse.optim.transition import Scalars
from rowsparse.program.program import SCALAR, SUMMED, WITH_INDEX
from rowsparse.program.rounding import needs_seed
from rowsparse.transforms.update import RowUpdate

Rule: TypeAlias = Callable[..., Array | tuple[Array, ...]]  # an update rule, as for `row_update`

# In shorter rows, an update of every row is faster with a dense gradient, for which vectors can run
# across the rows.
SHORTEST_SCATTERED_ROW = 4

_MOST_PLANS = 1 << 14  # A model may have thousands of tables of different heights.

_update_for = cache(RowUpdate)  # all optimizers with one rule share its compiled kernels


class RuleVariant:
    """An update rule together with the arguments that select its code, such as None and bools.

    Of the numeric arguments only the types are kept. `_variant` makes one instance for each
    combination, so instances are compared by identity.
    """

    def __init__(self, rule: Rule, *arguments: tuple[str, Hashable]):
        self.rule = rule
        self._example = {name: x(1) if x in (int, float) else x for name, x in arguments}
        self.number_types = [x for _, x in arguments if x in (int, float)]

    def inputs_for(self, dtypes: Sequence[DType]) -> int:
        """Return the number of the kernel's inputs: gradient, tables, any seed, and numbers."""
        return 1 + len(dtypes) + needs_seed(dtypes) + len(self.number_types)

    def layout(self, kind: "UpdateKind") -> tuple[Layout, list[float]]:
        """Trace the rule for an update of that kind, and return its layout and constants."""
        dtypes, shapes = kind.dtypes, kind.shapes
        gradient = array_type(shapes[0], kind.gradient_dtype, ROW_SPARSE if kind.sparse else DENSE)
        tables = [array_type(x, dtype) for x, dtype in zip(shapes, dtypes, strict=True)]
        update = _update_for(self.rule, True, kind.every_row)
        if found := update._layout(gradient, tables, self._example, needs_seed(dtypes)):
            return found
        raise TypeError("an optimizer's rule may read only its arguments, and branch on no number")


class UpdateKind(NamedTuple):
    """The types, shapes and storage that, together with the rule, determine an update's kernel."""

    dtypes: tuple[DType, ...]  # the weight's type, and then that of each table of state
    shapes: tuple[Shape, ...]  # in the same order
    gradient_dtype: DType
    sparse: bool
    every_row: bool  # whether the rows that a sparse gradient lacks take the step too


_variant = lru_cache(maxsize=None)(RuleVariant)


class RuleCall(NamedTuple):
    """An update rule with its arguments at one step."""

    variant: RuleVariant
    scalars: Scalars
    numbers: tuple[float, ...]  # the scalars that the kernel is given

    @classmethod
    def of(cls, rule: Rule, scalars: Scalars) -> "RuleCall":
        """Take the arguments of `rule` apart into those that select code and the numbers."""
        kinds: list[Any] = [
            (name, type(x) if type(x) in (int, float) else x) for name, x in scalars.items()
        ]
        numbers = tuple(x for x in scalars.values() if type(x) in (int, float))
        return cls(_variant(rule, *kinds), scalars, numbers)

    def prepare(
        self, gradient: Array, tables: Sequence[DenseArray], seed: int | None, every_row: bool
    ) -> Launch:
        """Return the launch of this call on `tables`, which are a weight and then its state.

        The gradient is dense or row-sparse, and has the weight's shape. With `every_row`, the rows
        that it lacks take the step with a zero gradient.
        """
        device, weight, given = backend(), tables[0], gradient
        if every_row and is_better_dense(weight.shape) and isinstance(given, RowSparseArray):
            given = to_dense(given)
        values: Any = given._data if isinstance(given, RowSparseArray) else given
        ids = given._pattern.indices if isinstance(given, RowSparseArray) else None
        for x in tables:
            values = values.copy() if np.may_share_memory(values, x) else values
        shapes, sparse = tuple([x.shape for x in tables]), ids is not None
        fields = (
            tuple([x.dtype for x in tables]),
            shapes,
            values.dtype,
            sparse,
            sparse and every_row,
        )
        kind = tuple.__new__(UpdateKind, fields)  # which is quicker than its constructor
        plan = plan_update(self.variant, kind, device)
        rows = plan.height if ids is None or every_row else len(ids)
        if ids is not None and every_row:
            ids = device.places_of_rows(ids, len(ids), plan.height)
        numbers = self.numbers if seed is None else (seed, *self.numbers)
        arrays = values if ids is None else ids, values, *tables
        return plan.kernel.prepare(rows * plan.rows_per_row, arrays, numbers)


def is_better_dense(shape: Shape) -> bool:
    """Return whether an update of every row should get its gradient as a dense array."""
    return math.prod(shape[1:]) < SHORTEST_SCATTERED_ROW


class UpdatePlan(NamedTuple):
    """The bound kernel of an update.

    Its arguments are an index, the gradient's values, the weight, its state, the seed if any of
    those has a half type, and the numbers of a `RuleCall`. The index is a sparse gradient's
    distinct ids, or for an update of every row the result of `places_of_rows`. A dense update
    ignores it.
    """

    kernel: BoundProgram
    height: int  # of the weight
    rows_per_row: int  # how many of the kernel's rows make one of the weight's


@lru_cache(maxsize=_MOST_PLANS)
def plan_update(variant: RuleVariant, kind: UpdateKind, device: CurrentBackend) -> UpdatePlan:
    """Compile and bind the kernel of an update for a backend."""
    with running_on(device):
        layout, constants = variant.layout(kind)
        index, *inputs = placeholders(1 + variant.inputs_for(kind.dtypes))
        operands = operands_for(layout, index, [*inputs, *constants])
        height = kind.shapes[0][0] if kind.shapes[0] else 1
        program, _, rows_per_row, width = layout
        return UpdatePlan(BoundProgram(program, width, operands), height, rows_per_row)


@lru_cache(maxsize=_MOST_PLANS)
def plan_fused_update(variant: RuleVariant, kind: UpdateKind) -> CallableProgram | None:
    """Return the program that updates a matrix by an `Unsummed` gradient, for `over_segments`.

    Its own arguments are the weight, its state and any seed, and the shared ones are the numbers of
    a `RuleCall`. The result is None if the rule's loop is not over the matrix's rows, or if its
    kernel takes an integer as a float.
    """
    layout, constants = variant.layout(kind)
    program, sources, rows_per_row, width = layout
    if (rows_per_row, width) != (1, kind.shapes[0][1]):
        return None
    count = variant.inputs_for(kind.dtypes)
    types = [*[int] * (count - len(variant.number_types)), *variant.number_types]
    for buffer, source in zip(program.buffers, sources, strict=False):
        is_given = buffer.rows == SCALAR and source is not None and source < count
        if is_given and (buffer.dtype.kind == "f") != (types[source or 0] is float):
            return None
    inputs = placeholders(OUTPUT.position + count)[OUTPUT.position + 1 :]
    pairs = zip(program.buffers, sources, strict=False)
    buffers = [x._replace(rows=SUMMED) if source == 0 else x for x, source in pairs]
    operands = operands_for(layout, ROWS, [TERMS, *inputs, *constants])
    return CallableProgram(program.with_buffers(buffers), width, operands)


def operands_for(layout: Layout, index: Any, values: Sequence[Any]) -> list[BoundOperand]:
    """Return the operands of a traced rule's program, given what stands for each of its inputs."""
    operands: list[BoundOperand] = []
    for source, buffer in zip(layout.sources, layout.program.buffers, strict=False):
        value = 0 if source is None else values[source]
        operands.append((value, index) if buffer.rows in WITH_INDEX else value)
    return operands
