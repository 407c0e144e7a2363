"""Reads the `profile_export.jsonl` that AIPerf writes, in which each line is what it measured of one request.

The lines have token counts and no prompts. Each play of a conversation is a session, since AIPerf may play one
several times, and the conversations that it spawns are its subagents.
"""

from kvsim.ingest.formats.calls import Call, LeftOut
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.usage import fill_in_omitted_hits
from kvsim.ingest.records.clock import MICROSECONDS_IN, duration_of
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN


class AIPerfRecordsReader(CountedReader):
    """Makes a call of each line that has an answer."""

    name = "aiperf-records"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The name of the conversation that each session plays, by the session's id.
        self.session_names: dict[object, str] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("metrics") and row.child("metadata").has("request_start_ns")

    def read(self, row: Row) -> None:
        metadata = row.child("metadata")
        metrics = row.child("metrics")
        if row.child("error").fields or metadata.keyword("was_cancelled") == "true":
            self.left_out[LeftOut.FAILED] += 1
            return
        conversation = metadata.label("conversation_id")
        play = metadata.label("x_correlation_id") or conversation or None
        session = metadata.label("root_correlation_id") or metadata.label("parent_correlation_id") or play
        call = Call(
            place=self.place,
            arrival=self.clock.read(metadata, "request_start_ns", "ns"),
            duration=_microseconds(metrics, "request_latency"),
            ttft=_microseconds(metrics, "time_to_first_token"),
            input_tokens=_tokens(metrics, "usage_prompt_tokens", "input_sequence_length"),
            output_tokens=max(_tokens(metrics, "usage_completion_tokens", "output_sequence_length"), 0),
            reported_hit_tokens=_tokens(metrics, "usage_prompt_cache_read_tokens"),
            session=session,
            agent=None if play == session else play,
        )
        if call.input_tokens == UNKNOWN:
            raise RowError("metrics has neither usage_prompt_tokens nor input_sequence_length")
        if self.is_repeat((call.arrival, play), metadata.label("x_request_id")):
            return
        if call.agent is None and conversation:
            self.session_names[session] = conversation
        if metadata.keyword("benchmark_phase") == "warmup":
            self.row_counts["requests of the warm-up, kept"] += 1
        self.calls.append(call)

    def complete(self) -> None:
        for call in self.calls:
            if call.session in self.session_names:
                call.session = call.session, self.session_names[call.session]
        fill_in_omitted_hits(self.calls)
        if self.calls and all(call.reported_hit_tokens == UNKNOWN for call in self.calls):
            self.caveats.append(
                "The records have no cache hits. Give AIPerf --use-server-token-count, and start vLLM with "
                "--enable-prompt-tokens-details or SGLang with --enable-cache-report."
            )
        super().complete()


def _tokens(metrics: Row, *names: str) -> int:
    """Return the first of these metrics that the record has, or UNKNOWN."""
    counts = (metrics.child(name).count("value", UNKNOWN) for name in names)
    return next((count for count in counts if count != UNKNOWN), UNKNOWN)


def _microseconds(metrics: Row, name: str) -> int:
    """Return a metric that is a time, or UNKNOWN."""
    metric = metrics.child(name)
    if not metric.has("value"):
        return UNKNOWN
    unit = metric.keyword("unit").replace("sec", "s")
    if unit not in MICROSECONDS_IN:
        raise RowError(f"the unit of {name} must be ns, us, ms or sec")
    return duration_of(metric, "value", unit, UNKNOWN)
