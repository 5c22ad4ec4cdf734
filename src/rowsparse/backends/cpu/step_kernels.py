"""The native calls of a training step, under the rules of `index_kernels.py`.

These kernels only arrange ids, and call rendered row programs for all the arithmetic. Their
arguments are the records of `records.py`. Any number of threads may call one with the same block.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    Intrinsic,
    advanced,
    bag_length,
    inlined,
    outdated,
    prefetch,
    sort_keys,
)
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import ID_ARRAYS, WORD, places

LOOP, SEGMENTS, TERMS = places(records.Loop), places(records.Segments), places(records.Terms)
HISTORY = places(records.History)
JOBS, JOB = places(records.SegmentJobs), places(records.SegmentJob)
CALL, PLAN = places(records.LookupCall), places(records.LookupPlan)
PARAMETER, TABLE = places(records.Parameter), places(records.Table)

_CAUGHT_UP_AT_ONCE = 2048  # ids; their rows stay in the cache until they are needed
_LONGEST_DIGIT = 11  # as in `index.py`
_PREFETCHED_BYTES = 1 << 14  # A lookup requests this much of its rows before it sorts the ids.
_ROW_COST = 4  # An update of a row takes about as long as adding up this many entries.

_INT64 = ir.IntType(64)


def _pointer_to(element: Type) -> Callable[[int], Any]:
    """Return an intrinsic that turns an address into a pointer to that type."""

    def cast(context: Context, address: Type) -> Intrinsic:
        return numba.types.CPointer(element)(
            address
        ), lambda context, builder, signature, args: builder.inttoptr(
            args[0], context.get_value_type(signature.return_type)
        )

    return numba.extending.intrinsic(cast)


_int32_at, _float32_at, _float64_at = map(
    _pointer_to, (numba.types.int32, numba.types.float32, numba.types.float64)
)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _address(context: Context, pointer: Type) -> Intrinsic:
    """Return a pointer as an integer."""
    return numba.types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(
        args[0], _INT64
    )


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _on_stack(context: Context, count: Type) -> Intrinsic:
    """Return space for `count` words, which lasts until the calling function returns."""
    signature = numba.types.CPointer(numba.types.int64)(numba.types.int64)
    return signature, lambda _, builder, __, args: builder.alloca(_INT64, args[0])


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _claim(context: Context, counter: Type) -> Intrinsic:
    """Add 1 to `counter[0]` atomically, and return its former value."""
    return numba.types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw(
        "add", args[0], _INT64(1), "monotonic"
    )


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _run_block(context: Context, block: Type) -> Intrinsic:
    """Call the kernel whose address is the second word of its `block`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[0].type]).as_pointer()
        address = builder.load(cgutils.gep(builder, args[0], 1))
        builder.call(builder.inttoptr(address, kind), args)

    return numba.types.void(block), generate


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _copy_bytes(context: Context, source: Type, size: Type, out: Type) -> Intrinsic:
    """Copy `size` bytes from one address to another."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        source, out = (builder.inttoptr(args[k], cgutils.voidptr_t) for k in (0, 2))
        cgutils.raw_memcpy(builder, out, source, args[1], 1)

    return numba.types.void(source, size, out), generate


@inlined
def _call(program: int, arguments: Int64Pointer) -> None:
    """Run a row program on this thread. `records.Loop` describes it and its arguments."""
    size = words_at(program)[0]
    words, picks = words_at(program + WORD), words_at(program + WORD * (1 + size))
    block = _on_stack(size)
    for k in range(size):
        block[k] = words[k] if picks[k] < 0 else arguments[picks[k]]
    _run_block(block)


@inlined
def _catch_up(history: Int64Pointer, ids: Int64Pointer, n: int) -> None:
    """Apply the pending steps of the rows `ids`, which may repeat."""
    slots, now = _int32_at(history[HISTORY.slots]), words_at(history[HISTORY.clock])[0]
    rows, found = _on_stack(_CAUGHT_UP_AT_ONCE), _on_stack(_CAUGHT_UP_AT_ONCE)
    arguments = _on_stack(len(LOOP) + 4)
    own = advanced(arguments, len(LOOP))
    own[0], own[1], own[2], own[3] = _address(rows), _address(found), history[HISTORY.seed], now
    first = 0
    while first < n:
        count = min(n - first, _CAUGHT_UP_AT_ONCE)
        arguments[LOOP.rows] = outdated(slots, advanced(ids, first), count, now, rows, found)
        if arguments[LOOP.rows]:
            _call(history[HISTORY.program], arguments)
        first += count


# The lookup


@inlined
def _segments_of(call: Int64Pointer, k: int) -> Int64Pointer:
    """Return the `Segments` of parameter `k`. Those of one past the last are the arrays' start."""
    count = words_at(call[CALL.plan])[PLAN.parameters]
    return advanced(call, len(CALL) + 2 * count + k * len(SEGMENTS))


