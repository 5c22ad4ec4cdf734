"""The base class of `rs.optim`, which holds the parameters and state and takes the steps."""

from collections.abc import Collection, Mapping, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.types import CSR, ROW_SPARSE, Shape
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.interrupts import complete
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine import tree
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.tracing import untraced
from rowsparse.ops.storage import asarray
from rowsparse.optim import driver
from rowsparse.optim.algorithm import Algorithm, is_immutable, option_names
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.optim.groups import read_groups
from rowsparse.optim.replayed import ReplayedSteps
from rowsparse.transforms.aliasing import memory_owner
from rowsparse.transforms.writable import WritableArray, check_no_overlap

_StateKey = tuple[int, str]  # a parameter's number, and the name of a table of its state

# The option names of all optimizer classes. `load_state_dict` refuses a state with one that this
# optimizer lacks, since another kind of optimizer must have saved it.
_ALL_OPTION_NAMES = {"lazy"}

_ARGUMENT_DOCS = {
    "lazy": (
        "Must be True, the default: rows that a row-sparse gradient lacks stay as they are, state "
        "included, so no momentum or weight decay reaches them. Plain arrays cannot tell when they "
        "are read, so missed steps cannot be caught up. For the dense result, pass dense gradients "
        "or use `rowsparse.torch.optim`."
    ),
}


def _to_python(x: ArrayLike) -> Any:
    """Return an array of any kind as (lists of) Python numbers, and anything else as it is."""
    return x.tolist() if hasattr(x, "tolist") else x


def _checked_gradient(given: ArrayLike, table: WritableArray, name: str) -> Result:
    """Return a table's gradient as a dense or row-sparse array, or raise if it does not fit."""
    g = untraced(array_operand(given, name))
    if g.shape != table.shape:
        raise ValueError(f"{name} has shape {g.shape}, but {table.name} has {table.shape}")
    return asarray(g, ROW_SPARSE) if type_of(g).stype == CSR else g


def _check_lazy(lazy: object) -> None:
    if lazy is not True:
        raise ValueError(
            f"lazy must be True, not {lazy!r}: plain arrays cannot tell when they are read. "
            "For the dense result, pass dense gradients or use rowsparse.torch.optim"
        )


class _Settings(NamedTuple):
    """What follows from the groups' options, for as long as those are the same objects."""

    options: list[Any] | None  # the keys and values of all groups, unless one may change in place
    algorithms: list[Algorithm]  # of each parameter
    state: list[list[DenseArray]]  # of each parameter, in the order that its rule takes it


