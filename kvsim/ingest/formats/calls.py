"""Defines Call, one logged call to a model, and reads the fields that many formats describe a call with."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvsim.ingest.records.columns import USUAL_NAMES, is_number
from kvsim.ingest.records.row import Row, is_empty
from kvsim.trace.builder import Chain
from kvsim.trace.trace import UNKNOWN, Follows, Provider, Region, ServiceTier, Stop

# Where a record is: the index of its file among those read, and its line number.
Place = tuple[int, int]

# Many calls at once: a list for each field of Call that their log has.
CallColumns = dict[str, list[Any]]

# The two cache lifetimes that Anthropic offers, in seconds.
FIVE_MINUTES = 300
ONE_HOUR = 3600

_STOPS = {
    "": Stop.UNKNOWN,
    **dict.fromkeys(["tool_use", "tooluse", "tool_call", "tool_calls", "function_call"], Stop.TOOL_USE),
    **dict.fromkeys(["end_turn", "stop", "stop_sequence"], Stop.END_TURN),
}
_FAILED_STATUS = re.compile(r"[45]\d\d\b.*|fail(ed|ure)?|err(or(ed)?)?|rejected|refused|rate.?limit\w*|throttled")
_NO_ERROR = ("false", "no", "ok", "success")
_NO_GENERATION = re.compile(
    r"embed|rerank|moderation|transcription|speech|image_?(gen|edit)|images/|count_tokens|tokenize"
)
# What a model's name holds if it is a maker's own, even as an alias or without a version.
_OWN_MODELS = {
    Provider.ANTHROPIC: re.compile(r"anthropic|opus|sonnet|haiku|fable|mythos|inference-profile"),
    Provider.OPENAI_EARLIER: re.compile(r"gpt(?!-oss)|codex"),
}
# Besides the model, an engine's cache keeps requests apart by these fields.
_KEY_FIELDS = (*USUAL_NAMES["salt"].split(), *USUAL_NAMES["adapter"].split())


class LeftOut(Enum):
    """Why a row that looks like a request is not replayed. Each value is the phrase shown to the user."""

    FAILED = "failed calls"
    NO_GENERATION = "embedding and other calls that generate no text"
    ANSWERED_BY_GATEWAY = "calls that a gateway answered from its own cache"
    NO_PROMPT = "calls with no prompt"
    NO_TIME = "calls of a task in which no line has a time; its log in ~/.claude/projects has the times"
    NEVER_RECEIVED = "prompts with no line that says they were received"
    NO_MESSAGE = "steps whose message, which has their time, is not among the files"
    SUMS = "sums over calls that the log does not list, such as those made inside a tool"
    HEALTH_CHECK = "health checks"
    REPEATED = "duplicates of a record that was already read"


class LoggedPrompt(NamedTuple):
    """A prompt's text or token ids as the log has them, which may be less than was sent to the model."""

    # The prompt's path in the reader's tree of pieces. A piece is a few tokens.
    chain: Chain
    # A hash of the tokens after the last whole piece, and the bytes of their array.
    tail_hash: int
    tail: bytes
    num_tokens: int


class LoggedAnswer(NamedTuple):
    """An answer's text or token ids, in the form in which the next prompt would repeat them."""

    # The hashes of the whole pieces that would follow those of its own prompt.
    pieces: np.ndarray
    # How many tokens of those pieces come before the answer itself: the prompt's tail, and a role or a separator.
    num_leading_tokens: int
    # False if the model wrote it in another order, so that only a repeat of all of it can be hit.
    is_in_order: bool = True


