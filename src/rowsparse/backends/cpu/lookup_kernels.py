"""The native call of a lookup, under the rules of `index_kernels.py`.

It only arranges ids, and calls rendered row programs for all the arithmetic. Its argument is a
`records.LookupCall`. Any number of threads may call it with the same one.

A task is a *piece*: the bags that one parameter has for a range of examples, example by example.
Each piece has its own stretch of the call's arrays.
"""

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.index_kernels import (
    Int64Pointer,
    advanced,
    bag_length,
    inlined,
    prefetch,
    sort_keys,
)
from rowsparse.backends.cpu.kernel_parts import (
    LOOP,
    SEGMENTS,
    address_of,
    call_program,
    catch_up,
    claim,
    float32_at,
    float64_at,
    on_stack,
)
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import ID_ARRAYS, PUBLISHED, WORD, places
from rowsparse.backends.cpu.stored_kernels import locate_ids, locate_keys

CALL, PLAN = places(records.LookupCall), places(records.LookupPlan)
PARAMETER, TABLE = places(records.Parameter), places(records.Table)

# The arrays that have a word for each id. A *mark* is an id's key in the sort, or for published
# rows the number of its table. A *label* is the place of its bag in the result.
ENTRIES, MARKS, _SPARE, LABELS, SCALES, _SORTED_SCALES, _ROWS, _STARTS = range(ID_ARRAYS)

_LONGEST_DIGIT = 11  # as in `index.py`
_PREFETCHED_BYTES = 1 << 14  # A piece requests this much of its rows before it sorts the ids.
_BLOCK = 64  # examples whose ids stay in the cache while one table after another is copied


@inlined
def segments_of(call: Int64Pointer, k: int) -> Int64Pointer:
    """Return the `Segments` of parameter `k`. Those of one past the last are the arrays' start."""
    count = words_at(call[CALL.plan])[PLAN.parameters]
    return advanced(call, len(CALL) + 2 * count + k * len(SEGMENTS))


@inlined
def parameter_of(plan: Int64Pointer, k: int) -> Int64Pointer:
    return advanced(plan, len(PLAN) + k * len(PARAMETER))


@inlined
def table_of(plan: Int64Pointer, parameter: Int64Pointer, t: int) -> Int64Pointer:
    tables = parameter_of(plan, plan[PLAN.parameters])
    return advanced(tables, (parameter[PARAMETER.first_table] + t) * len(TABLE))


@inlined
def array_of(call: Int64Pointer, arrays: Int64Pointer, number: int) -> Int64Pointer:
    """Return a stretch of an array with a word for each id, given that of the first such array."""
    return advanced(arrays, number * (call[CALL.n] + words_at(call[CALL.plan])[PLAN.parameters]))


@inlined
def own_offsets(call: Int64Pointer) -> Int64Pointer:
    """Return the checked copy of the offsets, which is the first array with a word for each bag."""
    return array_of(call, segments_of(call, words_at(call[CALL.plan])[PLAN.parameters]), ID_ARRAYS)


@inlined
def _ids_before(call: Int64Pointer, parameter: Int64Pointer, example: int) -> int:
    """Return the number of ids that a parameter has in the examples before this one."""
    if call[CALL.length]:
        return example * parameter[PARAMETER.tables] * call[CALL.length]
    count, offsets = 0, own_offsets(call)
    for t in range(parameter[PARAMETER.tables]):
        bag = table_of(words_at(call[CALL.plan]), parameter, t)[TABLE.place] * call[CALL.examples]
        count += offsets[bag + example] - offsets[bag]
    return count


@inlined
def _divide_batch(call: Int64Pointer) -> bool:
    """Copy and check the offsets, and give each parameter its place in the arrays of ids."""
    plan, n, examples = words_at(call[CALL.plan]), call[CALL.n], call[CALL.examples]
    bags, count, offsets = plan[PLAN.tables] * examples, call[CALL.offset_count], own_offsets(call)
    length, given = n // bags, words_at(call[CALL.offsets])
    if count:
        offsets[bags] = n
        for k in range(count):
            offsets[k] = given[k]
        length = bag_length(offsets, count, bags, n, plan[PLAN.allows_unused])
        if length < 0:
            return False
    call[CALL.length], arrays = length, segments_of(call, plan[PLAN.parameters])
    for k in range(plan[PLAN.parameters]):
        parameter = parameter_of(plan, k)
        segments_of(call, k)[SEGMENTS.rows] = address_of(arrays)
        arrays = advanced(arrays, _ids_before(call, parameter, examples) + 1)
    return True


