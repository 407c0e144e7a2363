"""Turns a trace's rows into the structs that a driver passes to a cache."""

cimport cython

import numpy as np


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

    def withhold(self, signals):
        """Make it seem as if the trace had none of these signals."""
        if "stop" in signals:
            self.stop = np.zeros_like(self.stop)
        if "tool" in signals:
            self.tool = np.zeros_like(self.tool)
        if "kind" in signals:
            self.kind = np.zeros_like(self.kind)
        if "hint" in signals:
            self.hint = np.full_like(self.hint, np.nan)
