"""Traces: their arrays, their readers, the generator and the public data sets."""
