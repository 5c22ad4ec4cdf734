"""The layouts of the arrays of 64-bit words through which Python instructs native calls.

Each class names the words of one record, in order. `places(Segments).length` is the position of
that word, which is how the kernels read it. A record holds addresses, and keeps nothing alive.
"""

from typing import Any, NamedTuple, TypeVar

R = TypeVar("R", bound=tuple[Any, ...])

WORD = 8  # bytes
PUBLISHED = -1  # in place of the address of a `Parameter` whose rows lie in published files


def places(record: type[R]) -> R:
    """Return the position of each of a record's words, under its name."""
    return record(*range(len(record._fields)))  # type: ignore[attr-defined]


class Loop(NamedTuple):
    """The first arguments of a row program that a kernel calls. Those of its operands follow.

    Such a program is given as the length of its block, the block, and for each word of the block
    the number of the argument that replaces it, or -1.
    """

    rows: int
    groups: int  # only for ragged groups, as is `starts`
    starts: int


class Segments(NamedTuple):
    """The entries of a lookup in one table, sorted into a segment for each distinct row."""

    length: int  # the number of segments
    rows: int  # the table's row of each segment, in rising order
    starts: int  # where each segment starts among the entries, followed by the end of the last
    labels: int  # where each entry's row of the head gradient is, in units from its start
    scales: int  # a float64 factor for each entry, or 0 for none
    unit: int  # in bytes


class Terms(NamedTuple):
    """The operand of a `SUMMED` buffer. `Segments` explains the words that it also has."""

    source: Any  # the address of the head gradient
    starts: Any
    end: Any  # of the last segment
    labels: Any
    scales: Any
    unit: Any
    factor: Any  # a float64, by which each rounded sum is multiplied


class History(NamedTuple):
    """What it takes to catch up the rows of one table."""

    slots: int  # the int32 slot of each row
    clock: int  # two words: the slot of the rows that are up to date, and that of the next step
    seed: int
    program: int  # takes rows, their slots, the seed and the present slot; or 0 if Python has to


class SegmentJobs(NamedTuple):
    """The block of `run_on_segments`.

    There follows a column with a word for each job, for every field of `SegmentJob` and then for
    each of the jobs' own arguments. The arguments that all jobs share come last.
    """

    next: int
    function: int
    size: int
    tasks: int
    jobs: int
    own: int  # the number of arguments of each job
    shared: int


class SegmentJob(NamedTuple):
    """One run of a program over the sums of a table's segments.

    The program's arguments are the segments' rows, the `Terms`, the output for those segments, the
    job's own arguments, and then the shared ones.
    """

    program: int
    segments: int
    source: int
    factor: float
    history: int  # if not 0, the rows are caught up first, and afterwards put in the next slot
    output: int  # an array with a row for each segment, if the program needs one
    output_step: int  # the bytes in such a row


class LookupCall(NamedTuple):
    """The start of the memory of `look_up`.

    There follow the address of each parameter, that of each one's `History` or 0, and each one's
    `Segments`, which the kernel fills in. The rest has the kernel's arrays.
    """

    next: int
    failed: int
    is_shared: int  # whether other threads will help, once the first call has returned
    length: int  # of every bag, or 0 if they differ; the kernel fills it in
    pieces: int  # the tasks for each parameter; it is 1 if any is sorted or caught up
    plan: int
    n: int
    examples: int
    ids: int
    offsets: int
    offset_count: int  # or 0 for no offsets
    weights: int  # or 0 for none
    weight_size: int  # 4 for float32, or 8 for float64
    out: int
    trains: int


class LookupPlan(NamedTuple):
    """The tables of a lookup. There follow a `Parameter` for each, and then all their `Table`s."""

    parameters: int
    tables: int
    allows_unused: int  # whether ids may follow the last bag
    width: int  # of the result
    itemsize: int


