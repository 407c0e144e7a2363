"""The Trace: one array a column, one entry a request, in replay order."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim.trace._chains import grouped, renumbered
from kvsim.trace.chains import Chains

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import ArrayLike

SECOND = 1_000_000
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
    UNKNOWN = 0
    ANTHROPIC = 1
    OPENAI = 2
    OPENAI_EARLIER = 3


class Follows(IntEnum):
    """What the log marks as having happened just before a request, that changed its prompt."""

    NOTHING = 0
    COMPACTION = 1
    MODEL_CHANGE = 2


# In `follows`, the mark of a request that a simulation adds to write the summary of a compaction. No file holds it.
ASKS_FOR_SUMMARY = -1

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
# What most traces lack, each with the value that stands for none.
OPTIONAL_COLUMNS: dict[str, np.generic] = {
    "tool": np.int32(0),
    "model": np.int32(0),
    "hint": np.float64("nan"),
    "follows": np.int8(0),
    "written_tokens": np.int32(UNKNOWN),
    "written_5m_tokens": np.int32(0),
}


@dataclass(frozen=True)
class Origin:
    """What was read, and what had to be assumed.

    `caveats` and `skips` go into every output, `notes` and `rows` into `inspect`. `inputs` say how to read it
    again. Only `caveats` and `rows` go into a converted trace, so they must hold no path or name.
    `load_options` are those that were given to read and arrange it.
    `oracle_hints` is the setting of `--hints` that made the hints from the future, if one did.
    `stub_output_share` is the share of requests whose output the log counts only as far as its first tokens.
    """

    name: str
    format: str
    time_unit: str = "us"
    own_clock: bool = False
    synthetic: bool = False
    sessions_inferred: bool = False
    files: int = 0
    caveats: list[str] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    load_options: dict[str, object] = field(default_factory=dict)
    oracle_hints: str = ""
    stub_output_share: float = 0

    @property
    def warnings(self) -> list[str]:
        oracle = f"Oracle hints ({self.oracle_hints}): made from the trace's future, which no real caller knows."
        return [*self.caveats, *([oracle] if self.oracle_hints else []), *self.skips]


@dataclass(frozen=True)
class Starts:
    """The rule that gave sessions their start times: `recorded`, `stagger`, `window` or `concurrency`."""

    rule: str = "recorded"
    value: float = 0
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
class Trace:
    """Requests ready to replay. Get one from `kvsim.load`.

    Times are whole microseconds. `duration` and `reported_hit_tokens` are UNKNOWN where the source has
    none, and `lifetime` (the provider's, in seconds) is 0. `partial` marks a chain whose last block is
    part-filled. `input_order` breaks ties when sessions are given other start times.

    `tool` is what the answer called: 0 for none, then numbered by first use, so that no number tells of the future.
    `tool_names` has their names by number, unless the trace was converted. `hint` is the caller's estimate of the
    seconds from the request's end to its agent's next arrival. It and the user's `extra_columns` are NaN for none.

    `model` is a place in `model_names`, and 0 where the log names none.

    `written_tokens` is what the provider says it wrote to its cache, or UNKNOWN. Where a request wrote for two
    lifetimes, `lifetime` is the longer, and `written_5m_tokens` the part that was written for five minutes.
    """

    chains: Chains
    arrival: np.ndarray
    duration: np.ndarray
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    reported_hit_tokens: np.ndarray
    lifetime: np.ndarray
    session: np.ndarray
    agent: np.ndarray
    kind: np.ndarray
    input_order: np.ndarray
    stop: np.ndarray
    provider: np.ndarray
    partial: np.ndarray
    block_size: int
    session_names: list[str]
    session_start: np.ndarray
    origin: Origin
    starts: Starts = Starts()
    tool: np.ndarray = field(default_factory=_not_given)
    model: np.ndarray = field(default_factory=_not_given)
    hint: np.ndarray = field(default_factory=_not_given)
    follows: np.ndarray = field(default_factory=_not_given)
    written_tokens: np.ndarray = field(default_factory=_not_given)
    written_5m_tokens: np.ndarray = field(default_factory=_not_given)
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)
    tool_names: list[str] = field(default_factory=list)
    model_names: list[str] = field(default_factory=lambda: [""])

    def __post_init__(self) -> None:
        for name, none in OPTIONAL_COLUMNS.items():
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(len(self), none))

    def __len__(self) -> int:
        return len(self.arrival)

    def __repr__(self) -> str:
        return f"<Trace {self.label}: {len(self):,} requests, {self.sessions:,} sessions, {self.starts}>"

    @property
    def label(self) -> str:
        marks = ["synthetic"] if self.origin.synthetic and "synthetic" not in self.origin.name else []
        marks += ["oracle hints"] if self.origin.oracle_hints else []
        return self.origin.name + (f" ({', '.join(marks)})" if marks else "")

    @property
    def sessions(self) -> int:
        return len(self.session_start)

    def session_name(self, session: int) -> str:
        return self.session_names[session] if self.session_names else f"session {session}"

    @cached_property
    def end(self) -> np.ndarray:
        estimated = self.output_tokens * TIME_PER_OUTPUT_TOKEN
        return self.arrival + np.where(self.duration == UNKNOWN, estimated, self.duration)

    @property
    def span_seconds(self) -> float:
        return float(self.arrival[-1] - self.arrival[0]) / SECOND

    @cached_property
    def whole_chains(self) -> Chains:
        """The chains without their part-filled last blocks."""
        return self.chains.cut(self.chains.length - self.partial) if self.partial.any() else self.chains

    @cached_property
    def labels_by_arrival(self) -> tuple[np.ndarray, ...]:
        """Session, agent and kind, numbered as they first arrive, so that no number tells of the future."""
        return tuple(number_by_first_use(labels) for labels in (self.session, self.agent, self.kind))

    @cached_property
    def turns(self) -> tuple[np.ndarray, np.ndarray]:
        """Each request's predecessor in its agent (or -1), and how many requests the agent made before."""
        agent = self.labels_by_arrival[1]
        by_agent, offsets = grouped(agent, int(agent.max(initial=0)) + 1)
        place = np.empty(len(self), np.int32)
        place[by_agent] = np.arange(len(self), dtype=np.int32)
        turn = place - offsets.astype(np.int32)[agent]
        return np.where(turn > 0, by_agent.astype(np.int32)[place - 1], -1), turn

    @cached_property
    def idle_gaps(self) -> np.ndarray:
        """Seconds from the end of the agent's previous request: 0 if they overlap, NaN for its first."""
        previous = self.turns[0]
        return np.where(previous < 0, np.nan, np.maximum(self.arrival - self.end[previous], 0) / SECOND)

    @property
    def waits(self) -> np.ndarray:
        """Seconds from each request's end to its agent's next arrival: 0 if they overlap, NaN for its last."""
        previous, waits = self.turns[0], np.full(len(self), np.nan)
        waits[previous[previous >= 0]] = self.idle_gaps[previous >= 0]
        return waits

    @property
    def lacks_output_lengths(self) -> bool:
        """Whether most requests have no output length, or only a stub of one, so that decoding cannot be timed."""
        return max(float(np.mean(self.output_tokens == 0)), self.origin.stub_output_share) > 0.5

    @cached_property
    def is_summary(self) -> np.ndarray:
        """By request, whether it is none of the user's, but was added to write the summary of a compaction."""
        return np.equal(self.follows, ASKS_FOR_SUMMARY)

    @property
    def has_hints(self) -> bool:
        return not np.isnan(self.hint).all()

    @property
    def optional_columns(self) -> dict[str, np.ndarray]:
        """Those that hold anything."""
        columns = {name: getattr(self, name) for name in OPTIONAL_COLUMNS}
        held = {name: (columns[name] != none).any() for name, none in OPTIONAL_COLUMNS.items()}
        return {name: columns[name] for name, holds in (held | {"hint": self.has_hints}).items() if holds}

    def to_frame(self) -> "pd.DataFrame":
        """A row a request, in replay order. It holds the future too: `wait_seconds` is what a hint estimates."""
        from kvsim.trace.frame import to_frame

        return to_frame(self)

    def with_columns(self, **columns: "ArrayLike | None") -> "Trace":
        """A new trace with this `hint`, `tool` or numbers of your own, each a value for every row of `to_frame()`.

        NaN stands for none, and None in place of a column removes it.
        """
        from kvsim.trace.frame import with_columns

        return with_columns(self, columns)

    def split(self, share: float = 2 / 3, seed: int = 0) -> tuple["Trace", "Trace"]:
        """A random `share` of the sessions to tune on, and the others to test on.

        Each part's sessions start by this trace's rule. Recorded times stay, so there a part is a lighter load.
        """
        from kvsim.trace.arrange import split

        return split(self, share, seed)

    def take(self, requests: np.ndarray | slice, **changes: Any) -> "Trace":
        columns = {name: getattr(self, name)[requests] for name in (*COLUMNS, *OPTIONAL_COLUMNS)}
        extra = {name: values[requests] for name, values in self.extra_columns.items()}
        return replace(self, **{"chains": self.chains.take(requests), "extra_columns": extra, **columns, **changes})

    def in_replay_order(self) -> "Trace":
        return self.take(np.lexsort((self.input_order, self.arrival)))._with_tools_renumbered()

    def _with_tools_renumbered(self) -> "Trace":
        if not self.tool.any():
            return self
        old = np.append(0, self.tool)
        new = number_by_first_use(old)
        old_of_new = np.empty(new.max() + 1, np.int64)
        old_of_new[new] = old
        names = [self.tool_names[number] for number in old_of_new] if self.tool_names else []
        return replace(self, tool=new[1:], tool_names=names)

    def head(self, requests: int) -> "Trace":
        """The first requests, on a tree that never saw the rest."""
        first = slice(requests)
        return self.take(first, chains=self.chains.take(first).balanced())


def number_by_first_use(labels: np.ndarray) -> np.ndarray:
    # Sorting is the slow part, and only labels too sparse to index a table need it.
    if labels.min(initial=0) < 0 or labels.max(initial=0) > 4 * len(labels):
        labels = np.unique(labels, return_inverse=True)[1]
    return renumbered(np.ascontiguousarray(labels, np.int32), int(labels.max(initial=0)) + 1)
