"""Collects requests in any order and makes a Trace of them."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace.chains import Chains
from kvsim.trace.limits import MAX_CHAIN_BLOCKS, MAX_REQUESTS
from kvsim.trace.sessions import infer_sessions
from kvsim.trace.trace import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    UNKNOWN,
    Origin,
    Starts,
    Trace,
    number_by_first_use,
)

Chain = tuple[int, int]
EMPTY_CHAIN: Chain = (-1, 0)
_AS_LATIN = {0xDC00 + byte: byte for byte in range(0xA0, 0x100)}
_FIELDS = (
    *("arrival", "duration", "input_tokens", "output_tokens", "reported_hit_tokens", "lifetime"),
    *("session", "agent", "kind", "stop", "provider", "lane", "length", "file", "line"),
)


def legible(text: str) -> str:
    """For showing a name. Bytes that were not UTF-8 are kept apart as surrogates, which cannot be printed."""
    return text.translate(_AS_LATIN).encode(errors="backslashreplace").decode()


class Numbering(dict[Hashable, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class Lanes(Protocol):
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's parent and start."""


class ChainBuilder:
    """Builds chains from lengths alone, where there are no ids to compare."""

    def __init__(self) -> None:
        self.parent, self.start = array("i"), array("i")

    def extend(self, chain: Chain, shared: int, length: int) -> Chain:
        """A chain of `length` blocks: at most `shared` from `chain`, and new ones after them."""
        if length > MAX_CHAIN_BLOCKS:
            raise TraceError(f"a prompt of {length:,} blocks is past the limit of {MAX_CHAIN_BLOCKS:,}")
        lane, shared = chain[0], min(shared, chain[1], length)
        while lane >= 0 and self.start[lane] >= shared:
            lane = self.parent[lane]
        if length == shared:
            return lane, length
        self.parent.append(lane)
        self.start.append(shared)
        return len(self.parent) - 1, length

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.parent, np.int32), np.array(self.start, np.int32)


class SparseColumn:
    """Values for only some requests, so that a file without any pays nothing."""

    def __init__(self) -> None:
        self.requests, self.values = array("i"), array("d")

    def set(self, request: int, value: float) -> None:
        self.requests.append(request)
        self.values.append(value)

    def filled(self, requests: int, none: np.generic) -> np.ndarray:
        column = np.full(requests, none)
        column[self.requests] = self.values
        return column


