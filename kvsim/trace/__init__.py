"""The `Trace`, which holds a workload's requests; and arranging, storing and generating traces."""
