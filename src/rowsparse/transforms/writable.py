"""Checks the dense arrays that an update changes in place."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from rowsparse.arrays.base import ArrayLike, Operand
from rowsparse.arrays.types import Shape
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.mapping import is_in_a_file, zeros_on_demand
from rowsparse.backends.dense import DENSE_ARRAYS, DenseArray
from rowsparse.dtypes import NUMBERS, DType, is_number
from rowsparse.engine.calls import writable
from rowsparse.ops.unary import identity


class WritableArray:
    """A user's dense array that has been checked as fit to write to.

    The attribute `array` is the current backend's view of it, and `name` is its name in errors.
    """

    __slots__ = ("array", "dtype", "name", "shape")

    def __init__(self, x: ArrayLike, name: str):
        if isinstance(x, np.ndarray) and not x.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if not (type(x) is np.ndarray and x.dtype in NUMBERS and backend() is CPU):
            x = writable(x, name)
            if not isinstance(x, DENSE_ARRAYS) or not is_number(x.dtype):
                found = x.dtype if isinstance(x, DENSE_ARRAYS) else type(x).__name__
                raise TypeError(f"{name} must be a dense array of numbers, not {found}")
            x = backend().as_native(x, name)
        self.array: DenseArray = x
        self.name, self.shape, self.dtype = name, x.shape, x.dtype

    def new(self, shape: Shape, dtype: DType, values: Operand = 0) -> DenseArray:
        """Return a new array on the current backend, filled with a number or an array's values."""
        x = self.array
        is_mapped = isinstance(x, np.ndarray) and is_in_a_file(x.ctypes.data, x.nbytes)
        out = (zeros_on_demand if is_mapped else backend().zeros)(shape, dtype)
        if not isinstance(values, int | float):
            identity(values, out=out)
        elif values:
            out[...] = values
        return out

    def copy(self) -> DenseArray:
        """Return a contiguous copy of the array, on the current backend."""
        return self.new(self.shape, self.dtype, self.array)


def check_no_overlap(tables: Sequence[WritableArray]) -> None:
    """Raise a `ValueError` if any two of the tables share memory."""
    for a, b in combinations(tables, 2):
        if np.may_share_memory(a.array, b.array) and np.shares_memory(a.array, b.array):
            raise ValueError(f"{a.name} and {b.name} share memory")
