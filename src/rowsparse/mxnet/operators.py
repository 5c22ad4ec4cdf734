"""The table of MXNet's operators, written as functions of rowsparse's arrays or of tracers."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, SPARSE
from rowsparse.dtypes import FLOATS, as_dtype
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.elementwise import Elementwise
from rowsparse.exports import named_in_pickles
from rowsparse.mxnet import functions, layout, losses, updates
from rowsparse.ops.constants import as_axes
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.shape import transpose
from rowsparse.ops.storage import astype, with_type
from rowsparse.program.expr import sign, where

Axis: TypeAlias = int | Sequence[int] | None
Option: TypeAlias = float | str | Axis | DTypeLike  # an operator's argument that is not an array

STORAGE = {"default": DENSE, "row_sparse": ROW_SPARSE, "csr": CSR}


def storage(stype: str) -> str:
    """Return rowsparse's name for one of MXNet's storage types, or raise `ValueError`."""
    if stype not in STORAGE:
        raise ValueError(f"stype must be one of {list(STORAGE)}, not {stype!r}")
    return STORAGE[stype]


class OperatorSpec(NamedTuple):
    """One of MXNet's operators, as `mx.nd` and `mx.sym` both use it.

    Attributes:
        name: MXNet's name for the operator.
        function: The implementation, which takes the arrays and then the options.
        inputs: The names of the arrays, or None if the operator takes any number of them.
        options: The names of the other parameters, in order.
        alike: How many of the first inputs have the result's shape and dtype. A symbol's shapes and
            dtypes are inferred from this.
    """

    name: str
    function: Callable[..., Array]
    inputs: tuple[str, ...] | None
    options: tuple[str, ...]
    alike: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the operator by its name, so that a symbol's pickle names no implementation."""
        return operator_named, (self.name,)


@named_in_pickles
def operator_named(name: str) -> OperatorSpec:
    """Return the operator that MXNet calls `name`."""
    return OPERATORS[name]


def _operator_spec(
    name: str, function: Callable[..., Array], count: int | None, alike: int
) -> OperatorSpec:
    """Describe `function`, whose first `count` parameters are arrays and the rest options."""
    parameters = inspect.signature(function).parameters.values()
    names = tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return OperatorSpec(
        name, function, None if count is None else names[:count], names[count:], alike
    )


def _as_result(out: Array, x: Array) -> Array:
    """Return `out` as MXNet would, with the dtype of the input `x` and at least one dimension."""
    return with_type(out if out.shape else out.reshape((1,)), x.dtype)


def _unary(f: Callable[..., Array]) -> Callable[..., Array]:
    """Return the operator that applies `f` to one array."""
    return lambda data: _as_result(f(data), data)


def _with_scalar(f: Callable[..., Array]) -> Callable[..., Array]:
    """Return the operator that applies `f` to an array and a number, cast to the array's kind."""
    return lambda data, scalar=1: _as_result(
        f(data, (float if data.dtype in FLOATS else int)(scalar)), data
    )


def _binary(f: Callable[..., Array], broadcasts: bool = False) -> Callable[..., Array]:
    """Return the operator that applies `f` to two arrays, after checking that they match."""

    def function(lhs: Array, rhs: Array) -> Array:
        if lhs.shape != rhs.shape and not broadcasts:
            raise ValueError(f"lhs has shape {lhs.shape}, but rhs has {rhs.shape}")
        if lhs.dtype != rhs.dtype:
            raise TypeError(f"lhs has type {lhs.dtype}, but rhs has {rhs.dtype}")
        return f(lhs, rhs)

    return function


def _reduced_axes(data: Array, axis: Axis, exclude: bool) -> Axis:
    """Return the axes to reduce, or None for all. With `exclude` they are those not in `axis`."""
    if axis is None or not np.size(axis):
        return None
    return tuple(set(range(data.ndim)) - set(as_axes(axis, data.ndim))) if exclude else axis