@dataclass(slots=True, eq=False, kw_only=True)
class Call:
    """One call to a model, which becomes one request of the trace. Times are in microseconds."""

    place: Place
    arrival: int
    duration: int = UNKNOWN
    # The time from the arrival to the answer's first token.
    ttft: int = UNKNOWN
    input_tokens: int = UNKNOWN
    output_tokens: int = 0
    session: Hashable = None
    # None for the session's main agent.
    agent: Hashable = None
    # All that the engine keys its cache on: the model's name, or a tuple that starts with it and adds a salt, an
    # adapter or an image.
    model: Hashable = ""
    provider: int = Provider.UNKNOWN
    stop: int = Stop.UNKNOWN
    # The first tool that the answer called.
    tool: str | None = None
    # The client's hint of how long its pause after this call will be, in seconds.
    hint: float | None = None
    # The user's own numeric columns, by name.
    extra_columns: dict[str, float] | None = None

    # What the provider says that its cache read and wrote.
    reported_hit_tokens: int = UNKNOWN
    written_tokens: int = UNKNOWN
    # The cache lifetime that the call asked for, in seconds, or 0. If that is over five minutes, `written_5m_tokens`
    # is the part of the write that was kept for only five.
    lifetime: int = 0
    written_5m_tokens: int = 0
    service_tier: int = ServiceTier.STANDARD
    region: int = Region.GLOBAL

    # How often the agent's history was compacted before this call.
    num_compactions: int = 0
    # Whether a compaction or a change of model came directly before this call.
    follows: int = Follows.NOTHING
    # The call whose prompt this one extends, if the log says so.
    continues: "Call | None" = None
    prompt: LoggedPrompt | None = None
    # Whether `prompt` is known to be only a part of what was sent.
    is_partial: bool = False
    # The forms in which the next prompt may repeat its answer, if the log has that answer.
    answers: tuple[LoggedAnswer, ...] = ()
    # How many leading tokens of the previous answer its prompt repeats, where their text shows that it is not all.
    repeated_output_tokens: int = UNKNOWN


def call_at(calls: CallColumns, index: int, place: Place) -> Call:
    """Return one of many calls as a Call."""
    return Call(place=place, **{field: values[index] for field, values in calls.items()})


@lru_cache(maxsize=1024)
def provider_of(model: str) -> Provider:
    """Return the provider whose caching rules apply to a model, judged by the model's name."""
    if "claude" in model.lower():
        return Provider.ANTHROPIC
    openai_model = re.search(r"(?:^|/)(?:gpt-(\d{1,2})(?:\.(\d{1,2}))?|o\d|codex)", model.lower())
    if not openai_model:
        return Provider.UNKNOWN
    # OpenAI's cache terms changed with GPT-5.6. Azure spells 3.5 as 35.
    version = int(openai_model[1] or 0), int(openai_model[2] or 0)
    return Provider.OPENAI if (5, 6) <= version < (35, 0) else Provider.OPENAI_EARLIER


@lru_cache(maxsize=1024)
def provider_behind(model: str, agents_maker: Provider) -> Provider:
    """Return the provider of a model that Claude Code or Codex called. Either can be pointed at another maker's."""
    if provider := provider_of(model):
        return provider
    return agents_maker if not model or _OWN_MODELS[agents_maker].search(model.lower()) else Provider.OTHER


def first_tool_name(blocks: Iterable[Row], block_type: str) -> str | None:
    """Return the name in the first of an answer's blocks that has this type, or None if no block has it."""
    return next((block.label("name") for block in blocks if block.keyword("type") == block_type), None)


def stop_named(reason: str) -> Stop:
    """Return the Stop for a provider's finish reason, such as "tool_calls" or "end_turn"."""
    return _STOPS.get(reason.lower(), Stop.OTHER)


def cache_key(model: str, *rows: Row) -> Hashable:
    """Return the model with any salt or adapter in these rows. Requests with different keys share no block."""
    extras = {(name, str(value)) for row in rows for name in _KEY_FIELDS if not is_empty(value := row.value(name))}
    return (model, *sorted(extras)) if extras else model


def model_in(key: Hashable) -> str:
    """Return the model's name in a cache key, which may also have a salt, an adapter or an image."""
    while isinstance(key, tuple):
        key = key[0]
    return str(key)


def is_failure(status: str) -> bool:
    """Return whether a status in lower case, such as "429" or "failed", means that the call failed."""
    return _FAILED_STATUS.fullmatch(status) is not None


def is_error(value: object) -> bool:
    """Return whether the value of an `error` field reports an error. Many loggers write "none", 0 or {} there."""
    if is_number(value):
        return is_failure(str(value))
    if isinstance(value, str):
        return not is_empty(value) and value.strip().lower() not in _NO_ERROR
    return value is True or (isinstance(value, dict) and any(value.values()))


def has_failed(row: Row) -> bool:
    """Return whether a row's status, `error` or `success` field says that the call failed."""
    statuses = map(row.keyword, USUAL_NAMES["status"].split())
    return any(map(is_failure, statuses)) or is_error(row.value("error")) or row.keyword("success") == "false"


@lru_cache(maxsize=1024)
def generates_no_text(name: str) -> bool:
    """Return whether a model, endpoint or call type is of a kind that uses no prefix cache."""
    return _NO_GENERATION.search(name.lower()) is not None
