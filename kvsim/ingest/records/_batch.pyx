"""Reads one field from each of many rows, without a Python call for every row.

Only a plain value is converted here, such as the digits "1024". Any other is left to the methods of Row and Clock,
which convert it or raise RowError.
"""

import msgspec
import numpy as np

from kvsim.ingest.records.row import Row

cdef object NDARRAY = np.ndarray
cdef object UINT64 = np.dtype(np.uint64)
cdef object RAW = msgspec.Raw
cdef object decode_json = msgspec.json.Decoder().decode
cdef object NOT_READ = object()

cdef enum:
    # Longer text is no plain number, and is too rarely repeated to be worth looking up.
    MAX_DIGITS = 19
    MAX_CELL_LENGTH = 256


def group_records(list records):
    """Return the line numbers and the rows of each set of rows with the same field names, or None on an error."""
    cdef dict groups = {}
    cdef list lines = None
    cdef list rows = None
    cdef tuple names = None
    for line, row in records:
        if type(row) is not Row:
            return None
        if names is None or not has_names(row.fields, names):
            names = tuple(row.fields)
            lines, rows = groups.setdefault(names, ([], []))
        lines.append(line)
        rows.append(row)
    return list(groups.values())


cdef inline bint has_names(dict fields, tuple names) except -1:
    """Return whether the fields have just these names."""
    if len(fields) != len(names):
        return False
    for name in names:
        if name not in fields:
            return False
    return True


cdef inline object cell_of(row, str name):
    """Return a row's field, decoded if it is short and valid JSON. Return None if the name does not match exactly."""
    value = (<dict?>row.fields).get(name)
    if type(value) is RAW and len(value) <= MAX_CELL_LENGTH:
        try:
            return decode_json(value)
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    return value


cdef inline object plain_number(value):
    """Return the number that a value is, or that it spells with only digits and at most one dot. Else return None."""
    if type(value) is int:
        return value if 0 <= value < 1e19 else None
    if type(value) is float:
        return value if 0 <= <double>value < 1e19 else None
    if type(value) is not str or not 0 < len(<str>value) <= MAX_DIGITS:
        return None
    cdef Py_UCS4 character
    cdef unsigned long long integer = 0
    cdef Py_ssize_t num_dots = 0
    for character in <str>value:
        if character == ".":
            num_dots += 1
        elif "0" <= character <= "9":
            integer = 10 * integer + (<int>character - ord("0"))
        else:
            return None
    if num_dots == 0:
        return integer
    return float(value) if num_dots == 1 and len(<str>value) > 1 else None


def numbers(list rows, str name):
    """Return the field's values, or None unless every one is a plain number from 0 up."""
    cdef list values = []
    for row in rows:
        value = plain_number(cell_of(row, name))
        if value is None:
            return None
        values.append(value)
    return values


def texts(list rows, str name):
    """Return the field's values, or None unless every one is short text."""
    cdef list values = []
    for row in rows:
        value = cell_of(row, name)
        if type(value) is not str or len(<str>value) > MAX_CELL_LENGTH:
            return None
        values.append(value)
    return values


def counts(list rows, str name, default, most):
    """Return `row.count(name, default, most)` for each row."""
    cdef list result = []
    for row in rows:
        value = plain_number(cell_of(row, name))
        result.append(value if type(value) is int and value <= most else row.count(name, default, most))
    return result


def labels(list rows, str name):
    """Return `row.label(name, None)` for each row."""
    cdef list result = []
    for row in rows:
        value = cell_of(row, name)
        result.append(value if type(value) is str and is_plain_id(value) else row.label(name, None))
    return result


cdef inline bint is_plain_id(str text) except -1:
    """Return whether text has a digit, which no spelling of an empty cell has, and no space or plus sign."""
    cdef bint has_digit = False
    cdef Py_UCS4 character
    for character in text:
        if character == "+" or character.isspace():
            return False
        has_digit = has_digit or "0" <= character <= "9"
    return has_digit


def per_cell(list rows, str name, read):
    """Return `read(row, name)` for each row. It is called only once for all the rows that have the same text there."""
    cdef dict results = {}
    cdef list result = []
    for row in rows:
        cell = cell_of(row, name)
        if type(cell) is not str and type(cell) is not int:
            result.append(read(row, name))
            continue
        value = results.get(cell, NOT_READ)
        if value is NOT_READ:
            value = read(row, name)
            results[cell] = value
        result.append(value)
    return result


def id_lists(list rows, str name, Py_ssize_t max_ids):
    """Return each row's ids as `row.ids(name)` does, though not always contiguous. That raises past `max_ids`."""
    cdef list result = []
    for row in rows:
        value = (<dict?>row.fields).get(name)
        is_final = type(value) is NDARRAY and value.dtype is UINT64 and len(value) <= max_ids
        result.append(value if is_final else row.ids(name))
    return result
