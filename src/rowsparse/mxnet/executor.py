"""`Executor`, which runs a symbol on the arrays that are bound to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, ROW_SPARSE, ArrayType
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.mxnet.arrays import Context, NDArray, check_context, unwrap, wrap
from rowsparse.mxnet.graph import Call, check_request, differentiate, evaluate, write
from rowsparse.mxnet.overloads import not_covered
from rowsparse.program.expr import in_order


class Named(Protocol):
    """The part of a symbol's label that an executor reads."""

    @property
    def name(self) -> str:
        """The name of the variable or call."""


# Each of these has a value for each of a symbol's arguments, in a form that `by_name` takes.
Arrays: TypeAlias = NDArray | Sequence[NDArray | None] | Mapping[str, NDArray | None]
GradRequests: TypeAlias = str | Sequence[str] | Mapping[str, str]

_Pullback: TypeAlias = Callable[[Sequence[Array | float]], dict[str, Array]]


def by_name(names: Sequence[str], given: Arrays | GradRequests | None, what: str) -> dict[str, Any]:
    """Return a value for each of `names`, given a list, a dict, or one value for all of them.

    A name that a dict lacks gets None. The error for a list of the wrong length calls it `what`.
    """
    if isinstance(given, Mapping):
        return {name: given.get(name) for name in names}
    if not isinstance(given, list | tuple):
        return dict.fromkeys(names, given)
    if len(given) != len(names):
        raise ValueError(f"{what} has {len(given)} items, but the arguments are {list(names)}")
    return dict(zip(names, given, strict=True))


def output_name(root: Call[Named]) -> str:
    """Return MXNet's name for the output that the node `root` gives."""
    name = root.source.name
    return f"{name}_output{root.options.get('part', '')}" if root.op else name


def types_of(
    roots: Sequence[Call[Named]], values: Mapping[str, Array]
) -> dict[Call[Named], ArrayType]:
    """Return the type of every node under `roots`, inputs first, given the variables' values."""
    known: dict[Call[Named], ArrayType] = {}
    for call in in_order(roots):
        types = [known[arg] for arg in call.args]
        known[call] = call.result_type(types) if call.op else type_of(values[call.source.name])
    return known


# The operators whose inputs' gradients are sparse in MXNet whenever the head gradient is.
_KEEP_GRADIENT_STORAGE = {
    *("add_n", "ElementWiseSum", "elemwise_add", "elemwise_sub", "identity", "_copy"),
    *("negative", "_mul_scalar", "_div_scalar"),
}


def dense_gradients(roots: Sequence[Call[Named]], values: Mapping[str, Array]) -> set[str]:
    """Return the names of the variables whose gradient MXNet stores densely.

    A gradient's storage type matters because it decides whether an optimizer update is lazy.
    """
    types, dense = types_of(roots, values), set(roots)
    for call in reversed(list(types)):
        for k, arg in enumerate(call.args):
            assert call.op
            first = types[call.args[0]].stype
            sparse = {
                "dot": k == 1 and first == CSR and not call.options.get("transpose_a"),
                "Embedding": k == 1 and call.options.get("sparse_grad"),
                "_contrib_SparseEmbedding": k == 1,
                "_sparse_retain": k == 0,
                "_square_sum": first == ROW_SPARSE,
            }.get(call.op.name, call.op.name in _KEEP_GRADIENT_STORAGE and call not in dense)
            dense |= set() if sparse else {arg}
    return {call.source.name for call in dense if not call.op}


