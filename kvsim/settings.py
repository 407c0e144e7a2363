"""Every shared option, declared once for the command line, Python and sweeps.

An option is a field of a frozen dataclass, and its type says how it is written:

    bool                  --name, or --name/--no-name if it is not off by default
    int, float, str       --name VALUE
    Literal["a", "b"]     --name a
    dict[str, str]        --name key=value,key=value

Each holds one value. One that `lists` is written --name 1,2 --name 3, and gives an object for each combination.

`--help` imports this module, so it must import nothing heavy.
"""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ForwardRef, Generic, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from kvsim.errors import KvsimError
from kvsim.specs import split_list

DEFAULT_POLICY = "lru"
DEFAULT_POLICIES = "lru,ttl,lfu,belady"
MOST_COMBINATIONS = 10_000
# Far past any real use, and small enough that no arithmetic on them overflows.
MOST_TOKENS = 10**9
MOST_SECONDS = 10**10
LEAST_DOLLARS = 1e-6
MOST_DOLLARS = 10**6
DEFAULT_ATTENTION_LENGTH = 50_000.0
Sizes = float | str | Iterable[float | str]
# The command line's words for some options, by their names.
Flags = dict[str, list[str]]
TimeUnit = Literal["s", "ms", "us", "ns", "days"]
Hold = Literal["trace", "none"]
PartialBlock = Literal["drop", "keep"]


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
    """Declare a field. `flag` is for one that is not the field's name with dashes.

    Every number has a `least` and a `most`, so that nonsense is refused by the flag's name before any work.
    """
    about = {"help": help, "metavar": metavar, "flag": flag, "least": least, "most": most, "lists": lists}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=about)
    return field(default=default, metadata=about)


