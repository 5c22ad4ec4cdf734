"""`Symbol`, and the inference of its shapes and element types."""

import inspect
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

import rowsparse as rs
from rowsparse.arrays.types import Shape, ShapeLike, as_shape
from rowsparse.dtypes import DType
from rowsparse.exports import named_in_pickles
from rowsparse.mxnet import creation
from rowsparse.mxnet.arrays import Context, NDArray
from rowsparse.mxnet.executor import (
    Arrays,
    Executor,
    GradRequests,
    by_name,
    dense_gradients,
    output_name,
)
from rowsparse.mxnet.graph import Call
from rowsparse.mxnet.losses import OUTPUT_LAYERS, label_shape
from rowsparse.mxnet.operators import (
    OPERATORS,
    OperatorSpec,
    Option,
    options_of_outputs,
    split_arguments,
    storage,
)
from rowsparse.mxnet.overloads import OperatorOverloads
from rowsparse.program.expr import in_order

T = TypeVar("T")

# The stems of the names that MXNet gives to the results of `+`, `-`, `*` and `/`.
_INFIX_NAMES = {
    "elemwise_add": "_plus",
    "elemwise_sub": "_minus",
    "elemwise_mul": "_mul",
    "elemwise_div": "_div",
}
# The numbers that make generated names distinct, as in `dot0` and `dot1`, for each stem.
_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@named_in_pickles
class _Label(NamedTuple):
    """The name of a symbol's node, with what was declared about it if it is a variable."""

    name: str
    shape: ShapeLike | None = None
    dtype: DTypeLike | None = None
    stype: str | None = None


_Node: TypeAlias = Call[_Label]
_Key: TypeAlias = _Node | str  # what an inferred shape or dtype is kept under; see `_key`
_ScalarTypes: TypeAlias = list[type[np.generic]]
Argument: TypeAlias = "Symbol | Sequence[Symbol] | Option"


