"""The base class of sparse arrays and tracers, and the type aliases for arrays of every kind."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.scipy_operators import SCIPY_ADVICE, opaque_for_scipy
from rowsparse.arrays.types import CSR, TRANSPOSES, ArrayType, Shape, ShapeLike
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, INTEGERS, DType, DTypeLike

_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max"}
_NUMPY_ALIASES = {"linalg.matmul": "matmul"}


def _numpy_name(function: Callable[..., Result]) -> str:
    """Return the name of one of NumPy's functions after `np.`, such as "sum" or "linalg.norm"."""
    package, *inner = (getattr(function, "__module__", None) or "").split(".")
    public = [part for part in inner if not part.startswith("_")] if package == "numpy" else []
    return ".".join([*public, function.__name__])


def _overload(name: str, reflected: bool = False) -> Callable[..., Result]:
    """Return a method that calls the operator `name`, with swapped operands if `reflected`."""
    if reflected:
        return lambda self, other: OVERLOADS[name](other, self)
    return lambda self, *other: OVERLOADS[name](self, *other)


def _in_place(name: str) -> Callable[..., Result]:
    """Return the method behind an augmented assignment, such as `*=`, for the operator `name`."""

    def assign(self: BaseArray, other: ArrayLike) -> Result:
        result, old = OVERLOADS[name](self, other), self._type
        if old.shape and result.dtype != self.dtype:
            new = getattr(result, "_type", result).dtype
            stays_integer = isinstance(result, BaseArray) and {old.dtype, new} <= INTEGERS
            if old.dtype in FLOATS or stays_integer:
                result = OVERLOADS["astype"](result, old.dtype)
        return self._assigned(result)

    return assign


def _comparison(name: str) -> Callable[..., Result]:
    """Return a method that calls the operator `name`, unless the other side is no array."""

    def compare(self: BaseArray, other: object) -> Result:
        is_array = isinstance(other, int | float | list | tuple) or hasattr(other, "shape")
        return OVERLOADS[name](self, other) if is_array else NotImplemented

    return compare


