"""The data of a trace: an array for each column, with an entry for each request, in replay order."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from kvsim.trace._chains import grouped, renumbered
from kvsim.trace.chains import Chains

# Times are whole microseconds.
SECOND = 1_000_000
# Estimates the duration of a request whose log has none.
TIME_PER_OUTPUT_TOKEN = 25_000
UNKNOWN = -1
SYNTHETIC = "Synthetic data: generated, not measured."


class Stop(IntEnum):
    """Why a request ended, where the trace says."""

    UNKNOWN = 0
    TOOL_USE = 1
    END_TURN = 2
    OTHER = 3


class Provider(IntEnum):
    """Whose rules of prompt caching applied to a request, where the trace says."""

    UNKNOWN = 0
    ANTHROPIC = 1
    OPENAI = 2
    OPENAI_EARLIER = 3
    OTHER = 4


class ServiceTier(IntEnum):
    """The level of service that a provider charged a request for."""

    STANDARD = 0
    FAST = 1
    PRIORITY = 2
    ULTRAFAST = 3
    FLEX = 4
    BATCH = 5
    OTHER_TIER = 6


class Region(IntEnum):
    """Where a provider had to serve a request, as far as that changes its price."""

    GLOBAL = 0
    US = 1
    CLOUD_REGION = 2
    GOVERNMENT_CLOUD = 3
    OTHER_REGION = 4


class Follows(IntEnum):
    """An event that the log marks just before a request, and that changed its prompt."""

    NOTHING = 0
    COMPACTION = 1
    MODEL_CHANGE = 2


# In `follows`, the mark of a request that a simulation adds to write the summary of a compaction. No file holds it.
ASKS_FOR_SUMMARY = -1

# The columns that every trace has, with their types.
COLUMNS: dict[str, type] = {
    "arrival": np.int64,
    "duration": np.int64,
    "input_tokens": np.int64,
    "output_tokens": np.int64,
    "reported_hit_tokens": np.int64,
    "lifetime": np.int32,
    "session": np.int32,
    "agent": np.int32,
    "kind": np.int32,
    "input_order": np.int32,
    "stop": np.int8,
    "provider": np.int8,
    "partial": np.bool_,
}
# The columns that most traces lack, each with the value that stands for none.
OPTIONAL_COLUMNS: dict[str, np.generic] = {
    "tool": np.int32(0),
    "model": np.int32(0),
    "hint": np.float64("nan"),
    "follows": np.int8(0),
    "written_tokens": np.int32(UNKNOWN),
    "written_5m_tokens": np.int32(0),
    "service_tier": np.int8(0),
    "region": np.int8(0),
    "ttft": np.int64(UNKNOWN),
    "source": np.int32(0),
    "repeated_output_tokens": np.int32(UNKNOWN),
}


@dataclass(frozen=True, kw_only=True)
class SourceLog:
    """One source of a trace's requests: all its logs of one format, or a data set, or a converted trace."""

    format: str
    """The format's name, or the name of a public data set."""
    file: str = ""
    """The converted trace or the folder that it came in, if that may tell it from another source of its format."""
    stub_output_share: float = 0
    """The share of requests whose output the log counts only as far as its first tokens."""


