"""One parameter's share of a step, and the decision about the rows that its gradient lacks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rowsparse.kernels.unsummed import Unsummed
from rowsparse.optim.algorithm import Algorithm, ScaledByNorms
from rowsparse.optim.plans import is_better_dense
from rowsparse.optim.replay import Replay
from rowsparse.optim.transition import REPLAY, UNCHANGED, Transition
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.hook import Watched
from rowsparse.torch.diagnosis.causes import NOT_CONVERTED, SMALL, Cause, Reporter
from rowsparse.torch.table.pending import Method
from rowsparse.torch.table.pending_gradient import GradientPart, Summed
from rowsparse.torch.table.store import Store, flush

# The numbers of elements up to which moving every row costs less than catching rows up later.
SMALL_FOR_CLOSED_FORM, SMALL_FOR_REPLAY = SMALL, 2 * SMALL
_SHORT_ROW_FACTOR = 32  # for rows that are too short to fill the vectors of a replay

_BE_LAZY = "Pass lazy=True, which leaves alone the rows that a gradient lacks, for another result"


class GroupRule(NamedTuple):
    """The algorithm of a parameter group, and the facts about it that every step needs."""

    algorithm: Algorithm
    names: tuple[str, ...]  # the names of its tables of state
    moves_others: bool  # whether a step moves the rows that a sparse gradient lacks
    is_scaled: bool  # whether the update needs norms of the whole tensor, which bundles cannot give
    zero_gradient: object  # the algorithm's answer, unless it is scaled
    state_dtype: object  # the algorithm's, for those that compare rules without it

    @classmethod
    def of(cls, algorithm: Algorithm, lazy: bool) -> "GroupRule":
        """Return the rule of a group that has this algorithm."""
        is_scaled = isinstance(algorithm, ScaledByNorms)
        answer = None if lazy or is_scaled else algorithm.zero_gradient()
        moves_others = not lazy and answer is not UNCHANGED
        names = tuple(algorithm.state_shapes(()))
        return cls(algorithm, names, moves_others, is_scaled, answer, algorithm.state_dtype)


class Update:
    """The step of one parameter that has a gradient.

    Attributes:
        number: The parameter's position in its optimizer.
        store: Its store, if it is a table.
        gradient: Its `.grad`, or its pending gradient.
        state: The optimizer's state of it, which is empty before the first step.
        count: The number of steps that it has taken, as the state has it.
        step: The number of this step, counted from 1.
        tensors: The parameter and then its tables of state, with None for any that is missing.
        method: How the rows without a gradient will catch up on this step, if it stays pending.
        every_row: Whether those rows take the step at once.
        is_settled: Whether both of those will hold again, while the tensors and their holders do.
    """

    __slots__ = (
        *("count", "every_row", "gradient", "is_settled", "method", "number"),
        *("state", "step", "store", "tensors"),
    )

    def __init__(
        self,
        number: int,
        p: torch.Tensor,
        store: Store | None,
        gradient: torch.Tensor | GradientPart,
        state: Mapping[str, Any],
        names: tuple[str, ...],
    ):
        self.number, self.store, self.state = number, store, state
        self.gradient: Any = gradient
        self.count = count = state.get("step", 0)
        self.step, self.every_row, self.is_settled = int(count) + 1, False, True
        self.tensors: list[Any] = [p, *map(state.get, names)]
        self.method: Method | None = None

    def flush(self) -> None:
        """Bring the parameter and its state up to date."""
        for x in self.tensors:
            if isinstance(x, Watched) and x.is_behind:
                flush(x)

    def plan_other_rows(self, rule: GroupRule, reporters: dict[int, Reporter]) -> None:
        """Set `method` or `every_row`, under a rule that moves the rows that a gradient lacks.

        Pending steps are flushed, unless this one can be added to their history. `reporters` has
        the `Reporter` of each parameter that is not a table, by its number.
        """
        g, store, tensors, cause = self.gradient, self.store, self.tensors, None
        if _covers_every_row(g):
            self.is_settled = type(g) is torch.Tensor and not g.is_sparse
            return self.flush()
        if rule.is_scaled:
            name = type(rule.algorithm).__name__
            cause = Cause(f"{name} needs the norm of the whole table", _BE_LAZY)
        elif store is None:
            cause = NOT_CONVERTED
        elif method := self._catch_up_method(rule):
            if not store.continues_with(method, self.step, tensors):
                self.flush()
                tensors = [x for x in tensors if x is not None]
            if not (cause := store.why_not_defer(tensors)):
                self.method, self.is_settled = method, type(method) is not Replay
                return
        self.flush()
        self.every_row, self.is_settled = True, cause is None
        if cause:
            reporter = store.reporter if store else reporters.setdefault(self.number, Reporter())
            reporter.shape = tensors[0].shape
            reporter.report(cause)

    def _catch_up_method(self, rule: GroupRule) -> Method | None:
        """Return how rows would be caught up, or None if the table is too small to gain by that."""
        p, answer = self.tensors[0], rule.zero_gradient
        if answer is REPLAY:
            small = SMALL_FOR_REPLAY * (_SHORT_ROW_FACTOR if is_better_dense(p.shape) else 1)
            return Replay.of(rule.algorithm.call_at(self.step)) if p.numel() > small else None
        if Transition in type(answer).__mro__:  # which is quicker than asking an abstract class
            return answer if p.numel() > SMALL_FOR_CLOSED_FORM else None  # type: ignore[return-value]
        raise TypeError(f"zero_gradient must return UNCHANGED, REPLAY or a Transition: {answer}")


def _covers_every_row(g: Any) -> bool:
    """Return whether a gradient leaves no row whose step could be deferred."""
    if type(g) is Unsummed:
        return g.size >= g.type.shape[0] and g.row_count() == g.type.shape[0]
    if type(g) is Summed:
        return g.size == g.type.shape[0]
    if not g.is_sparse:
        return g.layout is torch.strided
    return g.sparse_dim() == 1 and internals.coo_count(g) == len(g) and g.is_coalesced()
