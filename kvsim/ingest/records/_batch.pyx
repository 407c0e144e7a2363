"""Reads one field from each of many rows, without a Python call for every row.

No value is converted here. One that is already in its final form is taken as it is, and any other is left to the
methods of Row and Clock, which convert it or raise RowError.
"""

import numpy as np

from kvsim.ingest.records.row import Row

cdef object NDARRAY = np.ndarray
cdef object UINT64 = np.dtype(np.uint64)


def split_records(list records):
    """Return the line numbers and the rows of the records, or None unless all are rows with the same field names."""
    cdef list lines = []
    cdef list rows = []
    cdef list names = None
    cdef dict fields
    for line, row in records:
        if type(row) is not Row:
            return None
        fields = row.fields
        if names is None:
            names = list(fields)
        if len(fields) != len(names):
            return None
        for name in names:
            if name not in fields:
                return None
        lines.append(line)
        rows.append(row)
    return lines, rows


def integers(list rows, str name):
    """Return the field's values with their minimum and maximum, or None unless every value is already an int."""
    cdef list values = []
    least = None
    greatest = None
    for row in rows:
        value = (<dict?>row.fields).get(name)
        if type(value) is not int:
            return None
        if least is None or value < least:
            least = value
        if greatest is None or value > greatest:
            greatest = value
        values.append(value)
    return values, least, greatest


def counts(list rows, str name, default, most):
    """Return `row.count(name, default, most)` for each row."""
    cdef list result = []
    for row in rows:
        value = (<dict?>row.fields).get(name)
        is_final = type(value) is int and 0 <= value <= most
        result.append(value if is_final else row.count(name, default, most))
    return result


def id_lists(list rows, str name, Py_ssize_t max_ids):
    """Return each row's ids as `row.ids(name)` does, though not always contiguous. That raises past `max_ids`."""
    cdef list result = []
    for row in rows:
        value = (<dict?>row.fields).get(name)
        is_final = type(value) is NDARRAY and value.dtype is UINT64 and len(value) <= max_ids
        result.append(value if is_final else row.ids(name))
    return result
