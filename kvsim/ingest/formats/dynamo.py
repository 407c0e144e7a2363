"""Reads NVIDIA Dynamo's request trace (DYN_REQUEST_TRACE), in which each `request_end` event is one request."""

from collections.abc import Hashable

from kvsim.ingest.formats.calls import LeftOut, cache_key, has_failed, stop_named
from kvsim.ingest.formats.reader import Reader, find_roots
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import REQUIRED, Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN


def _event(row: Row) -> Row:
    """Return the event in a line, which is either the line itself or is nested under `event`."""
    return row if row.has("event_type") else row.child("event")


class DynamoReader(Reader):
    """Adds each request as it is read. At the end, a session that has a parent becomes its subagent."""

    name = "dynamo"
    usual_time_unit = "ms"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.parents: dict[Hashable, Hashable] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        event = _event(row)
        return event.label("schema").startswith("dynamo.") or event.child("request").has("request_received_ms")

    def read(self, row: Row) -> None:
        event = _event(row)
        if event.label("event_type", REQUIRED).lower() != "request_end":
            self.row_counts["events that end no request, skipped"] += 1
            return
        request = event.child("request")
        context = event.child("agent_context")
        replay = request.child("replay")
        finish = request.child("finish_reason_metadata")
        if has_failed(request) or (
            finish.keyword("finish_reason") == "error" and not request.count("output_tokens", 0)
        ):
            self.left_out[LeftOut.FAILED] += 1
            return
        if not replay.has("input_sequence_hashes"):
            raise RowError("request.replay has no input_sequence_hashes, so its prefix is unknown")
        self.declare_block_size(replay.count("trace_block_size"))
        session = context.label("session_id", None)
        parent = context.label("parent_session_id", None)
        arrival = self.clock.read(request, "request_received_ms")
        chain = self.chain_of(cache_key(request.label("model"), request), replay.ids("input_sequence_hashes"))
        input_tokens = replay.count("input_length") if replay.has("input_length") else request.count("input_tokens")
        output_tokens = request.count("output_tokens", 0)
        reported = request.count("cached_tokens", UNKNOWN)
        duration = duration_of(request, "total_time_ms", "ms", UNKNOWN)
        ttft = duration_of(request, "ttft_ms", "ms", UNKNOWN)
        if self.is_repeat((arrival, chain, duration), request.label("request_id")):
            return
        self.builder.add(
            arrival,
            chain,
            input_tokens,
            output_tokens,
            duration=duration,
            ttft=ttft,
            session=session,
            kind=parent is not None,
            stop=stop_named(finish.keyword("finish_reason")),
            reported_hit_tokens=reported,
            tool=next((tool.label("name") for tool in finish.children_or_empty("tool_calls")), None),
        )
        if session and parent:
            self.parents[session] = parent

    def complete(self) -> None:
        self.builder.join_sessions(find_roots(self.parents), as_subagents=True)
        self.notes.append("Dynamo's own hit count includes reused answers, and so by default does a replay.")
