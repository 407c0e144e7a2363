"""The loops over the cells of delimited text, which find the few rows and columns that need a closer look."""

import csv

from kvsim.ingest.records.row import Row


class BrokenRow(Exception):
    """The quotes of the row that starts on `line` are broken."""

    def __init__(self, line):
        self.line = line


def read_rows(reader, list lines, list rows, Py_ssize_t last_line):
    """Append a csv reader's rows that are not blank to `rows`, and the lines on which they start to `lines`.

    Stop once the line `last_line` has been read, and return True; or return False at the end of the file.
    """
    cdef Py_ssize_t num_lines_read = reader.line_num
    cdef list cells
    cdef str cell
    try:
        for cells in reader:
            for cell in cells:
                if cell and not cell.isspace():
                    lines.append(num_lines_read + 1)
                    rows.append(cells)
                    break
            num_lines_read = reader.line_num
            if num_lines_read >= last_line:
                return True
    except csv.Error as error:
        raise BrokenRow(num_lines_read + 1) from error
    return False


def odd_rows(list rows, Py_ssize_t width, set odd_starts):
    """Return the indexes of the rows that have another number of cells than `width`, or start with an odd word."""
    cdef list indexes = []
    cdef list cells
    cdef str first
    cdef Py_ssize_t index
    for index in range(len(rows)):
        cells = rows[index]
        if len(cells) != width:
            indexes.append(index)
            continue
        first = cells[0]
        if not (first and "0" <= first[0] <= "9") and first.strip().lower() in odd_starts:
            indexes.append(index)
    return indexes


def rows_with_marks(list rows, Py_ssize_t column, bint allows_a_dot):
    """Return the indexes of the rows whose cell in a column may be a number that Python would not read as it stands.

    Any other cell is digits, perhaps with one decimal dot; or it has a character that no number has.
    """
    cdef list indexes = []
    cdef Py_ssize_t index
    for index in range(len(rows)):
        if has_marks((<list>rows[index])[column], allows_a_dot):
            indexes.append(index)
    return indexes


cdef bint has_marks(str cell, bint allows_a_dot) except -1:
    cdef Py_ssize_t num_dots = 0
    cdef bint has_other_mark = False
    cdef Py_UCS4 character
    for character in cell:
        if character == ".":
            num_dots += 1
        elif character == ":" or "a" <= character <= "z":
            return False
        elif not "0" <= character <= "9":
            has_other_mark = True
    return has_other_mark or num_dots > allows_a_dot


def records(list names, list lines, list rows):
    """Return each line's number with a Row of its cells. A row may lack cells at its end, or have more."""
    cdef list result = []
    cdef list cells
    cdef Py_ssize_t index, column
    for index in range(len(rows)):
        cells = rows[index]
        fields = {names[column]: cells[column] for column in range(min(len(names), len(cells)))}
        result.append((lines[index], Row(fields)))
    return result