class Parameter(NamedTuple):
    """Tables that are pooled alike, and lie in one array of rows or else in published files.

    An id becomes the *entry* `origin + id * step`, with its table's `origin`. That is a row of the
    array, or the address of a published row. If there are `headers`, they give that address.

    The programs take the array, the entries, the result, the weights and the addresses of the rows'
    scales. The result is the address of each bag's, or only of the first if the parameter fills
    every column.
    """

    pooling: int  # the program for any bags
    reading: int  # the program for bags of one id, or 0 if it cannot stand in for the other
    first_table: int
    tables: int
    step: int
    headers: int  # of the tables, as `stored_kernels.py` describes them, or 0
    scale_at: int  # the bytes before the scale in a published row, or 0 if it has none
    bits: int  # in a row's number
    row_bytes: int
    pools: int  # whether a bag may have any length
    has_padding: int
    skips_padding: int  # whether padding is left out of the bags, and not just of the gradient
    averages: int
    trains: int


class Table(NamedTuple):
    """One table in a `Parameter`."""

    place: int  # among the tables of the batch
    height: int  # or -1 if any key is valid
    origin: int
    has_padding: int
    padding: int  # as an id
    column: int  # where its part of the result starts


class Feature(NamedTuple):
    """One feature of a lookup by features.

    There `LookupCall.ids` leads to the number of features before each parameter and after the
    last, followed by these records. `LookupCall.weights` only says whether any feature has some.
    """

    place: int  # of its `FeatureInput`
    table: int  # among those of its `Parameter`
    width: int
    program: int
    weighted: int  # the program for bags with weights
    skips_padding: int
    averages: int


class FeatureInput(NamedTuple):
    """The batch of one feature. These records follow the arrays that have a word for each id."""

    ids: int
    n: int
    offsets: int
    offset_count: int  # or 0 for bags of one length
    first: int  # the offset of its first id, which is 0 unless other features share the offsets
    bags: int
    weights: int  # or 0 for none
    weight_size: int
    starts: int  # where the kernel may note the bounds of the bags, in words from the first record
    out: int  # the number of elements before its result


# The arrays of `look_up` that have a word for each id, and those that have one for each bag. Each
# has one more word for every parameter.
ID_ARRAYS, BAG_ARRAYS = 8, 4


class Frame(NamedTuple):
    """The start of the memory in which a recording is replayed. Its other words follow."""

    status: int  # why the native call has returned, such as `DONE`
    position: int  # of the next instruction, in words from the start of the code
    code: int
    blocks: int  # where the blocks of queued launches are put, end to end
    queued: int  # the words in those blocks
    work: int  # of the queued launches, in elements
    tasks: int  # of the queued launches
    slot: int  # that which `NEEDS_MEMORY`
    size: int  # the bytes that it needs
    block_loop: int  # the kernels of `batch.py`
    caller: int
    start_team: int  # OpenMP's function, or 0
    fewest_shared: int  # the least work for which threads are woken
    team: int  # the number of threads that OpenMP starts
    shareable: int  # the work so far of the launches that are large enough for threads
    threads: int  # the most that may work, or 0 until a launch `NEEDS_COUNTS`


class Entry(NamedTuple):
    """The block of `replay`. There follow `length` words, to go in the frame from `first` on."""

    frame: int
    first: int
    length: int
    runs: int  # whether these are the last, so that the instructions are then run


# Why a replay returns. It can go on after the last three. `OTHER_SIZES` means that the recording
# does not hold for these sizes, and `REFUSED` that the data has failed a check.
DONE, OTHER_SIZES, REFUSED, NEEDS_MEMORY, NEEDS_COUNTS, NEEDS_THREADS = range(6)

# An instruction is its kind, its length, and the places in the frame of its result and arguments.
(
    END,
    ADD,
    MULTIPLY,
    DIVIDE,
    TO_FLOAT,
    LOAD,  # the word at an address
    STORE,  # an address and a word
    COPY,  # a source, a number of bytes and a target
    CLEAR,  # an address and a number of words
    REPEAT,  # words, their number, a count and a step; each further copy of them is a step higher
    EXPECT,  # a word, what `sizes.py` assumes of it, and the status if that is wrong
    ALLOCATE,  # the address, capacity and number of a slot, the bytes, and whether it is a result
    DIGIT,  # the bits in an id, and the number of ids; it gives a radix sort's digit
    BITS,  # those in a word
    CALL,  # an index kernel and its arguments
    TASKS,  # the work of a launch, and its groups
    QUEUE,  # the work and tasks of a launch, and its block
    LAUNCH,  # runs what is queued
) = range(18)
