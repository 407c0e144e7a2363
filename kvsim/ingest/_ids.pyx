"""Handles lists of block ids without making a Python int for each id.

Ids are nearly all the bytes of a trace that has them. `scan` and `ListScanner` parse them from JSON, `hash_blocks`
makes them from tokens, and `Interner` finds the prefixes that the lists share.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cython.operator cimport dereference
from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.vector cimport vector

import msgspec
import numpy as np

cdef object decode_json = msgspec.json.Decoder().decode

# A position in the text being parsed.
ctypedef const unsigned char* Cursor

cdef uint64_t HASH_SEED = 0xCBF29CE484222325ULL

cdef enum:
    ID_BYTES = 8
    # Returned in place of a count of ids.
    NOT_AN_ID_LIST = -1


cdef inline uint64_t mix(uint64_t hash_so_far, uint64_t value) noexcept:
    """Return the hash after one more value."""
    cdef uint64_t product = (hash_so_far ^ value) * 0x9E3779B97F4A7C15ULL
    return product ^ (product >> 29)


cdef inline Cursor skip_space(Cursor at, Cursor end) noexcept:
    """Return the first position from `at` on that is not JSON white space."""
    while at < end and (at[0] == c" " or at[0] == c"\n" or at[0] == c"\r" or at[0] == c"\t"):
        at += 1
    return at


cdef inline Cursor read_integer(Cursor at, Cursor end, uint64_t* value) noexcept:
    """Parse a JSON integer into `value`, and return the position after it.

    Return NULL if there is no integer, or if it fits neither int64 nor uint64. A negative one wraps around.
    """
    cdef bint negative = at < end and at[0] == c"-"
    if negative:
        at += 1
    cdef Cursor first = at
    cdef uint64_t number = 0
    cdef uint64_t digit
    while at < end and c"0" <= at[0] <= c"9":
        digit = at[0] - c"0"
        if number >= UINT64_MAX // 10 and (number > UINT64_MAX // 10 or digit > UINT64_MAX % 10):
            return NULL
        number = number * 10 + digit
        at += 1
    if at == first:
        return NULL
    cdef bint has_leading_zero = first[0] == c"0" and at - first > 1
    if has_leading_zero or (negative and number > <uint64_t>1 << 63):
        return NULL
    value[0] = -number if negative else number
    return at


cdef inline Cursor read_equal_width_ids(Cursor at, Cursor end, Py_ssize_t digits, Py_ssize_t step, uint64_t* ids,
                                        Py_ssize_t* count, Py_ssize_t max_ids) noexcept:
    """Parse ids for as long as each has `digits` digits (at most 8) and starts `step` bytes after the last.

    Append them to `ids`, advance `count`, and return the position after them. Most ids are as wide as their
    neighbours. With the width known, all the digits of an id can be converted together in one 64-bit word.
    """
    cdef uint64_t word
    cdef Py_ssize_t num_ids = count[0]
    while (num_ids < max_ids and end - at > 10 and at[digits] == c"," and at[0] != c"0"
           and (step == digits + 1 or at[digits + 1] == c" ")):
        word = (at[0] | <uint64_t>at[1] << 8 | <uint64_t>at[2] << 16 | <uint64_t>at[3] << 24 | <uint64_t>at[4] << 32
                | <uint64_t>at[5] << 40 | <uint64_t>at[6] << 48 | <uint64_t>at[7] << 56)
        # Turn each character into its digit, and shift out the bytes that follow the id.
        word = (word ^ 0x3030303030303030ULL) << 8 * (8 - digits)
        # Adding 0x76 sets the top bit of any byte above 9, which was therefore no digit.
        if (word | word + 0x7676767676767676ULL) & 0x8080808080808080ULL:
            break
        # Combine the digits in twos, then in fours, then all eight.
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FFULL
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFFULL
        ids[num_ids] = (word * 10000 + (word >> 32)) & 0xFFFFFFFFULL
        num_ids += 1
        at += step
    count[0] = num_ids
    return at


cdef uint64_t id_of_bytes(Cursor at, Cursor end) noexcept:
    """Return the integer that the bytes spell or, if they spell none, their hash."""
    cdef uint64_t value
    if at < end and read_integer(at, end, &value) == end:
        return value
    value = HASH_SEED
    while at < end:
        value = mix(value, at[0])
        at += 1
    return value


def id_of_text(bytes text):
    """Return the id that a string stands for: the integer that it spells, or else a 64-bit hash."""
    return id_of_bytes(<Cursor>text, <Cursor>text + len(text))


cdef inline bint closes_list(Cursor at, Cursor end) noexcept:
    """Return whether a closing bracket is all that is left of the text."""
    return at < end and at[0] == c"]" and skip_space(at + 1, end) == end


cdef Py_ssize_t scan_list(Cursor at, Cursor end, uint64_t* ids, Py_ssize_t max_ids) noexcept:
    """Parse a whole JSON array into `ids`. Return what `scan_items` does."""
    at = skip_space(at, end)
    if at == end or at[0] != c"[":
        return NOT_AN_ID_LIST
    at = skip_space(at + 1, end)
    if closes_list(at, end):
        return 0
    return scan_items(at, end, ids, 0, max_ids)


cdef Py_ssize_t scan_items(Cursor at, Cursor end, uint64_t* ids, Py_ssize_t count, Py_ssize_t max_ids) noexcept:
    """Parse an array from the item at `at` to its end, appending to the `count` ids that `ids` already has.

    Return the total number of ids, `max_ids` + 1 if there are too many, or NOT_AN_ID_LIST.
    """
    cdef Py_ssize_t digits
    cdef Cursor first
    while at < end:
        if count == max_ids:
            return count + 1
        digits = 0
        if at[0] == c'"':
            at += 1
            first = at
            while at < end and at[0] != c'"' and at[0] != c"\\" and 32 <= at[0] < 128:
                at += 1
            if at == end or at[0] != c'"':
                return NOT_AN_ID_LIST
            ids[count] = id_of_bytes(first, at)
            at += 1
        else:
            first = at
            at = read_integer(at, end, &ids[count])
            if not at:
                return NOT_AN_ID_LIST
            digits = at - first
        count += 1
        at = skip_space(at, end)
        if at == end or at[0] != c",":
            return count if closes_list(at, end) else NOT_AN_ID_LIST
        at = skip_space(at + 1, end)
        if 0 < digits <= 8 and at - first <= digits + 2:
            at = read_equal_width_ids(at, end, digits, at - first, ids, &count, max_ids)
            at = skip_space(at, end)
    return NOT_AN_ID_LIST


def scan(const unsigned char[::1] text, Py_ssize_t limit):
    """Return the ids in a JSON array of integers and plain ASCII strings, or None for any other text.

    Parsing stops after `limit` + 1 ids, so that the caller can refuse a longer array cheaply.
    """
    if not text.shape[0]:
        return None
    # An id takes at least a digit and a comma.
    cdef Py_ssize_t max_ids = min(text.shape[0] // 2, limit)
    ids = np.empty(max_ids + 1, np.uint64)
    cdef uint64_t[::1] view = ids
    cdef Py_ssize_t count = scan_list(&text[0], &text[0] + text.shape[0], &view[0], max_ids)
    if count == NOT_AN_ID_LIST:
        return None
    return ids[:count]


cdef enum:
    NUM_REMEMBERED_LISTS = 64
    MAX_REMEMBERED_BYTES = 1 << 20
    # Two lists are compared this many bytes at a time.
    COMPARED_BYTES = 64
    # The arrays that a ListScanner returns are slices of pages of this many ids, which is quicker than allocating each.
    SCANNER_PAGE_IDS = 1 << 13

# The JSON keys that hold a list of ids, each with the text that stands before its list.
cdef tuple ID_KEYS = tuple([
    (name, f'"{name}":'.encode()) for name in ("hash_ids", "block_ids", "input_ids", "token_ids")
])


cdef str id_key_before(Cursor line, Cursor bracket):
    """Return the key of the list that opens at `bracket`, if it is one of ID_KEYS, and else None."""
    cdef Cursor key_end = bracket
    cdef bytes spelling
    if key_end > line and key_end[-1] == c" ":
        key_end -= 1
    for name, spelling in ID_KEYS:
        if key_end - line >= len(spelling) and not memcmp(key_end - len(spelling), <char*>spelling, len(spelling)):
            return name
    return None


cdef inline Py_ssize_t count_byte(Cursor at, Cursor end, unsigned char byte) noexcept:
    """Return how often a byte occurs from `at` up to `end`."""
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t index
    for index in range(end - at):
        count += at[index] == byte
    return count


cdef inline bytes with_placeholder(Cursor start, Cursor list_start, Cursor list_end, Cursor end):
    """Return the text from `start` to `end`, with `true` in place of the list. No id field really holds that value."""
    cdef Py_ssize_t size_before = list_start - start
    cdef Py_ssize_t size_after = end - list_end
    cdef Py_ssize_t placeholder_size = len(b"true")
    cdef bytes text = PyBytes_FromStringAndSize(NULL, size_before + placeholder_size + size_after)
    memcpy(<char*>text, start, size_before)
    memcpy(<char*>text + size_before, b"true", placeholder_size)
    memcpy(<char*>text + size_before + placeholder_size, list_end, size_after)
    return text


cdef class ListScanner:
    """Parses the list of ids in each line of one file.

    A prompt mostly repeats the previous prompt of its session. So the scanner remembers recent lists. Where a new
    list begins like one of them, it copies those ids and parses only the rest.
    """

    cdef Py_ssize_t max_ids
    cdef Py_ssize_t max_other_bytes
    cdef vector[uint64_t] scratch
    # Each remembered list's text and ids, in the slot that its first bytes hash to.
    cdef list recent_texts
    cdef list recent_ids
    cdef object page
    cdef uint64_t[::1] page_view
    cdef Py_ssize_t page_used

    def __init__(self, Py_ssize_t max_ids, Py_ssize_t max_other_bytes):
        """`max_other_bytes` is how much of a line may stand on either side of the list, for `parse_object`."""
        self.max_ids = max_ids
        self.max_other_bytes = max_other_bytes
        self.recent_texts = [None] * NUM_REMEMBERED_LISTS
        self.recent_ids = [None] * NUM_REMEMBERED_LISTS
        self.start_page(1)

    def parse_object(self, bytes line):
        """Return the fields of a JSON object that is mostly one list of ids, with that list as an array.

        The ids are scanned here, and the JSON parser gets only the little that is left. The list must be the line's
        first, and stand in its outermost object under one of ID_KEYS. Return None for any other line, valid or not.
        """
        cdef Cursor start = line
        cdef Cursor end = start + len(line)
        cdef Cursor opening = <Cursor>memchr(start, c"[", min(len(line), self.max_other_bytes))
        name = id_key_before(start, opening) if opening else None
        if name is None or count_byte(start, opening, c"{") != 1:
            return None
        cdef Cursor closing = <Cursor>memchr(opening, c"]", end - opening)
        if not closing or end - closing - 1 > self.max_other_bytes:
            return None
        ids = self.scan(opening[:closing + 1 - opening])
        if ids is None:
            return None
        cdef dict fields
        try:
            fields = decode_json(with_placeholder(start, opening, closing + 1, end))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        # The key has another value than the placeholder if the object repeats the key.
        if fields.get(name) is not True:
            return None
        fields[name] = ids
        return fields

    cpdef scan(self, bytes text):
        """Return the ids of a JSON array, or None if it is empty, is too long, or is not a list of ids."""
        cdef Cursor start = text
        cdef Py_ssize_t size = len(text)
        cdef Cursor end = start + size
        if size < 2 or start[0] != c"[":
            return None
        cdef Py_ssize_t max_ids = min(size // 2, self.max_ids)
        if <Py_ssize_t>self.scratch.size() <= max_ids:
            self.scratch.resize(max_ids + 1)

        # Lists of strings are not remembered: a comma inside a string would upset the count of reused ids.
        cdef bint is_remembered = COMPARED_BYTES < size < MAX_REMEMBERED_BYTES and not memchr(start, c'"', size)
        cdef Py_ssize_t slot = 0
        cdef Py_ssize_t count = 0
        cdef Py_ssize_t bytes_done = 1
        if is_remembered:
            slot = id_of_bytes(start, start + COMPARED_BYTES // 2) % NUM_REMEMBERED_LISTS
            if self.recent_texts[slot] is not None:
                count = self.reuse_prefix(text, slot, &bytes_done)
        count = scan_items(skip_space(start + bytes_done, end), end, self.scratch.data(), count, max_ids)
        if not 0 <= count <= max_ids:
            return None

        ids = self.copy_scratch(count)
        if is_remembered:
            self.recent_texts[slot] = text
            self.recent_ids[slot] = ids
        return ids

    cdef Py_ssize_t reuse_prefix(self, bytes text, Py_ssize_t slot, Py_ssize_t* bytes_done) except -1:
        """Copy to `scratch` the leading ids that `text` shares with a remembered list, and return their number.

        If there are any, set `bytes_done` to the length of their text.
        """
        cdef bytes recent_text = self.recent_texts[slot]
        cdef Cursor current = text
        cdef Cursor recent = recent_text
        cdef Py_ssize_t shorter = min(len(text), len(recent_text))
        cdef Py_ssize_t same = 0
        while same + COMPARED_BYTES < shorter and not memcmp(current + same, recent + same, COMPARED_BYTES):
            same += COMPARED_BYTES
        while same and current[same - 1] != c",":
            same -= 1
        if not same:
            return 0
        # The part that differs is usually the shorter, so count the ids there and subtract.
        recent_ids = self.recent_ids[slot]
        cdef Py_ssize_t count = len(recent_ids) - 1 - count_byte(recent + same, recent + len(recent_text), c",")
        cdef Py_buffer buffer
        PyObject_GetBuffer(recent_ids, &buffer, PyBUF_SIMPLE)
        memcpy(self.scratch.data(), buffer.buf, ID_BYTES * count)
        PyBuffer_Release(&buffer)
        bytes_done[0] = same
        return count

    cdef copy_scratch(self, Py_ssize_t count):
        """Return the first `count` ids of `scratch` as an array that later scans leave alone."""
        if self.page_used + count > self.page_view.shape[0]:
            self.start_page(max(count, SCANNER_PAGE_IDS))
        cdef Py_ssize_t first = self.page_used
        memcpy(&self.page_view[first], self.scratch.data(), ID_BYTES * count)
        self.page_used += count
        return self.page[first:self.page_used]

    cdef start_page(self, Py_ssize_t num_ids):
        """Replace the current page with an empty one."""
        self.page = np.empty(num_ids, np.uint64)
        self.page_view = self.page
        self.page_used = 0


cdef enum:
    NO_LANE = -1
    INTERNER_PAGE_IDS = 1 << 18


# A branching point in the tree, and the first id after it.
ctypedef pair[int64_t, uint64_t] BranchKey


cdef struct Lane:
    int32_t length          # in blocks
    int32_t recent_child    # the lane that the last chain branched into, which the next chain usually takes too
    uint64_t first_id
    uint64_t* ids           # NULL if the ids count up from `first_id`, as those of most traces do


cdef class Interner:
    """A radix tree that finds the prefixes which lists of block ids share.

    The blocks that a list adds to the tree form one *lane*, which branches off a parent lane at some depth. Two blocks
    are the same only if their ids and all the ids before them are, so ids need not be chained hashes.
    """

    cdef vector[Lane] lanes
    # For each lane, the lane that it branches off and the depth of its first block.
    cdef vector[int32_t] parent
    cdef vector[int32_t] start
    # The lanes, by their branching point and their first id.
    cdef map[BranchKey, int32_t] children
    # Lanes point into these arrays for their ids.
    cdef list pages
    cdef uint64_t[::1] page
    cdef Py_ssize_t page_used

    def __init__(self):
        self.pages = []
        self.page = np.empty(1, np.uint64)

    def insert_all(self, int32_t namespace, list id_lists):
        """Insert each of the arrays in turn, and return their lanes."""
        return [self.insert(namespace, ids) for ids in id_lists]

    cpdef int32_t insert(self, int32_t namespace, ids) except -2:
        """Add a prompt's ids, an array of uint64, and return the lane of its last block (-1 if empty).

        Prompts in different namespaces share no block.
        """
        # This is called for every request, and a typed memoryview would take longer to set up than the insertion.
        cdef Py_buffer buffer
        try:
            PyObject_GetBuffer(ids, &buffer, PyBUF_SIMPLE)
        except ValueError:
            # The array is not contiguous, as a cell of a DataFrame may not be.
            PyObject_GetBuffer(np.ascontiguousarray(ids), &buffer, PyBUF_SIMPLE)
        try:
            if buffer.itemsize != ID_BYTES:
                raise ValueError("ids must be an array of 64-bit integers")
            return self.add(namespace, <const uint64_t*>buffer.buf, buffer.len // ID_BYTES)
        finally:
            PyBuffer_Release(&buffer)

    cdef int32_t add(self, int32_t namespace, const uint64_t* ids, Py_ssize_t length) except -2:
        """Follow `ids` down the tree, add a lane for those that are new, and return the last lane."""
        cdef int32_t lane = NO_LANE
        cdef int32_t child, next_lane
        cdef Py_ssize_t depth = 0
        cdef BranchKey key
        while depth < length:
            child = self.lanes[lane].recent_child if lane != NO_LANE else NO_LANE
            if child == NO_LANE or self.start[child] != depth or self.lanes[child].first_id != ids[depth]:
                # A branching point is a lane and a depth. The root of each namespace gets a negative number.
                key.first = (<int64_t>lane << 32 | depth) if lane != NO_LANE else ~namespace
                key.second = ids[depth]
                # The map keeps the lane that it has for this key, and otherwise takes the next lane's number.
                next_lane = self.lanes.size()
                child = dereference(self.children.insert(pair[BranchKey, int32_t](key, next_lane)).first).second
                if child == next_lane:
                    self.add_lane(lane, depth, &ids[depth], length - depth)
                if lane != NO_LANE:
                    self.lanes[lane].recent_child = child
            lane = child
            depth += count_matching(&self.lanes[lane], &ids[depth], length - depth)
        return lane

    cdef int add_lane(self, int32_t parent, int32_t start, const uint64_t* ids, Py_ssize_t length) except -1:
        """Append a lane that holds `ids`, and that branches off `parent` at depth `start`."""
        cdef Lane lane = Lane(length, NO_LANE, ids[0], NULL)
        cdef bint counts_up = count_matching(&lane, ids, length) == length
        if not counts_up:
            if self.page_used + length > self.page.shape[0]:
                page = np.empty(max(length, INTERNER_PAGE_IDS), np.uint64)
                self.pages.append(page)
                self.page = page
                self.page_used = 0
            lane.ids = &self.page[self.page_used]
            self.page_used += length
            memcpy(lane.ids, ids, ID_BYTES * length)
        self.lanes.push_back(lane)
        self.parent.push_back(parent)
        self.start.push_back(start)
        return 0

    def ids_between(self, int32_t lane, int32_t start, int32_t stop):
        """Return the ids at the depths `start:stop` of a chain that ends on this lane, and is at least that long."""
        cdef uint64_t[::1] ids = np.empty(max(stop - start, 0), np.uint64)
        cdef int32_t depth, offset
        for depth in range(stop - 1, start - 1, -1):
            while self.start[lane] > depth:
                lane = self.parent[lane]
            offset = depth - self.start[lane]
            if self.lanes[lane].ids:
                ids[depth - start] = self.lanes[lane].ids[offset]
            else:
                ids[depth - start] = self.lanes[lane].first_id + offset
        return ids.base

    def arrays(self):
        """Return two arrays: each lane's parent lane, and the depth of its first block."""
        return np.array(self.parent, np.int32), np.array(self.start, np.int32)


cdef inline Py_ssize_t count_matching(const Lane* lane, const uint64_t* ids, Py_ssize_t length) noexcept:
    """Return how many of `ids`, from the first on, equal the ids of the lane."""
    cdef Py_ssize_t stop = min(length, lane.length)
    cdef Py_ssize_t count = 0
    if lane.ids:
        while count < stop and ids[count] == lane.ids[count]:
            count += 1
    else:
        while count < stop and ids[count] == lane.first_id + count:
            count += 1
    return count


def hash_blocks(const uint64_t[::1] tokens, Py_ssize_t block_size):
    """Return an id for each block of `block_size` tokens, including a partly filled last block."""
    cdef uint64_t[::1] ids = np.empty((tokens.shape[0] + block_size - 1) // block_size, np.uint64)
    cdef Py_ssize_t block, position
    cdef uint64_t value
    for block in range(ids.shape[0]):
        value = HASH_SEED
        for position in range(block * block_size, min((block + 1) * block_size, tokens.shape[0])):
            value = mix(value, tokens[position])
        ids[block] = value
    return ids.base
