"""Every shared option, declared once for the command line, Python and sweeps.

An option is a field of a frozen dataclass, and its type says how it is written:

    bool                  --name, or --name/--no-name if it is not off by default
    int, float, str       --name VALUE
    Literal["a", "b"]     --name a
    tuple[int, ...]       --name 1,2 --name 3
    dict[str, str]        --name key=value,key=value

`--help` imports this module, so it must import nothing heavy.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, Union, get_args, get_origin

from kvsim.errors import KvsimError

DEFAULT_POLICY = "lru"
DEFAULT_POLICIES = "lru,ttl,lfu,belady"
TimeUnit = Literal["s", "ms", "us", "ns", "days"]
Arrivals = Literal["recorded", "closed"]
Hold = Literal["trace", "none"]
PartialBlock = Literal["drop", "keep"]


def option(
    default: object, help: str, metavar: str | None = None, *, flag: str | None = None, least: int | None = None
) -> Any:
    """Declare a field. `flag` is for one that is not the field's name with dashes."""
    about = {"help": help, "metavar": metavar, "flag": flag, "least": least}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=about)
    return field(default=default, metadata=about)


class Option(NamedTuple):
    """A field's declaration. `types` and `choices` are those of one value, also where a `container` holds several."""

    name: str
    default: object
    container: type | None
    types: tuple[type, ...]
    choices: tuple[str, ...]
    help: str
    metavar: str | None
    flag: str
    least: int | None

    def values(self, setting: Any) -> list[Any]:
        if setting is None:
            return []
        return list(setting.values() if self.container is dict else setting) if self.container else [setting]

    def check_range(self, setting: object) -> None:
        for value in self.values(setting):
            if self.choices and value not in self.choices:
                raise KvsimError(f"{self.flag} must be one of {', '.join(self.choices)}, not {value!r}")
            if self.least is not None and not value >= self.least:
                raise KvsimError(f"{self.flag} must be at least {self.least}, not {value}")

    def typed(self, setting: Any) -> object:
        """A file's value as this field holds it."""
        if not self.container:
            return self._typed_value(setting)
        if not isinstance(setting, Mapping if self.container is dict else list | tuple):
            raise KvsimError(f"{self.name} must be {_WORDS[self.container]}, not {setting!r}")
        values = tuple(map(self._typed_value, self.values(setting)))
        return dict(zip(setting, values, strict=True)) if self.container is dict else values

    def _typed_value(self, value: object) -> object:
        for kind in self.types:
            if _is_a(kind, value):
                return value if kind is float else kind(value)
        raise KvsimError(f"{self.name} must be {' or '.join(_WORDS[kind] for kind in self.types)}, not {value!r}")

    def words(self, setting: Any) -> list[str]:
        if self.types == (bool,):
            return [self.flag if setting else f"--no-{self.flag[2:]}"]
        if self.container is dict:
            return [self.flag, ",".join(f"{key}={value}" for key, value in setting.items())]
        return [self.flag, ",".join(map(str, self.values(setting)))]


_WORDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list",
    dict: "a table",
}


def _is_a(kind: type, value: object) -> bool:
    if kind in (int, float):
        return isinstance(value, Real) and not isinstance(value, bool) and (kind is float or value % 1 == 0)
    return isinstance(value, str | os.PathLike) if kind is str else value in (True, False)


