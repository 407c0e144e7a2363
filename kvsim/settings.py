"""The options that several commands share. Each is declared once, for the command line, Python and sweeps alike.

An option is a field of a frozen dataclass, and its type says how it is written on the command line:

    bool                  --name, or --name/--no-name if it is not off by default
    int, float, str       --name VALUE
    Literal["a", "b"]     --name a
    dict[str, str]        --name key=value,key=value

A field always holds one value. An option declared with `lists=True` may be given several, as in `--name 1,2 --name 3`,
and `Options.combinations` then makes an object for each combination.

`--help` imports this module, so it must import nothing heavy.
"""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ForwardRef, Generic, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from kvsim.errors import KvsimError
from kvsim.specs import split_list

DEFAULT_POLICY = "lru"
DEFAULT_POLICIES = "lru,ttl,lfu,belady"
# The context length, in tokens, at which attention costs as much as the rest of the model, if no model is named.
DEFAULT_ATTENTION_LENGTH = 50_000.0

MAX_COMBINATIONS = 10_000
# These limits are far past any real use, and small enough that no arithmetic on them overflows.
MAX_TOKENS = 10**9
MAX_SECONDS = 10**10
LEAST_DOLLARS = 1e-6
MAX_DOLLARS = 10**6

# One cache size or several, each a number of blocks or text like "80GiB".
Sizes = float | str | Iterable[float | str]
# The words that give some options on the command line, by option name: {"agents": ["--agents", "8,16"]}.
Flags = dict[str, list[str]]
TimeUnit = Literal["s", "ms", "us", "ns", "days"]
Hold = Literal["trace", "none"]
PartialBlock = Literal["drop", "keep"]

_TYPE_DESCRIPTIONS: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def option(
    default: object,
    help: str,
    metavar: str | None = None,
    *,
    flag: str | None = None,
    least: float | None = None,
    most: float | None = None,
    lists: bool = False,
) -> Any:
    """Return the dataclass field that declares an option.

    `help` is a sentence that stands alone. `flag` is needed only if the flag is not the field's name with dashes. Give
    every number a `least` and a `most`, so that nonsense is refused by the flag's name before any work is done.
    """
    metadata = {"help": help, "metavar": metavar, "flag": flag, "least": least, "most": most, "lists": lists}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag_of(name: str) -> str:
    """Return the usual flag for an option's name, such as `--max-gap` for `max_gap`."""
    return f"--{name.replace('_', '-')}"


class Option(NamedTuple):
    """Everything that a field of an options class declares."""

    name: str
    default: object
    is_table: bool
    """Whether the option is a dict. `types` and `choices` then describe each of its values."""
    types: tuple[type, ...]
    """The types that a value may have. `object` means that the code that uses the value checks it."""
    choices: tuple[str, ...]
    help: str
    metavar: str | None
    flag: str
    least: float | None
    most: float | None
    lists: bool
    """Whether the option may be given several values."""

    @property
    def is_switch(self) -> bool:
        """Whether the flag is written without a value."""
        return self.types == (bool,)

    @property
    def negative_flag(self) -> str:
        """The flag that turns a switch off."""
        return f"--no-{self.flag.removeprefix('--')}"

    @property
    def may_be_path(self) -> bool:
        """Whether the help says that the value may be a file."""
        return any(word in (self.metavar or "") for word in ("FILE", ".json"))

    def check_range(self, value: Any) -> None:
        """Raise KvsimError, with the flag's name, if a value is not among the choices or is out of range."""
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise KvsimError(f"{self.flag} must be one of {', '.join(self.choices)}, not {value!r}")
        # The comparisons are negated so that NaN fails them.
        if self.least is not None and 0 < self.least < 1 and not value > 0:
            raise KvsimError(f"{self.flag} must be above 0, not {value}")
        if self.least is not None and not value >= self.least:
            has_limit = self.most is not None and self.most < math.inf
            allowed = f"from {self.least:,} to {self.most:,}" if has_limit else f"at least {self.least:,}"
            raise KvsimError(f"{self.flag} must be {allowed}, not {value}")
        if self.most is not None and not value <= self.most:
            raise KvsimError(f"{self.flag} must be at most {self.most:,}, not {value}")

    def typed(self, given: object) -> object:
        """Return a value from a file or from Python in the type that the field holds, or raise KvsimError."""
        if not self.is_table:
            return self._typed_value(given)
        if not isinstance(given, Mapping):
            raise KvsimError(f"{self.name} must be a table, not {given!r}")
        return {key: self._typed_value(value) for key, value in given.items()}

    def _typed_value(self, value: object) -> object:
        for value_type in self.types:
            if _is_acceptable_as(value_type, value):
                # A whole number stays whole where a float is allowed: as a size, it counts blocks.
                return value if value_type is float else value_type(value)
        if object in self.types:
            return value
        if isinstance(value, list | tuple | range):
            raise KvsimError(f"{self.name} takes one value here, not {value!r}; a sweep has a row for each of several")
        expected = " or ".join(_TYPE_DESCRIPTIONS[value_type] for value_type in self.types)
        raise KvsimError(f"{self.name} must be {expected}, not {value!r}")

    def listed(self, given: object) -> list[object]:
        """Return the values in `given`, which is one value or, if the option `lists`, several or text with commas."""
        if not self.lists:
            return [given]
        entries = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values: list[object] = []
        for entry in entries:
            if isinstance(entry, str):
                values.extend(int(text) if text.isdecimal() else text for text in split_list(entry))
            else:
                values.append(entry)
        if not values:
            raise KvsimError(f"{self.name} is an empty list")
        return values

    def words(self, values: Sequence[Any]) -> list[str]:
        """Return the words that give the option these values on the command line."""
        if self.is_switch:
            return [self.flag if values[0] else self.negative_flag]
        if self.is_table:
            values = [f"{key}={value}" for key, value in values[0].items()]
        distinct_texts = dict.fromkeys(map(str, values))
        return [self.flag, ",".join(distinct_texts)]