def _reduction(f: Callable[..., Array]) -> Callable[..., Array]:
    """Return the operator that reduces with `f`, taking MXNet's options for the axes."""

    def function(
        data: Array, axis: Axis = None, keepdims: bool = False, exclude: bool = False
    ) -> Array:
        return _as_result(f(data, _reduced_axes(data, axis, exclude), keepdims), data)

    return function


def _norm(
    data: Array,
    ord: int = 2,
    axis: Axis = None,
    out_dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Array:
    x = data if out_dtype is None else data.astype(as_dtype(out_dtype))
    return _as_result(rs.norm(x, ord, _reduced_axes(x, axis, False), keepdims), x)


def _multiply(x: Array, y: Array) -> Array:
    """Multiply as MXNet does, where two row-sparse arrays give the union of their rows."""
    kinds = {type_of(x).stype, type_of(y).stype}
    if kinds == {ROW_SPARSE}:
        return apply(RESTRICT, x * y, rs.stop_gradient(x + y))
    return rs.multiply(x, y)


_DIVIDE_STORED = Elementwise("broadcast_div", lambda x, y: x / y, pattern_of=0)


def _divide(x: Array, y: Array) -> Array:
    """Divide as MXNet does, where integers give integers and a broadcast keeps a CSR pattern.

    Any other quotient of two arrays is dense, so that an absent entry over zero is NaN.
    """
    if (type_of(x).stype, type_of(y).stype) == (CSR, DENSE) and x.shape != y.shape:
        return apply(_DIVIDE_STORED, x, y)
    if x.dtype in FLOATS or isinstance(y, float):
        by_one_value = type_of(y).stype not in SPARSE and type_of(y).size == 1
        return rs.divide(x if by_one_value else layout.dense(x), y)
    return rs.scatter_elemwise_div(x if isinstance(y, int) else rs.asarray(x, DENSE), y)


def _divide_scalar_by(x: Array, scalar: float) -> Array:
    """Return `scalar / x`, computed in the dtype of `x`."""
    return _divide(rs.scatter_plus_scalar(rs.zeros((), x.dtype, DENSE), scalar), x)


def _dot(
    lhs: Array,
    rhs: Array,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
) -> Array:
    if max(lhs.ndim, rhs.ndim) > 2:
        raise ValueError(f"dot takes vectors and matrices, not {lhs.shape} and {rhs.shape}")
    left, right = type_of(lhs).stype, type_of(rhs).stype
    has_sparse_kernel = (left, right) in ((CSR, DENSE), (DENSE, CSR)) or (
        (left, right) == (CSR, ROW_SPARSE) and not transpose_b
    )
    a, b = (lhs, rhs) if has_sparse_kernel else (layout.dense(lhs), layout.dense(rhs))
    out = rs.matmul(transpose(a) if transpose_a else a, transpose(b) if transpose_b else b)
    by_rows = has_sparse_kernel and left == CSR and transpose_a and not transpose_b
    natural = ROW_SPARSE if by_rows else DENSE
    return _as_result(rs.asarray(out, storage(forward_stype) if forward_stype else natural), lhs)


def _embedding(
    data: Array,
    weight: Array,
    input_dim: int,
    output_dim: int,
    dtype: DTypeLike | None = None,
    sparse_grad: bool = False,
) -> Array:
    if weight.shape != (input_dim, output_dim):
        raise ValueError(f"weight has shape {weight.shape}, not {(input_dim, output_dim)}")
    return rs.embedding(weight, data)


def _sparse_embedding(
    data: Array,
    weight: Array,
    input_dim: int,
    output_dim: int,
    dtype: DTypeLike | None = None,
    deterministic: bool = False,
) -> Array:
    return _embedding(data, weight, input_dim, output_dim)


def _retain(data: Array, indices: Array) -> Array:
    out = rs.retain(data, indices)
    if isinstance(data, rs.RowSparseArray) and isinstance(out, rs.RowSparseArray):  # not traced
        return out if len(data.indices) else data.copy()  # in MXNet an empty array stays empty
    return out


# The gradient of MXNet's sign stores zeros at the head gradient's rows. The branch that is never
# taken makes this one depend on the head gradient too, so that it stores the same rows.
_SIGN = Elementwise("sign", lambda x: where(x < x, x, sign(x)))


def _add_n(*args: Array, num_args: int | None = None) -> Array:
    """Add as MXNet does, where the sum is dense unless all the arrays are row-sparse."""
    total = rs.add_n(args)
    return total if all(type_of(x).stype == ROW_SPARSE for x in args) else rs.asarray(total, DENSE)


def _multi_sum_sq(*data: Array, num_arrays: int | None = None, scale: float = 1.0) -> Array:
    if num_arrays not in (None, len(data)):
        raise ValueError(f"num_arrays is {num_arrays}, but there are {len(data)} arrays")
    return rs.multi_sum_sq(data, scale)


def _cast_storage(data: Array, stype: str) -> Array:
    out = rs.asarray(data, storage(stype))
    return rs.identity(out) if out is data else out


_UNARY = "negative square sqrt abs relu tanh sin expm1 log1p floor ceil trunc exp log sigmoid"
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": rs.add,
    "sub": rs.subtract,
    "mul": _multiply,
    "div": _divide,
}
_WITH_SCALAR: dict[str, Callable[..., Array]] = {
    "plus": lambda x, scalar: rs.add(x, scalar) if scalar else rs.identity(x),
    "minus": lambda x, scalar: rs.subtract(x, scalar) if scalar else rs.identity(x),
    "rminus": lambda x, scalar: rs.subtract(scalar, x),
    "mul": rs.multiply,
    "div": _divide,
    "rdiv": _divide_scalar_by,
    "power": rs.power,
    "scatter_plus": rs.scatter_plus_scalar,
    "scatter_minus": rs.scatter_minus_scalar,
    **{name: functions.BINARY[name] for name in ("maximum", "minimum", "hypot", "mod")},
    "rmod": lambda x, scalar: functions.BINARY["mod"](scalar, x),
    "rpower": lambda x, scalar: rs.power(scalar, x),
}
COMPARISONS = {
    name: getattr(rs, name.replace("lesser", "less"))
    for name in ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal")
}


