"""Reads the session logs of the pi coding agent (~/.pi/agent/sessions).

Entries form a tree by their `parentId`. In the first version of the format, each simply follows the one before. The
file of a forked session repeats its parent's entries. Besides the assistant's messages, these entries are calls too: a
compaction, a branch's summary, and a `usage` entry, such as one that keeps the provider's cache warm.
"""

from pathlib import PurePath

from kvsim.ingest.formats.arrivals import estimated_start
from kvsim.ingest.formats.calls import FIVE_MINUTES, ONE_HOUR, Call, LeftOut, first_tool_name, provider_of, stop_named
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider

# The latest call on the way to an entry, and the number of compactions on that way.
_History = tuple[Call | None, int]


class PiReader(CountedReader):
    """Follows the tree of entries, so that each call continues the one before it on its own branch."""

    name = "pi"
    usual_time_unit = "ms"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The calls by their times, model and counts, which a fork's copy has in common with the original.
        self.calls_by_key: dict[object, Call] = {}
        self.session_starts: dict[object, int] = {}
        self._begin_session("", 0)

    @staticmethod
    def recognises(row: Row) -> bool:
        is_header = row.keyword("type") == "session" and row.has("id", "timestamp", "cwd")
        return is_header or (row.keyword("type") == "message" and row.child("message").child("usage").has("cacheRead"))

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self._begin_session(PurePath(source.name).stem, 0)

    def _begin_session(self, session: str, start: int) -> None:
        """Start on the entries of another session."""
        self.session = session
        self.session_start = start
        # The history of each entry by its id, and that of the entry read last.
        self.histories: dict[str, _History] = {}
        self.latest: _History = None, 0
        # The model in use, which also writes the summaries.
        self.model = ""

    def read(self, row: Row) -> None:
        kind = row.label("type", REQUIRED).lower()
        message = row.child("message")
        if kind == "session":
            self._begin_session(row.label("id") or self.session, self.clock.read(row, "timestamp"))
        latest_call, num_compactions = self.histories.get(row.label("parentId"), self.latest)
        if kind == "message" and message.has("usage") and message.keyword("role") != "toolresult":
            latest_call = self._read_answer(row, message, latest_call, num_compactions) or latest_call
        elif kind in ("usage", "compaction", "branch_summary") and row.value("usage"):
            self._read_other_call(row, latest_call, num_compactions)
        else:
            self.row_counts["lines that are no call, skipped"] += 1
            if kind == "model_change":
                self.model = row.label("modelId")
            elif _prompt_tokens(message.child("usage")):
                self.left_out[LeftOut.SUMS] += 1
        if kind == "compaction":
            num_compactions += 1
        self.latest = latest_call, num_compactions
        if entry_id := row.label("id"):
            self.histories[entry_id] = self.latest

    def _read_answer(self, row: Row, message: Row, previous: Call | None, num_compactions: int) -> Call | None:
        """Keep and return a message's call. Return the original if it is a copy, and None if it has no prompt."""
        if not _prompt_tokens(message.child("usage")):
            self.left_out[LeftOut.FAILED if message.keyword("stopReason") == "error" else LeftOut.NO_PROMPT] += 1
            return None
        end = self.clock.read(row, "timestamp")
        arrival = self.clock.read(message, "timestamp") if message.has("timestamp") else end
        self.model = message.label("model")
        call = self._call(message, self.model, arrival, end, previous)
        call.stop = stop_named(message.keyword("stopReason"))
        call.tool = first_tool_name(message.children_or_empty("content"), "toolcall")
        call.num_compactions = num_compactions
        call.continues = previous if previous and previous.arrival <= arrival else None
        return self._keep(call)

    def _read_other_call(self, row: Row, previous: Call | None, num_compactions: int) -> None:
        """Keep a call that is no message of the conversation. Its entry says only when it ended."""
        usage = row.child("usage")
        if not _prompt_tokens(usage):
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        end = self.clock.read(row, "timestamp")
        previous_end = previous.arrival + previous.duration if previous else 0
        arrival = estimated_start(end, usage.count("output", 0), not_before=previous_end)
        if row.keyword("kind") == "cache_warm" and previous:
            # It sends the previous request again. Its entry may give that request's model under another name.
            call = self._call(row, str(previous.model), arrival, end, previous)
            call.continues = previous
            call.num_compactions = num_compactions
        else:
            # A summary is written under a system prompt of its own, so it does not extend the conversation.
            call = self._call(row, row.label("model") or self.model, arrival, end, previous=None)
            call.agent = row.keyword("type"), end
        self._keep(call)

    def _call(self, holder: Row, model: str, arrival: int, end: int, previous: Call | None) -> Call:
        """Return the call whose `usage` is in a message or an entry. `previous` is the call that it extends."""
        usage = holder.child("usage")
        provider = provider_of(model)
        if not provider and holder.keyword("provider") == "anthropic":
            provider = Provider.ANTHROPIC
        cache_write = usage.count("cacheWrite", 0)
        call = Call(
            place=self.place,
            arrival=arrival,
            duration=max(end - arrival, 0),
            input_tokens=_prompt_tokens(usage),
            output_tokens=usage.count("output", 0),
            session=self.session,
            model=model,
            provider=provider,
            reported_hit_tokens=usage.count("cacheRead", 0),
            # pi also logs 0 for a provider that does not count cache writes.
            written_tokens=cache_write if cache_write or provider == Provider.ANTHROPIC else UNKNOWN,
        )
        if written_for_hour := usage.count("cacheWrite1h", 0):
            call.lifetime = ONE_HOUR
            call.written_5m_tokens = max(cache_write - written_for_hour, 0)
        elif cache_write and (usage.has("cacheWrite1h") or (previous and previous.lifetime)):
            # Older versions do not say how long a write lasts, so only here is it known to be the shorter time.
            call.lifetime = FIVE_MINUTES
        elif previous and previous.model == model:
            call.lifetime = previous.lifetime
        return call

    def _keep(self, call: Call) -> Call:
        """Keep a call and return it, or return the original if it is a copy."""
        self.session_starts[self.session] = self.session_start
        key = call.arrival, call.duration, call.model, call.input_tokens, call.output_tokens
        original = self.calls_by_key.setdefault(key, call)
        if original is not call:
            self.row_counts["calls that a fork or a copy repeats, merged"] += 1
            # The call belongs to the older of the two sessions, whichever file was read first.
            if self.session_start < self.session_starts[original.session]:
                original.session = self.session
        return original

    def complete(self) -> None:
        self.calls = list(self.calls_by_key.values())
        super().complete()


def _prompt_tokens(usage: Row) -> int:
    """Return the length of a call's prompt. pi's `input` leaves out what the cache read or wrote."""
    return sum(usage.count(name, 0) for name in ("input", "cacheRead", "cacheWrite"))
