"""What an optimizer's file has to define, and the steps that are planned from that definition."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache, lru_cache
from typing import Any, ClassVar, Self, get_type_hints

from rowsparse.arrays.types import Shape
from rowsparse.dtypes import DType
from rowsparse.ops.constants import constant_number
from rowsparse.optim.plans import Rule, RuleCall
from rowsparse.optim.transition import REPLAY, Scalars, ZeroGradient

__all__ = ["Algorithm", "Rule", "check_flag", "option_names"]

_IMMUTABLE = frozenset([float, int, bool, type(None)])


@dataclass
class Algorithm(ABC):
    """An optimizer's mathematics, for one choice of its options.

    A subclass is a dataclass whose fields are the options, in the order of the optimizer's
    arguments, and whose docstring becomes the optimizer's. An instance holds no state. A new one
    is made when an option changes between steps.

    Options that are annotated `float` must be finite and not negative, and those annotated `bool`
    must be true or false. Check anything else in `__post_init__`.
    """

    _: KW_ONLY
    seed: int = 0  # seeds the stochastic rounding of half-precision weights

    # Tables of state that PyTorch's checkpoints lack until a step has used them.
    optional_state: ClassVar[tuple[str, ...]] = ()
    # The type of the state that has a value for each weight, once an optimizer has chosen one.
    state_dtype: ClassVar[DType | None] = None
    _last_call: ClassVar[tuple[int, RuleCall] | None] = None  # until an instance has its own

    def __post_init__(self) -> None:
        """Turn the options into Python numbers, and raise if one is out of range."""
        options = vars(self)
        for name in option_names(type(self), float):
            value = options[name] = float(constant_number(options[name], name))
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}")
        for name in option_names(type(self), bool):
            check_flag(options[name], name)
        if type(seed := constant_number(self.seed, "seed")) is not int:
            raise TypeError(f"seed must be an integer, not {seed!r}")
        if not 0 <= seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}")
        self.seed = seed

    @abstractmethod
    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the name and shape of each table of state, in the order that the rule takes them.

        A table has the parameter's `shape`, or one value for each of its rows.
        """

    @abstractmethod
    def rule(self, step: int) -> tuple[Rule, Scalars]:
        """Return the update rule, and its keyword arguments at `step`, which counts from 1.

        The rule is a module-level function `rule(g, w, *state, **scalars)` that returns the new
        weight and state. It is traced once, so a scalar that is None or a bool selects code at no
        cost, and a float can change without compiling again.
        """

    def zero_gradient(self) -> ZeroGradient:
        """Say how a row is caught up on steps at which its gradient was zero, under these options.

        `REPLAY` is right for every rule. It is faster to return `UNCHANGED` if the weight and its
        state stay exactly as they are, or a `Transition` that applies any number of steps at once.
        """
        return REPLAY

    @property
    def dropped_state(self) -> tuple[str, ...]:
        """The `optional_state` that a step under these options outdates, and so discards."""
        return ()

    @property
    def initial_state(self) -> float:
        """The value that every table of state starts from."""
        return 0.0

    @property
    def precise_state(self) -> tuple[str, ...]:
        """The tables of state that `state_dtype` must leave at their full precision."""
        return ()

    def possible_state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the `state_shapes` with every option switched on."""
        other = copy.copy(self)
        for kind in (float, bool):
            vars(other).update(dict.fromkeys(option_names(type(self), kind), kind(1)))
        return {**other.state_shapes(shape), **self.state_shapes(shape)}

    def for_new_state(self) -> Self:
        """Return the algorithm for a step at which the `optional_state` does not exist yet."""
        return self

    def call_at(self, step: int) -> RuleCall:
        """Return the rule with its arguments at `step`, which most parameters have in common."""
        last = self._last_call
        if last is None or last[0] != step:
            rule, scalars = self.rule(step)
            call = last[1] if last else None  # Many rules have the same arguments at every step.
            if not (call and call.variant.rule is rule and call.scalars == scalars):
                call = RuleCall.of(rule, dict(scalars))
            last = vars(self)["_last_call"] = step, call
        return last[1]

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return the algorithm for those of `options` that it has. Others are ignored."""
        given = {name: options[name] for name in option_names(cls) if name in options}
        are_plain = _IMMUTABLE.issuperset(map(type, given.values()))
        if not (are_plain or all(map(is_immutable, given.values()))):
            return cls(**given)
        return _remembered(cls, **given)  # type: ignore[return-value]


def is_immutable(option: object) -> bool:
    """Return whether an option's value cannot change in place, as a tensor or a list can."""
    return type(option) in _IMMUTABLE or (
        type(option) is tuple and _IMMUTABLE.issuperset(map(type, option))
    )


@lru_cache(maxsize=256, typed=True)
def _remembered(algorithm: type[Algorithm], /, **options: Any) -> Algorithm:
    return algorithm(**options)


class ScaledByNorms(Algorithm):
    """An algorithm whose step is scaled by a ratio of norms over the whole parameter.

    Its rule takes that `ratio` beside the arguments that `rule` returns. No row can be left for
    later, since the next step's norms need it, and so `zero_gradient` is not asked.
    """

    @abstractmethod
    def measured(self) -> Rule:
        """Return a function that gives the two arrays whose norms are passed to `ratio`.

        It takes the same arguments as the update rule, except for `ratio`.
        """

    @abstractmethod
    def ratio(self, first: float, second: float) -> float:
        """Return the step's scale factor, given the norms of the two arrays from `measured`.

        If either norm is zero, this is not called and the factor is 1.
        """


@cache
def option_names(algorithm: type[Algorithm], annotation: type | None = None) -> list[str]:
    """Return the names of an algorithm's options, or only of those with that annotation."""
    types = get_type_hints(algorithm)
    return [f.name for f in fields(algorithm) if annotation in (None, types[f.name])]


def check_flag(value: bool, name: str) -> None:
    """Raise `TypeError` unless the option `name` is true or false."""
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