def _between_arrays(compare: Callable[..., Array]) -> Callable[..., Array]:
    """Return the comparison of two arrays as MXNet has it: dense, and in their element type."""
    return lambda x, y: astype(compare(layout.dense(x), layout.dense(y)), x.dtype)


_DENSE_BINARY = {
    **functions.BINARY,
    **{name: _between_arrays(f) for name, f in COMPARISONS.items()},
}
_WITH_SCALAR |= COMPARISONS
_ALL = 2**31  # as a value of `alike`, more inputs than any call has

# Each row holds an operator's name, its function, its number of arrays, and `OperatorSpec.alike`.
_TABLE: list[tuple[str, Callable[..., Array], int | None, int]] = [
    *((name, _unary(getattr(rs, name)), 1, 1) for name in _UNARY.split()),
    *((f"elemwise_{name}", _binary(f), 2, 2) for name, f in _ARITHMETIC.items()),
    *((f"broadcast_{name}", _binary(f, True), 2, 0) for name, f in _ARITHMETIC.items()),
    *((f"_{name}_scalar", _with_scalar(f), 1, 1) for name, f in _WITH_SCALAR.items()),
    *((name, _unary(f), 1, 1) for name, f in functions.UNARY.items()),
    *((f"_{name}", _binary(f), 2, 2) for name, f in _DENSE_BINARY.items()),
    *((f"broadcast_{name}", _binary(f, True), 2, 0) for name, f in _DENSE_BINARY.items()),
    ("max", _reduction(partial(functions.extreme, False)), 1, 0),
    ("min", _reduction(partial(functions.extreme, True)), 1, 0),
    *(
        (name, getattr(layout, name), 1, 0)
        for name in ("reshape", "transpose", "broadcast_to", "slice")
    ),
    *((name, getattr(layout, name), 1, 1) for name in ("zeros_like", "ones_like", "softmax")),
    ("_reshaped_view", layout.reshaped_view, 1, 0),
    ("flatten", layout.flatten, 1, 0),
    *((name, layout.split, 1, 0) for name in ("split", "SliceChannel")),
    ("Activation", layout.activation, 1, 1),
    *((name, f, 2, 1) for name, f in losses.OUTPUT_LAYERS.items()),
    ("concat", layout.concat, None, 0),
    ("take", layout.take, 2, 0),
    ("where", layout.where, 3, 0),
    ("arange", layout.arange, 0, 0),
    ("FullyConnected", layout.fully_connected, 3, 0),
    ("_contrib_getnnz", layout.getnnz, 1, 0),
    ("_contrib_SparseEmbedding", _sparse_embedding, 2, 0),
    ("_scatter_elemwise_div", _binary(rs.scatter_elemwise_div), 2, 2),
    ("_square_sum", _reduction(rs.square_sum), 1, 0),
    ("sum", _reduction(rs.sum), 1, 0),
    ("mean", _reduction(rs.mean), 1, 0),
    ("norm", _norm, 1, 0),
    ("clip", lambda data, a_min, a_max: _as_result(rs.clip(data, a_min, a_max), data), 1, 1),
    ("cast", lambda data, dtype: astype(data, dtype), 1, 0),
    ("cast_storage", _cast_storage, 1, 1),
    *((name, _unary(rs.identity), 1, 1) for name in ("identity", "_copy")),
    ("sign", _unary(lambda x: apply(_SIGN, x)), 1, 1),
    ("stop_gradient", lambda data: rs.identity(rs.stop_gradient(data)), 1, 1),
    ("_sparse_retain", _retain, 2, 1),
    ("add_n", _add_n, None, _ALL),
    ("ElementWiseSum", _add_n, None, _ALL),
    ("multi_sum_sq", _multi_sum_sq, None, 0),
    ("dot", _dot, 2, 0),
    ("Embedding", _embedding, 2, 0),
    # The history of group AdaGrad has one value for each row, so it is not like the weight.
    *((name, f, count, count - ("group" in name)) for name, (f, count) in updates.TABLE.items()),
]
OPERATORS = {entry[0]: _operator_spec(*entry) for entry in _TABLE}
_ALIASES = {
    **{"Cast": "cast", "BlockGrad": "stop_gradient", "Concat": "concat", "Reshape": "reshape"},
    **{"crop": "slice", "max_axis": "max", "min_axis": "min", "Flatten": "flatten"},
    **{"broadcast_plus": "broadcast_add", "broadcast_minus": "broadcast_sub"},
}
OPERATORS |= {alias: OPERATORS[name] for alias, name in _ALIASES.items()}