class Builder:
    """`file` and `line` say where the requests being added come from."""

    def __init__(self) -> None:
        self.file, self.line = 0, 0
        self.sessions, self.agents, self.kinds = Numbering(), Numbering(), Numbering()
        self.tools, self.models = Numbering({"": 0}), Numbering({"": 0})
        self._values = array("q")
        self._optional: defaultdict[str, SparseColumn] = defaultdict(SparseColumn)
        self._extra: defaultdict[str, SparseColumn] = defaultdict(SparseColumn)

    def __len__(self) -> int:
        return len(self._values) // len(_FIELDS)

    def add(
        self,
        arrival: int,
        chain: Chain,
        input_tokens: int,
        output_tokens: int,
        *,
        duration: int = UNKNOWN,
        session: Hashable = None,
        agent: Hashable = None,
        kind: Hashable = "",
        stop: int = 0,
        reported_hit_tokens: int = UNKNOWN,
        provider: int = 0,
        model: str = "",
        lifetime: int = 0,
        tool: str | None = None,
        hint: float | None = None,
        follows: int = 0,
        written_tokens: int = UNKNOWN,
        written_5m_tokens: int = 0,
        columns: Mapping[str, float] | None = None,
    ) -> None:
        """A session's key is its name, or a tuple that ends in its name. An agent's is local to its session.

        `hint` is in seconds, `follows` is a Follows, and `columns` holds the user's own numbers by name.
        """
        if tool:
            self._optional["tool"].set(len(self), self.tools[tool])
        if model:
            self._optional["model"].set(len(self), self.models[model])
        if hint is not None:
            self._optional["hint"].set(len(self), hint)
        if follows:
            self._optional["follows"].set(len(self), follows)
        if written_tokens != UNKNOWN:
            self._optional["written_tokens"].set(len(self), written_tokens)
        if written_5m_tokens:
            self._optional["written_5m_tokens"].set(len(self), written_5m_tokens)
        if columns:
            for name, value in columns.items():
                self._extra[name].set(len(self), value)
        number = UNKNOWN if session is None else self.sessions[session]
        self._values.fromlist([
            arrival, duration, input_tokens, output_tokens, reported_hit_tokens, lifetime, number,
            self.agents[number, agent], self.kinds[kind], stop, provider, *chain, self.file, self.line,
        ])  # fmt: skip

    def add_like_last(self, **columns: Sequence[int]) -> None:
        """Add requests that differ from the one added last only in these columns."""
        rows = np.tile(self._values[-len(_FIELDS) :], (len(columns["arrival"]), 1))
        for name, values in columns.items():
            rows[:, _FIELDS.index(name)] = values
        self._values.frombytes(rows.tobytes())

    def join_sessions(self, joined_to: dict[Hashable, Hashable], as_subagents: bool) -> None:
        """Make each session part of another, as an agent of its own or as more turns of the same."""
        # The extra entry keeps UNKNOWN, which is -1, as it is.
        target = np.array([*(self.sessions[joined_to.get(key, key)] for key in list(self.sessions)), UNKNOWN])
        self.column("session")[:] = target[self.column("session")]
        if not as_subagents:
            self.column("agent")[:] = self.column("session")

    def column(self, name: str) -> np.ndarray:
        """A writable view; nothing more can be added while it lives."""
        return np.frombuffer(self._values, np.int64).reshape(-1, len(_FIELDS))[:, _FIELDS.index(name)]

    def finish(self, lanes: Lanes, block_size: int, origin: Origin, file_rank: np.ndarray | None = None) -> Trace:
        """`lanes` is what made the chains, and `file_rank` each file's place in name order."""
        if len(self) > MAX_REQUESTS:
            raise TraceError(f"{origin.name}: more than the limit of {MAX_REQUESTS:,} requests")
        columns: dict[str, np.ndarray] = {
            name: self.column(name).astype(kind) for name, kind in COLUMNS.items() if name in _FIELDS
        }
        lane, length = (self.column(name).astype(np.int32) for name in ("lane", "length"))
        file = self.column("file") if file_rank is None else file_rank[self.column("file")]
        columns["input_order"] = np.argsort(np.lexsort((self.column("line"), file))).astype(np.int32)
        columns["partial"] = length.astype(np.int64) * block_size > columns["input_tokens"]
        columns |= {name: given.filled(len(self), OPTIONAL_COLUMNS[name]) for name, given in self._optional.items()}
        extra = {name: given.filled(len(self), np.float64("nan")) for name, given in self._extra.items()}
        self._values = array("q")
        if not origin.own_clock:
            columns["arrival"] -= columns["arrival"].min()
        parent, start = lanes.arrays()
        trace = Trace(
            Chains(parent, start, lane, length).balanced(),
            **columns,
            block_size=block_size,
            session_names=[],
            session_start=np.empty(0, np.int64),
            origin=origin,
            starts=Starts(),
            extra_columns=extra,
            tool_names=[legible(str(name)) for name in self.tools] if "tool" in columns else [],
            model_names=[legible(str(name)) for name in self.models],
        )
        return self._number_sessions(trace.in_replay_order())

    def _number_sessions(self, trace: Trace) -> Trace:
        """Number sessions in input order where each has its own clock, and by arrival where they share one."""
        names = [legible(str(key[-1] if isinstance(key, tuple) else key)) for key in self.sessions]
        session, agent, unnamed = trace.session, trace.agent, trace.session == UNKNOWN
        if unnamed.any():
            inferred = infer_sessions(trace.whole_chains.take(unnamed))
            session[unnamed], agent[unnamed] = len(names) + inferred, agent.max() + 1 + inferred
            names += [f"inferred {number}" for number in range(inferred.max() + 1)] if names else []
        order = np.argsort(trace.input_order) if trace.origin.own_clock else np.arange(len(trace))
        numbered = np.empty_like(session)
        numbered[order] = number_by_first_use(session[order])
        first = np.unique(numbered, return_index=True)[1]
        return replace(
            trace,
            session=numbered,
            agent=number_by_first_use(agent),
            kind=number_by_first_use(trace.kind),
            session_names=[names[number] for number in session[first]] if names else [],
            session_start=np.zeros(len(first), np.int64) if trace.origin.own_clock else trace.arrival[first],
            origin=replace(trace.origin, sessions_inferred=bool(unnamed.any())),
        )
