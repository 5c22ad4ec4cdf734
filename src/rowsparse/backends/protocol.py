"""The specification of what a backend implements.

A backend runs row programs and index kernels on dense arrays of its own kind, and knows nothing of
storage types. It checks no arguments: index arrays must be contiguous int64, and ids must be in
range, except in the functions that test them.

A *segment* is a range of consecutive entries. An array of `starts` holds the first entry of each
segment, followed by the number of entries.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from rowsparse.backends.bags import BagLayout, Entries
from rowsparse.backends.dense import DenseArray, Device
from rowsparse.backends.interrupts import Launch
from rowsparse.dtypes import DType
from rowsparse.program.program import Program

A = TypeVar("A", bound=DenseArray)  # the backend's own kind of array
Flag = TypeVar("Flag")  # the result of a check, which may still be on the device
Count = TypeVar("Count", bound=SupportsIndex)  # an integer, which may still be on the device
T = TypeVar("T")

# An array that is only read. On the CPU, the address of a contiguous one will do, which is quicker
# to get from a tensor. The caller then keeps its memory alive.
Source: TypeAlias = DenseArray | int
# What a program's buffer is given: a number, an array, or an array with its index array. A buffer
# that is read by address has a list in place of the array. That holds the contiguous arrays whose
# whole rows are read, or their addresses, and is empty if the rows may lie anywhere.
KernelOperand: TypeAlias = float | DenseArray | tuple[Source | Sequence[Source], DenseArray]
# A CSR matrix: the starts of a segment for each row, each entry's id (its column), and the values.
Compressed: TypeAlias = tuple[A, A, A]


class Compiled(Protocol):
    """A row program's kernel for one width. `BoundProgram` is the way to launch one."""

    def prepare(self, rows: int, words: Sequence[float], memory: object) -> Launch:
        """Return a launch over `rows` rows, which keeps `memory` alive.

        `words` has each buffer's number, or its array's address and then that of its index.
        """

    def repeated(
        self,
        rows: int,
        words: Sequence[float],
        places: list[int],
        changes: np.ndarray,
        memory: object,
    ) -> Launch:
        """Return one launch that runs the kernel once for each row of `changes`.

        Each run gets a copy of `words` in which that row's values replace those at `places`.
        """


