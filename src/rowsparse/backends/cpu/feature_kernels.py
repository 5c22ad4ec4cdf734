"""The native call of a lookup by features, under the rules of `index_kernels.py`.

It has the memory and the plan of `lookup_kernels.py`, and its sort. But each feature has ids and a
mode of its own, and a contiguous stretch of the result. A task is one parameter with all its
features, which are sorted and caught up together.
"""

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.index_kernels import Int64Pointer, advanced, inlined
from rowsparse.backends.cpu.kernel_parts import SEGMENTS, address_of, claim, float32_at, float64_at
from rowsparse.backends.cpu.lookup_kernels import (
    CALL,
    ENTRIES,
    LABELS,
    MARKS,
    PARAMETER,
    PLAN,
    SCALES,
    TABLE,
    array_of,
    has_scales,
    own_offsets,
    parameter_of,
    pool,
    prepare_rows,
    segments_of,
    table_of,
)
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import WORD, places

FEATURE, INPUT = places(records.Feature), places(records.FeatureInput)


@inlined
def _feature(call: Int64Pointer, f: int) -> Int64Pointer:
    """Return a `Feature`, by its number in the order of the parameters."""
    count = words_at(call[CALL.plan])[PLAN.parameters]
    return advanced(words_at(call[CALL.ids]), count + 1 + f * len(FEATURE))


@inlined
def _input(call: Int64Pointer, feature: Int64Pointer) -> Int64Pointer:
    return advanced(own_offsets(call), feature[FEATURE.place] * len(INPUT))


@inlined
def _collect(
    call: Int64Pointer,
    parameter: Int64Pointer,
    feature: Int64Pointer,
    arrays: Int64Pointer,
    first: int,
    marked: int,
    sorts: bool,
) -> int:
    """Check a feature's bags, and add them after a parameter's `first` entries and `marked` marks.

    The result is the new number of marks, or -1 for bad input.
    """
    given, t = _input(call, feature), feature[FEATURE.table]
    table = table_of(words_at(call[CALL.plan]), parameter, t)
    entries, marks = array_of(call, arrays, ENTRIES), array_of(call, arrays, MARKS)
    labels = array_of(call, arrays, LABELS)
    scales = float64_at(address_of(array_of(call, arrays, SCALES)))
    ids, offsets, size = words_at(given[INPUT.ids]), words_at(given[INPUT.offsets]), given[INPUT.n]
    count, bags = given[INPUT.offset_count], given[INPUT.bags]
    starts = advanced(own_offsets(call), given[INPUT.starts])
    weights, are_doubles = given[INPUT.weights], given[INPUT.weight_size] == WORD
    height, origin, step = table[TABLE.height], table[TABLE.origin], parameter[PARAMETER.step]
    has_padding, padding = table[TABLE.has_padding] != 0, table[TABLE.padding]
    keeps_padding, is_scaled = not feature[FEATURE.skips_padding], has_scales(call, parameter)
    n, high, signs, length = first, 0, 0, size // max(bags, 1)
    label, width = given[INPUT.out], feature[FEATURE.width]
    is_plain = not (has_padding or weights or (sorts and is_scaled))
    if count and offsets[0] != given[INPUT.first]:
        return -1
    for bag in range(bags):
        low, begin = high, n
        high = low + length
        if count:
            high = offsets[bag + 1] - given[INPUT.first] if bag + 1 < count else size
            if high < low or high > size:
                return -1
        if is_plain:  # which is the usual case, and quicker
            for k in range(high - low):
                row = ids[low + k]
                signs |= row | (height - 1 - row)
                entries[n + k] = entry = origin + row * step
                marks[marked + k] = entry << 32 | label if sorts else t
            n, marked, low = n + high - low, marked + high - low, high
        for source in range(low, high):
            row = ids[source]
            signs |= row | (height - 1 - row)  # which is negative for an id out of range
            entries[n] = entry = origin + row * step
            marks[marked] = entry << 32 | (n if is_scaled else label) if sorts else t
            if weights:
                scales[n] = (
                    float64_at(weights)[source] if are_doubles else float32_at(weights)[source]
                )
            counts = (row != padding) | (not has_padding)
            n += counts | keeps_padding
            marked += counts | (keeps_padding & (not sorts))
        if sorts and is_scaled:
            for k in range(begin, n):
                labels[k] = label
                if not weights:
                    scales[k] = 1 / (n - begin) if feature[FEATURE.averages] else 1.0
        starts[bag] = begin - first
        label += width
    starts[bags] = n - first
    return -1 if signs < 0 and height >= 0 else marked


@inlined
def _used_ids(call: Int64Pointer, given: Int64Pointer) -> int:
    """Return the number of entries that `_collect` has made of a feature's input."""
    return own_offsets(call)[given[INPUT.starts] + given[INPUT.bags]]


@inlined
def _read(call: Int64Pointer, k: int) -> bool:
    """Check, sort, catch up and pool the features of parameter `k`. Return False if one is bad."""
    plan, bounds = words_at(call[CALL.plan]), words_at(call[CALL.ids])
    parameter, arrays = parameter_of(plan, k), words_at(segments_of(call, k)[SEGMENTS.rows])
    sorts = call[CALL.trains] != 0 and parameter[PARAMETER.trains] != 0
    n, marked = 0, 0
    for f in range(bounds[k], bounds[k + 1]):
        marked = _collect(call, parameter, _feature(call, f), arrays, n, marked, sorts)
        if marked < 0 or not call[len(CALL) + k]:
            return False
        n += _used_ids(call, _input(call, _feature(call, f)))
    entries, first = prepare_rows(call, k, arrays, n, marked, sorts), 0
    for f in range(bounds[k], bounds[k + 1]):
        feature = _feature(call, f)
        given = _input(call, feature)
        size = _used_ids(call, given)
        if given[INPUT.bags]:
            pool(
                call,
                k,
                feature[FEATURE.weighted if given[INPUT.weights] else FEATURE.program],
                advanced(arrays, first),
                advanced(entries, first),
                size,
                advanced(own_offsets(call), given[INPUT.starts]),
                given[INPUT.bags],
                call[CALL.out] + given[INPUT.out] * plan[PLAN.itemsize],
            )
        first += size
    return True


def look_up(call: Int64Pointer) -> int:
    """Do for features what `lookup_kernels.look_up` does, with a task for each parameter."""
    count, bounds = words_at(call[CALL.plan])[PLAN.parameters], words_at(call[CALL.ids])
    if call[CALL.next] < 0:
        call[CALL.next], arrays = 0, segments_of(call, count)
        for k in range(count):
            segments_of(call, k)[SEGMENTS.rows] = address_of(arrays)
            for f in range(bounds[k], bounds[k + 1]):
                arrays = advanced(arrays, _input(call, _feature(call, f))[INPUT.n])
            arrays = advanced(arrays, 1)
        if call[CALL.is_shared]:
            return address_of(call)
    while not call[CALL.failed]:
        task = claim(call)
        if task >= count:
            break
        if not _read(call, task):
            call[CALL.failed] = 1
    return 0 if call[CALL.failed] else address_of(call)
