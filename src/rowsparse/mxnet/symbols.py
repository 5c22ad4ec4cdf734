"""`Symbol`, and the inference of its shapes and types."""

import inspect
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import rowsparse as rs
from rowsparse.arrays.types import as_shape
from rowsparse.mxnet import creation
from rowsparse.mxnet.executor import Executor, by_name, dense_gradients, output_name
from rowsparse.mxnet.graph import Call
from rowsparse.mxnet.operators import OPERATORS, OperatorSpec, split, storage
from rowsparse.mxnet.overloads import OperatorOverloads
from rowsparse.program.expr import in_order

_INFIX_NAMES = {
    "elemwise_add": "_plus",
    "elemwise_sub": "_minus",
    "elemwise_mul": "_mul",
    "elemwise_div": "_div",
}
_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class _Label(NamedTuple):
    """A call's name, and what is declared of a variable."""

    name: str
    shape: Any = None
    dtype: Any = None
    stype: str | None = None


class Symbol(OperatorOverloads):
    __slots__ = ("_root",)

    def __init__(self, root: Call):
        self._root = root

    @staticmethod
    def _call(name: str, /, *args: Any, **options: Any) -> "Symbol":
        if stem := _INFIX_NAMES.get(name, name.replace("_scalar", "scalar") * ("_scalar" in name)):
            options["name"] = f"{stem}{next(_counters[stem])}"
        return compose(OPERATORS[name], *args, **options)

    def _family(self, other: "Symbol") -> str:
        return "elemwise"

    @property
    def name(self) -> str:
        return self._root.source.name

    def __repr__(self) -> str:
        return f"<Symbol {self.name}>"

    def _variables(self) -> dict[str, _Label]:
        return {call.source.name: call.source for call in in_order([self._root]) if not call.op}

    def list_arguments(self) -> list[str]:
        return list(self._variables())

    def list_outputs(self) -> list[str]:
        return [output_name(self._root)]

    def list_auxiliary_states(self) -> list[str]:
        return []

    def _infer(self, field: str, args: Any, named: Any) -> Any:
        """The `field` of each argument and of the result, or None where it cannot be known."""
        variables, calls = self._variables(), in_order([self._root])
        if unknown := named.keys() - variables.keys():
            raise ValueError(f"{min(unknown)!r} is not among the arguments {list(variables)}")
        given = {**dict(zip(variables, args, strict=False)), **named}
        convert: Any = as_shape if field == "shape" else np.dtype
        known: dict[Any, Any] = {}
        for name, label in variables.items():
            value = getattr(label, field) if given.get(name) is None else given[name]
            if value is not None and (field == "dtype" or 0 not in as_shape(value)):  # 0 is unknown
                known[name] = convert(value)
        size = -1
        while size < (size := len(known)):
            for call in calls:
                _propagate(call, field, known)
        return [known.get(name) for name in variables], known.get(_key(self._root))

    def infer_shape(self, *args: Any, **shapes: Any) -> tuple[Any, Any, Any]:
        """The shapes of the arguments, outputs and auxiliary states, or three times None."""
        arguments, result = self._infer("shape", args, shapes)
        if None in arguments:
            name = self.list_arguments()[arguments.index(None)]
            warnings.warn(f"the shape of {name!r} cannot be inferred", stacklevel=2)
            return None, None, None
        return arguments, [result], []

    def infer_type(self, *args: Any, **types: Any) -> tuple[Any, Any, Any]:
        arguments, result = self._infer("dtype", args, types)
        if any(dtype is None for dtype in arguments):
            return None, None, None
        return [dtype.type for dtype in arguments], [result.type], []

    def bind(
        self,
        ctx: Any,
        args: Any,
        args_grad: Any = None,
        grad_req: Any = "write",
        aux_states: Any = None,
    ) -> Executor:
        """`args`, `args_grad` and `grad_req` are lists in the arguments' order, or dicts."""
        return Executor(self._root, self.list_arguments(), ctx, args, args_grad, grad_req)

    def simple_bind(
        self,
        ctx: Any,
        grad_req: Any = "write",
        type_dict: Any = None,
        stype_dict: Any = None,
        **shapes: Any,
    ) -> Executor:
        """`bind` to new arrays of zeros."""
        variables = self._variables()
        requests = by_name(list(variables), grad_req, "grad_req")
        shapes = {name: shape for name, shape in shapes.items() if name in variables}
        args = {}
        inferred = self._infer("shape", (), shapes)[0], self._infer("dtype", (), type_dict or {})[0]
        for (name, label), shape, dtype in zip(variables.items(), *inferred, strict=True):
            if shape is None:
                raise ValueError(
                    f"the shape of {name!r} cannot be inferred; pass it to simple_bind"
                )
            stype = (stype_dict or {}).get(name, label.stype)
            args[name] = creation.zeros(shape, ctx, dtype, stype)
        dense = dense_gradients(self._root, {name: x._value for name, x in args.items()})
        grads = {
            name: creation.zeros(
                x.shape, ctx, x.dtype, "default" if name in dense else "row_sparse"
            )
            for name, x in args.items()
            if requests[name] not in (None, "null")
        }
        return self.bind(ctx, args, grads, grad_req)

    def eval(self, ctx: Any = None, **args: Any) -> list[Any]:
        return self.bind(ctx, args).forward()