class Executor:
    """A symbol that is bound to arrays, as `Symbol.bind` and `Symbol.simple_bind` return it.

    Attributes:
        outputs: A list of the outputs. Every `forward` writes to the same arrays.
        output_dict: The outputs, by name.
        arg_dict: The arguments' arrays, by name.
        grad_dict: The arrays for the arguments' gradients by name, with None where there is none.
        arg_arrays: The values of `arg_dict`, in the order of `Symbol.list_arguments`.
        grad_arrays: The values of `grad_dict`, in the same order.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> executor = (mx.sym.Variable("x") + 1).bind(mx.cpu(), [mx.nd.array([1, 2])])
        >>> executor.forward()[0].asnumpy().tolist()
        [2.0, 3.0]
    """

    def __init__(
        self,
        roots: Sequence[Call[Named]],
        names: list[str],
        ctx: Context | None,
        args: Arrays,
        grads: Arrays | None,
        requests: GradRequests,
    ):
        check_context(ctx)
        self.arg_dict: dict[str, NDArray] = by_name(names, args, "args")
        self.grad_dict: dict[str, NDArray | None] = by_name(names, grads, "args_grad")
        self.arg_arrays = list(self.arg_dict.values())
        self.grad_arrays = list(self.grad_dict.values())
        self._roots = roots
        self._pullback: _Pullback | None = None  # kept from a forward pass with `is_train`
        self._values = {name: unwrap(x, f"args[{name!r}]") for name, x in self.arg_dict.items()}
        # For each gradient that is wanted, this holds its array and whether to add to that.
        self._buffers: dict[str, tuple[Array, bool]] = {}
        for name, request in by_name(names, requests, "grad_req").items():
            if check_request(request or "null") != "null" and self.grad_dict[name] is not None:
                buffer = unwrap(self.grad_dict[name], f"args_grad[{name!r}]")
                if buffer.shape != (shape := self._values[name].shape):
                    raise ValueError(f"args_grad[{name!r}] has shape {buffer.shape}, not {shape}")
                self._buffers[name] = buffer, request == "add"
        types = types_of(roots, self._values)
        self.outputs = [wrap(rs.zeros(*types[root]), ctx) for root in roots]
        self.output_dict = dict(zip(map(output_name, roots), self.outputs, strict=True))

    def __getattr__(self, name: str) -> NoReturn:
        raise not_covered("Executor", name)

    def _value_of(self, call: Call[Named], variables: Mapping[str, Array]) -> Array:
        """Return an argument's value, with `variables` replacing the arrays of those names."""
        return variables.get(call.source.name, self._values[call.source.name])

    def _differentiate(self) -> tuple[list[Array], _Pullback]:
        """Return the outputs' values, and their pullback to the arguments that need a gradient."""
        wanted = {name: self._values[name] for name in self._buffers}
        return differentiate(self._roots, self._value_of, wanted)

    def forward(self, is_train: bool = False, **values: NDArray | np.ndarray) -> list[NDArray]:
        """Compute the symbol's outputs.

        Args:
            is_train: Whether to keep what `backward` needs, which it would otherwise compute again.
            **values: Arrays to copy into the arguments of those names first.

        Returns:
            The list `outputs`, whose arrays the next call overwrites.

        Raises:
            ValueError: If one of `values` does not have the name and shape of an argument.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> executor = (2 * mx.sym.Variable("x")).simple_bind(mx.cpu(), x=(2,))
            >>> executor.forward(x=mx.nd.array([1, 2]))[0].asnumpy().tolist()
            [2.0, 4.0]
        """
        for name, x in values.items():
            if name not in self.arg_dict or x.shape != self.arg_dict[name].shape:
                shapes = {key: arg.shape for key, arg in self.arg_dict.items()}
                raise ValueError(f"{name!r} of shape {x.shape} is not among the arguments {shapes}")
        for name, x in values.items():
            self.arg_dict[name][:] = x
        if is_train:
            results, self._pullback = self._differentiate()
        else:
            results, self._pullback = evaluate(self._roots, lambda x: self._value_of(x, {})), None
        for out, result in zip(self.outputs, results, strict=True):
            write(out._value, result)
        return self.outputs

    def backward(
        self, out_grads: NDArray | Sequence[NDArray] | None = None, is_train: bool = True
    ) -> None:
        """Write the arguments' gradients to `grad_arrays`, or add them, as `grad_req` asked.

        Args:
            out_grads: A list with each output's head gradient, or an array if there is one output.
                By default they are ones.
            is_train: Ignored, since no operator here behaves differently in training.

        Raises:
            TypeError: If a head gradient is not an `NDArray`.
            ValueError: If `out_grads` does not have one for each output.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> executor = mx.sym.Variable("x").square().simple_bind(mx.cpu(), x=(2,))
            >>> _ = executor.forward(is_train=True, x=mx.nd.array([1, 2]))
            >>> executor.backward()
            >>> executor.grad_dict["x"].asnumpy().tolist()
            [2.0, 4.0]
        """
        count = len(self.outputs)
        heads: Sequence[Any] = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
        if out_grads is None:
            heads = [None] * count
        elif len(heads) != count:
            raise ValueError(f"out_grads has {len(heads)} items, but there are {count} outputs")
        with no_fallback_warnings():
            pullback = self._pullback or self._differentiate()[1]
        gradients = pullback([1.0 if g is None else unwrap(g, "out_grads") for g in heads])
        for name, (buffer, add) in self._buffers.items():
            write(buffer, gradients[name], add)
