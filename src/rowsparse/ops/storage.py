"""Changes of storage type and element type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.construction import from_scipy, zeros_of
from rowsparse.arrays.types import DENSE, ROW_SPARSE, ArrayType, as_shape, check_storage
from rowsparse.backends import CPU, running_on
from rowsparse.dtypes import DType, number_type
from rowsparse.engine.calls import implements, tensor_arguments
from rowsparse.engine.dispatch import apply, array_operand, is_scipy, operand, type_of
from rowsparse.engine.elementwise import Elementwise
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.kernels.storage import CONVERTERS


@dataclass(frozen=True)
class Convert(Operator):
    stype: str
    name = "asarray"

    def infer(self, *types: ArrayType) -> ArrayType:
        check_storage(self.stype, types[0].shape)
        if self.stype != DENSE:
            number_type(types[0].dtype, "the type of x")
        return types[0]._replace(stype=self.stype)

    def run(self, x: Array) -> Array:
        return CONVERTERS[self.stype](x)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0] and types[0].stype != ROW_SPARSE  # those become CSR without their zeros


@implements("asarray")
def asarray(x: Any, stype: str | None = None) -> Result:
    """`x` in the storage type `stype`: "dense", "row_sparse", "csr", or None for the one it has.

    Takes our arrays, NumPy's, SciPy's, PyTorch's and lists, and copies only if it has to. Dense to
    row-sparse drops the rows that are all zero; to CSR, every zero is dropped.
    """
    foreign = holds_tensors(x)
    if is_scipy(x):
        with running_on(CPU):
            x = from_scipy(x, stype)
    x = array_operand(x, "x", transposed=True)
    if foreign:
        tensor_arguments().return_rowsparse_arrays()
    if stype is None:
        return x
    check_storage(stype, x.shape)
    return x if type_of(x).stype == stype else apply(Convert(stype), x)


def zeros(shape: Any, dtype: Any = "float32", stype: str = ROW_SPARSE) -> Array:
    """An array of zeros. A sparse one stores no values."""
    shape = as_shape(shape)
    check_storage(stype, shape)
    return zeros_of(ArrayType(shape, number_type(dtype), stype))


@cache
def cast_to(dtype: DType) -> Elementwise:
    return Elementwise("astype", lambda x: x.rounded(dtype), lambda x: dtype, keeps_zeros=True)


@implements("astype")
def astype(x: Any, dtype: Any) -> Result:
    return apply(cast_to(number_type(dtype)), operand(x, "x"))


def with_type(x: Array, dtype: DType) -> Array:
    """`x` itself if it has the type, or else a converted copy."""
    return x if x.dtype == dtype else astype(x, dtype)