def _key(call: Call) -> Any:
    """Variables of one name are one argument."""
    return call if call.op else call.source.name


def _propagate(call: Call, field: str, known: dict[Any, Any]) -> None:
    op, options, inputs = call.op, call.options, list(map(_key, call.args))
    if op is None:
        return

    def agree(keys: list[Any], *values: Any) -> None:
        found = {*values, *(known[key] for key in keys if key in known)}
        if len(found) > 1:
            raise ValueError(
                f"{call.source.name} needs one {field}, but has {sorted(map(str, found))}"
            )
        known.update({key: value for key in keys for value in found})

    agree([call, *inputs[: 1 if (op.name, field) == ("cast", "shape") else op.alike]])
    if op.name == "Embedding" and field == "shape":
        agree(inputs[1:], (options["input_dim"], options["output_dim"]))
    elif op.name == "Embedding":
        known.setdefault(inputs[1], np.dtype(options.get("dtype", "float32")))
        agree([call, inputs[1]])
    elif op.name == "_contrib_group_adagrad_update" and field == "shape" and call in known:
        known.setdefault(inputs[2], (known[call][0], 1))
    elif field == "dtype" and op.name == "multi_sum_sq":
        if all(key in known for key in inputs):
            agree(
                [call], np.result_type("f4", *(known[key] for key in inputs if known[key] == "f8"))
            )
    elif field == "dtype" and (dtype := options.get("dtype") or options.get("out_dtype")):
        agree([call], np.dtype(dtype))
    elif field == "dtype":
        agree([call, *inputs[: 1 if op.name == "_sparse_retain" else None]])
    if field == "shape" and all(key in known for key in inputs):
        agree([call], call.result_type([rs.ArrayType(known[key]) for key in inputs]).shape)


def Variable(
    name: str,
    attr: Any = None,
    shape: Any = None,
    lr_mult: Any = None,
    wd_mult: Any = None,
    dtype: Any = None,
    init: Any = None,
    stype: str | None = None,
) -> Symbol:
    """`attr`, `init` and the multipliers are hints to MXNet's training loops, and are ignored."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    storage(stype or "default")
    return Symbol(Call(_Label(name, shape, dtype, stype)))


def compose(
    op: OperatorSpec, /, *args: Any, name: str | None = None, attr: Any = None, **options: Any
) -> Symbol:
    """An input that is left out becomes a variable, such as `embedding0_weight`."""
    inputs = split(op, args, options)
    try:
        inspect.signature(op.function).bind(*inputs, **options)
    except TypeError as error:
        raise TypeError(f"{op.name}: {error}") from None
    stem = op.name.lower().removeprefix("_sparse_").removeprefix("_contrib_")
    name = name or f"{stem}{next(_counters[stem])}"
    roles = op.inputs or [f"arg{k}" for k in range(len(inputs))]
    symbols = [
        Variable(f"{name}_{role}") if x is None else x
        for role, x in zip(roles, inputs, strict=True)
    ]
    for x in symbols:
        if not isinstance(x, Symbol):
            raise TypeError(f"an input of {op.name} must be a Symbol, not {type(x).__name__}")
    return Symbol(Call(_Label(name), op, [x._root for x in symbols], options))