class Option(NamedTuple):
    """A field's declaration. `types` and `choices` are those of one value, also where it `is_table` of several."""

    name: str
    default: object
    is_table: bool
    types: tuple[type, ...]
    choices: tuple[str, ...]
    help: str
    metavar: str | None
    flag: str
    least: float | None
    most: float | None
    lists: bool

    def check_range(self, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise KvsimError(f"{self.flag} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.least is not None and 0 < self.least < 1 and not value > 0:
            raise KvsimError(f"{self.flag} must be above 0, not {value}")
        if self.least is not None and not value >= self.least:
            has_limit = self.most is not None and self.most < math.inf
            allowed = f"from {self.least:,} to {self.most:,}" if has_limit else f"at least {self.least:,}"
            raise KvsimError(f"{self.flag} must be {allowed}, not {value}")
        if self.most is not None and not value <= self.most:
            raise KvsimError(f"{self.flag} must be at most {self.most:,}, not {value}")

    def typed(self, given: object) -> object:
        """A value from a file or from Python, as this field holds it."""
        if not self.is_table:
            return self._typed_value(given)
        if not isinstance(given, Mapping):
            raise KvsimError(f"{self.name} must be a table, not {given!r}")
        return {key: self._typed_value(value) for key, value in given.items()}

    def _typed_value(self, value: object) -> object:
        for kind in self.types:
            if _is_a(kind, value):
                return value if kind is float else kind(value)
        if object in self.types:
            return value
        if isinstance(value, list | tuple | range):
            raise KvsimError(f"{self.name} takes one value here, not {value!r}; a sweep has a row for each of several")
        raise KvsimError(f"{self.name} must be {' or '.join(_WORDS[kind] for kind in self.types)}, not {value!r}")

    def listed(self, given: object) -> list[object]:
        """From one value, several, or text with commas. Only a field that `lists` has more than one."""
        if not self.lists:
            return [given]
        entries = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values = [each for entry in entries for each in (split_list(entry) if isinstance(entry, str) else [entry])]
        if not values:
            raise KvsimError(f"{self.name} is an empty list")
        return [int(each) if isinstance(each, str) and each.isdecimal() else each for each in values]

    def words(self, values: Sequence[Any]) -> list[str]:
        if self.types == (bool,):
            return [self.flag if values[0] else f"--no-{self.flag[2:]}"]
        if self.is_table:
            values = [f"{key}={value}" for key, value in values[0].items()]
        return [self.flag, ",".join(dict.fromkeys(map(str, values)))]


_WORDS: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def _is_a(kind: type, value: object) -> bool:
    if kind in (int, float):
        return isinstance(value, Real) and not isinstance(value, bool) and (kind is float or value % 1 == 0)
    return isinstance(value, str | os.PathLike) if kind is str else kind is bool and value in (True, False)


def _alternatives(annotation: object) -> list[Any]:
    listed = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    # A class that is named in quotes is too heavy to import here, so its user checks the value.
    return [object if isinstance(each, ForwardRef) else each for each in listed if each is not NoneType]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each group of options. A larger group inherits from the groups that it takes in."""

    def __post_init__(self) -> None:
        for each in self.declared():
            each.check_range(getattr(self, each.name))

    @classmethod
    @cache
    def declared(cls) -> tuple[Option, ...]:
        found = []
        for each in fields(cls):
            types = _alternatives(each.type)
            if is_table := get_origin(types[0]) is dict:
                types = _alternatives(get_args(types[0])[1])
            choices = get_args(types[0]) if get_origin(types[0]) is Literal else ()
            default = each.default if each.default_factory is MISSING else each.default_factory()
            about = {**each.metadata, "flag": each.metadata["flag"] or f"--{each.name.replace('_', '-')}"}
            found.append(Option(each.name, default, is_table, (str,) if choices else tuple(types), choices, **about))
        return tuple(found)

    @classmethod
    def from_table(cls, table: Mapping[str, object]) -> Self:
        """From those of a file's keys that belong to this group. Each value's type is checked."""
        given = (each for each in cls.declared() if table.get(each.name) is not None)
        return cls(**{each.name: each.typed(table[each.name]) for each in given})

    @classmethod
    def combinations(cls, table: Mapping[str, object]) -> list[Self]:
        """What the lists in `table` multiply out to. Later fields vary faster."""
        axes = {each.name: each.listed(table[each.name]) for each in cls.declared() if table.get(each.name) is not None}
        if (count := math.prod(map(len, axes.values()))) > MOST_COMBINATIONS:
            raise KvsimError(f"these lists give {count:,} combinations, and the most is {MOST_COMBINATIONS:,}")
        return [cls.from_table(dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]

    @classmethod
    def within(cls, larger: "Options") -> Self:
        """This group alone, out of one that inherits from it."""
        return cls(**{each.name: getattr(larger, each.name) for each in fields(cls)})

    def changed(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, **settings)

    def given(self, *others: Self) -> Flags:
        """The command line's words for each option that differs from its default. `others` are further combinations."""
        found = {}
        for each in self.declared():
            values = [getattr(options, each.name) for options in (self, *others)]
            if any(value != each.default for value in values):
                found[each.name] = each.words(values)
        return found

    def flags(self, *others: Self) -> list[str]:
        return [word for words in self.given(*others).values() for word in words]


Kind = TypeVar("Kind", bound=Options)


@dataclass(frozen=True)
class Stated(Generic[Kind]):
    """A group, and the names of the options that were given, even if at their defaults."""

    options: Kind
    names: frozenset[str]

    def given(self) -> Flags:
        stated = (each for each in self.options.declared() if each.name in self.names)
        return {
            each.name: each.words([value])
            for each in stated
            if (value := getattr(self.options, each.name)) is not False
        }


def flags_for(**values: object) -> Flags:
    """For a command's own options, which are in no group."""

    def words(value: object) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return {name: [f"--{name.replace('_', '-')}", words(value)] for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    seed: int = option(0, "For start times, draws and random policies.", least=0, most=2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """The user's word on what a file cannot say for itself. A cached parse depends on all of these."""

    format: str | None = option(None, "The trace's format, if it is detected wrongly.", "NAME")
    block_size: int | None = option(
        None, "Set the block size, or make it coarser.", "TOKENS", least=1, most=MOST_TOKENS
    )
    time_unit: TimeUnit | None = option(None, "The unit of numeric times.")
    duration_unit: TimeUnit | None = option(None, "The unit of a table's durations.")
    tokenizer: str | None = option(None, "A Hugging Face tokenizer for logs with text.", "NAME")
    columns: dict[str, str] = option({}, "Map a table's column: time=when.", "ROLE=NAME", flag="--column")
    skip_bad_lines: bool = option(False, "Count broken lines and go on.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SeedOptions, ReadOptions):
    """How a trace is read, and how its sessions are then arranged."""

    cache: bool = option(True, "Reuse an earlier parse of unchanged files.  [default: on]")
    sessions: int | None = option(None, "Take the first N sessions.", "N", least=1, most=10**10)
    stagger: float | None = option(
        None, "Start sessions S seconds apart (60 if they have no clock).", "S", least=0, most=MOST_SECONDS
    )
    window: float | None = option(None, "Start sessions at random within S seconds.", "S", least=0, most=MOST_SECONDS)
    concurrency: int | None = option(
        None, "Keep N sessions live: start one as another ends.", "N", least=1, most=10**10
    )
    hints: str | None = option(None, "Make hints from the future: oracle:sigma=1,share=0.5, shuffled or none.", "KIND")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    model: str | None = option(None, "Sets bytes a token and the cost model: llama-3.1-70b.", "NAME|config.json")
    kv_dtype: str | None = option(None, "bf16, fp16, fp32, fp8, int8, fp4, int4.  [default: the model's own]", "TYPE")
    kv_bytes_per_token: float | None = option(
        None, "Bytes of KV data a token, whatever --model says.", "N", least=1, most=10**9
    )
    prefix_cache_retention_interval: int = option(
        0, "With window or recurrent layers, also keep a checkpoint every N tokens.", "N", least=0, most=MOST_TOKENS
    )


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(ModelOptions):
    """The rules of a replay, and what its measures cover."""

    hold: Hold = option("trace", "Whether a request pins its blocks while it is in flight.")
    partial_block: PartialBlock = option("drop", "Whether a part-filled last block is cached.")
    warmup: float | str = option(0, "Leave the first requests out of every measure.", "N|P%")


@dataclass(frozen=True, kw_only=True)
class PriceOptions(Options):
    gpu_price: float | None = option(
        None, "What one GPU costs for an hour.", "DOLLARS", least=LEAST_DOLLARS, most=MOST_DOLLARS
    )
    input_price: float | None = option(
        None,
        "A million input tokens' base price, in place of the list's.",
        "DOLLARS",
        least=LEAST_DOLLARS,
        most=MOST_DOLLARS,
    )


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """The latencies that a service must keep."""

    ttft: float | None = option(
        None, "The most that the mean and the p90 time to the first token may be.", "S", least=1e-6, most=MOST_SECONDS
    )
    tpot: float | None = option(
        None, "The most that p90 time for each later token may be.", "S", least=1e-6, most=MOST_SECONDS
    )


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    """What `simulate` reports of each set-up."""

    seeds: int = option(1, "Average this many seeds, from --seed on, with 95% intervals.", "N", least=1, most=1000)
    unfinished: bool = option(False, "Let --per-request also list the requests that are unfinished at the end.")


@dataclass(frozen=True, kw_only=True)
class Shortlist(Options):
    model: str | None = option(None, "The models to choose between: minimax-m2.5,glm-5.", lists=True)
    gpu: str | None = option(None, "The GPUs to choose between.  [default: all that have a price]", lists=True)


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    developers: int | None = option(None, "The team. The log's pauses turn it into agents.", "N", least=1, most=10**7)
    working_hours: float | None = option(
        None, "A day's traffic, in busy hours.  [default: the log's, or 8]", "HOURS", least=1, most=24
    )
    headroom: float | str | None = option(None, "Room to grow, to lose a replica, or both.", "25%|replica|25%,replica")
    host_memory_per_gpu: float | str | None = option(
        None, "The most RAM to use as a cache.  [default: 3 times the GPU's, up to 192GiB]", "SIZE"
    )
    api_model: str | None = option(None, "APIs to compare with.  [default: the models' own, and the log's]", "LIST")


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    only: dict[str, str] = option({}, "Take only the runs with these labels: engine=vllm.", "COLUMN=VALUE")


@dataclass(frozen=True, kw_only=True)
class WorkOptions(SeedOptions):
    """How replays are carried out. Only the seed can change a result."""

    compile: bool | None = option(None, "Compile policies with numba.  [default: built-ins, when it pays]")
    jobs: int | None = option(None, "Processes to use.  [default: all cores]", "N", least=1, most=1024)


@dataclass(frozen=True, kw_only=True)
class IntervalOptions(WorkOptions):
    draws: int = option(20, "Draws for intervals.", least=20, most=1000)

    def draws_given(self) -> Flags:
        return IntervalOptions(draws=self.draws).given()
