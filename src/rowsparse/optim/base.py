"""What the optimizers share: parameters, state, and a step that is all or none."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine import tree
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand
from rowsparse.engine.tracing import untraced
from rowsparse.optim.algorithm import Algorithm, option_names
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.transforms.aliasing import memory_owner
from rowsparse.transforms.writable import WritableArray, check_no_overlap

_Key = tuple[int, str]  # a parameter's number, and the name of a table of its state
_ALL_OPTION_NAMES = {"lazy"}  # by which the state of another kind of optimizer is recognized


def _plain(x: Any) -> Any:
    """Python's numbers from an array of any kind."""
    return x.tolist() if hasattr(x, "tolist") else x


class Optimizer:
    """Options are attributes, so a schedule is `optimizer.lr = ...` between steps."""

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # that are not arguments

    def __init_subclass__(
        cls, algorithm: type[Algorithm] | None = None, hidden: Collection[str] = (), **others: Any
    ):
        """Make a subclass run `algorithm`, whose options except for `hidden` are its arguments."""
        super().__init_subclass__(**others)
        if algorithm is not None:
            cls._algorithm_class = algorithm
            set_constructor(cls, Optimizer._start, algorithm, [keyword("lazy", True)], hidden)
            _ALL_OPTION_NAMES.update(option_names(algorithm))

    if TYPE_CHECKING:

        def __init__(self, params: Any, *args: Any, **options: Any): ...

    @public
    def _start(self, params: Any, lazy: bool, **options: Any) -> None:
        """Do the constructor's work, given every option by keyword."""
        options.update(self._fixed_options)
        if lazy is not True:
            raise ValueError(
                f"lazy must be True, not {lazy!r}: plain arrays cannot tell when they are read. "
                "For the dense result, pass dense gradients or use rowsparse.torch.optim"
            )
        if not isinstance(params, list | tuple | dict):
            raise TypeError(f"params must be a list or dict of arrays, not {type(params).__name__}")
        self._params, self._structure = tree.flatten(params)
        if not self._params:
            raise ValueError("params holds no arrays")
        self._names = tree.names(self._structure, "params")
        tables = self._tables()
        for table, name in zip(tables, self._names, strict=True):
            if table.dtype not in FLOATS:
                raise TypeError(f"{name} must have a floating-point type, not {table.dtype}")
        check_no_overlap(tables)
        self._option_names = tuple(options)
        algorithm = self._algorithm_class(**options)
        vars(self).update(self._options(algorithm))
        self._steps = [0] * len(tables)
        self._state: dict[_Key, Array] = {}
        self._allocate(algorithm)

    @property
    def lazy(self) -> bool:
        return True

    def _tables(self) -> list[WritableArray]:
        return [WritableArray(x, name) for x, name in zip(self._params, self._names, strict=True)]

    def _algorithm(self) -> Algorithm:
        """Return the algorithm for the options' present values, which it checks."""
        return self._algorithm_class(**{name: getattr(self, name) for name in self._option_names})

    def _options(self, algorithm: Algorithm) -> dict[str, Any]:
        return {name: getattr(algorithm, name) for name in self._option_names}

    def _layout(self, algorithm: Algorithm) -> dict[_Key, Shape]:
        return {
            (k, name): shape
            for k, x in enumerate(self._params)
            for name, shape in algorithm.state_shapes(tuple(x.shape)).items()
        }

    def _allocate(self, algorithm: Algorithm) -> None:
        for (k, name), shape in self._layout(algorithm).items():
            if (k, name) not in self._state:
                like = WritableArray(self._params[k], "")
                dtype = compute_type(like.dtype)
                self._state[k, name] = like.new(shape, dtype, algorithm.initial_state)

    @public
    def step(self, grads: Any) -> None:
        """Update the parameters in place. `grads` has their structure, with None for no gradient.

        A row-sparse gradient changes only the rows that it stores, in the state too. Nothing
        changes unless every gradient is in order.
        """
        algorithm = self._algorithm()
        self._allocate(algorithm)
        gradients = tree.leaves_like(self._structure, grads, "grads")
        pending, tables = {}, self._tables()
        owners = {memory_owner(table.array) for table in tables}
        for k, (g, table) in enumerate(zip(gradients, tables, strict=True)):
            if g is None:
                continue
            name = "grads" + table.name.removeprefix("params")
            g = untraced(array_operand(g, name))
            g = g.copy() if memory_owner(g) in owners else g  # another update might change it
            if g.shape != table.shape:
                raise ValueError(f"{name} has shape {g.shape}, but {table.name} has {table.shape}")
            state = [
                WritableArray(self._state[k, key], key) for key in algorithm.state_shapes(g.shape)
            ]
            pending[k] = algorithm.prepare(self._steps[k] + 1, k, g, [table, *state])
        for k, update in pending.items():
            update()
            self._steps[k] += 1

    def _key(self, k: int, name: str) -> str:
        return f"{self._names[k]}.{name}"

    @public
    def state_dict(self) -> dict[str, Array]:
        """A copy of the options, step counts and state, as a flat dict that `rs.save` can write."""
        algorithm = self._algorithm()
        self._tables()  # which decide the kind of array that is returned
        self._allocate(algorithm)
        return {
            **{name: np.asarray(value) for name, value in self._options(algorithm).items()},
            **{self._key(k, "step"): np.asarray(n, np.int64) for k, n in enumerate(self._steps)},
            **{
                self._key(*key): WritableArray(self._state[key], "").copy()
                for key in self._layout(algorithm)
            },
        }

    @public
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, with its options. The parameters are not part of it."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")

        def entry(key: str) -> Any:
            if key not in state:
                raise ValueError(
                    f"state lacks {key!r}: it is not that of this {type(self).__name__}"
                )
            return state[key]

        given = {name: _plain(entry(name)) for name in self._option_names}
        flags = option_names(self._algorithm_class, bool)
        algorithm = self._algorithm_class(
            **{k: bool(v) if k in flags else v for k, v in given.items()}
        )
        layout = self._layout(algorithm)
        step_keys = [self._key(k, "step") for k in range(len(self._params))]
        known = {*given, *step_keys, *(self._key(*key) for key in layout)}
        for name in state:
            if (str(name).startswith("params[") or name in _ALL_OPTION_NAMES) and name not in known:
                raise ValueError(f"state has {name!r}, for which this optimizer has no place")
        steps = [_plain(entry(key)) for key in step_keys]
        if not all(type(n) is int and n >= 0 for n in steps):
            raise ValueError(f"state must hold step counts of 0 or more, not {steps}")
        tables, loaded = self._tables(), {}
        for key, shape in layout.items():
            like, name = tables[key[0]], f"state[{self._key(*key)!r}]"
            x, dtype = entry(self._key(*key)), compute_type(like.dtype)
            x = array_operand(backend().from_host(x) if isinstance(x, np.ndarray) else x, name)
            if (x.shape, x.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name} must be {dtype} of shape {shape}, not {x.dtype} of shape {x.shape}"
                )
            loaded[key] = like.new(shape, dtype, x)
        vars(self).update(self._options(algorithm))
        self._steps, self._state = steps, loaded