@inlined
def _parameter(plan: Int64Pointer, k: int) -> Int64Pointer:
    return advanced(plan, len(PLAN) + k * len(PARAMETER))


@inlined
def _tables_of(plan: Int64Pointer, parameter: Int64Pointer) -> Int64Pointer:
    tables = _parameter(plan, plan[PLAN.parameters])
    return advanced(tables, parameter[PARAMETER.first_table] * len(TABLE))


@inlined
def _own_offsets(call: Int64Pointer) -> Int64Pointer:
    """Return the checked copy of the offsets, which is the first array with a word for each bag."""
    count = words_at(call[CALL.plan])[PLAN.parameters]
    return advanced(_segments_of(call, count), ID_ARRAYS * (call[CALL.n] + count))


@inlined
def _divide_batch(call: Int64Pointer) -> bool:
    """Copy and check the offsets, and give each parameter its place in the arrays of ids."""
    plan, n, examples = words_at(call[CALL.plan]), call[CALL.n], call[CALL.examples]
    bags, given, offsets = plan[PLAN.tables] * examples, call[CALL.offset_count], _own_offsets(call)
    if given:
        offsets[bags] = n
        for k in range(given):
            offsets[k] = words_at(call[CALL.offsets])[k]
        if bag_length(offsets, given, bags, n, plan[PLAN.allows_unused]) < 0:
            return False
    first, arrays = 0, _segments_of(call, plan[PLAN.parameters])
    for k in range(plan[PLAN.parameters]):
        _segments_of(call, k)[SEGMENTS.rows] = _address(advanced(arrays, first + k))
        parameter = _parameter(plan, k)
        for t in range(parameter[PARAMETER.tables]):
            bag = _tables_of(plan, parameter)[t * len(TABLE) + TABLE.place] * examples
            first += offsets[bag + examples] - offsets[bag] if given else n // plan[PLAN.tables]
    return True


