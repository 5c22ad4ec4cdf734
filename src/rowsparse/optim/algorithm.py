"""What an optimizer's file has to define, and the steps that are planned from that definition."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import Any, ClassVar, Self, TypeAlias, get_type_hints

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import Shape
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import HALVES
from rowsparse.ops.constants import constant_number
from rowsparse.optim.transition import Scalars, ZeroGradient
from rowsparse.program.rounding import rounding_seed
from rowsparse.transforms.update import RowUpdate
from rowsparse.transforms.writable import WritableArray

Rule: TypeAlias = Callable[..., Array | tuple[Array, ...]]  # an update rule, as for `row_update`

_update_for = cache(RowUpdate)  # all optimizers with one rule share its compiled kernels


@dataclass
class Algorithm(ABC):
    """An optimizer's mathematics, for one choice of its options.

    A subclass is a dataclass whose fields are the options, in the order of the optimizer's
    arguments, and whose docstring becomes the optimizer's. An instance holds no state. It is made
    anew at each step, so that options can change between steps.

    Options that are annotated `float` must be finite and not negative, and those annotated `bool`
    must be true or false. Check anything else in `__post_init__`.
    """

    _: KW_ONLY
    seed: int = 0  # seeds the stochastic rounding of half-precision weights

    # Tables of state that PyTorch's checkpoints lack until a step has used them.
    optional_state: ClassVar[tuple[str, ...]] = ()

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

    @abstractmethod
    def zero_gradient(self) -> ZeroGradient:
        """Say what a step does to a row whose gradient is zero, under these options.

        Return `UNCHANGED` if the weight and its state stay exactly as they are. Otherwise return a
        `Transition` that applies any number of such steps at once, or `NoClosedForm` with the
        reason, in which case a step in PyTorch moves every row unless `lazy=True` is passed.
        """

    @property
    def initial_state(self) -> float:
        """The value that every table of state starts from."""
        return 0.0

    def for_new_state(self) -> Self:
        """Return the algorithm for a step at which the `optional_state` does not exist yet."""
        return self

    def prepare(
        self,
        step: int,
        number: int,
        gradient: Array,
        arrays: Sequence[WritableArray],
        every_row: bool = False,
    ) -> Launch:
        """Check one step of parameter `number`, and return a function that takes it.

        `arrays` holds the parameter and then its state. Nothing is changed until the result is
        called, so a caller can check every parameter before it changes any. With `every_row`, the
        rows that a sparse gradient lacks take the step too, with a gradient of zero.
        """
        rule, scalars = self.rule(step)
        seed = rounding_seed(self.seed, step, number) if arrays[0].dtype in HALVES else None
        return _update_for(rule, True, every_row)._prepare(gradient, arrays, scalars, seed)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return the algorithm for those of `options` that it has. Others are ignored."""
        return cls(**{name: options[name] for name in option_names(cls) if name in options})


@cache
def option_names(algorithm: type[Algorithm], annotation: type | None = None) -> list[str]:
    """Return the names of an algorithm's options, or only of those with that annotation."""
    types = get_type_hints(algorithm)
    return [f.name for f in fields(algorithm) if annotation in (None, types[f.name])]


def check_flag(value: bool, name: str) -> None:
    """Raise `TypeError` unless the option `name` is true or false."""
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
