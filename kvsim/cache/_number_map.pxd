# A hash table from small numbers to numbers, with open addressing.
#
# A cluster has a cache or more for each replica, and each meets few of the simulation's lanes and sessions. An array
# by key would make memory grow with replicas times requests. `std::unordered_map` takes a division and two more cache
# misses for a look-up, and a request makes dozens.

from libc.stdint cimport int32_t, uint32_t, uint64_t
from libcpp.vector cimport vector


cdef struct MapEntry:
    int32_t key      # -1 where the entry is empty
    int32_t value    # -1 where the entry is empty


cdef struct NumberMap:
    vector[MapEntry] entries    # Empty, or a power of two in size and at most half full
    int32_t count


cdef inline MapEntry* entry_for(NumberMap* table, int32_t key) noexcept:
    """Return the entry that holds the key, or the empty one where it would go."""
    cdef size_t size = table.entries.size()
    # Fibonacci hashing: the top bits of the product spread consecutive keys evenly.
    cdef size_t index = <uint64_t><uint32_t>(<uint32_t>key * 2654435769U) * size >> 32
    while table.entries[index].key != key and table.entries[index].key >= 0:
        index = (index + 1) & (size - 1)
    return &table.entries[index]


cdef inline int32_t look_up(NumberMap* table, int32_t key) noexcept:
    """Return the key's number, or -1 if it has none."""
    return entry_for(table, key).value if table.count else -1


cdef inline int32_t number_of(NumberMap* table, int32_t key) except -1:
    """Return the key's number. Keys are numbered from 0 in the order in which they are first given here."""
    cdef int32_t number = look_up(table, key)
    if number < 0:
        number = table.count
        exchange(table, key, number)
    return number


cdef inline int32_t exchange(NumberMap* table, int32_t key, int32_t value) except -2:
    """Give the key a value of 0 or more. Return the one that it had, or -1."""
    cdef vector[MapEntry] old_entries
    cdef MapEntry entry
    if 2 * <size_t>table.count >= table.entries.size():
        old_entries.swap(table.entries)
        table.entries.resize(max(2 * old_entries.size(), <size_t>16), MapEntry(-1, -1))
        for entry in old_entries:
            if entry.key >= 0:
                entry_for(table, entry.key)[0] = entry
    cdef MapEntry* place = entry_for(table, key)
    cdef int32_t old_value = place.value
    place[0] = MapEntry(key, value)
    if old_value < 0:
        table.count += 1
    return old_value
