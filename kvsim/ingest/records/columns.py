"""Which column of a table holds what."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from numbers import Real

from kvsim.errors import TraceError
from kvsim.ingest.records.row import Row, is_empty, plain_key
from kvsim.specs import unknown

Mapped = tuple[tuple[str, str], ...]

# The likeliest name first.
USUAL_NAMES = {
    "time": "arrival arrival_time arrived_at start_time started_at request_time timestamp time ts t start created_at "
    "created datetime time_of_day date",
    "date": "date start_date day",
    "block_ids": "hash_ids block_ids block_hashes hashes ids",
    "token_ids": "input_ids token_ids prompt_token_ids",
    "text": "prompt prompt_text input_text text_input messages text input",
    "system": "system_prompt",
    "session": "session_id session conversation_id conversation thread_id thread chat_id trace_id",
    "agent": "agent_id agent",
    "model": "model model_name",
    "salt": "cache_salt extra_key salt",
    "adapter": "lora_name lora_path lora_id lora lora_adapter adapter adapter_name adapter_id",
    "image": "image_data image_url image_urls image_hash image_id image_path image images",
    "input_tokens": "input_tokens prompt_tokens input_length prompt_length prompt_len input_len context_tokens "
    "request_tokens num_prefill_tokens num_prompt_tokens tokens_in isl input prompt tokens length",
    "output_tokens": "output_tokens completion_tokens output_length output_len generated_tokens response_tokens "
    "num_decode_tokens tokens_out osl output completion response",
    "cached_tokens": "cached_tokens cached_input_tokens cache_read_tokens cache_read_input_tokens cache_read "
    "hit_tokens prefix_tokens",
    "cache_write_tokens": "cache_write_tokens cache_write_input_tokens cache_creation_input_tokens "
    "cache_creation_tokens cache_write",
    "duration": "duration latency e2e_latency api_time elapsed response_time total_time request_duration",
    "end": "end_time ended_at finish_time",
    "stop": "stop_reason finish_reason stop",
    "status": "status_code http_status status",
    "error": "error error_message error_type",
    "call_type": "call_type endpoint",
    "request_id": "request_id call_id response_id message_id id",
    "tool": "tool tool_name",
    "hint": "hint",
    "block_size": "block_size",
}
COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "block_size")
TIMES = ("time", "duration", "end", "hint")
CONTENTS = ("block_ids", "token_ids", "text")
ROWS_TO_SAMPLE = 20
# Only their values say whether these hold text or a number.
_EITHER = frozenset(["input", "prompt", "text", "messages", "output", "completion", "response", "hint"])
_UNITS = {
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ms": ("ms", "msec", "msecs", "milli", "millis", "milliseconds"),
    "us": ("us", "µs", "μs", "usec", "micro", "micros", "microseconds"),
    "ns": ("ns", "nsec", "nano", "nanos", "nanoseconds"),
    "minutes": ("min", "mins", "minutes"),
    "hours": ("h", "hours"),
    "days": ("days",),
}
_UNIT_OF = {word: unit for unit, words in _UNITS.items() for word in words}
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-zµμ]+")
_LOOKS_NUMERIC = re.compile(r"\s*[-+]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?\s*")


class Lack(Enum):
    """Why a table is no trace."""

    NAMED_COLUMN = "no column is named {!r}"
    PREFIXES = (
        "it has prompt lengths but no prefix information: no ids, no text and no session. Nothing says which requests "
        "share a prefix, so no cache can be simulated. If a column does say, name it, as in --column session=NAME"
    )
    CONTENT = "no column holds ids, text or a prompt length; name one, as in --column text=NAME"
    TIME = "no column holds the time; name one with --column time=NAME"


@dataclass(frozen=True)
class TableLayout:
    """`columns` maps a role to the table's name for it, and `units` a role to the unit in that name."""

    columns: dict[str, str]
    units: dict[str, str] = field(default_factory=dict)
    others: tuple[str, ...] = ()
    missing: str = ""

    @property
    def content(self) -> str | None:
        """The role that chains are built from."""
        best = next((role for role in CONTENTS if role in self.columns), None)
        return best or ("input_tokens" if {"session", "input_tokens"} <= set(self.columns) else None)

    @property
    def lack(self) -> Lack | None:
        if self.missing:
            return Lack.NAMED_COLUMN
        if not self.content:
            return Lack.PREFIXES if "input_tokens" in self.columns else Lack.CONTENT
        return None if "time" in self.columns else Lack.TIME

    @property
    def problem(self) -> str:
        return self.lack.value.format(self.missing) if self.lack else ""


def is_number(value: object) -> bool:
    if isinstance(value, str):
        return _LOOKS_NUMERIC.fullmatch(value) is not None
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def numeric_names(rows: Sequence[Row]) -> frozenset[str]:
    """Of the names that could stand over text, those that stand over numbers in a file's first rows."""
    found = set()
    for name in {plain_key(name) for row in rows for name in row.fields} & _EITHER:
        numbers = [is_number(value) for row in rows if not is_empty(value := row.value(name))]
        # A few stray cells must be reported as such, not turn the counts into text.
        if sum(numbers) > len(numbers) / 2 or (name == "hint" and not numbers):
            found.add(name)
    return frozenset(found)


def unit_in(name: str) -> str | None:
    """The unit that `totalMs`, `latency (s)`, `ms_taken` or `totalms` names."""
    words = [word.lower() for word in _WORDS.findall(name)]
    # Elsewhere than at the end, these are more often "minimum" and the like.
    inner = (word for word in words[:-1] if word not in ("s", "h", "us", "min", "second"))
    joined = (end for end in ("ms", "millis", "micros", "nanos", "milliseconds") if name.lower().endswith(end))
    last = words[-1:] if len(words) > 1 or name.lower() != "s" else []
    return next((_UNIT_OF[word] for word in (*last, *inner, *joined) if word in _UNIT_OF), None)


def _spellings(role: str, stem: str, numeric: frozenset[str]) -> Iterable[tuple[str, str | None]]:
    """The plain keys under which `stem` can have this role, each with its unit."""
    if stem not in _EITHER or (stem in numeric) == (role != "text"):
        yield stem, None
    if role in TIMES:
        yield from ((stem + word, unit) for word, unit in _UNIT_OF.items())


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...], mapped: Mapped = (), numeric: frozenset[str] = frozenset()) -> TableLayout:
    """`mapped` holds the user's own (role, name) pairs, and `numeric` comes from `numeric_names`."""
    free = {plain_key(name): name for name in reversed(names)}
    columns: dict[str, str] = {}
    units: dict[str, str | None] = {}
    for role, name in mapped:
        if role not in USUAL_NAMES:
            raise TraceError(unknown("column role", role, USUAL_NAMES))
        if plain_key(name) not in free:
            return TableLayout(columns, missing=name)
        columns[role] = free.pop(plain_key(name))
        units[role] = unit_in(columns[role]) if role in TIMES else None
    chose_content = not set(CONTENTS).isdisjoint(columns)
    for role, usual in USUAL_NAMES.items():
        if role in columns or (chose_content and role in CONTENTS):
            continue
        spellings = (each for stem in usual.split() for each in _spellings(role, plain_key(stem), numeric))
        if found := next((each for each in spellings if each[0] in free), None):
            columns[role], units[role] = free.pop(found[0]), found[1]
    others = tuple(name for name in names if plain_key(name) and plain_key(name) in free)
    return TableLayout(columns, {role: unit for role, unit in units.items() if unit}, others)