def _is_acceptable_as(value_type: type, value: object) -> bool:
    """Return whether a value can stand for that type. numpy's numbers, 2.0 for an int and a Path for text all can."""
    if value_type is bool:
        return value in (True, False)
    if value_type is str:
        return isinstance(value, str | os.PathLike)
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    return value_type is float or (value_type is int and value % 1 == 0)


def _union_members(annotation: object) -> list[Any]:
    """Return the types that an annotation allows, without None."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    # A class is named in quotes when it is too heavy to import here. The code that uses the value then checks it.
    return [object if isinstance(member, ForwardRef) else member for member in members if member is not NoneType]


def _read_field(declared: Field[Any]) -> Option:
    """Return the option that a dataclass field declares."""
    types = _union_members(declared.type)
    is_table = get_origin(types[0]) is dict
    if is_table:
        _, value_annotation = get_args(types[0])
        types = _union_members(value_annotation)
    choices = get_args(types[0]) if get_origin(types[0]) is Literal else ()
    metadata = declared.metadata
    return Option(
        name=declared.name,
        default=declared.default if declared.default_factory is MISSING else declared.default_factory(),
        is_table=is_table,
        types=(str,) if choices else tuple(types),
        choices=choices,
        help=metadata["help"],
        metavar=metadata["metavar"],
        flag=metadata["flag"] or flag_of(declared.name),
        least=metadata["least"],
        most=metadata["most"],
        lists=metadata["lists"],
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each group of options. A larger group inherits from the groups that it includes."""

    def __post_init__(self) -> None:
        for declared in self.declared():
            declared.check_range(getattr(self, declared.name))

    @classmethod
    @cache
    def declared(cls) -> tuple[Option, ...]:
        """Return the options of this group, in the order of its fields."""
        return tuple(map(_read_field, fields(cls)))

    @classmethod
    def _declared_in(cls, table: Mapping[str, object]) -> list[Option]:
        return [declared for declared in cls.declared() if table.get(declared.name) is not None]

    @classmethod
    def from_table(cls, table: Mapping[str, object]) -> Self:
        """Return the group with the values that `table` has for it. Types are checked, and other keys are ignored."""
        return cls(**{declared.name: declared.typed(table[declared.name]) for declared in cls._declared_in(table)})

    @classmethod
    def combinations(cls, table: Mapping[str, object]) -> list[Self]:
        """Return a group for each combination of the lists in `table`. Later fields vary faster."""
        axes = {declared.name: declared.listed(table[declared.name]) for declared in cls._declared_in(table)}
        num_combinations = math.prod(map(len, axes.values()))
        if num_combinations > MAX_COMBINATIONS:
            raise KvsimError(
                f"these lists give {num_combinations:,} combinations, and the most is {MAX_COMBINATIONS:,}"
            )
        return [cls.from_table(dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]

    @classmethod
    def within(cls, larger: "Options") -> Self:
        """Return this group's part of a larger group that inherits from it."""
        return cls(**{declared.name: getattr(larger, declared.name) for declared in fields(cls)})

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with these settings replaced."""
        return replace(self, **settings)

    def given(self, *others: Self) -> Flags:
        """Return the command line's words for each option that differs from its default.

        `others` are the further combinations of the same lists, whose values are listed too.
        """
        flags = {}
        for declared in self.declared():
            values = [getattr(options, declared.name) for options in (self, *others)]
            if any(value != declared.default for value in values):
                flags[declared.name] = declared.words(values)
        return flags

    def flags(self, *others: Self) -> list[str]:
        """Return the words of `given` as one list."""
        return [word for words in self.given(*others).values() for word in words]


Group = TypeVar("Group", bound=Options)


@dataclass(frozen=True)
class GivenOptions(Generic[Group]):
    """A group of options, and the names of those that the user gave, even if only at their defaults."""

    options: Group
    names: frozenset[str]

    def given(self) -> Flags:
        """Return the command line's words for each option that the user gave, except for switches that are off."""
        flags = {}
        for declared in self.options.declared():
            value = getattr(self.options, declared.name)
            if declared.name in self.names and value is not False:
                flags[declared.name] = declared.words([value])
        return flags


def flags_for(**values: object) -> Flags:
    """Return the command line's words for options that are in no group. Those that are None are left out."""
    flags = {}
    for name, value in values.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            flags[name] = [flag_of(name), text]
    return flags


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    """The one seed that serves both the trace and the work that is done on it."""

    seed: int = option(
        0, "The seed for random start times, random policies and the draws of intervals.", "N", least=0, most=2**63 - 1
    )


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """What a trace's file cannot say for itself. A cached parse is reused only if all of these are the same."""

    format: str | None = option(None, "The format of the trace, in case it is detected wrongly.", "NAME")
    block_size: int | None = option(
        None,
        "How many tokens a cache block holds. A trace that is already in blocks can only be made coarser.",
        "TOKENS",
        least=1,
        most=MAX_TOKENS,
    )
    time_unit: TimeUnit | None = option(None, "The unit of the trace's timestamps, where they are plain numbers.")
    duration_unit: TimeUnit | None = option(None, "The unit of the request durations in a table.")
    tokenizer: str | None = option(
        None, "The Hugging Face tokenizer to split prompts with, for logs that hold their text.", "NAME|FILE"
    )
    columns: dict[str, str] = option(
        {}, "Say which column of a table plays which role, like time=when.", "ROLE=NAME", flag="--column"
    )
    skip_bad_lines: bool = option(False, "Skip and count the lines that cannot be read, in place of stopping at one.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SeedOptions, ReadOptions):
    """How a trace is read, and how its sessions are then arranged in time."""

    cache: bool = option(True, "Reuse the earlier parse of files that have not changed.  [default: on]")
    since: str | None = option(
        None,
        "Use only the requests from this time on: a date like 2026-11-02T09:30 (UTC unless it has a zone), "
        "or a time from the trace's start like 15m or 2h.",
        "TIME",
    )
    until: str | None = option(None, "Use only the requests before this time, which is written as for --since.", "TIME")
    sessions: int | None = option(None, "Use only the first N sessions of the trace.", "N", least=1, most=10**10)
    stagger: float | None = option(
        None,
        "Start the sessions this many seconds apart.  [default: as recorded, or 60 if they share no clock]",
        "SECONDS",
        least=0,
        most=MAX_SECONDS,
    )
    window: float | None = option(
        None, "Start each session at a random time within this many seconds.", "SECONDS", least=0, most=MAX_SECONDS
    )
    concurrency: int | None = option(
        None, "Keep N sessions live, by starting one whenever another ends.", "N", least=1, most=10**10
    )
    hints: str | None = option(
        None,
        "Replace the hints of when each agent returns with ones made from the trace's future, like "
        "oracle:sigma=1,share=0.5 or shuffled, or remove them with none.",
        "KIND",
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The model, as far as the cache needs to know it."""

    model: str | None = option(
        None,
        "The model that is served, like llama-3.1-70b. It sets each token's memory and cost. "
        "`kvsim models` lists the names.",
        "NAME|config.json",
    )
    kv_dtype: str | None = option(
        None,
        "The data type of the KV cache: bf16, fp16, fp32, fp8, int8, fp4 or int4.  [default: the model's own]",
        "TYPE",
    )
    kv_bytes_per_token: float | None = option(
        None, "The bytes of KV data that one token takes, in place of what --model implies.", "N", least=1, most=10**9
    )
    prefix_cache_retention_interval: int = option(
        0,
        "For a model with sliding-window or recurrent layers, also cache a checkpoint of them every N tokens.",
        "N",
        least=0,
        most=MAX_TOKENS,
    )


@dataclass(frozen=True, kw_only=True)
class CacheOptions(ModelOptions):
    """What a cache holds, in a replay and in a simulated engine alike."""

    output_reuse: bool | None = option(
        None,
        "Cache each answer too, so that the agent's next prompt can hit it.  "
        "[default: on in a simulation; in a replay, only if the log is an engine's own or its hit counts show it]",
    )


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(CacheOptions):
    """The rules of a replay, and which requests its measures cover."""

    hold: Hold = option(
        "trace", "Whether a request pins its blocks for as long as the trace says it ran, or does not pin them at all."
    )
    partial_block: PartialBlock = option("drop", "Whether a prompt's last block is cached when it is only partly full.")
    warmup: float | str = option(
        0, "Leave this many requests, or this share of them, at the start out of every measure.", "N|P%"
    )


@dataclass(frozen=True, kw_only=True)
class PriceOptions(Options):
    """The prices that turn GPU time and tokens into dollars."""

    gpu_price: float | None = option(
        None, "What one GPU costs for an hour.", "DOLLARS", least=LEAST_DOLLARS, most=MAX_DOLLARS
    )
    input_price: float | None = option(
        None,
        "The base price of a million input tokens.  [default: the model's list price]",
        "DOLLARS",
        least=LEAST_DOLLARS,
        most=MAX_DOLLARS,
    )


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """The latencies that a service must keep."""

    ttft: float | None = option(
        None,
        "The most seconds allowed for the mean and the p90 time to the first token.",
        "SECONDS",
        least=1e-6,
        most=MAX_SECONDS,
    )
    tpot: float | None = option(
        None,
        "The most seconds allowed for the p90 time of each token after the first.",
        "SECONDS",
        least=1e-6,
        most=MAX_SECONDS,
    )


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    """What `simulate` reports for each combination of settings."""

    seeds: int = option(
        1, "Average each row over this many seeds, from --seed on, and give 95% intervals.", "N", least=1, most=1000
    )
    unfinished: bool = option(False, "Make --per-request also list the requests that had not finished at the end.")
    tier_bounds: bool = option(
        False, "Also compare each tier's policy with Belady's, on the prompts that were written to that tier."
    )


@dataclass(frozen=True, kw_only=True)
class Shortlist(Options):
    """One of the pairs of a model and a GPU that `plan` chooses between."""

    model: str | None = option(
        None, "The models to choose between, like minimax-m2.5,glm-5.", "NAME|config.json", lists=True
    )
    gpu: str | None = option(
        None,
        "The GPUs to choose between, like h200,b200.  [default: all that have a price]",
        "NAME|FILE.toml",
        lists=True,
    )


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """The team that `plan` plans for, and the limits of its search."""

    developers: int | None = option(
        None,
        "How many developers use the service. They are idle much of the time, so the pauses in the log say how many "
        "busy agents they amount to.",
        "N",
        least=1,
        most=10**7,
    )
    working_hours: float | None = option(
        None,
        "How many hours at the busiest hour's load make up a day's traffic.  [default: as in the log, or 8]",
        "HOURS",
        least=1,
        most=24,
    )
    headroom: float | str | None = option(
        None,
        "Leave room for the load to grow by a share, for a replica to fail, or for both.",
        "25%|replica|25%,replica",
    )
    host_memory_per_gpu: float | str | None = option(
        None,
        "The most host RAM that a plan may use as a cache, for each GPU.  "
        "[default: 3 times the GPU's memory, up to 192GiB]",
        "SIZE",
    )
    api_model: str | None = option(
        None,
        "The models whose API prices the plan is compared with.  [default: the planned models, and those in the log]",
        "LIST",
    )


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    """Which of the benchmarks in its files `calibrate` uses."""

    only: dict[str, str] = option({}, "Use only the benchmarks with these labels, like engine=vllm.", "COLUMN=VALUE")


@dataclass(frozen=True, kw_only=True)
class WorkOptions(SeedOptions):
    """How replays and simulations are carried out. Only the seed can change a result."""

    compile: bool | None = option(
        None, "Compile policies with numba.  [default: only built-in policies, and only when that saves time]"
    )
    jobs: int | None = option(None, "How many processes to use.  [default: one for each core]", "N", least=1, most=1024)


@dataclass(frozen=True, kw_only=True)
class IntervalOptions(WorkOptions):
    """The options of the commands that give confidence intervals."""

    draws: int = option(20, "How many random draws each 95% interval is computed from.", "N", least=20, most=1000)

    def draws_given(self) -> Flags:
        """Return the command line's words for `draws`, unless it has its default."""
        return IntervalOptions(draws=self.draws).given()
