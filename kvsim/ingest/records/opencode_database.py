"""Turns OpenCode's SQLite database into rows, with the fields that OpenCode's own JSON has."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.errors import TraceError
from kvsim.ingest.records.json_text import Record
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source, write_ahead_log

if TYPE_CHECKING:
    from sqlite3 import Connection

SQLITE_MAGIC = b"SQLite format 3\0"
# The rows of each table. A row's `data` is a JSON object, from which its ids were moved to columns of their own.
_QUERIES = {
    "session": """
        SELECT id, parent_id AS parentID, json_object('time', json_object('created', time_created)) AS data FROM session
    """,
    "message": "SELECT id, session_id AS sessionID, data FROM message",
    "part": "SELECT id, session_id AS sessionID, message_id AS messageID, data FROM part",
    # Newer versions keep messages here, and may keep an older session in both tables.
    "session_message": """
        SELECT id, session_id AS sessionID, type, data FROM session_message
        WHERE session_id NOT IN (SELECT session_id FROM message)
    """,
}


def opencode_records(source: Source, path: Path) -> Iterator[Record]:
    """Yield the sessions, messages and parts in the database at `path`, or nothing if it is not OpenCode's."""
    import sqlite3

    # Reading a database that is not open elsewhere as immutable leaves no lock files beside it.
    mode = "mode=ro" if write_ahead_log(path).exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
            database.row_factory = sqlite3.Row
            yield from enumerate(_rows(database), start=1)
    except sqlite3.Error as error:
        raise TraceError(f"{source.name}: a SQLite database that cannot be read ({error})") from None


def _rows(database: "Connection") -> Iterator[Row | RowError]:
    """Yield each row of OpenCode's tables, or the error that says what is wrong with its JSON."""
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if not {"session", "message", "part"} <= tables:
        return
    for table, query in _QUERIES.items():
        if table not in tables:
            continue
        for stored in database.execute(query):
            columns = dict(stored)
            data = columns.pop("data")
            try:
                yield Row({**Row.parse(data if isinstance(data, bytes) else str(data).encode()).fields, **columns})
            except RowError as error:
                yield error