@inlined
def _collect_regular(
    call: Int64Pointer,
    parameter: Int64Pointer,
    first: int,
    stop: int,
    arrays: Int64Pointer,
    sorts: bool,
) -> int:
    """Do the work of `_collect` for bags of one length that need no scales and have no padding."""
    plan, length, tables = words_at(call[CALL.plan]), call[CALL.length], parameter[PARAMETER.tables]
    entries, marks = array_of(call, arrays, ENTRIES), array_of(call, arrays, MARKS)
    step, locates, width = parameter[PARAMETER.step], parameter[PARAMETER.headers], plan[PLAN.width]
    example_step, table_step = plan[PLAN.tables] * length, length
    if call[CALL.offset_count]:
        example_step, table_step = length, call[CALL.examples] * length
    bad, block = length != 1 and not parameter[PARAMETER.pools], first
    while block < stop:
        examples = min(stop - block, _BLOCK)
        # The innermost loop runs across the examples if each has one id, and else along a bag.
        runs, size, given_step, own_step, label_step = examples, length, 1, 1, 0
        if length == 1:
            runs, size, given_step, own_step, label_step = 1, examples, example_step, tables, width
        for t in range(tables):
            table = table_of(plan, parameter, t)
            height, origin, signs = table[TABLE.height], table[TABLE.origin], 0
            for example in range(block, block + runs):
                source = example * example_step + table[TABLE.place] * table_step
                given = advanced(words_at(call[CALL.ids]), source)
                target = ((example - first) * tables + t) * length
                label = example * width + table[TABLE.column]
                for k in range(size):
                    row = given[k * given_step]
                    signs |= row | (height - 1 - row)  # which is negative for an id out of range
                    entries[target + k * own_step] = entry = origin + row * step
                    if sorts:
                        marks[target + k * own_step] = entry << 32 | label + k * label_step
                    elif locates:
                        marks[target + k * own_step] = t
            bad |= signs < 0 and height >= 0
        block += examples
    return -1 if bad else (stop - first) * tables * length


@inlined
def _collect(
    call: Int64Pointer,
    parameter: Int64Pointer,
    first: int,
    stop: int,
    arrays: Int64Pointer,
    sorts: bool,
    bags: Int64Pointer,
) -> int:
    """Check a piece's ids, and write their entries, marks and scales, and where each bag starts.

    The result is the number of marks, or -1 for bad input. Padding has none if it is skipped or the
    ids are sorted. If there are scales, a key holds its entry's position in place of the label.
    """
    plan, examples, length = words_at(call[CALL.plan]), call[CALL.examples], call[CALL.length]
    entries, marks = array_of(call, arrays, ENTRIES), array_of(call, arrays, MARKS)
    labels = array_of(call, arrays, LABELS)
    scales = float64_at(address_of(array_of(call, arrays, SCALES)))
    given, offsets, has_offsets = (
        words_at(call[CALL.ids]),
        own_offsets(call),
        call[CALL.offset_count],
    )
    weights, are_doubles = call[CALL.weights], call[CALL.weight_size] == WORD
    step, pools = parameter[PARAMETER.step], parameter[PARAMETER.pools]
    keeps_padding, is_scaled = not parameter[PARAMETER.skips_padding], has_scales(call, parameter)
    averages, batch_tables, width = (
        parameter[PARAMETER.averages],
        plan[PLAN.tables],
        plan[PLAN.width],
    )
    n, marked, bag, bad = 0, 0, 0, False
    for example in range(first, stop):
        for t in range(parameter[PARAMETER.tables]):
            table = table_of(plan, parameter, t)
            place, height, origin = table[TABLE.place], table[TABLE.height], table[TABLE.origin]
            has_padding, padding = table[TABLE.has_padding] != 0, table[TABLE.padding]
            low = (example * batch_tables + place) * length
            high = low + length
            if has_offsets:
                low, high = (
                    offsets[place * examples + example],
                    offsets[place * examples + example + 1],
                )
            label, begin, signs = example * width + table[TABLE.column], n, 0
            for source in range(low, high):
                row = given[source]
                signs |= row | (height - 1 - row)
                entries[n] = entry = origin + row * step
                marks[marked] = entry << 32 | (n if is_scaled else label) if sorts else t
                if weights:
                    scales[n] = (
                        float64_at(weights)[source] if are_doubles else float32_at(weights)[source]
                    )
                counts = (row != padding) | (not has_padding)
                n += counts | keeps_padding
                marked += counts | (keeps_padding & (not sorts))
            bad |= ((signs < 0) & (height >= 0)) | ((high - low != 1) & (not pools))
            if sorts and is_scaled:
                for k in range(begin, n):
                    labels[k] = label
                    if averages:
                        scales[k] = 1 / (n - begin)
            bags[bag] = begin
            bag += 1
    bags[bag] = n
    return -1 if bad else marked