class BaseArray:
    """The properties, methods, operator overloads and NumPy protocols of rowsparse's arrays.

    A subclass sets `_type` and implements `_assigned` and `_unsupported`. The methods call the
    operators that are registered in `hooks.OVERLOADS`.
    """

    __slots__ = ()
    __array_priority__ = 100.0  # makes SciPy's matrices defer to our reflected operators
    _type: ArrayType
    _why_no_numpy_array: str  # the end of the sentence that `np.asarray` raises

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._type.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._type.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self._type.shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._type.dtype

    @property
    def stype(self) -> str:
        """The storage type, which is "dense", "row_sparse" or "csr"."""
        stype = self._type.stype
        return CSR if stype in TRANSPOSES else stype

    @property
    def T(self) -> Result:
        """The transpose, which copies nothing. That of a sparse matrix is a CSR matrix."""
        return OVERLOADS["transpose"](self)

    def todense(self) -> Result:
        """Return a dense array with the same values.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.todense()
            array([[0., 0.],
                   [1., 2.]])
        """
        return OVERLOADS["asarray"](self, "dense")

    def toarray(self) -> Result:
        """Return a dense array with the same values. This is SciPy's name for `todense`."""
        return self.todense()

    def astype(self, dtype: DTypeLike) -> Result:
        """Return a copy with another element type.

        Args:
            dtype: An integer or floating-point type.

        Returns:
            An array with the same shape and storage type.

        Raises:
            TypeError: If `dtype` is not a supported type.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.astype("int32").data
            array([[1, 2]], dtype=int32)
        """
        return OVERLOADS["astype"](self, dtype)

    def copy(self) -> Result:
        """Return an array with the same storage type and its own copy of the values.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.copy().data[:] = 0
            >>> x.data
            array([[1., 2.]])
        """
        return OVERLOADS["copy_values"](self)

    def sum(self, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
        """Return the dense sum over `axis`, or over all axes, as `rowsparse.sum` does.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.sum(axis=1)
            array([0., 3.])
        """
        return OVERLOADS["sum"](self, axis, keepdims)

    def mean(self, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
        """Return the dense mean over `axis`, or over all axes, as `rowsparse.mean` does.

        Absent entries count as zeros.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.mean(axis=0)
            array([0.5, 1. ])
        """
        return OVERLOADS["mean"](self, axis, keepdims)

    def max(self, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
        """Take the largest element over the given axes, as `rowsparse.max` does."""
        return OVERLOADS["max"](self, axis, keepdims)

    def min(self, axis: ShapeLike | None = None, keepdims: bool = False) -> Result:
        """Take the smallest element over the given axes, as `rowsparse.min` does."""
        return OVERLOADS["min"](self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Result:
        """Return the position of the first largest element along `axis`, or in the flat array.

        Absent entries count as zeros.

        Example:
            >>> import rowsparse as rs
            >>> rs.asarray([[0.0, 2.0], [-1.0, 0.0]], "csr").argmax(axis=1)
            array([1, 1])
        """
        return OVERLOADS["argmax"](self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Result:
        """Return the position of the first smallest element, as `argmax` does for the largest."""
        return OVERLOADS["argmin"](self, axis, keepdims)

    def nonzero(self) -> Result:
        """Return the positions of the elements that are not zero, as an array for each axis.

        Example:
            >>> import rowsparse as rs
            >>> rs.RowSparseArray([[0.0, 2.0]], [1], (2, 2)).nonzero()
            (array([1]), array([1]))
        """
        return OVERLOADS["nonzero"](self)

    def diagonal(self, offset: int = 0) -> Result:
        """Return the elements `x[i, i + offset]` of a matrix, as a dense vector.

        Example:
            >>> import rowsparse as rs
            >>> rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2)).diagonal()
            array([0., 2.])
        """
        return OVERLOADS["diagonal"](self, offset)

    def multiply(self, other: ArrayLike) -> Result:
        """Return the elementwise product `self * other`, as `rowsparse.multiply` does."""
        return OVERLOADS["multiply"](self, other)

    def dot(self, other: ArrayLike) -> Result:
        """Return the product that `np.dot` gives, which for matrices is `self @ other`."""
        return OVERLOADS["dot"](self, other)

    def matvec(self, vector: ArrayLike) -> Result:
        """Return `self @ vector` as a dense array, which is how SciPy's solvers use a matrix."""
        return OVERLOADS["matvec"](self, vector)

    def rmatvec(self, vector: ArrayLike) -> Result:
        """Return `self.T @ vector` as a dense array, which is how SciPy's solvers use a matrix."""
        return OVERLOADS["rmatvec"](self, vector)

    def ravel(self) -> Result:
        """Return the elements as a vector in row-major order, as `reshape(-1)` does."""
        return OVERLOADS["ravel"](self)

    def squeeze(self, axis: ShapeLike | None = None) -> Result:
        """Return the array without the given axes of size 1, or without all of them.

        Raises:
            ValueError: If an axis is out of range or repeated, or its size is not 1.

        Example:
            >>> import rowsparse as rs
            >>> rs.RowSparseArray([[2.0]], [1], (3, 1)).squeeze()
            RowSparseArray(shape=(3,), dtype=float64, stored=1)
        """
        return OVERLOADS["squeeze"](self, axis)

    def transpose(self, *axes: ShapeLike | None) -> Result:
        """Return the array with its axes reversed or in the order `axes`, as NumPy does."""
        return OVERLOADS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: ShapeLike) -> Result:
        """Return the same elements in another shape, as a view if possible.

        Args:
            *shape: The new sizes, as one tuple or as separate integers. One of them may be -1.

        Returns:
            The reshaped array. A row-sparse array stays row-sparse if its first axis is unchanged.

        Raises:
            ValueError: If the new shape has a different number of elements.

        Example:
            >>> import rowsparse as rs
            >>> x = rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2))
            >>> x.reshape(2, 1, -1)
            RowSparseArray(shape=(2, 1, 2), dtype=float64, stored=1)
        """
        return OVERLOADS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    __add__, __radd__ = _overload("add"), _overload("add", True)
    __sub__, __rsub__ = _overload("subtract"), _overload("subtract", True)
    __mul__, __rmul__ = _overload("multiply"), _overload("multiply", True)
    __truediv__, __rtruediv__ = _overload("divide"), _overload("divide", True)
    __pow__, __rpow__ = _overload("power"), _overload("power", True)
    __matmul__, __rmatmul__ = _overload("matmul"), _overload("matmul", True)
    __neg__, __pos__, __abs__ = _overload("negative"), _overload("positive"), _overload("absolute")
    __iadd__, __isub__, __imul__ = map(_in_place, ("add", "subtract", "multiply"))
    __itruediv__, __ipow__, __imatmul__ = map(_in_place, ("divide", "power", "matmul"))
    __iand__, __ior__ = map(_in_place, ("bitwise_and", "bitwise_or"))

    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __and__ = __rand__ = _overload("bitwise_and")
    __or__ = __ror__ = _overload("bitwise_or")
    __invert__, __hash__ = _overload("invert"), object.__hash__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        opaque = opaque_for_scipy(sys._getframe(1))
        if opaque is None:
            raise TypeError(f"{self!r} {self._why_no_numpy_array}. {SCIPY_ADVICE}")
        return opaque

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: ArrayLike, **options: Any
    ) -> Result:
        if method != "__call__":
            raise self._unsupported(f"{ufunc.__name__}.{method}")
        if "out" in options:
            (options["out"],) = options["out"]
        return self.__array_function__(ufunc, (), inputs, options)

    def __array_function__(
        self,
        function: Callable[..., Result],
        types: Collection[type],
        args: Sequence[ArrayLike],
        options: Mapping[str, object],
    ) -> Result:
        name = _numpy_name(function)
        if name in ("shape", "ndim", "size") and len(args) == 1 and not options:
            return getattr(self, name)
        name = _NUMPY_ALIASES.get(name, name)
        if name not in OVERLOADS:
            raise self._unsupported(name)
        options = {
            _NUMPY_KEYWORDS.get(k, k): v for k, v in options.items() if v is not None or k == "axis"
        }
        # NumPy's third positional argument is `dtype` or `out`, but ours is `keepdims`.
        if name in ("sum", "mean", "max", "min", "argmax", "argmin") and len(args) > 2:
            raise TypeError(f"np.{name} of a rowsparse array takes only axis and keepdims")
        return OVERLOADS[name](*args, **options)

    def _assigned(self, result: Result) -> Result:
        """Return what the name of this array stands for after `x op= y` has computed `result`."""
        raise NotImplementedError

    def _unsupported(self, name: str) -> TypeError:
        """Return the error to raise when NumPy's function `name` has no overload."""
        raise NotImplementedError


Array: TypeAlias = DenseArray | BaseArray  # dense, sparse or traced
Operand: TypeAlias = Array | float  # what an operator takes: an array or a Python number


class ForeignArray(Protocol):
    """Another library's array, such as a tensor, a SciPy matrix or a NumPy scalar."""

    @property
    def shape(self) -> tuple[int, ...]: ...


# What a user may pass for an array.
ArrayLike: TypeAlias = Operand | ForeignArray | Sequence["ArrayLike"]

# What a public function returns. It is a NumPy array, a tensor or a sparse array of either library,
# as the arguments' kinds and storage decide, and a union would make every caller narrow it.
Result: TypeAlias = Any
