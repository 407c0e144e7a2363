# An agenda holds future events in a binary heap, with the earliest on top.

from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cdef extern from *:
    const int64_t NEVER "(INT64_C(1) << 62)"


cdef struct Event:
    int64_t time
    int64_t key    # says whose event it is, such as a job's or a replica's. Of two at one time, the lower key is first.


ctypedef vector[Event] Agenda


cdef inline bint is_earlier(Event first, Event second) noexcept:
    """Compare by time and then by key. There is no branch here, since a processor could not predict it."""
    return first.time < second.time + (first.key < second.key)


cdef inline int64_t next_event_time(const Agenda* agenda) noexcept:
    """Return the time of the earliest event, or NEVER if there is none."""
    return NEVER if agenda.empty() else agenda.front().time


cdef inline int add_event(Agenda* agenda, int64_t time, int64_t key) except -1:
    agenda.push_back(Event(0, 0))
    sift_up(agenda.data(), agenda.size() - 1, Event(time, key))
    return 0


cdef inline int64_t pop_event(Agenda* agenda) noexcept:
    """Remove the earliest event, and return its key."""
    cdef Event* events = agenda.data()
    cdef int64_t key = events[0].key
    cdef size_t last = agenda.size() - 1
    cdef size_t hole = 0
    cdef size_t child = 1
    while child < last:
        child += is_earlier(events[child + 1], events[child])
        events[hole] = events[child]
        hole = child
        child = 2 * hole + 1
    if hole != last:
        sift_up(events, hole, events[last])
    agenda.pop_back()
    return key


cdef inline void sift_up(Event* events, size_t hole, Event event) noexcept:
    """Put an event into a hole in the heap, or as far above that as it belongs."""
    cdef size_t parent
    while hole:
        parent = (hole - 1) // 2
        if not is_earlier(event, events[parent]):
            break
        events[hole] = events[parent]
        hole = parent
    events[hole] = event


cdef inline int64_t pack_key(int64_t high, int64_t low) noexcept:
    """Return one key that orders events by two 31-bit numbers."""
    return high << 32 | low


cdef inline int64_t high_half(int64_t key) noexcept:
    return key >> 32


cdef inline int64_t low_half(int64_t key) noexcept:
    return key & 0x7FFFFFFF
