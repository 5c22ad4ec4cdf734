"""The base class of `rs.optim`, which holds the parameters and state and takes the steps."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.row_sparse import RowSparseArray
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
from rowsparse.optim.algorithm import Algorithm, option_names
from rowsparse.optim.constructor import keyword, set_constructor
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


def _checked_gradient(given: ArrayLike, table: WritableArray) -> Result:
    """Return a table's gradient as a dense or row-sparse array, or raise if it does not fit."""
    name = "grads" + table.name.removeprefix("params")
    g = untraced(array_operand(given, name))
    if g.shape != table.shape:
        raise ValueError(f"{name} has shape {g.shape}, but {table.name} has {table.shape}")
    return asarray(g, ROW_SPARSE) if type_of(g).stype == CSR else g


class Optimizer:
    """The base class of the optimizers that update dense arrays in place.

    A subclass names the `Algorithm` that it runs in its class statement. The options are
    attributes, so a schedule is `optimizer.lr = ...` between steps.
    """

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # options that are set, and not arguments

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
        self._state: dict[_StateKey, DenseArray] = {}
        self._allocate_state(algorithm)

    @property
    def lazy(self) -> bool:
        """Whether rows that a gradient lacks are left alone, which is always true here."""
        return True

    def _tables(self) -> list[WritableArray]:
        """Return writable views of the parameters on the current backend."""
        return [WritableArray(x, name) for x, name in zip(self._params, self._names, strict=True)]

    def _algorithm(self) -> Algorithm:
        """Return the algorithm for the options' present values, which it checks."""
        return self._algorithm_class.from_options({k: getattr(self, k) for k in self._option_names})

    def _options(self, algorithm: Algorithm) -> dict[str, Any]:
        """Return the values that `algorithm` has for this optimizer's options."""
        return {name: getattr(algorithm, name) for name in self._option_names}

    def _state_shapes(self, algorithm: Algorithm) -> dict[_StateKey, Shape]:
        """Return the shape of every table of state that `algorithm` needs for the parameters."""
        return {
            (k, name): shape
            for k, x in enumerate(self._params)
            for name, shape in algorithm.state_shapes(tuple(x.shape)).items()
        }

    def _allocate_state(self, algorithm: Algorithm) -> None:
        """Create the missing tables of state. A change of options can call for new ones."""
        for (k, name), shape in self._state_shapes(algorithm).items():
            if (k, name) not in self._state:
                like = WritableArray(self._params[k], "")
                dtype = compute_type(like.dtype)
                self._state[k, name] = like.new(shape, dtype, algorithm.initial_state)

    @public
    def step(self, grads: tree.ArrayTree) -> None:
        """Update the parameters in place.

        A row-sparse gradient changes only the rows that it stores, in the state too. Every gradient
        is checked before any parameter changes.

        Args:
            grads: The gradients, in the structure of `params`. Each is row-sparse, dense, or None
                to skip its parameter.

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
        algorithm = self._algorithm()
        names = tuple(algorithm.state_shapes(()))
        if not all((len(self._params) - 1, name) in self._state for name in names):
            self._allocate_state(algorithm)
        gradients = tree.leaves_like(self._structure, grads, "grads")
        steps, tables = [], self._tables()
        owners = {memory_owner(table.array) for table in tables}
        for k, (g, table) in enumerate(zip(gradients, tables, strict=True)):
            if g is None:
                continue
            if (
                type(g) is not RowSparseArray
                or backend() is not CPU
                or g._type.shape != table.shape
            ):
                g = _checked_gradient(g, table)
            g = g.copy() if memory_owner(g) in owners else g  # another update might change it
            state = [WritableArray(self._state[k, key], key).array for key in names]
            arrays = [table.array, *state]
            steps.append(driver.ParameterStep(algorithm, self._steps[k] + 1, k, g, arrays))
        update = backend().together(driver.prepare(steps))

        def update_and_count() -> None:
            update()
            for step in steps:
                self._steps[step.number] = step.step

        complete(update_and_count)

    def _state_dict_key(self, k: int, name: str) -> str:
        """Return the key under which the entry `name` of parameter `k` is saved."""
        return f"{self._names[k]}.{name}"

    @public
    def state_dict(self) -> dict[str, Result]:
        """Return a copy of the options, step counts and state. The parameters are not part of it.

        Returns:
            A flat dict of arrays, which `rs.save` can write. It has each option under its name,
            and for each parameter the keys `params[key].step` and `params[key].<table>`.

        Example:
            >>> import numpy as np, rowsparse as rs
            >>> state = rs.optim.Adagrad([np.ones(3)]).state_dict()
            >>> state["lr"], state["params[0].step"], state["params[0].sum"]
            (array(0.01), array(0), array([0., 0., 0.]))
        """
        algorithm = self._algorithm()
        self._tables()  # converting the parameters decides the kind of array that is returned
        self._allocate_state(algorithm)
        return {
            **{name: np.asarray(value) for name, value in self._options(algorithm).items()},
            **{
                self._state_dict_key(k, "step"): np.asarray(n, np.int64)
                for k, n in enumerate(self._steps)
            },
            **{
                self._state_dict_key(*key): WritableArray(self._state[key], "").copy()
                for key in self._state_shapes(algorithm)
            },
        }

    @public
    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Continue from a saved state, whose options replace this optimizer's.

        The parameters are not part of the state. If it is refused, nothing changes.

        Args:
            state: What `state_dict` returned, for the same kind of optimizer and for parameters
                of the same structure, shapes and types. Its arrays are copied.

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

        given = {name: _to_python(entry(name)) for name in self._option_names}
        flags = option_names(self._algorithm_class, bool)
        algorithm = self._algorithm_class(
            **{k: bool(v) if k in flags else v for k, v in given.items()}
        )
        layout = self._state_shapes(algorithm)
        step_keys = [self._state_dict_key(k, "step") for k in range(len(self._params))]
        known = {*given, *step_keys, *(self._state_dict_key(*key) for key in layout)}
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
        vars(self).update(self._options(algorithm))
        self._steps, self._state = steps, loaded
