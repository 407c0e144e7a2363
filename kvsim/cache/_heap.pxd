# A binary min-heap of nodes. `positions[node]` is each node's index in the heap, so that any node can be moved or
# removed in logarithmic time.

from libc.stdint cimport int32_t
from libcpp.vector cimport vector


cdef struct Entry:
    double key
    int32_t tie   # Orders equal keys. No two leaves have the same.
    int32_t node

ctypedef vector[Entry] Heap


cdef inline bint precedes(Entry a, Entry b) noexcept:
    """Return whether `a` leaves the heap before `b`."""
    return a.key < b.key or (a.key == b.key and a.tie < b.tie)


cdef inline void settle(Heap* heap, int32_t* positions, size_t position, Entry entry) noexcept:
    """Overwrite the entry at `position`, and sift the new one up or down to where it belongs."""
    cdef Entry* entries = heap.data()
    cdef size_t size = heap.size()
    cdef size_t other
    while position and precedes(entry, entries[(position - 1) // 2]):
        other = (position - 1) // 2
        entries[position] = entries[other]
        positions[entries[position].node] = position
        position = other
    while 2 * position + 1 < size:
        other = 2 * position + 1
        if other + 1 < size and precedes(entries[other + 1], entries[other]):
            other += 1
        if not precedes(entries[other], entry):
            break
        entries[position] = entries[other]
        positions[entries[position].node] = position
        position = other
    entries[position] = entry
    positions[entry.node] = position


cdef inline int push(Heap* heap, int32_t* positions, Entry entry) except -1:
    """Add an entry for a node that is not in the heap."""
    heap.push_back(entry)
    settle(heap, positions, heap.size() - 1, entry)
    return 0


cdef inline void remove(Heap* heap, int32_t* positions, int32_t node) noexcept:
    """Remove a node that is in the heap."""
    cdef Entry last = heap.back()
    heap.pop_back()
    if last.node != node:
        settle(heap, positions, positions[node], last)
