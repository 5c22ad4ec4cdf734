"""Turns the steps of some parameters into launches, for NumPy's and PyTorch's optimizers alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import FLOAT64, compute_type
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.norms import MultiSumSq, norm
from rowsparse.ops.shape import reshape
from rowsparse.optim.algorithm import Algorithm, Rule, ScaledByNorms
from rowsparse.optim.plans import RuleCall
from rowsparse.program.rounding import needs_seed, rounding_seed


class ParameterStep(NamedTuple):
    """One step of one parameter, whose gradient has been checked."""

    algorithm: Algorithm
    step: int  # the number of this step, counted from 1
    number: int  # the parameter's position in its optimizer
    gradient: Array
    arrays: Sequence[DenseArray]  # the parameter, and then its state
    every_row: bool = False  # whether the rows that a sparse gradient lacks take the step too
    # If the parameter holds several tables, their bounds in rows. LAMB and LARS scale each apart.
    sections: Sequence[int] = ()
    # If the parameter is one rank's shard, a function that adds squared norms over all the ranks.
    sum_over_ranks: Callable[[list[float]], list[float]] | None = None

    def seed(self, *more: int) -> int | None:
        """Return the seed for stochastic rounding, or None if the parameter needs none."""
        if not needs_seed([x.dtype for x in self.arrays]):
            return None
        return rounding_seed(self.algorithm.seed, self.step, self.number, *more)


def prepare(steps: Sequence[ParameterStep]) -> list[Launch]:
    """Return launches that take the steps, and change nothing until they are called."""
    launches: list[Launch] = []
    scaled: list[tuple[int, ParameterStep]] = []
    for step in steps:
        if isinstance(step.algorithm, ScaledByNorms):
            scaled += enumerate(_sections(step))
        else:
            call = step.algorithm.call_at(step.step)
            launches.append(call.prepare(step.gradient, step.arrays, step.seed(), step.every_row))
    if not scaled:
        return launches
    ratios = _ratios([part for _, part in scaled])
    for (section, part), ratio in zip(scaled, ratios, strict=True):
        rule, scalars = part.algorithm.rule(part.step)
        call = RuleCall.of(rule, {**scalars, "ratio": ratio})
        launches.append(
            call.prepare(part.gradient, part.arrays, part.seed(section), part.every_row)
        )
    return launches


def _sections(step: ParameterStep) -> Iterator[ParameterStep]:
    """Yield the step of each table that the parameter holds."""
    if len(step.sections) <= 2:
        yield step
        return
    g: Any = step.gradient
    sparse, places = isinstance(g, RowSparseArray), step.sections
    if sparse:
        bounds = backend().from_host(np.array(step.sections))
        places = g._pattern.indices.searchsorted(bounds).tolist()
    for (first, stop), (a, b) in zip(pairwise(step.sections), pairwise(places), strict=True):
        if sparse:
            part = row_sparse(g._data[a:b], Pattern(g._pattern.indices[a:b] - first), stop - first)
        arrays = [x[first:stop] for x in step.arrays]
        yield step._replace(gradient=part if sparse else g[a:b], arrays=arrays)


@cache
def _row_norms_rule(measured: Rule) -> Rule:
    """Return a rule that keeps its tables, and writes the row norms of `measured` to two more."""

    def rule(g: Tracer, *tables: Tracer, **scalars: Any) -> tuple[Array, ...]:
        arrays = measured(g, *tables[:-2], **scalars)
        assert isinstance(arrays, tuple)
        axes = tuple(range(1, g.ndim))
        norms = (norm(x, 2, axes, keepdims=True) if axes else x for x in arrays)
        return *tables[:-2], *(reshape(x, tables[-1].shape) for x in norms)

    return rule


def _ratios(steps: Sequence[ParameterStep]) -> list[float]:
    """Return each step's ratio. One launch takes the norm of every row, and one more sums them."""
    launches, results = [], []
    for algorithm, step, _, g, arrays, every_row, *_ in steps:
        assert isinstance(algorithm, ScaledByNorms)
        dtype = compute_type(arrays[0].dtype)
        outputs = [backend().empty(g.shape[:1], dtype) for _ in range(2)]
        call = RuleCall.of(_row_norms_rule(algorithm.measured()), algorithm.rule(step)[1])
        seed = 0 if needs_seed([x.dtype for x in arrays]) else None
        launches.append(call.prepare(g, [*arrays, *outputs], seed, every_row))
        lazy = isinstance(g, RowSparseArray) and not every_row  # Only its rows are written.
        results += [(x, g._pattern.indices if lazy else None) for x in outputs]  # type: ignore[union-attr]
    backend().together(launches)()
    row_norms = [x if ids is None else x[ids] for x, ids in results]
    # With one float64 array among them, all sums are float64, where they cannot overflow.
    sums = MultiSumSq(as_norm=False).run(1.0, *row_norms, backend().zeros((1,), FLOAT64)).tolist()
    ratios = []
    for k, part in enumerate(steps):
        assert isinstance(part.algorithm, ScaledByNorms)
        pair = sums[2 * k : 2 * k + 2]
        first, second = map(math.sqrt, part.sum_over_ranks(pair) if part.sum_over_ranks else pair)
        ratios.append(part.algorithm.ratio(first, second) if first and second else 1.0)
    return ratios
