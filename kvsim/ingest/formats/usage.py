"""Reads the token counts in a provider's `usage` object, in OpenAI's or Anthropic's spelling."""

from collections.abc import Iterable, Sequence

from kvsim.ingest.formats.calls import FIVE_MINUTES, ONE_HOUR, Call
from kvsim.ingest.records.row import Row
from kvsim.trace.trace import UNKNOWN, Provider

_WRITE_NAMES = (
    "cache_creation_input_tokens",
    "cache_write_tokens",
    "cache_write_input_tokens",
    "cache_creation_tokens",
)

# An input count this little above the cached tokens looks like a whole prompt of which nearly all was cached.
_NEARLY_ALL_CACHED = 1.1
# It takes more than this many such calls to outweigh one whose cached tokens exceed its input count.
_SIGNS_PER_PROOF = 10


def first_count(rows: Sequence[Row], *names: str) -> int:
    """Return the first count that any of the rows has under any of the names, or UNKNOWN."""
    counts = (row.count(name, UNKNOWN) for row in rows for name in names)
    return next((count for count in counts if count != UNKNOWN), UNKNOWN)


def read_usage(call: Call, usages: Sequence[Row]) -> None:
    """Set each of the call's token counts from the first of `usages` that has it. A prompt of 0 tokens is UNKNOWN."""
    details = [usage.child(name) for usage in usages for name in ("prompt_tokens_details", "input_tokens_details")]
    cache_read = first_count(usages, "cache_read_input_tokens")
    # Anthropic's input_tokens leaves out what its cache read or wrote. OpenAI's counts include everything.
    uncached = first_count(usages, "input_tokens")
    cached = max(cache_read, 0) + max(first_count(usages, "cache_creation_input_tokens"), 0)
    prompt_tokens = max(first_count(usages, "prompt_tokens"), 0)
    if not prompt_tokens and uncached != UNKNOWN:
        prompt_tokens = uncached + cached
    call.input_tokens = prompt_tokens or UNKNOWN
    call.output_tokens = call.output_tokens or max(first_count(usages, "completion_tokens", "output_tokens"), 0)

    if call.reported_hit_tokens == UNKNOWN:
        other_spellings = first_count([*usages, *details], "cached_tokens", "prompt_cache_hit_tokens")
        call.reported_hit_tokens = max(cache_read, other_spellings)
    call.written_tokens = max(call.written_tokens, first_count([*usages, *details], *_WRITE_NAMES))

    # The second place is LiteLLM's.
    writes = [usage.child("cache_creation") for usage in usages]
    writes += [detail.child("cache_creation_token_details") for detail in details]
    written_for_hour = first_count(writes, "ephemeral_1h_input_tokens")
    written_for_5m = max(first_count(writes, "ephemeral_5m_input_tokens"), 0)
    if written_for_hour > 0:
        call.lifetime = ONE_HOUR
        call.written_5m_tokens = max(written_for_5m, call.written_tokens - written_for_hour)
    else:
        call.lifetime = FIVE_MINUTES if written_for_5m else 0
        call.written_5m_tokens = 0


def add_cached_tokens_if_left_out(groups: Iterable[Sequence[Call]]) -> list[str]:
    """Make each call's `input_tokens` its whole prompt, and return a note if any had to be changed.

    Some loggers count the cached tokens as input and some do not. One call shows the second only if its cached tokens
    exceed its input, so the question is settled for each group of calls that were logged in the same way.
    """
    num_changed = 0
    for calls in groups:
        cached = {call: max(call.reported_hit_tokens, 0) + max(call.written_tokens, 0) for call in calls}
        exceeding = [call for call in calls if cached[call] > call.input_tokens]
        num_nearly_all = sum(cached[call] <= call.input_tokens < _NEARLY_ALL_CACHED * cached[call] for call in calls)
        leaves_them_out = exceeding and _SIGNS_PER_PROOF * len(exceeding) >= num_nearly_all
        for call in calls if leaves_them_out else exceeding:
            call.input_tokens += cached[call]
            num_changed += cached[call] > 0
    if not num_changed:
        return []
    return [f"In {num_changed:,} requests the input count leaves out the cached tokens, so the prompt is their sum."]


def fill_in_omitted_hits(calls: Sequence[Call]) -> None:
    """Set to 0 the hits that a server left out of its usage because there were none.

    SGLang and older versions of vLLM do that, and so hide exactly the requests that missed. It shows when a model's
    other calls have hits, and none of them reports 0.
    """
    reporting_models = {call.model for call in calls if call.reported_hit_tokens > 0}
    omitting_models = reporting_models - {call.model for call in calls if call.reported_hit_tokens == 0}
    for call in calls:
        is_omitted = call.reported_hit_tokens == UNKNOWN and call.input_tokens != UNKNOWN
        if is_omitted and call.model in omitting_models and call.provider == Provider.UNKNOWN:
            call.reported_hit_tokens = 0
