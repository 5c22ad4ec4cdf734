"""What a dense optimizer does to a row at the steps where the row's gradient is zero.

A sparse step leaves such rows alone, and they are caught up when they are next read.
docs/catch-up.md has the derivation.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, TypeAlias

from rowsparse.program.expr import Expr

Scalars: TypeAlias = Mapping[str, Any]  # a rule's keyword arguments: floats, bools or None
Trend: TypeAlias = tuple[float, ...]


class Transition(ABC):
    """The closed form of any number of consecutive zero-gradient steps.

    A run of steps is described by a few coefficients that are the same for every row. They and the
    scalars are float64 expressions. Steps join a run only if their transitions are one object.
    """

    identity: tuple[float, ...]  # the coefficients for no steps

    @abstractmethod
    def scalars(self, rule_arguments: Scalars) -> list[float]:
        """Return the numbers that `extend` takes for one step, given its rule's arguments."""

    @abstractmethod
    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        """Return the coefficients for a run that is one step longer."""

    def follow(self, trend: Trend, rule_arguments: Scalars) -> Trend | None:
        """Add a step to the `trend`, which is what an approximate closed form notes about steps.

        The result is None if every row must catch up before this step, for the closed form to stay
        accurate. The step then follows an empty trend, as the first one does, which must succeed.
        """
        return ()

    def factors(self, coefficients: Sequence[Expr]) -> Sequence[Expr]:
        """Convert a run's coefficients to equally many factors, which `apply` takes.

        Coefficients are in the form that is easy to extend, and factors in the form that is cheap
        to apply. Work done here is done once for a run, and not for each element of each row. By
        default the two forms are the same.
        """
        return coefficients

    @abstractmethod
    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        """Return a row's weight and state after a run of zero-gradient steps.

        `factors` describes the run. `tables` holds the row's weight and then its state from before
        the run, in the order that the update rule takes them. The result has that order too.
        """


class Rows(Enum):
    """The results of `Algorithm.zero_gradient` for a rule that has, or needs, no `Transition`."""

    UNCHANGED = "A zero gradient changes neither the weight nor its state."
    REPLAY = "The update rule itself runs with a zero gradient, once for each missed step."


UNCHANGED, REPLAY = Rows.UNCHANGED, Rows.REPLAY
ZeroGradient: TypeAlias = Rows | Transition
