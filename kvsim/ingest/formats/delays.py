"""Times AIPerf's requests, which may give a `delay` after the previous turn in place of a timestamp."""

from kvsim.ingest.formats.calls import Call
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import Row, RowError
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN

NOTE = "A delay counts from the end of the previous turn, at 25 ms an output token."


class Delays:
    """Tracks when each session's latest turn ends, so that the next turn's delay can be made an arrival time."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        # A row without a session follows the row before it. That row's end is kept under None.
        self.latest_end: dict[object, int] = {}
        # Whether any arrival was worked out from a delay.
        self.used = False

    def arrival_of(self, session: object, row: Row, timestamp: int | None) -> int:
        """Return when a row's request arrives: at its timestamp if it has one, and else after its delay."""
        reader = self.reader
        if timestamp is not None:
            if reader.own_clock:
                raise RowError("it has a timestamp, but an earlier session has none, so they share no clock")
            return timestamp
        if session is None and row.value("delay") is None:
            raise RowError("timestamp is missing")
        delay = duration_of(row, "delay", reader.options.time_unit or "ms", 0)
        previous_end = self.latest_end.get(session)
        if previous_end is None:
            if reader.clock.has_read:
                raise RowError("timestamp is missing, and no earlier turn of its session gives its delay a start")
            previous_end = 0
            if session is not None:
                reader.own_clock = True
        if not self.used:
            reader.notes.append(NOTE)
            self.used = True
        return previous_end + delay

    def note_end(self, call: Call) -> None:
        """Remember when a call ends, for the delay of the turn after it."""
        duration = call.output_tokens * TIME_PER_OUTPUT_TOKEN if call.duration == UNKNOWN else call.duration
        self.latest_end[call.session] = self.latest_end[None] = call.arrival + duration