class Symbol(OperatorOverloads):
    """An expression over named variables, which can be bound to arrays and run later.

    Start from `mx.sym.Variable`, and apply arithmetic or the operators of `mx.sym`. Variables of
    the same name are one argument. A symbol from `split` or `Group` has several outputs, which
    indexing and iteration give as symbols of their own.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> y = mx.sym.dot(mx.sym.Variable("x"), mx.sym.Variable("w"), name="y")
        >>> y.list_arguments(), y.list_outputs()
        (['x', 'w'], ['y_output'])
    """

    __slots__ = ("_roots",)

    def __init__(self, root: _Node, *others: _Node):
        self._roots = root, *others

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Restore a pickle. One from when every symbol had one output has that as `_root`."""
        self._roots = state[1].get("_roots") or (state[1]["_root"],)

    def __len__(self) -> int:
        return len(self._roots)

    def __iter__(self) -> Iterator["Symbol"]:
        return map(Symbol, self._roots)

    def __getitem__(self, key: int | str | slice) -> "Symbol":
        """Return the output at a position or of a name, or the group of those in a slice."""
        if isinstance(key, str):
            if (names := self.list_outputs()).count(key) != 1:
                raise ValueError(f"{key!r} does not name one of the outputs {names}")
            key = names.index(key)
        return Group(list(self)[key]) if isinstance(key, slice) else Symbol(self._roots[key])

    @staticmethod
    def _call(name: str, /, *args: Argument, **options: Any) -> "Symbol":
        if stem := _INFIX_NAMES.get(name, name.replace("_scalar", "scalar") * ("_scalar" in name)):
            options["name"] = f"{stem}{next(_counters[stem])}"
        return compose(OPERATORS[name], *args, **options)

    def __bool__(self) -> NoReturn:
        raise TypeError("a symbol has no truth value")

    def _binary_prefix(self, other: "Symbol") -> str:
        return "elemwise"

    @property
    def name(self) -> str | None:
        """The name of the variable or call that gives the outputs, or None if there are several."""
        first, *others = (root.source for root in self._roots)
        return first.name if all(label is first for label in others) else None

    def __repr__(self) -> str:
        names = ", ".join(root.source.name for root in self._roots)
        return f"<Symbol {self.name or f'group [{names}]'}>"

    def _variables(self) -> dict[str, _Label]:
        """Return the label of each variable by name, in the order of first use."""
        return {call.source.name: call.source for call in in_order(self._roots) if not call.op}

    def list_arguments(self) -> list[str]:
        """Return the names of the variables, in the order in which `bind` takes their arrays."""
        return list(self._variables())

    def list_outputs(self) -> list[str]:
        """Return the names of the outputs, such as `dot0_output` and `split0_output1`."""
        return list(map(output_name, self._roots))

    def list_auxiliary_states(self) -> list[str]:
        """Return an empty list, since no operator here has auxiliary states."""
        return []

    def _given(self, args: Sequence[T], named: Mapping[str, T]) -> dict[str, T]:
        """Return the values that are given for arguments, by position or by name, in one dict."""
        variables = self._variables()
        if unknown := named.keys() - variables.keys():
            raise ValueError(f"{min(unknown)!r} is not among the arguments {list(variables)}")
        return {**dict(zip(variables, args, strict=False)), **named}

    def _propagate(
        self, known: dict[_Key, T], step: Callable[[_Node, dict[_Key, T]], None]
    ) -> dict[_Key, T]:
        """Apply `step` to every call until it adds nothing more to `known`, and return `known`."""
        calls, size = in_order(self._roots), -1
        while size < (size := len(known)):
            for call in calls:
                step(call, known)
        return known

    def _shapes(
        self, args: Sequence[ShapeLike | None], named: Mapping[str, ShapeLike | None]
    ) -> dict[_Key, Shape]:
        """Return every shape that follows from those that are given or declared."""
        given = self._given(args, named)
        known: dict[_Key, Shape] = {}
        for name, label in self._variables().items():
            shape = label.shape if given.get(name) is None else given[name]
            if shape is not None and 0 not in as_shape(shape):  # in MXNet a size of 0 is unknown
                known[name] = as_shape(shape)
        return self._propagate(known, _propagate_shapes)

    def _dtypes(
        self, args: Sequence[DTypeLike | None], named: Mapping[str, DTypeLike | None]
    ) -> dict[_Key, DType]:
        """Return every dtype that follows from those that are given or declared."""
        given = self._given(args, named)
        known: dict[_Key, DType] = {}
        for name, label in self._variables().items():
            dtype = label.dtype if given.get(name) is None else given[name]
            if dtype is not None:
                known[name] = np.dtype(dtype)
        return self._propagate(known, _propagate_dtypes)

    def infer_shape(
        self, *args: ShapeLike | None, **shapes: ShapeLike | None
    ) -> tuple[list[Shape], list[Shape], list[Shape]] | tuple[None, None, None]:
        """Infer the shapes of all the arguments and outputs from those that are known.

        A shape with a size of 0 counts as unknown. If an argument's shape cannot be inferred, a
        warning names it.

        Args:
            *args: Shapes in the order of `list_arguments`, with None for any that is not given.
            **shapes: Shapes by the names of their arguments.

        Returns:
            Three lists, with the shapes of the arguments, the outputs and the auxiliary states.
            All three are None if an argument's shape cannot be inferred.

        Raises:
            ValueError: If a name is not an argument's, or the shapes contradict each other.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> y = (mx.sym.Variable("a") + mx.sym.Variable("b")).sum(axis=1)
            >>> y.infer_shape(a=(3, 2))
            ([(3, 2), (3, 2)], [(3,)], [])
        """
        known, names = self._shapes(args, shapes), self.list_arguments()
        if missing := [name for name in names if name not in known]:
            warnings.warn(f"the shape of {missing[0]!r} cannot be inferred", stacklevel=2)
            return None, None, None
        return [known[name] for name in names], [known[_key(x)] for x in self._roots], []

    def infer_type(
        self, *args: DTypeLike | None, **types: DTypeLike | None
    ) -> tuple[_ScalarTypes, _ScalarTypes, _ScalarTypes] | tuple[None, None, None]:
        """Infer the element types of all the arguments and outputs from those that are known.

        Args:
            *args: Types in the order of `list_arguments`, with None for any that is not given.
            **types: Types by the names of their arguments.

        Returns:
            Three lists, with the NumPy scalar types of the arguments, the outputs and the auxiliary
            states. All three are None if an argument's type cannot be inferred.

        Raises:
            ValueError: If a name is not an argument's, or the types contradict each other.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> (mx.sym.Variable("a") + mx.sym.Variable("b")).infer_type(a="float16")[1]
            [<class 'numpy.float16'>]
        """
        known, names = self._dtypes(args, types), self.list_arguments()
        if any(name not in known for name in names):
            return None, None, None
        return [known[name].type for name in names], [known[_key(x)].type for x in self._roots], []

    def bind(
        self,
        ctx: Context | None,
        args: Arrays,
        args_grad: Arrays | None = None,
        grad_req: GradRequests = "write",
        aux_states: Arrays | None = None,
    ) -> Executor:
        """Bind the symbol to arrays, which are shared and not copied.

        Args:
            ctx: `mx.cpu()` or None.
            args: The arguments' arrays, as a list in the order of `list_arguments` or as a dict.
            args_grad: The arrays to store gradients in, as such a list or dict. An argument that
                has none gets no gradient.
            grad_req: "write", "add" or "null", for all the arguments or as such a list or dict.
            aux_states: Ignored, since no operator here has auxiliary states.

        Returns:
            An `Executor`, whose `forward` and `backward` run the symbol.

        Raises:
            TypeError: If an argument is missing or is not an `NDArray`, or `ctx` is not a context.
            ValueError: If a list has the wrong length, shapes do not fit, or `grad_req` is unknown.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> x, grad = mx.nd.array([1, 2]), mx.nd.zeros(2)
            >>> executor = mx.sym.Variable("x").square().bind(mx.cpu(), [x], [grad])
            >>> executor.backward()
            >>> grad.asnumpy().tolist()
            [2.0, 4.0]
        """
        return Executor(self._roots, self.list_arguments(), ctx, args, args_grad, grad_req)

    def simple_bind(
        self,
        ctx: Context | None,
        grad_req: GradRequests = "write",
        type_dict: Mapping[str, DTypeLike] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        **shapes: ShapeLike,
    ) -> Executor:
        """Bind the symbol to new arrays of zeros, whose shapes and types are inferred.

        A gradient is row-sparse where MXNet's would be sparse, and dense otherwise.

        Args:
            ctx: `mx.cpu()` or None.
            grad_req: "write", "add" or "null", for all the arguments or as a list or dict.
            type_dict: Element types by name. One that cannot be inferred is float32.
            stype_dict: Storage types by name, in place of those that the variables declare.
            **shapes: Shapes by name. A name that is not an argument's is ignored.

        Returns:
            An `Executor`, with the new arrays in its `arg_dict` and `grad_dict`.

        Raises:
            ValueError: If a shape cannot be inferred, shapes or types contradict each other, or
                `grad_req` or a storage type is unknown.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> ids = mx.sym.Variable("ids")
            >>> y = mx.sym.Embedding(ids, input_dim=9, output_dim=2, sparse_grad=True, name="e")
            >>> grad = y.simple_bind(mx.cpu(), ids=(4,)).grad_dict["e_weight"]
            >>> grad.shape, grad.stype
            ((9, 2), 'row_sparse')
        """
        variables = self._variables()
        requests = by_name(list(variables), grad_req, "grad_req")
        shapes = {name: shape for name, shape in shapes.items() if name in variables}
        args = {}
        known_shapes, known_dtypes = self._shapes((), shapes), self._dtypes((), type_dict or {})
        for name, label in variables.items():
            if name not in known_shapes:
                raise ValueError(
                    f"the shape of {name!r} cannot be inferred; pass it to simple_bind"
                )
            stype = (stype_dict or {}).get(name, label.stype)
            args[name] = creation.zeros(known_shapes[name], ctx, known_dtypes.get(name), stype)
        dense = dense_gradients(self._roots, {name: x._value for name, x in args.items()})
        grads = {
            name: creation.zeros(
                x.shape, ctx, x.dtype, "default" if name in dense else "row_sparse"
            )
            for name, x in args.items()
            if requests[name] not in (None, "null")
        }
        return self.bind(ctx, args, grads, grad_req)

    def eval(self, ctx: Context | None = None, **args: NDArray) -> list[NDArray]:
        """Bind the symbol to arrays and run it once.

        Args:
            ctx: `mx.cpu()` or None.
            **args: The array for each argument, by name.

        Returns:
            A list of the outputs.

        Raises:
            TypeError: If an argument is missing or is not an `NDArray`, or `ctx` is not a context.
            ValueError: If the arrays' shapes do not fit the operators.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> (mx.sym.Variable("x") + 1).eval(x=mx.nd.array([1, 2]))[0].asnumpy().tolist()
            [2.0, 3.0]
        """
        return self.bind(ctx, args).forward()


def _key(call: _Node) -> _Key:
    """Return a call itself, or a variable's name, as variables of one name are one argument."""
    return call if call.op else call.source.name


