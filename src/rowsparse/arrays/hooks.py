"""Functions that the arrays call, but that are built on top of the arrays.

The layers above register them here when they are imported, so that imports point one way only.
"""

from collections.abc import Callable, Iterable
from typing import Any

from rowsparse.backends.dense import DenseArray

# The operators behind the arrays' methods, Python's operators and NumPy's functions, by NumPy's
# names. `engine.calls.implements` registers them.
OVERLOADS: dict[str, Callable[..., Any]] = {}

# Takes rows, their ids and a bound on the ids, and returns each distinct id's sum and those ids.
sum_duplicates: Callable[[DenseArray, DenseArray, int], tuple[DenseArray, DenseArray]]

# Takes the `indptr`, columns and values of rows that are in any order, and the number of columns.
# Returns the CSR matrix in which they are sorted and their repeats summed.
summed_entries: Callable[[tuple[DenseArray, DenseArray, DenseArray], int], Any]

# Takes a sparse array class and its constructor's arguments, and returns the class to instantiate.
# That is a subclass if the arguments are another library's arrays.
class_for: Callable[[Any, Iterable[Any]], Any]