@inlined
def has_scales(call: Int64Pointer, parameter: Int64Pointer) -> bool:
    """Return whether the terms of a parameter's gradient have factors."""
    return call[CALL.weights] != 0 or (
        parameter[PARAMETER.averages] != 0 and call[CALL.length] != 1
    )


@inlined
def _sort(call: Int64Pointer, k: int, arrays: Int64Pointer, n: int) -> None:
    """Sort the `n` keys of parameter `k`, and fill in its `Segments`."""
    plan, segments = words_at(call[CALL.plan]), segments_of(call, k)
    keys, rows = array_of(call, arrays, MARKS), array_of(call, arrays, _ROWS)
    starts, spare = array_of(call, arrays, _STARTS), array_of(call, arrays, _SPARE)
    bits, longest = parameter_of(plan, k)[PARAMETER.bits], 2
    while longest < _LONGEST_DIGIT and n >> longest - 1:
        longest += 1
    passes = (bits + longest - 1) // longest
    digit, counters = (bits + passes - 1) // passes, on_stack(2 << _LONGEST_DIGIT)
    segments[SEGMENTS.length] = sort_keys(keys, n, bits, digit, spare, counters, rows, starts)
    segments[SEGMENTS.rows], segments[SEGMENTS.starts] = address_of(rows), address_of(starts)
    segments[SEGMENTS.labels], segments[SEGMENTS.unit] = address_of(keys), plan[PLAN.itemsize]
    segments[SEGMENTS.scales] = 0
    if has_scales(call, parameter_of(plan, k)):
        scales, labels = array_of(call, arrays, SCALES), array_of(call, arrays, LABELS)
        sorted_scales = array_of(call, arrays, _SORTED_SCALES)
        for entry in range(n):
            sorted_scales[entry], keys[entry] = scales[keys[entry]], labels[keys[entry]]
        segments[SEGMENTS.scales] = address_of(sorted_scales)


@inlined
def _result(
    call: Int64Pointer, parameter: Int64Pointer, first: int, stop: int, targets: Int64Pointer
) -> int:
    """Return the operand by which a piece's program finds its result. It may be `targets`."""
    plan, tables = words_at(call[CALL.plan]), parameter[PARAMETER.tables]
    step = plan[PLAN.width] * plan[PLAN.itemsize]
    out = call[CALL.out] + first * step
    if plan[PLAN.parameters] == 1:
        return out
    for t in range(tables):
        start = out + table_of(plan, parameter, t)[TABLE.column] * plan[PLAN.itemsize]
        for example in range(stop - first):
            targets[example * tables + t] = start + example * step
    return address_of(targets)


