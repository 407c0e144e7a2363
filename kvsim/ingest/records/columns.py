"""Works out the role of each column of a table, such as "time" or "input_tokens", from the column's name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from numbers import Real

from kvsim.errors import TraceError
from kvsim.ingest.records.row import Row, is_empty, plain_key
from kvsim.specs import unknown_name_message

# The (role, column name) pairs that the user gave with --column.
UserColumns = tuple[tuple[str, str], ...]

# The names that each role's column usually has. If a table has several of them, the earliest here wins.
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
    "hit_tokens prefix_tokens num_cached_tokens cached_prompt_tokens prompt_cache_hit_tokens cache_hit_tokens",
    "cache_write_tokens": "cache_write_tokens cache_write_input_tokens cache_creation_input_tokens "
    "cache_creation_tokens cache_write",
    "service_tier": "service_tier",
    "inference_geo": "inference_geo",
    "duration": "duration latency e2e_latency api_time elapsed response_time total_time request_duration "
    "request_latency e2el",
    "ttft": "ttft time_to_first_token first_token_latency",
    "first_token": "completion_start_time first_token_time first_token_at",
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
COUNT_ROLES = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "block_size")
TIME_ROLES = ("time", "duration", "ttft", "first_token", "end", "hint")
# What is known of a request only once it has been served: the roles, and other usual names that kvsim has no use for.
_MEASURED_ROLES = ("cached_tokens", "cache_write_tokens", "duration", "ttft", "first_token", "end")
_OTHER_MEASURED_NAMES = (
    "tpot time_per_output_token itl avg_itl inter_token_latency queue_time queue_wait prefill_time decode_time "
    "hit_rate cache_hit_rate kv_hit_rate"
)
# The roles that show what a prompt contains, the most exact first.
CONTENT_ROLES = ("block_ids", "token_ids", "text")
# How many of a file's first rows are looked at to tell columns of text from columns of numbers.
ROWS_TO_SAMPLE = 20
# A column with one of these names may hold text or a number. Only its values tell which.
_TEXT_OR_NUMBER = frozenset(["input", "prompt", "text", "messages", "output", "completion", "response", "hint"])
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
    """What a table lacks to be a trace. Each value is the message for the user."""

    NAMED_COLUMN = "no column is named {!r}"
    PREFIXES = (
        "it has prompt lengths but no prefix information: no ids, no text and no session. Nothing says which requests "
        "share a prefix, so no cache can be simulated. If a column does say, name it, as in --column session=NAME"
    )
    CONTENT = "no column holds ids, text or a prompt length; name one, as in --column text=NAME"
    TIME = "no column holds the time; name one with --column time=NAME"


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """Which column of a table has which role."""

    # The column's name for each role that the table has.
    columns: dict[str, str]
    # The time unit for each role whose column names one, as `latency_ms` does.
    units: dict[str, str] = field(default_factory=dict)
    # The columns that have no role, and are no measurement.
    others: tuple[str, ...] = ()
    # A column that the user named and the table does not have.
    missing: str = ""

    @property
    def content(self) -> str | None:
        """Return the role that shows which requests share a prefix, or None if no column does."""
        for role in CONTENT_ROLES:
            if role in self.columns:
                return role
        if "session" in self.columns and "input_tokens" in self.columns:
            return "input_tokens"
        return None

    @property
    def lack(self) -> Lack | None:
        """Return what the table lacks to be a trace, or None if it lacks nothing."""
        if self.missing:
            return Lack.NAMED_COLUMN
        if not self.content:
            return Lack.PREFIXES if "input_tokens" in self.columns else Lack.CONTENT
        return None if "time" in self.columns else Lack.TIME

    @property
    def problem(self) -> str:
        """Return the message that says what the table lacks, or "" if it lacks nothing."""
        return self.lack.value.format(self.missing) if self.lack else ""


def is_number(value: object) -> bool:
    """Return whether a value is a number, or is text that looks like one in some locale."""
    if isinstance(value, str):
        return _LOOKS_NUMERIC.fullmatch(value) is not None
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def numeric_names(rows: Sequence[Row]) -> frozenset[str]:
    """Return the names that could head either text or numbers, and that head numbers in these rows."""
    names = {plain_key(name) for row in rows for name in row.fields}
    numeric = set()
    for name in names & _TEXT_OR_NUMBER:
        values = [value for row in rows if not is_empty(value := row.value(name))]
        # The majority decides, so that a few stray cells are reported as errors and do not turn counts into text.
        mostly_numbers = sum(map(is_number, values)) > len(values) / 2
        if mostly_numbers or (name == "hint" and not values):
            numeric.add(name)
    return frozenset(numeric)


def unit_in(name: str) -> str | None:
    """Return the time unit in a name such as `totalMs`, `latency (s)`, `ms_taken` or `totalms`, or None."""
    words = [word.lower() for word in _WORDS.findall(name)]
    # A column that is called just "s" names no unit.
    candidates = words[-1:] if name.lower() != "s" else []
    # Before the end of a name, these words more often mean something else, such as "minimum".
    candidates += [word for word in words[:-1] if word not in ("s", "h", "us", "min", "second")]
    candidates += [end for end in ("ms", "millis", "micros", "nanos", "milliseconds") if name.lower().endswith(end)]
    return next((_UNIT_OF[word] for word in candidates if word in _UNIT_OF), None)


@lru_cache(maxsize=1024)
def is_measurement(name: str) -> bool:
    """Return whether a column's name is that of something measured in serving a request, such as `tpot_ms`.

    A policy can read a column of the user's own as soon as a request arrives, so no such column may become one.
    """
    names = " ".join([*(USUAL_NAMES[role] for role in _MEASURED_ROLES), _OTHER_MEASURED_NAMES]).split()
    return any(plain_key(name) == plain_key(usual) + unit for usual in names for unit in ("", *_UNIT_OF))


def _spellings(role: str, numeric: frozenset[str]) -> Iterable[tuple[str, str | None]]:
    """Yield the plain keys that a role's column may have, the likeliest first, each with the unit that it names."""
    needs_numbers = role != "text"
    for name in map(plain_key, USUAL_NAMES[role].split()):
        if name not in _TEXT_OR_NUMBER or (name in numeric) == needs_numbers:
            yield name, None
        if role in TIME_ROLES:
            for suffix, unit in _UNIT_OF.items():
                yield name + suffix, unit


