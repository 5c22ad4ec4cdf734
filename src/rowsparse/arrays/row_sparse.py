"""Arrays that store some of their rows."""

import math
import operator
from typing import Any

import numpy as np

from rowsparse.arrays import hooks
from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.reads import note_reads
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import ROW_SPARSE, Shape, ShapeLike, array_type, as_shape, check_storage
from rowsparse.arrays.validation import as_dense, as_id_vector
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray


class RowSparseArray(SparseArray):
    """An array whose row `indices[k]` is `data[k]`, and whose other rows are zero.

    Indices may come in any order, and the rows of repeated ones are summed. The array keeps its own
    int64 copy of them, sorted and distinct. If `data` is a PyTorch tensor, the values stay a
    tensor, which autograd follows. Inside `grad`, `vjp` and `fuse` the arguments may be traced.

    Args:
        data: The stored rows, of shape `(len(indices), *shape[1:])`. They are not copied when they
            need no change.
        indices: The id of each stored row.
        shape: The shape of the whole array, which has one or more dimensions.

    Raises:
        IndexError: If an index is negative, or `shape[0]` or more.
        TypeError: If an element type is not supported, or `shape` does not hold integers.
        ValueError: If the shapes do not agree, or `indices` is not a vector of whole numbers.

    Example:
        >>> import rowsparse as rs
        >>> rs.RowSparseArray([[1.0], [2.0], [3.0]], [2, 0, 2], (4, 1)).todense().ravel()
        array([2., 0., 4., 0.])
    """

    __slots__ = ()

    def __init__(self, data: ArrayLike, indices: ArrayLike, shape: ShapeLike):
        shape = as_shape(shape)
        check_storage(ROW_SPARSE, shape)
        device = backend()
        with device.deferred_checks():
            ids = as_id_vector(indices, shape[0], "indices")
            unsorted = device.promise(device.descents(ids, True))
        data = as_dense(given := data, "data", masks=True)
        expected = (len(ids), *shape[1:])
        if data.shape == (0,) and not len(ids):
            data = data.reshape(expected)
        if data.shape != expected:
            raise ValueError(
                f"data must have shape {expected}, for {len(ids)} indices into an array of shape "
                f"{shape}, but has shape {data.shape}"
            )
        if operator.index(unsorted):
            data, ids = hooks.sum_duplicates(data, ids, shape[0])
        else:
            ids = ids.copy()
        self._data, self._pattern = data, Pattern(ids)
        self._type = array_type(shape, data.dtype, ROW_SPARSE)
        note_reads((given, indices), (data,))

    @staticmethod
    def _traced(data: ArrayLike, indices: ArrayLike, shape: ShapeLike) -> Result:
        """Stand in for the constructor when an argument is traced."""
        return hooks.OVERLOADS["assemble"](ROW_SPARSE, shape, data=data, indices=indices)

    @property
    def T(self) -> Result:
        """The transpose. That of a matrix is CSR, and costs nothing to make."""
        return TransposedCSR(self) if self.ndim == 2 else super().T

    def to_scipy(self) -> Any:
        """Convert the array to SciPy's coordinate format.

        Returns:
            A `scipy.sparse.coo_array` of the stored values. Half types become float32.

        Example:
            >>> import rowsparse as rs
            >>> rs.RowSparseArray([[1.0, 2.0]], [1], (2, 2)).to_scipy().toarray()
            array([[0., 0.],
                   [1., 2.]])
        """
        from scipy.sparse import coo_array

        axes = self._scipy_indices(self._pattern.indices, *map(np.arange, self.shape[1:]))
        shape = self._data.shape
        coordinates = tuple(
            np.tile(np.repeat(ids, math.prod(shape[a + 1 :])), math.prod(shape[:a]))
            for a, ids in enumerate(axes)
        )
        array = coo_array((self._scipy_data().ravel(), coordinates), self.shape)
        array.has_canonical_format = True
        return array

    def __reduce__(self) -> tuple[type["RowSparseArray"], tuple[ArrayLike, ArrayLike, Shape]]:
        return RowSparseArray, (self._data, self.indices, self.shape)


def row_sparse(data: DenseArray, pattern: Pattern, height: int) -> RowSparseArray:
    """Build a row-sparse array of `height` rows from valid parts, without checks or copies."""
    type = array_type((height, *data.shape[1:]), data.dtype, ROW_SPARSE)
    return RowSparseArray._of(data, pattern, type)
