"""Reads TraceLab's data set. Each row is one call, with token counts and a list of timed events."""

from kvsim.ingest.formats.calls import Call, LeftOut, provider_of
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.records.row import REQUIRED, Row, RowError
from kvsim.trace.trace import UNKNOWN, Stop

_INPUT_EVENTS = ("user_message", "tool_result")


class TraceLabReader(CountedReader):
    """Takes a call to last from the last input before its first output, until its last output."""

    name = "tracelab"

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("input_tokens_total", "timing_events")

    def read(self, row: Row) -> None:
        events = [
            (self.clock.read(event, "timestamp"), event.label("event_type").lower())
            for event in row.children("timing_events")
            if event.value("timestamp") is not None
        ]
        if not events:
            raise RowError("timing_events has no timestamp")
        output_times = [time for time, kind in events if kind not in _INPUT_EVENTS]
        input_times = [
            time for time, kind in events if kind in _INPUT_EVENTS and (not output_times or time <= min(output_times))
        ]
        arrival = max(input_times) if input_times else min(output_times)
        model = row.label("model")
        session = row.label("session_id", REQUIRED)
        tools = [event for event in row.children("timing_events") if event.keyword("event_type") == "tool_call"]
        call = Call(
            place=self.place,
            arrival=arrival,
            duration=max(output_times) - arrival if output_times else UNKNOWN,
            input_tokens=row.count("input_tokens_total"),
            output_tokens=row.count("output_tokens", 0),
            session=session,
            model=model,
            provider=provider_of(model),
            stop=Stop.TOOL_USE if tools else Stop.END_TURN,
            tool=tools[0].label("tool_name") if tools else None,
            reported_hit_tokens=row.count("prefix_tokens", UNKNOWN),
            written_tokens=row.count("claude_cache_creation_input_tokens", UNKNOWN),
        )
        if not call.input_tokens:
            self.left_out[LeftOut.NO_PROMPT] += 1
        elif not self.is_repeat((session, arrival, call.input_tokens), row.label("round_id")):
            self.calls.append(call)
