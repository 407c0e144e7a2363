"""Finds where JSON values end, without parsing them."""


cdef class Nesting:
    """Follows brackets and strings across the pieces of one array or object."""

    cdef readonly Py_ssize_t depth, deepest
    cdef bint in_string, escaped

    def close(self, const unsigned char[::1] text, Py_ssize_t at=0):
        """The position just past the bracket that closes the value, or -1 if it goes on."""
        cdef unsigned char byte
        for at in range(at, text.shape[0]):
            byte = text[at]
            if self.in_string:
                self.in_string = self.escaped or byte != c'"'
                self.escaped = not self.escaped and byte == c"\\"
            elif byte == c'"':
                self.in_string = True
            elif byte | 32 == c"{":
                self.depth += 1
                self.deepest = max(self.deepest, self.depth)
            elif byte | 32 == c"}":
                self.depth -= 1
                if self.depth <= 0:
                    return at + 1
        return -1