def names_of_sources(sources: Sequence[SourceLog]) -> list[str]:
    """Return a distinct name for each source: its format, with its file or a number if others have that format too."""
    names = []
    for source in sources:
        needs_file = any(other.format == source.format and other.file != source.file for other in sources)
        names.append(f"{source.format} in {source.file}" if needs_file and source.file else source.format)
    return [
        f"{name} {names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


@dataclass(frozen=True)
class Origin:
    """Where a trace came from, and what had to be assumed in reading it.

    `caveats` and `rows` are kept in a converted trace, which may be shared. So they must hold no path or name.
    """

    name: str
    format: str
    _: KW_ONLY
    time_unit: str = "us"
    own_clock: bool = False
    """Whether each session counts time from its own start, so that the log does not say how they overlapped."""
    epoch: int | None = None
    """The date of the trace's time 0, in microseconds since 1970, if the log has dates. A converted trace has none."""
    synthetic: bool = False
    sessions_inferred: bool = False
    """Whether some sessions were worked out from continued prefixes, because the log names none."""
    files: int = 0
    caveats: list[str] = field(default_factory=list)
    """Assumptions that may affect a result. Every output prints them."""
    skips: list[str] = field(default_factory=list)
    """What was left out of the files. Every output prints these too."""
    notes: list[str] = field(default_factory=list)
    """Details that only `kvsim inspect` prints."""
    rows: dict[str, int] = field(default_factory=dict)
    """Counts of the rows that were read, by what became of them. `kvsim inspect` prints them."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """What it takes to read the trace again."""
    load_options: dict[str, object] = field(default_factory=dict)
    """The options that were given to read and arrange it."""
    oracle_hints: str = ""
    """The setting of `--hints` that made the hints from the future, if one did."""
    sources: list[SourceLog] = field(default_factory=list)
    """What the `source` column indexes. It may be empty if `format` is the only source."""

    @property
    def warnings(self) -> list[str]:
        """Return the sentences that every output of this trace must carry."""
        warnings = list(self.caveats)
        if self.oracle_hints:
            warnings.append(
                f"Oracle hints ({self.oracle_hints}): made from the trace's future, which no real caller knows."
            )
        return warnings + self.skips


@dataclass(frozen=True)
class Starts:
    """The rule that gave sessions their start times."""

    rule: str = "recorded"
    """`recorded`, `stagger`, `window` or `concurrency`."""
    value: float = 0
    """The seconds between starts, the seconds of the window, or the number of live sessions."""
    seed: int = 0

    def __str__(self) -> str:
        return {
            "recorded": "times as recorded",
            "stagger": f"sessions start {self.value:g} s apart",
            "window": f"sessions start at random within {self.value:g} s (seed {self.seed})",
            "concurrency": f"{self.value:g} sessions live at once",
        }[self.rule]


def _not_given() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class RequestTable:
    """The columns of a `Trace`, and what follows from them. Arrays are by request, unless they say otherwise."""

    chains: Chains
    """Each prompt's blocks."""
    _: KW_ONLY
    arrival: np.ndarray
    """Microseconds, never falling."""
    duration: np.ndarray
    """The request's latency as the log measured it, in microseconds, or UNKNOWN."""
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    reported_hit_tokens: np.ndarray
    """What the server or provider says it read from its cache, or UNKNOWN."""
    lifetime: np.ndarray
    """The seconds for which the provider was asked to cache the prompt, or 0. Of two lifetimes, it is the longer."""
    session: np.ndarray
    agent: np.ndarray
    """One conversation within a session: the main one, or a subagent's. Numbered over all sessions."""
    kind: np.ndarray
    """A number for the log's own class of request."""
    input_order: np.ndarray
    """The request's place in the files. It breaks ties when sessions are given other start times."""
    stop: np.ndarray
    """A `Stop`."""
    provider: np.ndarray
    """A `Provider`."""
    partial: np.ndarray
    """Whether the chain's last block is only partly filled."""
    block_size: int
    session_names: list[str]
    """By session, or empty where they have none."""
    session_start: np.ndarray
    """By session, in microseconds."""
    origin: Origin
    starts: Starts = Starts()
    tool: np.ndarray = field(default_factory=_not_given)
    """The tool that the answer called, or 0. Tools are numbered by first use, so that no number tells of the future."""
    model: np.ndarray = field(default_factory=_not_given)
    """An index into `model_names`, and 0 where the log names none."""
    hint: np.ndarray = field(default_factory=_not_given)
    """The caller's estimate of the seconds from the request's end to its agent's next arrival, or NaN."""
    follows: np.ndarray = field(default_factory=_not_given)
    """A `Follows`, or ASKS_FOR_SUMMARY."""
    written_tokens: np.ndarray = field(default_factory=_not_given)
    """What the provider says it wrote to its cache, or UNKNOWN."""
    written_5m_tokens: np.ndarray = field(default_factory=_not_given)
    """Where a request wrote for two lifetimes, the part that was written for five minutes."""
    service_tier: np.ndarray = field(default_factory=_not_given)
    """A `ServiceTier`."""
    region: np.ndarray = field(default_factory=_not_given)
    """A `Region`."""
    ttft: np.ndarray = field(default_factory=_not_given)
    """The time to the first token as the log measured it, in microseconds, or UNKNOWN. No policy or rule sees it."""
    source: np.ndarray = field(default_factory=_not_given)
    """An index into `sources` and `source_names`. All of a session's requests have the same."""
    repeated_output_tokens: np.ndarray = field(default_factory=_not_given)
    """How many leading tokens of its agent's previous answer the prompt repeats. UNKNOWN leaves it to the lengths."""
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)
    """The user's own numbers, with NaN for none."""
    tool_names: list[str] = field(default_factory=list)
    """By tool. A converted trace has none."""
    model_names: list[str] = field(default_factory=lambda: [""])

    def __post_init__(self) -> None:
        for name, missing_value in OPTIONAL_COLUMNS.items():
            if len(getattr(self, name)) == 0:
                object.__setattr__(self, name, np.full(len(self), missing_value))

    def __len__(self) -> int:
        return len(self.arrival)

    @property
    def label(self) -> str:
        """Return the name that outputs show. It says if the data is synthetic, or has hints from the future."""
        marks = []
        if self.origin.synthetic and "synthetic" not in self.origin.name:
            marks.append("synthetic")
        if self.origin.oracle_hints:
            marks.append("oracle hints")
        return f"{self.origin.name} ({', '.join(marks)})" if marks else self.origin.name

    @property
    def sessions(self) -> int:
        """Return how many sessions there are."""
        return len(self.session_start)

    @property
    def sources(self) -> list[SourceLog]:
        """Return the sources that were read together. A part of a trace still lists them all."""
        return self.origin.sources or [SourceLog(format=self.origin.format)]

    @property
    def source_names(self) -> list[str]:
        """Return what outputs call each source, such as "claude-code" and "codex"."""
        return names_of_sources(self.sources)

    def session_name(self, session: int) -> str:
        """Return a session's name in the log, or else one made from its number."""
        return self.session_names[session] if self.session_names else f"session {session}"

    @cached_property
    def end(self) -> np.ndarray:
        """Return when each request ended. Where the log has no duration, it is estimated from the output."""
        estimated = self.output_tokens * TIME_PER_OUTPUT_TOKEN
        return self.arrival + np.where(self.duration == UNKNOWN, estimated, self.duration)

    @property
    def span_seconds(self) -> float:
        """Return the seconds from the first arrival to the last."""
        return float(self.arrival[-1] - self.arrival[0]) / SECOND

    @cached_property
    def whole_chains(self) -> Chains:
        """Return the chains without their partly filled last blocks."""
        if not self.partial.any():
            return self.chains
        return self.chains.cut(np.where(self.partial, self.chains.length - 1, self.chains.length))

    @cached_property
    def labels_by_arrival(self) -> tuple[np.ndarray, ...]:
        """Return session, agent and kind, numbered as they first arrive, so that no number tells of the future."""
        return tuple(number_by_first_use(labels) for labels in (self.session, self.agent, self.kind))

    @cached_property
    def turns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays: the row of the agent's previous request, or -1; and how many the agent has made before."""
        _, agent, _ = self.labels_by_arrival
        rows_by_agent, agent_offsets = grouped(agent, int(agent.max(initial=0)) + 1)
        sorted_position = np.empty(len(self), np.int32)
        sorted_position[rows_by_agent] = np.arange(len(self), dtype=np.int32)
        turn = sorted_position - agent_offsets.astype(np.int32)[agent]
        previous_row = np.where(turn > 0, rows_by_agent.astype(np.int32)[sorted_position - 1], -1)
        return previous_row, turn

    @cached_property
    def idle_gaps(self) -> np.ndarray:
        """Return the seconds since the agent's previous request ended: 0 if they overlap, NaN for its first."""
        previous_row, _ = self.turns
        return np.where(previous_row < 0, np.nan, np.maximum(self.arrival - self.end[previous_row], 0) / SECOND)

    @property
    def waits(self) -> np.ndarray:
        """Return the seconds from each request's end to its agent's next: 0 if they overlap, NaN for its last."""
        previous_row, _ = self.turns
        has_previous = previous_row >= 0
        waits = np.full(len(self), np.nan)
        waits[previous_row[has_previous]] = self.idle_gaps[has_previous]
        return waits

    @cached_property
    def lacks_output_lengths(self) -> bool:
        """Return whether most of some source's requests have no output length, or a stub, and so cannot be timed."""
        num_without_output = np.bincount(self.source, weights=self.output_tokens == 0)
        return bool(self.has_stub_output.any() or (2 * num_without_output > np.bincount(self.source)).any())

    @property
    def has_stub_output(self) -> np.ndarray:
        """Return, by request, whether its source counts most outputs only as far as their first tokens."""
        has_stubs: np.ndarray = np.array([source.stub_output_share > 0.5 for source in self.sources])[self.source]
        return has_stubs

    @cached_property
    def is_summary(self) -> np.ndarray:
        """Return, by request, whether a simulation added it to write the summary of a compaction."""
        return np.equal(self.follows, ASKS_FOR_SUMMARY)

    @property
    def has_hints(self) -> bool:
        return not np.isnan(self.hint).all()

    @property
    def optional_columns(self) -> dict[str, np.ndarray]:
        """Return, by name, those of the optional columns in which some request has a value."""
        columns = {}
        for name, missing_value in OPTIONAL_COLUMNS.items():
            values = getattr(self, name)
            # NaN is unequal even to itself.
            has_values = self.has_hints if name == "hint" else (values != missing_value).any()
            if has_values:
                columns[name] = values
        return columns

    def take(self, requests: np.ndarray | slice, **changes: Any) -> Self:
        """Return a trace of these requests, in this order, with any fields replaced by `changes`."""
        if isinstance(requests, slice) and requests.step:
            # Compiled code needs contiguous arrays, which a view with a step is not.
            requests = np.arange(len(self))[requests]
        fields: dict[str, Any] = {name: getattr(self, name)[requests] for name in (*COLUMNS, *OPTIONAL_COLUMNS)}
        fields["chains"] = self.chains.take(requests)
        fields["extra_columns"] = {name: values[requests] for name, values in self.extra_columns.items()}
        return replace(self, **fields | changes)

    def head(self, requests: int) -> Self:
        """Return the first requests, with their chains laid out as if the rest had never existed."""
        first = slice(requests)
        return self.take(first, chains=self.chains.take(first).balanced())

    def in_replay_order(self) -> Self:
        """Return the requests sorted by arrival, and then by their place in the files."""
        order = np.lexsort((self.input_order, self.arrival))
        # Most logs are in order already, and then no column need be copied.
        is_sorted = (np.diff(order) > 0).all()
        return self.take(slice(None) if is_sorted else order)._with_tools_renumbered()

    def _with_tools_renumbered(self) -> Self:
        """Return the trace with its tools numbered by first use."""
        if not self.tool.any():
            return self
        # The leading 0 keeps that number for "no tool".
        old_numbers = np.append(0, self.tool)
        new_numbers = number_by_first_use(old_numbers)
        old_by_new = np.empty(new_numbers.max() + 1, np.int64)
        old_by_new[new_numbers] = old_numbers
        names = [self.tool_names[number] for number in old_by_new] if self.tool_names else []
        return replace(self, tool=new_numbers[1:], tool_names=names)


# For a function that returns the same class of trace that it is given.
AnyTrace = TypeVar("AnyTrace", bound=RequestTable)


def number_by_first_use(labels: np.ndarray) -> np.ndarray:
    """Return the labels replaced by 0, 1, 2 and so on, in the order in which they first appear."""
    # Sorting is the slow part, and only labels too sparse to index a table need it.
    if labels.min(initial=0) < 0 or labels.max(initial=0) > 4 * len(labels):
        labels = np.unique(labels, return_inverse=True)[1]
    return renumbered(np.ascontiguousarray(labels, np.int32), int(labels.max(initial=0)) + 1)
