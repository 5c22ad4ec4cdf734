"""`NDArray` and its sparse subclasses, with the eager calls and the autograd that act on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import rowsparse as rs
from rowsparse.arrays.base import Array, ArrayLike
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, Shape
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.tracing import Tracer
from rowsparse.exports import named_in_pickles
from rowsparse.mxnet import updates
from rowsparse.mxnet.graph import Call, check_request, differentiate, run, write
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

Value: TypeAlias = np.ndarray | RowSparseArray | CSRArray  # what an NDArray holds
_KeyPart: TypeAlias = "int | slice | EllipsisType | list[int] | np.ndarray | NDArray | None"
Key: TypeAlias = "_KeyPart | tuple[_KeyPart, ...]"
Argument: TypeAlias = "NDArray | Sequence[NDArray] | Option | Key"

# A node that autograd has recorded. An input's source is its array, and that array's version when
# it was read. A call has no source, and loses its operator once a backward pass has freed it.
_Recorded: TypeAlias = Call["tuple[NDArray, int] | None"]

recording = ContextVar("recording", default=False)


@named_in_pickles
@dataclass(frozen=True)
class Context:
    """A device, as `mx.cpu()` returns it. Every context is the same CPU, whatever its id."""

    device_id: int = 0
    device_type = "cpu"

    def __repr__(self) -> str:
        return f"cpu({self.device_id})"

    def __enter__(self) -> "Context":
        _contexts.set((*_contexts.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _contexts.set(_contexts.get()[:-1])


_contexts: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=(Context(),))


def cpu(device_id: int = 0) -> Context:
    """Return the CPU context, which is the only kind there is.

    Args:
        device_id: A number that the context shows. It has no effect on where arrays are kept.

    Returns:
        A context to pass as `ctx`, or to use in a `with` statement.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.cpu()
        cpu(0)
    """
    return Context(device_id)


def current_context() -> Context:
    """Return the context of the innermost `with` block, or else `cpu(0)`."""
    return _contexts.get()[-1]


def check_context(ctx: Context | None) -> None:
    """Raise `TypeError` unless `ctx` is a context or None."""
    if ctx is not None and not isinstance(ctx, Context):
        raise TypeError(f"ctx must be mx.cpu(), not {ctx!r}")


def _in_place(method: str) -> Callable[["NDArray", "NDArray | float"], "NDArray"]:
    """Return the augmented assignment for a special method such as `__add__`."""
    return lambda self, other: getattr(self, method)(other, out=self)


class NDArray(OperatorOverloads):
    """MXNet's array, whose values can change in place but whose storage type stays the same.

    This class is dense, and its subclasses are sparse. Make one with `mx.nd.array`, `mx.nd.zeros`
    or the functions of `mx.nd.sparse`. Arithmetic and methods such as `sum` and `sqrt` call the
    operators of `mx.nd`. Comparisons give 0 and 1.

    Args:
        value: The array to hold, which is not copied.
        ctx: The context that the array reports. By default it is `mx.current_context()`.

    Attributes:
        stype: The storage type, which is "default" (dense), "row_sparse" or "csr".
        grad: The array that `backward` writes the gradient to, or None before `attach_grad`.
        context: The device, which is always `mx.cpu()`. `ctx` is another name for it.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.nd.array([[1, 2], [3, 4]])
        >>> x[0] = 0
        >>> (2 * x).sum(axis=1).asnumpy().tolist()
        [0.0, 14.0]
    """

    __slots__ = ("_context", "_grad_req", "_origin", "_value", "_version", "grad")
    stype = "default"

    def __init__(self, value: Value, ctx: Context | None = None):
        self._value, self._context = value, ctx or current_context()
        self._origin: _Recorded | None = None  # the recorded call that made this array
        self._grad_req = "null"
        self._version = 0  # counts writes, so that `backward` can tell that an input has changed
        self.grad: NDArray | None = None

    @staticmethod
    def _call(name: str, /, *args: Argument, **options: Any) -> Any:
        return invoke(OPERATORS[name], *args, **options)

    def _binary_prefix(self, other: "NDArray") -> str:
        return "elemwise" if self.shape == other.shape else "broadcast"

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._value.ndim

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return self._value.size

    @property
    def dtype(self) -> type[np.generic]:
        """The element type, as a NumPy scalar type such as `np.float32`."""
        return self._value.dtype.type

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        values = f"{self._value}\n" if self.stype == "default" else ""
        return f"\n{values}<{type(self).__name__} {'x'.join(map(str, self.shape))} @{self.context}>"

    def __reduce__(self) -> tuple[Callable[..., "NDArray"], tuple[Array, Context]]:
        return wrap, (self._value.copy(), self._context)

    def asnumpy(self) -> np.ndarray:
        """Copy the values into a NumPy array.

        Returns:
            A new dense array, whatever the storage type of this one.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> mx.nd.sparse.zeros("csr", (1, 2)).asnumpy()
            array([[0., 0.]], dtype=float32)
        """
        value = self._value
        return rs.asarray(value, DENSE) if isinstance(value, SparseArray) else value.copy()

    def asscalar(self) -> np.number:
        """Read the value of an array that has one element.

        Returns:
            The element, as a NumPy scalar.

        Raises:
            ValueError: If the array's size is not 1.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> print(mx.nd.array([1, 2]).sum().asscalar())
            3.0
        """
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a scalar")
        return self.asnumpy().flat[0]

    def __bool__(self) -> bool:
        return bool(self.asscalar())

    @property
    def T(self) -> "NDArray":
        """A dense copy with the axes reversed."""
        return self._call("transpose", self)

    @property
    def context(self) -> Context:
        """The context that the array was made on."""
        return self._context

    ctx = context

    def wait_to_read(self) -> None:
        """Do nothing, since every call has finished by the time that it returns."""

    def tostype(self, stype: str) -> "NDArray":
        """Copy the array into a given storage type.

        Args:
            stype: "default", "row_sparse" or "csr".

        Returns:
            A new array, even if the storage type is the same.

        Raises:
            ValueError: If `stype` is unknown, or is "csr" for an array that is not a matrix.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> mx.nd.array([[0, 0], [1, 2]]).tostype("row_sparse").indices.asnumpy().tolist()
            [1]
        """
        return self._call("cast_storage", self, stype)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "NDArray":
        """Convert the array to a given element type.

        Args:
            dtype: The element type of the result.
            copy: Whether to make a copy even if the array has that type already.

        Returns:
            An array of the same storage type.

        Raises:
            TypeError: If `dtype` is not an integer or floating-point type.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> mx.nd.array([1.5, 2.5]).astype("int32").asnumpy().tolist()
            [1, 2]
        """
        return self if not copy and self._value.dtype == dtype else self._call("cast", self, dtype)

    def copy(self) -> "NDArray":
        """Return a copy of the array, with the same storage type."""
        return self._call("_copy", self)

    def copyto(self, other: "NDArray | Context") -> "NDArray":
        """Copy the values into another array, which keeps its storage type and element type.

        Args:
            other: The array to write to, or a context to get a new array.

        Returns:
            The array that was written.

        Raises:
            TypeError: If `other` is neither an `NDArray` nor a context.
            ValueError: If the shape of `other` does not fit.
            RuntimeError: If autograd is recording `other`.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> mx.nd.array([[0, 3]]).copyto(mx.nd.sparse.zeros("csr", (1, 2))).data.asnumpy()
            array([3.], dtype=float32)
        """
        if not isinstance(other, Context):
            return self._call("_copy", self, out=other)
        (copy := self.copy())._context = other
        return copy

    def as_in_context(self, context: Context) -> "NDArray":
        """Return the array itself if it is on `context`, and otherwise a copy that is."""
        check_context(context)
        return self if context == self._context else self.copyto(context)

    def __getitem__(self, key: Key) -> "NDArray":
        """Return a view of a contiguous part of a dense array, or a copy of any other part.

        `x[:]` is the array itself, and is the only index that a row-sparse array takes. A CSR array
        also takes a row or a slice of rows, unless autograd is recording it.
        """
        if isinstance(key, slice) and key == slice(None):
            return self
        value = self._value
        if self.stype == "default":
            return _compute(_SLICE, [self], {"key": _unwrap_key(key)}, None)
        if (
            not isinstance(value, CSRArray)
            or not isinstance(key, int | slice)
            or self._is_tracked()
        ):
            raise ValueError(f"a {self.stype} array cannot be indexed by {key!r} here; see retain")
        rows = np.atleast_1d(np.arange(len(self))[key])
        return wrap(rs.asarray(value.to_scipy()[rows]).astype(self.dtype), self._context)

    def __setitem__(self, key: Key, value: "NDArray | ArrayLike") -> None:
        """Write `value` into part of the array. A sparse array takes only `x[:] = value`."""
        whole = isinstance(key, slice) and key == slice(None)
        if isinstance(value, NDArray) and whole and value.shape == self.shape:
            value.copyto(self)
            return
        if isinstance(value, NDArray) and value._is_tracked():
            raise RuntimeError("autograd cannot record an assignment to part of an array")
        self._before_write()
        target = self._value
        new = value._value if isinstance(value, NDArray) else rs.asarray(value)
        if whole and new.shape == self.shape:
            write(target, new)
        elif not isinstance(target, SparseArray):
            target[_unwrap_key(key)] = rs.asarray(new, DENSE)
        elif not whole:
            raise ValueError(f"a {self.stype} array takes only [:] =, not the index {key!r}")
        elif not new.shape and not new:
            write(target, rs.zeros(self.shape, self.dtype, self.stype))
        else:
            write(target, np.broadcast_to(rs.asarray(new, DENSE), self.shape))

    __iadd__, __isub__, __imul__, __itruediv__, __imod__ = (
        _in_place(f"__{name}__") for name in ("add", "sub", "mul", "truediv", "mod")
    )

    def _recorded(self) -> _Recorded | None:
        """Return the recorded call that made this array, unless a backward pass has freed it."""
        return self._origin if self._origin and self._origin.op else None

    def _is_tracked(self) -> bool:
        """Return whether autograd would now record a call that reads this array."""
        return recording.get() and (self._recorded() is not None or self.grad is not None)

    def _before_write(self) -> None:
        """Count a write to this array, or refuse it if autograd is recording the array."""
        if self._is_tracked():
            raise RuntimeError("an array that autograd is recording cannot be changed in place")
        self._version += 1

    def _as_input(self) -> _Recorded:
        """Return the node that stands for this array among the arguments of a recorded call."""
        return self._recorded() or Call((self, self._version))

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Give the array a `grad` of zeros for `backward` to fill, and forget how it was computed.

        Args:
            grad_req: "write" to replace `grad` in each backward pass, "add" to add to it, or "null"
                to leave it alone.
            stype: The storage type of `grad`. By default it is that of the array.

        Raises:
            ValueError: If `grad_req` or `stype` is unknown, or `stype` does not fit the shape.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> x = mx.nd.ones((3, 2))
            >>> x.attach_grad(stype="row_sparse")
            >>> x.grad.stype
            'row_sparse'
        """
        zeros = rs.zeros(self.shape, self.dtype, storage(stype or self.stype))
        self._grad_req, self.grad, self._origin = (
            check_request(grad_req),
            wrap(zeros, self._context),
            None,
        )

    def detach(self) -> "NDArray":
        """Return an array that shares these values, but that autograd treats as a constant."""
        return wrap(self._value, self._context)

    def backward(
        self, out_grad: "NDArray | None" = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Compute this array's gradients, and store each in the `grad` of the input it belongs to.

        Args:
            out_grad: The head gradient, which is ones by default.
            retain_graph: Whether to keep the recorded calls for another backward pass.
            train_mode: Ignored, since no operator here behaves differently in training.

        Raises:
            RuntimeError: If the array was not recorded, an earlier pass has freed its calls, or an
                input has been changed in place since it was read.

        Example:
            >>> import rowsparse.mxnet as mx
            >>> x = mx.nd.array([1, 2])
            >>> x.attach_grad()
            >>> with mx.autograd.record():
            ...     y = 3 * x
            >>> y.backward(mx.nd.array([1, 10]))
            >>> x.grad.asnumpy().tolist()
            [3.0, 30.0]
        """
        backward([self], [out_grad], retain_graph)


class BaseSparseNDArray(NDArray):
    """The base of the sparse arrays. As in MXNet, `data` and the index arrays are copies."""

    __slots__ = ()
    _value: RowSparseArray | CSRArray

    @property
    def data(self) -> NDArray:
        """A copy of the stored values."""
        return wrap(self._value.data.copy(), self._context)

    @property
    def indices(self) -> NDArray:
        """A copy of the ids of the stored rows, or of a CSR array's column for each value."""
        return wrap(self._value.indices.copy(), self._context)

    def check_format(self, full_check: bool = True) -> None:
        """Do nothing, since every array is checked when it is made."""


class RowSparseNDArray(BaseSparseNDArray):
    """An array that stores only some of its rows. The others are zero.

    Make one with `mx.nd.sparse.row_sparse_array` or `tostype("row_sparse")`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.nd.array([[0, 0], [1, 2]]).tostype("row_sparse")
        >>> x.indices.asnumpy().tolist(), x.data.asnumpy().tolist()
        ([1], [[1.0, 2.0]])
    """

    __slots__ = ()
    stype = "row_sparse"


class CSRNDArray(BaseSparseNDArray):
    """A matrix in compressed sparse row format.

    Make one with `mx.nd.sparse.csr_matrix` or `tostype("csr")`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.nd.array([[0, 5], [0, 0]]).tostype("csr")
        >>> x.indptr.asnumpy().tolist(), x.indices.asnumpy().tolist()
        ([0, 1, 1], [1])
    """

    __slots__ = ()
    _value: CSRArray
    stype = "csr"

    @property
    def indptr(self) -> NDArray:
        """A copy of the position in `data` where each row starts, followed by the value count."""
        return wrap(self._value.indptr.copy(), self._context)

    def asscipy(self) -> Any:
        """Return the matrix in SciPy's CSR format."""
        return self._value.to_scipy()


_CLASSES: dict[str, Callable[..., NDArray]] = {
    DENSE: NDArray,
    ROW_SPARSE: RowSparseNDArray,
    CSR: CSRNDArray,
}


@named_in_pickles
def wrap(value: Array, ctx: Context | None = None) -> NDArray:
    """Return an `NDArray` that holds `value` without a copy, of the class for its storage type."""
    return _CLASSES[type_of(value).stype](value, ctx)


def unwrap(x: NDArray | None, name: str) -> Value:
    """Return the array that `x` holds. If `x` is no `NDArray`, the `TypeError` calls it `name`."""
    if x is None:
        raise TypeError(f"{name} is missing")
    if not isinstance(x, NDArray):
        raise TypeError(f"{name} must be an NDArray, not {type(x).__name__}")
    return x._value


def _unwrap_key(key: Key) -> Any:
    """Return an index with each `NDArray` in it replaced by a NumPy array of integers."""
    if isinstance(key, tuple):
        return tuple(map(_unwrap_key, key))
    return key.asnumpy().astype(int) if isinstance(key, NDArray) else key


def _slice(data: np.ndarray | Tracer, key: Any) -> Array:
    """Index a dense array, giving a result that is contiguous and has at least one dimension."""
    if isinstance(key, list | np.ndarray):
        ids = np.asarray(key)
        return rs.embedding(data, np.where(ids < 0, ids + len(data), ids))
    part = data[key]
    part = part if part.shape else data[(*(key if isinstance(key, tuple) else (key,)), None)]
    return part.copy() if isinstance(part, np.ndarray) and not part.flags.c_contiguous else part


_SLICE = OperatorSpec("slice", _slice, ("data",), ("key",))


def invoke(
    op: OperatorSpec,
    /,
    *args: Argument,
    out: NDArray | Sequence[NDArray] | None = None,
    name: str | None = None,
    **options: Any,
) -> NDArray | list[NDArray]:
    """Run an operator on arrays, and record the call if autograd is tracking one of them.

    Every operator of `mx.nd` is this function with `op` bound. Several results are returned as a
    list. They are written to `out` if that is given, as an array or a list. `name` is ignored.
    """
    inputs = split_arguments(op, args, options)
    each = options_of_outputs(op, options)
    targets: Sequence[Any] = out if isinstance(out, list | tuple) else [out]
    if out is None:
        targets = [None] * len(each)
    elif len(targets) != len(each) or len({unwrap(x, "out").shape for x in targets}) > 1:
        raise ValueError(f"out must be {len(each)} array(s) of the shape of the result")
    results = [_compute(op, inputs, own, x) for own, x in zip(each, targets, strict=True)]
    return results if len(results) > 1 else results[0]


def _compute(
    op: OperatorSpec, inputs: Sequence[NDArray], options: dict[str, Any], out: NDArray | None
) -> NDArray:
    """Compute one result of an operator, and record the call if autograd is tracking an input."""
    values = [
        unwrap(x, role) for role, x in zip(op.inputs or repeat("an input"), inputs, strict=False)
    ]
    origin: _Recorded | None = None
    if out is not None:
        target = unwrap(out, "out")
        out._before_write()
        if op.name in updates.TABLE and out is inputs[0]:
            op.function(*values, **options)
            return out
        if op.name in updates.TABLE and out.shape != values[0].shape:
            raise ValueError(f"out must have the shape {values[0].shape}, not {out.shape}")
    if recording.get():
        sources = [(out.copy() if out is not None and x is out else x)._as_input() for x in inputs]
        origin = Call(None, op, sources, options) if any(x._is_tracked() for x in inputs) else None
    result = run(op, values, options)
    if out is None:
        out = wrap(result, inputs[0]._context if inputs else options.get("ctx"))
    else:
        write(target, result)
    out._origin = origin
    return out


def backward(
    heads: NDArray | Iterable[NDArray],
    head_grads: NDArray | Sequence[NDArray | None] | None = None,
    retain_graph: bool = False,
    train_mode: bool = True,
) -> None:
    """Compute the gradients of recorded arrays, and store them in the `grad` of their inputs.

    The recorded calls are run again under `rs.vjp`, so their inputs must not have changed.

    Args:
        heads: The array or arrays to differentiate. The gradients from several are summed.
        head_grads: The head gradient for each of `heads`. None stands for ones.
        retain_graph: Whether to keep the recorded calls for another backward pass.
        train_mode: Ignored, since no operator here behaves differently in training.

    Raises:
        RuntimeError: If one of `heads` was not recorded, an earlier pass has freed its calls, or an
            input has been changed in place since it was read.
        TypeError: If a head gradient is not an `NDArray`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> x = mx.nd.array([1, 2])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     heads = [x * x, 10 * x]
        >>> mx.autograd.backward(heads)
        >>> x.grad.asnumpy().tolist()
        [12.0, 14.0]
    """
    outputs = [heads] if isinstance(heads, NDArray) else list(heads)
    given = [head_grads] if isinstance(head_grads, NDArray) else head_grads or [None] * len(outputs)
    roots = [y._as_input() for y in outputs]
    calls: list[_Recorded] = in_order(roots)
    if any(y._recorded() is None and y.grad is None for y in outputs) or any(
        not call.op and call.source is None for call in calls
    ):
        raise RuntimeError(
            "the array was not computed inside autograd.record() from one with attach_grad(), or "
            "backward has run without retain_graph=True"
        )
    if any(x._version != version for x, version in (call.source for call in calls if call.source)):
        raise RuntimeError("an input of the recorded calls was changed in place before backward")
    inputs = {call: call.source[0] for call in calls if call.source}
    by_id = {id(x): x for x in inputs.values()}  # an array has a node for each time that it is read
    wanted = {key: x._value for key, x in by_id.items() if x._grad_req != "null"}

    def value_of(call: _Recorded, variables: Mapping[int, Array]) -> Array:
        return variables.get(id(inputs[call]), inputs[call]._value)

    with no_fallback_warnings():
        pullback = differentiate(roots, value_of, wanted)[1]
    gradients = pullback([1.0 if g is None else unwrap(g, "a head gradient") for g in given])
    for key, g in gradients.items():
        x = by_id[key]
        assert x.grad is not None
        write(x.grad._value, g, x._grad_req == "add")
    for call in () if retain_graph else calls:
        call.op, call.args = None, ()
