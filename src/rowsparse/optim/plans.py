"""Plans an update rule's kernel once for each type of parameter, and launches it at every step.

A plan holds no array and no address, so it cannot go stale, and keeps no model alive.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import DENSE, ROW_SPARSE, Shape, array_type
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.cpu.launch import compiled
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import HALVES, INT64, DType, compute_type
from rowsparse.engine.loop_plan import Layout
from rowsparse.optim.transition import Scalars
from rowsparse.program.program import WITH_INDEX
from rowsparse.transforms.update import RowUpdate
from rowsparse.transforms.writable import WritableArray

Rule: TypeAlias = Callable[..., Array | tuple[Array, ...]]  # an update rule, as for `row_update`

_update_for = cache(RowUpdate)  # all optimizers with one rule share its compiled kernels


class RuleVariant:
    """An update rule with those of its arguments that select code, such as None and bools.

    There is one instance for each, so they are compared by identity.
    """

    def __init__(self, rule: Rule, *arguments: tuple[str, Hashable]):
        self.rule = rule
        self._example = {name: x(1) if x in (int, float) else x for name, x in arguments}

    def input_count(self, dtype: DType, tables: int) -> int:
        """Return how many of a layout's values come before its constants."""
        numbers = sum(type(x) in (int, float) for x in self._example.values())
        return 1 + tables + (dtype in HALVES) + numbers

    def layout(
        self, dtype: DType, shapes: Sequence[Shape], sparse: bool, every_row: bool = False
    ) -> tuple[Layout, list[float]] | None:
        """Return `RowUpdate._layout` for a weight of `dtype`. `shapes` include its state's."""
        gradient = array_type(shapes[0], dtype, ROW_SPARSE if sparse else DENSE)
        tables = [array_type(x, compute_type(dtype) if k else dtype) for k, x in enumerate(shapes)]
        update = _update_for(self.rule, True, every_row)
        return update._layout(gradient, tables, self._example, dtype in HALVES)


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
        self, gradient: Array, arrays: Sequence[WritableArray], seed: int | None, every_row: bool
    ) -> Launch:
        """Return the launch of this call on `arrays`, which are a weight and then its state.

        With `every_row`, the rows that a sparse gradient lacks take the step with a zero gradient.
        """
        sparse, weight = type(gradient) is RowSparseArray, arrays[0]
        values = gradient._data if isinstance(gradient, RowSparseArray) else gradient
        tables = [x.array for x in arrays]
        if backend() is CPU and gradient.shape == weight.shape and _are_plain(values, tables):
            shapes = tuple(x.shape for x in arrays)
            if plan := plan_update(self.variant, weight.dtype, shapes, sparse, every_row):
                addresses = list(map(address, [values, *tables]))  # type: ignore[arg-type]
                ids = gradient._pattern.indices if isinstance(gradient, RowSparseArray) else None
                rows = (0, 0) if ids is None else (address(ids), len(ids))  # type: ignore[arg-type]
                numbers = self.numbers if seed is None else (seed, *self.numbers)
                return plan.prepare(*rows, addresses, numbers, (gradient, tables))
        update = _update_for(self.variant.rule, True, every_row)
        return update._prepare(gradient, arrays, self.scalars, seed)


def _are_plain(values: Array, tables: Sequence[DenseArray]) -> bool:
    """Return whether a gradient's values and the tables are contiguous, apart and of one type."""
    if type(values) is not np.ndarray or not values.flags.c_contiguous:
        return False
    dtype = values.dtype
    for x in tables:
        if x.dtype != dtype or not x.flags.c_contiguous or np.may_share_memory(values, x):
            return False
        dtype = compute_type(values.dtype)
    return True


class UpdatePlan:
    """The CPU kernel of an update, for a weight and state that are contiguous."""

    def __init__(
        self,
        layout: Layout,
        constants: list[float],
        shape: Shape,
        dtype: DType,
        sparse: bool,
        every_row: bool,
    ):
        program, sources, self._rows_per_row, width = layout
        self._kernel, self._constants = compiled(program, width), (*constants, 0)
        self.height, self.nbytes = shape[0] if shape else 1, math.prod(shape) * dtype.itemsize
        self.sparse, self._every_row = sparse, every_row
        # The words are picked from the index, followed by the values that the sources count.
        picks: list[int] = []
        for source, buffer in zip(sources, program.buffers, strict=False):
            picks += [-1 if source is None else source + 1, *[0] * (buffer.rows in WITH_INDEX)]
        self._pick = itemgetter(*picks)

    def prepare(
        self,
        ids: int,
        count: int,
        addresses: Sequence[int],
        numbers: Sequence[float],
        memory: object,
    ) -> Launch:
        """Return a launch, which keeps `memory` alive.

        Args:
            ids: The address of a sparse gradient's ids, which must be distinct and in range.
            count: The number of those ids.
            addresses: Those of the gradient's values, the weight and each table of state.
            numbers: The seed if the weight has a half type, and then the numbers of a `RuleCall`.
            memory: The owners of the addresses.
        """
        if self.sparse and self._every_row:
            places = empty((self.height,), INT64)
            kernels.places_of_rows(ids, count, self.height, ids := address(places))
            memory = memory, places
        rows = count if self.sparse and not self._every_row else self.height
        words = self._pick((ids, *addresses, *numbers, *self._constants))
        return self._kernel.prepare(rows * self._rows_per_row, words, memory)


@lru_cache(maxsize=2048)
def plan_update(
    variant: RuleVariant, dtype: DType, shapes: tuple[Shape, ...], sparse: bool, every_row: bool
) -> UpdatePlan | None:
    """Return the plan for a weight of `dtype`, or None if the rule needs the general way.

    `shapes` are the weight's and its state's. The gradient has the weight's type.
    """
    with running_on(CPU):
        found = variant.layout(dtype, shapes, sparse, every_row)
    if found is None or len(found[0].sources) < 2:
        return None
    return UpdatePlan(*found, shapes[0], dtype, sparse, every_row)