def split_arguments(
    op: OperatorSpec, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """Return a call's input arrays, with None for each one that was left out.

    `options` is changed in place. It loses the inputs that were passed by name, and gains the
    options that were passed by position.
    """
    if op.inputs is None:
        given = tuple(args[0]) if len(args) == 1 and isinstance(args[0], list | tuple) else args
        names = (re.fullmatch(r"(?:arg|array_)(\d+)", name) for name in list(options))
        named = {int(match[1]): options.pop(match[0]) for match in names if match}
        count = options.get("num_args") or options.get("num_arrays") or 0
        count = max(count, len(given), max(named, default=-1) + 1)
        if min(named, default=count) < len(given):
            raise TypeError(f"{op.name} got input {min(named)} both by position and by name")
        return *given, *map(named.get, range(len(given), count))
    count = len(op.inputs)
    if len(args) > count + len(op.options):
        raise TypeError(f"{op.name} takes {op.inputs + op.options}, but got {len(args)} arguments")
    options.update(zip(op.options, args[count:], strict=False))
    inputs = *args[:count], *(options.pop(name, None) for name in op.inputs[len(args) :])
    return inputs[:2] if options.get("no_bias") else inputs


def options_of_outputs(op: OperatorSpec, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the options with which `op.function` computes each output of a call.

    Only `split` has several outputs. Each is a call of its own, with its number as `part`.
    """
    if op.function is not layout.split:
        return [options]
    count = options.get("num_outputs")
    if not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"{op.name} needs a num_outputs of 1 or more, not {count!r}")
    return [dict(**options, part=k) for k in range(count)]