def _unify(call: _Node, what: str, known: dict[_Key, T], keys: Sequence[_Key], *values: T) -> None:
    """Give all of `keys` the one shape or dtype that is in `values` or is known for any of them.

    If there are several, the `ValueError` blames `call` and says `what` differs.
    """
    found = {*values, *(known[key] for key in keys if key in known)}
    if len(found) > 1:
        raise ValueError(f"{call.source.name} needs one {what}, but has {sorted(map(str, found))}")
    known.update({key: value for key in keys for value in found})


def _propagate_shapes(call: _Node, known: dict[_Key, Shape]) -> None:
    """Add to `known` the shapes that one call implies for its inputs and its result."""
    op, options, inputs = call.op, call.options, list(map(_key, call.args))
    if op is None:
        return
    _unify(call, "shape", known, [call, *inputs[: 1 if op.name == "cast" else op.alike]])
    if op.name == "FullyConnected" and inputs[0] in known:
        shape, hidden = known[inputs[0]], options["num_hidden"]
        width = math.prod(shape[1:]) if options.get("flatten", True) else shape[-1]
        for key, wanted in zip(inputs[1:], [(hidden, width), (hidden,)], strict=False):
            known.setdefault(key, wanted)
    elif op.name.endswith("Embedding"):
        _unify(call, "shape", known, inputs[1:], (options["input_dim"], options["output_dim"]))
    elif op.name in OUTPUT_LAYERS and inputs[0] in known:
        known.setdefault(inputs[1], label_shape(op.name, known[inputs[0]], options))
    elif op.name == "_contrib_group_adagrad_update" and call in known:
        known.setdefault(inputs[2], (known[call][0], 1))
    if all(key in known for key in inputs):
        stype = "csr" if op.name == "_contrib_getnnz" else "dense"
        result = call.result_type([rs.ArrayType(known[key], stype=stype) for key in inputs])
        _unify(call, "shape", known, [call], result.shape)


