"""The loops of `kernels/stored_rows.py`, under the rules of `index_kernels.py`.

A *record* is a row in a file. Records are numbered in pages of 256, and each page has three words:
the address of its keys, that of its rows, and the bytes from one row to the next. A table's
*header* has three words too: the address of its pages, that of its index, and the index's length.

A fixed table's index has each id's record, or is empty if the records are in the order of the ids.
That of a dynamic table has slots, as in `map_kernels.py`. Id `k` belongs to the table whose header
is number `owners[k * step]` of `headers`.
"""

from rowsparse.backends.cpu.index_kernels import Int64Pointer, inlined, prefetch
from rowsparse.backends.cpu.map_kernels import tag_of, words_at


@inlined
def locate_ids(
    headers: Int64Pointer,
    owners: Int64Pointer,
    step: int,
    ids: Int64Pointer,
    n: int,
    addresses: Int64Pointer,
) -> int:
    """Write the address of each id's row."""
    for k in range(n):
        ahead = min(k + 48, n - 1)
        header = 3 * owners[ahead * step]
        prefetch(words_at(headers[header + 1]), min(ids[ahead], headers[header + 2]))
        header = 3 * owners[k * step]
        pages = words_at(headers[header])
        if headers[header + 2]:
            record = words_at(headers[header + 1])[ids[k]]
            page = 3 * (record >> 8)
            addresses[k] = pages[page + 1] + (record & 255) * pages[page + 2]
        else:
            addresses[k] = pages[4] + ids[k] * pages[5]
    return 0


@inlined
def locate_keys(
    headers: Int64Pointer,
    owners: Int64Pointer,
    step: int,
    keys: Int64Pointer,
    n: int,
    addresses: Int64Pointer,
) -> int:
    """Write the address of each key's row, or of record 0. Return how many keys have no slot."""
    for k in range(n):
        ahead = min(k + 32, n - 1)
        header = 3 * owners[ahead * step]
        prefetch(words_at(headers[header + 1]), tag_of(keys[ahead]) * headers[header + 2] >> 31)
        header = 3 * owners[k * step]
        slots, size, tag = words_at(headers[header + 1]), headers[header + 2], tag_of(keys[k])
        place = tag * size >> 31
        while slots[place] and slots[place] >> 32 != tag:
            place = place + 1 if place + 1 < size else 0
        addresses[k] = slots[place] & 0xFFFFFFFF
    missing = 0
    for k in range(n):  # A second pass compares the keys, so that they can be prefetched too.
        ahead = min(k + 32, n - 1)
        pages, record = words_at(headers[3 * owners[ahead * step]]), addresses[ahead]
        prefetch(words_at(pages[3 * (record >> 8)]), record & 255)
        header, record = 3 * owners[k * step], addresses[k]
        pages, slots = words_at(headers[header]), words_at(headers[header + 1])
        place, size = tag_of(keys[k]) * headers[header + 2] >> 31, headers[header + 2]
        while record and words_at(pages[3 * (record >> 8)])[record & 255] != keys[k]:
            record = slots[place] & 0xFFFFFFFF
            place = place + 1 if place + 1 < size else 0
        missing += record == 0
        addresses[k] = pages[3 * (record >> 8) + 1] + (record & 255) * pages[3 * (record >> 8) + 2]
    return missing


def set_records(
    pages: Int64Pointer, slots: Int64Pointer, size: int, keys: Int64Pointer, n: int, first: int
) -> int:
    """Point key `k` at record `first + k` in the index, and return how many keys were new to it."""
    added = 0
    for k in range(n):
        prefetch(slots, tag_of(keys[min(k + 16, n - 1)]) * size >> 31)
        tag = tag_of(keys[k])
        place = tag * size >> 31
        while slots[place]:
            record = slots[place] & 0xFFFFFFFF
            if slots[place] >> 32 == tag:  # noqa: SIM102
                if words_at(pages[3 * (record >> 8)])[record & 255] == keys[k]:
                    break
            place = place + 1 if place + 1 < size else 0
        added += slots[place] == 0
        slots[place] = tag << 32 | first + k
    return added


def list_keys(pages: Int64Pointer, slots: Int64Pointer, size: int, keys: Int64Pointer) -> int:
    """Write the keys that have rows of their own, and return their number."""
    count = 0
    for k in range(size):
        record = slots[k] & 0xFFFFFFFF
        if pages[3 * (record >> 8) + 2]:
            keys[count] = words_at(pages[3 * (record >> 8)])[record & 255]
            count += 1
    return count


def clear_marks(index: Int64Pointer, size: int, marks: Int64Pointer) -> int:
    """Clear the bit of each record that an index of either kind points to."""
    for k in range(size):
        record = index[k] & 0xFFFFFFFF
        marks[record >> 6] &= ~(1 << (record & 63))
    return 0


def drop_removed(pages: Int64Pointer, slots: Int64Pointer, size: int) -> int:
    """Empty the slots of removed keys, and return the number of keys that remain.

    This leaves gaps in the probe sequences, so the caller must then rebuild the index with
    `move_slots`.
    """
    count = 0
    for k in range(size):
        if pages[3 * ((slots[k] & 0xFFFFFFFF) >> 8) + 2]:
            count += 1
        else:
            slots[k] = 0
    return count
