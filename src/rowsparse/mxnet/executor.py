"""A symbol that is bound to arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, ROW_SPARSE, ArrayType
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.mxnet.arrays import NDArray, check_context, unwrap, wrap
from rowsparse.mxnet.graph import Call, check_request, evaluate, write
from rowsparse.mxnet.overloads import not_covered
from rowsparse.program.expr import in_order


def by_name(names: Sequence[str], given: Any, what: str) -> dict[str, Any]:
    """From a list, a dict or one value for all. What a dict lacks is None."""
    if isinstance(given, Mapping):
        return {name: given.get(name) for name in names}
    if not isinstance(given, list | tuple):
        return dict.fromkeys(names, given)
    if len(given) != len(names):
        raise ValueError(f"{what} has {len(given)} items, but the arguments are {list(names)}")
    return dict(zip(names, given, strict=True))


def output_name(root: Call) -> str:
    return f"{root.source.name}_output" if root.op else root.source.name


def types_of(root: Call, values: Mapping[str, Array]) -> dict[Call, ArrayType]:
    known: dict[Call, ArrayType] = {}
    for call in in_order([root]):
        types = [known[arg] for arg in call.args]
        known[call] = call.result_type(types) if call.op else type_of(values[call.source.name])
    return known


_PASS_THE_HEAD_ON = {
    *("add_n", "ElementWiseSum", "elemwise_add", "elemwise_sub", "identity", "_copy"),
    *("negative", "_mul_scalar", "_div_scalar"),
}


def dense_gradients(root: Call, values: Mapping[str, Array]) -> set[str]:
    """The variables whose gradient MXNet stores densely. That decides whether an update is lazy."""
    types, dense = types_of(root, values), {root}
    for call in reversed(list(types)):
        for k, arg in enumerate(call.args):
            assert call.op
            first = types[call.args[0]].stype
            sparse = {
                "dot": k == 1 and first == CSR and not call.options.get("transpose_a"),
                "Embedding": k == 1 and call.options.get("sparse_grad"),
                "_sparse_retain": k == 0,
                "_square_sum": first == ROW_SPARSE,
            }.get(call.op.name, call.op.name in _PASS_THE_HEAD_ON and call not in dense)
            dense |= set() if sparse else {arg}
    return {call.source.name for call in dense if not call.op}


class Executor:
    """`outputs` holds the same arrays from one `forward` to the next."""

    def __init__(
        self, root: Call, names: list[str], ctx: Any, args: Any, grads: Any, requests: Any
    ):
        check_context(ctx)
        self.arg_dict, self.grad_dict = (
            by_name(names, args, "args"),
            by_name(names, grads, "args_grad"),
        )
        self.arg_arrays, self.grad_arrays = (
            list(self.arg_dict.values()),
            list(self.grad_dict.values()),
        )
        self._root, self._pullback = root, None
        self._values = {name: unwrap(x, f"args[{name!r}]") for name, x in self.arg_dict.items()}
        self._buffers: dict[str, tuple[Array, bool]] = {}
        for name, request in by_name(names, requests, "grad_req").items():
            if check_request(request or "null") != "null" and self.grad_dict[name] is not None:
                buffer = unwrap(self.grad_dict[name], f"args_grad[{name!r}]")
                if buffer.shape != (shape := self._values[name].shape):
                    raise ValueError(f"args_grad[{name!r}] has shape {buffer.shape}, not {shape}")
                self._buffers[name] = buffer, request == "add"
        self.outputs = [wrap(rs.zeros(*types_of(root, self._values)[root]))]
        self.output_dict = {output_name(root): self.outputs[0]}

    def __getattr__(self, name: str) -> Any:
        raise not_covered("Executor", name)

    def _evaluate(self, variables: Mapping[str, Array]) -> Array:
        values = {**self._values, **variables}
        return evaluate([self._root], lambda call: values[call.source.name])[0]

    def _differentiate(self) -> Any:
        return rs.vjp(self._evaluate, {name: self._values[name] for name in self._buffers})

    def forward(self, is_train: bool = False, **values: Any) -> list[NDArray]:
        """`values` are copied into the arguments of those names first."""
        for name, x in values.items():
            if name not in self.arg_dict or x.shape != self.arg_dict[name].shape:
                shapes = {key: arg.shape for key, arg in self.arg_dict.items()}
                raise ValueError(f"{name!r} of shape {x.shape} is not among the arguments {shapes}")
        for name, x in values.items():
            self.arg_dict[name][:] = x
        result, self._pullback = self._differentiate() if is_train else (self._evaluate({}), None)
        write(self.outputs[0]._value, result)
        return self.outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """The head gradient is ones unless it is given."""
        (head,) = by_name(["head"], out_grads, "out_grads").values()
        with no_fallback_warnings():
            pullback = self._pullback or self._differentiate()[1]
        (gradients,) = pullback(1.0 if head is None else unwrap(head, "out_grads"))
        for name, (buffer, add) in self._buffers.items():
            write(buffer, gradients[name], add)
