"""Reads block ids without building a Python int for each, and turns chains of them into lanes."""

from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.vector cimport vector

import numpy as np

ctypedef const unsigned char* Cursor
cdef uint64_t SEED = 0xCBF29CE484222325ULL


cdef inline uint64_t mixed(uint64_t value, uint64_t more) noexcept:
    value = (value ^ more) * 0x9E3779B97F4A7C15ULL
    return value ^ value >> 29


cdef inline Cursor skip_space(Cursor at, Cursor end) noexcept:
    while at < end and (at[0] == c" " or at[0] == c"\n" or at[0] == c"\r" or at[0] == c"\t"):
        at += 1
    return at


cdef inline Cursor read_integer(Cursor at, Cursor end, uint64_t* value) noexcept:
    """Past a JSON integer that fits 64 bits, signed or not; NULL if there is none."""
    cdef bint negative = at < end and at[0] == c"-"
    cdef Cursor first = at + negative
    cdef uint64_t number = 0, digit
    at = first
    while at < end and c"0" <= at[0] <= c"9":
        digit = at[0] - c"0"
        if number >= UINT64_MAX // 10 and (number > UINT64_MAX // 10 or digit > UINT64_MAX % 10):
            return NULL
        number = number * 10 + digit
        at += 1
    if at == first or (first[0] == c"0" and at - first > 1) or (negative and number > <uint64_t>1 << 63):
        return NULL
    value[0] = -number if negative else number
    return at


cdef inline Cursor read_run(Cursor at, Cursor end, Py_ssize_t digits, Py_ssize_t step, uint64_t* ids,
                            Py_ssize_t* count, Py_ssize_t room) noexcept:
    """Past the ids that are written like the last: `digits` wide (at most 8), and one every `step` bytes.

    Most of a trace is such runs. Knowing where each id lies, its digits can be converted all at once.
    """
    cdef uint64_t word
    cdef Py_ssize_t done = count[0]
    while (done < room and end - at > 10 and at[digits] == c"," and at[0] != c"0"
           and (step == digits + 1 or at[digits + 1] == c" ")):
        word = (at[0] | <uint64_t>at[1] << 8 | <uint64_t>at[2] << 16 | <uint64_t>at[3] << 24 | <uint64_t>at[4] << 32
                | <uint64_t>at[5] << 40 | <uint64_t>at[6] << 48 | <uint64_t>at[7] << 56)
        word = (word ^ 0x3030303030303030ULL) << 8 * (8 - digits)
        if (word | word + 0x7676767676767676ULL) & 0x8080808080808080ULL:
            break
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FFULL
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFFULL
        ids[done] = (word * 10000 + (word >> 32)) & 0xFFFFFFFFULL
        done += 1
        at += step
    count[0] = done
    return at


cdef uint64_t id_of_bytes(Cursor at, Cursor end) noexcept:
    cdef uint64_t value
    if at < end and read_integer(at, end, &value) == end:
        return value
    value = SEED
    while at < end:
        value = mixed(value, at[0])
        at += 1
    return value


def id_of_text(bytes text):
    """The id that a string stands for: the number it spells, or else a 64-bit hash."""
    return id_of_bytes(<Cursor>text, <Cursor>text + len(text))


cdef Py_ssize_t scan_into(Cursor at, Cursor end, uint64_t* ids, Py_ssize_t room) noexcept:
    at = skip_space(at, end)
    if at == end or at[0] != c"[":
        return -1
    at = skip_space(at + 1, end)
    if at < end and at[0] == c"]":
        return 0 if skip_space(at + 1, end) == end else -1
    return scan_items(at, end, ids, 0, room)


cdef Py_ssize_t scan_items(Cursor at, Cursor end, uint64_t* ids, Py_ssize_t count, Py_ssize_t room) noexcept:
    """From an array's item, with `count` ids before it, to its end. The ids in all, or -1."""
    cdef Py_ssize_t digits
    cdef Cursor first
    while at < end:
        if count == room:
            return count + 1
        digits = 0
        if at[0] == c'"':
            at = first = at + 1
            while at < end and at[0] != c'"' and at[0] != c"\\" and 32 <= at[0] < 128:
                at += 1
            if at == end or at[0] != c'"':
                return -1
            ids[count] = id_of_bytes(first, at)
            at += 1
        else:
            first, at = at, read_integer(at, end, &ids[count])
            if not at:
                return -1
            digits = at - first
        count += 1
        at = skip_space(at, end)
        if at == end or at[0] != c",":
            return count if at < end and at[0] == c"]" and skip_space(at + 1, end) == end else -1
        at = skip_space(at + 1, end)
        if 0 < digits <= 8 and at - first <= digits + 2:
            at = skip_space(read_run(at, end, digits, at - first, ids, &count, room), end)
    return -1