def _propagate_dtypes(call: _Node, known: dict[_Key, DType]) -> None:
    """Add to `known` the dtypes that one call implies for its inputs and its result."""
    op, options, inputs = call.op, call.options, list(map(_key, call.args))
    if op is None:
        return
    _unify(call, "dtype", known, [call, *inputs[: op.alike]])
    if op.name in ("arange", "_contrib_getnnz"):
        known[call] = np.dtype(options.get("dtype") or ("f4" if op.name == "arange" else "i8"))
    elif op.name == "where":
        _unify(call, "dtype", known, [call, *inputs[1:]])
    elif op.name.endswith("Embedding"):
        known.setdefault(inputs[1], np.dtype(options.get("dtype", "float32")))
        _unify(call, "dtype", known, [call, inputs[1]])
    elif op.name == "multi_sum_sq":
        if all(key in known for key in inputs):
            doubles = (known[key] for key in inputs if known[key] == "f8")
            _unify(call, "dtype", known, [call], np.result_type("f4", *doubles))
    elif dtype := options.get("dtype") or options.get("out_dtype"):
        _unify(call, "dtype", known, [call], np.dtype(dtype))
    else:
        _unify(
            call,
            "dtype",
            known,
            [call, *inputs[: 1 if op.name in ("_sparse_retain", "take") else None]],
        )


