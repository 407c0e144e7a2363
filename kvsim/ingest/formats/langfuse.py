"""Reads Langfuse's observations, from its exports or its API.

Only an observation of the type `generation` is a call. Here "trace" has Langfuse's meaning: a tree of observations.
"""

import re

from kvsim.ingest.formats.billing_terms import read_billing_terms
from kvsim.ingest.formats.calls import FIVE_MINUTES, ONE_HOUR, Call, LeftOut, generates_no_text, provider_of
from kvsim.ingest.formats.chat import render_chat
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import REQUIRED, Row, decoded, is_empty, plain_key
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN

_TYPES = ("generation", "span", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail")
# Clients choose their own names for the counts in `usage_details`. These patterns match their plain keys.
_TOKEN_COUNT = re.compile("put|cache", re.I)
_CACHE_READ = re.compile("cacheread|(?<!un)cached")
_CACHE_WRITE = re.compile("cache(creation|write)")


def _is_observation(row: Row) -> bool:
    """Return whether a row is an observation of any type."""
    return row.keyword("type") in _TYPES and row.has("id", "trace_id", "start_time")


def _is_trace(row: Row) -> bool:
    """Return whether a row is a Langfuse trace. The older export has the session ids only in a file of these."""
    return row.has("id", "project_id", "timestamp", "tags") and not row.has("trace_id")


def _entries(row: Row) -> list[Row]:
    """Return a row, and all the traces and observations that an API response may have nested in it."""
    return [row, row.child("trace"), *row.children_or_empty("data"), *row.children_or_empty("observations")]


class LangfuseReader(PromptReader):
    """Collects the generations, and gives each the session of its Langfuse trace at the end."""

    name = "langfuse"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The call and the parent's id for each generation, by its trace's id and its own.
        self.generations: dict[tuple[str, str], tuple[Call, str]] = {}
        # The session of each trace.
        self.session_of: dict[str, str] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return _is_trace(row) or any(map(_is_observation, _entries(row)))

    def read(self, row: Row) -> None:
        for entry in _entries(row):
            trace = entry.label("trace_id") or entry.label("id")
            if session := entry.label("session_id"):
                self.session_of[trace] = session
            if entry.keyword("type") == "generation":
                self._read_generation(entry, trace)
            elif entry.keyword("type") == "embedding":
                self.left_out[LeftOut.NO_GENERATION] += 1
            elif trace:
                self.row_counts["entries that are no call, skipped"] += 1

    def _read_generation(self, row: Row, trace: str) -> None:
        """Keep a generation as a call, unless it failed or has no prompt."""
        key = trace, row.label("id", REQUIRED)
        model = row.label("provided_model_name") or row.label("model")
        arrival = self.clock.read(row, "start_time")
        call = Call(place=self.place, arrival=arrival, model=model, provider=provider_of(model))
        if not is_empty(row.value("end_time")):
            call.duration = max(self.clock.read(row, "end_time") - call.arrival, 0)
        if not is_empty(row.value("completion_start_time")):
            call.ttft = self.clock.read(row, "completion_start_time") - call.arrival
        _read_counts(call, row)
        read_billing_terms(call, [row.child("model_parameters")])
        if not is_empty(prompt := decoded(row.value("input"))):
            body = prompt if isinstance(prompt, dict) and "messages" in prompt else {"messages": prompt}
            text = render_chat(body.get("tools"), body.get("system"), body["messages"])
            call.prompt = self.logged_prompt(model, self.tokens_of(text))
            if isinstance(output := decoded(row.value("output")), str | dict):
                call.answers = self.answers_in_message(call.prompt, output)
        if generates_no_text(model):
            self.left_out[LeftOut.NO_GENERATION] += 1
        elif row.keyword("level") == "error" and not call.output_tokens:
            self.left_out[LeftOut.FAILED] += 1
        elif call.input_tokens == UNKNOWN and call.prompt is None:
            self.left_out[LeftOut.NO_PROMPT] += 1
        else:
            # A later export repeats an observation that has changed since.
            if earlier := self.generations.get(key):
                self.left_out[LeftOut.REPEATED] += 1
            if not earlier or call.output_tokens >= earlier[0].output_tokens:
                self.generations[key] = call, row.label("parent_observation_id")

    def complete(self) -> None:
        wrappers = self._wrappers()
        for (trace, observation), (call, _) in self.generations.items():
            if (trace, observation) in wrappers:
                self.row_counts["generations that repeat the one inside them, merged"] += 1
            else:
                call.session = self.session_of.get(trace, f"trace {trace}")
                self.calls.append(call)
        self.check_has_prefix_information("Give the traces a session id")
        super().complete()

    def _wrappers(self) -> set[tuple[str, str]]:
        """Return the keys of the generations in which a framework reports the same call as the client inside it."""
        wrappers = set()
        for (trace, _), (call, parent) in self.generations.items():
            if (trace, parent) in self.generations:
                outer_call, _ = self.generations[trace, parent]
                if outer_call.input_tokens in (call.input_tokens, UNKNOWN):
                    wrappers.add((trace, parent))
        return wrappers


def _read_counts(call: Call, row: Row) -> None:
    """Set the call's token counts from a generation's usage, in Langfuse's own form or in a provider's."""
    usage = row.child("usage_details")
    if not usage.fields:
        usage = row.child("usage")
    if not usage.has("input"):
        read_usage(call, [usage, row])
        return
    counts = {plain_key(name): usage.count(name, 0) for name in usage.fields if _TOKEN_COUNT.search(name)}
    counts = {name: count for name, count in counts.items() if not name.endswith("cost")}
    inputs = {name: count for name, count in counts.items() if "output" not in name}
    writes = {name: count for name, count in inputs.items() if _CACHE_WRITE.search(name)}
    call.reported_hit_tokens = sum(count for name, count in inputs.items() if _CACHE_READ.search(name))
    call.written_tokens = sum(writes.values()) if writes else UNKNOWN

    # The counts should not overlap, but some clients include the cached tokens in `input`. The total shows that.
    total_omits_details = usage.count("total", 0) == counts["input"] + counts.get("output", 0)
    if total_omits_details and call.reported_hit_tokens <= counts["input"]:
        call.input_tokens = counts["input"] or UNKNOWN
        call.output_tokens = counts.get("output", 0)
    else:
        call.input_tokens = sum(inputs.values()) or UNKNOWN
        call.output_tokens = sum(count for name, count in counts.items() if "output" in name)

    if written_for_hour := sum(count for name, count in writes.items() if "1h" in name):
        call.lifetime = ONE_HOUR
        call.written_5m_tokens = call.written_tokens - written_for_hour
    elif any(count for name, count in writes.items() if "5m" in name):
        call.lifetime = FIVE_MINUTES