@inlined
def prepare_rows(
    call: Int64Pointer, k: int, arrays: Int64Pointer, n: int, marked: int, sorts: bool
) -> Int64Pointer:
    """Find, sort and catch up the rows of `n` checked entries, and return what `pool` reads."""
    plan = words_at(call[CALL.plan])
    parameter, count = parameter_of(plan, k), plan[PLAN.parameters]
    array, history = call[len(CALL) + k], call[len(CALL) + count + k]
    entries, row_bytes = array_of(call, arrays, ENTRIES), parameter[PARAMETER.row_bytes]
    if parameter[PARAMETER.headers]:
        headers, owners = words_at(parameter[PARAMETER.headers]), array_of(call, arrays, MARKS)
        ids, entries = entries, array_of(call, arrays, _SPARE)
        if table_of(plan, parameter, 0)[TABLE.height] < 0:
            locate_keys(headers, owners, 1, ids, n, entries)
        else:
            locate_ids(headers, owners, 1, ids, n, entries)
    base, unit = (0, 1) if array == PUBLISHED else (array, row_bytes)
    for entry in range(min(n, _PREFETCHED_BYTES // max(row_bytes, 64))):
        for line in range((row_bytes + 63) // 64):
            prefetch(words_at(base + entries[entry] * unit), 8 * line)
    if sorts:
        _sort(call, k, arrays, marked)
    if history:
        catch_up(words_at(history), entries, n)
    scale_at, row_scales = parameter[PARAMETER.scale_at], array_of(call, arrays, LABELS)
    for entry in range(n if scale_at else 0):
        row_scales[entry] = entries[entry] + scale_at
    return entries


@inlined
def pool(
    call: Int64Pointer,
    k: int,
    program: int,
    arrays: Int64Pointer,
    entries: Int64Pointer,
    n: int,
    starts: Int64Pointer,
    bags: int,
    out: int,
) -> None:
    """Run a program of parameter `k` on `n` entries, whose scales are at the start of `arrays`."""
    arguments = on_stack(len(LOOP) + 5)
    arguments[LOOP.rows], arguments[LOOP.groups] = n, bags
    arguments[LOOP.starts], own = address_of(starts), advanced(arguments, len(LOOP))
    own[0], own[1], own[2] = call[len(CALL) + k], address_of(entries), out
    own[3] = address_of(array_of(call, arrays, SCALES))
    own[4] = address_of(array_of(call, arrays, LABELS))
    call_program(program, arguments)


@inlined
def _read_piece(call: Int64Pointer, k: int, first: int, stop: int) -> bool:
    """Check, sort, catch up and pool a piece of parameter `k`. Return False if any bag is bad."""
    plan, examples, length = words_at(call[CALL.plan]), call[CALL.examples], call[CALL.length]
    parameter, array = parameter_of(plan, k), call[len(CALL) + k]
    arrays = words_at(segments_of(call, k)[SEGMENTS.rows])
    arrays = advanced(arrays, _ids_before(call, parameter, first))
    # After the offsets come a word for each bag's target, and two for its start and its end.
    all_bags, tables = plan[PLAN.tables] * examples, parameter[PARAMETER.tables]
    first_bag, size = (
        parameter[PARAMETER.first_table] * examples + first * tables,
        (stop - first) * tables,
    )
    targets = advanced(own_offsets(call), all_bags + 1 + first_bag)
    bags = advanced(targets, all_bags + first_bag)

    sorts = call[CALL.trains] != 0 and parameter[PARAMETER.trains] != 0
    is_single = length == 1 and parameter[PARAMETER.reading] != 0
    if (
        length
        and not (call[CALL.weights] or parameter[PARAMETER.skips_padding])
        and not (sorts and (parameter[PARAMETER.has_padding] or has_scales(call, parameter)))
    ):
        n = marked = _collect_regular(call, parameter, first, stop, arrays, sorts)
        for bag in range(0 if is_single else size + 1):
            bags[bag] = bag * length
    else:
        marked = _collect(call, parameter, first, stop, arrays, sorts, bags)
        n = bags[size]
    if marked < 0 or not array:
        return False

    entries = prepare_rows(call, k, arrays, n, marked, sorts)
    program = parameter[PARAMETER.reading if is_single else PARAMETER.pooling]
    out = _result(call, parameter, first, stop, targets)
    pool(call, k, program, arrays, entries, n, bags, size, out)
    return True


def look_up(call: Int64Pointer) -> int:
    """Run the lookup of a `LookupCall`, with a task for each piece.

    The result is the call's address, or 0 for a bad id or offset, or a parameter with no memory.
    The only change by then is that some rows may have been caught up.
    """
    if call[CALL.next] < 0:
        call[CALL.next], call[CALL.failed] = 0, not _divide_batch(call)
        if call[CALL.is_shared]:
            return 0 if call[CALL.failed] else address_of(call)
    pieces, examples = call[CALL.pieces], call[CALL.examples]
    while not call[CALL.failed]:
        task = claim(call)
        k, piece = task // pieces, task % pieces
        if k >= words_at(call[CALL.plan])[PLAN.parameters]:
            break
        if not _read_piece(call, k, examples * piece // pieces, examples * (piece + 1) // pieces):
            call[CALL.failed] = 1
    return 0 if call[CALL.failed] else address_of(call)
