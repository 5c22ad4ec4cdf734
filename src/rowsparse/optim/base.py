"""What the optimizers share: parameters, state, and a step that is all or none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rowsparse.arrays.boundary import public
from rowsparse.arrays.types import Array, Shape
from rowsparse.backends import backend
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine import tree
from rowsparse.engine.dispatch import array_operand
from rowsparse.engine.traced import untraced
from rowsparse.optim.methods import FLAGS, OPTION_NAMES, Method, Options
from rowsparse.transforms.ownership import owner_of
from rowsparse.transforms.tables import Table, check_apart

_Key = tuple[int, str]  # a parameter's number, and the name of a table of its state


def _plain(x: Any) -> Any:
    """Python's numbers from an array of any kind."""
    return x.tolist() if hasattr(x, "tolist") else x


class Optimizer:
    """Options are attributes, so a schedule is `optimizer.lr = ...` between steps."""

    _method: Method

    @public
    def __init__(self, params: Any, lazy: bool, **options: Any):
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
        check_apart(tables)
        self._option_names = tuple(options)
        vars(self).update(self._method.checked(options))
        self._steps = [0] * len(tables)
        self._state: dict[_Key, Array] = {}
        self._allocate(self._options())

    @property
    def lazy(self) -> bool:
        return True

    def _tables(self) -> list[Table]:
        return [Table(x, name) for x, name in zip(self._params, self._names, strict=True)]

    def _options(self) -> dict[str, Any]:
        return self._method.checked({name: getattr(self, name) for name in self._option_names})

    def _layout(self, options: Options) -> dict[_Key, Shape]:
        return {
            (k, name): shape
            for k, x in enumerate(self._params)
            for name, shape in self._method.state(options, tuple(x.shape)).items()
        }

    def _allocate(self, options: Options) -> None:
        for (k, name), shape in self._layout(options).items():
            if (k, name) not in self._state:
                like, start = (
                    Table(self._params[k], ""),
                    options.get("initial_accumulator_value", 0),
                )
                self._state[k, name] = like.new(shape, compute_type(like.dtype), start)

    @public
    def step(self, grads: Any) -> None:
        """Update the parameters in place. `grads` has their structure, with None for no gradient.

        A row-sparse gradient changes only the rows that it stores, in the state too. Nothing
        changes unless every gradient is in order.
        """
        options, method = self._options(), self._method
        self._allocate(options)
        gradients = tree.leaves_like(self._structure, grads, "grads")
        pending, tables = {}, self._tables()
        owners = {owner_of(table.array) for table in tables}
        for k, (g, table) in enumerate(zip(gradients, tables, strict=True)):
            if g is None:
                continue
            name = "grads" + table.name.removeprefix("params")
            g = untraced(array_operand(g, name))
            g = g.copy() if owner_of(g) in owners else g  # another update might change it
            if g.shape != table.shape:
                raise ValueError(f"{name} has shape {g.shape}, but {table.name} has {table.shape}")
            state = [Table(self._state[k, key], key) for key in method.state(options, g.shape)]
            pending[k] = method.prepare(options, self._steps[k] + 1, k, g, [table, *state])
        for k, update in pending.items():
            update()
            self._steps[k] += 1

    def _key(self, k: int, name: str) -> str:
        return f"{self._names[k]}.{name}"

    @public
    def state_dict(self) -> dict[str, Array]:
        """A copy of the options, step counts and state, as a flat dict that `rs.save` can write."""
        options = self._options()
        self._tables()  # which decide the kind of array that is returned
        self._allocate(options)
        return {
            **{name: np.asarray(value) for name, value in options.items()},
            **{self._key(k, "step"): np.asarray(n, np.int64) for k, n in enumerate(self._steps)},
            **{
                self._key(*key): Table(self._state[key], "").copy() for key in self._layout(options)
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
        options = self._method.checked({k: bool(v) if k in FLAGS else v for k, v in given.items()})
        layout = self._layout(options)
        step_keys = [self._key(k, "step") for k in range(len(self._params))]
        known = {*given, *step_keys, *(self._key(*key) for key in layout)}
        for name in state:
            if (str(name).startswith("params[") or name in OPTION_NAMES) and name not in known:
                raise ValueError(f"state has {name!r}, for which this optimizer has no place")
        steps = [_plain(entry(key)) for key in step_keys]
        if not all(type(n) is int and n >= 0 for n in steps):
            raise ValueError(f"state must hold step counts of 0 or more, not {steps}")
        tables, loaded = self._tables(), {}
        for key, shape in layout.items():
            like, name = tables[key[0]], f"state[{self._key(*key)!r}]"
            x, dtype = entry(self._key(*key)), compute_type(like.dtype)
            x = array_operand(backend().upload(x) if isinstance(x, np.ndarray) else x, name)
            if (x.shape, x.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name} must be {dtype} of shape {shape}, not {x.dtype} of shape {x.shape}"
                )
            loaded[key] = like.new(shape, dtype, x)
        vars(self).update(options)
        self._steps, self._state = steps, loaded
