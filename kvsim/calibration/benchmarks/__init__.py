"""Calibrating from benchmarks, of which only the load and the mean times are known."""
