"""One call to a model, and the fields that logs of every format describe it with."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from kvsim.ingest.records.columns import USUAL_NAMES, is_number
from kvsim.ingest.records.row import Row, is_empty
from kvsim.trace.builder import Chain
from kvsim.trace.trace import UNKNOWN, Follows, Provider, Stop

# The number of a file, and a line in it.
Place = tuple[int, int]

_STOPS = {
    "": Stop.UNKNOWN,
    **dict.fromkeys(["tool_use", "tooluse", "tool_call", "tool_calls", "function_call"], Stop.TOOL_USE),
    **dict.fromkeys(["end_turn", "stop", "stop_sequence"], Stop.END_TURN),
}
_FAILED = re.compile(r"[45]\d\d\b.*|fail(ed|ure)?|err(or(ed)?)?|rejected|refused|rate.?limit\w*|throttled")
_NO_ERROR = ("false", "no", "ok", "success")
_NO_GENERATION = re.compile(
    r"embed|rerank|moderation|transcription|speech|image_?(gen|edit)|images/|count_tokens|tokenize"
)
_KEY_FIELDS = (*USUAL_NAMES["salt"].split(), *USUAL_NAMES["adapter"].split())


class LeftOut(Enum):
    """Why a row that looks like a request is none."""

    FAILED = "failed calls"
    NO_GENERATION = "embedding and other calls that generate no text"
    ANSWERED_BY_GATEWAY = "calls that a gateway answered from its own cache"
    NO_PROMPT = "calls with no prompt"
    NO_TIME = "calls of a run in which no line has a time; its log in ~/.claude/projects has them"
    NEVER_RECEIVED = "prompts with no line that says they were received"
    HEALTH_CHECK = "health checks"
    REPEATED = "duplicates of a record that was already read"


class LoggedPrompt(NamedTuple):
    """A prompt's text or token ids as the log has them, which may be less than was sent.

    `chain` is on the reader's tree of short pieces, and `tail` a hash of what is left after the last whole piece.
    """

    chain: Chain
    tail: int
    tokens: int


@dataclass(slots=True, eq=False)
class Call:
    """`agent` is None for a session's main agent. `epoch` counts the agent's compactions so far.

    `model` is all that the engine keys its cache on. `continues` is the call whose prompt this one's extends,
    where the log says so. `is_partial` means that `prompt` is known not to be the whole.
    """

    place: Place
    arrival: int
    input_tokens: int
    output_tokens: int
    session: Hashable = None
    model: Hashable = ""
    agent: Hashable = None
    duration: int = UNKNOWN
    reported: int = UNKNOWN
    stop: int = Stop.UNKNOWN
    provider: int = Provider.UNKNOWN
    lifetime: int = 0
    written: int = UNKNOWN
    written_5m: int = 0
    tool: str | None = None
    hint: float | None = None
    follows: int = Follows.NOTHING
    columns: dict[str, float] | None = None
    epoch: int = 0
    continues: "Call | None" = None
    prompt: LoggedPrompt | None = None
    is_partial: bool = False


@lru_cache(maxsize=1024)
def provider_of(model: str) -> Provider:
    if "claude" in model.lower():
        return Provider.ANTHROPIC
    found = re.search(r"(?:^|/)(?:gpt-(\d{1,2})(?:\.(\d{1,2}))?|o\d|codex)", model.lower())
    if not found:
        return Provider.UNKNOWN
    # OpenAI's cache terms changed with GPT-5.6. Azure spells 3.5 as 35.
    version = int(found[1] or 0), int(found[2] or 0)
    return Provider.OPENAI if (5, 6) <= version < (35, 0) else Provider.OPENAI_EARLIER


def stop_named(reason: str) -> Stop:
    return _STOPS.get(reason.lower(), Stop.OTHER)


def cache_key(model: str, *rows: Row) -> Hashable:
    """The model, with any salt or adapter: requests that differ in one share no block."""
    given = {(name, str(value)) for row in rows for name in _KEY_FIELDS if not is_empty(value := row.value(name))}
    return (model, *sorted(given)) if given else model


def is_failure(status: str) -> bool:
    return _FAILED.fullmatch(status) is not None


def is_error(value: object) -> bool:
    """Whether an `error` field holds one."""
    if is_number(value):
        return is_failure(str(value))
    if isinstance(value, str):
        return not is_empty(value) and value.strip().lower() not in _NO_ERROR
    return value is True or (isinstance(value, dict) and any(value.values()))


def has_failed(row: Row) -> bool:
    statuses = map(row.word, USUAL_NAMES["status"].split())
    return any(map(is_failure, statuses)) or is_error(row.value("error")) or row.word("success") == "false"


@lru_cache(maxsize=1024)
def generates_no_text(name: str) -> bool:
    """Whether a model, an endpoint or a type of call is of a kind that uses no prefix cache."""
    return _NO_GENERATION.search(name.lower()) is not None