def Variable(
    name: str,
    attr: Mapping[str, str] | None = None,
    shape: ShapeLike | None = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: DTypeLike | None = None,
    init: object = None,
    stype: str | None = None,
) -> Symbol:
    """Make a symbol that stands for a named argument. `mx.sym.var` is the same function.

    `attr`, `lr_mult`, `wd_mult` and `init` are hints to MXNet's training loops, so are ignored.

    Args:
        name: The argument's name.
        attr: Ignored.
        shape: The shape to assume when inference or `simple_bind` is given none.
        lr_mult: Ignored.
        wd_mult: Ignored.
        dtype: The element type to assume in the same way.
        init: Ignored.
        stype: The storage type of the array that `simple_bind` makes. By default it is dense.

    Returns:
        A new `Symbol`.

    Raises:
        TypeError: If `name` is not a string.
        ValueError: If `stype` is unknown.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> w = mx.sym.Variable("w", shape=(5, 2), stype="row_sparse")
        >>> w.simple_bind(mx.cpu()).arg_dict["w"].stype
        'row_sparse'
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    storage(stype or "default")
    return Symbol(Call(_Label(name, shape, dtype, stype)))


def Group(symbols: Iterable[Symbol]) -> Symbol:
    """Make one symbol that has the outputs of several.

    Args:
        symbols: The symbols, in the order that their outputs are to have.

    Returns:
        A new `Symbol`.

    Raises:
        TypeError: If `symbols` is empty, or holds anything but symbols.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.sym.Variable("x")
        >>> mx.sym.Group([x, mx.sym.split(x, 2, name="half")]).list_outputs()
        ['x', 'half_output0', 'half_output1']
    """
    members = list(symbols)
    if not members or not all(isinstance(x, Symbol) for x in members):
        raise TypeError(f"Group takes one or more symbols, not {members}")
    return Symbol(*(root for x in members for root in x._roots))


def compose(
    op: OperatorSpec,
    /,
    *args: Argument,
    name: str | None = None,
    attr: Mapping[str, str] | None = None,
    **options: Any,
) -> Symbol:
    """Return the symbol for a call of `op`. Every operator of `mx.sym` is this with `op` bound.

    An input that is left out becomes a variable, such as `embedding0_weight`. `attr` is ignored.
    """
    inputs = split_arguments(op, args, options)
    try:
        inspect.signature(op.function).bind(*inputs, **options)
    except TypeError as error:
        raise TypeError(f"{op.name}: {error}") from None
    stem = op.name.lower().removeprefix("_sparse_").removeprefix("_contrib_")
    name = name or f"{stem}{next(_counters[stem])}"
    prefix = "array_" if op.name == "multi_sum_sq" else "arg"
    roles = op.inputs[: len(inputs)] if op.inputs else [f"{prefix}{k}" for k in range(len(inputs))]
    symbols = [
        Variable(f"{name}_{role}") if x is None else x
        for role, x in zip(roles, inputs, strict=True)
    ]
    for x in symbols:
        if not isinstance(x, Symbol):
            raise TypeError(f"an input of {op.name} must be a Symbol, not {type(x).__name__}")
        if len(x) > 1:
            raise ValueError(f"an input of {op.name} must have one output, but {x} has {len(x)}")
    label, nodes = _Label(name), [x._roots[0] for x in symbols]
    return Symbol(*(Call(label, op, nodes, own) for own in options_of_outputs(op, options)))
