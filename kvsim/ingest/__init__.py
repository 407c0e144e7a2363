"""Turns the files that a user names into a Trace.

A file passes through these steps:

1. `sources` walks folders and opens archives, and yields each plain file as a stream of bytes.
2. `records` splits a stream into rows: JSON objects, CSV lines or Parquet rows.
3. `detect` works out the format from the first rows.
4. A reader from `formats` turns the rows into requests.
5. `trace.combine` joins the traces of several formats into one.

`read` drives these steps, `parse_cache` saves their result for the next time, and `load` is the entry point.
"""
