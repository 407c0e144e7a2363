"""Follows the brackets of JSON text without parsing it, to find where a value ends and how deeply it nests."""

from libc.string cimport memchr


def may_nest_past(const unsigned char[::1] text, Py_ssize_t limit):
    """Return whether the text has more than `limit` opening brackets.

    Most records have few, so this quick count spares them the exact check that `Nesting` makes.
    """
    cdef const unsigned char* end = &text[0] + text.shape[0]
    cdef const unsigned char* at
    cdef unsigned char bracket
    cdef Py_ssize_t count = 0
    for bracket in b"[{":
        at = <const unsigned char*>memchr(&text[0], bracket, text.shape[0])
        while at and count <= limit:
            count += 1
            at = <const unsigned char*>memchr(at + 1, bracket, end - at - 1)
    return count > limit


cdef class Nesting:
    """Tracks the brackets and strings of one array or object, whose text may arrive in several pieces."""

    # How many brackets are open now, and the most that have been open at once.
    cdef readonly Py_ssize_t depth, deepest
    cdef bint in_string
    # Whether the last byte was a backslash that escapes the next.
    cdef bint escaped

    def find_end(self, const unsigned char[::1] text, Py_ssize_t at=0):
        """Read on from `at`. Return the position after the value's closing bracket, or -1 if the text ends first."""
        cdef unsigned char byte
        cdef Py_ssize_t end = text.shape[0]
        while at < end:
            if not self.escaped:
                # Digits and commas are most of a trace, and no quote or bracket lies in this range of bytes.
                while at < end - 1 and c"," <= text[at] <= c":":
                    at += 1
            byte = text[at]
            at += 1
            if self.in_string:
                self.in_string = self.escaped or byte != c'"'
                self.escaped = not self.escaped and byte == c"\\"
            elif byte == c'"':
                self.in_string = True
            elif byte == c"{" or byte == c"[":
                self.depth += 1
                self.deepest = max(self.deepest, self.depth)
            elif byte == c"}" or byte == c"]":
                self.depth -= 1
                if self.depth <= 0:
                    return at
        return -1