@inlined
def _read_parameter(call: Int64Pointer, k: int) -> bool:
    """Check, sort, catch up and pool the bags of one parameter. Return False if any is bad."""
    plan, segments = words_at(call[CALL.plan]), _segments_of(call, k)
    parameter, count, examples = _parameter(plan, k), plan[PLAN.parameters], call[CALL.examples]
    array, history = call[len(CALL) + k], call[len(CALL) + count + k]
    pools, averages, tables = (
        parameter[PARAMETER.pools],
        parameter[PARAMETER.averages],
        parameter[PARAMETER.tables],
    )
    step, all_bags = call[CALL.n] + count, plan[PLAN.tables] * examples
    rows = words_at(segments[SEGMENTS.rows])
    starts, keys, ids = advanced(rows, step), advanced(rows, 2 * step), advanced(rows, 3 * step)
    spare, labels = advanced(rows, 4 * step), advanced(rows, 5 * step)
    scales = _float64_at(_address(advanced(rows, 6 * step)))
    sorted_scales = _float64_at(_address(advanced(rows, 7 * step)))
    offsets = _own_offsets(call)
    bags = advanced(offsets, all_bags + count + parameter[PARAMETER.first_table] * examples + k)
    targets = advanced(bags, all_bags + count)
    given, weights, has_offsets = (
        words_at(call[CALL.ids]),
        call[CALL.weights],
        call[CALL.offset_count],
    )
    out, width, itemsize = call[CALL.out], plan[PLAN.width], plan[PLAN.itemsize]
    is_scaled, length = weights != 0 or averages != 0, call[CALL.n] // all_bags
    batch_tables, own_tables = plan[PLAN.tables], _tables_of(plan, parameter)

    # Padding is left out of bags, and out of the keys, which are the entries that get a gradient.
    n, learning, bag, bad = 0, 0, 0, array == 0
    for example in range(examples):
        for t in range(tables):
            table = advanced(own_tables, t * len(TABLE))
            place, height = table[TABLE.place], table[TABLE.height]
            first_row, padding = table[TABLE.first_row], table[TABLE.padding]
            if has_offsets:
                first = offsets[place * examples + example]
                stop = offsets[place * examples + example + 1]
            else:
                first = (example * batch_tables + place) * length
                stop = first + length
            bad |= stop - first != 1 and not pools
            label = example * width + table[TABLE.column]
            bags[bag], targets[bag], begin = n, out + label * itemsize, n
            for source in range(first, stop):
                row = given[source]
                bad |= (row < 0) | (row >= height)
                row += first_row
                ids[n], keys[learning] = row, row << 32 | (n if is_scaled else label)
                if weights and call[CALL.weight_size] == WORD:
                    scales[n] = _float64_at(weights)[source]
                elif weights:
                    scales[n] = _float32_at(weights)[source]
                learning += row != padding
                n += (row != padding) | (not pools)
            for entry in range(begin, n if is_scaled else begin):
                labels[entry] = label
                if averages:
                    scales[entry] = 1 / (n - begin)
            bag += 1
    bags[bag] = n
    if bad:
        return False

    row_bytes = parameter[PARAMETER.row_bytes]
    for entry in range(min(n, _PREFETCHED_BYTES // max(row_bytes, 64))):
        for line in range((row_bytes + 63) // 64):
            prefetch(words_at(array + ids[entry] * row_bytes), 8 * line)
    if call[CALL.trains] and parameter[PARAMETER.trains]:
        bits, longest = parameter[PARAMETER.bits], 2
        while longest < _LONGEST_DIGIT and learning >> longest - 1:
            longest += 1
        passes = (bits + longest - 1) // longest
        digit = (bits + passes - 1) // passes
        counters = _on_stack(2 << _LONGEST_DIGIT)
        found = sort_keys(keys, learning, bits, digit, spare, counters, rows, starts)
        for entry in range(learning if is_scaled else 0):
            sorted_scales[entry], keys[entry] = scales[keys[entry]], labels[keys[entry]]
        segments[SEGMENTS.length], segments[SEGMENTS.starts] = found, _address(starts)
        segments[SEGMENTS.labels], segments[SEGMENTS.unit] = _address(keys), itemsize
        segments[SEGMENTS.scales] = _address(sorted_scales) if is_scaled else 0
    if history:
        _catch_up(words_at(history), ids, n)
    arguments = _on_stack(len(LOOP) + 4)
    arguments[LOOP.rows], arguments[LOOP.groups], arguments[LOOP.starts] = n, bag, _address(bags)
    own = advanced(arguments, len(LOOP))
    own[0], own[1], own[2], own[3] = array, _address(ids), _address(targets), _address(scales)
    _call(parameter[PARAMETER.program], arguments)
    return True


def look_up(call: Int64Pointer) -> int:
    """Run the lookup of a `LookupCall`, with a task for each parameter.

    The result is the call's address, or 0 for bad ids or offsets and for a parameter with no memory.
    The only change by then is that some rows may have been caught up.
    """
    if call[CALL.next] < 0:
        call[CALL.next], call[CALL.failed] = 0, not _divide_batch(call)
        if call[CALL.is_shared]:
            return 0 if call[CALL.failed] else _address(call)
    while not call[CALL.failed]:
        k = _claim(call)
        if k >= words_at(call[CALL.plan])[PLAN.parameters]:
            break
        if not _read_parameter(call, k):
            call[CALL.failed] = 1
    return 0 if call[CALL.failed] else _address(call)


# The gradient


@inlined
def _work_before(segments: Int64Pointer, k: int) -> int:
    starts = words_at(segments[SEGMENTS.starts])
    return starts[k] - starts[0] + _ROW_COST * k


@inlined
def _first_segment(segments: Int64Pointer, work: int) -> int:
    """Return the first segment before which there is at least this much work."""
    low, high = 0, segments[SEGMENTS.length]
    while low < high:
        middle = (low + high) >> 1
        if _work_before(segments, middle) < work:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _run_job(block: Int64Pointer, number: int, first: int, stop: int) -> None:
    """Run one job's program on its segments from `first` up to `stop`."""
    jobs, count, shared = block[JOBS.jobs], block[JOBS.own], block[JOBS.shared]
    job = advanced(block, len(JOBS) + number)  # whose words are `jobs` apart
    segments, history = words_at(job[JOB.segments * jobs]), words_at(job[JOB.history * jobs])
    rows, starts = words_at(segments[SEGMENTS.rows]), words_at(segments[SEGMENTS.starts])
    terms, arguments = _on_stack(len(TERMS)), _on_stack(len(LOOP) + 3 + count + shared)
    terms[TERMS.source], terms[TERMS.factor] = job[JOB.source * jobs], job[JOB.factor * jobs]
    terms[TERMS.starts], terms[TERMS.end] = _address(advanced(starts, first)), starts[stop]
    terms[TERMS.labels], terms[TERMS.unit] = segments[SEGMENTS.labels], segments[SEGMENTS.unit]
    terms[TERMS.scales] = segments[SEGMENTS.scales]
    arguments[LOOP.rows], own = stop - first, advanced(arguments, len(LOOP))
    own[0], own[1] = _address(advanced(rows, first)), _address(terms)
    own[2] = job[JOB.output * jobs] + first * job[JOB.output_step * jobs]
    for k in range(count):
        own[3 + k] = job[(len(JOB) + k) * jobs]
    for k in range(shared):
        own[3 + count + k] = block[len(JOBS) + (len(JOB) + count) * jobs + k]
    if _address(history) and history[HISTORY.program]:
        _catch_up(history, advanced(rows, first), stop - first)
    _call(job[JOB.program * jobs], arguments)
    if _address(history):
        slots, slot = _int32_at(history[HISTORY.slots]), words_at(history[HISTORY.clock])[1]
        for k in range(first, stop):
            slots[rows[k]] = slot


def run_on_segments(block: Int64Pointer) -> int:
    """Run the jobs of a `SegmentJobs`, whose segments are shared out evenly among the tasks."""
    jobs, tasks, total = block[JOBS.jobs], block[JOBS.tasks], 0
    column = advanced(block, len(JOBS) + JOB.segments * jobs)
    task = _claim(block)
    for number in range(jobs if task < tasks else 0):
        segments = words_at(column[number])
        total += _work_before(segments, segments[SEGMENTS.length])
    while task < tasks:
        low, high = total * task // tasks, total * (task + 1) // tasks
        for number in range(jobs):
            segments = words_at(column[number])
            work = _work_before(segments, segments[SEGMENTS.length])
            if low < work and high > 0:
                first, stop = _first_segment(segments, low), _first_segment(segments, high)
                if first < stop:
                    _run_job(block, number, first, stop)
            low, high = low - work, high - work
        task = _claim(block)
    return 0


def join_segments(
    a: Int64Pointer, a_source: int, b: Int64Pointer, b_source: int, n: int, out: Int64Pointer
) -> int:
    """Merge two `Segments` of `n` entries in all into one, whose labels are addresses.

    `out` gets the record, followed by its four arrays of `n + 1` words.
    """
    rows = advanced(out, len(SEGMENTS))
    starts, labels = advanced(rows, n + 1), advanced(rows, 2 * (n + 1))
    scales = _float64_at(_address(advanced(rows, 3 * (n + 1))))
    a_rows, b_rows = words_at(a[SEGMENTS.rows]), words_at(b[SEGMENTS.rows])
    i, j, count, entry, previous = 0, 0, 0, 0, -1
    while i < a[SEGMENTS.length] or j < b[SEGMENTS.length]:
        from_a = j == b[SEGMENTS.length] or (i < a[SEGMENTS.length] and a_rows[i] <= b_rows[j])
        segments, source, k = (a, a_source, i) if from_a else (b, b_source, j)
        row, bounds = words_at(segments[SEGMENTS.rows])[k], words_at(segments[SEGMENTS.starts])
        rows[count], starts[count] = row, entry
        count += row != previous
        for old in range(bounds[k], bounds[k + 1]):
            label = words_at(segments[SEGMENTS.labels])[old]
            labels[entry] = source + label * segments[SEGMENTS.unit]
            scale = segments[SEGMENTS.scales]
            scales[entry] = _float64_at(scale)[old] if scale else 1.0
            entry += 1
        i, j, previous = i + from_a, j + (not from_a), row
    starts[count] = entry
    out[SEGMENTS.length], out[SEGMENTS.unit] = count, 1
    out[SEGMENTS.rows], out[SEGMENTS.starts] = _address(rows), _address(starts)
    out[SEGMENTS.labels] = _address(labels)
    out[SEGMENTS.scales] = _address(scales) if a[SEGMENTS.scales] | b[SEGMENTS.scales] else 0
    return 0


def spread_segments(segments: Int64Pointer, height: int, out: Int64Pointer) -> int:
    """Write `Segments` with a segment for each of `height` rows, and return their address.

    `out` gets the record, followed by its rows and starts.
    """
    for k in range(len(SEGMENTS)):
        out[k] = segments[k]
    rows, starts = advanced(out, len(SEGMENTS)), advanced(out, len(SEGMENTS) + height)
    old_rows, old_starts = words_at(segments[SEGMENTS.rows]), words_at(segments[SEGMENTS.starts])
    first, count = 0, segments[SEGMENTS.length]
    for k in range(count + 1):
        stop = old_rows[k] + 1 if k < count else height + 1
        for row in range(first, stop):
            starts[row] = old_starts[k]
        first = stop
    for row in range(height):
        rows[row] = row
    out[SEGMENTS.length] = height
    out[SEGMENTS.rows], out[SEGMENTS.starts] = _address(rows), _address(starts)
    return _address(out)


def copy_rows(source: int, rows: int, step: int, size: int, out: int) -> int:
    """Copy rows that are `step` bytes apart, `size` bytes in all, to `out`, and return that."""
    length = size // max(rows, 1)
    for k in range(rows):
        _copy_bytes(source + k * step, length, out + k * length)
    return out


def counts_are(addresses: Int64Pointer, n: int, value: int) -> int:
    """Return whether the float64 at each of `n` addresses equals `value`."""
    same = True
    for k in range(n):
        same &= _float64_at(addresses[k])[0] == value
    return same


def set_counts(addresses: Int64Pointer, n: int, value: int) -> int:
    """Write `value` as a float64 to each of `n` addresses."""
    for k in range(n):
        _float64_at(addresses[k])[0] = value
    return 0