def scan(const unsigned char[::1] text, Py_ssize_t limit):
    """The ids in a JSON array of integers and plain strings, or None for any other text.

    It stops after `limit` + 1 ids, so that a caller can refuse a longer array cheaply.
    """
    if not text.shape[0]:
        return None
    cdef Py_ssize_t room = min(text.shape[0] // 2, limit)
    ids = np.empty(room + 1, np.uint64)
    cdef uint64_t[::1] view = ids
    cdef Py_ssize_t count = scan_into(&text[0], &text[0] + text.shape[0], &view[0], room)
    if count < 0:
        return None
    return ids[:count]


cdef enum:
    REMEMBERED_LISTS = 64
    REMEMBERED_BYTES = 1 << 20
    STRIDE = 64


cdef class ListScanner:
    """Scans a list of ids in each line of a file.

    A prompt mostly repeats its session's last one, so text that begins like a recent list is compared, not parsed.
    """

    cdef list recent
    cdef vector[uint64_t] ids

    def __init__(self):
        self.recent = [None] * REMEMBERED_LISTS

    def scan(self, bytes text, Py_ssize_t limit):
        """The ids of a JSON array as the bytes of uint64s. None for an empty one, one past `limit`, or other text."""
        cdef Cursor at = text
        cdef Py_ssize_t size = len(text), room = min(size // 2, limit), same = 0, count = 0, slot = -1, both, index
        cdef bytes known_text, known_ids
        if size < 2 or at[0] != c"[":
            return None
        if <Py_ssize_t>self.ids.size() <= room:
            self.ids.resize(room + 1)
        if STRIDE < size < REMEMBERED_BYTES and not memchr(at, c'"', size):
            slot = id_of_bytes(at, at + STRIDE // 2) % REMEMBERED_LISTS
        if slot >= 0 and self.recent[slot] is not None:
            known_text, known_ids = self.recent[slot]
            both = min(size, len(known_text))
            while same + STRIDE < both and not memcmp(at + same, <char*>known_text + same, STRIDE):
                same += STRIDE
            while same and at[same - 1] != c",":
                same -= 1
            if same:
                count = len(known_ids) // 8 - 1
                for index in range(same, len(known_text)):
                    count -= (<char*>known_text)[index] == c","
                memcpy(self.ids.data(), <char*>known_ids, 8 * count)
        count = scan_items(skip_space(at + max(same, 1), at + size), at + size, self.ids.data(), count, room)
        if not 0 <= count <= room:
            return None
        found = (<char*>self.ids.data())[:8 * count]
        if slot >= 0:
            self.recent[slot] = text, found
        return found


cdef struct Lane:
    int32_t length
    int32_t recent_child    # the way that the last chain left this lane, which the next one usually takes
    uint64_t first
    uint64_t* ids           # NULL where the ids count up from `first`, as those of most traces do


cdef class Interner:
    """A radix tree over ids. A block is (its parent, its id), so ids need not be chained hashes."""

    cdef vector[Lane] lanes
    cdef vector[int32_t] parent, start
    cdef map[pair[int64_t, uint64_t], int32_t] children
    cdef list pages
    cdef uint64_t[::1] page
    cdef Py_ssize_t page_used

    def __init__(self):
        self.pages, self.page = [], np.empty(1, np.uint64)

    def insert_all(self, int32_t namespace, list chains):
        """As `insert`, for chains that come from a ListScanner."""
        return [self.add(namespace, <const uint64_t*><char*>ids, len(ids) // 8) for ids in chains]

    def insert(self, int32_t namespace, const uint64_t[::1] ids):
        """Add a chain, and return the lane of its last block."""
        return self.add(namespace, &ids[0], ids.shape[0])

    cdef int32_t add(self, int32_t namespace, const uint64_t* ids, Py_ssize_t length) except -2:
        cdef int32_t lane = -1, child
        cdef Py_ssize_t depth = 0, start, stop
        cdef pair[int64_t, uint64_t] key
        cdef Lane* it
        while depth < length:
            child = self.lanes[lane].recent_child if lane >= 0 else -1
            if child < 0 or self.start[child] != depth or self.lanes[child].first != ids[depth]:
                key.first, key.second = <int64_t>lane << 32 | depth if lane >= 0 else ~namespace, ids[depth]
                if not self.children.count(key):
                    self.children[key] = self.lanes.size()
                    self.open_lane(lane, depth, &ids[depth], length - depth)
                child = self.children[key]
                if lane >= 0:
                    self.lanes[lane].recent_child = child
            lane, it, start = child, &self.lanes[child], depth
            stop = min(length, start + it.length)
            if it.ids:
                while depth < stop and ids[depth] == it.ids[depth - start]:
                    depth += 1
            else:
                while depth < stop and ids[depth] == it.first + (depth - start):
                    depth += 1
        return lane

    cdef int open_lane(self, int32_t parent, int32_t start, const uint64_t* ids, Py_ssize_t length) except -1:
        cdef Py_ssize_t index = 0
        cdef uint64_t* stored = NULL
        while index < length and ids[index] == ids[0] + index:
            index += 1
        if index < length:
            if self.page_used + length > self.page.shape[0]:
                self.pages.append(np.empty(max(length, 1 << 18), np.uint64))
                self.page, self.page_used = self.pages[len(self.pages) - 1], 0
            stored = &self.page[self.page_used]
            self.page_used += length
            for index in range(length):
                stored[index] = ids[index]
        self.lanes.push_back(Lane(length, -1, ids[0], stored))
        self.parent.push_back(parent)
        self.start.push_back(start)
        return 0

    def arrays(self):
        """Each lane's parent and start."""
        return np.array(self.parent, np.int32), np.array(self.start, np.int32)


def hash_blocks(const uint64_t[::1] tokens, Py_ssize_t block_size):
    """An id for each block of tokens, a part-filled last one included."""
    cdef uint64_t[::1] ids = np.empty((tokens.shape[0] + block_size - 1) // block_size, np.uint64)
    cdef Py_ssize_t block, at
    cdef uint64_t value
    for block in range(ids.shape[0]):
        value = SEED
        for at in range(block * block_size, min((block + 1) * block_size, tokens.shape[0])):
            value = mixed(value, tokens[at])
        ids[block] = value
    return ids.base
