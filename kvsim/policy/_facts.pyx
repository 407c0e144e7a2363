"""Turns a trace's rows into the structs that a driver passes to a cache."""

cimport cython


@cython.final
cdef class RequestFacts:
    """The columns of a trace that a policy may read. `blocks` is each prompt's length in blocks."""

    def __init__(self, trace, blocks):
        self.session, self.agent, self.kind = trace.labels_by_arrival
        self.blocks = blocks
        self.input_tokens = trace.input_tokens
        self.hint = trace.hint
        self.output_tokens = trace.output_tokens
        self.stop = trace.stop
        self.tool = trace.tool