class Optimizer:
    """The base class of the optimizers that update dense arrays in place.

    A subclass names the `Algorithm` that it runs in its class statement. The options are
    attributes, so a schedule is `optimizer.lr = ...` between steps, which sets it for every group.

    Attributes:
        param_groups: A dict for each parameter group, with its arrays under "params" and all of its
            options, which may be changed between steps. Parameters that were not given in groups
            are one group.
    """

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # options that are set, and not arguments
    # These two are made at the first step, and are left out of pickles and copies.
    _settings: _Settings | None = None
    _replayed: ReplayedSteps | None = None

    def __init_subclass__(
        cls, algorithm: type[Algorithm] | None = None, hidden: Collection[str] = (), **others: Any
    ):
        """Make a subclass run `algorithm`, whose options except for `hidden` are its arguments."""
        super().__init_subclass__(**others)
        if algorithm is not None:
            cls._algorithm_class = algorithm
            added = [keyword("lazy", True)]
            set_constructor(cls, Optimizer._start, algorithm, added, hidden, _ARGUMENT_DOCS)
            _ALL_OPTION_NAMES.update(option_names(algorithm))

    if TYPE_CHECKING:

        def __init__(self, params: tree.ArrayTree, *args: Any, **options: Any): ...

    @public
    def _start(self, params: tree.ArrayTree, lazy: bool, **options: Any) -> None:
        """Check the parameters and allocate their state. The generated `__init__` calls this."""
        _check_lazy(lazy)
        groups, self._structure = read_groups(params, [*options, "lazy"])
        options.update(self._fixed_options)
        self._params = [x for group in groups for x in group.params]
        if not self._params:
            raise ValueError("params holds no arrays")
        self._names = [name for group in groups for name in group.param_names]
        tables = self._tables()
        for table, name in zip(tables, self._names, strict=True):
            if table.dtype not in FLOATS:
                raise TypeError(f"{name} must have a floating-point type, not {table.dtype}")
        check_no_overlap(tables)
        self._option_names = tuple(options)
        self._algorithm_class(**options)  # a bad default is refused even if no group uses it
        for group in groups:
            _check_lazy(group.options.pop("lazy", True))
        # Each group's name and parameters, which stay as they are whatever `param_groups` holds.
        self._groups = [(group.name, group.params) for group in groups]
        self.param_groups: list[dict[str, Any]] = [
            {"params": group.params, **options, **group.options} for group in groups
        ]
        algorithms = self._algorithms()
        self._set_options(algorithms)
        self._steps = [0] * len(tables)
        self._state: dict[_StateKey, DenseArray] = {}
        self._unused: set[_StateKey] = set()  # the `optional_state` that no step has used yet
        self._allocate_state(algorithms)

    def __getattr__(self, name: str) -> Any:
        """Return the value that all the groups have for the option `name`."""
        if name not in vars(self).get("_option_names", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        first, *others = (group[name] for group in self.param_groups)
        if not all(np.array_equal(first, value) for value in others):
            raise AttributeError(f"the groups differ in {name}; use param_groups[k][{name!r}]")
        return first

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_option_names", ()):
            for group in self.param_groups:
                group[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("_settings", "_replayed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One from before there were groups has its options as attributes."""
        own = vars(self)
        own.update({"_unused": set(), **state})
        if "param_groups" not in own:
            params = tuple(self._params)
            options = {name: own.pop(name) for name in self._option_names}
            self._groups, self.param_groups = [("", params)], [{"params": params, **options}]

    @property
    def lazy(self) -> bool:
        """Whether rows that a gradient lacks are left alone, which is always true here."""
        return True

    def _tables(self) -> list[WritableArray]:
        """Return writable views of the parameters on the current backend."""
        return [WritableArray(x, name) for x, name in zip(self._params, self._names, strict=True)]

    def _algorithms(self) -> list[Algorithm]:
        """Return each group's algorithm for its options' present values, which it checks."""
        groups = self.param_groups
        if len(groups) != len(self._groups):
            raise ValueError("param_groups cannot gain or lose groups; make a new optimizer")
        algorithms = []
        for group, (name, params) in zip(groups, self._groups, strict=True):
            if group["params"] is not params:
                raise ValueError("the 'params' of a group cannot change; make a new optimizer")
            _check_lazy(group.get("lazy", True))
            options = {k: group[k] for k in self._option_names}
            try:
                algorithms.append(self._algorithm_class.from_options(options))
            except (TypeError, ValueError) as error:
                if not name:
                    raise
                raise type(error)(f"in the group {name}, {error}") from None
        return algorithms

    def _for_each_parameter(self, algorithms: Sequence[Algorithm]) -> list[Algorithm]:
        """Return each parameter's algorithm, given each group's."""
        return [a for a, (_, params) in zip(algorithms, self._groups, strict=True) for _ in params]

    def _options(self, algorithm: Algorithm) -> dict[str, Any]:
        """Return the values that `algorithm` has for this optimizer's options."""
        return {name: getattr(algorithm, name) for name in self._option_names}

    def _set_options(self, algorithms: Sequence[Algorithm]) -> None:
        """Give each group the options of its algorithm."""
        for group, algorithm in zip(self.param_groups, algorithms, strict=True):
            group.update(self._options(algorithm))

    def _state_shapes(self, algorithms: Sequence[Algorithm]) -> dict[_StateKey, Shape]:
        """Return the shape of every table of state that the groups' algorithms need."""
        return {
            (k, name): shape
            for k, algorithm in enumerate(self._for_each_parameter(algorithms))
            for name, shape in algorithm.state_shapes(tuple(self._params[k].shape)).items()
        }

    def _allocate_state(self, algorithms: Sequence[Algorithm]) -> None:
        """Create the missing tables of state. A change of options can call for new ones."""
        own = self._for_each_parameter(algorithms)
        for (k, name), shape in self._state_shapes(algorithms).items():
            if (k, name) not in self._state:
                like = WritableArray(self._params[k], "")
                dtype = compute_type(like.dtype)
                self._state[k, name] = like.new(shape, dtype, own[k].initial_state)
                if name in own[k].optional_state:
                    self._unused.add((k, name))

    def _present_settings(self) -> _Settings:
        """Return the settings for the options' present values, after checking any new ones."""
        options, known = list[Any](), self._settings
        for group in self.param_groups:
            options += *group, *group.values()
        old = known and known.options
        if known and old and len(old) == len(options) and all(map(is_, old, options)):
            return known
        algorithms = self._algorithms()
        own = self._for_each_parameter(algorithms)
        for key in [(k, name) for k, x in enumerate(own) for name in x.dropped_state]:
            self._state.pop(key, None)
            self._unused.discard(key)
        keys = [[(k, name) for name in x.state_shapes(())] for k, x in enumerate(own)]
        if not all(key in self._state for some in keys for key in some):
            self._allocate_state(algorithms)
        values = (group[name] for group in self.param_groups for name in self._option_names)
        state = [[self._state[key] for key in some] for some in keys]
        self._settings = _Settings(options if all(map(is_immutable, values)) else None, own, state)
        return self._settings

    @public
    def step(self, grads: tree.ArrayTree) -> None:
        """Update the parameters in place.

        A row-sparse gradient changes only the rows that it stores, in the state too. Every gradient
        is checked before any parameter changes.

        Args:
            grads: The gradients, in the structure of `params`. If that is a list of groups, they
                are one flat list, in the groups' order. Each is row-sparse, dense, or None to skip
                its parameter.

        Raises:
            ValueError: If the structure or a shape differs from that of `params`, or an option has
                been set out of its range.
            TypeError: If a gradient is not an array of numbers.

        Example:
            >>> import numpy as np, rowsparse as rs
            >>> params = {"table": np.ones(3), "bias": np.zeros(1)}
            >>> optimizer = rs.optim.SGD(params, lr=0.25)
            >>> optimizer.step({"table": rs.RowSparseArray([4.0], [1], 3), "bias": None})
            >>> params["table"]
            array([1., 0., 1.])
        """
        _, algorithms, state = self._present_settings()
        gradients = tree.leaves_like(self._structure, grads, "grads")
        if not self._unused:
            return self._update(gradients, algorithms, state)
        counts = self._steps.copy()
        new = {(k, name) for k, name in self._unused if name in algorithms[k].state_shapes(())}
        starting = {k for k, _ in new}
        own = [x.for_new_state() if k in starting else x for k, x in enumerate(algorithms)]
        try:
            return self._update(gradients, own, state)
        finally:
            self._unused -= {key for key in new if self._steps[key[0]] > counts[key[0]]}

    def _update(
        self, gradients: list[Any], algorithms: list[Algorithm], state: list[list[DenseArray]]
    ) -> None:
        """Check the gradients and take the step. Each argument has an item for each parameter."""
        if self._replayed is None:
            self._replayed = ReplayedSteps(self._params)
        if backend() is CPU and self._replayed.take(gradients, algorithms, state, self._steps):
            return
        steps, tables = [], self._tables()
        owners = {memory_owner(table.array) for table in tables}
        for k, (g, table) in enumerate(zip(gradients, tables, strict=True)):
            if g is None:
                continue
            g = _checked_gradient(g, table, self._gradient_name(k))
            g = g.copy() if memory_owner(g) in owners else g  # another update might change it
            arrays = [table.array, *(WritableArray(x, "the state").array for x in state[k])]
            steps.append(driver.ParameterStep(algorithms[k], self._steps[k] + 1, k, g, arrays))
        update = backend().together(driver.prepare(steps))

        def update_and_count() -> None:
            update()
            for step in steps:
                self._steps[step.number] = step.step

        complete(update_and_count)

    def _gradient_name(self, k: int) -> str:
        """Return what errors call the gradient of parameter `k`."""
        is_grouped = self._groups[0][0]
        return f"grads[{k}]" if is_grouped else "grads" + self._names[k].removeprefix("params")

    def _option_prefixes(self) -> list[str]:
        """Return what comes before the name of an option in a saved state, for each group."""
        return [name and f"{name}." for name, _ in self._groups]

    def _state_dict_key(self, k: int, name: str) -> str:
        """Return the key under which the entry `name` of parameter `k` is saved."""
        return f"{self._names[k]}.{name}"

    @public
    def state_dict(self) -> dict[str, Result]:
        """Return a copy of the options, step counts and state. The parameters are not part of it.

        Returns:
            A flat dict of arrays, which `rs.save` can write. It has each option under its name,
            and for each parameter the keys `params[key].step` and `params[key].<table>`. With
            groups, the options of group `k` are under `params[k].<option>`.

        Example:
            >>> import numpy as np, rowsparse as rs
            >>> state = rs.optim.Adagrad([np.ones(3)]).state_dict()
            >>> state["lr"], state["params[0].step"], state["params[0].sum"]
            (array(0.01), array(0), array([0., 0., 0.]))
        """
        algorithms = self._algorithms()
        self._tables()  # converting the parameters decides the kind of array that is returned
        self._allocate_state(algorithms)
        return {
            **{
                prefix + name: np.asarray(value)
                for prefix, algorithm in zip(self._option_prefixes(), algorithms, strict=True)
                for name, value in self._options(algorithm).items()
            },
            **{
                self._state_dict_key(k, "step"): np.asarray(n, np.int64)
                for k, n in enumerate(self._steps)
            },
            **{
                self._state_dict_key(*key): WritableArray(self._state[key], "").copy()
                for key in sorted(self._state, key=lambda key: key[0])
                if key not in self._unused or not self._steps[key[0]]
            },
        }

    @public
    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Continue from a saved state, whose options replace this optimizer's.

        The parameters are not part of the state. If it is refused, nothing changes.

        Args:
            state: What `state_dict` returned, for the same kind of optimizer and for parameters
                of the same structure, groups, shapes and types. Its arrays are copied.

        Raises:
            TypeError: If `state` is not a dict.
            ValueError: If an entry is missing, has no place here, or does not fit its parameter.

        Example:
            >>> import numpy as np, rowsparse as rs
            >>> saved = rs.optim.Adam([np.ones(3)], lr=0.5).state_dict()
            >>> optimizer = rs.optim.Adam([np.ones(3)])
            >>> optimizer.load_state_dict(saved)
            >>> optimizer.lr
            0.5
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")

        def entry(key: str) -> ArrayLike:
            if key not in state:
                raise ValueError(
                    f"state lacks {key!r}: it is not that of this {type(self).__name__}"
                )
            return state[key]

        # Before there were groups, a list of dicts with the key "params" was a tree like any other.
        prefixes = [""] * len(self._groups) if "seed" in state else self._option_prefixes()
        flags, algorithms = option_names(self._algorithm_class, bool), []
        for prefix in prefixes:
            given = {name: _to_python(entry(prefix + name)) for name in self._option_names}
            options = {k: bool(v) if k in flags else v for k, v in given.items()}
            algorithms.append(self._algorithm_class(**options))
        step_keys = [self._state_dict_key(k, "step") for k in range(len(self._params))]
        # A table may be there although the options do not use it now, or be missing if it is new.
        own, needed = self._for_each_parameter(algorithms), self._state_shapes(algorithms)
        layout = {
            (k, name): shape
            for k, algorithm in enumerate(own)
            for name, shape in algorithm.possible_state_shapes(tuple(self._params[k].shape)).items()
            if self._state_dict_key(k, name) in state
            or ((k, name) in needed and name not in algorithm.optional_state)
        }
        known = {*step_keys, *(self._state_dict_key(*key) for key in layout)}
        known.update(prefix + name for prefix in prefixes for name in self._option_names)
        for name in state:
            if (str(name).startswith("params[") or name in _ALL_OPTION_NAMES) and name not in known:
                raise ValueError(f"state has {name!r}, for which this optimizer has no place")
        steps = [_to_python(entry(key)) for key in step_keys]
        if not all(type(n) is int and n >= 0 for n in steps):
            raise ValueError(f"state must hold step counts of 0 or more, not {steps}")
        tables, loaded = self._tables(), {}
        for key, shape in layout.items():
            like, name = tables[key[0]], f"state[{self._state_dict_key(*key)!r}]"
            x, dtype = entry(self._state_dict_key(*key)), compute_type(like.dtype)
            x = array_operand(backend().from_host(x) if isinstance(x, np.ndarray) else x, name)
            if (x.shape, x.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name} must be {dtype} of shape {shape}, not {x.dtype} of shape {x.shape}"
                )
            loaded[key] = like.new(shape, dtype, x)
        self._set_options(algorithms)
        self._settings, self._steps, self._state = None, steps, loaded
        self._unused = {(k, n) for k, n in loaded if n in own[k].optional_state and not steps[k]}
