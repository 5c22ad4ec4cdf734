"""What a backend has to implement.

A backend runs row programs and index kernels on dense arrays of its own kind, and knows nothing of
storage types. Nothing is checked here: index arrays are contiguous int64, and ids are in range.

A *segment* is a run of consecutive entries. An array of `starts` holds the first entry of each
segment, followed by the number of entries.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType
from rowsparse.program.program import Program

A = TypeVar("A", bound=DenseArray)  # the backend's own kind of array
T = TypeVar("T")

# What a program's buffer is given: a number, an array, or an array with its index array. A buffer
# that is read by address has a list in place of the array, which keeps the memory alive.
KernelOperand: TypeAlias = float | DenseArray | tuple[DenseArray | Sequence[DenseArray], DenseArray]


class Device(Protocol):
    """A device as PyTorch describes one, of which only the kind is used here."""

    @property
    def type(self) -> str:
        """The kind of device, such as "cpu" or "cuda"."""


class Backend(Protocol[A]):
    """The functions of a backend. The CPU's is a module, and a GPU's is an object per device."""

    @property
    def device(self) -> Device:
        """The device that holds this backend's arrays."""

    # Memory

    def empty(self, shape: tuple[int, ...], dtype: DType) -> A:
        """Return a new contiguous array whose values are not set."""

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> A:
        """Return a new contiguous array of zeros."""

    def arange(self, count: int) -> A:
        """Return the int64 numbers from 0 to `count - 1`."""

    def from_host(self, x: np.ndarray) -> A:
        """Return a NumPy array as this backend's array, which is a copy only on a device."""

    def as_native(self, x: DenseArray, name: str) -> A:
        """Return a view of any backend's array. One on another device raises `ValueError`."""

    # Row programs

    def run(
        self,
        program: Program,
        operands: Sequence[KernelOperand],
        rows: int,
        width: int,
        groups: int | A | None = None,
    ) -> None:
        """Run `program` over `rows` rows of `width` columns, with an operand for each buffer.

        For a program that reduces down the rows, `groups` is the number of rows in each group, or
        the `starts` of groups that differ in size.
        """

    def block_rows(self, rows: int, width: int) -> int:
        """Return the rows per group for a reduction in two passes, for any number of threads."""

    def pieces(self, arrays: Sequence[A]) -> tuple[KernelOperand, A, A, int]:
        """Cut arrays of one type into pieces of similar size, for one launch over all of them.

        Returns the operand of a `PIECE` buffer, the elements before each piece, the pieces before
        each array, and the number of elements. The elements of an array may come in any order.
        """

    def overlap(self, main: Callable[[], T], serial_work: Callable[[], None]) -> T:
        """Return `main()`, and do the independent `serial_work` while its kernel runs."""

    # Index kernels

    def sort_into_segments(
        self, ids: A, limit: int, labels: A | None = None, end: SupportsIndex | None = None
    ) -> tuple[A, A, A]:
        """Sort `ids`, which are below `limit`, into a segment for each distinct id, stably.

        Returns the distinct ids, the segments' starts, and the label of each entry in sorted order.
        The labels are the entries' positions unless given. Entries from `end` on are left out.
        """

    def segment_ids(self, starts: A, count: int) -> A:
        """Return the number of the segment that each of `count` entries lies in."""

    def compact(self, mask: A) -> tuple[A, SupportsIndex]:
        """Return the positions where `mask` is set, perhaps padded with its length, and a count."""

    def find(self, ids: A, id_starts: A | None, among: A, starts: A | None) -> A:
        """Return the position of each id in the sorted `among`, or -1.

        Given the starts of both, each id is looked for in the segment of the same number.
        """

    def merge(
        self, a: A, a_starts: A | None, b: A, b_starts: A | None, union: bool
    ) -> tuple[A, A | None, A, A]:
        """Take the union or intersection of sorted ids, segment by segment if they have starts.

        Returns the ids, their starts, and each one's position in `a` and in `b`, or -1.
        """

    def merge_rows(
        self, indices: Sequence[A], data: Sequence[A], limit: int
    ) -> tuple[A, A, tuple[Sequence[A], A]]:
        """Merge the sorted `indices` of several row-sparse arrays whose rows have one size.

        Returns the distinct ids, the starts of a segment for each, and the operand of an `ADDRESS`
        buffer that reads the rows of `data` in that order.
        """

    def stamp(self, stamps: A, ids: A, now: int) -> tuple[A, A]:
        """Set the int32 `stamps` of `ids` to `now`, and return distinct ids with their old stamps.

        Ids whose stamp was `now` already may be left out. On a GPU, `ids` must be distinct.
        """

    # Checks and counts. Reading one from a GPU waits for its queue, so they are read together.

    def outside(self, ids: A, limit: int) -> A | bool:
        """Return a flag for whether any id is negative, or `limit` or more."""

    def descents(self, ids: A, strict: bool) -> A | bool:
        """Return a flag for whether any id is above the next one, or with `strict` equal to it."""

    def refuse_if(self, flag: A | bool, refuse: Callable[[], None]) -> None:
        """Call `refuse`, which raises, if `flag` is set. No row program runs before it is known."""

    def promise(self, x: A | bool) -> SupportsIndex:
        """Return a flag or a single integer as something that `operator.index` can read later."""

    def deferred_checks(self) -> AbstractContextManager[None]:
        """Return a context inside which flags and promises are read as late as possible."""
