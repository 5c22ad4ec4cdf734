"""The native calls on a lookup's gradient, under the rules of `index_kernels.py`.

These kernels only arrange ids, and call rendered row programs for all the arithmetic. Their
arguments are the records of `records.py`. Any number of threads may call one with the same block.
"""

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.index_kernels import Int64Pointer, advanced, inlined
from rowsparse.backends.cpu.kernel_parts import (
    HISTORY,
    LOOP,
    SEGMENTS,
    address_of,
    call_program,
    catch_up,
    claim,
    copy_bytes,
    float64_at,
    int32_at,
    on_stack,
)
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import places

TERMS, JOBS, JOB = places(records.Terms), places(records.SegmentJobs), places(records.SegmentJob)

_ROW_COST = 4  # An update of a row takes about as long as adding up this many entries.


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
    terms, arguments = on_stack(len(TERMS)), on_stack(len(LOOP) + 3 + count + shared)
    terms[TERMS.source], terms[TERMS.factor] = job[JOB.source * jobs], job[JOB.factor * jobs]
    terms[TERMS.starts], terms[TERMS.end] = address_of(advanced(starts, first)), starts[stop]
    terms[TERMS.labels], terms[TERMS.unit] = segments[SEGMENTS.labels], segments[SEGMENTS.unit]
    terms[TERMS.scales] = segments[SEGMENTS.scales]
    arguments[LOOP.rows], own = stop - first, advanced(arguments, len(LOOP))
    own[0], own[1] = address_of(advanced(rows, first)), address_of(terms)
    own[2] = job[JOB.output * jobs] + first * job[JOB.output_step * jobs]
    for k in range(count):
        own[3 + k] = job[(len(JOB) + k) * jobs]
    for k in range(shared):
        own[3 + count + k] = block[len(JOBS) + (len(JOB) + count) * jobs + k]
    if address_of(history) and history[HISTORY.program]:
        catch_up(history, advanced(rows, first), stop - first)
    call_program(job[JOB.program * jobs], arguments)
    if address_of(history):
        slots, slot = int32_at(history[HISTORY.slots]), words_at(history[HISTORY.clock])[1]
        for k in range(first, stop):
            slots[rows[k]] = slot


def run_on_segments(block: Int64Pointer) -> int:
    """Run the jobs of a `SegmentJobs`, whose segments are shared out evenly among the tasks."""
    jobs, tasks, total = block[JOBS.jobs], block[JOBS.tasks], 0
    column = advanced(block, len(JOBS) + JOB.segments * jobs)
    task = claim(block)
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
        task = claim(block)
    return 0


def join_segments(
    a: Int64Pointer, a_source: int, b: Int64Pointer, b_source: int, n: int, out: Int64Pointer
) -> int:
    """Merge two `Segments` of `n` entries in all into one, whose labels are addresses.

    `out` gets the record, followed by its four arrays of `n + 1` words.
    """
    rows = advanced(out, len(SEGMENTS))
    starts, labels = advanced(rows, n + 1), advanced(rows, 2 * (n + 1))
    scales = float64_at(address_of(advanced(rows, 3 * (n + 1))))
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
            scales[entry] = float64_at(scale)[old] if scale else 1.0
            entry += 1
        i, j, previous = i + from_a, j + (not from_a), row
    starts[count] = entry
    out[SEGMENTS.length], out[SEGMENTS.unit] = count, 1
    out[SEGMENTS.rows], out[SEGMENTS.starts] = address_of(rows), address_of(starts)
    out[SEGMENTS.labels] = address_of(labels)
    out[SEGMENTS.scales] = address_of(scales) if a[SEGMENTS.scales] | b[SEGMENTS.scales] else 0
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
    out[SEGMENTS.rows], out[SEGMENTS.starts] = address_of(rows), address_of(starts)
    return address_of(out)


def copy_rows(source: int, rows: int, step: int, size: int, out: int) -> int:
    """Copy rows that are `step` bytes apart, `size` bytes in all, to `out`, and return that."""
    length = size // max(rows, 1)
    for k in range(rows):
        copy_bytes(source + k * step, length, out + k * length)
    return out


def counts_are(addresses: Int64Pointer, n: int, value: int) -> int:
    """Return whether the float64 at each of `n` addresses equals `value`."""
    same = True
    for k in range(n):
        same &= float64_at(addresses[k])[0] == value
    return same


def set_counts(addresses: Int64Pointer, n: int, value: int) -> int:
    """Write `value` as a float64 to each of `n` addresses."""
    for k in range(n):
        float64_at(addresses[k])[0] = value
    return 0


def describe_rows(ids: Int64Pointer, n: int, height: int, unit: int, out: Int64Pointer) -> int:
    """Write `Segments` of one entry for each id, and return their address.

    The result is 0 unless the ids are sorted, distinct rows. `out` gets the record, followed by a
    copy of the ids and the numbers from 0 to `n`.
    """
    rows, counting = advanced(out, len(SEGMENTS)), advanced(out, len(SEGMENTS) + n)
    previous, good = -1, True
    for k in range(n):
        rows[k], counting[k] = ids[k], k
        good &= previous < rows[k]
        previous = rows[k]
    counting[n] = n
    out[SEGMENTS.length], out[SEGMENTS.rows], out[SEGMENTS.scales] = n, address_of(rows), 0
    out[SEGMENTS.starts] = out[SEGMENTS.labels] = address_of(counting)
    out[SEGMENTS.unit] = unit
    return address_of(out) if good and previous < height else 0


def sum_segments(
    program: int, segments: Int64Pointer, source: int, rows: Int64Pointer, out: int
) -> int:
    """Run one `SegmentJob` whose factor is 1 on this thread, and copy out the segments' rows."""
    block = on_stack(len(JOBS) + len(JOB))
    for k in range(len(JOBS) + len(JOB)):
        block[k] = 0
    block[JOBS.jobs], job = 1, advanced(block, len(JOBS))
    job[JOB.program], job[JOB.segments], job[JOB.source] = program, address_of(segments), source
    float64_at(address_of(job))[JOB.factor], job[JOB.output] = 1.0, out
    _run_job(block, 0, 0, segments[SEGMENTS.length])
    for k in range(segments[SEGMENTS.length]):
        rows[k] = words_at(segments[SEGMENTS.rows])[k]
    return 0