class Backend(Protocol[A, Flag, Count]):
    """The functions of a backend. The CPU's is a module, and a GPU's is an object per device."""

    def __hash__(self) -> int:
        """Return a hash of the backend's identity, under which its kernels are cached."""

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
        """Return a NumPy array as this backend's kind of array, sharing memory if it can."""

    def as_native(self, x: DenseArray, name: str) -> A:
        """Return any backend's array as this backend's kind of array, sharing memory if it can.

        An array on another device raises a `ValueError` that calls it `name`, except that a GPU
        copies an array of at most one element.
        """

    def address(self, x: A) -> int:
        """Return the address of an array's first element."""

    def concatenate(
        self, parts: Sequence[A], axis: int = 0, shifts: Sequence[int] | None = None
    ) -> A:
        """Join arrays of one type along `axis`. If given, `shifts` are added to int64 ones."""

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

        Each operand must hold its buffer's type and every row that is asked of it. The backend adds
        the operands of the program's runtime constants. For a program that reduces down the rows,
        `groups` is the number of rows in each group, or the `starts` of groups that differ in size.
        """

    def compiled(self, program: Program, width: int) -> Compiled:
        """Compile a program that has no group sums, so that no launch of it can fail halfway."""

    def together(self, launches: Sequence[Launch]) -> Launch:
        """Join launches that do not depend on each other into one, to call in their place."""

    def block_rows(self, rows: int, width: int) -> int:
        """Return the number of rows per group for a reduction in two passes.

        It must not depend on the number of threads, or the rounding of sums would too.
        """

    def pieces(self, arrays: Sequence[A]) -> tuple[KernelOperand, A, A, int]:
        """Cut arrays of one type into pieces of similar size, for one launch over all of them.

        Returns the operand of a `PIECE` buffer, the elements before each piece, the pieces before
        each array, and the number of elements. The elements of an array may come in any order.
        """

    def overlap(self, main: Callable[[], T], serial_work: Callable[[], object]) -> T:
        """Return `main()`, and do the independent `serial_work` while its kernel runs."""

    # Index kernels

    def collect_bags(
        self,
        ids: A | int,
        count: int,
        offsets: A | None,
        examples: int,
        layout: BagLayout,
        with_origins: bool,
        refuse: Callable[[], NoReturn],
    ) -> Entries:
        """Check the bags that `layout` names, and copy them out. For bad input, call `refuse`.

        `ids` is a `Source` of `count` int64. Without `offsets`, its bags have one length and lie
        example after example. With them, they lie table after table, and the end of the last may be
        left out. The result has `tables` and `positions` if `with_origins` is set and the batch is
        for several tables.
        """

    def sort_into_segments(
        self, ids: A, limit: int, labels: A | int = 1, end: Count | None = None
    ) -> tuple[A, A, A]:
        """Sort `ids`, which are below `limit`, stably into a segment for each distinct id.

        Returns the distinct ids, the segments' starts, and the label of each entry in sorted order.
        If `labels` is a number, entry `k` has the label `k // labels`. The entries from `end` on
        are left out, where `end` is a result of `compact` or `promise`.
        """

    def queue_sort(
        self, ids: A, limit: int, labels: A | int, end: Count | None
    ) -> Callable[[], tuple[A, A, A]]:
        """Start a `sort_into_segments`, and return a function that returns its result.

        On a GPU, sorts that are all queued before any result is asked for share one wait for the
        device.
        """

    def segment_ids(self, starts: A, count: int) -> A:
        """Return the number of the segment that each of `count` entries lies in.

        Entries after the last segment get the number of an arbitrary segment.
        """

    def compact(self, mask: A) -> tuple[A, Count]:
        """Return the positions where `mask` is set, and how many they are.

        The positions may be followed by padding, whose value is `len(mask)`.
        """

    def find(self, ids: A, id_starts: A | None, among: A, starts: A | None) -> A:
        """Return the position of each id in the sorted `among`, or -1.

        Given the starts of both, each id is looked for in the segment of the same number.
        """

    def merge(
        self, a: A, a_starts: A | None, b: A, b_starts: A | None, union: bool
    ) -> tuple[A, A | None, A, A]:
        """Take the union or intersection of sorted ids, segment by segment if they have starts.

        Returns the ids, their starts, and each id's position in `a` and in `b`, or -1. If no starts
        were given, the result's may be None.
        """

    def merge_rows(
        self, indices: Sequence[A], data: Sequence[A], limit: int
    ) -> tuple[A, A, tuple[Sequence[A], A]]:
        """Merge the sorted `indices` of several row-sparse arrays whose rows have one size.

        Returns the distinct ids, the starts of a segment for each, and the operand of an `ADDRESS`
        buffer that reads the rows of `data` in that order.
        """

    def places_of_rows(self, ids: A | int, count: int, height: int) -> A:
        """Return each row's position in a `Source` of `count` distinct ids, or else -1."""

    def outdated(self, stamps: A, ids: A, now: int) -> tuple[A, A]:
        """Return the distinct `ids`, and their entries in the int32 `stamps` as int64.

        Ids whose stamp is `now` may be left out. On a GPU, `ids` must be distinct.
        """

    # The entries of CSR matrices. Ids rise within each segment, and the results are new arrays.

    def slice_segments(
        self, matrix: Compressed[A], rows: A | None, low: int, high: int | None
    ) -> Compressed[A]:
        """Take the segments `rows`, or all, and of those the ids from `low` up to `high`, if given.

        `low` is subtracted from the ids.
        """

    def filter_segments(self, matrix: Compressed[A], wanted: A, limit: int) -> Compressed[A]:
        """Keep the entries whose id is among the sorted `wanted`, with its position there as id.

        All ids are below `limit`.
        """

    def join_segments(
        self, matrices: Sequence[Compressed[A]], shifts: Sequence[int]
    ) -> Compressed[A]:
        """Join the segments that have the same number, adding each matrix's shift to its ids."""

    def find_entries(self, starts: A, ids: A, rows: A, wanted: A) -> A:
        """Return the position in `ids` of each `wanted[k]` within the segment `rows[k]`, or -1."""

    def sort_within_segments(
        self, matrix: Compressed[A], limit: int
    ) -> tuple[Compressed[A], A | None]:
        """Sort each segment stably by its ids, which are below `limit` and come in any order.

        The resulting matrix has each segment's distinct ids, but all the values. If an id repeats,
        the second result has the starts of a run of values for each of those ids, or else is None.
        """

    def segment_starts(self, segments: A, count: int) -> A:
        """Return the starts of `count` segments, given each entry's segment in sorted order."""

    def transpose_segments(self, starts: A, ids: A, limit: int) -> Compressed[A]:
        """Sort a CSR pattern's entries stably into a segment for each id below `limit`.

        Returns those segments' starts, and each entry's former segment and former position.
        """

    def take(self, values: A, places: A) -> A:
        """Return `values[places]` for two vectors."""

    def compress_segments(self, matrix: A) -> Compressed[A]:
        """Return the values of a dense matrix that are not zero, as a new CSR matrix."""

    def expand_segments(self, matrix: Compressed[A], limit: int) -> A:
        """Return a CSR matrix of `limit` columns as a new dense one."""

    # Checks and counts. Reading one from a GPU waits for its queue, so several are read together.

    def outside(self, ids: A, limit: int) -> Flag:
        """Return a flag for whether any id is negative, or `limit` or more."""

    def descents(self, ids: A, strict: bool) -> Flag:
        """Return a flag for whether any id exceeds the next one, or with `strict` equals it."""

    def refuse_if(self, flag: A | Flag, refuse: Callable[[], None]) -> None:
        """Call `refuse`, which raises, if `flag` is set. No row program runs before it is known."""

    def promise(self, x: A | Flag) -> Count:
        """Return a flag or a one-element integer array as a count that can be read later.

        `operator.index` reads it, and only then waits for the device.
        """

    def deferred_checks(self) -> AbstractContextManager[None]:
        """Return a context inside which flags and promises are read as late as possible."""
