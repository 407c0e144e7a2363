"""The Trace: one array a column, one entry a request, in replay order."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from kvsim.trace._chains import grouped, renumbered
from kvsim.trace.chains import Chains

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


@dataclass(frozen=True)
class Origin:
    """What was read, and what had to be assumed.

    `caveats` and `skips` go into every output, `notes` and `rows` into `inspect`. `inputs` say how to read it
    again. Only `caveats` and `rows` go into a converted trace, so they must hold no path or name.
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

    @property
    def warnings(self) -> list[str]:
        return [*self.caveats, *self.skips]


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


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Requests ready to replay. Get one from `kvsim.load`.

    Times are whole microseconds. `duration` and `reported_hit_tokens` are UNKNOWN where the source has
    none, and `lifetime` (the provider's, in seconds) is 0. `partial` marks a chain whose last block is
    part-filled. `input_order` breaks ties when sessions are given other start times.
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

    def __len__(self) -> int:
        return len(self.arrival)

    def __repr__(self) -> str:
        return f"<Trace {self.label}: {len(self):,} requests, {self.sessions:,} sessions, {self.starts}>"

    @property
    def label(self) -> str:
        marked = self.origin.synthetic and "synthetic" not in self.origin.name
        return self.origin.name + (" (synthetic)" if marked else "")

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

    def take(self, requests: np.ndarray | slice, **changes: Any) -> "Trace":
        columns = {name: getattr(self, name)[requests] for name in COLUMNS}
        return replace(self, **{"chains": self.chains.take(requests), **columns, **changes})

    def in_replay_order(self) -> "Trace":
        return self.take(np.lexsort((self.input_order, self.arrival)))

    def head(self, requests: int) -> "Trace":
        """The first requests, on a tree that never saw the rest."""
        first = slice(requests)
        return self.take(first, chains=self.chains.take(first).balanced())


def number_by_first_use(labels: np.ndarray) -> np.ndarray:
    # Sorting is the slow part, and only labels too sparse to index a table need it.
    if labels.min(initial=0) < 0 or labels.max(initial=0) > 4 * len(labels):
        labels = np.unique(labels, return_inverse=True)[1]
    return renumbered(np.ascontiguousarray(labels, np.int32), int(labels.max(initial=0)) + 1)