def _alternatives(annotation: Any) -> list[Any]:
    listed = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [each for each in listed if each is not NoneType]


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
            container = get_origin(types[0]) if get_origin(types[0]) in (tuple, dict) else None
            if container:
                types = _alternatives(get_args(types[0])[container is dict])
            choices = get_args(types[0]) if get_origin(types[0]) is Literal else ()
            default = each.default if each.default_factory is MISSING else each.default_factory()
            about = {**each.metadata, "flag": each.metadata["flag"] or f"--{each.name.replace('_', '-')}"}
            found.append(Option(each.name, default, container, (str,) if choices else tuple(types), choices, **about))
        return tuple(found)

    @classmethod
    def from_table(cls, table: Mapping[str, object]) -> Self:
        """From those of a file's keys that belong to this group. Each value's type is checked."""
        given = (each for each in cls.declared() if table.get(each.name) is not None)
        return cls(**{each.name: each.typed(table[each.name]) for each in given})

    @classmethod
    def within(cls, larger: "Options") -> Self:
        """This group alone, out of one that inherits from it."""
        return cls(**{each.name: getattr(larger, each.name) for each in fields(cls)})

    def flags(self) -> list[str]:
        """The command line's words for whatever differs from the default."""
        changed = (each for each in self.declared() if getattr(self, each.name) != each.default)
        return [word for each in changed for word in each.words(getattr(self, each.name))]


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise KvsimError(f"--seed must be from 0 to 2^63, not {seed}")


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    seed: int = option(0, "For start times, draws and random policies.")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """The user's word on what a file cannot say for itself. A cached parse depends on all of these."""

    format: str | None = option(None, "The trace's format, if it is detected wrongly.", "NAME")
    block_size: int | None = option(None, "Set the block size, or make it coarser.", "TOKENS")
    time_unit: TimeUnit | None = option(None, "The unit of numeric times.")
    duration_unit: TimeUnit | None = option(None, "The unit of a table's durations.")
    tokenizer: str | None = option(None, "A Hugging Face tokenizer for logs with text.", "NAME")
    columns: dict[str, str] = option({}, "Map a table's column: time=when.", "ROLE=NAME", flag="--column")
    skip_bad_lines: bool = option(False, "Count broken lines and go on.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SeedOptions, ReadOptions):
    """How a trace is read, and how its sessions are then arranged."""

    cache: bool = option(True, "Reuse an earlier parse of unchanged files.  [default: on]")
    sessions: int | None = option(None, "Take the first N sessions.", "N")
    stagger: float | None = option(None, "Start sessions S seconds apart (60 if they have no clock).", "S")
    window: float | None = option(None, "Start sessions at random within S seconds.", "S")
    concurrency: int | None = option(None, "Keep N sessions live: start one as another ends.", "N")
    hints: str | None = option(None, "Make hints from the future: oracle:sigma=1,share=0.5, shuffled or none.", "KIND")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    model: str | None = option(None, "Sets bytes a token and the cost model: llama-3.1-70b.", "NAME|config.json")
    kv_dtype: str | None = option(None, "bf16 (default), fp16, fp32, fp8, int8, fp4 or int4.", "TYPE")
    kv_bytes_per_token: float | None = option(None, "Bytes of KV data a token, whatever --model says.", "N")


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(ModelOptions):
    """The rules of a replay, and what its measures cover."""

    hold: Hold = option("trace", "Whether a request pins its blocks while it is in flight.")
    partial_block: PartialBlock = option("drop", "Whether a part-filled last block is cached.")
    warmup: float | str = option(0, "Leave the first requests out of every measure.", "N|P%")


@dataclass(frozen=True, kw_only=True)
class ServingOptions(ModelOptions):
    """An engine and its load. Each combination of the lists' values is one simulation."""

    gpu: str | None = option(None, "a100, h100, h200, b200, l40s, rtx-4090, rtx-pro-6000, mi300x.", "NAME|FILE.toml")
    tensor_parallel_size: int | None = option(None, "GPUs in a replica.  [default: the fewest that hold it]", "N")
    weight_dtype: str | None = option(None, "bf16, fp8, fp4, int4 and so on.  [default: the model's own]", "TYPE")
    gpu_memory_utilization: float | None = option(None, "The share for weights and cache.  [default: 0.9]", "SHARE")
    capacity: tuple[int | str, ...] = option((), "A replica's cache, like 20000 or 400GiB.  [default: from the GPU]")
    timing: str | None = option(None, "Step times, as `calibrate` writes them.  [default: from the GPU]", "FILE.toml")
    max_num_batched_tokens: int = option(8192, "A step's budget of tokens.", "N", least=1)
    max_num_seqs: int = option(256, "The most requests that run at once.", "N", least=1)
    max_model_len: int | None = option(None, "Reject longer requests.  [default: no limit]", "TOKENS", least=1)
    policy: tuple[str, ...] = option((DEFAULT_POLICY,), "Eviction policies: names or files.")
    admission: tuple[str, ...] = option(("fcfs",), "fcfs, longest-prefix, thunderagent, working-set or files.")
    host_memory: tuple[int | str, ...] = option((0,), "A second cache for each replica, like 1TiB; 0 for none.")
    disk: tuple[int | str, ...] = option((0,), "A third, likewise.")
    host_bandwidth: float | None = option(None, "A replica's loading from it.  [default: from the GPU]", "GB/S")
    disk_bandwidth: float | None = option(None, "Likewise, from disk.", "GB/S")
    replicas: tuple[int, ...] = option((1,), "Engines behind the router.", least=1)
    router: tuple[str, ...] = option(
        ("round-robin",), "round-robin, random, least-loaded, sticky, sglang, dynamo, llm-d or files."
    )
    arrivals: Arrivals | None = option(None, "Closed: an agent waits for each answer.  [default: recorded]")
    speedup: float | None = option(None, "Divide recorded times by this.", "X")
    agents: tuple[int, ...] = option((), "Keep this many agents at work, each playing session after session.", least=1)
    max_gap: float | None = option(None, "Cap an agent's pauses.  [default: 300 with --agents]", "S", least=0)
    duration: float | None = option(None, "Simulated time to measure, with --agents.  [default: enough]", "S")
    warmup_seconds: float | None = option(None, "Time before that.  [default: a quarter of it]", "S", least=0)


@dataclass(frozen=True, kw_only=True)
class PriceOptions(Options):
    gpu_price: float | None = option(None, "What one GPU costs for an hour.", "DOLLARS")
    input_price: float | None = option(None, "A million input tokens' base price, in place of the list's.", "DOLLARS")

    def __post_init__(self) -> None:
        for each in PriceOptions.declared():
            if (price := getattr(self, each.name)) is not None and not 0 < price < math.inf:
                raise KvsimError(f"{each.flag} must be above 0, not {price}")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class FitOptions(PriceOptions, ServingOptions, ReplayOptions):
    """One engine and the latencies that it must keep; or, with no `gpu` or `timing`, one cache and a hit rate."""

    target: float | str | None = option(None, "Without GPUs: the block hit rate to keep.  [default: 90%]", "RATE")
    ttft: float | None = option(None, "The most that p90 time to the first token may be.", "S")
    tpot: float | None = option(None, "The most that p90 time for each later token may be.", "S")
    agents: tuple[int, ...] = option((), "Find the replicas that this many agents need.", "N", least=1)
    router: tuple[str, ...] = option((), "A name or a file.  [default: round-robin, and a cache-aware one]", "NAME")
    max_gap: float | None = option(None, "Cap an agent's pauses.  [default: 300]", "S", least=0)


@dataclass(frozen=True, kw_only=True)
class WorkOptions(SeedOptions):
    """How replays are carried out. Only the seed can change a result."""

    compile: bool | None = option(None, "Compile policies with numba.  [default: built-ins, when it pays]")
    jobs: int | None = option(None, "Processes to use.  [default: all cores]", "N", least=1)


@dataclass(frozen=True, kw_only=True)
class IntervalOptions(WorkOptions):
    draws: int = option(20, "Draws for intervals.", least=20)
