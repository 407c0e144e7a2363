"""Langfuse's observations, from its exports or its API. Only a generation is a call."""

import re

from kvsim.ingest.formats.calls import Call, LeftOut, generates_no_text, provider_of
from kvsim.ingest.formats.chat import render_chat
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import REQUIRED, Row, decoded, is_empty, plain_key
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN

_TYPES = ("generation", "span", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail")
_WRITTEN = re.compile("cache(creation|write)")


def _is_observation(row: Row) -> bool:
    return row.word("type") in _TYPES and row.has("id", "trace_id", "start_time")


def _is_trace(row: Row) -> bool:
    """The older export keeps sessions apart from the observations, in a file of traces."""
    return row.has("id", "project_id", "timestamp", "tags") and not row.has("trace_id")


def _entries(row: Row) -> list[Row]:
    return [row, row.child("trace"), *row.items("data"), *row.items("observations")]


class LangfuseReader(PromptReader):
    name = "langfuse"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # By trace and id, each with the id of its parent.
        self.generations: dict[tuple[str, str], tuple[Call, str]] = {}
        self.session_of: dict[str, str] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return _is_trace(row) or any(map(_is_observation, _entries(row)))

    def read(self, row: Row) -> None:
        for entry in _entries(row):
            trace = entry.label("trace_id") or entry.label("id")
            if session := entry.label("session_id"):
                self.session_of[trace] = session
            if entry.word("type") == "generation":
                self._read_generation(entry, trace)
            elif entry.word("type") == "embedding":
                self.left_out[LeftOut.NO_GENERATION] += 1
            elif trace:
                self.rows["entries that are no call, skipped"] += 1

    def _read_generation(self, row: Row, trace: str) -> None:
        key, model = (trace, row.label("id", REQUIRED)), row.label("provided_model_name") or row.label("model")
        call = Call(self.place, self.clock.read(row, "start_time"), UNKNOWN, 0, model=model)
        call.provider = provider_of(model)
        if not is_empty(row.value("end_time")):
            call.duration = max(self.clock.read(row, "end_time") - call.arrival, 0)
        _read_counts(call, row)
        if not is_empty(given := decoded(row.value("input"))):
            body = given if isinstance(given, dict) and "messages" in given else {"messages": given}
            text = render_chat(body.get("tools"), body.get("system"), body["messages"])
            call.prompt = self.logged_prompt(model, self.tokens_of(text))
        if generates_no_text(model):
            self.left_out[LeftOut.NO_GENERATION] += 1
        elif row.word("level") == "error" and not call.output_tokens:
            self.left_out[LeftOut.FAILED] += 1
        elif call.input_tokens == UNKNOWN and call.prompt is None:
            self.left_out[LeftOut.NO_PROMPT] += 1
        else:
            # A later export repeats an observation that has changed since.
            if known := self.generations.get(key):
                self.left_out[LeftOut.REPEATED] += 1
            if not known or call.output_tokens >= known[0].output_tokens:
                self.generations[key] = call, row.label("parent_observation_id")

    def complete(self) -> None:
        # A framework's generation reports the same call as the client's inside it.
        outer = {
            (trace, parent)
            for (trace, _), (call, parent) in self.generations.items()
            if (around := self.generations.get((trace, parent)))
            and around[0].input_tokens in (call.input_tokens, UNKNOWN)
        }
        for key, (call, _) in self.generations.items():
            if key in outer:
                self.rows["generations that repeat the one inside them, merged"] += 1
            else:
                call.session = self.session_of.get(key[0], f"trace {key[0]}")
                self.calls.append(call)
        self.check_prefixes_show("Give the traces a session id")
        super().complete()


def _read_counts(call: Call, row: Row) -> None:
    usage = next((each for each in map(row.child, ("usage_details", "usage")) if each.fields), Row({}))
    if not usage.has("input"):
        read_usage(call, [usage, row])
        return
    counts = {plain_key(name): usage.count(name, 0) for name in usage.fields if re.search("(?i)put|cache", name)}
    counts = {name: count for name, count in counts.items() if not name.endswith("cost")}
    call.output_tokens = sum(count for name, count in counts.items() if "output" in name)
    inputs = {name: count for name, count in counts.items() if "output" not in name}
    writes = {name: count for name, count in inputs.items() if _WRITTEN.search(name)}
    reads = [count for name, count in inputs.items() if re.search("cacheread|(?<!un)cached", name)]
    # Its parts should not overlap. The total shows where a client counted cached tokens in `input` too.
    overlaps = usage.count("total", 0) == counts["input"] + counts.get("output", 0) and sum(reads) <= counts["input"]
    call.input_tokens = (counts["input"] if overlaps else sum(inputs.values())) or UNKNOWN
    call.output_tokens = counts.get("output", 0) if overlaps else call.output_tokens
    call.reported, call.written = sum(reads), sum(writes.values()) if writes else UNKNOWN
    if for_an_hour := sum(count for name, count in writes.items() if "1h" in name):
        call.lifetime, call.written_5m = 3600, call.written - for_an_hour
    elif any(count for name, count in writes.items() if "5m" in name):
        call.lifetime = 300
