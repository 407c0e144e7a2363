"""A provider's `usage` object, in OpenAI's and Anthropic's spellings."""

from collections.abc import Sequence

from kvsim.ingest.formats.calls import Call
from kvsim.ingest.records.row import Row
from kvsim.trace.trace import UNKNOWN

_WRITTEN = ("cache_creation_input_tokens", "cache_write_tokens", "cache_write_input_tokens", "cache_creation_tokens")
_LIFETIMES = {"ephemeral_1h_input_tokens": 3600, "ephemeral_5m_input_tokens": 300}


def first_count(rows: Sequence[Row], *names: str) -> int:
    counts = (row.count(name, UNKNOWN) for row in rows for name in names)
    return next((count for count in counts if count != UNKNOWN), UNKNOWN)


def read_usage(call: Call, usages: Sequence[Row]) -> None:
    """Fill the call's counts from the first of `usages` that has each. A prompt of 0 tokens is UNKNOWN."""
    details = [each.child(f"{side}_tokens_details") for each in usages for side in ("prompt", "input")]
    read = first_count(usages, "cache_read_input_tokens")
    # Anthropic's input_tokens leave out what its cache read or wrote. OpenAI's count everything.
    uncached = first_count(usages, "input_tokens")
    cached = max(read, 0) + max(first_count(usages, "cache_creation_input_tokens"), 0)
    whole = max(first_count(usages, "prompt_tokens"), 0) or (uncached + cached if uncached != UNKNOWN else 0)
    call.input_tokens = whole or UNKNOWN
    call.output_tokens = call.output_tokens or max(first_count(usages, "completion_tokens", "output_tokens"), 0)
    if call.reported == UNKNOWN:
        others = first_count([*usages, *details], "cached_tokens", "prompt_cache_hit_tokens")
        call.reported = max(read, others)
    writes = [each.child("cache_creation") for each in usages]
    call.lifetime = next((seconds for name, seconds in _LIFETIMES.items() if first_count(writes, name) > 0), 0)
    call.written = max(call.written, first_count([*usages, *details], *_WRITTEN))
    call.written_5m = max(first_count(writes, "ephemeral_5m_input_tokens"), 0) if call.lifetime > 300 else 0