@lru_cache(maxsize=256)
def layout_of(
    names: tuple[str, ...], user_columns: UserColumns = (), numeric: frozenset[str] = frozenset()
) -> TableLayout:
    """Return the layout of a table with these column names. `numeric` is what `numeric_names` found in its rows."""
    # Reversed, so that the first of two columns with the same plain key wins.
    unassigned = {plain_key(name): name for name in reversed(names)}
    columns: dict[str, str] = {}
    units: dict[str, str] = {}
    for role, name in user_columns:
        if role not in USUAL_NAMES:
            raise TraceError(unknown_name_message("column role", role, USUAL_NAMES))
        if plain_key(name) not in unassigned:
            return TableLayout(columns=columns, missing=name)
        columns[role] = unassigned.pop(plain_key(name))
        if role in TIME_ROLES and (unit := unit_in(columns[role])):
            units[role] = unit

    user_chose_content = any(role in columns for role in CONTENT_ROLES)
    for role in USUAL_NAMES:
        if role in columns or (user_chose_content and role in CONTENT_ROLES):
            continue
        for key, unit in _spellings(role, numeric):
            if key in unassigned:
                columns[role] = unassigned.pop(key)
                if unit:
                    units[role] = unit
                break
    others = tuple(name for name in names if plain_key(name) and plain_key(name) in unassigned)
    others = tuple(name for name in others if not is_measurement(name))
    return TableLayout(columns=columns, units=units, others=others)
